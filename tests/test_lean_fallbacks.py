"What `lean` cannot serve in 16 bits falls back, and gives what it gives without `lean`"
import io, pickle, re
from functools import partial

import pytest
from fastai.basics import Adam, MSELossFlat, Optimizer, TensorBase
from helpers import *
from test_lean import assert_moves_alike, assert_ordinary, held_bytes, lean, new, vector
from torch import Tensor
from torch.func import functional_call, grad, jacrev, jvp, vmap
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fastamp.lean.weights import Weights

X = torch.linspace(-2, 2, 32).view(4, 8)

def square(): return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1))
def named(m): return dict(m.named_parameters())
def loss_of(m): return lambda weights: functional_call(m, weights, (X,)).square().mean()

def through_safetensors(m):
    from safetensors.torch import load, save
    return torch.cat([t.flatten() for _, t in sorted(load(save(named(m))).items())])

def through_a_file(m):
    torch.save(m, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X)

def stepped_by(make_opt):
    def change(m):
        for p in m.parameters(): p.grad = torch.full_like(p, .5)
        opt = make_opt([*m.parameters()])
        for _ in range(3): opt.step()
        m.zero_grad()
    return change

def with_closure(m):
    opt = torch.optim.LBFGS(m.parameters(), .1, max_iter=2)
    def closure():
        opt.zero_grad()
        (loss := m(X).square().mean()).backward()
        return loss
    opt.step(closure)

def through_a_scripted_function(m): return torch.jit.CompilationUnit('def f(x, w): return x @ w\n').f(X.repeat(1, 8), w=m[2].weight)

READS = dict(
    function=through_a_scripted_function,
    safetensors=through_safetensors, file=through_a_file, pickle=lambda m: pickle.loads(pickle.dumps(m))(X),
    export=lambda m: torch.export.export(m, (X,)).module()(X), trace=lambda m: torch.jit.trace(m, X)(X), script=lambda m: torch.jit.script(m)(X),
    compile=lambda m: torch.compile(m, backend='eager')(X), inference=lambda m: torch.inference_mode()(m)(X),
    grad=lambda m: grad(loss_of(m))(named(m))['2.weight'], jacobian=lambda m: jacrev(m)(X), vmap=lambda m: vmap(torch.norm)(m[2].weight),
    jvp=lambda m: jvp(loss_of(m), (named(m),), ({k: torch.ones_like(p) for k, p in named(m).items()},))[1],
    autograd=lambda m: torch.autograd.grad(m(X).sum(), m[2].weight)[0], parameter=lambda m: nn.Parameter(m[2].weight), fastai=lambda m: TensorBase(m[2].weight))

CHANGES = dict(
    orthogonal=lambda m: parametrizations.orthogonal(m[2]), weight_norm=lambda m: parametrizations.weight_norm(m[2]),
    removed=lambda m: parametrize.remove_parametrizations(parametrizations.spectral_norm(m[2]), 'weight'),
    pruned=lambda m: prune.remove(prune.random_unstructured(m[2], 'weight', .3), 'weight'),
    half=lambda m: m.half().float(), double=lambda m: m.double().float(), tied=lambda m: setattr(m[3].weight, 'data', m[2].weight.data),
    vector=lambda m: nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(m.parameters())*.9, m.parameters()),
    assigned=lambda m: m.load_state_dict({k: t*.9 for k, t in m.state_dict().items()}, assign=True),
    transposed=torch.no_grad()(lambda m: m[2].weight.t_()), foreach=torch.no_grad()(lambda m: torch._foreach_mul_([*m.parameters()], .9)),
    adam=stepped_by(torch.optim.Adam), fused=stepped_by(partial(torch.optim.AdamW, fused=True)), fastai=stepped_by(partial(Adam, lr=1e-3)),
    momentum=stepped_by(partial(torch.optim.SGD, lr=.01, momentum=.9, foreach=True)), closure=with_closure)


def in_mid_fit(action, event, parts):
    "What `action(model)` returns in the second batch, and the weights at the end of a fit at a rate of zero"
    learn, found = new(square, n=3, lr=0.).to_bf16(lean=parts, check=False), []
    def act(learn):
        assert held_bytes(learn.model[2].weight) == (2 if parts else 4)
        found.append(action(learn.model))
    learn.fit(1, cbs=at(event, act, 20, batch=1))
    assert {type(p) for p in learn.model.parameters()} == {nn.Parameter}
    return found[0], vector(learn.model)

def assert_near(actual, reference, within): assert actual.dtype is reference.dtype and (actual - reference).norm() <= within*reference.norm()


@pytest.mark.parametrize('event', ['before_step', 'after_step'])
@pytest.mark.parametrize('name', READS)
def test_a_callback_reads_the_model(name, event):
    (actual, weights), (reference, reference_weights) = (in_mid_fit(READS[name], event, parts) for parts in (True, False))
    assert_near(actual.as_subclass(Tensor), reference.as_subclass(Tensor), 3e-3 if name == 'autograd' else 3e-4)
    assert_near(weights, reference_weights, 1e-4)


