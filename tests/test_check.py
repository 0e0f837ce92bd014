"`keep_fp32` and `check_amp`"
import math, pickle

import pytest
from fastai.callback.all import ActivationStats, CSVLogger, MixUp
from helpers import *
from sick import *

from fastamp.utils.memory import peak_bytes


@pytest.mark.parametrize('keep, expected', [(lambda m: m[3], [3]), (lambda m: nn.Linear, [0, 3]), (lambda m: '0', [0]), (lambda m: '[12]', [1, 2]),
                                            (lambda m: ['0', m[3]], [0, 3]), (lambda m: m, [0, 3])])
def test_keep_fp32(mode, keep, expected, device):
    learn = make(device=device)
    keys = list(learn.model.state_dict())
    learn.to_channels_last(amp_mode=mode, keep_fp32=keep(learn.model))
    for i in 0, 3:
        with outputs_of(learn.model[i]) as seen: learn.fit(1)
        assert set(seen) == {torch.float32 if i in expected else DTYPES[mode]}
    assert list(pickle.loads(pickle.dumps(learn.model)).state_dict()) == keys


def test_keeping_everything_is_fp32_exactly(mode):
    ours, exact = make().to_fp16(amp_mode=mode, keep_fp32='*', fused=False), make()
    ours.fit(2); exact.fit(2)
    assert_same(state(ours), state(exact))


def findings(result): return [(f.kind, f.module) for f in result.findings]


@pytest.mark.parametrize('gain, text', [(1e5, 'past fp16'), (1e4, 'close to fp16')])
def test_overflow(gain, text, device):
    learn = loud(gain, device=device)
    result = learn.check_amp(verbose=False)
    assert not result and findings(result) == [('overflow', '0')] and text in result.keep_fp32['0']
    assert learn.check_amp('bf16', verbose=False) and learn.to_fp16(keep_fp32=list(result.keep_fp32)).check_amp(verbose=False)


class RMSNorm(nn.Module):
    def forward(self, x): return x*(x*x).mean(-1, keepdim=True).rsqrt()

class Attention(nn.Module):
    def __init__(self, gain=1., fill=None):
        super().__init__()
        self.q, self.gain, self.fill = nn.Linear(8, 8), gain, fill
    def forward(self, x):
        q = self.q(x)
        scores = (q*self.gain) @ (q*self.gain).T
        if self.fill: scores = scores.masked_fill(torch.eye(len(x), dtype=torch.bool), self.fill(scores.dtype))
        return scores.softmax(-1) @ x

class Amplified(nn.Module):
    def __init__(self): super().__init__(); self.a, self.norm, self.b = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)
    def forward(self, x): return self.b(self.norm(self.a(x)*300*300))


def around(*layers): return make(lambda: nn.Sequential(nn.Linear(8, 8), *layers, nn.Linear(8, 1)))


@pytest.mark.parametrize('new, expected', [
    (lambda: around(Scale(1000), RMSNorm()), ('overflow', '2')), (lambda: around(Attention(1000)), ('overflow', '1')),
    (lambda: around(Attention(fill=lambda dtype: -1e9)), ('unsupported', '1')), (lambda: make(Amplified), ('overflow', 'a'))])
def test_faults_in_a_modules_own_code(new, expected):
    result = (learn := new()).check_amp(verbose=False)
    assert findings(result) == [expected] and learn.to_fp16(keep_fp32=list(result.keep_fp32)).check_amp(verbose=False)


@pytest.mark.parametrize('fill', [lambda dtype: -math.inf, lambda dtype: torch.finfo(dtype).min])
def test_masks_are_no_alarm(mode, fill): assert around(Attention(fill=fill), nn.Dropout(.5), nn.ReLU(inplace=True)).check_amp(mode)


@pytest.mark.parametrize('backward', [False, True])
@pytest.mark.parametrize('wrong', WRONG)
def test_a_wrong_kernel(mode, wrong, backward):
    with broken_convolutions(wrong, backward): result = make(cnn).check_amp(mode, verbose=False)
    assert set(result.keep_fp32) == {'0', '3'} and result.findings[0].kind == ('gradient' if backward and wrong == 'nan' else 'kernel')


def test_rounding_is_not_called_a_wrong_kernel():
    class Embed(nn.Module):
        def forward(self, x): return torch.sin(x*1000)
    assert findings(around(Embed()).check_amp('bf16', verbose=False)) == [('magnified', '0')]


