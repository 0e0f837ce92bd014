"What works in plain fastai works with fastamp: files, buffers, loaders and the process"
import copy, gc, os, pickle, stat, subprocess, sys, threading, weakref
from functools import partial
from pathlib import Path

import pytest
from fastai.basics import OptimWrapper, event
from fastai.data.load import DataLoader as FastaiLoader
from fixtures.write import learner as small_learner
from helpers import *
from torch.utils.data import DataLoader, IterableDataset

from fastamp.utils.memory import peak_bytes

posix = pytest.mark.skipif(os.name != 'posix', reason='needs POSIX files')
as_root = pytest.mark.skipif(os.name != 'posix' or os.geteuid(), reason='only root can pose as another user')


@pytest.fixture(params=['save', 'export'])
def writer(request):
    "A function that writes a fitted learner, and the file that it writes to"
    learn = small_learner().to_bf16()
    learn.fit(1)
    Path('models').mkdir(exist_ok=True)
    return partial(getattr(learn, request.param), 'file'), Path('models/file.pth' if request.param == 'save' else 'file')


@posix
@pytest.mark.parametrize('link', [os.link, os.symlink])
def test_a_link_leads_to_the_new_file(writer, link):
    write, path = writer
    (real := Path('real').absolute()).write_text('old')
    real.chmod(0o640)
    link(real, path)
    write()
    assert path.samefile(real) and real.stat().st_size > 1000 and stat.S_IMODE(real.stat().st_mode) == 0o640


@posix
def test_a_pipe_gets_the_file(writer):
    (write, path), got = writer, []
    os.mkfifo(path)
    (reader := threading.Thread(target=lambda: got.append(path.read_bytes()), daemon=True)).start()
    write()
    reader.join(30)
    assert len(got[0]) > 1000 and path.is_fifo()


@as_root
@pytest.mark.parametrize('owner, file_mode, folder_mode, user, works', [
    (1234, 0o644, 0o777, 0, True), (1234, 0o666, 0o777, 4321, True), (1234, 0o644, 0o555, 1234, True), (1234, 0o444, 0o777, 1234, False)],
    ids=["root on another's file", "a user on another's file", 'in a closed folder', 'write-protected'])
def test_owners_and_permissions(writer, owner, file_mode, folder_mode, user, works, tmp_path):
    write, path = writer
    write()
    path.write_text('old')
    os.chown(path, owner, owner); path.chmod(file_mode); tmp_path.chmod(0o777); path.parent.chmod(folder_mode)
    os.seteuid(user)
    try:
        if works: write()
        else: pytest.raises((RuntimeError, PermissionError), write)
    finally: os.seteuid(0)
    assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode), path.stat().st_size > 3) == (owner, file_mode, works)


@pytest.mark.parametrize('size', [100, 10**5])
def test_read_only_memory_is_never_written(size):
    "A write would end the process"
    np.save('table.npy', np.append(np.ones(size, 'f4'), np.float32('nan')))
    script = '''
from helpers import *
learn = spoil(make(), 2).to_bf16()
learn.model.register_buffer('table', torch.from_numpy(np.load('table.npy', mmap_mode='r')))
learn.fit(1); learn.check_amp(); learn.to_fast(budget=.5); learn.bs_find('2MB')
assert learn.amp_report().skipped == 1'''
    subprocess.run([sys.executable, '-W', 'ignore', '-c', script], check=True, env=os.environ | dict(PYTHONPATH=os.pathsep.join(sys.path), CUDA_VISIBLE_DEVICES=''))


ROWS = torch.arange(16)
WRITES = dict(
    slice=lambda bank, x: bank.__setitem__(slice(32, 48), x), rows=lambda bank, x: bank.__setitem__(ROWS.to(x.device)*3, x),
    view=lambda bank, x: bank.data.view(-1)[:128].add_(x.flatten()), index_copy=lambda bank, x: bank.index_copy_(0, ROWS.to(x.device), x),
    index_put=lambda bank, x: bank.index_put_((ROWS.to(x.device),), x), scatter=lambda bank, x: bank.scatter_add_(0, ROWS.to(x.device)[:, None].expand(16, 8), x),
    out=lambda bank, x: torch.mul(x, 2, out=bank[:16]))

