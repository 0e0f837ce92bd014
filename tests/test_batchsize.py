"`bs_find`"
import functools, re, sys

import pytest
from fastai.basics import SGD, params
from fastai.callback.all import GradientAccumulation
from helpers import *

from fastamp.utils.memory import peak_bytes


def deep(): return nn.Sequential(nn.Linear(8, 128), *[nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.GELU()) for _ in range(8)], nn.Linear(128, 1))


@pytest.mark.parametrize('method', ['to_fp32', 'to_fp16', 'to_bf16'])
def test_a_real_fit_at_the_answer_just_fits(method, device):
    budget = 2**24 if device == 'cpu' or 'fakecuda' in sys.modules else 2**30
    def peak_of_fit(bs):
        learn = getattr(make(deep, n=3, bs=bs, device=device), method)(**dict(check=False) if method != 'to_fp32' else {})
        return peak_bytes(torch.device(device), lambda: learn.fit(1)) + sum(t.nbytes for t in learn.model.state_dict().values())
    learn = getattr(make(deep, device=device), method)()
    learn.fit(1)
    with no_trace(learn): bs = learn.bs_find(max_memory=budget)
    assert .97*budget < peak_of_fit(bs) < 1.01*budget < peak_of_fit(int(1.05*bs))


def test_what_changes_the_answer():
    def found(learn): return learn.bs_find(max_memory=2**23)
    fp32 = found(make(deep))
    assert found(make(deep).to_bf16()) > 1.4*fp32 and found(make(deep, opt_func=SGD)) > 1.1*fp32 and fp32 & (fp32 - 1)


def test_steps_that_a_high_loss_scale_skips_do_not_hide_the_optimizers_state():
    def found(scale): return make(deep).to_fp16(init_scale=scale, check=False).bs_find(2**22, verbose=False)
    assert found(2.**21) == found(1.)


def test_several_inputs_and_dicts():
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.words, self.head = nn.Embedding(9, 64), nn.Linear(68, 1)
        def forward(self, text, extra):
            assert len(text['ids']) == len(text['names']) == len(extra)
            return self.head(torch.cat([self.words(text['ids']).mean(1), extra], 1))
    batches = [(dict(ids=torch.ones(4, 16, dtype=torch.long), names=list('abcd')), torch.ones(4, 4), torch.ones(4, 1))]
    bs = Learner(DataLoaders(batches, batches), Net(), nn.MSELoss()).to_fp16().bs_find(max_memory=2**22)
    assert 2**22/3 < bs*16*64*4 < 2**22


