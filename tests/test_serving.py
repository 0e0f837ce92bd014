"Using a model once it is trained: `amp_ctx`, checks while predicting, and exports"
import os, subprocess, sys, threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastai.basics import Datasets, ItemGetter, load_learner
from fastai.callback.hook import Hook
from helpers import *
from sick import *

from fastamp import MixedPrecision


def hot(**kwargs):
    "Its first layer overflows fp16"
    learn = make(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)), **kwargs)
    learn.model[0].weight.data *= 2e5
    return learn

def repaired(**kwargs):
    with pytest.warns(UserWarning, match='now keeps `0`'): (learn := hot(**kwargs).to_fp16(init_scale=256)).fit(1)
    return learn

def inputs(learn): return learn.dls.valid[0][0].to(learn.dls.device)
def predictions(learn, x): return learn.get_preds(dl=[(x,)])[0]


def test_the_bare_model_predicts_as_the_learner_does(device):
    learn = repaired(device=device)
    want = predictions(learn, x := inputs(learn))
    with no_trace(learn), learn.amp_ctx():
        with learn.amp_ctx(): inner = learn.model(x)
        assert_same([inner.float().cpu(), learn.model(x).float().cpu()], [want, want])
    assert inner.dtype is torch.float16 and learn.model(x).dtype is torch.float32 and type(learn.model[0]) is nn.Linear


def test_the_layout_and_the_kernels_last_only_inside(mode):
    learn = make(cnn).to_channels_last(mode)
    with no_trace(learn), pytest.raises(KeyboardInterrupt), learn.amp_ctx():
        y = learn.model[0](inputs(learn))
        assert y.dtype is DTYPES[mode] and y.is_contiguous(memory_format=torch.channels_last) and ('convolution', 'BackendSelect') in registry.active
        raise KeyboardInterrupt
    assert_no_leak(learn)


def test_with_no_callback_it_does_nothing():
    with (learn := make()).amp_ctx():
        assert_no_leak()
        with torch.autocast('cpu'), learn.amp_ctx(): assert learn.model(inputs(learn)).dtype is torch.bfloat16


def test_a_backward_pass_inside_it(device):
    learn = repaired(device=device)
    def saliency():
        with torch.no_grad(): learn.model(inputs(learn))
        return torch.autograd.grad(learn.model(x := inputs(learn).clone().requires_grad_()).float().sum()*64, [x, learn.model[2].weight])
    with learn.amp_ctx(): got = saliency()
    for a, b in zip(got[1:], saliency()[1:]): assert (a - b).norm() < .01*b.norm()
    assert got[0].isfinite().all()


def test_it_sees_a_change_to_the_weights():
    learn = make().to_bf16()
    with learn.amp_ctx():
        learn.model(inputs(learn))
        for p in learn.model[3].parameters(): p.data.zero_()
        assert not learn.model(inputs(learn)).any()


@pytest.mark.parametrize('lean', [False, True])
@pytest.mark.parametrize('event', ['after_pred', 'after_backward', 'after_batch'])
def test_a_callbacks_second_pass(event, lean):
    learn, same = hot().to_fp16(keep_fp32='0', lean=lean, init_scale=256), []
    def again(learn):
        with learn.amp_ctx(), torch.no_grad(): same.append(learn.model(*learn.xb).float().equal(learn.pred))
    learn.fit(1, 0., cbs=at(event, again, 20))
    assert same == [True]*6
    assert_no_leak(learn)


@pytest.mark.parametrize('base', [torch.float32, torch.bfloat16])
def test_threads_come_and_go_in_any_order(base):
    learn = hot().to_fp16(keep_fp32='0')
    learn.model[0].to(base).requires_grad_(False)
    x, entered, first_left = inputs(learn), threading.Barrier(4), threading.Event()
    want = predictions(learn, x)
    def serve(i):
        for round in range(20):
            with learn.amp_ctx(), torch.no_grad():
                if not round: entered.wait(30); assert not i or first_left.wait(30)
                assert_same(learn.model(x).float(), want)
            first_left.set()
    with no_trace(learn), ThreadPoolExecutor(4) as pool: list(pool.map(serve, range(4)))
    assert_no_leak(learn)


