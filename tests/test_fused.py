"The fused step against fastai's own"
from functools import partial

import pytest
from fastai.basics import SGD, Adam, OptimWrapper, RAdam, params, ranger
from helpers import *
from torch.utils._python_dispatch import TorchDispatchMode

OPTIMIZERS = dict(adam=Adam, adam_l2=partial(Adam, decouple_wd=False), sgd=SGD, momentum=partial(SGD, mom=.9),
                  momentum_l2=partial(SGD, mom=.9, decouple_wd=False))


def in_fp32(learn, channels_last=False): return learn.to_fast('fp32', channels_last, compile=False, tf32=False)
def close(a, b): torch.testing.assert_close(state(a), state(b), rtol=1e-3, atol=2e-5, check_stride=False)
def smooth(): return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(64, 1))


@pytest.mark.parametrize('wd_bn_bias', [False, True])
@pytest.mark.parametrize('name', OPTIMIZERS)
def test_groups_schedules_and_freezing(name, wd_bn_bias, device):
    def trained(prepare):
        learn = prepare(make(smooth, shape=(3, 6, 6), opt_func=OPTIMIZERS[name], wd=.3, wd_bn_bias=wd_bn_bias, device=device,
                             splitter=lambda m: [params(m[:3]), params(m[3:])]))
        learn.fine_tune(2, 1e-2)
        learn.freeze()
        learn.fit_flat_cos(1, slice(1e-3, 1e-2))
        return learn
    close(trained(in_fp32), trained(lambda learn: learn))


def operations_in_a_step(learn):
    ops, events = [], []
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(str(func))
            return func(*args, **(kwargs or {}))
    count = Count()
    learn.fit(1, cbs=[at('before_step', lambda o: (events.append('before'), count.__enter__()), 20, batch=5),
                      at('after_batch', lambda o: count.__exit__(None, None, None), -20, batch=5), at('after_step', lambda o: events.append('after'), batch=5)])
    assert events == ['before', 'after']
    return ' '.join(ops)


def test_the_kernels_are_fused_unless_turned_off(mode):
    ops = operations_in_a_step(make().to_fp16(amp_mode=mode))
    assert '_fused_adamw_' in ops and '_foreach_zero_' in ops and 'addcdiv' not in ops
    assert '_foreach_add_' in operations_in_a_step(make(opt_func=SGD).to_fp16(amp_mode=mode))
    assert 'addcdiv' in operations_in_a_step(make().to_fp16(amp_mode=mode, fused=False))


@pytest.mark.parametrize('opt_func', [RAdam, ranger, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_any_other_optimizer_takes_its_own_step(opt_func):
    ours, theirs = in_fp32(make(opt_func=opt_func)), make(opt_func=opt_func)
    ours.fit(2); theirs.fit(2)
    assert_same(ours.model.state_dict(), theirs.model.state_dict())


class Odd(nn.Module):
    "A weight used in every other batch, one that is a strided view, and one in fp64"
    def __init__(self):
        super().__init__()
        self.a, self.b, self.calls = nn.Linear(8, 1), nn.Linear(8, 1), 0
        self.view, self.wide = nn.Parameter(torch.ones(16)[::2]), nn.Parameter(torch.ones(8, dtype=torch.float64))
    def forward(self, x):
        self.calls += 1
        return self.a(x*self.view*self.wide.float()) + (self.b(x) if self.calls % 2 == 0 else 0)


@pytest.mark.parametrize('splitter', [params, lambda m: [params(m), params(m.a)]], ids=['once', 'a weight listed twice'])
def test_odd_parameters(splitter):
    ours, theirs = in_fp32(make(Odd, splitter=splitter)), make(Odd, splitter=splitter)
    ours.fit(2); theirs.fit(2)
    close(ours, theirs)


@pytest.mark.parametrize('opt_func', [Adam, partial(OptimWrapper, opt=torch.optim.AdamW, fused=True)])
def test_state_survives_layout_switches_and_loads(opt_func, device):
    def new(): return make(smooth, shape=(3, 6, 6), opt_func=opt_func, device=device)
    theirs, ours = new(), in_fp32(new())
    for _ in range(4): theirs.fit(1)
    ours.fit(1)
    in_fp32(ours, channels_last=True).fit(1)
    ours.save('last')
    ours = in_fp32(new()).load('last')
    ours.fit(1)
    ours.save('first')
    ours = in_fp32(new(), channels_last=True)
    ours.fit(1)
    ours.load('first').fit(1)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize('event', ['after_pred', 'before_backward', 'before_step', 'after_batch'])
def test_a_callback_finds_the_gradients_that_fastai_would_have(event):
    def trained(prepare):
        def nudge(learn):
            if learn.train_iter >= 3: learn.model.b.weight.grad += 1
        learn = prepare(make(Odd))
        learn.fit(2, cbs=at(event, nudge, 20))
        assert not learn.model.a.weight.grad.any()
        return learn
    close(trained(in_fp32), trained(lambda learn: learn))


def add_decay(model):
    for p in model.parameters():
        if p.grad is not None: p.grad.data.add_(p.data)

@pytest.mark.parametrize('event', ['before_batch', 'after_batch'])
def test_a_callbacks_writes_to_zeroed_gradients_count(event, device):
    ours, exact = (make(opt_func=SGD, lr=.1, device=device, cbs=at(event, lambda o: add_decay(o.model))) for _ in range(2))
    ours.to_bf16().fit(1); exact.fit(1)
    torch.testing.assert_close(ours.model.state_dict(), exact.model.state_dict(), rtol=0, atol=.02)