@pytest.mark.parametrize('holder', ['buffer', 'weight'])
@pytest.mark.parametrize('how', WRITES)
def test_a_memory_bank_costs_what_is_written_and_keeps_no_nan(how, holder, device):
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(8, 1)
            if holder == 'buffer': self.register_buffer('bank', torch.ones(2**19, 8))
            else: self.bank = nn.Parameter(torch.ones(2**19, 8), requires_grad=False)
        def forward(self, x):
            if self.training: WRITES[how](self.bank, x)
            return super().forward(x)
    learn, clean = (make(Net, device=device).to_bf16(check=False) for _ in range(2))
    del clean.dls.train[5]
    clean.fit(1)
    with caught(): assert peak_bytes(torch.device(device), lambda: spoil(learn, 5).fit(1)) < 2**20
    assert_same(state(learn), state(clean))


def test_a_bank_in_compiled_code_keeps_no_nan():
    class Net(nn.Linear):
        def __init__(self): super().__init__(8, 1); self.register_buffer('bank', torch.ones(2**12, 8))
        def forward(self, x):
            if self.training: self.bank[:16] += x
            return super().forward(x)
    learn = spoil(make(lambda: torch.compile(Net(), backend='aot_eager')), 3).to_bf16()
    with caught(): learn.fit(1)
    assert_finite(learn)


@pytest.mark.parametrize('lean', [False, True])
@pytest.mark.parametrize('event', ['after_pred', 'before_step', 'after_step', 'after_batch'])
@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=['deepcopy', 'pickle'])
def test_a_copy_of_the_model_and_its_optimizer_stands_alone(duplicate, event, lean, device):
    def look_ahead(learn):
        before = state(learn)
        model, opt = duplicate((learn.model, learn.opt))
        for p in model.parameters(): p.grad = torch.ones_like(p)
        opt.step()
        assert_same(state(learn), before)
        assert not model[0].weight.equal(learn.model[0].weight) and not any(map(is_stand_in, model.modules()))
        assert {t.device.type for t in learn.model.buffers()} == {device}
    make(cnn, device=device).to_channels_last('fp16', keep_fp32='5', lean=lean).fit(1, cbs=at(event, look_ahead, 20, batch=2))


def test_kernels_are_registered_once(monkeypatch):
    learn, libraries = make().to_bf16(), []
    learn.fit(1)
    monkeypatch.setattr(torch.library, 'Library', lambda *args: libraries.append(args))
    for _ in range(3):
        with learn.amp_ctx(): assert registry.active
    assert not libraries


@pytest.mark.parametrize('call', [lambda o: o.fit(1), lambda o: o.to_fast(budget=.3, verbose=False), lambda o: o.bs_find('1MB'), lambda o: o.check_amp()])
def test_the_warning_filters_are_left_alone(call):
    learn, seen = make().to_fp16(), []
    call(learn)  # Libraries that torch imports at first use add filters of their own.
    learn.model.register_forward_hook(lambda *_: seen.append(warnings.filters is filters))
    filters, before = warnings.filters, [*warnings.filters]
    call(learn)
    assert seen and all(seen) and warnings.filters == before


def test_a_learner_is_freed(mode):
    learn = make(cnn).to_channels_last(mode)
    learn.fit(1); learn.save('m')
    alive = weakref.ref(learn)
    del learn
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize('prepare', [noop, Learner.to_bf16])
def test_an_optimizer_may_keep_any_state(prepare):
    class Momentum(torch.optim.Optimizer):
        def __init__(self, params, lr): super().__init__(params, dict(lr=lr))
        def step(self):
            for p in self.param_groups[0]['params']:
                self.state[p] = .9*self.state.get(p, 0) + p.grad
                p.data -= .01*self.state[p]
    learn = prepare(make(lambda: nn.Linear(8, 1), opt_func=partial(OptimWrapper, opt=Momentum)))
    before = learn.validate()[0]
    learn.fit(3, cbs=(cb for cb in [Callback()]))
    assert learn.final_record[1] < before/2 and learn.amp_report().steps == 18


