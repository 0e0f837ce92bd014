"`lean=`: it learns as fp32 does, and nothing else can tell"
import gc, pickle
from functools import partial

import pytest
from fastai.basics import SGD, Adam, Lamb, OptimWrapper, RAdam, load_learner, params, ranger
from fastai.callback.all import GradientAccumulation, GradientClip, SaveModelCallback
from helpers import *

from fastamp import ChannelsLast, MixedPrecision
from fastamp.lean.compact import form_of

PARTS = ['weights', 'optimizer', 'activations']


def wide(): return nn.Sequential(nn.Linear(8, 160), nn.Tanh(), nn.Linear(160, 70), nn.LayerNorm(70), nn.GELU(), nn.Linear(70, 1))
def convs(): return nn.Sequential(nn.Conv2d(3, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU(True), nn.Conv2d(40, 8, 3), nn.Flatten(), nn.Linear(128, 1))
def new(model=wide, **kwargs): return make(model, **dict(bs=64, lr=1e-3, shape=(3, 6, 6) if model is convs else (8,)) | kwargs)
def lean(learn, mode='bf16', parts=True, **options): return learn.to_fp16(amp_mode=mode, lean=parts, init_scale=256, **options)
def vector(model): return torch.cat([p.detach().flatten().float().cpu() for p in model.parameters()])
def held_bytes(p): return form_of(p).stored.itemsize if form_of(p) else p.itemsize


def assert_ordinary(learn, dtypes=(torch.float32,)):
    for p in learn.model.parameters():
        assert type(p) is nn.Parameter and p.dtype in dtypes and p.untyped_storage().nbytes() == p.nbytes and not {'_form', '_weights'} & {*vars(p)}
        assert p.grad is None or p.grad.dtype is p.dtype
    assert all(isinstance(s, dict) for s in getattr(learn.opt, 'state', {}).values()) and 'step' not in vars(learn.opt)
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def assert_moves_alike(new_learner, prepare, train=lambda learn: learn.fit(3), within=.06):
    ours, exact = prepare(new_learner()), new_learner()
    start = vector(exact.model)
    train(ours); train(exact)
    assert (vector(ours.model) - vector(exact.model)).norm() < within*(vector(exact.model) - start).norm()
    assert_ordinary(ours)
    return ours


@pytest.mark.parametrize('parts', [True, *PARTS])
@pytest.mark.parametrize('model', [wide, convs])
def test_small_updates_count(model, parts, mode, device, silent):
    "A step at this rate is far below bf16's own"
    learn = assert_moves_alike(partial(new, model, lr=1e-5, device=device), partial(lean, mode=mode, parts=parts), within=.1)
    assert learn.amp_report().lean == (PARTS if parts is True else [parts]) and learn.amp_report().check == 'safe'


@pytest.mark.parametrize('opt_func', [Adam, partial(Adam, decouple_wd=False), SGD, partial(SGD, mom=.9)], ids=['adam', 'l2', 'sgd', 'momentum'])
@pytest.mark.parametrize('fused', [True, False])
def test_groups_schedules_freezing_and_decay(opt_func, fused, device, silent):
    assert_moves_alike(partial(new, opt_func=opt_func, wd=3., splitter=lambda m: [params(m[:2]), params(m[2:])], device=device),
                       partial(lean, fused=fused), lambda learn: learn.fine_tune(2, 1e-3))


def test_an_outlier_in_the_data_stalls_no_other_weight(silent):
    def final_loss(prepare):
        learn = make(lambda: nn.Linear(128, 8), n=60, shape=(128,), target=lambda y: y.expand(-1, 8), loss=nn.L1Loss(), lr=3e-3)
        learn.dls.train[1][0][0, 40] = 1e7
        prepare(learn).fit(3)
        return learn.final_record[1]
    assert final_loss(partial(lean, check=False)) < 1.2*final_loss(noop) < .1


@pytest.mark.parametrize('opt_func, saved', [(RAdam, 'the weights and'), (Lamb, 'the weights and'), (ranger, "the weights' copies and"),
                                             (partial(OptimWrapper, opt=torch.optim.AdamW), "the weights' copies and")])
def test_another_optimizer_keeps_its_state(opt_func, saved):
    with caught() as warned: learn = assert_moves_alike(partial(new, opt_func=opt_func), lean)
    assert len(warned) == 1 and saved in warned[0] and 'keeps its own state' in warned[0] and learn.amp_report().lean == ['weights', 'activations']


class Tied(nn.Module):
    "Uses its weights in every way: looked up, multiplied, transposed, added, normalised, in attention and in an LSTM"
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(40, 32), nn.Parameter(torch.randn(8, 32).repeat(4, 1))
        self.attend, self.rnn = nn.TransformerEncoderLayer(32, 2, 64, 0., batch_first=True), nn.LSTM(32, 32, batch_first=True)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(40, 40))
    def forward(self, x):
        h = self.attend(self.embed((x*6).abs().long()) + self.place[:8])
        return self.out(self.rnn(h)[0] @ self.embed.weight.T).mean((1, 2))[:, None]


