"The tables of convolutions on a CPU, against float64: for a few odd shapes, torch's fp32 kernels are wrong too"
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from fastamp.cast.choices import FP32
from fastamp.cast.fast import fast
from fastamp.cast.kernels import widened
from fastamp.cast.native import NATIVE, chosen
from fastamp.utils.undo import Undo

HAS_BF16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
needs_onednn_bf16 = pytest.mark.skipif(not HAS_BF16, reason='oneDNN has no bf16 here, so fastamp never chooses these kernels')
KERNELS = dict(fast=(fast, torch.float32, 1e-5), widened=(widened, torch.bfloat16, .01), native=(chosen, torch.bfloat16, .03))
LAYOUTS = [torch.contiguous_format, torch.channels_last]
pair = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))


def convolve(tensors, dtype, wanted, *options):
    "The result and the `wanted` gradients as the operators give them, before autograd changes any layout"
    x, weight, bias = (t if t is None else t.to(dtype) for t in tensors)
    y = torch.ops.aten.convolution(x, weight, bias, *options)
    grad = torch.arange(y.numel()).view(y.shape).sin().bfloat16().to(dtype)
    found = torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *options, [*wanted, bias is not None])
    return [y, *(t for t, is_wanted in zip(found, (*wanted, bias is not None)) if is_wanted)]


def assert_like_float64(kernels, shape, weight_shape, stride, padding, groups, layouts, wanted=(True, True), has_bias=True, strides=True):
    torch.manual_seed(0)
    (switch, dtype, tolerance), axes = KERNELS[kernels], len(shape) - 2
    x, weight, bias = (torch.randn(s).bfloat16() for s in (shape, weight_shape, weight_shape[0]))
    if axes == 2: x, weight = x.to(memory_format=layouts[0]), weight.to(memory_format=layouts[1])
    elif layouts[0] is torch.channels_last: x = x.mT.contiguous().mT
    arguments = wanted, stride, padding, [1]*axes, False, [0]*axes, groups
    tensors = x, weight, bias if has_bias else None
    with switch.on(Undo()): ours = convolve(tensors, dtype, *arguments)
    exact = convolve(tensors, torch.float64, *arguments)
    may_crash_torch = weight_shape[2:] == (1, 1) and max(stride) > 1  # See `overruns_onednn`.
    in_fp32, strides = (exact, False) if may_crash_torch else (convolve(tensors, torch.float32, *arguments), strides)
    for got, want, torchs in zip(ours, exact, in_fp32, strict=True):
        size_of_values = want.abs().max().item() + 1
        torch_is_right = torch.allclose(torchs.double(), want, rtol=0, atol=1e-5*size_of_values)  # If not, it is the check that must find it.
        if torch_is_right: torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance*size_of_values)
        assert got.dtype is dtype
        assert not strides or all(a == b or size == 1 for a, b, size in zip(got.stride(), torchs.stride(), got.shape))


@pytest.mark.parametrize('kernels', ['fast', 'widened', pytest.param('native', marks=needs_onednn_bf16)])
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(n=st.integers(1, 3), channels=st.sampled_from([(1, 24, 1), (6, 1, 1), (6, 24, 1), (5, 200, 1), (6, 6, 6), (19, 19, 19), (6, 12, 6), (6, 6, 2)]),
       size=st.just((1, 1)) | pair(1, 12), kernel=st.just((1, 1)) | pair(1, 7), stride=st.just((1, 1)) | pair(1, 3), padding=st.just((0, 0)) | pair(0, 3),
       layouts=st.tuples(*[st.sampled_from(LAYOUTS)]*2), wanted=st.tuples(st.booleans(), st.booleans()), has_bias=st.booleans(), axes=st.sampled_from([2, 2, 1]))