DRY_RUNS = dict(check_amp=lambda o: o.check_amp(verbose=False), to_fast=lambda o: o.to_fast(budget=.3, verbose=False),
                bs_find=lambda o: o.bs_find('100kB', verbose=False), export_half=lambda o: o.export_half(tolerance=1, verbose=False))


@pytest.mark.parametrize('call', DRY_RUNS)
def test_a_dry_run_fires_only_what_the_batch_needs(call):
    heard, learn = set(), small_learner()
    class Doubles(Callback):
        "It fails without its `before_fit`"
        def before_fit(self): self.factor = 2
        def before_batch(self): self.learn.save('from a callback')
        def after_pred(self): self.learn.pred = self.pred*self.factor
        def after_fit(self): heard.add('the end')
    events = [e for e in dir(event) if e in Callback._methods and e != 'after_create']
    learn.add_cbs([Doubles(), Callback(**{e: (lambda cb, e=e: heard.add(e)) for e in events})])
    with caught(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, 'save', lambda obj, file, **kwargs: (heard.add(Path(file).name), Path(file).touch()))
        DRY_RUNS[call](learn)
    assert heard - {'export.pkl'} == {'before_batch'}


def test_a_dry_run_finds_a_callback_that_the_loss_needs():
    class Wrapped(nn.Linear):
        def forward(self, x): return dict(out=super().forward(x))
    def unpack(cb): vars(cb.learn).update(pred=cb.pred['out'])
    assert make(lambda: Wrapped(8, 1), cbs=Callback(after_pred=unpack)).to_bf16().check_amp(verbose=False)


def streams(source):
    "Loaders that take six batches from `source` in each epoch"
    class Sized:
        def __len__(self): return 6
    class Same(Sized):
        def __iter__(self): return source
    class Yields(Sized):
        def __iter__(self): yield from source
    class Counts(Sized):
        def __iter__(self): return (next(source) for _ in range(6))
    class Items(Yields, IterableDataset): pass
    return [Same(), Yields(), Counts(), DataLoader(Items(), batch_size=None), FastaiLoader(Items(), indexed=False)]


@pytest.mark.parametrize('kind', range(5))
@pytest.mark.parametrize('calls', [['check_amp'], ['check_amp', 'check_amp'], ['to_fast'], ['bs_find', 'check_amp']], ids=' and '.join)
def test_a_dry_run_uses_up_no_stream(calls, kind):
    learn, seen = make(), []
    batches = learn.dls.train
    learn.dls.loaders[0] = stream = streams(batch for batch in batches)[kind]
    with caught():
        for call in calls: DRY_RUNS[call](learn)
    learn.fit(1, cbs=at('before_batch', lambda o: seen.append(o.x)))
    assert_same(seen, [x for x, _ in batches])
    assert not is_stand_in(stream)


def test_a_bad_batch_leaves_a_callbacks_teacher_finite(mode, device):
    class Distil(Callback):
        def before_fit(self): self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        def after_loss(self): self.learn.loss_grad = self.loss_grad + (self.pred - self.teacher(self.x)).square().mean()
    learn = make(device=device, cbs=Distil()).to_fp16(amp_mode=mode)
    spoil(learn, 2)
    with caught(): learn.fit(1)
    assert learn.amp_report().skipped == 1 and all(t.isfinite().all() for t in learn.distil.teacher.buffers())


def test_a_view_that_cannot_run_again_names_the_layout():
    learn = make(cnn, shape=(3, 6, 6)).to_channels_last('bf16')
    outputs = []
    learn.model[0].register_forward_hook(lambda m, args, out: outputs.insert(0, out))
    with pytest.raises(RuntimeError, match='to_contiguous'): learn.fit(1, cbs=at('after_batch', lambda _: outputs[0].view(16, -1)))
