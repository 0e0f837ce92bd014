"The check that is on by default, and what it does about its findings"
import math

import pytest
from fastai.basics import SGD, event
from fastai.callback.all import CancelBatchException, GradientAccumulation
from helpers import *
from sick import *


def forward_calls(learn, **kwargs):
    "How often the model's own `forward` runs in a fit, attempts and trials alike"
    calls = []
    with learn.model.register_forward_pre_hook(lambda *_: calls.append(1)), caught(): learn.fit(1, **kwargs)
    return len(calls)


def test_it_runs_once_silently_and_fires_no_event(mode, silent):
    def events(check):
        seen = []
        spy = Callback(**{e: (lambda cb, e=e: seen.append(e)) for e in dir(event) if not e.startswith('_') and e in Callback._methods})
        make(cbs=spy).to_fp16(amp_mode=mode, check=check).fit(1)
        return seen
    assert events(True) == events(False)
    learn = make().to_fp16(amp_mode=mode)
    assert forward_calls(learn) == 8 == forward_calls(make().to_fp16(amp_mode=mode, check=False)) and learn.amp_report().check == 'safe'


def test_it_sees_the_batch_as_the_model_does():
    def amplify(learn): learn.xb = (learn.x*1e5,)
    learn = make().to_fp16()
    with caught(): learn.fit(1, cbs=at('before_batch', amplify, 70))
    assert list(learn.amp_report().keep_fp32) == ['0'] and learn.amp_state['history']['repairs'] == [0]


def test_an_overflow_is_repaired_with_one_warning(device):
    learn, pasted = loud(device=device).to_fp16(), loud(device=device)
    with caught() as warned: learn.fit(2); learn.fit(1)
    assert len(warned) == 1 and "keep_fp32=['0']" in warned[0] and learn.amp_report().amp_mode == 'fp16' and learn.check_amp(verbose=False)
    with caught() as warned: pasted.to_fp16(keep_fp32=['0']).fit(3)
    assert not warned
    assert_same(state(learn), state(pasted))


def test_a_model_with_no_smaller_repair_ends_in_a_good_guarded_fp32_run(mode, monkeypatch):
    def new(): return make(lambda: nn.Conv2d(3, 1, 6), shape=(3, 6, 6), target=lambda y: y[..., None, None])
    learn, exact = spoil(new().to_fp16(amp_mode=mode, fused=False), 3), new()
    del exact.dls.loaders[0][3]
    with broken_convolutions('zeros'), caught() as warned: learn.fit(2)
    exact.fit(2)
    assert_same(state(learn), state(exact))
    assert len(warned) == 2 and 'kernel is wrong' in warned[0] and 'goes on in fp32' in warned[0] and 'in the input' in warned[1]
    report = learn.amp_report()
    assert (report.amp_mode, report.skipped) == ('fp32', 2) and 'fell back' in report.check and 'amp_mode' not in report.hyperparameters()
    del learn.dls.loaders[0][3]
    with caught() as warned: learn.fit(1)
    assert 'Training in fp32' in warned[0] and learn.amp_report().amp_mode == 'fp32'
    monkeypatch.setattr(fastamp.train.repairs, 'device_name', lambda device: 'a sound card')
    with caught(): learn.fit(1)
    assert learn.amp_report().amp_mode == mode


@pytest.mark.parametrize('backward', [False, True])
@pytest.mark.parametrize('wrong', ['zeros', 'noise'])
def test_no_step_is_taken_with_a_wrong_kernel(mode, wrong, backward):
    learn, pasted = make(cnn).to_fp16(amp_mode=mode), make(cnn).to_fp16(amp_mode=mode, keep_fp32=nn.Conv2d)
    with broken_convolutions(wrong, backward), caught() as warned: learn.fit(1)
    pasted.fit(1)
    assert_same(state(learn), state(pasted))
    assert len(warned) == 1 and '(Conv2d)' in warned[0] and 'kernel is wrong' in warned[0]


def test_raise_and_off():
    learn = loud().to_fp16(check='raise')
    before = copy.deepcopy(learn.model.state_dict())
    for _ in range(2):
        with pytest.raises(FloatingPointError, match=r"`0` \(Linear\) reaches.*keep_fp32=\['0'\]"): learn.fit(1)
    assert_same(learn.model.state_dict(), before)
    with caught(): learn.to_fp16(check=False).fit(1)
    assert (learn.amp_report().skipped, learn.amp_report().keep_fp32, learn.amp_report().check) == (6, {}, None)
    with broken_convolutions('zeros'), pytest.raises(FloatingPointError, match='kernel is wrong'): make(cnn).to_fp16(check='raise').fit(1)


def test_a_bad_first_batch_only_puts_the_check_off():
    learn = spoil(loud().to_fp16(check='raise'), 0)
    with caught(), pytest.raises(FloatingPointError, match=r'`0` \(Linear\) reaches'): learn.fit(1)
    assert learn.amp_report().steps == 1


@pytest.mark.parametrize('accumulate', [1, 2])
def test_an_overflow_in_the_middle_of_an_epoch(accumulate, device):
    learn = make(n=20, device=device).to_fp16(init_scale=256)
    for x, _ in learn.dls.train[11:]: x *= 1e5
    with caught() as warned: learn.fit(1, cbs=GradientAccumulation(16*accumulate))
    assert learn.amp_report().skipped == 1 and list(learn.amp_report().keep_fp32) == ['0'] and len(warned) == 1
    assert_finite(learn)


