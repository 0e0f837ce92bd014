"Runs that 16 bits would spoil without an overflow: the check finds the smallest repair, at any batch size"
import math

import pytest
import torch.nn.functional as F
from fastai.basics import CrossEntropyLossFlat
from helpers import *


def fed(model, inputs, targets=None, bs=16, loss=None, device='cpu', **kwargs):
    "A learner on the given items"
    set_seed(0)
    x = inputs()
    batches = list(zip(x.split(bs), (torch.randn(len(x), 1) if targets is None else targets(x)).split(bs)))
    dls = DataLoaders(batches, batches[:2])
    dls._device = torch.device(device)
    return quiet(Learner(dls, model().to(device), loss or nn.MSELoss(), **kwargs))

def repaired(learn, mode='bf16'):
    with caught() as warned: learn.to_fp16(amp_mode=mode).fit(1, 1e-4)
    assert len(warned) == bool(learn.amp_report().keep_fp32) and learn.amp_report().amp_mode == mode, warned
    return list(learn.amp_report().keep_fp32)


class Code(nn.Module):
    "Some layers, and code of the module's own"
    def __init__(self, code, *layers): super().__init__(); self.code, self.layers = code, nn.ModuleList(layers)
    def forward(self, x): return self.code(x, *self.layers)

def tail(width=8): return nn.ReLU(), nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1)
def coordinates(): return torch.tensor([48.85, 2.35]) + torch.randn(64, 2)/50


@pytest.mark.parametrize('bs', [2, 4, 32])
def test_rounding_that_batchnorm_magnifies(bs, device):
    assert repaired(fed(lambda: nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), *tail()), coordinates, bs=bs, device=device)) == ['0']


def test_two_layers_before_the_normalisation():
    assert set(repaired(fed(lambda: nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), *tail()), coordinates))) == {'0', '1'}


