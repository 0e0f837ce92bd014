"Nothing leaks, and nothing is poisoned"
import math

import pytest
from fastai.basics import SGD
from fastai.callback.all import (CancelBackwardException, CancelBatchException, CancelEpochException, CancelFitException, CancelStepException,
                                 CancelTrainException, CancelValidException, GradientAccumulation, GradientClip, TerminateOnNaNCallback)
from helpers import *

from fastamp import *

EVENTS = 'before_batch after_pred after_loss before_backward after_backward before_step after_step after_batch'.split()
CANCELS = [CancelBatchException, CancelBackwardException, CancelStepException, CancelTrainException, CancelValidException, CancelEpochException,
           CancelFitException]


@pytest.mark.parametrize('exception', [RuntimeError, KeyboardInterrupt, *CANCELS])
def test_any_exit_at_any_event(mode, exception, device):
    def new(): return make(lambda: mlp().append(nn.Sigmoid()), n=3, device=device).to_fp16(amp_mode=mode, init_scale=256, keep_fp32='3', check=False)
    for event in EVENTS:
        for order in 0, 20:
            learn = new()
            try: learn.fit(1, cbs=at(event, throw(exception), order, batch=1))
            except exception: pass
            assert_no_leak(learn)
            clean = new()
            clean.create_opt()
            clean.model.load_state_dict(learn.model.state_dict())
            clean.opt.load_state_dict(copy.deepcopy(learn.opt.state_dict()))
            learn.fit(1); clean.fit(1)
            assert_same(state(learn), state(clean))


@pytest.mark.parametrize('where', ['forward', 'backward', 'check'])
def test_an_interrupt_inside_the_model_undoes_the_batch(mode, where):
    learn, clean = make().to_fp16(amp_mode=mode, keep_fp32='3', check=where == 'check'), make().to_fp16(amp_mode=mode, keep_fp32='3')
    def stop(*args): raise KeyboardInterrupt
    hook = learn.model[0].weight.register_hook(stop) if where == 'backward' else learn.model[3].register_forward_hook(stop)
    with hook, pytest.raises(KeyboardInterrupt): learn.fit(1)
    assert_no_leak(learn)
    learn.fit(1); clean.fit(1)
    assert_same(state(learn), state(clean))


@pytest.mark.parametrize('event, exception, order', [
    ('before_step', CancelStepException, 0), ('before_step', CancelStepException, 20), ('before_step', CancelBatchException, 0),
    ('before_step', CancelBatchException, 20), ('after_step', CancelBatchException, 0), ('before_backward', CancelBackwardException, 0),
    ('before_backward', CancelBackwardException, 20)])
def test_cancelling_has_fp32s_effect(mode, event, exception, order):
    def trained(learn):
        learn.fit(1, cbs=[at(event, throw(exception), order, batch=i) for i in (0, 3)])
        return learn.model.state_dict()
    ours = make(opt_func=SGD, lr=.05).to_fp16(amp_mode=mode, init_scale=256, growth_interval=1)
    torch.testing.assert_close(trained(ours), trained(make(opt_func=SGD, lr=.05)), rtol=0, atol=5e-3)


def test_predicting_inside_and_after_a_fit(mode):
    def predictions(learn):
        got = []
        def predict(learn):
            with learn.removed_cbs(learn.recorder): got.append(learn.get_preds(dl=learn.dls.valid)[0])
        learn.fit(2, cbs=at('after_train', predict, 60))
        return got + [learn.get_preds(dl=learn.dls.valid, inner=True)[0]]
    learn = make().to_fp16(amp_mode=mode, init_scale=256)
    torch.testing.assert_close(predictions(learn), predictions(make()), rtol=0, atol=.05)
    assert len(learn.mixed_precision.scales) == 12


def test_predicting_in_the_middle_of_a_batch(mode):
    def predict(learn):
        held = {k: getattr(learn, k) for k in 'xb yb pred loss loss_grad dl iter n_iter training'.split()}
        with learn.removed_cbs(learn.recorder): learn.get_preds(dl=learn.dls.valid, inner=True)
        vars(learn).update(held)
        learn.model.train()
    plain, busy = make().to_fp16(amp_mode=mode), make().to_fp16(amp_mode=mode)
    plain.fit(1); busy.fit(1, cbs=at('before_step', predict, 20))
    assert_same(state(busy), state(plain))


