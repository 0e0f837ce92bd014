"A user's code meets true gradients, and none is lost. The reference is the same code in fp32."
import gc, weakref
from functools import partial

import pytest
from fastai.basics import SGD, CancelBatchException, LabelSmoothingCrossEntropy, OptimWrapper
from fastai.callback.all import GradientAccumulation, ShortEpochCallback
from helpers import *
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures('silent')


def plain(): return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
def large(y): return 300 + 50*y  # Its gradients overflow at the first scale.
def new(model=plain, **kwargs): return make(model, **dict(opt_func=SGD, lr=.02) | kwargs)
def vector(learn): return torch.cat([p.detach().flatten().float().cpu() for p in learn.model.parameters()])


def assert_moves_as_fp32(new_learner, prepare=Learner.to_fp16, train=lambda learn: learn.fit(2), within=.02):
    ours, exact = prepare(new_learner()), new_learner()
    start = vector(exact)
    for learn in ours, exact:
        set_seed(1)
        train(learn)
    assert (vector(ours) - vector(exact)).norm() < within*(vector(exact) - start).norm()
    return ours


def clip_norm(learn): nn.utils.clip_grad_norm_(learn.model.parameters(), .1)
def clip_value(learn): nn.utils.clip_grad_value_(learn.model.parameters(), .05)
def penalty(learn):
    for p in learn.model.parameters(): p.grad += 100*p.detach()
def noise(learn):
    for p in learn.model.parameters(): p.grad.data.add_(100*torch.randn_like(p))
def sam(learn):
    moves = [(p, .05*p.grad.sign()) for p in learn.model.parameters()]
    for p, move in moves: p.data += move; p.grad = None
    learn.loss_func(learn.model(*learn.xb), *learn.yb).backward()
    for p, move in moves: p.data -= move
def by_division(learn): nn.utils.clip_grad_norm_(learn.model.parameters(), .1*(learn.scaler.get_scale() if vars(learn).get('scaler') else 1))
def by_the_scaler(learn):
    if vars(learn).get('scaler'): learn.scaler.unscale_(learn.opt)
    clip_norm(learn)


@pytest.mark.parametrize('accumulate', [1, 3])
@pytest.mark.parametrize('event', ['after_backward', 'before_step'])
@pytest.mark.parametrize('action', [clip_norm, clip_value, penalty, noise, sam, by_division, by_the_scaler])
def test_a_callback_works_as_written(action, event, accumulate, device):
    learn = assert_moves_as_fp32(lambda: new(target=large, lr=1e-3, device=device, cbs=[at(event, action), GradientAccumulation(16*accumulate)]))
    assert learn.amp_report().skipped == 0 and learn.amp_report().loss_scale < 2**16


@pytest.mark.parametrize('kind', ['register_hook', 'register_post_accumulate_grad_hook'])
def test_a_weights_hook_runs_once_on_the_true_gradient(kind, device):
    def seen(prepare):
        learn, norms = prepare(new(target=large, device=device, cbs=GradientAccumulation(32))), []
        def hook(x):
            norms.append(float((x if kind == 'register_hook' else x.grad).norm()))
            return x.clamp(-1, 1) if kind == 'register_hook' else None
        getattr(learn.model[2].weight, kind)(hook)
        learn.fit(1, 1e-3)
        return torch.tensor(norms), vector(learn)
    torch.testing.assert_close(seen(lambda o: o.to_fp16(check=False)), seen(noop), rtol=5e-3, atol=1e-3)


@pytest.mark.parametrize('hide', ['callback', 'hook'])
def test_clipping_does_not_hide_an_overflow(hide):
    learn = new(n=1, target=large)
    if hide == 'callback': learn.add_cb(at('after_backward', lambda o: [p.grad.nan_to_num_(0, 0, 0) for p in o.model.parameters()]))
    else:
        for p in learn.model.parameters(): p.register_hook(lambda grad: grad.nan_to_num(0, 0, 0))
    before = vector(learn)
    with caught(): learn.to_fp16(init_scale=2**16, check=False).fit(1)
    assert learn.amp_report().skipped == 1 and vector(learn).equal(before)


class Centres(Callback):
    "Trains weights of its own"
    def before_fit(self):
        self.centre = nn.Parameter(torch.ones(1))
        self.sgd = torch.optim.SGD([self.centre], .1)
    def after_loss(self): self.learn.loss_grad += (self.pred - self.centre).square().mean()
    def after_step(self): self.sgd.step(); self.sgd.zero_grad()


