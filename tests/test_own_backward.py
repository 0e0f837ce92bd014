"A backward pass of the user's own, inside `amp_ctx` in fp16"
import pytest
import torch.nn.functional as F
from fastai.callback.hook import Hook
from helpers import *
from torch.utils.checkpoint import checkpoint


def smooth(): return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 1))
def batch(learn): return [t.to(learn.dls.device) for t in learn.dls.valid[0]]

def assert_as_in_fp32(work, learn):
    "`work(learn, x)` returns some gradients"
    def run():
        learn.model.zero_grad()
        with learn.amp_ctx(): return work(learn, batch(learn)[0].clone().requires_grad_())
    want = run()
    learn.to_fp16()
    for actual, reference in zip(run(), want, strict=True): assert (actual.double() - reference).norm() < .01*reference.double().norm()


def by_backward(y, x, w): y.sum().backward(); return x.grad, w.grad
def by_grad(y, x, w): return torch.autograd.grad(y.sum(), [x, w])
def with_a_gradient(y, x, w): y.backward(torch.ones_like(y), inputs=[x, w]); return x.grad, w.grad
def from_several(y, x, w): torch.autograd.backward([y[0], y[1:]], [None, torch.ones_like(y[1:])]); return x.grad, w.grad
def batched(y, x, w): return torch.autograd.grad(y, x, torch.eye(len(y), device=y.device)[..., None], is_grads_batched=True)
def twice(y, x, w): y[0].backward(retain_graph=True); y[1].backward(); return x.grad, w.grad

@pytest.mark.parametrize('size', [1e-12, 1, 1e7])
@pytest.mark.parametrize('differentiate', [by_backward, by_grad, with_a_gradient, from_several, batched, twice])
def test_gradients_of_any_size_are_true(differentiate, size, device):
    assert_as_in_fp32(lambda o, x: differentiate(o.model(x).float()*size, x, o.model[0].weight), make(smooth, shape=(3, 6, 6), device=device))


@pytest.mark.parametrize('size', [1e-10, 1, 1e6])
def test_every_kind_of_hook_gets_the_true_gradient_once(size, device):
    def work(learn, x):
        seen, layer, model = [], learn.model[2], learn.model
        with (Hook(layer, lambda m, i, o: seen.append(o[0]), is_forward=False), model[1].register_full_backward_hook(lambda m, i, o: seen.append(i[0])),
              model[0].register_full_backward_pre_hook(lambda m, o: (o[0].clamp_min(0),)), learn.amp_ctx()):
            x.register_hook(seen.append)
            features = model[:4](x)
            features.register_hook(lambda grad: seen.append(grad) or -grad)
            features.retain_grad()
            (model[4:](features)[0, 0].float()*size).backward()
        return [*seen, features.grad, x.grad]
    assert_as_in_fp32(work, make(smooth, shape=(3, 6, 6), device=device))


@pytest.mark.parametrize('reentrant', [False, True])
def test_checkpointing_in_nested_blocks(reentrant, device):
    def work(learn, x):
        with learn.amp_ctx(): return by_backward(checkpoint(learn.model, x, use_reentrant=reentrant).float()*1e-9, x, learn.model[0].weight)
    assert_as_in_fp32(work, make(smooth, shape=(3, 6, 6), device=device))


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad): return grad.clamp(-.01, .01)

def enlarged(h): h.register_hook(lambda grad: -1000*grad); return h

@pytest.mark.parametrize('size', [1e-7, 1])
@pytest.mark.parametrize('change', [Clip.apply, enlarged])
def test_code_that_changes_the_gradient(change, size):
    def work(learn, x):
        h = learn.model[:2](x)
        (learn.model[2:](change(h)).float().sum()*size).backward(inputs=[x, h])
        return x.grad, h.grad
    assert_as_in_fp32(work, make(smooth, shape=(3, 6, 6)))


def test_a_custom_function_does_not_wear_the_scale_down():
    def work(learn, x):
        for _ in range(20): grads = torch.autograd.grad(learn.model[2:](Clip.apply(learn.model[:2](x))).float().sum()*1e-9, x)
        return grads
    assert_as_in_fp32(work, make(smooth, shape=(3, 6, 6)))


@pytest.mark.parametrize('transform', [lambda f: torch.func.vmap(torch.func.grad(f)), torch.func.grad, torch.func.jacrev])
def test_torchs_transforms(transform):
    assert_as_in_fp32(lambda o, x: [transform(lambda x: o.model(x.view(-1, 3, 6, 6)).float().sum()*1e-9)(x.detach())], make(smooth, shape=(3, 6, 6)))


def test_a_gradient_penalty():
    def work(learn, x):
        slope, = torch.autograd.grad(learn.model(x).sum(), x, create_graph=True)
        (slope.square().sum()*1e-9).backward()
        return [learn.model[0].weight.grad]
    assert_as_in_fp32(work, make(smooth, shape=(3, 6, 6)))


def test_a_loop_of_ones_own_seldom_repeats_a_pass():
    def trained(learn):
        opt, passes = torch.optim.SGD(learn.model.parameters(), 1e8), []
        for x, y in learn.dls.train*4:
            with learn.amp_ctx():
                pred = learn.model(x)
                pred.grad_fn.register_prehook(passes.append)
                (F.mse_loss(pred, y)*1e-9).backward()
            opt.step(); opt.zero_grad()
        assert len(passes) <= 24 + 4
        return learn.model.state_dict()
    torch.testing.assert_close(trained(make(smooth, shape=(3, 6, 6)).to_fp16()), trained(make(smooth, shape=(3, 6, 6))), atol=2e-3, rtol=0)


def test_torchs_errors_are_as_they_were():
    learn = make(smooth, shape=(3, 6, 6)).to_fp16()
    with learn.amp_ctx():
        y = learn.model(batch(learn)[0])
        with pytest.raises(RuntimeError, match='scalar outputs'): y.backward()
        (y*torch.nan).sum().backward()
        with pytest.raises(RuntimeError, match='second time'): y.sum().backward()
    assert learn.model[0].weight.grad.isnan().all()


def test_a_fit_inside_it_is_scaled_once():
    plain, inside = make().to_fp16(), make().to_fp16()
    plain.fit(1)
    with inside.amp_ctx(): inside.fit(1)
    torch.testing.assert_close(inside.model[3].weight, plain.model[3].weight, atol=1e-3, rtol=0)
