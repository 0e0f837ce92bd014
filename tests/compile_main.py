"Compile `lean`'s kernels for a named GPU, as its own launches would have them, and print their names: `compile_main.py cuda 80`"
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fastamp.lean import kernels
from fastamp.lean.codes import Moment, zero_moments
from fastamp.lean.levels import empty_codes
from fastamp.lean.update import Update

maker, arch = sys.argv[1:]
TARGET = GPUTarget(maker, int(arch), 32) if maker == 'cuda' else GPUTarget(maker, arch, 64)


def compile_in_place_of_running(kernel, *args, grid, warmup, **kwargs):
    "Triton's own code binds the arguments, so the types and the specializations are those of a real launch."
    backend = make_backend(TARGET)
    bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
    options, *source = kernel._pack_args(backend, kwargs, bound, specialization, options)
    compiled = triton.compile(ASTSource(kernel, *source), target=TARGET, options=vars(options))
    assert compiled.asm['cubin' if maker == 'cuda' else 'hsaco']
    print(kernel.__name__)
    return compiled


def main():
    weight, remainder, whole = (torch.zeros(1000, dtype=dtype) for dtype in (torch.bfloat16, torch.int8, torch.float32))
    kernels.join(weight, remainder, whole.half())
    for moments in [], zero_moments(1, 1000, 'cpu'), [Moment(whole)]*2: kernels.step(weight, remainder, weight, moments, Update(.1))
    kernels.step(torch.zeros(1024).bfloat16(), remainder, weight, zero_moments(2, 1024, 'cpu'), Update(.1))
    kernels.step(whole, None, whole, zero_moments(2, 1000, 'cpu'), Update(.1))
    for shape, dtype, kind in ((512, 64, 1), torch.bfloat16, 'smooth'), ((3, 5, 49), torch.float16, 'positive'), ((2, 1, 4096), torch.float32, 'signed'):
        values = torch.zeros(shape, dtype=dtype)
        codes, ranges = empty_codes(values, kind)
        kernels.quantize(values, codes, ranges, kind)
        kernels.dequantize(codes, ranges, values)


triton.JITFunction.run = compile_in_place_of_running
if __name__ == '__main__': main()
