"`to_fast`. It takes real steps, and reads a clock that poses as a machine on which they take a known time."
import re, time as real_time

import pytest
from helpers import *
from sick import *

from fastamp.cast.fast import fast
from fastamp.lean.memory import lean_parts
from fastamp.tools.tuned import Tuned


class Clock:
    now = 0.
    def perf_counter(self): return self.now
    def sleep(self, seconds): self.now += seconds

time = Clock()


@pytest.fixture(autouse=True)
def posed_clock(monkeypatch):
    "A step takes 30 ms, plus what a test adds"
    play = fastamp.tools.fast.play_batch
    for module in fastamp.tools.fast, fastamp.train.survey: monkeypatch.setattr(module, 'time', time)
    monkeypatch.setattr(fastamp.tools.fast, 'play_batch', lambda *args: (time.sleep(.03), play(*args)))


def slow_unless(learn, is_fast):
    "Make the first layer slow unless `is_fast(dtype, channels_last)`"
    def hook(m, x, y):
        if not is_fast(y.dtype, not y.is_contiguous()): time.sleep(.02)
    learn.model[0].register_forward_hook(hook)
    return learn


def set_up(learn): return str(getattr(learn, 'mixed_precision', None) and learn.mixed_precision.amp_mode or 'fp32'), hasattr(learn, 'channels_last')


@pytest.mark.parametrize('expected', [('fp32', False), ('bf16', True), ('fp16', False)])
def test_it_applies_the_fastest_and_prints_the_call(expected, capsys):
    learn = slow_unless(make(cnn).to_channels_last(amp_mode='bf16', keep_fp32='5'), lambda *seen: seen == (DTYPES[expected[0]], expected[1]))
    assert learn.to_fast(budget=20) is learn and set_up(learn) == expected
    out = capsys.readouterr().out
    assert len(re.findall(r'(?m)^  (fp32|bf16|fp16) ', out)) == 6 and out.count('chosen') == 1
    assert expected[0] == 'fp32' or learn.mixed_precision.keep_fp32 == ['5']
    other = make(cnn)
    with outputs_of(other.model[0]) as seen: eval(re.search(r'learn\.to_fast\(.*\)', out)[0], dict(learn=other))
    assert not seen and set_up(other) == expected and dtype_in_fit(other) == DTYPES[expected[0]]


@pytest.mark.parametrize('extra, expected', [(dict(fp32=4e-4, bf16=2e-4, fp16=0), 'fp32'), (dict(fp32=.01, bf16=4e-4, fp16=0), 'bf16'),
                                             (dict(fp32=.01, bf16=.002, fp16=0), 'fp16')])
def test_a_tie_goes_to_the_simpler_and_more_precise(extra, expected):
    learn, cost = make(cnn), {DTYPES[k]: v for k, v in extra.items()}
    learn.model[0].register_forward_hook(lambda m, x, y: time.sleep(cost[y.dtype]))
    assert set_up(learn.to_fast(verbose=False)) == (expected, False)


@pytest.mark.parametrize('budget', [.5, 3])
def test_it_keeps_to_its_budget(budget, capsys):
    start = time.now
    with caught() as warned: make(cnn).to_fast(budget=budget)
    assert bool(warned) == (budget < 1)
    assert budget <= time.now - start < budget + .3 and ('out of time' in capsys.readouterr().out) == (budget < 1)


def test_given_arguments_are_not_searched(capsys):
    learn = make(cnn)
    with outputs_of(learn.model[0]) as seen: learn.to_fast('bf16', budget=1, verbose=False)
    assert set(seen) == {torch.bfloat16} and capsys.readouterr() == ('', '')
    assert set_up(learn.to_fast(channels_last=True, budget=1, verbose=False))[1] and sum(isinstance(cb, Tuned) for cb in learn.cbs) == 1


def test_unsafe_and_failing_candidates_are_listed(capsys):
    class Fussy(nn.Module):
        def forward(self, x): return x.view(len(x), -1)
    learn = make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), Fussy(), nn.Linear(64, 1)), shape=(3, 6, 6))
    def no_room(m, x, y):
        if y.dtype == torch.bfloat16: raise torch.OutOfMemoryError()
    learn.model[2].register_forward_hook(no_room)
    learn.model.register_forward_hook(lambda m, x, y: y*torch.nan if torch.is_autocast_enabled('cpu') else y)  # No module's repair reaches this.
    assert set_up(learn.to_fast(budget=20)) == ('fp32', False)
    out = capsys.readouterr().out
    assert 'out of memory' in out and 'fails the check' in out and '`.view` fails' in out


def test_a_repairable_mode_is_timed_and_applied_with_its_repair():
    learn = loud()
    learn.model[3].register_forward_hook(lambda m, x, y: time.sleep(.02*(y.dtype != torch.float16)))
    with pytest.warns(UserWarning, match='now keeps `0`'): learn.to_fast(budget=20, verbose=False)
    assert set_up(learn) == ('fp16', False) and learn.check_amp(verbose=False)


def test_a_slow_loader_is_named(capsys):
    learn = shuffled()
    learn.dls.train.before_batch = lambda b: (time.sleep(.1), b)[1]
    learn.to_fast('fp32', budget=1)
    assert 'data loader limits' in capsys.readouterr().out
    make().to_fast(budget=1)
    assert 'data loader' not in capsys.readouterr().out