def test_any_convolution(kernels, n, channels, size, kernel, stride, padding, layouts, wanted, has_bias, axes):
    if kernels == 'native':  # Beyond these, oneDNN's wrong shapes have not been mapped.
        assume(channels[0] in (1, 6))
        kernel, padding, axes = [min(k, 5) for k in kernel], [min(p, 2) for p in padding], 2
    assume(all(s + 2*p >= k for s, p, k in zip(size, padding, kernel)))
    inputs, outputs, groups = channels
    shapes = (n, inputs, *size[:axes]), (outputs, inputs//groups, *kernel[:axes])
    assert_like_float64(kernels, *shapes, stride[:axes], padding[:axes], groups, layouts, wanted, has_bias,
                        strides=kernels != 'native')  # For some shapes torch's own layout depends on the dtype.


@pytest.mark.parametrize('layouts', [LAYOUTS, LAYOUTS[::-1]])
def test_a_widened_batch_whose_halves_take_different_ways(layouts):
    for wanted in (True, False), (True, True): assert_like_float64('widened', (3, 32, 48, 48), (32, 32, 1, 1), [1, 1], [0, 0], 1, layouts, wanted)


@pytest.mark.parametrize('kernels', ['fast', 'widened'])
@pytest.mark.parametrize('wanted', [(False, False), (True, True)])
def test_a_strided_pointwise_layer_with_few_channels(kernels, wanted):
    for shape, stride in ((2, 1, 4, 2), [1, 2]), ((5, 3, 4, 36), [2, 1]), ((5, 3, 32, 32), [2, 2]):
        assert_like_float64(kernels, shape, (40, shape[1], 1, 1), stride, [0, 0], 1, [torch.channels_last]*2, wanted)


LAYERS = [((4, 3, 16, 16), (8, 3, 1, 1), 2, 0, 1), ((2, 8, 9, 9), (12, 8, 1, 1), 1, 0, 1), ((3, 8, 1, 1), (12, 8, 3, 3), 1, 1, 1),
          ((2, 8, 4, 4), (32, 8, 3, 3), 2, 1, 1),
          ((2, 8, 4, 4), (8, 1, 5, 5), 1, 2, 8), ((2, 8, 14, 13), (8, 1, 7, 7), 1, 3, 8), ((2, 8, 14, 13), (8, 1, 3, 3), 2, 1, 8)]

@pytest.mark.parametrize('kernels, table', [('fast', FP32), ('native', NATIVE)], ids=['fp32', 'native'])
def test_every_row_is_taken_and_right(kernels, table, monkeypatch):
    "Where oneDNN has no bf16, torch's own loops stand in for it"
    taken = set()
    def noting(i, way): return lambda *args: (taken.add(i), way(*args))[1]
    monkeypatch.setattr(table, 'rows', [row._replace(way=noting(i, row.way)) for i, row in enumerate(table.rows)])
    monkeypatch.setattr(table, 'choose', table._choose)
    for shape, weight_shape, stride, padding, groups in LAYERS:
        for layout in LAYOUTS: assert_like_float64(kernels, shape, weight_shape, [stride]*2, [padding]*2, groups, [layout]*2)
    assert taken == set(range(len(table.rows))) or not torch.backends.cpu.get_cpu_capability().startswith('AVX')


@pytest.mark.parametrize('call', [lambda x, w: F.conv2d(x[:, :3], w), lambda x, w: F.conv2d(x, w, torch.zeros(1)), lambda x, w: F.conv2d(x, w.double()),
                                  lambda x, w: F.conv2d(x, w, stride=0), lambda x, w: F.conv2d(x, w, padding=-1), lambda x, w: F.conv2d(x, w.repeat(1, 1, 5, 5)),
                                  lambda x, w: F.conv2d(x, w, stride=(1, 1, 1)), lambda x, w: F.conv2d(x, w, groups=0)])
def test_bad_arguments_get_torchs_error(call):
    x, weight = torch.randn(2, 4, 3, 3), torch.randn(8, 4, 1, 1)
    with pytest.raises(RuntimeError) as theirs: call(x, weight)
    with fast.on(Undo()), pytest.raises(RuntimeError) as ours: call(x, weight)
    assert str(ours.value) == str(theirs.value)


def test_second_derivatives_vmap_and_a_backward_pass_inside_autocast():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.Tanh(), nn.Conv2d(64, 64, 5, padding=2, groups=64), nn.Tanh(), nn.Conv2d(64, 2, 1))
    x = torch.randn(2, 3, 7, 7, requires_grad=True)
    def results():
        penalty = torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()
        loss = model(x).square().sum()
        with torch.autocast('cpu'): inside = torch.autograd.grad(loss, model[0].weight)
        return torch.autograd.grad(penalty, [m.weight for m in model[::2]]), inside, torch.vmap(torch.func.grad(lambda item: model(item[None]).sum()))(x)
    with fast.on(Undo()): ours = results()
    torch.testing.assert_close(ours, results(), rtol=1e-4, atol=1e-4)


UNSOUND = {'dilated depthwise': (lambda: nn.Conv2d(32, 32, 3, padding=4, dilation=4, groups=32), (40, 40)),
           'dilated, 24 channels': (lambda: nn.Conv2d(24, 16, 3, padding=2, dilation=2), (33, 40)),
           'dilated transposed': (lambda: nn.ConvTranspose2d(32, 33, 3, padding=2, dilation=2), (33, 40)),
           'tall depthwise': (lambda: nn.Conv2d(96, 96, (13, 3), (2, 3), (6, 1), groups=96), (65, 9)),
           'strided over one step': (lambda: nn.Conv1d(96, 33, 5, 2, 2), (1,)),
           'strided past the input': (lambda: nn.Conv2d(32, 3, (7, 9), 4, (3, 8)), (9, 2)),
           'transposed from one column': (lambda: nn.ConvTranspose2d(17, 64, 3, 2, 1), (4, 1)),
           'transposed to one channel': (lambda: nn.ConvTranspose2d(40, 1, 9, (1, 2), (0, 4), (0, 1)), (5, 1)),
           'two frames': (lambda: nn.Conv3d(17, 3, 3, padding=1), (2, 4, 3)),
           'one frame, grouped': (lambda: nn.Conv3d(16, 32, 3, 2, (1, 0, 1), groups=16), (1, 4, 3))}


@needs_onednn_bf16
@pytest.mark.parametrize('last', [False, True])
@pytest.mark.parametrize('kind', UNSOUND)
def test_shapes_that_onednn_gets_wrong(kind, last):
    torch.manual_seed(0)
    layer, size = UNSOUND[kind][0]().bfloat16(), UNSOUND[kind][1]
    x = torch.randn(5, layer.in_channels, *size).bfloat16()
    def results(dtype, layout=torch.contiguous_format):
        y = layer.to(dtype, memory_format=layout)(given := x.to(dtype, memory_format=layout, copy=True).requires_grad_())
        return y, *torch.autograd.grad(y, [given, *layer.parameters()], torch.arange(y.numel()).view(y.shape).sin().bfloat16().to(dtype))
    with chosen.on(Undo()): ours = results(torch.bfloat16, *{2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(len(size)*last, []))
    for got, want in zip(ours, results(torch.float64)): torch.testing.assert_close(got.double(), want, rtol=0, atol=.03*want.abs().max().item())
