"The check runs nothing of a healthy model twice, and its replays are the batch"
import itertools, threading

import pytest
import timm
import torch.nn.functional as F
import transformers
from fastai.text.models import AWD_LSTM
from helpers import *
from torch.utils.checkpoint import checkpoint

from fastamp.cast.policy import CastPolicy
from fastamp.check.replay import Replay
from fastamp.check.tape import Tape
from fastamp.utils.modes import AMPMode
from fastamp.utils.undo import Undo


class Code(nn.Module):
    "A layer, a buffer, and code of the module's own"
    def __init__(self, code):
        super().__init__()
        self.code, self.fc, self.calls = code, nn.Linear(8, 8), 0
        self.register_buffer('memory', torch.zeros(32, 8))
        self.register_buffer('place', torch.tensor(0))
    def forward(self, x):
        self.calls += 1
        return self.code(self, x)


def queue(m, x):
    m.memory[m.place + torch.arange(16, device=x.device)] = x.detach().float()
    m.place += 16
    m.place %= 32
    return m.fc(x) + m.memory.mean(0)

def written_copy(m, x): return F.linear(x, m.fc.weight.to(x.dtype).mul_(.5))

def written_view(m, x):
    h = m.fc(x).clone()
    h[:, :4] *= 2
    h.T[0].zero_()
    return h

def experts(m, x):
    chosen, out = m.fc(x).argmax(1), torch.zeros_like(x)
    for part, rows in zip(x[chosen.argsort()].split(chosen.bincount(minlength=8).tolist()), range(8)): out[chosen == rows] = (part*rows).to(out.dtype)
    return out

def own_strides(m, x): return (h := m.fc(x).T).as_strided(h.shape[::-1], h.stride()[::-1])
def through_numpy(m, x): return m.fc(x) + torch.from_numpy(np.tanh(x.detach().float().cpu().numpy())).to(x.device)
def momentum(m, x): m.fc.bias.data.lerp_(x.detach().float().mean(0), .5); return m.fc(x)

def slope(m, x):
    with torch.enable_grad(): return torch.autograd.grad(m.fc(z := x.detach().requires_grad_()).tanh().sum(), z, create_graph=True)[0] + x

class Kernel(torch.autograd.Function):
    "It fills its result behind torch's back"
    @staticmethod
    def forward(ctx, x):
        out = torch.zeros(x.shape)
        out.numpy()[:] = 3*x.detach().float().cpu().numpy()
        return out.to(x.device)
    @staticmethod
    def backward(ctx, grad): return 3*grad

CODE = dict(queue=queue, written_copy=written_copy, written_view=written_view, experts=experts, own_strides=own_strides, numpy=through_numpy, momentum=momentum,
            slope=slope, kernel=lambda m, x: Kernel.apply(m.fc(x)), vmap=lambda m, x: torch.vmap(torch.tanh)(m.fc(x)),
            checkpoint=lambda m, x: checkpoint(m.fc, x, use_reentrant=False), reentrant=lambda m, x: checkpoint(m.fc, x.requires_grad_(), use_reentrant=True),
            noise=lambda m, x: F.dropout(m.fc(x), .2) + torch.randn_like(x)*random.random(), complex=lambda m, x: torch.fft.fft(m.fc(x).float()).abs(),
            sparse=lambda m, x: m.fc(x).float() + torch.eye(16, device=x.device).cpu().to_sparse().mm(x.detach().float().cpu()).to(x.device),
            sampled=lambda m, x: torch.distributions.Normal(m.fc(x), 1).rsample(), own_cast=lambda m, x: m.fc(x).bfloat16().float())


@pytest.mark.parametrize('name', CODE)
def test_a_checked_fit_is_an_unchecked_one(name, mode, device, silent):
    def trained(check):
        learn = make(lambda: nn.Sequential(nn.Linear(8, 8), Code(CODE[name]), nn.Linear(8, 1)), device=device).to_fp16(amp_mode=mode, check=check)
        learn.fit(1)
        assert learn.amp_report().check == ('safe' if check else None)
        return state(learn), learn.model[1].calls, learn.final_record, torch.get_rng_state(), random.random()
    assert_same(trained(True), trained(False))


