"`torch.compile`, with real Inductor"
from types import SimpleNamespace

import pytest
from fastai.basics import load_learner
from helpers import *
from torch._dynamo.utils import counters
from torch._inductor.exc import GPUTooOldForTriton, TritonMissing


def small(): return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(1, 4), nn.Flatten(), nn.Linear(64, 1))
def new(**kwargs): return make(small, shape=(3, 6, 6), **kwargs)
def graphs(): return counters['stats']['unique_graphs']


@pytest.fixture(autouse=True)
def fresh_compiler(): torch.compiler.reset(); counters.clear()


def by_us(learn, mode, how=True): return learn.to_fast(mode, True, how, False)
def by_wrapping(learn, mode):
    learn.model = torch.compile(learn.model)
    return learn


@pytest.mark.parametrize('compiled', [by_us, by_wrapping])
def test_trains_and_compiles_once(native_cpu, mode, compiled, device, silent):
    def prepared(learn): return learn.to_channels_last(amp_mode=mode, keep_fp32='3', init_scale=256)
    eager, learn = prepared(new(device=device)), prepared(compiled(new(device=device), mode))
    learn.fit(1)
    assert graphs() == 2 and not counters['graph_break']  # One for training, and one for validation.
    assert learn.check_amp(verbose=False)
    learn.fit(2); eager.fit(3)
    assert graphs() == 2 and list(learn.amp_report().keep_fp32) == ['3']
    torch.testing.assert_close(list(learn.model.parameters()), list(eager.model.parameters()), rtol=0, atol=.02)


@pytest.mark.parametrize('compiled', [by_us, by_wrapping])
def test_a_repair_recompiles_once_and_takes_effect(native_cpu, compiled, device):
    learn, seen = compiled(new(device=device), 'fp16').to_channels_last(init_scale=256), []
    for x, _ in learn.dls.train[3:]: x *= 1e5
    with pytest.warns(UserWarning, match='now keeps `0`'): learn.fit(2, cbs=at('after_batch', lambda o: seen.append(graphs())))
    assert seen[:4] == [0, 1, 1, 1] and graphs() == 3 and learn.amp_report().skipped == 1  # A checked batch runs uncompiled.


@pytest.mark.parametrize('how', [True, 'reduce-overhead'])
def test_widened_kernels_stay_compiled_and_files_are_unchanged(how, device, silent):
    learn, eager = by_us(new(device=device), 'bf16', how), new(device=device).to_channels_last(amp_mode='bf16')
    learn.fit(2); eager.fit(2)
    assert graphs() == 2 and list(learn.model.state_dict()) == list(eager.model.state_dict())
    torch.testing.assert_close(learn.model.state_dict(), eager.model.state_dict(), rtol=0, atol=.02)
    learn.save('m')
    learn.dls.new_empty = lambda dls=learn.dls: dls
    learn.export()
    for other in new().load('m'), load_learner('export.pkl', cpu=False), copy.deepcopy(learn): assert_same(other.model.cpu().state_dict(), learn.model.cpu().state_dict())


def test_a_copy_made_in_the_middle_of_a_batch_is_its_own_model():
    learn, copies = by_us(new(n=1), 'bf16').to_bf16(keep_fp32='3'), []
    learn.fit(1, cbs=at('after_step', lambda o: copies.append(copy.deepcopy(o.model))))
    nn.init.zeros_(copies[0][3].weight); nn.init.zeros_(copies[0][3].bias)
    assert not copies[0](torch.ones(1, 3, 6, 6)).any() and type(copies[0][3]) is nn.Linear


def test_the_search_compiles_when_asked_and_keeps_the_result(capsys, device):
    learn = new(device=device).to_fast('fp32', compile=True, budget=5)
    assert 'compile=True' in capsys.readouterr().out and graphs() == 1
    learn.fit(1)
    assert graphs() == 2


def test_a_failing_compiler_is_listed(capsys, monkeypatch):
    with torch._inductor.config.patch({'cpp.cxx': ('no-such-compiler',), 'force_disable_caches': True}), pytest.warns(UserWarning, match='Compiling failed'):
        learn = make(lambda: nn.Sequential(nn.Linear(8, 3), nn.Softsign(), nn.Linear(3, 1))).to_fast(compile=True, budget=2)
    assert 'compiler' in capsys.readouterr().out.lower() and learn.tuned.compile is False
    learn.fit(1)


@pytest.mark.parametrize('error', [lambda: TritonMissing(None), lambda: GPUTooOldForTriton(SimpleNamespace(name='GTX 1080', major=6, minor=1), None)])
def test_a_machine_without_triton_runs_uncompiled(error, monkeypatch):
    def compile_fx(*args, **kwargs): raise error()
    monkeypatch.setattr('torch._inductor.compile_fx.compile_fx', compile_fx)
    learn, eager = by_us(new(), 'bf16'), by_us(new(), 'bf16', False)
    with pytest.warns(UserWarning, match='Compiling failed'): learn.fit(1)
    eager.fit(1)
    assert_same(state(learn), state(eager))


def test_the_search_for_a_scale_in_compiled_code(device, silent):
    learn, eager = (by_us(new(device=device, target=lambda y: y*300), 'fp16', how) for how in (True, False))
    learn.fit(1); eager.fit(1)
    assert learn.amp_report().skipped == 0 and learn.mixed_precision.scales == eager.mixed_precision.scales
    torch.testing.assert_close(learn.model.state_dict(), eager.model.state_dict(), rtol=0, atol=.02)


def test_a_view_that_channels_last_breaks():
    class Viewer(nn.Module):
        def forward(self, x): return x.view(len(x), -1)
    learn = by_us(make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), Viewer(), nn.Linear(64, 1)), shape=(3, 6, 6)), 'bf16')
    with pytest.warns(UserWarning, match='reshape'): learn.fit(1)
    assert graphs() == 2 and learn.amp_report().steps == 6


def test_the_search_does_not_recompile_a_users_model(capsys):
    by_wrapping(new(), None).to_fast(budget=2)
    assert graphs() == 0 and 'already compiled' in capsys.readouterr().out
