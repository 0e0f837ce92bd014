"`bs_find`"
import sys

import pytest
from fastai.basics import SGD
from fastai.callback.all import GradientAccumulation
from helpers import *

from fastamp.compute.memory import peak_bytes


def deep(): return nn.Sequential(nn.Linear(8, 128), *[nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.GELU()) for _ in range(8)], nn.Linear(128, 1))


@pytest.mark.parametrize('method', ['to_fp32', 'to_fp16', 'to_bf16'])
def test_a_real_fit_at_the_answer_just_fits(method, device):
    budget = 2**24 if device == 'cpu' or 'fakecuda' in sys.modules else 2**30
    def peak_of_fit(bs):
        learn = getattr(make(deep, n=3, bs=bs, device=device), method)(**dict(check=False, init_scale=1) if method != 'to_fp32' else {})
        return peak_bytes(torch.device(device), lambda: learn.fit(1)) + sum(t.nbytes for t in learn.model.state_dict().values())
    learn = getattr(make(deep, device=device), method)()
    learn.fit(1)
    with no_trace(learn): bs = learn.bs_find(max_memory=budget)
    assert .97*budget < peak_of_fit(bs) < 1.01*budget < peak_of_fit(int(1.05*bs))


def test_what_changes_the_answer():
    def found(learn): return learn.bs_find(max_memory=2**23)
    fp32 = found(make(deep))
    assert found(make(deep).to_bf16()) > 1.4*fp32 and found(make(deep, opt_func=SGD)) > 1.1*fp32 and fp32 & (fp32 - 1)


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
    (mlp, {}, ValueError, 'max_memory'), (mlp, dict(max_memory='1GB'), ValueError, 'bytes'), (mlp, dict(fraction=80), ValueError, 'at most 1'),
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
        return learn.bs_find(np.int64(2**20))
    assert found([16, 128, 64]) == found([128]) < found([16])/4 and capfd.readouterr() == ('', '')


def test_accumulated_gradients_count():
    def new(bs=16): return make(deep, n=5, bs=bs, cbs=GradientAccumulation(2*bs)).to_bf16(check=False)
    learn = new(bs := new().bs_find(2**23))
    assert .97*2**23 < peak_bytes(torch.device('cpu'), lambda: learn.fit(1)) + sum(t.nbytes for t in learn.model.state_dict().values()) < 1.01*2**23
    assert bs < make(deep).to_bf16().bs_find(2**23)
