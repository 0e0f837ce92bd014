"The check needs little more memory than a step"
import gc, weakref

import pytest
from fastai.basics import SGD, CancelValidException
from helpers import *
from torchvision.models import resnet18

from fastamp.utils.memory import peak_bytes


class LoRA(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.base, self.a, self.b = nn.Linear(256, 256, dtype=dtype).requires_grad_(False), nn.Linear(256, 4), nn.Linear(4, 256, bias=False)
        nn.init.zeros_(self.b.weight)
    def forward(self, x): return self.base(x) + self.b(self.a(x))

def with_head(*layers, width): return nn.Sequential(*layers, nn.Linear(width, 1))

def pool(): return nn.AdaptiveAvgPool2d(1), nn.Flatten()
def encoder(): return nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)

LEARNERS = {
    'lora on a 16-bit base': lambda **kw: make(lambda: nn.Sequential(*[LoRA(torch.bfloat16) for _ in range(24)], nn.Linear(256, 1)), shape=(256,), **kw),
    'lora': lambda **kw: make(lambda: nn.Sequential(*[LoRA(torch.float32) for _ in range(24)], nn.Linear(256, 1)), shape=(256,), **kw),
    'resnet': lambda **kw: make(lambda: resnet18(num_classes=1), shape=(3, 64, 64), **kw),
    'transformer': lambda **kw: make(lambda: with_head(encoder(), encoder(), nn.Flatten(), width=64*64), shape=(64, 64), **kw),
    'one long item': lambda **kw: make(lambda: with_head(*[encoder() for _ in range(6)], nn.Flatten(), width=64*256), shape=(256, 64), bs=1, **kw),
    'mostly weights': lambda **kw: make(lambda: with_head(*[nn.Linear(512, 512) for _ in range(6)], width=512), shape=(512,), opt_func=SGD, **kw)}


@pytest.mark.parametrize('name', LEARNERS)
def test_a_checked_fit_peaks_near_an_unchecked_one(name, mode, device, silent):
    def peak(check):
        learn = LEARNERS[name](n=2, device=device, lr=0.).to_fp16(amp_mode=mode, check=check, init_scale=1)
        gc.collect()
        used = peak_bytes(torch.device(device), lambda: learn.fit(1)) + sum(p.nbytes for p in learn.model.parameters())
        assert learn.amp_report().check == ('safe' if check else None)
        return used
    assert peak(True)/peak(False) < 1.2


def test_a_checked_batch_is_freed_without_the_collector(mode):
    learn, inputs = make().to_fp16(amp_mode=mode), []
    def copy_input(learn):
        learn.xb = learn.x.clone(),
        inputs.append(weakref.ref(learn.x.untyped_storage()))
    gc.disable()
    try: learn.fit(1, cbs=at('before_batch', copy_input))
    finally: gc.enable()
    assert [x() for x in inputs] == [None]*6


def test_a_checked_model_is_freed(mode):
    learn = make().to_fp16(amp_mode=mode)
    learn.fit(1)
    model = weakref.ref(learn.model)
    del learn
    gc.collect()
    assert model() is None


@pytest.mark.parametrize('lean', [False, True])
@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_a_large_frozen_embedding_is_not_copied(dtype, lean, cuda):
    def model(): return nn.Sequential(nn.Embedding(50_000, 64, dtype=dtype).requires_grad_(False), nn.Flatten(), nn.Linear(512, 1))
    def peak(check):
        learn = make(model, n=3, device=cuda).to_bf16(check=check, lean=lean)
        learn.dls.train[:] = [(x.abs().long(), y) for x, y in learn.dls.train]
        return later_peak(learn.add_cb(Callback(before_validate=throw(CancelValidException))))
    assert peak(True) < 1.05*peak(False)


def test_one_activation_that_sets_the_peak_is_held_in_fp32(mode, device):
    "The reference needs twice a step's memory for it"
    def peak(check):
        learn = make(lambda: nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), *pool(), nn.Linear(64, 1)), shape=(3, 48, 48), n=2, device=device)
        return peak_bytes(torch.device(device), lambda: learn.to_fp16(amp_mode=mode, check=check, init_scale=1).fit(1))
    assert peak(True) < 2*peak(False)


def later_peak(learn):
    "The most that CUDA holds for `learn` after its second step"
    gc.collect()
    before, peaks = torch.cuda.memory_allocated() - sum(t.nbytes for t in learn.model.state_dict().values()), []
    def note(learn): peaks.append(torch.cuda.max_memory_allocated() - before); torch.cuda.reset_peak_memory_stats()
    learn.fit(1, cbs=at('after_step', note))
    return max(peaks[2:])

def tower(): return nn.Sequential(nn.Linear(8, 512), *(m for _ in range(24) for m in (nn.Linear(512, 512), nn.LayerNorm(512))), nn.Linear(512, 1))


@pytest.mark.parametrize('frozen, most', [(False, 7.5), (True, 2.5)])
def test_bytes_for_a_lean_weight(frozen, most, mode, cuda):
    learn = make(tower, n=3, bs=4, device=cuda, lr=1e-5).to_fp16(amp_mode=mode, lean=True, init_scale=1)
    learn.model[1:].requires_grad_(not frozen)
    assert later_peak(learn)/sum(p.numel() for p in learn.model.parameters()) < most


def test_lean_activations_take_about_half(mode, device):
    def block(): return nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
    def model(): return nn.Sequential(nn.Conv2d(3, 16, 1), *(block() for _ in range(12)), *pool(), nn.Linear(16, 1))
    def peak(**options):
        learn = make(model, shape=(3, 32, 32), n=2, device=device).to_fp16(amp_mode=mode, init_scale=1, **options)
        return peak_bytes(torch.device(device), lambda: learn.fit(1))
    assert peak(lean=['activations']) < .7*peak(check=False)


def test_state_that_would_fill_the_gpu_stays_in_8_bits(cuda, monkeypatch):
    def trained():
        learn = make(lambda: nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 1)), device=cuda).to_bf16(lean=True)
        learn.fit(1)
        kind = type(learn.opt.state[learn.model[0].weight])
        learn.to_fp32().fit(1)
        return kind, state(learn)
    roomy = trained()
    monkeypatch.setattr(torch.cuda, 'mem_get_info', lambda device: (1000, 2**30))
    full = trained()
    assert roomy[0] is dict is not full[0]
    assert_same(roomy[1], full[1])


def test_older_garbage_does_not_lower_a_peak(device):
    def litter():
        cycle = [torch.empty(4096, device=device)]
        cycle.append(cycle)
    def work():
        _ = [[] for _ in range(100_000)]  # Enough to start the collector
        torch.empty(1024, device=device)
    assert peak_bytes(torch.device(device), litter) == 4*4096 and peak_bytes(torch.device(device), work) == 4*1024 and gc.isenabled()