def test_the_users_code_sees_each_batch_once(mode, silent):
    def counts(check):
        counters = {k: itertools.count() for k in ('hook', 'loss', 'gradient', 'backward', 'callback')}
        def count(name): next(counters[name])
        class Counted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x*1
            @staticmethod
            def backward(ctx, grad): count('backward'); return -grad
        def hook(m, x, y):
            count('hook')
            if y.requires_grad: y.register_hook(lambda grad: count('gradient'))
            return Counted.apply(y)
        learn = make(loss=lambda p, y: count('loss') or F.mse_loss(p, y), cbs=Callback(after_pred=lambda cb: count('callback')))
        learn.model[0].register_forward_hook(hook)
        learn.to_fp16(amp_mode=mode, check=check, init_scale=256).fit(2)
        learn.get_preds(dl=learn.dls.valid)
        return {k: next(counter) for k, counter in counters.items()}
    assert counts(True) == counts(False) == dict(hook=18, loss=18, gradient=12, backward=12, callback=18)


def test_no_generator_is_set_back(mode):
    drawn, stop, learn = [], threading.Event(), make(lambda: mlp().append(nn.Dropout()), n=40).to_fp16(amp_mode=mode)
    def draw():
        while not stop.wait(1e-4): drawn.extend([random.getrandbits(62), int(np.random.randint(2**62)), int(torch.randint(2**62, ()))])
    (thread := threading.Thread(target=draw)).start()
    try: learn.fit(1)
    finally: stop.set(); thread.join()
    assert len(set(drawn)) == len(drawn) > 0


def test_a_batch_that_is_taken_back_gets_its_input_back():
    def new(**options):
        learn = make(lambda: nn.Sequential(Code(lambda m, x: x.mul_(1e5)), *mlp())).to_fp16(**options)
        with caught(): learn.fit(1)
        return state(learn)
    assert_same(new(), new(keep_fp32='1'))


def test_a_copy_made_during_a_recorded_batch_is_plain():
    copies = []
    make().to_bf16().fit(1, cbs=at('after_pred', lambda o: copies.append(copy.deepcopy(o.model)), batch=0))
    assert not any(m._compiled_call_impl for m in copies[0].modules())


def test_writes_that_torch_does_not_see_are_not_called_safe():
    def overwrite(m, x):
        h = m.fc(x).float()
        h.detach().numpy()[:] += 10
        return h
    learn = make(lambda: nn.Sequential(Code(overwrite), nn.Linear(8, 1))).to_bf16()
    with pytest.warns(UserWarning, match='other code writes'): learn.fit(1, 0.)
    assert learn.amp_report().check.startswith('could not run')


def language_model(kind, **options):
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, head_dim=16, intermediate_size=64, vocab_size=100)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **options)), torch.randint(100, (2, 12))

def image_model(name): return timm.create_model(name, num_classes=5), torch.randn(4, 3, 32, 32)

MODELS = dict(resnet=lambda: image_model('resnet10t'), convnext=lambda: image_model('convnext_atto'), llama=lambda: language_model('llama'),
              lstm=lambda: (AWD_LSTM(100, 16, 16, 2).eval(), torch.randint(100, (2, 12))),
              scripted=lambda: (torch.jit.script(mlp()), torch.randn(4, 8)))


@pytest.mark.parametrize('name', MODELS)
def test_a_replay_is_the_batch_and_the_reference_is_fp32(name, mode):
    (model, x), (plain, _) = (set_seed(0) or MODELS[name]() for _ in range(2))
    def output(model): return getattr(out := model(x), 'logits', out)
    want, tape, policy = output(plain), Tape('cpu'), CastPolicy(model, AMPMode(mode))
    def replayed(repairs):
        seen = []
        Replay(tape, repairs).run(lambda position, call, tensors: seen.extend(tensors))
        return seen[-1]
    with Undo() as undo:
        policy.install(undo)
        with Undo() as following, policy.autocast(), tape:
            tape.follow(dict(model.named_modules()), following)
            tape.mark('prediction', real := output(model))
        before = copy.deepcopy(dict(model.named_buffers()))
        assert_same(replayed([]), real)
        torch.testing.assert_close(replayed(['']), want, atol=1e-5, rtol=1e-4)
    assert_same(dict(model.named_buffers()), before)


@pytest.mark.parametrize('wrap', [torch.jit.script, lambda m: torch.compile(m, backend='eager')], ids=['scripted', 'compiled'])
def test_a_fault_inside_opaque_code_is_found(wrap):
    learn = make(lambda: nn.Sequential(wrap(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), nn.Linear(8, 1))).to_fp16()
    for x, _ in learn.dls.train: x *= 1e5  # The tanh leaves the loss finite.
    with pytest.warns(UserWarning, match=r'now keeps `0(\.0)?`'): learn.fit(1)
    assert learn.amp_report().check == 'safe with 1 module in fp32'
