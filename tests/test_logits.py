"`lean=['logits']` gives the loss, the gradients and the prediction that whole logits give"
import gc

import pytest
from fastai.basics import FocalLossFlat, LabelSmoothingCrossEntropyFlat, TensorBase, accuracy, top_k_accuracy
from models import *

from fastamp.budget.logits import Deferring, is_deferred
from fastamp.utils.memory import peak_bytes

CLASS_WEIGHTS = torch.linspace(.1, 2, WORDS)

def flat(p, y, **options): return F.cross_entropy(p.flatten(0, 1), y.flatten(), **options)
def by_hand(p, y): return -(p.log_softmax(-1).gather(-1, y.clamp_min(0)[..., None])[..., 0]*(y >= 0)).sum()/(y >= 0).sum()

LOSSES = {
    'fastai': CrossEntropyLossFlat(), 'smoothing': LabelSmoothingCrossEntropyFlat(), 'focal': FocalLossFlat(),
    'all options': lambda p, y: flat(p, y.where(y >= 0, 7), weight=CLASS_WEIGHTS.to(p.device), ignore_index=7, label_smoothing=.2),
    'sum': lambda p, y: flat(p, y, reduction='sum')/100,
    'classes second': lambda p, y: F.cross_entropy(p.transpose(1, 2), y),
    'shifted': lambda p, y: F.cross_entropy(p[..., :-1, :].contiguous().view(-1, WORDS), y[:, 1:].reshape(-1)),
    'masked': lambda p, y: F.cross_entropy(p[y >= 0], y[y >= 0]),
    'z-loss': lambda p, y: flat(p, y) + .01*p.logsumexp(-1).square().mean(),
    'by hand': by_hand}

HEADS = {'tied': lambda m, h: F.linear(h, m.words.weight), 'transposed': lambda m, h: h @ m.words.weight.T,
         'capped': lambda m, h: (m.head(h)/3).tanh()*3, 'added bias': lambda m, h: F.linear(h, m.head.weight) + m.head.bias}


def compare(new, mode, lean=(), stays_deferred=True):
    seen = []
    ours = first_gradients(new().to_fp16(amp_mode=mode, lean=['logits', *lean]), at('after_batch', lambda learn: seen.append(is_deferred(learn.pred))))
    assert_same_step(ours, first_gradients(new().to_fp16(amp_mode=mode, lean=lean)))
    assert set(seen) == {stays_deferred}


@pytest.mark.parametrize('name', LOSSES)
def test_losses(name, device, silent): compare(lambda: language(loss=LOSSES[name], lengths=(16,), device=device), 'bf16')


@pytest.mark.parametrize('name', HEADS)
@pytest.mark.parametrize('lean', [(), ('weights', 'activations')])
def test_heads(name, lean, mode, silent): compare(lambda: language(lambda: LM(HEADS[name]), lengths=(16,)), mode, lean)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x + x
    @staticmethod
    def backward(ctx, grad): return grad*2

def banned(p, y):
    p.view(-1, WORDS)[:, 0] = -1e4
    return flat(p, y.where(y != 0, 1))

@pytest.mark.parametrize('loss', [banned, lambda p, y: flat(Doubled.apply(p), y), lambda p, y: flat(p, y) + p.std(), lambda p, y: flat(p[..., :1000], y % 1000),
                                  lambda p, y: torch.utils.checkpoint.checkpoint(lambda p: p.sin().mean(), p, use_reentrant=False) + flat(p, y)])
def test_any_other_use_makes_them_whole(loss):
    with pytest.warns(UserWarning, match="no use for 'logits'"): compare(lambda: language(loss=loss, lengths=(16,)), 'bf16', stays_deferred=False)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad): return -grad

def scaled_in_place(m, h):
    logits = m.head(h)
    logits.div_(4)
    return Reversed.apply(logits)

def first_without_gradients(m, h):
    with torch.no_grad(): m.kept = h @ m.words.weight.T
    return h @ m.words.weight.T

@pytest.mark.parametrize('head', [lambda m, h: Reversed.apply(m.head(h)), scaled_in_place, first_without_gradients,
                                  lambda m, h: F.linear(h.detach(), m.head.weight.detach()) + m.head.bias])
