"Channels-last is safe"
import fastai.callback.channelslast
import pytest
from fastai.basics import SGD
from fastai.layers import Flatten, ResizeBatch, View
from helpers import *

from fastamp import *


@contextmanager
def layouts_of(module):
    "For each output of `module`, whether it is channels-last"
    seen = []
    with module.register_forward_hook(lambda m, x, y: seen.append(y.stride(1) == 1 and not y.is_contiguous())): yield seen


@pytest.mark.parametrize('layer', [Flatten(), View(16, -1), ResizeBatch(-1)], ids=type)
def test_fastais_view_layers(layer, device, silent):
    def new(): return make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), copy.deepcopy(layer), nn.Linear(64, 1)), shape=(3, 6, 6), device=device)
    learn, plain = new(), new()
    with layouts_of(learn.model[0]) as seen: learn.fit(2, cbs=ChannelsLast())
    plain.fit(2)
    assert seen == [True]*16 and learn.amp_report().layout == 'channels_last'
    torch.testing.assert_close(learn.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)


def test_3d(mode, device, silent):
    learn = make(lambda: nn.Sequential(nn.Conv3d(2, 4, 3), Flatten(), nn.Linear(32, 1)), shape=(2, 4, 4, 4), device=device)
    before = learn.validate()[0]
    with layouts_of(learn.model[0]) as seen: learn.to_channels_last(amp_mode=mode, check=False).fit(8)
    assert set(seen) == {True} and learn.final_record[0] < before/2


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
    assert learn.amp_report().check == 'safe'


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
    assert len(warned) == 1 and 'contiguous layout' in warned[0]
    assert_same(state(ours), state(plain))


def test_a_loss_may_view_the_prediction(silent):
    learn = make(lambda: nn.Conv2d(3, 4, 3), shape=(3, 6, 6), loss=lambda p, y: (p.view(16, -1).mean(1, keepdim=True) - y).square().mean())
    learn.to_channels_last().fit(1)
    assert learn.amp_report().layout == 'channels_last' and learn.amp_report().check == 'safe'


@pytest.mark.parametrize('channels', [2, 64], ids=['small weights', 'large weights'])
@pytest.mark.parametrize('conv', [nn.Conv2d, nn.ConvTranspose2d, lambda *args: nn.utils.parametrizations.weight_norm(nn.Conv2d(*args)),
                                  lambda *args: torch.jit.script(nn.Conv2d(*args))], ids=['plain', 'transposed', 'normalised', 'scripted'])
def test_weights_and_gradients_keep_their_strides(conv, channels, mode, device, silent):
    def flatten_all(learn):
        weights = [*learn.model.parameters()]
        assert len(nn.utils.parameters_to_vector(weights)) == len(nn.utils.parameters_to_vector(p.grad for p in weights))
    def new():
        def model(): return nn.Sequential(nn.Conv2d(3, channels, 1), conv(channels, channels, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), Flatten(), nn.Linear(channels, 1))
        return make(model, shape=(3, 6, 6), bs=4, device=device, opt_func=SGD, cbs=at('before_step', flatten_all))
    learn, plain = new().to_channels_last(mode, check=False), new().to_fp16(amp_mode=mode, check=False)
    with layouts_of(learn.model[2]) as seen: learn.fit(1)
    plain.fit(1)
    assert set(seen) == {True} and all(t.is_contiguous() for t in learn.model.state_dict().values())
    torch.testing.assert_close(learn.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-3)


def test_a_view_after_the_step_does_not_repeat_it(mode):
    learn, outputs = make(cnn).to_channels_last(amp_mode=mode, init_scale=256), []
    learn.model[0].register_forward_hook(lambda m, x, y: outputs.append(y))
    with pytest.warns(UserWarning, match='reshape'): learn.fit(1, cbs=at('after_step', lambda o: outputs[-1].view(-1)))
    (plain := make(cnn).to_fp16(amp_mode=mode, init_scale=256)).fit(1)
    assert learn.amp_report().steps == learn.opt.state[learn.model[0].weight]['step'] == 6
    torch.testing.assert_close(learn.model[5].weight, plain.model[5].weight, rtol=0, atol=5e-3)


def test_a_callback_meets_ordinary_convolutions():
    learn, seen = make(cnn).to_channels_last('bf16'), set()
    events = 'before_batch after_pred after_loss before_backward after_backward before_step after_step after_batch'.split()
    learn.fit(1, cbs=[at(event, lambda o: seen.add(type(o.model[0]))) for event in events])
    assert seen == {nn.Conv2d}


def test_a_view_that_fails_in_both_layouts_is_the_users_error(silent):
    learn = make(cnn, cbs=at('after_pred', lambda o: o.x.transpose(1, 2).view(-1))).to_channels_last('bf16')
    with pytest.raises(RuntimeError, match='view size'): learn.fit(1)
    learn.remove_cb(learn.callback).fit(1)
    assert learn.amp_report().layout == 'channels_last'


def test_to_contiguous_undoes_fastais_own_callback():
    learn = make(cnn, cbs=fastai.callback.channelslast.ChannelsLast())
    learn.fit(1)
    assert learn.amp_report().layout == 'channels_last' and learn.to_contiguous().model[0].weight.is_contiguous()


def test_the_model_can_still_be_scripted():
    learn = make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), Flatten(), nn.Linear(64, 1)), shape=(3, 6, 6)).to_channels_last()
    learn.fit(1)
    x = learn.dls.valid[0][0]
    torch.testing.assert_close(torch.jit.script(learn.model)(x), learn.model(x))
