"What `to_fast` changes on a CPU: convolutions, dropout, the layout of gradients and `malloc`"
import subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from fastai.optimizer import SGD
from helpers import *
from torch.utils.checkpoint import checkpoint

from fastamp.cast.choices import FP32, Row
from fastamp.cast.fast import fast
from fastamp.utils.heap import has_default_malloc
from fastamp.utils.undo import Undo


class Excite(nn.Module):
    def __init__(self): super().__init__(); self.gate = nn.Conv2d(16, 16, 1)
    def forward(self, x): return x*self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


def mobile():
    "It has a layer for each way to convolve"
    return nn.Sequential(nn.Conv2d(3, 16, 1), nn.SiLU(), nn.Conv2d(16, 16, 5, padding=2, groups=16), Excite(), nn.Conv2d(16, 64, 3, 4), nn.GroupNorm(1, 64),
                         nn.Conv2d(64, 64, 3, 2, 1, groups=64), nn.Conv2d(64, 8, 3, padding=1), nn.Flatten(), nn.Linear(8, 1))

def audio(): return nn.Sequential(nn.Conv1d(3, 16, 1), nn.Conv1d(16, 16, 9, groups=16), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 1))

MODELS = dict(mobile=(mobile, (3, 8, 8)), audio=(audio, (3, 64)))
def new(name='mobile'): return make(MODELS[name][0], shape=MODELS[name][1], opt_func=SGD)
def fastest(learn, channels_last=False, **kwargs): return learn.to_fast('fp32', channels_last, False, **kwargs)


def fitted(learn, **kwargs):
    learn.fit(2, **kwargs)
    return state(learn)


@pytest.mark.parametrize('channels_last', [False, True])
@pytest.mark.parametrize('name', MODELS)
def test_it_trains_as_fastai_does(name, channels_last, silent):
    learn = fastest(new(name), channels_last)
    torch.testing.assert_close(fitted(learn), fitted(new(name)), rtol=1e-4, atol=1e-6)
    assert learn.amp_report().check == 'safe'


@contextmanager
def wrong_way(part, monkeypatch):
    "Pose as a CPU on which one of our ways gives zeros"
    def zeros(conv, *tensors):
        if part != 'result': return torch.zeros_like(tensors[1 if part == 'input' else 2])
        return torch.zeros(conv.items, conv.out_channels, *conv.output_size)
    with monkeypatch.context() as patch:
        patch.setattr(FP32, 'rows', [Row(part, zeros, lambda conv: conv.is_depthwise), *FP32.rows])
        patch.setattr(FP32, 'choose', FP32._choose)
        yield


@pytest.mark.parametrize('part', ['result', 'input', 'weight'])
@pytest.mark.parametrize('name', MODELS)
def test_the_check_switches_off_a_wrong_way_before_any_step(name, part, monkeypatch):
    learn = fastest(new(name))
    with wrong_way(part, monkeypatch), caught() as warned: ours = fitted(learn)
    assert_same(ours, fitted(fastest(new(name), kernels=False)))
    assert len(warned) == 1 and 'switches off the fast kernels' in warned[0] and learn.amp_report().check == 'safe without the fast kernels'


def test_the_option_check_holds_in_fp32(monkeypatch, capsys):
    with wrong_way('weight', monkeypatch), pytest.raises(FloatingPointError, match='Pass `kernels=False`'): fastest(new(), check='raise', lean=False).fit(1)
    learn = new().to_bf16(check=False).to_fast('fp32', budget=.5)
    learn.fit(1)
    assert learn.amp_report().check is None and 'check=False)' in capsys.readouterr().out


def test_the_check_covers_the_ways_under_widened_16_bits(monkeypatch):
    learn = new('audio').to_fp16()
    monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: dict(cpu_name='without 16-bit arithmetic'))
    with wrong_way('weight', monkeypatch), caught(): learn.fit(1)
    assert list(learn.amp_report().keep_fp32) == ['1']


@pytest.mark.parametrize('dtype', DTYPES.values())
@pytest.mark.parametrize('p', [0, 1e-4, .005, .1, .5, .9, .995, 1])
def test_a_mask_has_its_share_and_no_pattern(p, dtype):
    torch.manual_seed(0)
    with fast.on(Undo()): mask = torch.empty(4, 50_001, 5, dtype=dtype).transpose(0, 2).bernoulli_(p)
    flat = mask.transpose(0, 2).flatten().double()
    def is_near(draws, share): return abs(draws.mean() - share) <= 5*(share*(1 - share)/len(draws))**.5
    assert set(flat.unique().tolist()) <= {0, 1} and is_near(flat, p)
    assert all(is_near(flat[i::4], p) for i in range(4)) and is_near(flat[::2]*flat[1::2], p*p)  # Four neighbours share one random number.


