"Trials, bad batches and interrupts leave no trace, and state that nothing writes costs nothing"
import gc, sys
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastai.basics import Flatten, load_learner
from fixtures.write import learner as small_learner
from helpers import *

from fastamp import *
from fastamp.utils.memory import peak_bytes

GUARDS = dict(fp16=lambda o: o.to_fp16(init_scale=256), bf16=lambda o: o.to_bf16(), fp32=lambda o: o.to_fast('fp32', False, False, False))


def write(holder, x):
    "Change state of every kind, in every way"
    value = x.detach().float().mean()
    holder.calls += 1
    holder.long.append(float(value))
    holder.nest.inner['seen'].append(float(value))
    holder.nest.array += float(value)
    holder.small.add_(value)
    holder.replaced = holder.replaced + value
    if holder.calls > 2: holder.large.data[:2].add_(value)  # It starts late.
    holder.ids[holder.calls] = 1
    holder.teacher.weight.data.lerp_(value.expand(64, 128), .1)
    holder.teacher.bias.data = holder.teacher.bias.data + value

def give_state(holder):
    holder.calls, holder.long, holder.replaced = 0, [0.]*6000, torch.zeros(())
    holder.nest = SimpleNamespace(inner=dict(seen=deque()), array=np.zeros(3))
    holder.small, holder.large, holder.ids = torch.zeros(3), torch.zeros(2**16), torch.zeros(2**15, dtype=torch.long)
    holder.teacher = nn.Linear(128, 64).requires_grad_(False)

def state_in(holder):
    return (holder.calls, holder.long, list(holder.nest.inner['seen']), holder.nest.array, holder.small, holder.replaced, holder.large, holder.ids,
            holder.teacher.state_dict())


class Writer(nn.Module):
    def __init__(self): super().__init__(); give_state(self)
    def forward(self, x): write(self, x); return x

class WritingLoss:
    def __init__(self): give_state(self)
    def __call__(self, p, y): write(self, p); return nn.functional.mse_loss(p, y)

class WritingCallback(Callback):
    run_valid = False
    def __init__(self): give_state(self)
    def after_pred(self): write(self, self.pred)


def holding(where):
    "A learner, and the object in it that has state"
    if where == 'model': return (learn := make(lambda: mlp().append(Writer()))), learn.model[4]
    set_seed(0)
    if where == 'loss': return make(loss=(holder := WritingLoss())), holder
    return make(cbs=(holder := WritingCallback())), holder


@pytest.mark.parametrize('where', ['model', 'loss', 'callback'])
@pytest.mark.parametrize('dry_run', [lambda o: o.to_bf16(), lambda o: o.check_amp(verbose=False), lambda o: o.bs_find(2**22),
                                     lambda o: o.to_fast(budget=.3, compile=False, verbose=False).remove_cb(o.tuned).to_bf16(check=False)],
                           ids=['check', 'check_amp', 'bs_find', 'to_fast'])
def test_a_dry_run_leaves_no_trace(where, dry_run):
    def trained(action):
        learn, holder = holding(where)
        with caught(): action(learn.to_bf16(check=False))
        learn.fit(1)
        return state(learn), state_in(holder)
    assert_same(trained(dry_run), trained(noop))


@pytest.mark.parametrize('i', [0, 2])
@pytest.mark.parametrize('where', ['model', 'loss'])
@pytest.mark.parametrize('guard', GUARDS)
def test_a_bad_batch_leaves_no_trace(guard, where, i):
    def trained(change):
        learn, holder = holding(where)
        change(GUARDS[guard](learn))
        with caught(): learn.fit(1)
        return state(learn), state_in(holder), learn.recorder.losses
    assert_same(trained(lambda o: spoil(o, i)), trained(lambda o: o.dls.train.pop(i)))


def test_the_guard_of_to_fast_gives_way_and_comes_back():
    learn = spoil(make().to_fast('fp32', False, False, False), 2)
    for n, (switch, dtype) in enumerate([(noop, torch.float32), (lambda o: o.to_bf16(check=False), torch.bfloat16), (Learner.to_fp32, torch.float32)], 1):
        with caught(): assert dtype_in_fit(switch(learn)) == dtype
        assert (learn.amp_report().steps, learn.amp_report().skipped) == (6*n, n)
    assert type(learn.remove_cb(learn.tuned)) is Learner


@pytest.mark.parametrize('guard', GUARDS)
def test_state_that_nothing_writes_is_not_copied(guard):
    learn = GUARDS[guard](make(lambda: mlp().append(Scale())))
    learn.model.register_buffer('table', torch.ones(2**22))
    learn.model[4].mask, learn.model[4].frozen = torch.ones(2**22), nn.Parameter(torch.ones(2**22), requires_grad=False)
    assert peak_bytes(torch.device('cpu'), lambda: learn.fit(1)) < 2**20