def test_no_scaled_gradient_outlives_its_fit():
    learn = make(opt_func=SGD).to_fp16(init_scale=1024)
    learn.fit(1, cbs=GradientAccumulation(64))
    assert 0 < max(p.grad.abs().max() for p in learn.model.parameters()) < 2
    before = learn.final_record[1]
    learn.to_fp32().fit(1)
    assert learn.final_record[1] < before


def test_gradients_outside_the_optimizer_are_unscaled_too():
    def trained(learn):
        learn.fit(1, cbs=GradientClip(5.))
        return learn.model[3].weight
    def new(): return make(n=1, opt_func=SGD, lr=.1, splitter=lambda m: list(m[3].parameters()))
    torch.testing.assert_close(trained(new().to_fp16(init_scale=1024)), trained(new()), rtol=0, atol=1e-3)


@pytest.mark.parametrize('value, part, i', [(math.nan, 0, 2), (math.inf, 0, 0), (math.nan, 1, 5), (-math.inf, 1, 2)])
def test_a_bad_batch_is_as_if_it_were_not_there(mode, value, part, i, device):
    learn, clean = (make(device=device).to_fp16(amp_mode=mode, init_scale=256) for _ in range(2))
    del clean.dls.loaders[0][i]
    losses = []
    with caught() as warned: spoil(learn, i, value, part=part).fit(2, cbs=at('after_batch', lambda o: losses.append(o.loss.item()), 100))
    clean.fit(2)
    assert_same((state(learn), learn.recorder.losses, list(learn.final_record)), (state(clean), clean.recorder.losses, list(clean.final_record)))
    assert [j for j, loss in enumerate(losses) if not math.isfinite(loss)] == [i, i + 6]
    assert (learn.amp_report().steps, learn.amp_report().skipped) == (12, 2)
    assert len(warned) == 1 and ['in the input', 'in the target'][part] in warned[0]


def test_a_bad_batch_inside_an_accumulation(mode):
    learn, clean = (make().to_fp16(amp_mode=mode, init_scale=256, check=False) for _ in range(2))
    with caught(): spoil(learn, 0).fit(1, cbs=GradientAccumulation(48))
    del clean.dls.loaders[0][:3]
    clean.fit(1, cbs=GradientAccumulation(48))
    assert_finite(learn)
    assert_same(list(learn.model.parameters()), list(clean.model.parameters()))
    assert (learn.amp_report().skipped, learn.mixed_precision.scales) == (1, clean.mixed_precision.scales) and math.isfinite(learn.final_record[0])


def test_a_bad_batch_does_not_stay_in_recurrent_state(mode):
    class Recurrent(nn.Module):
        def __init__(self): super().__init__(); self.cell, self.head = nn.GRUCell(8, 8), nn.Linear(8, 1)
        def reset(self): self.h = None
        def forward(self, x):
            self.h = (h := self.cell(x, self.h)).detach()
            return self.head(h)
    learn = spoil(make(Recurrent).to_fp16(amp_mode=mode, init_scale=256), 2)
    with caught(): learn.fit(1)
    assert learn.amp_report().skipped == 1


def test_terminate_on_nan_still_stops(mode):
    learn = spoil(make().to_fp16(amp_mode=mode), 2)
    with caught(): learn.fit(3, cbs=TerminateOnNaNCallback())
    assert learn.amp_report().steps == 3
    assert_finite(learn)


@pytest.mark.parametrize('check', [True, False])
@pytest.mark.parametrize('cause', ['gradients', 'loss'])
def test_a_collapsed_run_raises_and_keeps_the_last_good_weights(mode, cause, check):
    learn = make(lambda: mlp().append(Scale())).to_fp16(amp_mode=mode, check=check)
    learn.fit(1)
    good, last = state(learn), learn.model[4]
    setattr(last, 'back' if cause == 'gradients' else 'factor', math.inf)
    with caught(), pytest.raises(FloatingPointError, match=f'the {cause} w.* not finite.*lower learning rate') as error: learn.fit(20)
    assert learn.amp_report().steps <= 6 + 50 and ('fp32 has it too' in str(error.value)) == check
    assert_same(state(learn), good)
    last.back, last.factor, skipped = None, 1., learn.amp_report().skipped
    learn.fit(1)
    assert learn.amp_report().skipped <= skipped + 1 and not torch.equal(learn.model[0].weight, good[0]['0.weight'])


def test_a_fit_that_takes_no_step_says_so():
    with pytest.warns(UserWarning, match='changed no weight'): make().to_fp16(init_scale=2.**40).fit(1)