def test_a_callbacks_own_weights_train_and_survive_a_bad_batch(mode):
    ours, exact = spoil(new(cbs=Centres()), 2).to_fp16(amp_mode=mode), new(cbs=Centres())
    del exact.dls.train[2]
    with caught(): ours.fit(2)
    exact.fit(2)
    assert abs(ours.centres.centre - exact.centres.centre) < .01 < abs(exact.centres.centre - 1)/10


def test_inputs_and_predictions_get_true_gradients():
    def seen(prepare):
        found = []
        def track_input(learn): learn.xb = (learn.x.clone().requires_grad_(),)
        cbs = [at('before_batch', track_input, 20), at('after_pred', lambda o: o.pred.retain_grad(), 20),
               at('after_backward', lambda o: found.append((o.x.grad, o.pred.grad)))]
        prepare(new(n=2, target=large, lr=1e-4)).fit(1, cbs=cbs)
        return found
    torch.testing.assert_close(seen(Learner.to_fp16), seen(noop), rtol=.01, atol=.02)


@pytest.mark.parametrize('way', ['retain_grad', 'hook'])
@pytest.mark.parametrize('loss_size', [1e-7, 300])
def test_an_activations_gradient_can_be_read(way, loss_size, device):
    "The small loss gives gradients that fp16 cannot hold, and the large one overflows the first scale."
    def seen(prepare):
        latest, found = {}, []
        def loss(p, y): return loss_size*nn.functional.mse_loss(p, y)
        def unscale(grad): latest['grad'] = grad.float()/(learn.scaler.get_scale() if vars(learn).get('scaler') else 1)
        def track(module, x, y):
            if not y.requires_grad: return
            latest['activation'] = y
            y.retain_grad() if way == 'retain_grad' else y.register_hook(unscale)
        def read(_): found.append(latest['activation'].grad if way == 'retain_grad' else latest['grad'])
        learn = prepare(new(n=2, loss=loss, lr=1e-6, device=device, cbs=at('after_backward', read)))
        learn.model[1].register_forward_hook(track)
        learn.fit(1)
        return torch.stack(found)/loss_size
    ours, exact = seen(Learner.to_fp16), seen(noop)
    assert ours.dtype is torch.float32 and (ours - exact).norm() < .02*exact.norm()


def test_torchs_recipe_for_a_gradient_penalty():
    def add_penalty(learn):
        scaler = vars(learn).get('scaler') or torch.amp.GradScaler('cpu', enabled=False)
        grads = torch.autograd.grad(scaler.scale(learn.loss_grad), [*learn.model.parameters()], create_graph=True)
        learn.loss_grad = learn.loss_grad + sum((g/scaler.get_scale()).square().sum() for g in grads)/10
    assert_moves_as_fp32(lambda: new(target=lambda y: y + 2, cbs=at('after_loss', add_penalty)), lambda o: o.to_fp16(check=False))


def tiny(p, y): return 1e-7*nn.functional.mse_loss(p, y)

class OwnBackward(Learner):
    def _backward(self): (self.loss_grad/2).backward()

@pytest.mark.parametrize('change', [lambda o: setattr(o, '__class__', OwnBackward),
                                    lambda o: o.add_cb(at('before_backward', lambda o: setattr(o, 'loss_grad', o.loss_func(o.pred, o.y)), 20))])
def test_the_scale_reaches_a_backward_pass_that_others_change(change):
    def learner():
        change(learn := new(loss=tiny, lr=2e5))
        return learn
    assert_moves_as_fp32(learner)


class Checkpointed(nn.Sequential):
    def forward(self, x): return self[2](checkpoint(self[1], self[0](x), use_reentrant=self.reentrant))

class Once(torch.autograd.Function):
    "Its backward pass cannot be repeated"
    @staticmethod
    def forward(ctx, x): ctx.factors = [1]; return x*1
    @staticmethod
    def backward(ctx, grad): return grad*ctx.factors.pop()


@pytest.mark.parametrize('reentrant', [True, False])
@pytest.mark.parametrize('lean', [False, True])
def test_the_search_loses_no_step(reentrant, lean, device):
    def learner():
        learn = new(lambda: Checkpointed(nn.Linear(8, 160), nn.Sequential(nn.Linear(160, 16), nn.Tanh()), nn.Linear(16, 1)), target=large, lr=1e-3, device=device)
        learn.model.reentrant = reentrant
        return learn
    learn = assert_moves_as_fp32(learner, lambda o: o.to_fp16(lean=lean), within=.05)
    assert learn.amp_report().skipped == 0 and len(learn.mixed_precision.scales) == 12


