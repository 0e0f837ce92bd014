"`amp_report`, and the columns of `log=True`"
import json, pickle
from importlib.metadata import version

import pytest
from fastai.callback.all import CancelValidException, CSVLogger, SaveModelCallback
from helpers import *
from sick import *

from fastamp import *
from fastamp.train.state import state_of


def test_it_tells_what_ran_and_not_what_was_asked(mode):
    learn = make(cnn).to_channels_last(amp_mode=mode, keep_fp32='5', init_scale=256)
    learn.validate()
    assert learn.amp_report().hyperparameters() == dict(steps=0, skipped_steps=0) and 'not trained yet' in repr(learn.amp_report())
    learn.fit(2, cbs=SaveModelCallback())
    report = learn.to_contiguous(to_fp32=True).amp_report()
    assert (report.amp_mode, report.layout, report.steps, report.skipped, list(report.keep_fp32), report.check) == (mode, 'channels_last', 12, 0, ['5'], 'safe')
    assert report.kernels in ('native', 'widened') and 'CPU' in report.device
    flat = json.loads(json.dumps(report.hyperparameters()))
    assert (flat['mixed_precision_training'], flat['amp_mode']) == ('Native AMP', mode) and all(isinstance(v, (str, int, float)) for v in flat.values())
    learn.save('m')
    assert make(cnn).load('m').amp_report().hyperparameters() == flat
    learn.fit(1)
    assert (learn.amp_report().amp_mode, learn.amp_report().steps) == ('fp32', 18)
    assert not {'mixed_precision_training', 'amp_mode'} & set(learn.amp_report().hyperparameters())


def test_a_callback_given_to_one_fit():
    learn = make()
    learn.fit(1, cbs=MixedPrecision('bf16'))
    assert learn.amp_report().amp_mode == 'bf16'


def test_a_learner_that_never_used_fastamp():
    learn = make()
    learn.fit(1)
    report = learn.amp_report()
    assert (report.amp_mode, report.steps, report.check) == ('fp32', 6, None) and 'amp_state' not in vars(learn)
    assert report.plot().texts[0].get_text() == 'no mixed precision steps yet'


def test_names_stay_text():
    learn = make()
    learn.model.add_module('<b>_x_|[a](b)', nn.Identity())
    learn.to_bf16(keep_fp32=nn.Identity).fit(1)
    report = learn.amp_report()
    assert r'&lt;b&gt;\_x\_\|\[a\](b)' in report.to_markdown() and '&lt;b&gt;_x_' in report._repr_html_() and '<b>_x_|[a](b)' in repr(report)


def test_plots():
    learn = spoil(loud().to_fp16(), 3)
    activations, gradients = learn.check_amp(verbose=False).plot()
    assert [t.get_text() for t in gradients.get_xticklabels()] == ['0', '1', '2', '3'] and max(max(line.get_ydata()) for line in activations.lines[:2]) > 65504
    with caught(): learn.fit(1)
    lines = {line.get_label(): line for line in learn.amp_report().plot().lines}
    assert list(lines['repair or fallback'].get_xdata()) == [0, 0] and 3 in lines[f'skipped ({learn.amp_report().skipped})'].get_xdata()


def test_the_record_stays_small():
    learn = make().to_fp16()
    learn.fit(1)
    count_step = state_of(learn).count_step
    for i in range(1_000_000): count_step('fp16', 2.**(i % 7), i % 3 == 0)
    assert len(pickle.dumps(learn.amp_state)) < 30_000


@pytest.mark.parametrize('validate', [True, False])
def test_log_columns(mode, validate):
    learn = spoil(make(metrics=nn.functional.l1_loss).to_fp16(amp_mode=mode, log=True, init_scale=256), 1)
    def before_validate(cb):
        if not validate: raise CancelValidException
    with caught(): learn.fit(2, cbs=[logger := CSVLogger(), Callback(before_validate=before_validate)])
    log = learn.add_cb(logger).csv_logger.read_log()
    assert list(log) == ['epoch', 'train_loss', 'valid_loss', 'l1_loss', 'loss_scale', 'skipped', 'time']
    assert list(log.skipped) == [1, 1] and list(log.loss_scale) == [256 if mode == 'fp16' else 1]*2
    assert len(learn.remove_cb(logger).validate()) == 2


def test_weights_from_elsewhere_are_not_described_as_ours():
    other, learn = make(), loud().to_fp16()
    other.fit(1); other.save('plain')
    with caught(): learn.fit(1)
    assert 'amp_mode' not in learn.load('plain').amp_report().hyperparameters()
    learn.fit(1)
    assert learn.amp_report().keep_fp32 == {}


def test_it_tells_the_whole_run():
    learn = make(lambda: nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 1)))
    learn.fit(1); learn.to_fp16().fit(2); learn.to_bf16(lean=True).fit(1)
    report = learn.amp_report()
    assert (report.modes, report.weights, report.optimizer) == (dict(fp32=6, fp16=12, bf16=6), 'bf16 plus 8 bits, fp32', '8-bit, fp32')
    assert report.versions == dict(fastamp=version('fastamp'), torch=torch.__version__, fastai=version('fastai'))
    assert all(text in report.to_markdown() for text in ('6 fp32, 12 fp16, 6 bf16', report.weights, report.optimizer, f"fastai {version('fastai')}"))
    assert report.hyperparameters()['steps_by_mode'] == '6 fp32, 12 fp16, 6 bf16'


def test_a_stored_run_that_lost_its_updates_is_not_safe():
    learn = make().to_bf16()
    learn.fit(1)
    learn.amp_state['lost'] = 5.  # As release 0.2 counted for 16-bit weights
    assert make().load(learn.save('m').stem).amp_report().check.startswith('unsafe')


def test_it_names_all_that_runs_in_fp32():
    class Gated(nn.Module):
        def __init__(self): super().__init__(); self.gate, self.head = nn.Sigmoid(), nn.Linear(8, 1)
        def forward(self, x): return self.head(self.gate(x))
    learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), Gated())).to_bf16()
    with outputs_of(learn.model[1]) as inner, outputs_of(learn.model[2].gate) as gate: learn.fit(1)
    assert (inner[-1], gate[-1], list(learn.amp_report().keep_fp32)) == (torch.bfloat16, torch.float32, ['2.gate'])
