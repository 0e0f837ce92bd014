"The kernels chosen on a CPU with 16-bit arithmetic, against float64: for a few odd shapes, torch's fp32 kernels are wrong too"
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from fastamp.cast.native import chosen
from fastamp.utils.undo import Undo

pytestmark = pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason='oneDNN has no bf16 here, so fastamp never chooses these kernels')
pair = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))
layouts = st.sampled_from([torch.contiguous_format, torch.channels_last])


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.sampled_from([(1, 24, 1), (6, 1, 1), (6, 24, 1), (6, 6, 6), (6, 12, 6), (6, 6, 2)]), pair(1, 12), st.just((1, 1)) | pair(1, 5),
       st.just((1, 1)) | pair(1, 3), st.just((0, 0)) | pair(0, 2), layouts, layouts, st.tuples(st.booleans(), st.booleans()))
def test_any_convolution(n, channels, size, kernel, stride, padding, x_layout, weight_layout, wanted):
    assume(all(s + 2*p >= k for s, p, k in zip(size, padding, kernel)))
    torch.manual_seed(0)
    given, made, groups = channels
    tensors = torch.randn(n, given, *size).to(memory_format=x_layout), torch.randn(made, given//groups, *kernel).to(memory_format=weight_layout), torch.randn(made)
    def results(dtype):
        args = [t.bfloat16().to(dtype).requires_grad_(flag) for t, flag in zip(tensors, (*wanted, True))]
        y = F.conv2d(*args, stride, padding, groups=groups)
        return y, *torch.autograd.grad(y, [t for t in args if t.requires_grad], torch.arange(y.numel()).view(y.shape).sin().bfloat16().to(dtype))
    with chosen.on(Undo()): ours = results(torch.bfloat16)
    for got, want in zip(ours, results(torch.float64)): torch.testing.assert_close(got.double(), want, rtol=0, atol=.03*want.abs().max().item() + 1e-6)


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
