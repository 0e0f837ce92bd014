"What each of the two processes of test_distributed.py runs. It writes its results to a file."
import os

import torch.distributed as dist
from accelerate import DistributedDataParallelKwargs
from fastai.callback.all import GradientAccumulation
from fastai.distributed import DistributedDL
from helpers import *

from fastamp.cast.switch import Switch
from fastamp.utils.undo import Undo

RANK = int(os.environ['RANK'])


def broadcast_on_cpu(self, values, rank):
    dist.broadcast(t := torch.tensor(values), rank)
    return t.tolist()
DistributedDL._broadcast = broadcast_on_cpu  # fastai's calls `.cuda()`.


def on_rank_1(factor, when):
    "Multiply rank 1's inputs in the batches for which `when(cb)` holds"
    def before_batch(cb):
        if RANK == 1 and when(cb): cb.learn.xb = (cb.x*factor,)
    return Callback(before_batch=before_batch)


class Talks(nn.Module):
    "Communicates in forward, as SyncBatchNorm does on a GPU"
    def __init__(self): super().__init__(); self.inner = nn.Identity()
    def forward(self, x):
        dist.all_reduce(torch.zeros(1))
        return self.inner(x)


def run(mode, cbs=(), before=lambda learn: None, loss=None, ddp=(), model=mlp, init_scale=256, talks=True, **options):
    set_seed(0)
    items = list(zip(x := torch.randn(192, 8), x[:, :1]))
    dls = DataLoaders.from_dsets(items, items[:32], bs=16, num_workers=0)
    learn = quiet(Learner(dls, model().append(Talks() if talks else nn.Identity()), loss or nn.MSELoss(), cbs=cbs))
    learn.to_fp16(amp_mode=mode, init_scale=init_scale, **options)
    with caught() as warned, learn.distrib_ctx(cpu=True, sync_bn=False, kwargs_handlers=[DistributedDataParallelKwargs(**dict(ddp))]):
        extra = before(learn)
        learn.fit(2, 1e-2)
    report = learn.amp_report()
    return dict(weights=[p.detach() for p in learn.model.parameters()], finite=all(t.isfinite().all() for t in learn.model.state_dict().values()),
                mode=report.amp_mode, skipped=report.skipped, scale=report.loss_scale, kept=list(report.keep_fp32), held=report.weights, plan=report.plan,
                losses=len(learn.recorder.losses),
                warnings=[w.partition(':')[0] if 'OutOfMemory' in w else w for w in warned if 'finite' in w or 'safe' in w or 'check' in w], extra=extra)


def wide(): return nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8), nn.Linear(8, 1))

def fails_once(learn):
    "An error in a callback ends a fit on both ranks, before its first step"
    try: learn.fit(1, cbs=at('before_step', throw(ZeroDivisionError)))
    except ZeroDivisionError: learn.opt.zero_grad()
    return sorted({type(p).__name__ for p in learn.model.parameters()})

def fourth(cb): return cb.training and cb.train_iter == 3

def infinite_loss(learn):
    def spoil_loss(learn): learn.loss = learn.loss + torch.inf
    if RANK == 1: learn.add_cb(at('after_loss', spoil_loss, batch=2))

def no_room_on_rank_1(learn):
    def hungry(below, x):
        if RANK == 1 and x.dtype is torch.float32: raise torch.OutOfMemoryError()
        return below(x)
    Switch({('tan', 'BackendSelect'): hungry}).on(Undo())
    learn.model.register_forward_hook(lambda m, x, y: y + 0*y.tan())


def numpy_on_rank_1(learn): learn.model[4].register_forward_hook(lambda m, x, y: None if RANK == 0 else y.detach().numpy().sum() and None)

def one_rank_saves(learn):
    learn.fit(1)
    if RANK == 0: learn.save('weights', with_opt=False)
    learn.load('weights', with_opt=False)

def one_rank_has_a_scale(learn):
    if RANK == 0: learn.amp_state['scaler'].update(init_scale=256., scale=4., norm=None, searching=0, good=0, quiet=0, overflows=0)

def steep(p, y): return (300 if RANK else 1)*nn.functional.mse_loss(p, y)  # Only rank 1 overflows.

def hooked(learn): learn.model[3].weight.register_hook(lambda grad: grad*(1 + RANK))

def tune(learn):
    learn.to_fast(budget=2, verbose=False)
    return [type(cb).__name__ for cb in learn.cbs if 'fastamp' in type(cb).__module__], learn.bs_find(2**(20 + RANK))


class Fails(torch.autograd.Function):
    "Raises an error of `Fails.errors` in the pass that it is listed for"
    errors = []
    @staticmethod
    def raise_for(when):
        if Fails.errors and Fails.errors[0][0] == when: raise Fails.errors.pop(0)[1]('on purpose')
    @staticmethod
    def forward(ctx, x): return Fails.raise_for('forward') or x.clone()
    @staticmethod
    def backward(ctx, grad): return Fails.raise_for('backward') or grad

