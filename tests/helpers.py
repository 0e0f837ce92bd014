"Small real learners, and ways to look at them"
import copy, random, warnings
from contextlib import contextmanager

import numpy as np
import torch
from fastai.basics import Callback, DataLoaders, Learner, noop, set_seed
from fastai.callback.all import ProgressCallback
from torch import nn

import fastamp  # noqa: F401
from fastamp.cast.switch import registry
from fastamp.train.loop import guard_of
from fastamp.utils.writes import _watches

DTYPES = dict(fp16=torch.float16, bf16=torch.bfloat16, fp32=torch.float32)


def quiet(learn):
    learn.remove_cb(ProgressCallback).logger = noop
    return learn


def mlp(): return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
def cnn(): return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 1))


def make(model=mlp, n=6, shape=None, target=lambda y: y, loss=None, device='cpu', bs=16, seed=0, **kwargs):
    "A regression on `n` fixed batches. The same arguments give the same learner."
    set_seed(seed)
    shape = shape or ((3, 6, 6) if model is cnn else (8,))
    batches = [(x := torch.randn(bs, *shape), target(x.flatten(1)[:, :4].mean(1, keepdim=True))) for _ in range(n + 2)]
    dls = DataLoaders(batches[:n], batches[n:])
    dls._device = torch.device(device)
    return quiet(Learner(dls, model().to(device), loss or nn.MSELoss(), **dict(lr=1e-2, path='.') | kwargs))


def spoil(learn, i, value=torch.nan, loader=0, part=0):
    "Put `value` in batch `i`"
    learn.dls.loaders[loader][i][part].view(-1)[0] = value
    return learn


def state(learn):
    "A copy of the weights, the buffers and the optimizer's state"
    opt = [{k: s[k] for k in sorted(s)} for s in learn.opt.state_dict()['state']] if learn.opt else None
    return copy.deepcopy((dict(learn.model.state_dict()), opt))


def everything(learn):
    "All that a call which leaves no trace must not change"
    params = list(learn.model.parameters())
    tensors = state(learn), [p.grad if p.grad is None else p.grad.clone() for p in params], torch.get_rng_state()
    plain = (random.getstate(), np.random.get_state()[1].tolist(), [(p.stride(), p.requires_grad) for p in params], list(learn.cbs), sorted(vars(learn)),
             copy.deepcopy(vars(learn).get('amp_state')), learn.opt and copy.deepcopy(list(learn.opt.hypers)), id(learn.loss_func),
             [(m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in learn.model.modules()])
    return tensors, plain


@contextmanager
def no_trace(learn):
    tensors, plain = everything(learn)
    yield
    after = everything(learn)
    assert_same(after[0], tensors)
    for now, before in zip(after[1], plain): assert now == before, (now, before)


def assert_same(a, b): torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
def assert_finite(learn): assert all(t.isfinite().all() for t in learn.model.state_dict().values())


def is_stand_in(thing):
    "Whether `thing` has a subclass that passes for its own class"
    return any(base.__name__ == type(thing).__name__ and base.__module__ == type(thing).__module__ for base in type(thing).__bases__)


def assert_no_leak(learn=None):
    assert not torch.is_autocast_enabled('cpu') and not torch.is_autocast_enabled('cuda')
    assert torch.autocast_increment_nesting() == 1
    torch.autocast_decrement_nesting()
    assert torch._C._is_torch_function_enabled() and not torch.is_inference_mode_enabled()
    assert not torch._C._len_torch_dispatch_stack() and torch.is_autocast_cache_enabled()
    assert not torch.overrides._get_current_function_mode_stack() and not registry.users and not registry.active and not _watches
    if learn is None: return
    assert not any('forward' in vars(m) or is_stand_in(m) for m in learn.model.modules())
    assert not (learn.opt and {'step', 'zero_grad'} & set(vars(learn.opt))) and learn.recorder.run_train


@contextmanager
def outputs_of(module):
    "The dtypes that `module` returns"
    seen = []
    with module.register_forward_hook(lambda m, x, y: seen.append(y.dtype)): yield seen


def dtype_in_fit(learn, **kwargs):
    "The one dtype in which the first layer runs during a fit"
    with outputs_of(learn.model[0]) as seen: learn.fit(1, **kwargs)
    dtype, = set(seen)
    return dtype


@contextmanager
def caught():
    "The messages of fastamp's warnings, once the block has ended"
    messages = []
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter('always')
        try: yield messages
        finally: messages += [str(w.message) for w in log if w.category is UserWarning]


def at(event, action, order=0, batch=None):
    "A callback that calls `action(learn)` at `event` in training, at every batch or at just one"
    def run(cb):
        if cb.training and batch in (None, cb.train_iter): action(cb.learn)
    cb = Callback(**{event: run})
    cb.order = order
    return cb


@contextmanager
def checks_of(learn):
    "For each batch that is checked, the number of steps taken before it. Those that predict are apart."
    steps = dict(train=[], predict=[])
    def note(cb):
        batch = guard_of(cb.learn)._fit.batch
        if batch.verdict: steps['train' if cb.training else 'predict'].append(cb.amp_state['steps'] - cb.training)
    with learn.added_cbs(Callback(after_batch=note)), caught(): yield steps


def throw(exception):
    def action(learn): raise exception('on purpose')
    return action


class Scale(nn.Module):
    "Multiplies its input by one number, and its gradient by another"
    def __init__(self, forward=1., backward=None):
        super().__init__()
        self.factor, self.back = forward, backward
    def forward(self, x):
        y = x*self.factor
        if self.back is not None and y.requires_grad: y.register_hook(lambda g: g*self.back)
        return y