def test_a_mask_comes_from_the_given_generator():
    def mask(): return torch.empty(10_000).bernoulli_(.3, generator=torch.Generator().manual_seed(1))
    before = torch.get_rng_state()
    with fast.on(Undo()): first, second = mask(), mask()
    assert torch.equal(first, second) and not torch.equal(first, mask()) and torch.equal(before, torch.get_rng_state())


class Dropping(nn.Sequential):
    def __init__(self, recomputes=None):
        super().__init__(nn.Linear(8, 512), nn.Dropout(), nn.Linear(512, 1))
        self.recomputes = recomputes
    def forward(self, x):
        if self.recomputes is None: return super().forward(x)
        return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=self.recomputes == 'reentrant')


def test_only_to_fast_changes_the_random_numbers():
    def masks(prepare):
        learn, found = prepare(make(Dropping)), []
        learn.model[1].register_forward_hook(lambda m, x, y: found.append(y == 0))
        learn.fit(1)
        return found[5]
    plain = masks(noop)
    for prepare in lambda o: o.to_bf16(), lambda o: o.to_channels_last(use_amp=False), partial(fastest, kernels=False): assert torch.equal(masks(prepare), plain)
    assert not torch.equal(masks(fastest), plain)


def test_another_thread_keeps_torchs_numbers():
    def mask(): return torch.empty(10_000).bernoulli_(.5, generator=torch.Generator().manual_seed(0))
    found = []
    with ThreadPoolExecutor() as other: fastest(make()).fit(1, cbs=at('after_pred', lambda o: found.append((mask(), other.submit(mask).result()))))
    assert not torch.equal(found[0][0], mask()) and torch.equal(found[0][1], mask())


def test_a_learner_inside_a_fast_fit_keeps_its_own_numbers():
    def inner(): return fitted(make(Dropping).to_bf16())
    found = []
    fastest(make()).fit(1, cbs=at('after_batch', lambda o: found.append(inner()), batch=2))
    assert_same(found, [inner()])


@pytest.mark.parametrize('recomputes', ['reentrant', 'not reentrant'])
def test_checkpointing_draws_the_same_mask_again(recomputes):
    assert_same(fitted(fastest(make(partial(Dropping, recomputes)))), fitted(fastest(make(Dropping))))
    def gradient(learn):
        with fastest(learn).amp_ctx(): loss = learn.model(torch.ones(16, 8)).sum()
        loss.backward()
        return learn.model[0].weight.grad
    assert_same(gradient(make(partial(Dropping, recomputes))), gradient(make(Dropping)))


def test_a_resumed_run_is_bit_equal():
    whole, first = fastest(new(), True), fastest(new(), True)
    whole.fit(2)
    first.fit(1)
    first.save('half')
    resumed = fastest(new(), True).load('half')
    resumed.fit(1)
    assert_same(state(resumed), state(whole))


def test_gradients_keep_the_channels_last_layout():
    "Behind a mean over the pixels, and before a layer that computes in the default layout because its weight is larger than its input"
    learn, layouts = new().to_channels_last(use_amp=False), []
    def watch(module, x, y):
        if y.requires_grad: y.register_hook(lambda grad: layouts.append(grad.is_contiguous(memory_format=torch.channels_last)))
    learn.model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.SiLU(), nn.Conv2d(16, 64, 2), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1))
    for layer in learn.model[:4]: layer.register_forward_hook(watch)
    learn.fit(1)
    assert len(layouts) >= 24 and all(layouts)


def test_a_mean_in_the_loss_keeps_the_default_layout():
    def loss(pred, y):
        if pred.requires_grad: pred.register_hook(lambda grad: layouts.append(grad.is_contiguous()))
        return pred.mean()
    layouts = []
    make(lambda: nn.Conv2d(3, 4, 1), shape=(3, 6, 6), loss=loss).to_channels_last(use_amp=False).fit(1)
    assert layouts == [True]*6


@pytest.mark.skipif(not has_default_malloc(), reason="it is about glibc's default `malloc`")
def test_freed_memory_is_kept_only_while_the_fit_lasts():
    "In a new process, whose heap has no holes yet"
    code = '''if True:
        import resource
        from helpers import *
        def refaults():
            for _ in range(2):
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                blocks = [b'1'*2**20 for _ in range(200)]
                del blocks
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        found = []
        make().to_fast('fp32', False, False).fit(1, cbs=at('after_batch', lambda o: found.append(refaults()), batch=2))
        assert refaults() > 10*found[0] + 20, found'''
    subprocess.run([sys.executable, '-c', code], check=True, cwd=Path(__file__).parent)