class Halfway(nn.Module):
    def forward(self, x): return Fails.apply(x)

def failing(): return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), Halfway(), nn.Linear(16, 16), nn.Linear(16, 1))

def on_one_rank(mode, when, times, batch, error=torch.OutOfMemoryError, training=True, **options):
    "The weights at the end, or the class of the error that this rank gets"
    def before_batch(cb):
        if RANK == 1 and (cb.training, cb.iter, cb.epoch) == (training, batch, 0): Fails.errors = [(when, error)]*times
    try: return run(mode, Callback(before_batch=before_batch), model=failing, ddp=dict(bucket_cap_mb=1e-4), talks=False, **options)['weights']
    except Exception as e: return 'memory' if isinstance(e, MemoryError) and isinstance(e, torch.OutOfMemoryError) else type(e).__name__
    finally: Fails.errors = []

def one_rank_in_trouble():
    places = [(when, batch) for when in ('forward', 'backward') for batch in (0, 2)]  # The first is checked.
    return dict(healthy=on_one_rank('bf16', '', 0, 0), recovers=[on_one_rank('bf16', when, 2, batch) for when, batch in places],
                full=[on_one_rank(mode, when, 99, batch) for when, batch in places for mode in ('bf16', 'fp16')],
                validating=[on_one_rank('bf16', 'forward', 99, 0, training=False, check=check) for check in (True, False)],
                other=[on_one_rank('bf16', when, 99, 2, KeyError) for when in ('forward', 'backward')])

def with_logits(lean):
    "DDP's search for unused weights passes the prediction through a custom function"
    def classes(p, y): return nn.functional.cross_entropy(p, (y[:, 0] > 0).long())
    return run('bf16', loss=classes, model=lambda: nn.Sequential(nn.Linear(8, 300)), ddp=dict(static_graph=True), lean=lean)['weights']

def tall(): return nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(6)), nn.Linear(256, 1))

def budgets():
    "Only one rank is short of memory"
    try: run('bf16', model=tall, max_memory=['1GB', '1MB'][RANK], talks=False)
    except MemoryError as e: error = str(e)
    return error, run('bf16', model=tall, max_memory=['1GB', '7.5MB'][RANK], talks=False)


def own_backward(cast):
    "The gradients of a loop of one's own, over two batches. Only rank 1's loss is large enough to overflow."
    learn = cast(make(wide))
    ddp = nn.parallel.DistributedDataParallel(learn.model)
    for x, y in learn.dls.train[2*RANK:2*RANK + 2]:
        with learn.amp_ctx(): (learn.loss_func(ddp(x), y)*[1, 100][RANK]).backward()
    return torch.cat([p.grad.flatten() for p in ddp.parameters()])


if __name__ == '__main__':
    torch.save((one_rank_in_trouble(), budgets(), [with_logits('logits'), with_logits(False)]), f'memory{RANK}.pt')
    torch.save(dict(
        fp16=run('fp16', on_rank_1(torch.nan, fourth)), bf16=run('bf16', on_rank_1(torch.nan, fourth)), loss=run('fp16', before=infinite_loss),
        first=run('fp16', on_rank_1(1e5, lambda cb: cb.training), lambda learn: list(learn.check_amp(verbose=False).keep_fp32)),
        later=run('fp16', on_rank_1(1e5, fourth)), valid=run('fp16', on_rank_1(1e5, lambda cb: not cb.training)),
        static=run('bf16', ddp=dict(static_graph=True)), unchecked=run('bf16', check=False), scale=run('fp16', before=one_rank_has_a_scale),
        saved=run('fp16', on_rank_1(1e5, lambda cb: cb.training), one_rank_saves),
        lean=run('bf16', on_rank_1(torch.nan, fourth), model=wide, lean=True), whole=run('bf16', on_rank_1(torch.nan, fourth), model=wide),
        lean_again=run('bf16', before=fails_once, model=wide, lean=True),
        lean_repaired=run('fp16', on_rank_1(1e6, lambda cb: cb.training), model=wide, lean=True),
        searched=run('fp16', GradientAccumulation(32), hooked, steep, init_scale=None), given=run('fp16', GradientAccumulation(32), hooked, steep, init_scale=4),
        static_fp16=run('fp16', loss=steep, ddp=dict(static_graph=True), init_scale=None),
        error=run('bf16', before=numpy_on_rank_1), grown=run('fp16', on_rank_1(1e4, lambda cb: cb.train_iter >= 4)),
        failing=run('bf16', before=no_room_on_rank_1), named=run('bf16', keep_fp32='3'), tuned=run('fp16', before=tune)), f'rank{RANK}.pt')
    torch.save([own_backward(Learner.to_fp16), own_backward(Learner.to_fp32)], f'own{RANK}.pt')
    dist.barrier()
    dist.destroy_process_group()
