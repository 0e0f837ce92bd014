"The classes and methods, and how they get along with fastai's"
import subprocess, sys

import fastai.callback.channelslast as their_layout
import fastai.callback.fp16 as theirs
import pytest
from fastai.basics import SGD, CancelBackwardException, CancelBatchException
from helpers import *

from fastamp import *


def test_star_import_and_import_order():
    script = '''
import fastai.tabular.all
import fastamp
from fastai.vision.all import *
import fastai.callback.fp16 as theirs, fastai.callback.channelslast as their_layout
for part in 'vision', 'text', 'tabular', 'callback':
    exec(f'from fastai.{part}.all import *', names := {})
    assert all(names[name] is getattr(fastamp, name) for name in fastamp.__all__), part
assert {c.__module__.split('.')[0] for c in (theirs.MixedPrecision, theirs.MixedPrecision.before_fit, theirs.AMPMode, their_layout.ChannelsLast)} == {'fastai'}
for name in 'to_fp16 to_bf16 to_fp32 to_channelslast to_channels_last to_contiguous'.split():
    assert getattr(Learner, name).__module__.startswith('fastamp'), name
names = {}
exec('from fastamp import *', names)
assert set(names) - {'__builtins__'} == {'AMPMode', 'MixedPrecision', 'ChannelsLast'}'''
    subprocess.run([sys.executable, '-c', script], check=True)
    assert Learner.to_fp16.__module__ == 'fastamp.precision'  # Here fastai came first.


def test_dtypes(mode, device, silent):
    seen = set()
    learn = make(device=device, cbs=[MixedPrecision(mode), at('after_step', lambda o: seen.add((o.pred.dtype, o.scaler.get_scale() > 1)), 20)])
    assert dtype_in_fit(learn) == DTYPES[mode]
    assert seen == {(torch.float32, mode == 'fp16')}
    assert {p.dtype for p in learn.model.parameters()} == {learn.get_preds(dl=learn.dls.valid)[0].dtype} == {torch.float32}


def test_attributes_of_fastais_class():
    def look(learn):
        cb = learn.mixed_precision
        assert isinstance(learn.scaler, torch.amp.GradScaler) and cb.scales[-1] == learn.scaler.state_dict()['scale'] == 256 and not cb.skipped
        with cb.autocast: assert torch.get_autocast_dtype('cpu') == torch.float16 and torch.is_autocast_enabled('cpu')
    learn = make().to_fp16(init_scale=256, enabled=True)
    learn.fit(1, cbs=at('after_step', look, 20))
    assert learn.mixed_precision.scales == [256]*6 and learn.scaler is None and learn.mixed_precision.kwargs == dict(init_scale=256)
    assert learn.to_fp16(amp_mode=theirs.AMPMode.BF16).mixed_precision.amp_mode == theirs.AMPMode.BF16


def test_a_callback_may_unscale_or_set_the_scale():
    plain, early = make().to_fp16(init_scale=64), make().to_fp16(init_scale=64)
    plain.fit(1)
    early.fit(1, cbs=[at('before_step', lambda o: o.scaler.unscale_(o.opt), 5), at('after_batch', lambda o: o.scaler.update(128.), batch=3)])
    assert early.mixed_precision.scales == [64]*3 + [128]*3
    torch.testing.assert_close(early.model[3].weight, plain.model[3].weight, atol=1e-3, rtol=0)


def test_the_latest_call_wins():
    learn = make()
    for method, mode in ('to_fp16', 'fp16'), ('to_bf16', 'bf16'), ('to_bf16', 'bf16'), ('to_fp32', 'fp32'), ('to_fp32', 'fp32'), ('to_channelslast', 'fp16'):
        assert getattr(learn, method)() is learn and dtype_in_fit(learn) == DTYPES[mode]
        assert sum(isinstance(cb, theirs.MixedPrecision) for cb in learn.cbs) == (mode != 'fp32')


@pytest.mark.filterwarnings('ignore:.*CUDA is not available')
@pytest.mark.parametrize('given, mode', [
    (lambda learn: MixedPrecision('half'), 'fp16'), (lambda learn: MixedPrecision, 'fp16'), (lambda learn: ChannelsLast('fp16'), 'fp16'),
    (lambda learn: learn.mixed_precision, 'bf16'), (lambda learn: theirs.MixedPrecision(), 'fp32'), (lambda learn: theirs.MixedPrecision, 'fp32'),
    (lambda learn: [theirs.MixedPrecision(), MixedPrecision()], 'fp16')])
def test_a_callback_given_to_fit_lasts_for_that_fit(given, mode):
    learn = make().to_bf16()
    own, cbs = learn.mixed_precision, list(learn.cbs)
    assert dtype_in_fit(learn, cbs=given(learn)) == DTYPES[mode]  # fastai's does nothing on the CPU.
    assert learn.mixed_precision is own and list(learn.cbs) == cbs and dtype_in_fit(learn) == torch.bfloat16


def test_ours_replaces_fastais():
    learn = make(cbs=[theirs.MixedPrecision('bf16'), their_layout.ChannelsLast()]).to_channels_last()
    kinds = [type(cb) for cb in learn.cbs if isinstance(cb, (theirs.MixedPrecision, their_layout.ChannelsLast))]
    assert kinds == [MixedPrecision, ChannelsLast] and dtype_in_fit(learn) == torch.bfloat16
    assert dtype_in_fit(make().to_non_native_fp16().add_cb(MixedPrecision('bf16'))) == torch.bfloat16


