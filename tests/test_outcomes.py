"Runs that 16 bits would spoil quietly, at any time and in either pass, end as fp32's do"
import pytest
import torch.nn.functional as F
from fastai.basics import SGD
from fastai.callback.all import GradientAccumulation
from helpers import *
from sick import broken_convolutions


def both(new, prepare, epochs=4, lr=1e-2, **kwargs):
    "A learner that was `prepare`d and one in fp32, both trained, and the former's warnings"
    learn = prepare(new())
    with caught() as warned: learn.fit(epochs, lr, wd=0, **kwargs)
    (exact := new()).fit(epochs, lr, wd=0, **kwargs)
    return learn, exact, warned

def final_loss(learn): return learn.recorder.values[-1][1]
def kept(learn): return list(learn.amp_report().keep_fp32)
def linear(outputs=1): return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, outputs))


def test_a_loss_that_magnifies_the_outputs_rounding():
    def new():
        learn = make(linear, n=12, loss=lambda p, y: F.mse_loss((p - 3)*200, y))
        learn.model[1].weight.data /= 200
        learn.model[1].bias.data.fill_(3)
        return learn
    learn, exact, warned = both(new, Learner.to_bf16, lr=1e-4)
    assert kept(learn) == ['1'] and final_loss(learn) == pytest.approx(final_loss(exact), rel=.1) and '`1` (Linear)' in warned[0]


def test_accumulation_does_not_shrink_the_checked_loss():
    learn = make(n=4).to_bf16()
    want = learn.check_amp(verbose=False).loss
    learn.fit(1, 0., cbs=GradientAccumulation(64))
    assert learn.amp_report().loss == pytest.approx(want, rel=1e-5)


def test_a_kernel_has_not_passed_on_a_zero_gradient():
    learn = make(cnn).to_bf16()
    nn.init.zeros_(learn.model[5].weight)
    with broken_convolutions('noise', backward=True), pytest.warns(UserWarning, match='kernel is wrong'): learn.fit(1)


def test_a_batchnorm_that_starts_at_zero_is_no_alarm(silent):
    learn = make(cnn).to_bf16()
    nn.init.zeros_(learn.model[1].weight); nn.init.constant_(learn.model[1].bias, 1e-3)
    learn.fit(2, 2e-6)
    assert learn.amp_report().check == 'safe'


def test_a_loss_whose_gradient_alone_is_wrong():
    def loss(p, y): return 1000 + ((z := (p - y + 300) @ torch.eye(1)).float() - 300).square().mean() + 0*z.mean()
    assert [f[:2] for f in make(linear, loss=loss).check_amp('bf16', verbose=False).findings] == [('loss', '(loss)')]


@pytest.mark.parametrize('axis', [1, 3])
def test_one_coarse_channel_of_an_image(axis):
    levels = torch.tensor([0., 0., 500., 0.])[:, None, None]
    learn = make(lambda: nn.Sequential(nn.Conv2d(4, 4, 1)), shape=(4, 8, 8), loss=lambda p, y: F.l1_loss(p, y))
    learn.model[0].bias.data = levels.flatten().clone()
    learn.dls.train[:] = [(x, (x + levels).movedim(1, axis)) for x, _ in learn.dls.train]
    learn.add_cb(Callback(after_pred=lambda cb: setattr(cb.learn, 'pred', cb.pred.movedim(1, axis))))
    assert [f[:2] for f in learn.check_amp('bf16', verbose=False).findings] == [('coarse', '0')]


def test_an_output_that_is_wholly_wrong_is_never_tolerated():
    class Faint(nn.Sequential):
        def forward(self, x): return (super().forward(x)*1e-8).float()*1e8
    learn, exact, warned = both(lambda: make(lambda: Faint(*linear())), Learner.to_fp16)
    assert kept(learn) == ['1'] and final_loss(learn) == pytest.approx(final_loss(exact), rel=.1)


def test_the_report_shows_a_repair_made_after_the_last_step():
    learn = make(linear).to_fp16()
    learn.fit(1)
    with pytest.warns(UserWarning, match='The 6 steps so far ran without that'): learn.get_preds(dl=[(torch.randn(4, 8)*1e6,)])
    assert 'kept in fp32 to predict in fp16: 0' in repr(learn.amp_report()) and kept(learn) == []


def test_a_floor_that_shows_only_as_the_loss_falls():
    def new():
        learn = make(linear, n=40, target=lambda y: 12 + y/4)
        learn.model[1].bias.data.fill_(12)
        return learn
    learn, exact, _ = both(new, Learner.to_bf16, lr=3e-3)
    assert kept(learn) == ['1'] and learn.amp_state['history']['repairs'][0] > 0 and final_loss(learn) < final_loss(exact) + 2e-5


