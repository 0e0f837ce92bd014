"`fastamp.check_amp` and `fastamp.keep_fp32`, on models that have no `Learner`"
import pickle

import pytest
import torch.nn.functional as F
from helpers import *
from sick import *
from test_check import Amplified, Attention, RMSNorm, around, findings
from torch.utils.checkpoint import checkpoint

from fastamp import check_amp, keep_fp32


def hot(device='cpu'):
    "A model whose first layer overflows fp16, and its data"
    set_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(64, 8)
    model[0].weight.data *= 2e5
    return model.to(device), x.to(device), x[:, :1].to(device)

def in_fp16(f, x):
    with torch.autocast(x.device.type, torch.float16): return f(x)

def assert_repaired(f, model, x): torch.testing.assert_close(in_fp16(f, x).float(), model(x), atol=5e-3, rtol=0)


def counted(learn):
    "A function for the learner's first batch, which can be called only once"
    batches = iter([next(iter(learn.dls.train))])
    def loss():
        x, y = next(batches)
        return learn.loss_func(learn.model(x.to(learn.dls.device)), y.to(learn.dls.device))
    return loss


def far_targets(**kwargs):
    learn = make(target=lambda y: 2000 + y, **kwargs)
    learn.model[3].bias.data += 2000
    return learn

LEARNERS = dict(healthy=make, classifier=shuffled, loud=loud, own_code=lambda: around(Scale(1000), RMSNorm()), scores=lambda: around(Attention(1000)),
                error=lambda: around(Attention(fill=lambda dtype: -1e9)), parent=lambda: make(Amplified), coarse=far_targets,
                underflow=lambda: around(Scale(1e-12), Scale(1e12)), tiny_gradient=lambda: around(Scale(1., 1e-20)),
                nan_input=lambda: spoil(make(), 0), nan_target=lambda: spoil(make(), 0, part=1))

@pytest.mark.parametrize('name', LEARNERS)
@pytest.mark.parametrize('amp_mode', ['fp16', 'bf16'])
def test_the_function_gives_the_methods_verdict(name, amp_mode):
    learn = LEARNERS[name]()
    theirs, loss = learn.check_amp(amp_mode, verbose=False), counted(learn)
    with no_trace(learn): ours = check_amp(learn.model, loss, amp_mode, verbose=False)
    assert (bool(ours), findings(ours)) == (bool(theirs), findings(theirs))
    if name not in ('error', 'classifier'): assert (ours.items, ours.changed, ours.loss) == (theirs.items, theirs.changed, pytest.approx(theirs.loss))


def test_a_wrong_backward_kernel_is_found_in_one_call(mode):
    learn = make(cnn)
    with broken_convolutions('noise', backward=True): assert findings(check_amp(learn.model, counted(learn), mode)) == [('kernel', '0'), ('kernel', '3')]


@pytest.mark.parametrize('form', [lambda loss: loss.reshape(1), lambda loss: (loss.detach(), loss)])
def test_the_backward_pass_of_a_loss_in_any_form_is_checked(form):
    learn = around(Scale(1., 1e-20))
    loss = counted(learn)
    result = check_amp(learn.model, lambda: form(loss()), verbose=False)
    assert findings(result) == [('gradient', '0')] and 'init_scale' not in repr(result)


def test_a_gradient_penalty(mode):
    set_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(16, 8)
    def penalty():
        z = x*2
        z.requires_grad = True
        return torch.autograd.grad(model(z).sum(), z, create_graph=True)[0].square().mean()
    result = check_amp(model, penalty, mode, verbose=False)
    assert result and result.fp32_loss == pytest.approx(penalty().item())


def test_a_cache_that_the_model_fills_is_as_it_was_for_each_run():
    class Cached(nn.Sequential):
        def forward(self, x, cache):
            if not cache: cache.append(self[0](x))
            return self[2](self[1](cache[0]))
    (net, x, _), cache = hot(), []
    model = Cached(*net[:3])
    assert findings(check_amp(model, lambda: model(x, cache) + model(x, cache), verbose=False)) == [('overflow', '0')] and len(cache) == 1


class Output(nn.Module):
    "Returns its loss beside its prediction, as the models of Transformers do, and keeps a penalty as an attribute"
    def __init__(self, net): super().__init__(); self.net = net
    def forward(self, x, labels):
        y = self.net(x)
        self.penalty = y.float().square().mean()
        return dict(logits=y, loss=F.mse_loss(y, labels))