@pytest.mark.parametrize('targets', [True, False])
def test_an_overflow_outside_training_is_repaired_and_run_again(targets):
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)))
    learn.dls.n_inp = 1
    dl = [(x*1e5, y)[:1 + targets] for x, y in learn.dls.valid]
    exact = learn.get_preds(dl=dl)[0]
    with pytest.warns(UserWarning, match='now keeps `0`'): ours = learn.to_fp16().get_preds(dl=dl)[0]
    torch.testing.assert_close(ours, exact, rtol=0, atol=5e-3)


@pytest.mark.parametrize('first', [0, 3])
def test_an_overflow_that_the_users_own_guard_cancels_is_repaired(first):
    def guard(learn):
        if not learn.loss.isfinite(): raise CancelBatchException
    learn = make().to_fp16()
    for x, _ in learn.dls.train[first:]: x *= 1e5
    with caught() as warned: learn.fit(1, cbs=at('after_loss', guard))
    assert (list(learn.amp_report().keep_fp32)[:1], learn.amp_report().steps) == (['0'], 5) and 'now keeps `0`' in warned[0]


def test_check_raise_raises_once_in_validation():
    learn = make().to_fp16(check='raise')
    learn.dls.valid[1][0].mul_(1e6)
    with pytest.raises(FloatingPointError) as raised: learn.fit(1)
    assert raised.value.__context__ is None


def test_nan_in_validation_data_is_explained_and_left_true(mode):
    learn = spoil(make().to_fp16(amp_mode=mode), 1, loader=1)
    with caught() as warned: learn.fit(3)
    assert len(warned) == 1 and 'outside training' in warned[0] and 'in the input' in warned[0] and math.isnan(learn.final_record[1])


def test_replays_are_bounded(mode):
    learn = make(n=200).to_fp16(amp_mode=mode)
    for i in range(200):
        if i % 20 != 19: spoil(learn, i)
    assert forward_calls(learn) < 202*1.1 and learn.amp_report().amp_mode == mode


def test_repairs_are_saved_and_weights_alone_are_checked_again():
    learn = loud().to_fp16()
    with caught(): learn.fit(1)
    learn.save('all'); learn.save('weights', with_opt=False)
    resumed = make().load('all').to_fp16()
    assert forward_calls(resumed) == 8 and list(resumed.amp_report().keep_fp32) == ['0']
    other = make().to_fp16()
    other.fit(1)
    with pytest.warns(UserWarning, match='now keeps `0`'): other.load('weights', with_opt=False).fit(1)
    assert other.amp_state['history']['repairs'] == [6] and other.amp_report().skipped <= 1


def test_lr_find_keeps_only_what_its_first_batch_found():
    learn = loud(opt_func=SGD).to_fp16()
    with caught() as warned: learn.lr_find(end_lr=1e12, stop_div=False, show_plot=False, suggest_funcs=None)
    assert len(warned) == 1 and len(learn.recorder.losses) < 100 and learn.amp_report().steps == 0
    assert forward_calls(learn) == 8 and (list(learn.amp_report().keep_fp32), learn.amp_report().amp_mode) == (['0'], 'fp16')


def test_a_tiny_loss_starts_at_a_scale_that_holds_it(silent):
    learn = make(loss=lambda p, y: (p - y).square().mean()*1e-13, opt_func=SGD, lr=1e12).to_fp16()
    before = learn.validate()[0]
    learn.fit(3)
    assert learn.final_record[1] < before/2


def test_lazy_layers(mode, silent):
    def trained(check):
        learn = make(lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 1))).to_fp16(amp_mode=mode, check=check)
        learn.fit(1)
        return learn
    assert_same(state(checked := trained(True)), state(trained(False)))
    assert checked.amp_report().check == 'safe'


def test_earlier_bad_losses_do_not_delay_a_repair():
    def loss(p, y): return nn.functional.mse_loss(p, y)*(torch.nan if y[0] == 7 else 1)
    learn = make(n=80, loss=loss).to_fp16(init_scale=256)
    for i in range(0, 56, 2): spoil(learn, i, 7, part=1)
    for x, _ in learn.dls.train[57:]: x *= 1e5
    with caught(): learn.fit(1)
    assert learn.amp_report().skipped <= 28 + 2 and list(learn.amp_report().keep_fp32) == ['0']


def test_unfreezing_checks_again():
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), Scale(backward=1e-15), nn.Linear(8, 1)), splitter=lambda m: [[*m[i].parameters()] for i in (0, 2)])
    learn.to_fp16().freeze()
    learn.fit(1)
    assert learn.amp_report().check == 'safe'
    learn.unfreeze()
    with pytest.warns(UserWarning, match='underflows'): learn.fit(1)


def test_a_check_that_cannot_run_says_so(mode, device):
    def hungry(below, x, *args):
        if x.dtype is torch.float32: raise torch.OutOfMemoryError('no room')
        return below(x, *args)
    learn = make(lambda: nn.Sequential(nn.Linear(8, 1), nn.Tanh()), device=device).to_fp16(amp_mode=mode, init_scale=256)
    with Switch({('tanh', 'BackendSelect'): hungry}).on(Undo()):
        with caught() as warned: learn.fit(2)
        with pytest.raises(torch.OutOfMemoryError): learn.check_amp()
    assert len(warned) == 1 and 'The check could not run' in warned[0] and 'no room' in warned[0]
    assert learn.amp_report().check.startswith('could not run') and (learn.amp_report().steps, learn.amp_report().skipped) == (12, 0)
