"A verdict holds only until something changes, and errors that 16 bits cause are repaired"
import pytest
from fastai.basics import SGD
from fastai.callback.all import SaveModelCallback
from helpers import *
from sick import *


def checks_in_fit(learn, epochs=1):
    "The steps at which the next fit checks a training batch"
    with checks_of(learn) as steps: learn.fit(epochs, 1e-4)
    return steps['train']

def set_attr(name, make_value): return lambda learn: setattr(learn, name, make_value(learn))


@pytest.mark.parametrize('change, again', [
    (noop, False), (lambda o: o.validate(), False), (lambda o: o.load(o.save('m').stem), False), (lambda o: o.check_amp(verbose=False), False),
    (lambda o: o.bs_find(2**20), False), (set_attr('dls', lambda o: make(seed=1).dls), True), (set_attr('model', lambda o: copy.deepcopy(o.model)), True),
    (lambda o: o.model.append(nn.Tanh()), True), (lambda o: o.model.load_state_dict(mlp().state_dict()), True),
    (lambda o: o.model[0].weight.data.mul_(2), True), (lambda o: o.load(o.save('m', with_opt=False).stem, with_opt=False), True)])
def test_what_calls_for_a_new_check(change, again):
    learn = make().to_bf16()
    learn.fit(2, 1e-4)
    with caught(): change(learn)
    assert checks_in_fit(learn) == ([12, 14] if again else [])


@pytest.mark.parametrize('other, again', [(make, False), (lambda: make(bs=32), True), (lambda: make(target=lambda y: y + 1000), True)])
def test_a_checkpoint_keeps_its_verdict_for_the_same_data(other, again):
    learn = make().to_bf16()
    learn.fit(2, 1e-4); learn.save('m')
    assert checks_in_fit(other().load('m').to_bf16())[:1] == [12]*again


def test_a_fallback_survives_the_reload_of_the_best_model():
    learn = make(lambda: nn.Linear(8, 1), target=lambda y: 1000 + y).to_bf16()
    with caught(): learn.fit(2, cbs=SaveModelCallback())
    with outputs_of(learn.model) as seen: learn.validate()
    assert set(seen) == {torch.float32} and checks_in_fit(learn) == [] and learn.amp_report().amp_mode == 'fp32'


@pytest.mark.parametrize('wrap', [nn.Sequential, copy.deepcopy, lambda m: nn.Sequential(nn.Identity(), nn.Sequential(m))])
def test_repairs_and_keep_fp32_follow_their_modules(wrap):
    learn = make().to_fp16(keep_fp32='3', init_scale=256)
    learn.dls.train[3][0].mul_(1e5)  # The first batch would not show it.
    with caught(): learn.fit(1)
    learn.model = wrap(learn.model)
    learn.fit(1, reset_opt=True)
    modules = dict(learn.model.named_modules())
    assert [modules[name].out_features for name in learn.amp_report().keep_fp32] == [16, 1] and learn.amp_report().skipped == 1


def test_drift_is_found_and_resuming_stays_bit_equal():
    def new():
        learn = make(lambda: nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1)), n=256, bs=8, opt_func=SGD).to_fp16(init_scale=256)
        return learn.add_cb(at('before_batch', lambda o: setattr(o, 'xb', (o.x*(1 if o.amp_state['steps'] < 900 else 1.2e4),))))
    whole = new()
    assert checks_in_fit(whole, 3) == [0, 2, 8, 32, 128, 512]
    whole.save('m')
    resumed = new().load('m')
    assert (steps := checks_in_fit(whole, 2)) == checks_in_fit(resumed, 2) and 900 in steps
    assert list(whole.amp_report().keep_fp32) == ['0']
    assert_same(state(resumed), state(whole))


class Rare(nn.Module):
    "Runs `code` in one batch of ten, by chance"
    def __init__(self, code, training=True): super().__init__(); self.code, self.when, self.ran = code, training, 0
    def forward(self, x):
        if self.training != self.when or torch.rand(()) > .1: return x
        self.ran += 1
        return self.code(x)

class WideOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x*1
    @staticmethod
    def backward(ctx, grad): return torch.linalg.solve(torch.eye(len(grad), device=grad.device, dtype=grad.dtype), grad)

def put_row(x): return torch.zeros(x.shape, device=x.device).index_put_((torch.tensor([0]),), x[:1])


@pytest.mark.parametrize('code', [put_row, WideOnly.apply, lambda x: x + torch.tensor(x.detach().cpu().numpy().mean())], ids=['forward', 'backward', 'numpy'])
def test_an_error_in_a_later_batch_is_repaired(code, device):
    def new(): return make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(.1), Rare(code), nn.Linear(8, 1)), n=40, device=device, opt_func=SGD, seed=3)
    with pytest.warns(UserWarning, match='now keeps `2`'): (learn := new()).to_bf16().fit(1)
    (exact := new()).fit(1)
    assert learn.amp_state['history']['repairs'][0] > 0 and learn.amp_report().steps == 40 and learn.model[2].ran == exact.model[2].ran
    torch.testing.assert_close(learn.model.state_dict(), exact.model.state_dict(), rtol=0, atol=5e-3)


def test_an_error_in_validation_or_in_the_loss_is_repaired():
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), Rare(put_row, training=False), nn.Linear(8, 1))).to_bf16()
    with pytest.warns(UserWarning, match='now keeps `1`'): learn.fit(30)
    def loss(p, y): return put_row(p @ p.T).mean() if y[0] == 7 else (p - y).square().mean()
    with pytest.warns(UserWarning, match='now keeps the loss'): spoil(make(loss=loss), 3, 7, part=1).to_bf16().fit(1)


@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_the_users_own_error_is_raised_unchanged(mode, where):
    error = KeyError('mine')
    def fail(_): raise error
    class Picky(nn.Module):
        def forward(self, x):
            if len(x) == 3: fail(x) if where == 'forward' else x.register_hook(fail)
            return x
    learn = make(lambda: mlp().append(Picky())).to_fp16(amp_mode=mode)
    learn.dls.train[2] = tuple(t[:3] for t in learn.dls.train[2])
    with pytest.raises(KeyError) as raised: learn.fit(1)
    assert raised.value is error and error.args == ('mine',) and not error.__context__ and learn.amp_report().keep_fp32 == {}


def test_a_masked_logit_is_no_overflow(mode, silent):
    class Counts(nn.Linear):
        calls = 0
        def forward(self, x):
            self.calls += 1
            return super().forward(x).masked_fill(torch.tensor([True, False]), -torch.inf)
    learn = make(lambda: Counts(8, 2)).to_fp16(amp_mode=mode)
    learn.dls.n_inp = 1
    assert learn.get_preds(dl=[(x,) for x, _ in learn.dls.train])[0][:, 1].isfinite().all() and learn.model.calls == 6