@pytest.mark.parametrize('bs', [1, 8])
@pytest.mark.parametrize('norm', [nn.InstanceNorm2d, lambda n: nn.GroupNorm(n, n), nn.BatchNorm2d])
def test_faint_images_on_a_bright_ground(norm, bs):
    def model(): return nn.Sequential(nn.Conv2d(1, 8, 3), norm(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *tail())
    assert repaired(fed(model, lambda: 200 + torch.randn(16, 1, 12, 12), bs=bs)) == ['0']


@pytest.mark.parametrize('bs', [1, 8])
def test_a_few_channels_that_cancel_on_grey_images(bs):
    def model():
        net = nn.Sequential(nn.Conv2d(3, 64, 3, bias=False), nn.BatchNorm2d(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *tail(64))
        colours = net[0].weight.data[:3]
        colours.sub_(colours.mean(1, keepdim=True)*.99).mul_(30)
        return net
    assert repaired(fed(model, lambda: torch.randn(16, 1, 12, 12).repeat(1, 3, 1, 1), bs=bs)) == ['0']
    assert repaired(fed(model, lambda: torch.randn(16, 3, 12, 12), bs=bs)) == []


@pytest.mark.parametrize('bs', [1, 16])
def test_a_difference_of_near_equal_numbers(bs):
    def model(): return nn.Sequential(Code(lambda x, f: (f(x + .002) - f(x))*500, nn.Linear(8, 8)), *tail())
    assert repaired(fed(model, lambda: torch.randn(32, 8), bs=bs)) == ['0.layers.0']


@pytest.mark.parametrize('inline', [False, True])
def test_angles_from_a_product_without_weights(inline, device):
    def angles(x): return (torch.arange(800., 808, device=x.device)[:, None] @ torch.full((1, 1), .7, device=x.device)).float().cos().T
    def model():
        first = Code(lambda x, f: f(x) + angles(x)/1000, nn.Linear(8, 8)) if inline else Code(lambda x: x*angles(x))
        return nn.Sequential(first, *tail())
    assert repaired(fed(model, lambda: torch.randn(16, 8), bs=1, device=device)) == ['0']


class Nearest(nn.Module):
    "Picks the nearest of some codes that lie close together, far from zero"
    def __init__(self, returns): super().__init__(); self.returns, self.codes = returns, 30 + torch.randn(32, 8)
    def forward(self, x):
        scores = 2*(x + 30) @ self.codes.T - self.codes.square().sum(1)
        self.picked = scores.max(1).indices
        return self.picked if self.returns else x

@pytest.mark.parametrize('returns', [True, False])
def test_choices_that_are_returned_or_only_stored(returns):
    def model(): return nn.Sequential(Nearest(returns), nn.Embedding(32, 8) if returns else nn.Identity(), *tail())
    learn = fed(model, lambda: torch.randn(64, 8))
    assert [f[:2] for f in learn.check_amp('bf16', verbose=False).findings] == [('choice', '0')] and repaired(learn) == ['0']


def local_variance(p, y):
    def variance(t): return F.conv1d(t[:, None]**2, box := t.new_full((1, 1, 4), .25)) - F.conv1d(t[:, None], box)**2
    return (variance(p + 8) - variance(y + 8)).abs().mean()

def test_a_loss_that_needs_fp32(device):
    def new(loss): return fed(lambda: nn.Sequential(nn.Linear(8, 8)), lambda: torch.randn(32, 8)/5, lambda x: x, loss=loss, device=device)
    learn, exact = new(local_variance), new(local_variance)
    assert repaired(learn) == ['(loss)'] and dtype_in_fit(learn) == torch.bfloat16
    exact.fit(1, 1e-4); exact.fit(1)
    assert learn.final_record[1] == pytest.approx(exact.final_record[1], rel=.02)
    assert new(local_variance).to_bf16(keep_fp32=['(loss)']).check_amp(verbose=False)
    assert repaired(new(lambda p, y: (p @ y.T).square().mean())) == []


@pytest.mark.parametrize('bs', [4, 16])
def test_an_output_that_could_never_be_fine_enough(bs):
    def new(): return fed(lambda: nn.Sequential(nn.Linear(8, 8), *tail()), lambda: torch.randn(48, 8), lambda x: 1000 + x[:, :1], bs=bs)
    assert repaired(new()) == list(new().check_amp('bf16', verbose=False).keep_fp32) == ['4']


@pytest.mark.parametrize('bs', [1, 2])
def test_a_coarse_output_in_tiny_batches(bs):
    learn = fed(lambda: offset_net(torch.tensor([1000.])), lambda: torch.randn(48, 8), lambda x: 1000 + x[:, :1], bs=bs)
    assert repaired(learn) == ['2']


@pytest.mark.parametrize('noise', [lambda x: F.dropout(x, .5), lambda x: x + torch.randn_like(x), lambda x: x*torch.empty_like(x).uniform_(),
                                   lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=.5)[0], F.gumbel_softmax])
def test_chance_is_no_alarm(mode, noise, device):
    assert repaired(fed(lambda: nn.Sequential(nn.Linear(8, 8), Code(noise), *tail()), lambda: torch.randn(64, 8), bs=64, device=device), mode) == []


def test_a_forward_pass_that_differentiates(mode):
    def slope(x, f):
        with torch.enable_grad(): return torch.autograd.grad(f(x.requires_grad_()).tanh().sum(), x, create_graph=True)[0]
    def loss(p, y): return F.mse_loss(p, y) + (torch.autograd.grad(p.sum(), p)[0].mean() if torch.is_grad_enabled() or learn.training else 0)
    learn = fed(lambda: nn.Sequential(Code(slope, nn.Linear(8, 8)), *tail()), lambda: torch.randn(32, 8), loss=loss)
    assert repaired(learn, mode) == [] and learn.amp_report().items == 16


def test_the_figures_behind_safe(mode):
    learn = fed(lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 500)), lambda: torch.randn(512, 8), lambda x: (x[:, 0] > 0).long(), 512,
                CrossEntropyLossFlat())
    x, y = learn.dls.train[0]
    exact = learn.model(x)
    result = learn.check_amp(mode, verbose=False)
    with torch.autocast('cpu', DTYPES[mode]): low = learn.model(x).float()
    assert (n := result.items) == result.predictions == 512
    assert abs(result.changed - int((low[:n].argmax(1) != exact[:n].argmax(1)).sum())) <= 1
    assert result.fp32_loss == pytest.approx(F.cross_entropy(exact[:n], y[:n]).item(), rel=1e-6) and 0 < abs(result.loss - result.fp32_loss) < .01
    learn.to_fp16(amp_mode=mode).fit(1)
    report = learn.amp_report()
    assert (report.check, report.changed, report.loss) == ('safe', result.changed, result.loss)
    assert all(f'{result.changed} of {n} predictions changed' in text for text in (repr(result), repr(report), report.to_markdown()))


def test_bf16_plots_each_layers_error():
    result = fed(lambda: nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), *tail()), coordinates).check_amp('bf16', verbose=False)
    first, second = (bar.get_height() for bar in result.plot()[0].patches[:2])
    assert first < .01 and .3 < second < math.inf


@pytest.mark.parametrize('keep', ['*', nn.Module, ['0', '1', '2', '3']])
def test_keeping_the_whole_model_gets_a_warning(keep):
    with caught() as warned: make().to_bf16(keep_fp32=keep); make().to_bf16(keep_fp32=['0', '3'])
    assert len(warned) == 1 and 'whole model' in warned[0]


def pinball(p, y): return torch.max((q := torch.tensor([.1, .5, .9]))*(y - p), (q - 1)*(y - p)).mean()
def gaussian(p, y): return nn.functional.gaussian_nll_loss(p[:, :1], y, (p[:, 1:] - 1000).exp())
class Rescaled(nn.Sequential):
    def forward(self, x): return super().forward(x).float()*1.001

@pytest.mark.parametrize('kind, outputs, target, loss', [
    (nn.Sequential, 3, lambda y: y + 1000, pinball), (nn.Sequential, 2, lambda y: y + 1000, gaussian), (Rescaled, 1, lambda y: y + 1001, None),
    (nn.Sequential, 1, lambda y: (4*y + 1000).long(), lambda p, y: (p - y).square().mean())], ids=['quantiles', 'mean and variance', 'rescaled', 'integers'])