def test_the_graph_is_the_one_that_the_model_built(head):
    with caught(): assert_same_step(*(first_gradients(language(lambda: LM(head), (8,)).to_bf16(lean=lean)) for lean in ('logits', False)))


def test_detached_logits_stay_so_in_pieces():
    def new(): return language(lambda: LM(lambda m, h: (m.head(h), m.head(h).detach())), (8,), loss=lambda p, y: flat(p[0], y) + 3*flat(p[1], y))
    assert_same_step(first_gradients(new(), Planned(parts=['logits'], pieces=2)), first_gradients(new().to_bf16()))


def test_a_hook_that_comes_after_the_loss_gets_their_gradient():
    def seen(lean):
        grads = []
        language(lengths=(8,)).to_bf16(lean=lean).fit(1, cbs=at('before_backward', lambda learn: learn.pred.register_hook(grads.append)))
        return grads
    assert_same(seen('logits'), seen(False))


def test_a_gradient_of_a_gradient():
    layer, x, y = nn.Linear(8, 300), torch.randn(5, 8, requires_grad=True), torch.arange(5)
    def penalty(logits): return torch.autograd.grad(torch.autograd.grad(F.cross_entropy(logits, y), x, create_graph=True)[0].square().sum(), layer.weight)
    with Deferring(): logits = layer(x)
    torch.testing.assert_close(penalty(logits), penalty(layer(x)))


@pytest.mark.parametrize('wrong', [300, -2])
def test_a_target_that_is_no_class_raises(wrong):
    with Deferring(), pytest.raises((IndexError, RuntimeError)): F.cross_entropy(nn.Linear(8, 300)(torch.ones(2, 8)), torch.tensor([1, wrong]))


@pytest.mark.parametrize('lean', [(), ('weights',)])
def test_a_late_reader_gets_the_logits_that_the_batch_had(lean, device):
    "They are read after all steps, and at a rate that changes the weights a lot"
    def kept(*parts):
        preds = []
        learn = language(lambda: LM(HEADS['added bias']), (8,), device=device, lr=.3).to_bf16(lean=[*parts, *lean])
        learn.fit(2, cbs=Callback(after_batch=lambda cb: preds.append(cb.pred)))
        with torch.no_grad(): learn.model.head.weight.zero_()
        return [TensorBase(p).relu().cpu() for p in preds]
    ours, theirs = kept('logits'), kept()
    assert all((a - b).norm() < tolerance*b.norm() for a, b, tolerance in zip(ours, theirs, (1e-3, .1)))


def test_metrics_and_predictions(device):
    def results(**options):
        learn = language(device=device, metrics=[accuracy, lambda p, y: top_k_accuracy(p.flatten(0, 1), y.flatten(), 500)]).to_bf16(**options)
        return torch.tensor([*learn.validate()]), learn.get_preds(dl=loader(learn.dls.train[0]), with_loss=True), learn.get_preds(dl=loader(learn.dls.train[0][:1]))[0]
    torch.testing.assert_close(results(lean='logits'), results(), atol=1e-4, rtol=1e-4)


def test_neither_they_nor_their_gradient_is_held(mode, device, silent):
    learn = language(lambda: LM(depth=0), lengths=(128,)*2, bs=16, device=device, metrics=accuracy).to_fp16(amp_mode=mode, lean='logits')
    assert peak_bytes(torch.device(device), lambda: learn.fit(1)) < 4*16*128*WORDS
    assert (learn.amp_report().lean, learn.amp_report().check) == (['logits'], 'safe')


def test_a_loss_does_not_keep_a_copy_of_the_weight(cuda):
    def held(lean):
        learn, found = language(lambda: LM(lambda m, h: m.head(h).logsumexp(-1)), (8,), loss=lambda p, y: p.mean(), device=cuda), []
        gc.collect()
        before = torch.cuda.memory_allocated()
        learn.to_bf16(lean=lean, check=False).fit(1, cbs=at('after_batch', lambda _: found.append(torch.cuda.memory_allocated() - before)))
        return found[0]
    assert held('logits') < held(False) + 32*WORDS


def test_the_check_still_repairs_the_last_layer():
    def model():
        model = LM(depth=1)
        model.head.weight.data *= 3e5
        return model
    learn = language(model, lengths=(8,)).to_fp16(lean='logits')
    with pytest.warns(UserWarning, match='keeps `head`'): learn.fit(1)
    assert not learn.amp_report().skipped