def test_a_learner_that_only_predicts_is_repaired(device):
    learn = hot(device=device)
    want = predictions(learn, x := inputs(learn))
    with caught() as warned: got = [predictions(learn.to_fp16(), x) for _ in range(2)]
    torch.testing.assert_close(got, [want]*2, atol=.01, rtol=0)
    assert len(warned) == 1 and 'now keeps `0`' in warned[0] and learn.amp_report().steps == 0
    assert 'kept in fp32 to predict in fp16: 0' in (table := repr(learn.amp_report())) and 'not run' not in table
    with pytest.raises(FloatingPointError): predictions(hot().to_fp16(check='raise'), x.cpu())


@pytest.mark.parametrize('size', [1, 2, 5, 16])
@pytest.mark.parametrize('centres', [[1000], [1000, -2000], [0, 0, 1000, 0, 0]], ids=len)
def test_a_coarse_prediction_is_found_without_targets(size, centres):
    learn = make(lambda: mlp()[:3].append(nn.Linear(16, len(centres))))
    learn.model[3].bias.data += torch.tensor(centres)
    want = predictions(learn, x := inputs(learn))
    with caught() as warned: got = torch.cat([predictions(learn.to_bf16(), part) for part in x.split(size)])
    assert ((got - want).std(0) < .05*want.std(0)).all()
    assert len(warned) == 1 and 'now keeps `3`' in warned[0]


def test_which_predictions_are_checked(mode):
    learn = make().to_fp16(amp_mode=mode)
    def are_checked(n, x=inputs(learn)):  # noqa: B008
        found = []
        for _ in range(n):
            with checks_of(learn) as steps: predictions(learn, x)
            found.append(bool(steps['predict']))
        return [i for i, is_checked in enumerate(found) if is_checked]
    assert are_checked(20) == [0, 1, 3, 15]
    assert are_checked(2, inputs(learn)*10) == are_checked(2, inputs(learn).repeat(2, 1)) == [0]
    learn.model[0].weight.data *= 2
    assert are_checked(2) == [0]
    learn.fit(1)
    assert are_checked(3) == [0, 1]


def test_a_hook_collects_only_the_real_batches(silent):
    learn, features = make().to_bf16(), []
    learn.model[2].register_forward_hook(lambda m, x, y: features.append(y))
    others = []
    with Hook(learn.model[0], lambda m, x, y, found=others: found.append(y)): learn.get_preds(dl=learn.dls.valid)
    assert len(features) == len(others) == 2 and learn.amp_state['checks']['bf16']['verdict'] == 'safe'


def exportable(model, classes=0):
    set_seed(0)
    x = torch.randn(256, 8)
    rows = list(zip(x, x[:, :classes].argmax(1) if classes else x[:, :1]))
    dls = Datasets(rows, [[ItemGetter(0)], [ItemGetter(1)]], splits=[range(128), range(128, 256)]).dataloaders(bs=32, num_workers=0)
    return quiet(Learner(dls, model(), nn.CrossEntropyLoss() if classes else nn.MSELoss())), x


def in_plain_fastai(x, *files):
    "The predictions of each export, in a process that cannot import fastamp"
    torch.save(x, 'x.pt')
    subprocess.run([sys.executable, '-W', 'ignore', '-c', f"""
import sys; sys.modules['fastamp'] = None
from fastai.basics import *
learners = [load_learner(f) for f in {files}]
assert {{p.dtype for o in learners for p in o.model.parameters()}} == {{torch.float32}}
torch.save([o.get_preds(dl=[(torch.load('x.pt'),)])[0].as_subclass(Tensor) for o in learners], 'y.pt')"""], check=True)
    return torch.load('y.pt')


def test_a_16_bit_base_and_a_halved_export_predict_in_plain_fastai(capsys):
    def model():
        net = nn.Sequential(nn.Linear(8, 256).bfloat16().requires_grad_(False), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 4))
        net[3].weight = net[1].weight
        return net
    learn, x = exportable(model, classes=4)
    learn.to_bf16(keep_fp32='4').fit(2)
    learn.export('whole.pkl')
    before = state(learn)
    result = learn.export_half('half.pkl')
    assert_same(state(learn), before)
    assert os.path.getsize('half.pkl') < .65*os.path.getsize('whole.pkl') and str(result) in capsys.readouterr().out and learn.model[0].weight.dtype is torch.bfloat16
    whole, half = in_plain_fastai(x[128:], 'whole.pkl', 'half.pkl')
    assert_same(whole, copy.deepcopy(learn.model).float()(x[128:]).detach())
    assert result.items == 128 and result.keep_fp32 == ['4']
    assert 0 < result.moved == pytest.approx(float((half - whole).square().mean().sqrt()/whole.std()), rel=.02)
    served = load_learner('half.pkl').model
    assert served[3].weight is served[1].weight and not served[0].weight.requires_grad and served[4].weight.equal(learn.model[4].weight)