def test_any_head_that_is_too_coarse(kind, outputs, target, loss):
    learn = make(lambda: kind(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs)), target=target, loss=loss)
    learn.model[2].bias.data += 1000
    result = learn.check_amp('bf16', False)
    assert list(result.keep_fp32) == ['2'] and result.loss == pytest.approx(result.fp32_loss, rel=.02)


def test_a_repair_that_leaves_the_output_coarse_is_widened():
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)))
    learn.model[1].bias.data += 1000
    learn.dls.train[:] = [(x, learn.model(x).detach()) for x, _ in learn.dls.train]
    result = learn.check_amp('bf16', False)
    assert set(result.keep_fp32) == {'1', '2'} and result.changed == 0


def variance(p, y): return ((z := p + 100).T @ z/len(z) - z.mean()**2).sum()

class Auxiliary(Callback):
    def term(self): return variance(self.pred, self.y)
    def after_loss(self): self.learn.loss_grad = self.loss_grad + self.term()

@pytest.mark.parametrize('change', [lambda o: o.add_cb(Auxiliary()), lambda o: setattr(o, 'loss_func', variance)], ids=['a callback', 'another loss'])
def test_a_new_term_in_the_loss_is_checked(change):
    (learn := make().to_bf16()).fit(1)
    change(learn)
    with pytest.warns(UserWarning, match='now keeps the loss'): learn.fit(1)


def by_item(learn): learn.pred[:, 0] += 3

def add_three(t): t.add_(3)

SHIFTS = {'a method': lambda o: o.pred.add_(3), 'a function': lambda o: torch.Tensor.sub_(o.pred, -3), 'an item': by_item,
          'a view': lambda o: o.pred.view(-1).add_(3), 'a transpose': lambda o: o.pred.T.add_(3), 'a helper': lambda o: add_three(o.pred)}

@pytest.mark.parametrize('shift', SHIFTS.values(), ids=SHIFTS)
def test_the_check_sees_a_prediction_as_a_callback_leaves_it(shift):
    def shifted(learn): learn.pred = learn.pred + 3
    def checked_loss(action):
        learn = make(cbs=at('after_pred', action, order=20)).to_bf16()
        learn.fit(1)
        return learn.amp_report().fp32_loss
    assert checked_loss(shift) == checked_loss(shifted) > 2*checked_loss(noop)


def final_loss(learn):
    learn.fit(8, wd=0)
    return learn.recorder.values[-1][1]


def offset_net(offsets):
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, len(offsets)))
    net[2].bias.data.copy_(offsets)
    return net


@pytest.mark.parametrize('offset', [100., 1000.])
def test_rounding_that_a_callback_magnifies(offset):
    def centre(cb): cb.learn.pred = cb.pred - offset
    def learner(): return make(lambda: offset_net(torch.tensor([offset])), cbs=Callback(after_pred=centre))
    with pytest.warns(UserWarning, match='now keeps `2`'): assert final_loss(learner().to_bf16()) == pytest.approx(final_loss(learner()), rel=.1)


@pytest.mark.parametrize('offsets', [1000 + 30*torch.arange(65.), 1000 + 30*torch.arange(300.), F.pad(torch.tensor([1000.]), (150, 49))], ids=['65', '300', '1 of 200'])
def test_fine_columns_among_many(offsets):
    def learner(): return make(lambda: offset_net(offsets), target=lambda y: 4*y + offsets)
    with pytest.warns(UserWarning, match='now keeps `2`'): assert final_loss(learner().to_bf16()) == pytest.approx(final_loss(learner()), rel=.1)
    with pytest.warns(UserWarning, match='now keeps `2`'): learner().to_bf16().get_preds(dl=[(torch.randn(2, 8),)])


def test_a_logger_that_writes_elsewhere_sees_only_real_batches():
    tally = torch.zeros(())
    make(cbs=at('after_pred', lambda o: tally.add_(len(o.pred)))).to_bf16().fit(1)
    assert tally == 6*16


def test_a_callbacks_error_in_16_bits_is_repaired():
    learn = make().to_bf16()
    learn.model[0].register_forward_hook(lambda m, x, y: setattr(m, 'last', y.detach()))
    with pytest.warns(UserWarning, match='not safe'): learn.fit(1, cbs=at('after_loss', lambda o: o.model[0].last.numpy()))
    assert learn.amp_report().steps == 6


@pytest.mark.parametrize('lean', [False, True])
def test_checkpointing_with_dropout_is_checked(lean, device, silent):
    class Net(nn.Sequential):
        def part(self, x): return self[1](nn.functional.dropout(x, .1, self.training))
        def forward(self, x): return torch.utils.checkpoint.checkpoint(self.part, self[0](x), use_reentrant=False)
    (learn := make(lambda: Net(nn.Linear(8, 160), nn.Linear(160, 1)), device=device).to_bf16(lean=lean)).fit(1)
    assert learn.amp_report().check == 'safe'