def test_a_forecast_that_adds_a_change_to_a_large_level():
    class Next(nn.Module):
        def __init__(self): super().__init__(); self.change = linear()
        def forward(self, x): return (change := self.change(x[:, 1:])) + x[:, :1].to(change.dtype)
    def new():
        learn = make(Next, n=20)
        for dl in learn.dls.loaders: dl[:] = [(torch.cat([level := 500*torch.randn(16, 1), x], 1), level + y + x[:, 7:]/20) for x, y in dl]
        return learn
    learn, exact, _ = both(new, Learner.to_bf16)
    assert kept(learn) == ['change.1'] and final_loss(learn) == pytest.approx(final_loss(exact), abs=1e-3)


@pytest.mark.parametrize('task', ['classes', 'values'])
def test_a_run_that_overfits_is_no_alarm(task, mode, silent):
    outputs, target, loss = (4, lambda y: torch.randint(4, (16,)), nn.CrossEntropyLoss()) if task == 'classes' else (1, torch.randn_like, None)
    learn = make(lambda: nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, outputs)), n=2, target=target, loss=loss).to_fp16(amp_mode=mode)
    learn.fit_one_cycle(400, 3e-2, wd=0)
    assert learn.recorder.losses[-1] < 1e-3 and learn.amp_report().check == 'safe'


class Sometimes(nn.Module):
    "Its second branch overflows fp16, and runs only for a batch of 15"
    def __init__(self): super().__init__(); self.usual, self.rare = nn.Linear(8, 1), nn.Sequential(nn.Linear(8, 1), nn.Tanh())
    def forward(self, x): return self.rare(x*3e5) if len(x) == 15 else self.usual(x)


@pytest.mark.parametrize('loader', [0, 1])
def test_a_module_is_checked_when_it_first_runs(loader, device):
    learn = make(Sometimes, n=12, device=device).to_fp16()
    i = [11, 1][loader]
    learn.dls.loaders[loader][i] = tuple(t[:15] for t in learn.dls.loaders[loader][i])
    with pytest.warns(UserWarning, match='now keeps `rare.0`'): learn.fit(1)
    assert learn.amp_state['history']['repairs'] == [11 + loader] and learn.amp_report().skipped == 0


def test_a_longer_sequence_is_checked():
    class Mean(nn.Module):
        def forward(self, h): return h.new_zeros(len(h), 1, 16).index_add(1, torch.zeros(h.shape[1]).long(), h)[:, 0]/h.shape[1]
    learn = make(lambda: nn.Sequential(nn.Linear(8, 16), Mean(), nn.Linear(16, 1)), shape=(4, 8), n=12, bs=4).to_bf16()
    x, y = learn.dls.train[10]
    learn.dls.train[10] = x.repeat(1, 500, 1), y
    with pytest.warns(UserWarning, match=r'now keeps `1` \(Mean\)'): learn.fit(1)
    assert learn.amp_state['history']['repairs'] == [10]


def test_checks_get_ever_rarer():
    learn = make(n=10).to_bf16()
    with checks_of(learn) as steps: learn.fit(20, 0.)
    assert steps == dict(train=[0, 2, 8, 32, 128], predict=[10, 20, 40, 80, 160]) and learn.amp_report().checked_at == 128
    assert 'at step 128' in repr(learn.amp_report())


@pytest.mark.parametrize('prepare', [lambda o: o.to_channels_last(use_amp=False), lambda o: o.to_channels_last('bf16'), lambda o: o.to_fast('fp32', True, False)])
def test_a_layout_that_changes_the_result_is_left(prepare):
    class FirstPixels(nn.Module):
        def forward(self, x): return x.as_strided((len(x), 8), (x[0].numel(), 16))
    def new(): return make(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), FirstPixels(), nn.Linear(8, 1)), shape=(3, 6, 6))
    learn, exact, warned = both(new, prepare, 2)
    assert final_loss(learn) == pytest.approx(final_loss(exact), rel=.05) and len(warned) == 1 and 'switches off channels-last' in warned[0]
    assert (learn.amp_report().layout, kept(learn)) == ('contiguous', [])
    with learn.amp_ctx(): assert learn.model[0](learn.dls.train[0][0]).is_contiguous()


# The backward pass


def clip(m, x, y):
    if y.requires_grad: y.register_hook(lambda grad: grad.clamp(-.01, .01))

class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x*1
    @staticmethod
    def backward(ctx, grad): return grad.sign()/100

SCALE_BLIND = {'a hook': lambda m: m.register_forward_hook(clip), 'a function': lambda m: m.register_forward_hook(lambda m, x, y: Sign.apply(y)),
               "a module's hook": lambda m: m.register_full_backward_hook(lambda m, into, out: (into[0].clamp(-1e-3, 1e-3),))}