def test_a_raised_scale_is_searched_too():
    learn = assert_moves_as_fp32(lambda: new(n=100, target=lambda y: 30*y.sign(), lr=1e-4), lambda o: o.to_fp16(growth_interval=20))
    scales = learn.mixed_precision.scales
    assert learn.amp_report().skipped == 0 and any(a > b for a, b in zip(scales[60:], scales[61:]))


def test_a_pass_that_cannot_be_repeated_costs_only_its_step():
    class Net(nn.Sequential):
        def forward(self, x): return Once.apply(super().forward(x))
    learn = new(lambda: Net(*plain()), target=large).to_fp16(check=False)
    learn.fit(1)
    assert 1 <= learn.amp_report().skipped <= 2 and learn.amp_report().loss_scale >= 1
    assert_finite(learn)


@pytest.mark.parametrize('lean', [False, True])
def test_the_search_holds_no_activations_afterwards(lean):
    learn, kept, memory = new(n=3).to_fp16(check=False, lean=lean), [], []
    learn.model[1].register_forward_hook(lambda m, x, y: memory.append(weakref.ref(y.untyped_storage())))
    learn.model[2].register_forward_hook(lambda m, x, y: kept.append(y))  # With its graph
    learn.fit(1)
    gc.collect()
    assert len(memory) == 5 and not any(ref() is not None for ref in memory)


def test_a_prediction_that_is_a_weight_goes_on_learning():
    class Image(nn.Module):
        def __init__(self): super().__init__(); self.pixels = nn.Parameter(torch.ones(16, 1))
        def forward(self, x): return self.pixels
    assert_moves_as_fp32(lambda: new(Image))


def test_an_infinite_loss_with_finite_gradients_trains(mode):
    class Masked(nn.Sequential):
        def forward(self, x): return super().forward(x).masked_fill(torch.arange(3) == 2, -torch.inf)
    def learner(): return new(lambda: Masked(*mlp()[:3], nn.Linear(16, 3)), target=lambda y: (y[:, 0] > 0).long(), loss=LabelSmoothingCrossEntropy(), lr=.1)
    with caught(): learn = assert_moves_as_fp32(learner, lambda o: o.to_fp16(amp_mode=mode), within=.06)
    assert learn.amp_report().skipped == 0 and learn.model[1].num_batches_tracked == len(learn.recorder.lrs) == 12


def test_nan_that_reaches_no_gradient_does_not_stay(mode):
    class Watcher(nn.Sequential):
        def forward(self, x):
            self[1](x)
            return self[0](x.nan_to_num()) + 0*x.mean()
    learn = spoil(new(lambda: Watcher(nn.Linear(8, 1), nn.BatchNorm1d(8)), loss=nn.L1Loss()), 2).to_fp16(amp_mode=mode)
    with caught(): learn.fit(1)
    assert_finite(learn)
    assert learn.amp_report().skipped == 0 and learn.model[1].num_batches_tracked == 5 and np.isfinite(learn.final_record[0])


@pytest.mark.parametrize('stop', [[], [ShortEpochCallback(.5)]], ids=['whole', 'cancelled'])
def test_accumulated_gradients_outlast_the_fit(mode, stop):
    def train(learn):
        learn.fit(1, cbs=[GradientAccumulation(80 if stop else 64), *stop])
        learn.to_fp32().fit(1, cbs=GradientAccumulation(96))
    assert_moves_as_fp32(new, lambda o: o.to_fp16(amp_mode=mode), train)


def test_spoiled_gradients_do_not_outlast_the_fit(mode):
    learn = spoil(new(), 5).to_fp16(amp_mode=mode)
    with caught(): learn.fit(1, cbs=GradientAccumulation(64))
    assert not any(p.grad.any() for p in learn.model.parameters())