def test_tied_and_transformed_weights(mode, device, silent): assert_moves_alike(partial(new, Tied, device=device), partial(lean, mode=mode), within=.15)


def test_accumulation_and_clipping(mode, device):
    assert_moves_alike(lambda: new(opt_func=SGD, lr=.1, device=device, cbs=[GradientAccumulation(192), GradientClip(.01)]), partial(lean, mode=mode))


def test_every_entry_point(silent):
    for prepare in (lambda o: o.to_bf16(lean=True), lambda o: o.to_channels_last('bf16', lean=True), lambda o: o.to_bf16(lean=True).to_channels_last(),
                    lambda o: o.add_cb(ChannelsLast('bf16', lean=PARTS)), lambda o: o.add_cb(MixedPrecision('bf16', lean=True)),
                    lambda o: o.to_bf16(lean=True).to_fast(budget=1, channels_last=True, verbose=False)):
        learn, sizes = prepare(new(convs)), set()
        learn.fit(1, cbs=at('before_step', lambda o, sizes=sizes: sizes.add((held_bytes(o.model[3].weight), o.model[3].weight.grad.element_size())), 20))
        assert sizes == {(2, 2)} and learn.amp_report().lean == PARTS and 'weights, optimizer, activations' in repr(learn.amp_report())
    with pytest.raises(ValueError, match="'weights', 'optimizer', 'activations'"): new().to_bf16(lean=['weight'])


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_frozen_weights_come_back_bit_equal(dtype, mode, device, silent):
    learn = lean(new(Tied, device=device), mode)
    frozen = [learn.model.embed, learn.model.attend.linear1.to(dtype), learn.model.attend.self_attn]
    for m in frozen: m.requires_grad_(False)
    learn.model.place.requires_grad_(False)
    before = copy.deepcopy([dict(m.state_dict()) for m in frozen])
    learn.fit(2, cbs=at('after_batch', lambda o: assert_same([dict(m.state_dict()) for m in frozen], before), batch=3))
    assert_same([dict(m.state_dict()) for m in frozen], before)
    assert_ordinary(learn, (torch.float32, dtype))


def test_16_bit_weights_gain_a_remainder(mode, silent):
    ours, exact = new(lr=1e-4), new(lr=1e-4)
    ours.model.to(DTYPES[mode]); exact.model.to(DTYPES[mode]).float()
    ours.model[3].float()
    start = vector(exact.model)
    lean(ours, mode).fit(20); exact.fit(20)
    assert (vector(ours.model) - vector(exact.model)).norm() < .15*(vector(exact.model) - start).norm() and ours.model[0].weight.dtype is DTYPES[mode]


class Averaging(Callback):
    "An average of the weights, which stands in for them during validation"
    def __init__(self, how): self.how = how
    def before_fit(self): self.mean, self.early = copy.deepcopy(self.learn.model), self.learn.model.state_dict() if self.how == 'held' else None
    def now(self):
        if self.how == 'held': return self.early.values()
        return self.learn.model.state_dict().values() if self.how == 'state_dict' else [p.data for p in self.learn.model.parameters()]
    def after_step(self):
        for mean, p in zip(self.mean.parameters(), self.now()): mean.data.lerp_(p, .2)
    def before_validate(self):
        if self.how != 'data': return self.learn.model.load_state_dict(self.mean.state_dict())
        for mean, p in zip(self.mean.parameters(), self.learn.model.parameters()): p.data = mean.data.clone()


@pytest.mark.parametrize('order', [0, 60])
@pytest.mark.parametrize('how', ['data', 'state_dict', 'held'])
def test_callbacks_read_and_write_weights(how, order, device):
    def learner():
        (cb := Averaging(how)).order = order
        return new(device=device, cbs=cb)
    learn = assert_moves_alike(learner, lean)
    assert_same(vector(learn.model), vector(learn.averaging.mean))


@pytest.mark.parametrize('write', [lambda p: p.data.clamp_(-.01, .01), lambda p: p.detach()[:].data.clamp_(-.01, .01), lambda p: p[:].data.clamp_(-.01, .01),
                                   lambda p: nn.init.uniform_(p, -.01, .01)])
def test_a_write_reaches_the_next_forward_pass(write, mode):
    learn, peaks = lean(new(), mode), []
    learn.model[2].register_forward_hook(lambda m, x, y: peaks.append((y - m.bias).abs().max().item()))
    learn.fit(1, 0., cbs=at('before_batch', lambda o: write(o.model[2].weight), batch=3))
    assert peaks[-1] < peaks[-6]/3