@pytest.mark.parametrize('function', [
    lambda m, x, y: m(x, labels=y), lambda m, x, y: m(x, y)['loss'] + m.penalty, lambda m, x, y: m(x, y)['logits'], lambda m, x, y: m.forward(x, y)['loss'],
    lambda m, x, y: F.mse_loss(m.net[1:](m.net[0](x)), y), lambda m, x, y: sum(m(part, part[:, :1])['loss'] for part in x.chunk(2)),
    lambda m, x, y: checkpoint(m.net, x.clone().requires_grad_(), use_reentrant=True).float().square().mean(), lambda m, x, y: torch.compile(m)(x, y)['loss'],
    lambda m, x, y: torch.no_grad()(m)(x, y)['loss'], lambda m, x, y: m(x.mul_(2), y)['loss']])
def test_any_kind_of_function(function, device):
    net, x, y = hot(device)
    model, before = Output(net), x.clone()
    result = check_amp(model, lambda: function(model, x, y), verbose=False)
    assert list(result.keep_fp32) == ['net.0'] and x.equal(before) and all(p.grad is None for p in model.parameters())
    with keep_fp32(model, result): assert check_amp(model, lambda: function(model, x, y), verbose=False)


def test_it_leaves_gradients_hooks_and_an_earlier_graph_alone():
    (model, x, y), stem, hooked = hot(), nn.Linear(8, 8), []
    weight, features = nn.Parameter(torch.ones(())), stem(x).tanh()
    model(x).sum().backward()
    grads = [p.grad.clone() for p in model.parameters()]
    model[2].weight.register_post_accumulate_grad_hook(hooked.append)
    assert not check_amp(model, lambda: weight*F.mse_loss(model(features), y), verbose=False)
    assert_same([p.grad for p in model.parameters()], grads)
    assert weight.grad is stem.weight.grad is None and not hooked
    features.sum().backward()


def test_where_no_layer_is_to_blame_the_two_calls_give_fp32():
    class Whole(nn.Linear):
        def forward(self, x): return F.layer_norm(super().forward(x*1e6), [8])
    model, x = Whole(8, 8), torch.randn(16, 8)
    result = check_amp(model, lambda: model(x), verbose=False)
    with pytest.warns(UserWarning, match='whole model'): keep_fp32(model, result.keep_fp32)
    assert_same(in_fp16(model, x), model(x))


def test_a_loss_that_needs_fp32():
    model, x = nn.Linear(8, 8), torch.randn(4096, 8)*4
    def loss(x=x): return (model(x)*model(x)).sum()
    result = check_amp(model, loss, verbose=False)
    with pytest.warns(UserWarning, match='outside autocast'): keep_fp32(model, result.keep_fp32)
    assert list(result.keep_fp32) == ['(loss)'] and in_fp16(loss, x).item() == pytest.approx(loss().item(), rel=1e-3)


@pytest.mark.parametrize('call, error, text', [
    (lambda m, x: check_amp(m, m(x)), TypeError, 'lambda'), (lambda m, x: check_amp(make(), lambda: m(x)), TypeError, r'learn.check_amp'),
    (lambda m, x: check_amp(m, lambda: m(x).sum().item()), TypeError, 'not float'), (lambda m, x: check_amp(m, lambda: x), ValueError, 'has not called'),
    (lambda m, x: check_amp(m, lambda: m(x), 'fp8'), ValueError, 'bf16'), (lambda m, x: check_amp(m, lambda: m(x[:, :3])), RuntimeError, 'shapes'),
    (lambda m, x: check_amp(m, lambda: m(x).argmax()), TypeError, 'int64'),
    (lambda m, x: check_amp(m, torch.autocast('cpu')(lambda: m(x))), ValueError, 'autocast of its own'),
    (lambda m, x: check_amp(m, lambda: m(x)[99]), IndexError, '99'), (lambda m, x: keep_fp32(m, '7'), ValueError, 'closest'),
    (lambda m, x: check_amp(m, lambda: m(x).sum().backward()), ValueError, 'backward'), (lambda m, x: keep_fp32(nn.LazyLinear(1), ''), ValueError, 'lazy')])
def test_bad_input(call, error, text):
    model, x, _ = hot()
    with pytest.raises(error, match=text): call(model, x)
    assert all(p.grad is None for p in model.parameters()) and not any(map(is_stand_in, model))


def test_the_repair_lasts_until_it_is_removed(device):
    model, x, _ = hot()
    keys, first, second = list(model.state_dict()), keep_fp32(model, '0'), keep_fp32(model, ['0', '2'])
    model, x = model.to(device), x.to(device)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    second.remove(); second.remove()
    assert_repaired(model, model, x)
    assert list(model.state_dict()) == keys and type(model[2]) is nn.Linear
    first.remove()
    assert in_fp16(model, x).isnan().any() and b'fastamp' not in pickle.dumps(model)
    for other in copies:
        other[0].bias.data += 1e5  # Each copy has weights of its own.
        assert_repaired(other, other, x)