class Fp32Only(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x*1
    @staticmethod
    def backward(ctx, grad): return torch.linalg.solve(torch.eye(len(grad), dtype=grad.dtype), grad)

class Late(nn.Module):
    "Runs `code` from its fourth training batch on"
    def __init__(self, code): super().__init__(); self.code, self.calls = code, 0
    def forward(self, x):
        self.calls += 1
        return self.code(x) if self.calls > 3 else x


def test_accumulated_gradients_survive_a_repair(mode):
    def learner(): return new(lambda: nn.Sequential(nn.Linear(8, 8), Late(Fp32Only.apply), nn.Linear(8, 1)), cbs=GradientAccumulation(96))
    with pytest.warns(UserWarning, match='now keeps `1`'): assert_moves_as_fp32(learner, lambda o: o.to_fp16(amp_mode=mode), lambda o: o.fit(1))


@pytest.mark.parametrize('where', ['forward', 'after_backward'])
def test_accumulated_gradients_survive_a_change_of_layout(mode, where):
    def learner():
        code = (lambda x: x.view(len(x), -1).view(x.shape)) if where == 'forward' else noop
        learn, outputs = new(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), Late(code), nn.Flatten(), nn.Linear(64, 1)), shape=(3, 6, 6)), []
        learn.model[0].register_forward_hook(lambda m, x, y: outputs.append(y))
        return learn.add_cbs([GradientAccumulation(96), at('after_backward', lambda o: outputs[-1].view(-1), batch=3)])
    with pytest.warns(UserWarning, match='contiguous layout'): assert_moves_as_fp32(learner, lambda o: o.to_channels_last(mode), lambda o: o.fit(1))


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
def test_16_bit_trainable_weights_become_fp32(mode, dtype, device):
    ours, exact = (make(lambda: mlp().to(dtype), lr=1e-5, device=device).to_fp16(amp_mode=mode) for _ in range(2))
    exact.model.float()
    if dtype is DTYPES[mode]: ours.validate()
    with no_trace(ours): assert ours.check_amp(verbose=False) and ours.model[0].weight.dtype is dtype
    with caught() as warned: ours.fit(2); ours.fit(1)
    exact.fit(2); exact.fit(1)
    assert len(warned) == 1 and 'now fp32' in warned[0]
    assert_same(state(ours), state(exact))


def test_frozen_16_bit_weights_stay_until_they_are_unfrozen():
    learn = make(lambda: plain().bfloat16(), splitter=lambda m: [[*m[i].parameters()] for i in (0, 2)]).to_bf16()
    learn.freeze()
    with pytest.warns(UserWarning, match='now fp32'): learn.fit(1)
    assert [learn.model[i].weight.dtype for i in (0, 2)] == [torch.bfloat16, torch.float32]
    learn.unfreeze()
    with pytest.warns(UserWarning, match='now fp32'): learn.fit(1)
    assert learn.model[0].weight.dtype is torch.float32


def test_an_optimizer_that_is_made_for_bf16_weights_keeps_them():
    class Kahan(torch.optim.SGD):
        def __init__(self, params, lr): super().__init__(params, lr); self.defaults['kahan_sum'] = None  # As optimi's have it
    (learn := make(lambda: plain().bfloat16(), opt_func=partial(OptimWrapper, opt=Kahan)).to_bf16()).fit(1)
    assert learn.amp_report().weights == 'bf16'


def test_a_callback_may_skip_an_overflow_by_itself():
    def skip(learn):
        if all(p.grad.isfinite().all() for p in learn.model.parameters()): return
        learn.opt.zero_grad()
        raise CancelBatchException
    with caught(): (learn := spoil(new(cbs=at('before_step', skip)), 2).to_fp16()).fit(1)
    assert (learn.amp_report().steps, learn.amp_report().skipped) == (5, 0)


@pytest.mark.parametrize('kind', ['register_hook', 'register_post_accumulate_grad_hook'])
def test_the_check_calls_no_weights_hook(kind):
    learn, calls = new(target=large).to_fp16(), []
    getattr(learn.model[0].weight, kind)(lambda _: calls.append(1))
    assert learn.check_amp(verbose=False) and not calls
    learn.fit(1)
    assert len(calls) == len(learn.dls.train)


def test_the_check_leaves_no_gradient_in_an_input(device):
    def first_gradient(prepare):
        inputs = []
        def needs_grad(learn):
            inputs.append(learn.x.clone().requires_grad_())
            learn.xb = inputs[-1],
        prepare(new(target=large, lr=1e-4, device=device, cbs=at('before_batch', needs_grad))).fit(1)
        return inputs[0].grad
    ours, exact = first_gradient(Learner.to_fp16), first_gradient(lambda learn: learn)
    assert (ours - exact).norm() < .01*exact.norm()
