"Training against references: a hand-written `torch.amp` loop, and fp32"
import pytest
from fastai.basics import SGD
from fastai.callback.all import GradientAccumulation, GradientClip
from helpers import *
from torch.utils._python_dispatch import TorchDispatchMode

from fastamp import demo


@pytest.mark.parametrize('accumulate', [1, 3])
def test_follows_a_torch_amp_loop_with_clipping(mode, device, accumulate):
    def model(): return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    options = dict(init_scale=2.**19, growth_interval=4)
    learn = make(model, n=36, device=device, wd=.1, wd_bn_bias=True).to_fp16(amp_mode=mode, **options)
    net = copy.deepcopy(learn.model)
    learn.fit(1, cbs=[GradientClip(.3), GradientAccumulation(16*accumulate)])

    opt = torch.optim.AdamW(net.parameters(), 1e-2, betas=(.9, .99), eps=1e-5, weight_decay=.1)
    scaler, scales, norms = torch.amp.GradScaler(device, enabled=mode == 'fp16', **options), [], []
    for i, (x, y) in enumerate(learn.dls.train, 1):
        with torch.autocast(device, DTYPES[mode]): loss = nn.functional.mse_loss(net(x.to(device)).float(), y.to(device))
        scaler.scale(loss/accumulate).backward()
        if i % accumulate: continue
        scaler.unscale_(opt)
        if (norm := nn.utils.clip_grad_norm_(net.parameters(), .3)).isfinite(): scales.append(scaler.get_scale()); norms.append(norm)
        scaler.step(opt); scaler.update(); opt.zero_grad()
    assert max(norms) > .3 and (mode == 'bf16' or 0 < learn.amp_report().skipped == 36//accumulate - len(scales))
    assert learn.mixed_precision.scales == scales
    torch.testing.assert_close(learn.model.state_dict(), net.state_dict(), rtol=0, atol=torch.finfo(DTYPES[mode]).eps/2)


def test_clipping_sees_unscaled_gradients(mode, device):
    def first_step(learn):
        learn.fit(1, cbs=GradientClip(100.))
        return learn.model[3].weight
    exact, ours = make(n=1, opt_func=SGD, lr=.1, device=device), make(n=1, opt_func=SGD, lr=.1, device=device).to_fp16(amp_mode=mode, init_scale=1024)
    torch.testing.assert_close(first_step(ours), first_step(exact), atol=2e-3, rtol=0)


def test_reaches_fp32s_accuracy_on_the_digits(device):
    def accuracy(method):
        learn = getattr(quiet(demo.digits_learner(width=12)), method)()
        learn.fit_one_cycle(5, 2e-2)
        return learn.final_record[-1]
    exact = accuracy('to_fp32')
    assert exact > .96 and accuracy('to_fp16') > exact - .015 and accuracy('to_bf16') > exact - .015


def test_demo(capsys, device, monkeypatch):
    steps, fused = [], torch._fused_adamw_
    monkeypatch.setattr(torch, '_fused_adamw_', lambda params, *args, **kwargs: (steps.append(params[0].device.type), fused(params, *args, **kwargs)))
    demo.main(['--epochs', '1', '--device', device])
    rows = [line.split() for line in capsys.readouterr().out.split('Handwritten digits')[1].splitlines()[2:5]]
    assert [r[0] for r in rows] == ['fp32', 'bf16', 'fp16'] and float(rows[1][4]) < .6*float(rows[0][4])
    assert all(r[6:] == ['channels_last', 'safe'] and float(r[1][:-1]) > 50 for r in rows[1:]) and set(steps) == {device}


def test_one_read_from_the_device_a_step(mode, device, monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default): reads.append(func)
            return func(*args, **(kwargs or {}))
    learn = spoil(make(device=device, target=lambda y: y*300).to_fp16(amp_mode=mode, check=False, init_scale=2**10), 3)
    learn.remove_cb(learn.recorder)
    monkeypatch.setattr(torch.Tensor, 'tolist', lambda t: (reads.append('tolist'), tolist(t))[1])
    with caught(), Reads(): learn.fit(1)
    assert reads == ['tolist']*6 and learn.amp_report().skipped > (mode == 'fp16')


def test_a_users_outer_autocast_does_not_freeze_the_weights():
    inside, outside = make().to_bf16(), make().to_bf16()
    with torch.autocast('cpu', enabled=False): inside.fit(2)
    outside.fit(2)
    assert_same(state(inside), state(outside))
