"The loss scale stays useful, and each step is applied once, whole"
from functools import partial

import pytest
from fastai.basics import SGD, OptimWrapper
from helpers import *


def plain(): return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
def weighted(weights):
    "A loss times the weight for its step"
    def loss(p, y): return (p - y).square().mean()*weights(loss.learn.train_iter)
    loss.learn = make(plain, n=20, loss=loss, opt_func=SGD, lr=.05)
    return loss.learn
def close(a, b, atol=3e-3): torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=atol)


@pytest.mark.parametrize('check', [True, False])
def test_zero_gradients_do_not_raise_the_scale(check, silent):
    ours, exact = (weighted(lambda i: i >= 300 and i % 10 == 0) for _ in range(2))
    ours.to_fp16(check=check, growth_interval=20).fit(20); exact.fit(20)
    assert max(ours.mixed_precision.scales) <= 2**16 and ours.amp_report().skipped <= 2
    close(ours, exact, atol=.05)


def test_a_rare_large_gradient_brings_a_high_scale_down():
    learn = weighted(lambda i: 1 if i >= 200 and i % 10 == 0 else 1e-9).to_fp16()
    learn.fit(20)
    assert max(learn.mixed_precision.scales) > 2**24 and learn.amp_report().skipped <= 3


@pytest.mark.parametrize('options', [{}, dict(init_scale=1024)])
def test_nan_gradients_do_not_leave_the_scale_useless(options):
    learn = make(lambda: plain().append(Scale()), n=30, opt_func=SGD, lr=.05).to_fp16(**options)
    learn.fit(1)
    learn.model[3].back = torch.nan
    with caught(): learn.fit(1)
    learn.model[3].back, exact = None, make(lambda: plain().append(Scale()), n=30, opt_func=SGD, lr=.05)
    learn.fit(1); exact.fit(2)
    assert learn.mixed_precision.scales[2] >= 256
    close(learn, exact, atol=.02)


@pytest.mark.parametrize('event', ['before_batch', 'after_pred'])
def test_parameters_added_in_mid_epoch(event):
    def trained(prepare):
        learn, gain = prepare(make(plain, opt_func=SGD, lr=.05)), nn.Parameter(torch.ones(()))
        def use(learn):
            if learn.train_iter >= 2: learn.pred = learn.pred*gain
        learn.fit(1, cbs=[at(event, lambda o: o.opt.param_lists[-1].append(gain), 20, batch=2), at('after_pred', use, 30)])
        return gain
    got, want = trained(lambda o: o.to_fp16(init_scale=256)), trained(noop)
    assert abs(got - want) < 1e-3 < abs(want - 1)


def second_pass(scale, order):
    def again(learn):
        learn.opt.zero_grad()
        scale(learn, learn.loss_func(learn.model(*learn.xb), *learn.yb)).backward()
    return at('before_step', again, order)

def by_scaler(learn, loss): return learn.scaler.scale(loss) if getattr(learn, 'scaler', None) else loss


@pytest.mark.parametrize('scale, order', [(by_scaler, 0), (by_scaler, 20), (lambda learn, loss: loss, 0), (lambda learn, loss: loss, 20)])
def test_a_second_backward_pass(scale, order, silent):
    ours, exact = (make(plain, opt_func=SGD, lr=.05, cbs=second_pass(scale, order)) for _ in range(2))
    ours.to_fp16(init_scale=256).fit(2); exact.fit(2)
    close(ours, exact)


def test_a_gentle_backoff_gets_there():
    learn = make(plain, n=80, target=lambda y: 300 + 50*y).to_fp16(backoff_factor=.9, check=False)
    with caught(): learn.fit(1)
    assert 48 < learn.amp_report().skipped < 80


@pytest.mark.parametrize('bad, warns', [(3, False), (4, True)])
def test_many_skipped_steps_get_a_warning(mode, bad, warns):
    learn = make(n=60).to_fp16(amp_mode=mode, init_scale=2.**24)
    for i in range(bad): spoil(learn, 15 + 9*i)
    with caught() as warned: learn.fit(1)
    assert [('4 of the 60' in w and 'loss was not finite' in w) for w in warned[1:]] == [True]*warns


class RowNorm(torch.optim.Optimizer):
    "It has state, and views each gradient"
    def __init__(self, params, lr): super().__init__(params, dict(lr=lr))
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in reversed(group['params'])):
            self.state[p]['n'] = self.state[p].get('n', 0) + 1
            p.data -= .01/self.state[p]['n']*nn.functional.normalize(p.grad.view(len(p), -1)).view(p.shape)


def test_an_optimizer_may_view_its_gradients(silent):
    def new(): return make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(64, 1)), shape=(3, 6, 6), opt_func=partial(OptimWrapper, opt=RowNorm))
    (ours := new()).to_channels_last(use_amp=False).fit(1)
    (exact := new()).fit(1)
    close(ours, exact, atol=1e-5)


def test_parameters_replaced_in_mid_epoch_are_unscaled():
    def swap(learn):
        learn.model[3] = copy.deepcopy(learn.model[3])
        learn.opt.param_lists[0][-2], learn.opt.param_lists[0][-1] = learn.model[3].parameters()
    ours, exact = (make(opt_func=SGD, cbs=at('before_batch', swap, 20, batch=2)) for _ in range(2))
    ours.to_fp16(init_scale=256).fit(1); exact.fit(1)
    torch.testing.assert_close(ours.model.state_dict(), exact.model.state_dict(), rtol=0, atol=5e-3)
