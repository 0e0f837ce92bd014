"Channels-last is safe"
import pytest
from fastai.layers import Flatten, ResizeBatch, View
from helpers import *

from fastamp import *


def is_last(weight): return weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()


@pytest.mark.parametrize('layer', [Flatten(), View(16, -1), ResizeBatch(-1)], ids=type)
def test_fastais_view_layers(layer, device, silent):
    def new(): return make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), copy.deepcopy(layer), nn.Linear(64, 1)), shape=(3, 6, 6), device=device)
    learn, plain = new(), new()
    learn.fit(1, cbs=ChannelsLast())
    learn.fit(1)  # The layout has stayed, without the callback.
    plain.fit(2)
    assert is_last(learn.model[0].weight) and learn.amp_report().layout == 'channels_last'
    torch.testing.assert_close(learn.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)


def test_3d(mode, device, silent):
    learn = make(lambda: nn.Sequential(nn.Conv3d(2, 4, 3), Flatten(), nn.Linear(32, 1)), shape=(2, 4, 4, 4), device=device)
    before = learn.validate()[0]
    learn.to_channels_last(amp_mode=mode).fit(8)
    assert learn.model[0].weight.is_contiguous(memory_format=torch.channels_last_3d) and learn.final_record[0] < before/2


class OwnView(nn.Module):
    def forward(self, x): return x.view(len(x), -1)


@pytest.mark.parametrize('mode', ['fp16', 'bf16', None])
def test_a_models_own_view_goes_back_to_contiguous(mode):
    def new(): return make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), OwnView(), nn.Linear(64, 1)), shape=(3, 6, 6))
    learn, plain = new().add_cb(ChannelsLast(mode)), new().add_cbs([MixedPrecision(mode)] if mode else [])
    with caught() as warned: learn.fit(1); learn.fit(1)
    plain.fit(2)
    assert len(warned) == 1 and '.reshape' in warned[0] and learn.amp_report().layout == 'contiguous'
    assert_same(state(learn), state(plain))
    assert learn.amp_report().check == (mode and 'safe')


def test_a_view_in_amp_ctx_gets_advice_that_works():
    learn = make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), OwnView(), nn.Linear(64, 1)), shape=(3, 6, 6)).to_channels_last('bf16')
    x = learn.dls.train[0][0]
    with no_trace(learn), pytest.raises(RuntimeError, match='to_contiguous'), learn.amp_ctx(): learn.model(x)
    with learn.to_contiguous().amp_ctx(): assert learn.model(x).dtype is torch.bfloat16


@pytest.mark.parametrize('flatten', [OwnView, nn.Flatten], ids=['in the model', 'in the callback'])
def test_a_fit_backs_out_with_a_second_pass_in_amp_ctx(flatten):
    def second_pass(learn):
        with torch.no_grad(), learn.amp_ctx(): learn.model[0](*learn.xb).view(16, -1)
    def new(): return make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), flatten(), nn.Linear(64, 1)), shape=(3, 6, 6), cbs=at('after_loss', second_pass))
    with caught() as warned: (ours := new().to_channels_last('bf16')).fit(1)
    (plain := new().to_bf16()).fit(1)
    assert len(warned) == 1 and 'contiguous layout' in warned[0] and 'cut short' not in warned[0]
    assert_same(state(ours), state(plain))


def test_a_loss_may_view_the_prediction(silent):
    learn = make(lambda: nn.Conv2d(3, 4, 3), shape=(3, 6, 6), loss=lambda p, y: (p.view(16, -1).mean(1, keepdim=True) - y).square().mean())
    learn.to_channels_last().fit(1)
    assert is_last(learn.model.weight) and learn.amp_report().check == 'safe'


def test_saved_weights_are_contiguous():
    learn = make(cnn).to_channels_last()
    learn.fit(1)
    assert all(t.is_contiguous() for t in torch.load(learn.save('m', with_opt=False)).values()) and is_last(learn.model[0].weight)


def test_a_view_after_the_step_does_not_repeat_it(mode):
    learn = make(cnn).to_channels_last(amp_mode=mode, init_scale=256)
    with pytest.warns(UserWarning, match='reshape'): learn.fit(1, cbs=at('after_step', lambda o: nn.utils.parameters_to_vector(o.model.parameters())))
    assert learn.amp_report().steps == 6


def test_the_model_can_still_be_scripted():
    learn = make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), Flatten(), nn.Linear(64, 1)), shape=(3, 6, 6)).to_channels_last()
    learn.fit(1)
    x = learn.dls.valid[0][0]
    torch.testing.assert_close(torch.jit.script(learn.model)(x), learn.model(x))