def test_check_amp_on_an_export():
    learn, x = exportable(lambda: hot().model)
    learn.export()
    served = quiet(load_learner('export.pkl'))
    for dl in [(x[:16],)], [x[:16]], [(x[:16], x[:16, :1])], served.dls.test_dl(list(zip(x, x[:, :1])), with_labels=True):
        with no_trace(served): assert list(served.check_amp('fp16', False, dl).keep_fp32) == ['0'] and served.check_amp('bf16', False, dl).items >= 16
    for dl, error in (None, ValueError), ([], ValueError), (x, TypeError):
        with pytest.raises(error, match='`dl'): served.check_amp(dl=dl)


def test_check_amp_on_other_data():
    learn = make().to_fp16()
    assert learn.check_amp(verbose=False) and list(learn.check_amp(verbose=False, dl=[(x*1e6, y) for x, y in learn.dls.valid]).keep_fp32) == ['0', '3']


class Cancels(nn.Module):
    "Its result is the small difference of two large ones"
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 1), nn.Linear(8, 1)
        self.a.weight.data *= 1000
        self.b.weight.data = self.a.weight.data + torch.randn(1, 8)
    def forward(self, x): return self.a(x) - self.b(x)


def test_a_half_export_keeps_the_layers_that_need_fp32():
    learn, x = exportable(lambda: nn.Sequential(nn.Linear(8, 8), Cancels()))
    assert learn.export_half(verbose=False).keep_fp32 and 'amp_state' not in vars(learn)
    assert load_learner('export.pkl').model[1].a.weight.equal(learn.model[1].a.weight)


def test_a_half_export_that_moves_too_far_writes_nothing():
    learn, x = exportable(mlp)
    learn.add_cb(MixedPrecision('bf16')).export()
    old = open('export.pkl', 'rb').read()
    with no_trace(learn), pytest.raises(FloatingPointError, match='moved by'): learn.export_half(tolerance=1e-7)
    assert open('export.pkl', 'rb').read() == old
    for bad in dict(tolerance=-1), dict(keep_fp32='nothing'), dict(dl=[]):
        with pytest.raises(ValueError): learn.export_half(**bad)


def test_new_data_is_checked_before_it_is_predicted(device):
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), device=device)
    batches = [(inputs(learn)*(1e5 if i == 9 else 1),) for i in range(12)]  # The overflow leaves the prediction finite.
    want = learn.get_preds(dl=batches)[0]
    with pytest.warns(UserWarning, match='now keeps `0`'): got = learn.to_fp16().get_preds(dl=batches)[0]
    torch.testing.assert_close(got, want, atol=5e-3, rtol=0)


def test_labelled_data_is_judged_as_it_would_be_predicted():
    (learn := make(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))).to_fp16(init_scale=256)).fit(1)
    x, y = learn.dls.valid[0]
    assert list(learn.check_amp(verbose=False, dl=[(x*1e5, y)]).keep_fp32) == ['1'] and learn.check_amp(verbose=False, dl=[(x[:1], y[:1])])


def test_a_model_that_casts_by_itself_keeps_its_16_bit_weights():
    learn, x = exportable(lambda: nn.Sequential(Cast(torch.bfloat16), nn.Linear(8, 8).bfloat16().requires_grad_(False), Cast(torch.float32), nn.Linear(8, 1)))
    learn.to_bf16().export()
    assert_same(predictions(quiet(load_learner('export.pkl')), x), learn.model(x).detach())

class Cast(nn.Module):
    def __init__(self, dtype): super().__init__(); self.to_dtype = dtype
    def forward(self, x): return x.to(self.to_dtype)


def test_a_half_export_judges_each_column():
    learn, x = exportable(Columns)
    result = learn.export_half(dl=[(x,)], tolerance=10, verbose=False)
    assert result.moved > .02

class Columns(nn.Sequential):
    def __init__(self): super().__init__(nn.Linear(8, 1), Cancels())
    def forward(self, x): return torch.cat([self[0](x)*1e4, self[1](x)], 1)


def test_the_weights_outlast_inference_mode():
    learn = make(cnn).to_channels_last('bf16')
    with torch.inference_mode(), learn.amp_ctx(): learn.model.eval()(inputs(learn))
    assert not any(p.is_inference() for p in learn.model.parameters())