def lines_run(action, stop_at=None):
    "The lines of fastamp that `action` runs. It is interrupted at the first visit to `stop_at`."
    lines, traced = {}, stop_at[0] if stop_at else str(Path(fastamp.__file__).parent)
    def trace(frame, event, arg):
        if not frame.f_code.co_filename.startswith(traced): return None
        if event != 'line': return trace
        # A `with` line is visited again as its block ends.
        lines[place := (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)] = True
        if place == stop_at: raise KeyboardInterrupt
        return trace
    sys.settrace(trace)
    try: action()
    except KeyboardInterrupt: assert stop_at
    finally: sys.settrace(None)
    return list(lines)


def switches(learn):
    modules = [(type(m), sorted(vars(m)), type(m._parameters), len(m._forward_hooks)) for m in learn.model.modules()]
    return modules, [bool(p._post_accumulate_grad_hooks) for p in learn.model.parameters()], torch.is_grad_enabled(), torch.backends.cudnn.deterministic


@pytest.mark.parametrize('part', range(4))
@pytest.mark.parametrize('action', [lambda o: o.fit(1), lambda o: o.check_amp(verbose=False)], ids=['fit', 'check_amp'])
def test_an_interrupt_at_any_line(action, part):
    def new():
        learn = make(lambda: nn.Sequential(nn.Linear(8, 2), Scale(), nn.Linear(2, 1)), n=2, bs=4).to_fp16(keep_fp32='2', init_scale=256)
        return spoil(learn, 1)
    with caught():
        action(new())
        for place in lines_run(partial(action, new()))[part::4]:
            before = switches(learn := new())
            lines_run(partial(action, learn), place)
            assert_no_leak(learn)
            assert switches(learn) == before, place
    gc.collect()


@pytest.mark.parametrize('prepare', [noop, Learner.to_fp32], ids=['with the callback', 'with only the record'])
@pytest.mark.parametrize('method', ['save', 'export'])
def test_an_interrupted_write_leaves_the_old_file(method, prepare, monkeypatch):
    learn = small_learner().to_bf16()
    learn.fit(1)
    getattr(prepare(learn), method)('file')
    path = Path('models/file.pth' if method == 'save' else 'file')
    old = path.read_bytes(), set(path.parent.iterdir())
    def full_disk(obj, file, **kwargs): Path(file).write_bytes(b'half'); raise KeyboardInterrupt
    monkeypatch.setattr(torch, 'save', full_disk)
    before = dict(vars(learn))
    with pytest.raises(KeyboardInterrupt): getattr(learn, method)('file')
    assert all(vars(learn)[k] is v for k, v in before.items())
    assert (path.read_bytes(), set(path.parent.iterdir())) == old


@pytest.mark.parametrize('damage', [lambda r: None, lambda r: {}, lambda r: 'text', lambda r: r | dict(version='1'), lambda r: r | dict(steps=None),
                                    lambda r: r | dict(scaler=dict(scale=8.)), lambda r: r | dict(scaler=r['scaler'] | dict(scale=float('nan'))),
                                    lambda r: r | dict(checks=dict(fp16=[])), lambda r: {k: v for k, v in r.items() if k != 'history'}])
def test_a_damaged_record_loads_its_weights_with_a_warning(damage):
    learn = make().to_fp16()
    learn.fit(1)
    saved = torch.load(path := learn.save('m'), weights_only=False)
    saved['opt']['fastamp'] = damage(saved['opt']['fastamp'])
    torch.save(saved, path)
    with pytest.warns(UserWarning, match='fastamp state in this file is damaged'): other = make(seed=1).to_fp16().load('m')
    assert_same(state(other), state(learn))
    other.fit(1)
    assert other.amp_report().steps == 6


def test_a_loaded_export_is_plain_and_still_saves_its_record():
    learn = small_learner().to_channels_last('bf16')
    learn.model.append(Flatten())
    learn.fit(1); learn.export()
    loaded = load_learner('export.pkl')
    loaded.create_opt(); loaded.save('again')
    assert type(loaded) is Learner and torch.load('models/again.pth', weights_only=False)['opt']['fastamp'] == learn.amp_state


def test_a_bad_batch_leaves_no_mark_in_queues_weights_or_callbacks():
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(*mlp())
            self.queue, self.rebound, self.rare = [0.]*500, *(nn.Parameter(torch.zeros(1), False) for _ in range(2))
        def forward(self, x):
            self.queue.append(float(x.mean())); self.queue.pop(0)
            self.rebound = nn.Parameter(self.rebound + x.mean(), False)
            if x.isnan().any(): self.rare.data += x.mean()
            return super().forward(x)
    class Centre(Callback):
        centre = None
        def before_fit(self): self.centre = torch.zeros(1)
        def after_pred(self):
            self.centre = self.centre.lerp(self.pred.detach().float().mean(), .1)
            self.learn.pred = self.pred - self.centre
    with caught(): (learn := spoil(make(Net, cbs=Centre()), 4).to_bf16()).fit(1)
    assert learn.amp_report().skipped == 1 and np.isfinite(learn.model.queue).all()
    assert_finite(learn)
