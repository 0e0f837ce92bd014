"Hardware that is not at hand, by posing as it"
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from helpers import *

from fastamp import AMPMode
from fastamp.cast.kernels import widened
from fastamp.tools.tuned import Tuned
from fastamp.utils import hardware
from fastamp.utils.undo import Undo

CPU, CUDA, MPS = map(torch.device, ('cpu', 'cuda', 'mps'))


@pytest.mark.parametrize('flags, expected', [({}, ['widened', 'widened']), (dict(avx512_bf16=True), ['widened', 'native']),
                                             (dict(amx_bf16=True, avx512_fp16=True), ['native']*2), (dict(fp16_arith=True, bf16=False), ['widened']*2)])
def test_cpus(monkeypatch, flags, expected):
    monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: flags)
    assert [hardware.kernels(CPU, mode) for mode in AMPMode] == expected


@pytest.mark.parametrize('has_onednn, has_kernels, expected', [(True, True, 'native'), (True, False, 'widened'), (False, True, 'widened')])
def test_arm_is_native_only_with_onednns_kernels(monkeypatch, has_onednn, has_kernels, expected):
    monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: dict(fp16_arith=True, bf16=True))
    monkeypatch.setattr(torch.backends.mkldnn, 'is_available', lambda: has_onednn)
    monkeypatch.setattr(torch.ops.mkldnn, '_is_mkldnn_bf16_supported', lambda: has_kernels)
    assert [hardware.kernels(CPU, mode) for mode in AMPMode] == ['widened', expected]


def test_rocm_gets_no_exhaustive_search(monkeypatch):
    monkeypatch.setattr(torch.version, 'hip', '7.0')
    seen = []
    make(cbs=Tuned(autotune=True)).fit(1, cbs=at('after_pred', lambda o: seen.append(torch.backends.cudnn.benchmark)))
    assert seen == [False]*6


def test_a_native_cpu_uses_torchs_products(native_cpu, mode):
    learn, users = make().to_fp16(amp_mode=mode), set()
    learn.fit(1, cbs=at('after_pred', lambda o: users.add(('mm', 'BackendSelect') in registry.active)))
    assert users == {False} and learn.amp_report().kernels == 'native'


def test_a_t4_warns_once(monkeypatch):
    for name, f in dict(get_device_name=lambda d: 'Tesla T4', get_device_capability=lambda d: (7, 5), device=nullcontext,
                        is_bf16_supported=lambda including_emulation=True: including_emulation).items(): monkeypatch.setattr(torch.cuda, name, f)
    with caught() as warned:
        for mode in AMPMode.BF16, AMPMode.BF16, AMPMode.FP16: hardware.require(CUDA, mode)
    assert warned == ['Tesla T4 only emulates bf16, which is slow. `learn.to_fp16()` runs natively.']


@pytest.mark.parametrize('arch, bf16, tf32', [('gfx906:sramecc+', 'emulated', False), ('gfx90a', 'native', False), ('gfx942', 'native', True),
                                              ('gfx1030', 'emulated', False), ('gfx1100', 'native', False)])
def test_rocm_is_asked_by_architecture(monkeypatch, arch, bf16, tf32):
    monkeypatch.setattr(torch.version, 'hip', '7.0')
    for name, f in dict(get_device_properties=lambda d=None: SimpleNamespace(gcnArchName=arch, major=9, minor=0), device=nullcontext).items():
        monkeypatch.setattr(torch.cuda, name, f)
    assert (hardware.kernels(CUDA, AMPMode.BF16), hardware.kernels(CUDA, AMPMode.FP16), hardware.has_tf32(CUDA)) == (bf16, 'native', tf32)


def test_an_old_mac_names_a_mode_that_runs(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, 'is_macos_or_newer', lambda *version: False)
    with pytest.raises(ValueError, match='cannot run bf16. It can run fp16'): hardware.require(MPS, AMPMode.BF16)


def test_other_threads_compute_while_kernels_are_switched():
    x, results, done = torch.ones(8, 8), set(), threading.Event()
    def work():
        while not done.is_set(): results.add(float((x @ x).sum()))
    thread = threading.Thread(target=work)
    thread.start()
    try:
        for _ in range(30):
            with widened.on(Undo()): assert (x.half() @ x.half()).sum() == 512
    finally: done.set(); thread.join()
    assert results == {512}


def test_transformer_inference_path(mode):
    def model(): return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten(), nn.Linear(32, 1))
    learn = make(model, shape=(4, 8))
    exact = learn.get_preds(dl=learn.dls.valid)[0]
    torch.testing.assert_close(learn.to_fp16(amp_mode=mode).get_preds(dl=learn.dls.valid)[0], exact, atol=.05, rtol=0)