def test_save_model_and_lr_find(mode, device):
    learn = lean(new(device=device), mode)
    before = vector(learn.model)
    learn.lr_find(show_plot=False, num_it=20)
    assert_same(vector(learn.model), before)
    learn.fit(3, cbs=[saver := SaveModelCallback(with_opt=True), at('before_batch', lambda o: o.opt.set_hyper('lr', 3.), batch=12)])
    last = learn.final_record[1]
    assert last > 10*saver.best and learn.validate()[0] == pytest.approx(saver.best, rel=.01)
    assert_ordinary(learn)


@pytest.mark.parametrize('opt_func', [Adam, partial(SGD, mom=.9)], ids=['adam', 'momentum'])
@pytest.mark.parametrize('when', ['after the fit', 'in the fit'])
def test_a_checkpoint_resumes_bit_for_bit(when, opt_func, mode, device):
    def learner(): return lean(new(convs, opt_func=opt_func, device=device), mode).to_channels_last()
    whole, first = learner(), learner()
    whole.fit(4, cbs=Callback(after_epoch=lambda cb: cb.epoch == 1 and cb.learn.save('in the fit')))
    first.fit(2); first.save('after the fit')
    resumed = learner().load(when)
    resumed.fit(2)
    assert_same(state(resumed), state(whole))
    assert b'fastamp.' not in pickle.dumps(torch.load(f'models/{when}.pth', weights_only=False))
    plain = new(convs, opt_func=opt_func, device=device).load(when)
    plain.fit(2)
    assert (vector(plain.model) - vector(whole.model)).norm() < .2*(vector(first.model) - vector(whole.model)).norm()


def test_an_export_in_mid_fit():
    from fixtures.write import learner, rows
    learn = learner()
    learn.model = nn.Sequential(nn.Linear(2, 600), nn.Linear(600, 1))
    learn.to_bf16(lean=True, keep_fp32='1').fit(2, cbs=SaveModelCallback(at_end=True))
    class Export(Callback):
        def after_epoch(self):
            with (learn := self.learn).removed_cbs([self]): learn.export()
            raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt): learn.fit(2, cbs=Export())
    assert_ordinary(learn)
    assert b'fastamp.' not in open('export.pkl', 'rb').read()
    served = quiet(load_learner('export.pkl'))
    assert_same(*(o.get_preds(dl=o.dls.test_dl(rows()))[0] for o in (served, learn.to_fp32())))


@pytest.mark.parametrize('event', ['before_fit', 'after_pred', 'before_backward', 'before_step', 'after_step', 'after_validate'])
@pytest.mark.parametrize('error', [KeyboardInterrupt, ValueError])
def test_the_model_is_ordinary_after_an_error(event, error, device):
    learn = lean(new(device=device))
    learn.fit(1)
    (cb := Callback(**{event: throw(error)})).order = 20
    with pytest.raises(error): learn.fit(1, cbs=cb)
    assert_ordinary(learn)
    learn.to_fp32().fit(1)


class Teacher(nn.Module):
    "Writes what it sees into a weight"
    def __init__(self, frozen):
        super().__init__()
        self.net, self.book = wide(), nn.Linear(8, 160).requires_grad_(not frozen)
    def forward(self, x):
        if self.training: self.book.weight.data[:64].lerp_(x, .1)
        return self.net(x) + self.book(x).mean()/100


@pytest.mark.parametrize('frozen', [False, True])
def test_a_bad_batch_leaves_no_mark(frozen, mode, device):
    learn, seen = lean(spoil(new(lambda: Teacher(frozen), device=device), 2), mode), []
    def note(o): seen.append(copy.deepcopy((dict(o.model.state_dict()), o.opt.state_dict()['state'])))
    with pytest.warns(UserWarning, match='skipped'): learn.fit(1, cbs=at('after_batch', note))
    assert_same(seen[2], seen[1])
    assert not seen[3][0]['book.weight'].equal(seen[2][0]['book.weight']) and learn.amp_report().skipped == 1
    assert_finite(learn)


def test_the_check_changes_nothing(mode, device):
    checked, unchecked = (lean(new(lambda: Teacher(True), device=device), mode, check=check) for check in (True, False))
    checked.fit(1); unchecked.fit(1)
    assert_same(state(checked), state(unchecked))