@pytest.mark.parametrize('reentrant', [False, True])
def test_the_repair_holds_through_checkpointing(reentrant, device):
    model, x, _ = hot(device)
    want = torch.autograd.grad(model(x).sum(), model[2].weight)[0]
    keep_fp32(model, '0')
    in_fp16(lambda x: checkpoint(model, x, use_reentrant=reentrant), x.requires_grad_()).sum().backward()
    assert (model[2].weight.grad - want).norm() < .03*want.norm()


def test_the_repair_reaches_a_model_that_was_compiled_before():
    model, x, _ = hot()
    compiled = torch.compile(model, backend='aot_eager', fullgraph=True)
    assert in_fp16(compiled, x).isnan().any()
    with keep_fp32(compiled, '0'): assert_repaired(compiled, model, x)
    assert in_fp16(compiled, x).isnan().any()


def test_a_model_that_is_cast_to_16_bits_still_runs():
    set_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), Scale(1000), RMSNorm(), nn.Linear(8, 1)), torch.randn(16, 8)
    want = model(x)
    keep_fp32(model, ['0', '2'])
    torch.testing.assert_close(model.half()(x.half()).float(), want, atol=5e-3, rtol=0)


def test_16_bit_statistics_are_still_updated():
    norm = nn.BatchNorm1d(4, momentum=1.).bfloat16()
    keep_fp32(nn.Sequential(norm, nn.Linear(4, 4)), '0')
    norm(torch.full((8, 4), 3.).bfloat16())
    assert_same(norm.running_mean, torch.full((4,), 3.).bfloat16())


def test_modules_whose_class_torch_has_made():
    model, x, _ = hot()
    nn.utils.parametrizations.weight_norm(model[0])
    model[2] = torch.fx.symbolic_trace(nn.Sequential(model[2]))
    keep_fp32(model, ['0', '2'])
    assert_repaired(copy.deepcopy(model), model, x)
    nn.utils.parametrize.remove_parametrizations(model[0], 'weight')
    assert_repaired(model, model, x)


def test_a_learner_honours_it_and_exports_it_as_a_choice():
    from fastai.basics import load_learner
    from test_serving import exportable, in_plain_fastai
    learn, x = exportable(lambda: hot()[0])
    with learn.to_fp16().amp_ctx(): handle = keep_fp32(learn.model, '0')
    with caught() as warned: learn.fit(1)
    learn.export()
    assert not warned and list(learn.amp_report().keep_fp32) == ['0'] and load_learner('export.pkl').amp_state['keep_fp32'] == ['0']
    assert_repaired(learn.model, lambda x: in_plain_fastai(x, 'export.pkl')[0], x)
    handle.remove()
    assert_no_leak(learn)


def loss_of(model, x, y): return F.mse_loss(model(x), y)

def plain_loop(model, x, y):
    opt, scaler = torch.optim.Adam(model.parameters(), 1e-2), torch.amp.GradScaler('cpu')
    for _ in range(40):
        scaler.scale(in_fp16(lambda x: loss_of(model, x, y), x)).backward()
        scaler.step(opt); scaler.update(); opt.zero_grad()

def with_lightning(model, x, y):
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self): super().__init__(); self.net = model
        def training_step(self, batch): return loss_of(self.net, *batch)
        def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 1e-2)
    precision = lightning.pytorch.plugins.MixedPrecision('16-mixed', 'cpu', torch.amp.GradScaler('cpu'))  # By name, it would choose bf16 on a CPU.
    lightning.Trainer(accelerator='cpu', plugins=[precision], max_epochs=1, barebones=True).fit(Task(), iter([(x, y)]*40))

def with_transformers(model, x, y):
    import accelerate, transformers
    args = transformers.TrainingArguments('out', use_cpu=True, max_steps=40, learning_rate=1e-2, per_device_train_batch_size=64, lr_scheduler_type='constant',
                                          report_to=[], save_strategy='no', disable_tqdm=True)
    trainer = transformers.Trainer(Output(model), args, train_dataset=[dict(x=a, labels=b) for a, b in zip(x, y)])
    trainer.autocast_smart_context_manager = lambda *_: torch.autocast('cpu', torch.float16)  # `fp16=True` needs a GPU.
    try: trainer.train()
    finally: accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)

@pytest.mark.parametrize('train', [plain_loop, with_lightning, with_transformers])
def test_a_model_that_overflows_trains_in_anyones_loop(train):
    def final_loss(repairs):
        model, x, y = hot()
        if repairs: keep_fp32(model, check_amp(model, lambda: loss_of(model, x, y), 'fp16', verbose=False).keep_fp32)
        with outputs_of(model[2]) as seen: train(model, x, y)
        assert set(seen) == {torch.float16}
        return loss_of(model, x, y).item()
    assert final_loss(repairs=True) < .05 and not final_loss(repairs=False) < .5