@pytest.mark.parametrize('name', CHANGES)
def test_a_callback_changes_the_model(name):
    assert_near(*(in_mid_fit(CHANGES[name], 'after_step', parts)[1] for parts in (True, False)), 2e-4)


@pytest.mark.parametrize('action', [READS['safetensors'], READS['export'], READS['script']], ids=['safetensors', 'export', 'script'])
@pytest.mark.parametrize('event', ['before_batch', 'before_backward', 'before_step', 'after_batch'])
def test_training_goes_on_afterwards(action, event, mode):
    if action is READS['export'] and event == 'before_batch': event = 'after_step'  # An export under autocast is broken without `lean` too.
    assert_moves_alike(lambda: new(square, cbs=at(event, lambda o: action(o.model), 20, batch=2)), partial(lean, mode=mode), lambda o: o.fit(1), within=.1)


def test_a_parametrization_that_is_added_in_mid_fit_trains(mode):
    assert_moves_alike(lambda: new(square, cbs=at('after_batch', lambda o: parametrizations.spectral_norm(o.model[2]), batch=2)), partial(lean, mode=mode))


def test_a_second_optimizer_alone_moves_its_layer(mode, device):
    def learner():
        learn = new(square, lr=0., device=device)
        opt = torch.optim.Adam(learn.model[2].parameters(), 1e-4)
        return learn.add_cb(at('before_step', lambda _: opt.step(), 20))
    assert_moves_alike(learner, partial(lean, mode=mode), lambda o: o.fit(1))


METHODS = [name for name in dir(Tensor) if not re.search('^_|data_ptr|share_memory|set_meta|mkldnn', name)]

@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('autocast', [False, True])
def test_every_method_of_a_tensor(autocast):
    "With no argument, a number or a tensor. The weight's values fit in bf16, so that rounding hides no other difference."
    start, differ, tried = torch.linspace(.1, .9, 16).bfloat16().float().view(4, 4), [], 0
    def call(p, name, args):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast('cpu', torch.bfloat16, autocast):
            found = getattr(p, name)
            found = found(*copy.deepcopy(args)) if callable(found) else found
            if isinstance(found, Tensor): found = found.dtype if 'empty' in name or name.startswith(('new', 'resize')) else found.clone()
            return found if isinstance(found, (Tensor, torch.dtype, int, float)) else None, None if name.startswith('resize') else p.clone()
    for name, args in ((name, args) for name in METHODS for args in ((), (1,), (start.T + 1,))):
        try: reference = call(nn.Parameter(start.clone()), name, args)
        except Exception: continue
        Weights().make_compact(p := nn.Parameter(start.clone()), torch.bfloat16, trainable=True)
        tried += 1
        try:
            for actual, expected in zip(call(p, name, args), reference):
                if isinstance(expected, Tensor): assert_same(actual, expected)
                else: assert actual == expected
        except Exception: differ.append(name)
    assert tried > 400 and set(differ) == {'grad_dtype'}


# In the forward pass

class Forces(nn.Module):
    "The gradient of an energy"
    def __init__(self): super().__init__(); self.energy, self.head = square(), nn.Sequential(nn.Linear(8, 160), nn.Linear(160, 1))
    def forward(self, x): return self.head(grad(lambda x: self.energy(x).sum())(x)*10)

class Selective(nn.Module):
    "Two selectively checkpointed calls share their weights"
    def __init__(self): super().__init__(); self.first, self.block, self.last = nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 1)
    def forward(self, x):
        keep, h = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default]), self.first(x)
        for _ in range(2): h = h + checkpoint(lambda h: self.block(h).tanh(), h, use_reentrant=False, context_fn=keep)
        return self.last(h)

class Offloaded(nn.Sequential):
    "Has saved-tensor hooks of its own"
    def __init__(self): super().__init__(*square())
    def forward(self, x):
        with torch.autograd.graph.save_on_cpu(): return super().forward(x)

class Sliced(nn.Module):
    def __init__(self): super().__init__(); self.first, self.both, self.place = nn.Linear(8, 64), nn.Linear(64, 128), nn.Parameter(torch.randn(100, 64)/9)
    def forward(self, x):
        a, b = self.both.weight.chunk(2)
        h = self.first(x) + self.place[:len(x)]
        return (h @ a.T + (h @ b.reshape(8, 8, 64).flatten(0, 1)).tanh()).mean(1, keepdim=True)

class Compiled(nn.Sequential):
    "Hands a weight to a compiled function"
    def __init__(self):
        super().__init__(*square())
        self.product = torch.compile(lambda h, weight: (h @ weight.T).tanh(), backend='eager')
    def forward(self, x): return self[4](self.product(self[0](x), self[2].weight))


@pytest.mark.parametrize('model', [Forces, Selective, Offloaded, Sliced, Compiled])
def test_an_unusual_forward_pass_needs_no_repair(model, mode, device):
    report = assert_moves_alike(partial(new, model, n=4, device=device), partial(lean, mode=mode), lambda o: o.fit(2), within=.1).amp_report()
    assert (report.lean, report.check, report.keep_fp32) == (['weights', 'optimizer', 'activations'], 'safe', {})


