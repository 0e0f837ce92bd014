"What only CUDA gets wrong. These run on a GPU, or on the stand-in."
import gc, sys

import fastai.distributed  # noqa: F401
import pytest
from fastai.basics import RAdam, mae
from helpers import *
from sick import *
from torchvision.models import resnet18

pytestmark = pytest.mark.usefixtures('cuda')
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason='fewer than two GPUs')
stand_in = pytest.mark.skipif('fakecuda' not in sys.modules, reason='it steers the stand-in')


def on_gpu(*args, **kwargs): return make(*args, device='cuda', **kwargs)


@pytest.mark.parametrize('new', [on_gpu, lambda: loud(device='cuda'), lambda: spoil(on_gpu(), 0)], ids=['safe', 'overflow', 'nan'])
def test_a_check_frees_all_that_it_allocated(mode, new):
    learn = new()
    learn.check_amp(mode, verbose=False)  # cuBLAS keeps a workspace.
    gc.collect()
    before = torch.cuda.memory_allocated()
    result = (other := new()).check_amp(mode, verbose=False)
    del other
    gc.collect()
    assert torch.cuda.memory_allocated() == before and result.amp_mode == mode


def test_a_reference_that_runs_out_of_memory_goes_to_the_cpu():
    def small_card(below, x):
        if x.is_cuda and x.dtype is torch.float32: raise torch.OutOfMemoryError()
        return below(x)
    learn = loud(model=lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1), nn.Tanh()), device='cuda').to_fp16()
    with Switch({('tanh', 'BackendSelect'): small_card}).on(Undo()), pytest.warns(UserWarning, match='now keeps `0`'): learn.fit(1)
    assert learn.amp_report().check == 'safe with 1 module in fp32'


def test_a_batch_that_fits_only_unrecorded_is_trained_unchecked():
    def small_card(m, x):
        if m._compiled_call_impl: raise torch.OutOfMemoryError('no room')
    learn, unchecked = on_gpu().to_bf16(), on_gpu().to_bf16(check=False)
    learn.model[3].register_forward_pre_hook(small_card)
    with pytest.warns(UserWarning, match='could not run.*no room'): learn.fit(1)
    unchecked.fit(1)
    assert_same(state(learn), state(unchecked))


@pytest.mark.parametrize('kept, expected', [(None, True), ('0', False)])
def test_a_module_in_fp32_runs_without_tf32(kept, expected):
    learn, seen = on_gpu(cnn).to_bf16(keep_fp32=kept).to_fast('bf16', False, False, tf32=True), set()
    def look(_): seen.add((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
    learn.model[0].weight.register_hook(look)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        learn.fit(1, cbs=at('after_pred', look))
        assert seen == {(expected, expected)} and torch.backends.cudnn.allow_tf32


@stand_in
def test_tf32_is_checked():
    def rounded(t): return ((t.contiguous().view(torch.int32) + 4096) & -8192).view(torch.float32)
    def addmm(below, bias, x, w, **kwargs):
        is_tf32 = x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == 'tf32'
        return below(bias, *(map(rounded, (x, w)) if is_tf32 else (x, w)), **kwargs)
    def new():
        learn = on_gpu()
        for x, _ in (*learn.dls.train, *learn.dls.valid): x.div_(100).add_(40)
        return learn
    learn, exact = new().to_fast('fp32', False, False, tf32=True), new()
    with Switch({('addmm', 'BackendSelect'): addmm}).on(Undo()), pytest.warns(UserWarning, match='TF32 is not safe.*switches off TF32'): learn.fit(1)
    exact.fit(1)
    assert learn.final_record[0] == pytest.approx(exact.final_record[0], rel=.02) and learn.amp_report().check == 'safe without TF32'


@stand_in
def test_what_fits_unchecked_fits_checked(mode):
    def fit(check):
        gc.collect(); torch.cuda.reset_peak_memory_stats()
        learn = on_gpu(lambda: nn.Sequential(nn.Linear(8, 2048), nn.AdaptiveAvgPool1d(1)), bs=256, n=2).to_fp16(amp_mode=mode, check=check, init_scale=1)
        learn.fit(1)
        return learn.amp_report().check
    fit(False)
    fakecuda = sys.modules['fakecuda']
    whole = fakecuda.capacity()
    fakecuda.capacity(1.01*torch.cuda.max_memory_allocated())
    try: assert fit(True) == 'safe'
    finally: fakecuda.capacity(whole)


def first_gradient(learn, weight):
    seen = []
    learn.fit(1, 0., cbs=at('before_step', lambda o: seen.append(weight.grad.clone()), 20))
    return seen[0]

def tiny_loss(p, y): return 1e-7*nn.functional.mse_loss(p, y)


class Recurrent(nn.Module):
    def __init__(self, cell, packed):
        super().__init__()
        self.rnn, self.head, self.packed = cell(8, 16, batch_first=True), nn.Linear(16, 1), packed
    def forward(self, x):
        if not self.packed: return self.head(self.rnn(x)[0][:, -1])
        return self.head(self.rnn(nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]]*len(x), batch_first=True))[0].data[-len(x):])