def test_kept_and_repaired_layers_stay_whole(device):
    learn, seen = new(device=device), set()
    learn.model[2].weight.data *= 2e5
    def look(o): seen.add((*(held_bytes(o.model[i].weight) for i in (0, 2)), *(type(o.opt.state[o.model[i].weight]) for i in (0, 2))))
    with pytest.warns(UserWarning, match='now keeps `2`'): lean(learn, 'fp16', keep_fp32='0').fit(1, cbs=at('after_step', look))
    assert seen == {(4, 4, dict, dict)}


def test_a_layer_that_8_bits_would_spoil_keeps_16(mode, device):
    def learner():
        learn = new(lambda: nn.Sequential(nn.Linear(8, 64, bias=False), nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)), bs=128, device=device)
        for x, _ in learn.dls.train: x[0] *= 1000
        return learn
    assert list(lean(learner(), mode).check_amp(verbose=False).spared) == ['1']
    with caught() as warned: learn = assert_moves_alike(learner, partial(lean, mode=mode))
    assert len(warned) == 1 and 'keeps 16 bits for `1`' in warned[0] and list(learn.amp_report().spared) == ['1']
    with pytest.raises(AssertionError): assert_moves_alike(learner, partial(lean, mode=mode, check=False))
    with pytest.raises(FloatingPointError, match='8-bit'): lean(learner(), mode, check='raise').fit(1)


def test_a_compiled_model_keeps_its_weights_and_activations():
    learn = new()
    learn.model = torch.compile(learn.model, backend='eager')
    with caught() as warned: lean(learn).fit(1)
    assert len(warned) == 1 and 'compiled' in warned[0] and learn.amp_report().lean == ['optimizer']


def test_unfreezing_in_mid_fit(device):
    def learner():
        learn = new(device=device, splitter=lambda m: [params(m[:2]), params(m[2:])], cbs=at('before_batch', lambda o: o.opt.unfreeze(), batch=3))
        learn.freeze()
        return learn
    assert_moves_alike(learner, lean)


def test_gradient_checkpointing_and_a_gradient_penalty(mode):
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.a, self.b = wide(), wide()
        def forward(self, x):
            y = torch.utils.checkpoint.checkpoint(self.a, x, use_reentrant=False)
            if not torch.is_grad_enabled(): return y
            return y + torch.autograd.grad(self.b(x := x.clone().requires_grad_()).sum(), x, create_graph=True)[0].square().mean()
    assert_moves_alike(partial(new, Net), partial(lean, mode=mode))


USES = dict(transposed=lambda x, w: x @ w.T, cast=lambda x, w: nn.functional.linear(x, w.to(x.dtype)), einsum=lambda x, w: torch.einsum('bi,oi->bo', x, w))

class Using(nn.Linear):
    def __init__(self, use, size): super().__init__(size, size, bias=False); self.use = use
    def forward(self, x): return self.use(x, self.weight)

def swapping(x, w):
    real = w.data
    w.data = real.sign()/20
    y, w.data = nn.functional.linear(x, w), real
    return y

@pytest.mark.parametrize('use', [*USES.values(), swapping, lambda x, w: x @ (w.t()*2)[:]], ids=[*USES, 'swapped', 'transposed and scaled'])
def test_a_layer_that_handles_its_own_weight(use, mode):
    def model(): return nn.Sequential(nn.Linear(8, 64), Using(use, 64), nn.Linear(64, 1))
    assert_moves_alike(partial(new, model, opt_func=SGD), partial(lean, mode=mode))


@pytest.mark.parametrize('use', USES)
@pytest.mark.parametrize('frozen, limit', [(True, 2.5), (False, 8)])
def test_such_a_layer_holds_no_copy(use, frozen, limit, cuda):
    gc.collect()
    before, held = torch.cuda.memory_allocated(), []
    def model(): return nn.Sequential(nn.Linear(8, 256), *(Using(USES[use], 256).requires_grad_(not frozen) for _ in range(8)), nn.Linear(256, 1))
    lean(new(model, bs=4, n=3, device=cuda)).fit(1, cbs=at('before_backward', lambda _: held.append(torch.cuda.memory_allocated() - before)))
    assert held[-1] < limit*8*256**2


def test_a_long_accumulation_is_unbiased():
    def gradient(parts):
        learn, found = new(lambda: nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 1)), n=1, bs=1), []
        learn.dls.train[:] = learn.dls.train*600
        learn.to_bf16(lean=parts).fit(1, cbs=[GradientAccumulation(600), at('before_step', lambda o: found.append(o.model[0].weight.grad.float().clone()), 20)])
        return found[-1]
    assert (gradient(True) - (exact := gradient(False))).norm() < .03*exact.norm()


def test_a_hook_on_a_weight_sees_fp32(silent):
    def masked():
        learn = new()
        mask = (torch.rand(70, 160) > .5).float()
        learn.model[2].weight.register_hook(lambda grad: grad*mask)
        return learn
    assert_moves_alike(masked, lean)