def test_gradients_that_underflow_at_the_best_scale():
    learn = around(Scale(backward=1e-15))
    assert findings(result := learn.check_amp(verbose=False))[0] == ('gradient', '0') and 'underflows' in repr(result)
    assert learn.check_amp('bf16', verbose=False)
    assert make(loss=lambda p, y: (p - y).square().mean()*1e-13).check_amp(verbose=False)  # A higher scale cures this one.


def test_gradients_that_no_scale_makes_finite():
    class Norm(nn.Module):
        def forward(self, x): return x + (x*0 + 1e-9).sqrt()
    result = around(Norm()).check_amp(verbose=False)
    assert findings(result) == [('gradient', '1')] and 'at no loss scale' in result.keep_fp32['1']


def test_layers_that_start_at_zero_are_no_alarm(mode):
    learn = make()
    nn.init.zeros_(learn.model[3].weight)
    assert learn.check_amp(mode, verbose=False)


def test_a_coarse_output():
    learn = make(target=lambda y: 2000 + 20*y)
    assert findings(learn.check_amp('bf16', verbose=False)) == [('coarse', '3')]
    assert learn.check_amp('fp16', verbose=False) and make(target=lambda y: 2000 + 1000*y).check_amp('bf16', verbose=False)


class Log(nn.Module):
    def forward(self, x): return x.log()

def bad_weight():
    learn = make()
    learn.model[3].weight.data[0, 0] = math.nan
    return learn


@pytest.mark.parametrize('new, text', [
    (lambda: spoil(loud(), 0), 'in the input'), (lambda: spoil(make(), 0, part=1), 'in the target'), (bad_weight, 'weight `3.weight`'),
    (lambda: around(Log()), 'from `1`'), (lambda: make(loss=lambda p, y: p.log().mean()), 'from the loss'),
    (lambda: make(loss=lambda p, y: (p*0).sqrt().mean()), 'is a gradient')])
def test_faults_that_fp32_has_too(mode, new, text):
    result = new().check_amp(mode, verbose=False)
    assert not result and [f.kind for f in result.findings] == ['fp32'] and text in result.findings[0].reason and not result.keep_fp32


def test_a_models_own_error_is_raised():
    learn = around(nn.Linear(3, 8))
    with no_trace(learn), pytest.raises(RuntimeError, match='shapes cannot be multiplied'): learn.check_amp()


def test_output(capsys):
    result = loud().check_amp(verbose=False)
    assert capsys.readouterr() == ('', '')
    loud().check_amp()
    assert capsys.readouterr().out == repr(result) + '\n' and "keep_fp32=['0']" in repr(result) and '<td' in result._repr_html_()
    assert make().to_bf16().check_amp().amp_mode == 'bf16'


@pytest.mark.parametrize('fitted', [False, True])
def test_no_trace(mode, fitted, tmp_path):
    def run(check):
        learn = shuffled(cbs=[MixUp(), CSVLogger(), ActivationStats(with_hist=False)]).to_channels_last(amp_mode=mode, check=check)
        if fitted: learn.fit(1)
        if check:
            seen = []
            learn.add_cb(logger := at('before_batch', seen.append, 60))
            with no_trace(learn): assert learn.check_amp(verbose=False)
            assert not seen and (tmp_path/'history.csv').exists() == fitted
            learn.remove_cb(logger)
        learn.fit(1)
        return state(learn), len(learn.activation_stats.stats)
    assert_same(run(check=True), run(check=False))


def test_memory_stays_near_a_16_bit_steps(mode):
    def model():
        return nn.Sequential(*[nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(12)],
                             nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1))
    learn, cpu = make(model, n=1, shape=(8, 32, 32)).to_fp16(amp_mode=mode, check=False), torch.device('cpu')
    check, step = peak_bytes(cpu, lambda: learn.check_amp(verbose=False)), peak_bytes(cpu, lambda: learn.fit(1))
    assert check < 1.2*step and check < .8*peak_bytes(cpu, lambda: learn.to_fp32().fit(1))


class Block(nn.Module):
    "A linear layer, and then some code of the block's own"
    def __init__(self, code): super().__init__(); self.fc, self.code = nn.Linear(8, 8), code
    def forward(self, x): return self.code(self.fc(x))


@pytest.mark.parametrize('gain', [300, 30_000/4])
def test_an_inline_overflow_that_leaves_the_loss_finite(gain):
    assert findings(around(Block(lambda x: RMSNorm.forward(None, x*gain)), nn.Linear(8, 8)).check_amp(verbose=False)) == [('overflow', '1.fc')]


