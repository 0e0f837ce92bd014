"Checkpoints, exports and copies"
import subprocess, sys
from functools import partial
from pathlib import Path

import pytest
from fastai.basics import Adam, Flatten, OptimWrapper, load_learner, ranger
from fastai.callback.all import SaveModelCallback
from fixtures.write import learner as small_learner, rows
from helpers import *

FIXTURES = Path(__file__).parent/'fixtures'


def large(**kwargs): return make(target=lambda y: 300 + y, **kwargs)


@pytest.mark.parametrize('load_first', [True, False])
@pytest.mark.parametrize('opt_func', [Adam, ranger, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_resumes_bit_for_bit(mode, load_first, opt_func, device):
    def new(): return large(opt_func=opt_func, device=device)
    def amp(learn): return learn.to_fp16(amp_mode=mode, growth_interval=4)
    whole = amp(new())
    whole.fit(1); whole.save('half'); whole.fit(3)
    resumed = amp(new().load('half')) if load_first else amp(new()).load('half')
    resumed.fit(3)
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.amp_state == whole.amp_state and (mode == 'bf16' or len(set(whole.mixed_precision.scales)) > 1)


def test_a_checkpoint_from_the_middle_of_a_fit():
    whole = large().to_fp16(growth_interval=4)
    whole.fit(3, cbs=SaveModelCallback(every_epoch=True, with_opt=True))
    resumed = large().to_fp16(growth_interval=4).load('model_0')
    resumed.fit(2)
    assert_same(state(resumed), state(whole))


def test_we_open_fastais_and_the_other_modes(silent):
    learn = make()
    learn.fit(1)
    assert set(torch.load(learn.save('plain'), weights_only=False)['opt']) == {'state', 'hypers'} and 'amp_state' not in vars(learn)
    for name, method, saved in ('plain', 'to_fp16', 'fp16'), ('fp16', 'to_bf16', 'bf16'), ('bf16', 'to_fp16', 'end'):
        before, learn = state(learn), getattr(make(seed=1), method)().load(name)
        assert_same(state(learn), before)
        learn.fit(1); learn.save(saved)
    assert learn.amp_report().steps == 18


def test_a_newer_format():
    learn = make().to_fp16()
    learn.fit(1)
    saved = torch.load(path := learn.save('m'), weights_only=False)
    saved['opt']['fastamp'] = dict(version=99)
    torch.save(saved, path)
    with pytest.warns(UserWarning, match='newer fastamp, in format version 99.*Upgrade'): other = make().to_fp16().load('m')
    assert_same(state(other), state(learn))
    other.fit(1)
    assert other.amp_report().steps == 6


def test_plain_fastai_opens_our_files():
    learn = small_learner()
    learn.to_channels_last(keep_fp32=nn.BatchNorm1d, log=True).to_fast('fp16', True, False, False).fit(1)
    learn.save('m'); learn.export()
    torch.save(learn.to_fp32().predict(rows()[0])[2].as_subclass(torch.Tensor), 'expected.pt')
    torch.save(rows()[0], 'row.pt')
    script = '''
import sys, warnings
sys.modules['fastamp'] = None
from fastai.basics import *
learn = load_learner('export.pkl')
assert torch.equal(learn.predict(torch.load('row.pt'))[2], torch.load('expected.pt'))
warnings.filterwarnings('error', '.*optimizer')
assert learn.load('m').opt.state_dict()['state'][-1]['step'] > 0 and learn.amp_state['steps'] > 0'''
    subprocess.run([sys.executable, '-c', script], check=True)


@pytest.mark.parametrize('fitted', [False, True])
def test_export_and_deepcopy(mode, fitted):
    def new():
        set_seed(0)
        items = list(zip(torch.randn(32, 3, 6, 6), torch.randn(32, 1) + 300))
        model = nn.Sequential(nn.Conv2d(3, 4, 3), Flatten(), nn.Linear(64, 1))
        return quiet(Learner(DataLoaders.from_dsets(items, items, bs=8, shuffle=False, num_workers=0), model, nn.MSELoss()))
    learn = new().to_channels_last(amp_mode=mode, keep_fp32='2')
    learn.dls.new_empty = partial(copy.copy, learn.dls)  # Plain lists cannot make an empty copy of themselves.
    if fitted: learn.fit(1)
    with no_trace(learn): learn.export()
    assert b'fastamp' not in Path('export.pkl').read_bytes()
    loaded, twin = load_learner('export.pkl'), copy.deepcopy(learn)
    assert dtype_in_fit(copy.deepcopy(loaded)) == torch.float32 and loaded.model[0].weight.is_contiguous()
    assert loaded.to_fp16().amp_state == learn.amp_state
    learn.fit(1); twin.fit(1)
    assert_same(state(twin), state(learn))


def test_a_failed_export_loses_nothing():
    learn = small_learner().to_fp16()
    learn.fit(1)
    learn.unpicklable = (i for i in ())
    before = dict(vars(learn))
    with pytest.raises(TypeError): learn.export()
    assert all(vars(learn)[k] is v for k, v in before.items())


@pytest.mark.parametrize('version', [1, 2, 3, 4, 5])
def test_files_from_each_format_version(version):
    expected = torch.load(FIXTURES/f'v{version}-expected.pt')
    for learn in small_learner().load(FIXTURES/f'v{version}-checkpoint'), quiet(load_learner(FIXTURES/f'v{version}-export.pkl')):
        report = learn.amp_report()
        assert (report.amp_mode, report.steps, report.skipped, report.loss_scale, list(report.keep_fp32)) == expected['report']
        torch.testing.assert_close(learn.get_preds(dl=learn.dls.test_dl(rows()))[0], expected['predictions'])
    learn = small_learner().load(FIXTURES/f'v{version}-checkpoint').to_fp16()
    assert learn.amp_state['version'] == 5 and learn.amp_report().check == 'safe with 1 module in fp32'
    learn.fit(1)
    assert learn.mixed_precision.scales[0] == report.loss_scale and learn.amp_report().keep_fp32 == report.keep_fp32
    assert learn.opt.state_dict()['state'][-1]['step'] == learn.amp_report().steps - learn.amp_report().skipped


def test_a_choice_of_fp32_layers_is_stored_until_the_next():
    def kept(learn):
        with outputs_of(learn.model[0]) as first, outputs_of(learn.model[3]) as last: learn.get_preds(dl=[(torch.ones(4, 2),)])
        return [name for name, seen in zip('03', (first, last)) if seen[-1] is torch.float32]
    learn = small_learner().to_bf16(keep_fp32='0', check=False)
    learn.fit(1); learn.save('first'); learn.export()
    for other in small_learner().load('first'), quiet(load_learner('export.pkl')), learn.to_fp32():
        assert kept(other.to_bf16(check=False)) == kept(other.to_fp16(check=False).to_channels_last(fused=False)) == ['0']
        assert kept(other.to_bf16(keep_fp32='3', check=False)) == kept(other.to_bf16(check=False)) == ['3']
        assert kept(other.to_bf16(keep_fp32=[], check=False)) == kept(other.to_bf16(check=False)) == []
    assert kept(small_learner().to_bf16(keep_fp32='3').load('first').to_bf16(check=False)) == ['3']
    (unfitted := small_learner()).to_bf16(keep_fp32='3').save('second')
    assert kept(small_learner().to_bf16(check=False).load('second')) == ['3'] and unfitted.opt is None