@pytest.mark.parametrize('add', SCALE_BLIND.values(), ids=SCALE_BLIND)
def test_code_that_the_loss_scale_does_not_pass_through(add, device):
    def new():
        learn = make(linear, opt_func=SGD, device=device)
        add(learn.model[1])
        return learn
    learn, exact, warned = both(new, Learner.to_fp16, 2, .05)
    torch.testing.assert_close(learn.model.state_dict(), exact.model.state_dict(), atol=5e-3, rtol=0)
    assert len(warned) == 1 and 'switches off the loss scale' in warned[0] and (kept(learn), learn.amp_report().loss_scale) == ([], None)


@pytest.mark.parametrize('lean', [False, True])
def test_a_weight_that_is_used_a_thousand_times(lean):
    class Steps(nn.Module):
        def __init__(self): super().__init__(); self.first, self.cell = nn.Linear(8, 128), nn.Linear(128, 8)
        def forward(self, x):
            h = self.first(x).float()
            return torch.stack([self.cell(h).float() for _ in range(1000)]).mean((0, 2))[:, None]
    def new(): return make(Steps, n=1, opt_func=SGD)
    learn, exact, warned = both(new, lambda o: o.to_bf16(lean=lean and ['weights']), 1, .1)
    moved, wanted = (o.model.cell.weight - new().model.cell.weight for o in (learn, exact))
    assert (moved - wanted).norm() < .02*wanted.norm() and kept(learn) == ['cell'] and 'added up in bf16' in warned[0]


def test_a_long_sum_inside_a_backward_kernel():
    class Spread(nn.Module):
        def forward(self, h): return h[torch.zeros(4000).long()].float().mean(0, keepdim=True).expand(len(h), -1)
    result = make(lambda: nn.Sequential(nn.Linear(8, 8), Spread(), nn.Linear(8, 1))).check_amp('bf16', verbose=False)
    assert list(result.keep_fp32) == ['1'] and 'a long sum' in result.keep_fp32['1']


def test_one_column_of_a_gradient_underflows():
    units = torch.tensor([3e6, 1.])
    def new(): return make(lambda: nn.Sequential(nn.Linear(8, 2)), n=12, target=lambda y: y*units, loss=lambda p, y: F.mse_loss(p*units, y))
    learn, exact, _ = both(new, Learner.to_fp16)
    torch.testing.assert_close(learn.model[0].weight, exact.model[0].weight, atol=.01, rtol=0)


def test_a_repair_in_the_middle_of_an_accumulation_keeps_the_earlier_gradients():
    def new():
        learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)), n=4, opt_func=SGD)
        learn.dls.train[2][0].mul_(1e5)
        return learn
    learn, exact, _ = both(new, Learner.to_fp16, 1, .1, cbs=GradientAccumulation(64))
    assert (kept(learn), learn.amp_report().steps, learn.amp_report().skipped) == (['0'], 1, 0)
    torch.testing.assert_close(learn.model.state_dict(), exact.model.state_dict(), atol=2e-3, rtol=0)


# Divergence, and the report


@pytest.mark.parametrize('recover', [lambda o: o.load('start', with_opt=False), lambda o: o.model.load_state_dict(linear().state_dict())])
def test_a_run_that_diverges_is_told_to_lower_its_rate(recover):
    learn = make(linear, n=40, opt_func=SGD).to_fp16()
    learn.save('start', with_opt=False)
    with caught() as warned, pytest.raises(FloatingPointError, match='lower learning rate'): learn.fit(3, 5.)
    assert any('lower the learning rate' in w for w in warned) and not any('not safe' in w for w in warned)
    recover(learn)
    learn.fit(1, 1e-2)
    assert (kept(learn), learn.amp_report().amp_mode, learn.amp_report().check) == ([], 'fp16', 'safe')


def test_a_returned_loss_is_no_prediction():
    class OwnLoss(nn.Sequential):
        def forward(self, x): return super().forward(x).float().square().mean()
    result = make(lambda: OwnLoss(*mlp()), loss=lambda loss, y: loss).check_amp('bf16', verbose=False)
    assert result and result.predictions == 0 and 'predictions' not in repr(result) and result.loss == pytest.approx(result.fp32_loss, rel=.02)


def test_bf16_has_no_loss_scale_to_draw():
    with caught(): (learn := spoil(make(), 3).to_bf16()).fit(1)
    ax = learn.amp_report().plot()
    assert not ax.get_ylabel() and 'skipped (1)' in (labels := [line.get_label() for line in ax.lines]) and 'loss scale' not in labels
