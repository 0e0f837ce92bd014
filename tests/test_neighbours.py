"Other libraries patch and subclass `Learner` too"
import inspect, pickle, subprocess, sys

import pytest
from fastai.basics import CancelStepException, Optimizer
from helpers import *

from fastamp import *


def test_importing_replaces_four_methods():
    script = '''
from fastai.vision.all import Learner
import fastai.text.all
before = dict(vars(Learner))
import fastamp
assert {k for k, v in before.items() if vars(Learner)[k] is not v and not k.startswith('to_')} == {'added_cbs', 'save', 'load', 'export'}'''
    subprocess.run([sys.executable, '-c', script], check=True)


@pytest.mark.parametrize('name', ['__call__', '_call_one', '_with_events', '_set_device', '_step', '_backward', 'add_cb', 'remove_cb', 'added_cbs', 'save', 'load'])
def test_a_later_patch_runs_and_leaves_ours_on(name, monkeypatch):
    def trained():
        learn = spoil(make().to_fp16(init_scale=256, log=True), 2)
        with caught(): learn.fit(1)
        learn.save('m')
        return state(learn), learn.recorder.metric_names, make().to_fp16().load('m').amp_state
    expected, calls, fastais = trained(), [], getattr(Learner, name)
    if name in ('added_cbs', 'save', 'load'): fastais = fastais.__wrapped__
    monkeypatch.setattr(Learner, name, lambda *args, **kwargs: (calls.append(1), fastais(*args, **kwargs))[1])
    got = trained()
    assert_same(got[0], expected[0])
    assert calls and got[1:] == expected[1:] and 'loss_scale' in got[1] and got[2]['skipped'] == 1


@pytest.mark.parametrize('name', ['step', 'zero_grad'])
def test_a_patched_optimizer_is_not_passed_over(name, monkeypatch):
    calls, fastais = [], getattr(Optimizer, name)
    monkeypatch.setattr(Optimizer, name, lambda opt: (calls.append(1), fastais(opt)))
    make().to_bf16().fit(1)
    assert len(calls) == 6


class OwnEvents(Learner):
    def __eq__(self, other): return self is other
    def _do_grad_opt(self):
        self('before_backward'); self.loss_grad.backward(); self('after_backward')
        try: self('before_step'); self.opt.step()
        except CancelStepException: self('after_cancel_step')
        self('after_step'); self.opt.zero_grad()


@pytest.mark.parametrize('method', ['to_fp16', 'to_bf16', 'to_fp32'])
def test_a_subclass_with_its_own_step_events_and_no_hash(method):
    options = {} if method == 'to_fp32' else dict(fused=False)  # Its own call of `opt.step` is fastai's.
    def trained(cls):
        learn = make()
        learn.__class__ = cls
        with caught(): getattr(learn if method == 'to_fp32' else spoil(learn, 2), method)(**options).fit(1, cbs=at('before_step', throw(CancelStepException), 20, 4))
        assert isinstance(learn, cls) and type(learn).__name__ == cls.__name__
        return state(learn), learn.amp_report().steps, learn.amp_report().skipped
    assert_same(got := trained(OwnEvents), trained(Learner))
    assert got[1] == 5


def test_only_a_learner_with_our_callbacks_has_our_class():
    learn = make()
    learn.fit(1, cbs=MixedPrecision('bf16'))
    assert type(learn) is Learner and type(learn.to_bf16()) is not Learner
    twin = pickle.loads(pickle.dumps(learn))
    assert type(twin) is type(learn) and dtype_in_fit(twin) == torch.bfloat16 and type(learn.to_fp32()) is Learner


def test_a_refused_callback_leaves_a_plain_learner_as_it_was():
    with no_trace(learn := make()), pytest.raises(ValueError, match='closest'): learn.fit(1, cbs=[Callback(), MixedPrecision(keep_fp32='x')])


@pytest.mark.parametrize('f', [Learner.to_fp16, Learner.to_bf16, Learner.to_channels_last, ChannelsLast])
def test_help_shows_the_options(f): assert {'keep_fp32', 'check', 'init_scale', 'growth_interval'} <= set(inspect.signature(f).parameters)
