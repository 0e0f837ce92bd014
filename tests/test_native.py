"The kernels chosen on a CPU with 16-bit arithmetic, against fp32's"
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastamp.compute.native import chosen
from fastamp.core.undo import Undo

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
    for got, want in zip(ours, results(torch.float32)): torch.testing.assert_close(got.float(), want, rtol=0, atol=.03*want.abs().max().item() + 1e-6)