@pytest.mark.parametrize('parts', [True, 'activations'])
@pytest.mark.parametrize('whole_graph', [False, True])
def test_a_compiled_function_in_a_layer(whole_graph, parts, device):
    "Only a function that allows no break in its graph needs ordinary weights"
    torch.compiler.reset()
    product, sizes = torch.compile(lambda h, weight: (h @ weight.T).tanh(), backend='eager', fullgraph=whole_graph), []
    class Layer(nn.Linear):
        def forward(self, x): return product(x, self.weight)
    def model(): return nn.Sequential(nn.Linear(8, 160), Layer(160, 160), Layer(160, 160), nn.Linear(160, 1))
    def look(learn): sizes[:] = [held_bytes(m.weight) for m in learn.model[:3]]
    learn = assert_moves_alike(partial(new, model, n=4, device=device), lambda o: lean(o, parts=parts).add_cb(at('after_step', look)), within=.1)
    assert learn.amp_report().check == 'safe'
    assert sizes == ([4, 4, 4] if parts == 'activations' else [2, 4, 4] if whole_graph else [2, 2, 2])


@pytest.mark.parametrize('call, numbers', [(nn.functional.dropout, (0., .5)), (Tensor.flatten, (1, 0)), (lambda w, n: w.sum_to_size(n, 40), (40, 1))])
def test_a_call_that_returns_the_weight_itself_only_for_some_numbers(call, numbers):
    p = nn.Parameter(torch.ones(40, 40))
    Weights().make_compact(compact := copy.deepcopy(p), torch.bfloat16, trainable=True)
    def result(weight, n):
        torch.manual_seed(0)
        with torch.autocast('cpu', torch.bfloat16): return call(weight, n) + 0
    for n in numbers: assert_same(result(compact, n), result(p, n))


class Biased(nn.Module):
    "Causal attention with a learnt bias"
    def __init__(self): super().__init__(); self.attend, self.bias = nn.MultiheadAttention(8, 2, batch_first=True), nn.Parameter(torch.zeros(64))
    def forward(self, x):
        mask = self.bias + nn.Transformer.generate_square_subsequent_mask(64, x.device)
        return self.attend(x, x, x, attn_mask=mask, need_weights=False)[0].mean((1, 2))[:, None]

def test_a_learnt_mask_is_not_quantized(device):
    plain, ours = (new(Biased, n=2, shape=(64, 8), device=device).to_bf16(lean=parts, check=False) for parts in (False, 'activations'))
    plain.fit(1), ours.fit(1)
    assert_same(state(ours), state(plain))


# In the backward pass, which starts from a loss of fastai's tensor class

def shrinking(layer): layer.weight.register_post_accumulate_grad_hook(lambda p: [p.data.mul_(.99), None][1])
def projecting(layer): layer.weight.register_hook(lambda g: g + g @ layer.weight.detach().T @ layer.weight.detach())

def stepping(layer):
    opt = torch.optim.AdamW([layer.weight], 1e-3)
    layer.weight.register_post_accumulate_grad_hook(lambda p: (opt.step(), opt.zero_grad())[1])

def checkpointed(layer):
    forward = parametrizations.weight_norm(layer).forward
    layer.forward = lambda x: checkpoint(forward, x, use_reentrant=False)

@pytest.mark.parametrize('change', [shrinking, projecting, stepping, checkpointed])
def test_code_in_the_backward_pass_meets_ordinary_weights(change, mode, device, silent):
    def learner():
        learn = new(square, n=4, loss=MSELossFlat(), device=device)
        learn.model[0].register_forward_hook(lambda m, x, y: TensorBase(y))
        change(learn.model[2])
        return learn
    assert_moves_alike(learner, partial(lean, mode=mode), lambda o: o.fit(2), within=.1)


def test_a_frozen_weight_that_is_needed_in_fp32_falls_back_alone(mode, cuda, silent):
    def learner():
        learn = new(Sliced, device=cuda, n=4)
        learn.model.both.requires_grad_(False), learn.model.place.requires_grad_(False)
        return learn
    sizes = []
    def look(learn): sizes.append((held_bytes(learn.model.both.weight), held_bytes(learn.model.place)))
    assert_moves_alike(learner, lambda o: lean(o, mode).add_cb(at('after_step', look)), lambda o: o.fit(2))
    assert set(sizes) == {(2, 4)}


def test_a_view_that_outlives_the_fit_follows_its_weight():
    learn, views = lean(new(square, n=2)), []
    learn.model[2].register_forward_hook(lambda m, x, y: views.append(m.weight.T))
    learn.fit(1)
    assert_ordinary(learn)
    assert_same(copy.deepcopy(views[0].detach()), learn.model[2].weight.detach().T)


def test_nothing_stays_wrapped():
    def entrances(): return vars(nn.Parameter)['__new__'], Optimizer.step, torch.jit._recursive.create_script_module, len(_global_optimizer_pre_hooks)
    before = entrances()
    with pytest.raises(KeyboardInterrupt): lean(new(square)).fit(1, cbs=at('after_step', throw(KeyboardInterrupt)))
    assert entrances() == before