def test_fused_false_wins_over_an_earlier_to_fast():
    tuned, plain = make().to_fast('bf16', False, False, False).to_bf16(fused=False), make().to_bf16(fused=False)
    tuned.fit(1); plain.fit(1)
    assert_same(state(tuned), state(plain))
    assert tuned.to_fast('bf16', False, False, False).mixed_precision.fused


def test_layout_methods():
    learn = make(cnn).to_fp16(growth_interval=7).to_channels_last(init_scale=4)
    assert learn.mixed_precision.kwargs == dict(growth_interval=7, init_scale=4)
    assert learn.to_channels_last(amp_mode='bf16').to_channelslast() is learn and dtype_in_fit(learn) == torch.bfloat16
    assert dtype_in_fit(learn.to_contiguous(to_fp32=True)) == dtype_in_fit(learn.to_channels_last(use_amp=False)) == torch.float32
    assert dtype_in_fit(make(cnn, cbs=ChannelsLast('bf16')).to_contiguous()) == dtype_in_fit(make(cnn).to_channels_last('bf16')) == torch.bfloat16
    learn = make(cnn, cbs=ChannelsLast('bf16')).to_fp32()
    assert dtype_in_fit(learn) == torch.float32 and learn.amp_report().layout == 'channels_last'


@pytest.mark.parametrize('call, error, text', [
    (lambda o: o.to_fp16(init_scal=1), TypeError, 'init_scale'), (lambda o: o.to_bf16(fuse=False), TypeError, 'fused'),
    (lambda o: o.to_channels_last(False, keep=1), TypeError, 'keep'), (lambda o: ChannelsLast(amp_mod='bf16'), TypeError, 'amp_mode'),
    (lambda o: ChannelsLast(fused=False), TypeError, 'amp_mode'), (lambda o: o.to_fp16(autocast_kwargs=dict(cache=1)), TypeError, 'cache_enabled'),
    (lambda o: o.to_channels_last(amp_mode='fp8'), ValueError, "'fp16' and 'bf16'"), (lambda o: o.to_fp16(check='warn'), ValueError, 'raise'),
    (lambda o: o.to_fp16(growth_factor=1), ValueError, 'above 1'), (lambda o: o.to_fp16(keep_fp32='33'), ValueError, "closest names are: '3'"),
    (lambda o: o.fit(1, cbs=[Callback(), MixedPrecision(keep_fp32='x')]), ValueError, 'closest')])
def test_bad_input_fails_at_the_call_and_changes_nothing(call, error, text):
    learn = make().to_bf16()
    with no_trace(learn), pytest.raises(error, match=text): call(learn)


def test_autocast_kwargs():
    seen = set()
    make().to_bf16(autocast_kwargs=dict(cache_enabled=False)).fit(1, cbs=at('after_pred', lambda o: seen.add(torch.is_autocast_cache_enabled())))
    learn = make().to_bf16(autocast_kwargs=dict(enabled=False))
    assert seen == {False} and dtype_in_fit(learn) == torch.float32 and learn.amp_report().amp_mode == 'fp32'


def test_the_callback_can_sit_out_validation():
    learn = make().to_bf16()
    learn.mixed_precision.run_valid = False
    with outputs_of(learn.model[0]) as seen: learn.fit(1)
    assert seen[-3:] == [torch.bfloat16, torch.float32, torch.float32]


def own_backward(learn):
    learn.scaler.scale(learn.loss_grad).backward()
    raise CancelBackwardException

def own_step(learn):
    learn.scaler.step(learn.opt); learn.scaler.update(); learn.opt.zero_grad()
    raise CancelBatchException

def outside_autocast(learn):
    context = learn.mixed_precision.autocast
    context.__exit__(None, None, None)
    assert not torch.is_autocast_enabled('cpu')
    context.__enter__()
    with context: pass
    assert torch.is_autocast_enabled('cpu')


@pytest.mark.parametrize('event, action', [('before_backward', own_backward), ('before_step', own_step), ('after_pred', outside_autocast)])
def test_callbacks_that_drive_the_scaler_or_autocast(event, action):
    plain, driven = (make(opt_func=SGD).to_fp16(init_scale=2.**18) for _ in range(2))
    plain.fit(2); driven.fit(2, cbs=at(event, action))
    assert_same(list(driven.model.parameters()), list(plain.model.parameters()))
    assert driven.amp_state['scaler']['scale'] == plain.amp_report().loss_scale < 2**18


def test_a_second_optimizer_and_complex_weights():
    class Net(nn.Linear):
        def __init__(self): super().__init__(8, 1); self.phase = nn.Parameter(torch.ones(1, dtype=torch.cfloat))
        def forward(self, x): return super().forward(x)*self.phase.abs()
    def trained(prepare, step):
        learn = prepare(make(Net, opt_func=SGD, splitter=lambda m: [m.weight, m.phase]))
        other = torch.optim.SGD([learn.model.bias], .1)
        learn.fit(1, cbs=at('before_step', lambda o: (step(o, other), other.zero_grad()), 20))
        return learn.model.state_dict()
    torch.testing.assert_close(trained(lambda o: o.to_fp16(init_scale=np.float32(64)), lambda o, opt: o.scaler.step(opt)),
                               trained(lambda o: o, lambda o, opt: opt.step()), rtol=0, atol=1e-3)


def test_torchscript(silent):
    learn, eager = make(lambda: torch.jit.script(mlp()), wd=0.), make(wd=0.)
    for mode in 'fp16', 'bf16':
        learn.to_fp16(amp_mode=mode).fit(2); eager.to_fp16(amp_mode=mode).fit(2)
        assert_same(learn.model.state_dict(), eager.model.state_dict())
        assert learn.amp_report().check == 'safe'
