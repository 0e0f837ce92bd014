"Outputs that 16 bits would get wrong"
from collections import namedtuple
from dataclasses import dataclass

import pandas as pd
import pytest
from fastai.tabular.all import BCELossFlat, Normalize, RegressionBlock, TabularDataLoaders, tabular_learner
from helpers import *
from transformers.modeling_outputs import SequenceClassifierOutput


def ranged(low, high):
    set_seed(0)
    df = pd.DataFrame(np.random.rand(320, 2), columns=['a', 'b']).eval(f'y = {low} + (.1 + .8*a)*{high - low}')
    dls = TabularDataLoaders.from_df(df, procs=[Normalize], cont_names=['a', 'b'], y_names='y', y_block=RegressionBlock(), bs=32, valid_idx=range(64))
    return quiet(tabular_learner(dls, layers=[32], y_range=(low, high)))


def test_a_narrow_y_range(mode, device, silent):
    learn = ranged(1990, 2020).to_fp16(amp_mode=mode)
    learn.fit(3, 1e-2)
    ours, exact = learn.get_preds()[0], learn.to_fp32().get_preds()[0]
    assert (ours - exact).abs().max() < .2 and ours.std() > 3


@pytest.mark.parametrize('check', [True, False])
def test_a_wide_y_range(check, device, silent):
    learn, exact = ranged(0, 5e5).to_fp16(check=check), ranged(0, 5e5)
    learn.fit_one_cycle(10, 1e-2); exact.fit_one_cycle(10, 1e-2)
    assert learn.amp_report().skipped <= 3 and learn.final_record[1] < max(2*exact.final_record[1], .03*learn.get_preds()[1].var())


class Spy(torch.Tensor):
    "A target that notes whether autocast is on when a loss receives it"
    seen = {}
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen[func.__name__] = torch.is_autocast_enabled('cpu') or torch.is_autocast_enabled('cuda')
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize('loss', [nn.BCELoss(), BCELossFlat(), lambda p, y: nn.functional.binary_cross_entropy(p, y)])
def test_sigmoid_with_bce(mode, loss, device):
    learn = make(lambda: nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()), target=lambda y: (y > 0).float(), loss=loss, device=device)
    nn.init.zeros_(learn.model[0].weight); nn.init.constant_(learn.model[0].bias, 9)
    exact = learn.validate()[0]
    assert learn.to_fp16(amp_mode=mode).validate()[0] == pytest.approx(exact, rel=1e-6) and 3 < exact < 7
    learn.fit(1)
    assert learn.final_record[1] < exact


def test_the_loss_runs_under_autocast_and_bce_outside_it(mode, device):
    def loss(p, y): return (nn.functional.mse_loss(p, y.as_subclass(Spy)) + nn.BCELoss()(p, y.as_subclass(Spy))).as_subclass(torch.Tensor)
    make(lambda: mlp().append(nn.Sigmoid()), target=torch.sigmoid, loss=loss, device=device).to_fp16(amp_mode=mode).fit(1)
    assert (Spy.seen['mse_loss'], Spy.seen['binary_cross_entropy']) == (True, False)


@pytest.mark.parametrize('value, part', [(torch.nan, 0), (torch.nan, 1), (torch.inf, 1)])
@pytest.mark.parametrize('loss', [nn.BCELoss(), lambda p, y: nn.BCELoss(reduction='none')(p, y).mean()])
def test_a_bad_batch_does_not_trip_bces_assertion(mode, loss, value, part, device):
    learn, clean = (make(lambda: mlp().append(nn.Sigmoid()), target=torch.sigmoid, loss=loss, device=device).to_fp16(amp_mode=mode) for _ in range(2))
    del clean.dls.loaders[0][2]
    with caught() as warned: spoil(learn, 2, value, part=part).fit(1)
    clean.fit(1)
    assert_same(state(learn), state(clean))
    assert len(warned) == 1 and ['in the input', 'in the target'][part] in warned[0]


def test_only_final_activations_run_in_fp32():
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 1), nn.Softmax(0))).to_bf16()
    with outputs_of(learn.model[1]) as inner, outputs_of(learn.model[3]) as final: learn.fit(1)
    assert (set(inner), set(final)) == ({torch.bfloat16}, {torch.float32})


Pair = namedtuple('Pair', 'out n')
@dataclass
class Data: out: torch.Tensor
class Plain:
    def __init__(self, out): self.out = out


@pytest.mark.parametrize('wrap, unwrap', [
    (lambda y: Pair(y, 3), lambda p: p.out), (Data, lambda p: p.out), (Plain, lambda p: p.out), (lambda y: (None, y, 3), lambda p: p[1]),
    (lambda y: SequenceClassifierOutput(logits=y), lambda p: p.logits + 0*p['logits']), (lambda y: dict(a=[y]), lambda p: p['a'][0]),
    (lambda y: torch.distributions.Independent(torch.distributions.Normal(y, torch.ones_like(y)), 1), lambda p: p.mean)])
def test_structured_predictions(mode, wrap, unwrap, silent):
    class Wrap(nn.Module):
        def forward(self, y): return wrap(y)
    def loss(pred, y):
        assert type(pred) is type(wrap(y)) and unwrap(pred).dtype == torch.float32
        return nn.functional.mse_loss(unwrap(pred), y)
    learn, plain = make(lambda: mlp().append(Wrap()), loss=loss).to_fp16(amp_mode=mode), make().to_fp16(amp_mode=mode)
    learn.fit(1); plain.fit(1)
    assert_same(state(learn), state(plain))
    assert learn.amp_report().check == 'safe'