@pytest.mark.parametrize('packed', [False, True])
@pytest.mark.parametrize('cell', [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_small_gradients_in_bf16(cell, packed):
    ours, exact = (on_gpu(lambda: Recurrent(cell, packed), shape=(5, 8), loss=tiny_loss) for _ in range(2))
    got, want = first_gradient(ours.to_bf16(check=False), ours.model.rnn.weight_ih_l0), first_gradient(exact, exact.model.rnn.weight_ih_l0)
    assert (got - want).norm() < .02*want.norm()
    with torch.autocast('cuda', torch.bfloat16): assert exact.model.rnn(torch.ones(2, 5, 8, device='cuda'))[0].dtype == torch.float16  # torch alone


@two_gpus
@pytest.mark.parametrize('where', ['by fastai', 'inside'])
def test_data_parallel_keeps_the_mode(mode, where, silent):
    learn = on_gpu().to_fp16(amp_mode=mode, keep_fp32='3')
    first, last = learn.model[0], learn.model[3]
    if where == 'inside': learn.model[0] = nn.DataParallel(first)
    with outputs_of(first) as low, outputs_of(last) as kept: (learn if where == 'inside' else learn.to_parallel()).fit(1)
    assert (set(low), set(kept), learn.amp_report().check) == ({DTYPES[mode]}, {torch.float32}, 'safe')


@two_gpus
def test_data_parallel_over_torchscript_is_refused_in_bf16():
    with pytest.raises(ValueError, match='distrib_ctx'): on_gpu(lambda: torch.jit.script(mlp())).to_bf16().to_parallel().fit(1)


@two_gpus
def test_a_rank_works_on_its_own_device():
    "The loaders were made before this process was given `cuda:1`"
    learn, seen = on_gpu(opt_func=RAdam).to_fp16(init_scale=256), set()
    learn.fit(1); learn.save('m')
    learn.dls._device, learn.distributed_trainer = torch.device('cuda:0'), None
    learn.model[0].register_forward_hook(lambda m, x, y: seen.add(str(y.device)))
    with torch.cuda.device(1):
        with no_trace(learn): assert learn.check_amp(verbose=False) and learn.bs_find(2**18)
        learn.to_fast('fp16', None, False, budget=1, verbose=False).load('m')
        learn.fit(1, cbs=at_fit_start(lambda o: o.model.to('cuda:1'), order=11))  # As `DistributedTrainer` does
    assert seen == {str(s['grad_avg'].device) for s in learn.opt.state.values()} == {'cuda:1'} and learn.amp_report().skipped == 0

def at_fit_start(action, order):
    cb = Callback(before_fit=lambda cb: action(cb.learn))
    cb.order = order
    return cb


@pytest.mark.parametrize('precision', ['highest', 'high', 'medium'])
@pytest.mark.parametrize('call', [lambda o: o.to_fast('bf16', False, False), lambda o: o.to_fast('bf16', compile=False, budget=1, verbose=False)])
def test_the_users_tf32_stands(precision, call):
    learn, seen = call(on_gpu(cnn)), set()
    torch.set_float32_matmul_precision(precision)
    try: learn.fit(1, cbs=at('after_pred', lambda o: seen.add(torch.get_float32_matmul_precision())))
    finally: torch.set_float32_matmul_precision('highest')
    assert seen == {precision}


def test_no_trial_fixes_cudnns_choice_before_autotuning():
    "cuDNN keeps the first algorithm for a shape, a dtype and a value of `deterministic`"
    learn, first, cudnn = on_gpu(cnn), {}, torch.backends.cudnn
    def note(m, x, y): first.setdefault((y.shape, y.dtype, cudnn.deterministic), cudnn.benchmark)
    learn.model[0].register_forward_hook(note)
    cudnn.deterministic = False
    assert learn.check_amp('bf16', verbose=False) and learn.bs_find(2**20)
    learn.to_fast('bf16', compile=False, budget=1, verbose=False).check_amp('fp16', verbose=False)
    learn.fit(1)
    assert {tuned for (_, _, apart), tuned in first.items() if not apart} == {True} and not cudnn.benchmark and not cudnn.deterministic


@stand_in
def test_the_check_needs_no_take():
    "MPS has none"
    fakecuda, learn = sys.modules['fakecuda'], on_gpu(cnn, bs=64).to_channels_last()
    fakecuda.counts()
    assert learn.check_amp(verbose=False) and 'op take' not in fakecuda.counts()


@stand_in
def test_a_step_waits_once_when_the_scale_is_found():
    fakecuda, seen, learn = sys.modules['fakecuda'], [], on_gpu(n=60).to_fp16()
    learn.dls.loaders[:] = [[tuple(t.cuda() for t in batch) for batch in dl] for dl in learn.dls.loaders]
    learn.fit(2, cbs=at('after_batch', lambda o: seen.append(sum(n for name, n in fakecuda.counts().items() if name.startswith('wait'))), 100))
    assert seen[5] == 2 and set(seen[-30:]) == {1}


@stand_in
def test_what_a_step_costs_the_host(mode):
    fakecuda, seen = sys.modules['fakecuda'], {True: [], False: []}
    learn = on_gpu(lambda: resnet18(num_classes=1), shape=(3, 32, 32), bs=4, n=6, metrics=mae, lr=1e-5).to_fp16(amp_mode=mode, check=False, init_scale=1)
    learn.dls.loaders[:] = [[tuple(t.cuda() for t in batch) for batch in dl] for dl in learn.dls.loaders]
    learn.fit(1, cbs=Callback(before_batch=lambda cb: seen[cb.training].append(fakecuda.counts())))
    def total(counts, kind): return sum(n for name, n in counts.items() if name.startswith(kind))
    assert (total(seen[True][-1], 'wait'), total(seen[False][-1], 'wait')) == (1, 2)
    assert total(seen[True][-1], 'op') <= 200 + 20 + 1  # With BatchNorm's counters, and their copy


def test_the_log_and_the_counters_are_fastais():
    ours, theirs = on_gpu().to_fast('fp32', False, False, tf32=False), on_gpu()
    ours.fit(2, cbs=at('after_batch', lambda o: o.save('mid'), batch=3)); theirs.fit(2)
    torch.testing.assert_close((ours.recorder.losses, ours.final_record), (theirs.recorder.losses, theirs.final_record), rtol=1e-3, atol=0)
    assert_same(ours.model[1].num_batches_tracked, theirs.model[1].num_batches_tracked)
    assert on_gpu().load('mid').model[1].num_batches_tracked == 3