@pytest.mark.parametrize('size', [100, 300, 900])
@pytest.mark.parametrize('check', [True, False])
def test_finding_the_scale_costs_no_step(size, check):
    def new(): return make(lambda: nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)), n=40, target=lambda y: size + y*size/3, lr=.1)
    learn, exact = new().to_fp16(check=check), new()
    for _ in range(4): learn.fit(1); exact.fit(1)
    assert learn.amp_report().skipped == 0 and learn.amp_report().loss_scale < 2**16 and learn.final_record[1] < 1.5*exact.final_record[1]


def test_init_scale_is_obeyed():
    learn = make(n=20, target=lambda y: 300 + y).to_fp16(init_scale=2.**16, check=False)
    learn.fit(1)
    assert learn.mixed_precision.scales[-1] == 2.**(16 - learn.amp_report().skipped) < 2**10
    learn.to_fp16(init_scale=.5).fit(1)
    assert learn.mixed_precision.scales[0] == .5


@pytest.mark.parametrize('stop_div', [True, False])
def test_lr_find_diverges_without_a_trace(mode, stop_div):
    learn, losses = make(opt_func=SGD).to_fp16(amp_mode=mode), []
    learn.add_cb(at('after_loss', lambda o: losses.append(o.loss.item()))).fit(1)
    before, record = state(learn), copy.deepcopy(learn.amp_state)
    def blow_up(learn): learn.model[0].weight.data.mul_(1e38).mul_(10)
    with caught() as warned:
        found = learn.add_cb(at('after_step', blow_up, batch=30)).lr_find(stop_div=stop_div)
    assert sum(not math.isfinite(loss) for loss in losses) == (5 if stop_div else 69) and found.valley > 0
    assert learn.amp_state == record and not warned
    assert_same(state(learn), before)


def test_lr_find_that_diverges_at_once(mode):
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), opt_func=SGD).to_fp16(amp_mode=mode)
    with pytest.warns(UserWarning, match='lower `start_lr`'): assert math.isnan(learn.lr_find(start_lr=1e20, end_lr=1e30).valley)
    assert_finite(learn)
    assert learn.amp_report().steps == 0


def test_a_recurring_bad_gradient_does_not_wear_the_scale_down(mode):
    learn = spoil(make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), n=10).to_fp16(amp_mode=mode), 4, math.inf)
    with caught() as warned: learn.fit(30)
    assert min(learn.mixed_precision.scales) >= (16 if mode == 'fp16' else 1) and len(warned) == 1 and 'although the loss was' in warned[0]


@pytest.mark.parametrize('event', ['before_train', 'before_batch', 'after_backward', 'after_batch'])
@pytest.mark.parametrize('switch', [Learner.to_fp32, Learner.to_bf16, Learner.to_fp16, lambda learn: learn.add_cb(MixedPrecision('bf16'))])
def test_switching_precision_in_the_middle_of_an_accumulation(switch, event):
    learn, done = make(opt_func=SGD).to_fp16(init_scale=4096), []
    def once(learn):
        if learn.epoch == 1 and not done: done.append(switch(learn))
    learn.fit(3, cbs=[GradientAccumulation(64), at(event, once)])
    assert done and all(p.abs().max() < 2 and p.grad.abs().max() < 10 for p in learn.model.parameters())
    assert_no_leak(learn)


def test_a_users_own_nan_guard_costs_no_good_step(mode):
    def guard(learn):
        if not learn.loss.isfinite(): raise CancelBatchException
    learn = spoil(spoil(make().to_fp16(amp_mode=mode, init_scale=256), 0), 2)
    with caught(): learn.fit(1, cbs=[at('after_loss', guard), at('after_batch', lambda o: o.smooth_loss, 60)])
    assert (learn.amp_report().steps, learn.amp_report().skipped) == (4, 0)
    assert_finite(learn)


def test_the_running_statistics_of_a_loss_stay_clean(mode):
    class Centred(nn.Module):
        def __init__(self): super().__init__(); self.register_buffer('centre', torch.zeros(()))
        def forward(self, pred, y):
            self.centre = .9*self.centre + .1*pred.mean().detach()
            return (pred - self.centre - y).square().mean()
    learn = spoil(make(loss=Centred()).to_fp16(amp_mode=mode, init_scale=256), 1)
    with caught(): learn.fit(1)
    assert learn.amp_report().skipped == 1


def test_a_bad_batch_does_not_end_lr_find(mode):
    learn = spoil(make().to_fp16(amp_mode=mode), 1)
    learn.lr_find(end_lr=1e-3, show_plot=False)
    assert len(learn.recorder.losses) > 75