def test_an_overflow_that_only_saturates_a_tanh_is_no_alarm():
    assert around(Block(lambda x: (x := x*100)*(1 + (.8*(x + .045*x**3)).tanh())/200)).check_amp(verbose=False)


def test_many_faulty_blocks_are_found_in_one_pass():
    learn, passes = around(*[Block(lambda x: x + nn.functional.normalize(x*0, dim=1)) for _ in range(40)]), []
    learn.model.register_forward_pre_hook(lambda *_: passes.append(1))
    for block in learn.model[1:-1]: nn.init.orthogonal_(block.fc.weight)
    assert len(learn.check_amp(verbose=False).keep_fp32) == 40 and len(passes) == 2


@pytest.mark.parametrize('wrong', WRONG)
def test_a_wrong_kernel_in_a_layer_with_a_child(wrong):
    class ConvAct(nn.Conv2d):
        def __init__(self): super().__init__(3, 4, 3); self.act = nn.Tanh()
        def forward(self, x): return self.act(super().forward(x))
    learn = make(lambda: nn.Sequential(ConvAct(), nn.Flatten(), nn.Linear(64, 1)), shape=(3, 6, 6))
    with broken_convolutions(wrong): assert findings(learn.check_amp()) == [('kernel', '0')]


def test_keeping_a_container_or_attentions_projection():
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.layers, self.attn = nn.ModuleList([nn.Linear(8, 8)]), nn.MultiheadAttention(8, 1)
        def forward(self, x): return self.attn(x := self.layers[0](x), x, x)[0][:, :1]
    learn, exact = make(Net).to_fp16(keep_fp32=['layers', 'attn.out_proj']), make(Net)
    assert learn.validate() == exact.validate()


class Leaf(nn.Module):
    def __init__(self, code): super().__init__(); self.code, self.generator = code, torch.Generator()
    def forward(self, x): return self.code(self, x)


@pytest.mark.parametrize('layers', [
    lambda: [Leaf(lambda m, x: x*random.uniform(.1, 9))], lambda: [Leaf(lambda m, x: x*torch.from_numpy(np.random.rand(8) > .5))],
    lambda: [Leaf(lambda m, x: x + torch.randn(x.shape, dtype=x.dtype, generator=m.generator))],
    lambda: [Leaf(lambda m, x: x.masked_fill(torch.arange(8) > 5, torch.finfo(x.dtype).min)), nn.Softmax(1)],
    lambda: [Leaf(lambda m, x: torch.vmap(torch.tanh)(x))], lambda: [Block(torch.vmap(torch.tanh))]])
def test_unusual_layers_are_no_alarm(mode, layers): assert around(*layers()).check_amp(mode)


def test_labels_are_not_too_coarse():
    learn = make(loss=nn.BCEWithLogitsLoss(), bs=4096, target=lambda y: (y > -1.7).float())
    assert learn.check_amp('bf16')


def test_the_source_of_a_nan_is_traced():
    learn = spoil(make(lambda: nn.Sequential(nn.Linear(8, 1))), 0)
    learn.model.register_buffer('unused', torch.tensor(math.nan))
    assert 'in the input' in repr(learn.check_amp())
    class Imputes(nn.Linear):
        def forward(self, x): return super().forward(x.nan_to_num())
    assert 'from the loss' in repr(spoil(make(lambda: Imputes(8, 1), loss=lambda p, y: p.log().mean()), 0).check_amp())
    assert 'is a gradient, and fp32 has it too' in repr(make(loss=lambda p, y: (p - y).square().mean()*1e25).check_amp('bf16'))


def test_weights_that_forward_writes_and_a_callbacks_own_model():
    class Average(nn.Module):
        def __init__(self): super().__init__(); self.mean = nn.Parameter(torch.zeros(8), requires_grad=False)
        def forward(self, x):
            self.mean.data.lerp_(x.detach().float().mean(0), .1)
            return x - self.mean
    class Teacher(Callback):
        def __init__(self): self.teacher = mlp()
        def after_loss(self): self.learn.loss_grad += (self.teacher(self.x).detach() - self.pred).square().mean()
        def after_step(self): self.teacher[0].weight.data.mul_(.9)
    def trained(try_things):
        learn = around(Average()).add_cb(teacher := Teacher()).to_bf16(check=try_things)
        if try_things: assert learn.check_amp() and learn.bs_find(2**18)
        learn.fit(1)
        return state(learn), teacher.teacher.state_dict()
    assert_same(trained(True), trained(False))