@pytest.mark.parametrize('error', [
    torch.OutOfMemoryError(), RuntimeError('cuDNN error: CUDNN_STATUS_ALLOC_FAILED'), RuntimeError('cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.'),
    RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`'), RuntimeError('CUDA error: out of memory'),
    RuntimeError('GET was unable to find an engine to execute this computation'), RuntimeError('miopenStatusAllocFailed')], ids=str)
def test_it_recovers_from_running_out_of_memory(error):
    learn = make().to_bf16()
    def small_card(m, x):
        if len(x[0]) > 77: raise copy.copy(error)
    learn.model[3].register_forward_pre_hook(small_card)
    with no_trace(learn): assert learn.bs_find(max_memory=2**30) == 77


def test_a_share_of_the_gpu(cuda):
    learn = make(deep, device='cuda').to_bf16()
    share = .004 if 'fakecuda' in sys.modules else .1
    assert 1.5 < learn.bs_find(fraction=2*share)/learn.bs_find(fraction=share) < 2.5


@pytest.mark.parametrize('model, kwargs, error, text', [
    (mlp, {}, ValueError, 'max_memory'), (mlp, dict(max_memory='1 lot'), ValueError, 'bytes'), (mlp, dict(fraction=80), ValueError, 'at most 1'),
    (lambda: nn.Linear(8, 1), dict(max_memory=10), MemoryError, r'one item needs \d+ bytes'), (deep, dict(max_memory=10), MemoryError, r'two items.* needs 2\.\d MiB')])
def test_errors(model, kwargs, error, text):
    learn = make(model)
    with no_trace(learn), pytest.raises(error, match=text): learn.bs_find(**kwargs)


def test_the_largest_batch_counts_and_nothing_is_printed(capfd):
    def found(lengths):
        batches = [(torch.ones(4, n, 8), torch.ones(4, n, 1)) for n in lengths]
        learn = quiet(Learner(DataLoaders(batches, batches), nn.Linear(8, 1), nn.MSELoss()))
        learn.model.register_forward_hook(lambda m, x, y: setattr(m, 'last', y.detach()*2))
        learn.fit(1)
        return learn.bs_find(np.int64(2**20), verbose=False)
    assert found([16, 128, 64]) == found([128]) < found([16])/4 and capfd.readouterr() == ('', '')


def test_accumulated_gradients_count():
    def new(bs=16): return make(deep, n=5, bs=bs, cbs=GradientAccumulation(2*bs)).to_bf16(check=False)
    learn = new(bs := new().bs_find(2**23))
    assert .97*2**23 < peak_bytes(torch.device('cpu'), lambda: learn.fit(1)) + sum(t.nbytes for t in learn.model.state_dict().values()) < 1.01*2**23
    assert bs < make(deep).to_bf16().bs_find(2**23)


class Counting(nn.Module):
    "Notes how many items it is given"
    def __init__(self, run, layer):
        super().__init__()
        self.run, self.layer, self.head = run, layer, nn.Linear(8, 1)
    def forward(self, x):
        SIZES.append(len(h := self.run(self.layer, x)))
        return self.head(h)

SIZES = []
def ragged(layer, items): return torch.stack([layer(o).flatten(0, -2).mean(0) for o in items])
def boxes_loss(pred, targets): return sum((p - t['boxes']).abs().mean() for p, t in zip(pred, targets, strict=True))
def last_step(layer, x): return layer(x)[0][-1]
def by_cell(layer, x): return functools.reduce(lambda h, step: layer(step, h), x, None)
def packed(layer, items): return layer(nn.utils.rnn.pack_sequence(items))[1][0]
def some(*shapes): return [torch.randn(shape) for shape in shapes]

BATCHES = {
    'detection': (ragged, nn.Linear, (some((3, 9, 8), (3, 7, 8), (3, 5, 8)), [dict(boxes=t) for t in some((3, 4), (1, 4), (3, 4))]), boxes_loss),
    'different lengths': (ragged, nn.Linear, (some(*[(3 + i, 8) for i in range(16)]), torch.ones(16, 1)), None),
    'two views of two items': (lambda layer, x: layer(x[0]) + layer(x[1]), nn.Linear, (some((2, 8), (2, 8)), torch.ones(2, 1)), None),
    'time first': (last_step, nn.GRU, (torch.randn(20, 4, 8), torch.ones(4, 1)), None),
    'time first, square': (last_step, nn.GRU, (torch.randn(4, 4, 8), torch.ones(4, 1)), None),
    'time first, a target for each step': (last_step, nn.GRU, (torch.randn(20, 4, 8), torch.ones(20, 4)), lambda p, y: (p.T - y).square().mean()),
    'time first, by a cell': (by_cell, nn.GRUCell, (torch.randn(20, 4, 8), torch.ones(20, 4)), lambda p, y: (p.T - y).square().mean()),
    'sorted by length': (packed, nn.GRU, (some(*[(9 - i, 8) for i in range(4)]), torch.ones(4, 1)), None),
    'turned inside': (lambda layer, x: last_step(layer, x.transpose(0, 1)), nn.GRU, (torch.randn(4, 20, 8), torch.ones(4, 20)), lambda p, y: (p - y).square().mean())}


@pytest.mark.parametrize('name', BATCHES)
def test_it_runs_its_answer_on_any_batch(name):
    run, layer, batch, loss = BATCHES[name]
    learn = Learner(DataLoaders([batch]*3, [batch]), Counting(run, layer(8, 8)), loss or nn.MSELoss()).to_bf16()
    SIZES.clear()
    assert type(answer := learn.bs_find('200 kB', axis=int('time first' in name))) is int and answer > 20 and answer in SIZES and answer + 1 in SIZES


@pytest.mark.parametrize('run, x', [(lambda layer, x: layer(x).view(4, 3, 8).mean(1), torch.ones(12, 8)),
                                    (lambda layer, x: layer(x).mean(0).expand(4, 8), torch.ones(11, 8))], ids=['a fixed size', 'a graph'])
def test_it_says_when_it_cannot_grow_a_batch(run, x):
    learn = Learner(DataLoaders([(x, torch.ones(4, 1))]*2, []), Counting(run, nn.Linear(8, 8)), nn.MSELoss())
    with no_trace(learn), pytest.raises(ValueError, match='cannot tell how to grow'): learn.bs_find('1MB')


@pytest.mark.parametrize('name', ['time first', 'time first, square', 'time first, by a cell'])
def test_a_wrong_axis_gets_an_error_that_names_the_argument(name):
    run, layer, batch, loss = BATCHES[name]
    learn = Learner(DataLoaders([batch]*3, [batch]), Counting(run, layer(8, 8)), loss or nn.MSELoss()).to_bf16()
    with pytest.raises(ValueError, match='`axis=1`'): learn.bs_find('200 kB')


def test_the_models_own_error_is_raised():
    with pytest.raises(RuntimeError, match='cannot be multiplied'): make(shape=(9,)).bs_find('1MB')


def test_it_says_where_the_memory_goes_and_what_lean_would_allow(capsys):
    def new(**kwargs): return make(lambda: nn.Sequential(nn.Linear(8, 512), *[nn.Linear(512, 512) for _ in range(16)], nn.Linear(512, 1)), **kwargs)
    plain = new().to_bf16().bs_find('70MB')
    out = capsys.readouterr().out
    sizes = {part: float(n) for part, n in re.findall(r'(?m)^  (\w+)[a-z ]* ([\d.]+) MiB', out)}
    assert sizes['weights'] == sizes['gradients'] == 16.1 and sizes['optimizer'] == 32.1 and abs(sizes['activations'] + 48.2 - 70e6/2**20) < .2
    assert '`lean=True` would allow' in out and (lean := new().to_bf16(lean=True).bs_find('70MB')) > 2*plain
    assert 'lean' not in (out := capsys.readouterr().out) and re.search(r'gradients +8\.0 MiB', out)
    learn, peaks = new(bs=lean, n=2).to_bf16(lean=True, check=False), []
    def measure(work): peaks.append(peak_bytes(torch.device('cpu'), work))
    learn._do_epoch = lambda: measure(learn._do_epoch_train)
    learn.fit(1)
    assert .9*70e6 < peaks[0] + 3*sum(p.numel() for p in learn.model.parameters()) < 1.02*70e6
    with pytest.raises(MemoryError, match='lean=True'): new().bs_find('50MB')


def test_a_frozen_model_gets_a_warning():
    learn = make(deep, splitter=lambda m: [params(m[:-1]), params(m[-1])])
    learn.freeze()
    with pytest.warns(UserWarning, match='unfreeze'): learn.bs_find('4MB')
    learn.unfreeze()
    with caught() as warned: learn.bs_find('4MB')
    assert not warned


def test_the_largest_items_count_in_any_order():
    def found(lengths):
        batch = some(*[(n, 8) for n in lengths]), torch.ones(8, 1)
        return Learner(DataLoaders([batch]*9, []), Counting(ragged, nn.Linear(8, 8)), nn.MSELoss()).bs_find('250 kB', verbose=False)
    assert found([2]*4 + [2000]*4) == found([2000]*4 + [2]*4) < 4
