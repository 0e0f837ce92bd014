import gc, os, sys, warnings

os.environ.setdefault('MPLBACKEND', 'Agg')
os.environ.setdefault('USE_HUB_KERNELS', '0')  # On CUDA, transformers would download kernels.
if 'PYTEST_XDIST_WORKER' in os.environ: os.environ.setdefault('OMP_NUM_THREADS', '1')

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.torch_core import defaults

import fastamp.lean.backend, fastamp.utils.hardware
from helpers import assert_no_leak


@pytest.fixture(autouse=True)
def clean_process(request, tmp_path, monkeypatch):
    "Each test runs in a folder of its own, on the CPU unless it takes `device`, and must leave nothing switched on"
    monkeypatch.chdir(tmp_path)
    on_gpu = 'device' in request.fixturenames and request.getfixturevalue('device') == 'cuda'
    monkeypatch.setattr(defaults, 'use_cuda', on_gpu)
    yield
    plt.close('all')
    assert_no_leak()


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
def device(request):
    if request.param == 'cuda' and not torch.cuda.is_available(): pytest.skip('no CUDA device')
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False): yield request.param


@pytest.fixture
def cuda(monkeypatch):
    "For a test that runs on CUDA alone"
    if not torch.cuda.is_available(): pytest.skip('no CUDA device')
    monkeypatch.setattr(defaults, 'use_cuda', True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False): yield 'cuda'


@pytest.fixture
def card(cuda, monkeypatch):
    "Sets how many more bytes the stand-in has. `lean` uses torch's operators, which need more memory and less of the interpreter's time."
    fakecuda = sys.modules.get('fakecuda') or pytest.skip('it steers the stand-in')
    monkeypatch.setattr(fastamp.lean.backend, '_has_kernels', lambda device_type: False)
    gc.collect()
    whole, used = fakecuda.capacity(), torch.cuda.memory_allocated()
    yield lambda size: fakecuda.capacity(used + size)
    fakecuda.capacity(whole)


NATIVE = [str(m) for m in fastamp.AMPMode if fastamp.utils.hardware.kernels(torch.device('cpu'), m) == 'native']

@pytest.fixture(params=['fp16', 'bf16', *(f'widened {m}' for m in NATIVE)])
def mode(request, monkeypatch):
    "Each mode. One that this CPU runs natively is tested on the widened kernels too."
    if request.param.startswith('widened'): monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: dict(cpu_name='without 16-bit arithmetic'))
    return request.param[-4:]


def pytest_collection_finish():
    "Each `gc.collect()` would spend half a second on the libraries that the tests have imported"
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items[:]:
        given = getattr(getattr(item, 'callspec', None), 'params', {})
        if 'cuda' in item.fixturenames: item.add_marker('cuda')
        on_gpu = item.get_closest_marker('cuda')
        if str(given.get('mode')).startswith('widened') and (on_gpu or 'native_cpu' in item.fixturenames): items.remove(item)
        if on_gpu and 'fakecuda' in sys.modules and (lack := item.get_closest_marker('real_gpu')):
            item.add_marker(pytest.mark.skip(f'the stand-in lacks {lack.args[0]}'))


@pytest.fixture
def native_cpu(monkeypatch):
    "Pose as a CPU with 16-bit arithmetic"
    real = dict(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: real | dict(amx_bf16=True, amx_fp16=True))
    assert fastamp.utils.hardware.kernels(torch.device('cpu'), fastamp.AMPMode.FP16) == 'native'


@pytest.fixture
def silent():
    "Any warning fails the test, except those that fastai and torch give by themselves"
    with warnings.catch_warnings():
        warnings.filterwarnings('error', category=UserWarning)
        warnings.filterwarnings('ignore', category=UserWarning, module='torch|fastai.(?!callback.core)')
        warnings.filterwarnings('ignore', r'You are shadowing an attribute \((modules|generator|critic|gen_mode)\)')
        yield