@pytest.mark.parametrize('fitted', [False, True])
def test_no_trace_even_when_interrupted(fitted):
    def trained(search):
        learn, calls = shuffled().to_fp16(), []
        if fitted: learn.fit(1)
        def stop(m, x, y):
            calls.append(1)
            if not y.is_contiguous() and y.dtype == torch.bfloat16: raise KeyboardInterrupt
        if search:
            with no_trace(learn), learn.model[0].register_forward_hook(stop), pytest.raises(KeyboardInterrupt): learn.to_fast(verbose=False)
            assert len(calls) > 10
            learn.to_fast(budget=1, verbose=False).to_contiguous().to_fp16()
        learn.fit(1)
        return state(learn), learn.amp_report().steps
    assert_same(trained(True), trained(False))


def test_flags_are_set_only_while_this_learner_runs():
    def flags(learn=None): return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.benchmark
    learn, seen = make(cbs=Tuned(tf32=True, autotune=True)), []
    torch.backends.cudnn.deterministic = False
    before = flags()
    with pytest.raises(KeyboardInterrupt): learn.fit(1, cbs=[at('after_pred', lambda o: seen.append(flags())), at('after_step', throw(KeyboardInterrupt))])
    assert seen == [('tf32', True)] and flags() == before != seen[0]


def test_a_search_on_the_real_clock(device, capsys, monkeypatch):
    monkeypatch.setattr(fastamp.tools.fast, 'time', real_time)
    learn = make(cnn, device=device).to_fast(compile=False, budget=3)
    before = learn.validate()[0]
    learn.fit(5)
    assert learn.final_record[0] < before and ('TF32' in capsys.readouterr().out) == (device == 'cuda' and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize('bad', [dict(amp_mode='fp8'), dict(budget=0), dict(channels_last='yes'), dict(compile='fast'), dict(tf32='no'), dict(kernels='yes')])
def test_bad_input(bad):
    learn = make().to_bf16()
    with no_trace(learn), pytest.raises(ValueError, match=str(next(iter(bad.values())))): learn.to_fast(**bad)


def test_a_given_mode_is_timed_with_its_repair_and_on_a_good_batch(capsys):
    learn = spoil(loud(model=cnn, gain=1e6), 0)
    with pytest.warns(UserWarning, match='now keeps `0`'): learn.to_fast('fp16', kernels=True)
    assert capsys.readouterr().out.count('1 module in fp32') == 2


def test_the_table_has_speed_ups_memory_and_noise(capsys):
    learn, cost = make(cnn, bs=256).to_fp16(), {torch.float32: 4e-4, torch.bfloat16: 0, torch.float16: .03}
    learn.model[0].register_forward_hook(lambda m, x, y: time.sleep(cost[y.dtype]))
    learn.to_fast(channels_last=False)
    rows = {name: (float(gain), float(size), remark.strip()) for name, gain, size, remark in
            re.findall(r'(?m)^  (as it was|\w+) .* ([\d.]+)× +([\d.]+) [KM]iB(.*)', capsys.readouterr().out)}
    assert {name: (row[0], row[2]) for name, row in rows.items()} == {
        'as it was': (1, ''), 'fp32': (1.97, 'chosen'), 'bf16': (2, 'within noise of the choice'), 'fp16': (1, '')}
    assert rows['as it was'][1] == rows['fp16'][1] != rows['fp32'][1]


@pytest.mark.parametrize('ours_cost, expected', [(0, True), (.01, False)])
def test_our_kernels_stay_unless_torchs_are_faster(ours_cost, expected, capsys):
    learn = make(cnn)
    learn.model[0].register_forward_hook(lambda m, x, y: time.sleep(ours_cost*getattr(fast.thread, 'is_on', False)))
    assert learn.to_fast('fp32').tuned.kernels is expected
    out = capsys.readouterr().out
    assert "fp32, torch's kernels" in out and out.count('chosen') == 1
    assert eval(re.search(r'learn\.to_fast\(.*\)', out)[0], dict(learn=make(cnn))).tuned.kernels is expected


OPTIONS = dict(lean=['weights', 'optimizer'], keep_fp32=[nn.BatchNorm2d, '5'], check='raise', log=True, init_scale=256)

@pytest.mark.parametrize('options', [dict(lean=True), OPTIONS], ids=['lean', 'many'])
@pytest.mark.parametrize('given_to_it', [False, True])
def test_the_printed_call_repeats_the_whole_set_up(options, given_to_it, capsys):
    learn = make(cnn).to_fast(budget=3, **options) if given_to_it else make(cnn).to_fp16(**options).to_fast(budget=3)
    out = capsys.readouterr().out
    other = eval(re.search(r'learn\.to_fast\(.*\)', out)[0], dict(learn=make(cnn)))
    assert '  fp32' not in out and len(learn.cbs) == len(other.cbs)
    for one in learn, other:
        one.fit(1)
        assert one.amp_report().lean == list(lean_parts(options['lean'])) and one.mixed_precision.check == options.get('check', True)
    assert_same(state(other), state(learn))


@pytest.mark.parametrize('error, bad, says', [(TypeError, dict(budgte=3), 'Did you mean `budget`'), (TypeError, dict(amp_mode='fp32', lean=True), '16-bit `amp_mode`'),
                                              (ValueError, dict(keep_fp32='none'), 'matches no module'), (ValueError, dict(lean='all'), 'has no part')])
def test_bad_options(error, bad, says):
    learn = make().to_bf16()
    with no_trace(learn), pytest.raises(error, match=says): learn.to_fast(**bad)
