"`lean`'s formats, and its Triton kernels beside the eager code"
import math, os, subprocess, sys
from pathlib import Path

import pytest
from fastai.basics import SGD, Adam
from helpers import *
from hypothesis import HealthCheck, given, settings, strategies as st

from fastamp.lean import backend, bits, levels, update
from fastamp.lean.codes import BLOCK, Moment, read_moments, write_moments, zero_moments
from fastamp.lean.update import Update

FLOATS = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
SEEDS, DITHERS = st.integers(0, 2**16), st.integers(0, bits.DITHERS - 1)
ODD = st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 0., -0., 1e-42, 6e4]), max_size=3)

def seeded(examples): return settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

def sample(shape, seed, decades=0, odd=()):
    "Normal values whose sizes spread over `decades`, with the values `odd` at random places"
    generator = torch.Generator().manual_seed(seed)
    t = torch.randn(shape, generator=generator)*10**(decades*(torch.rand(shape, generator=generator) - .5))
    t.view(-1)[torch.randint(t.numel(), [len(odd)], generator=generator)] = torch.tensor(odd)
    return t

def split(values):
    weight, remainder = values.bfloat16(), torch.empty(len(values), dtype=torch.int8)
    bits.split(values.clone(), weight, remainder)
    return weight, remainder

def quantized(values, dither=bits.NEAREST):
    moments = zero_moments(len(values), len(values[0]), 'cpu')
    write_moments([t.clone() for t in values], moments, dither)
    return moments

def stored(values, dither=bits.NEAREST): return read_moments(quantized(values, dither), len(values[0]))


# The formats

@seeded(200)
@given(st.integers(1, 300), SEEDS, st.integers(0, 36), ODD, DITHERS, st.booleans())
def test_quantizing_moments_again_loses_nothing(size, seed, decades, odd, dither, adam):
    grad = sample([size], seed, decades, odd)
    once = stored([grad*sample([size], seed + 1), grad**2] if adam else [grad], dither)
    assert_same(stored(once), once)
    assert all(t.isfinite().all() for t in once)


@pytest.mark.parametrize('decades', [0, 8, 30])
def test_nor_does_it_in_any_of_many_blocks(decades):
    grad = sample([2**19], 0, decades)
    for values in [grad], [grad*sample([2**19], 1), grad**2]:
        for dither in 0, 40_000, bits.DITHERS - 1: assert_same(stored(once := stored(values, dither)), once)


@pytest.mark.parametrize('scale', [1e-6, 1., 1e6])
@pytest.mark.parametrize('ratio', [1, 1e3, 1e7])
@pytest.mark.parametrize('opt_func, count', [(Adam, 2), (SGD, 1)])
def test_a_weight_beside_a_much_larger_gradient_moves_as_in_fp32(opt_func, count, ratio, scale):
    sizes = torch.full([4*BLOCK], scale)
    sizes[::BLOCK] *= ratio
    p, weight, moments = nn.Parameter(torch.zeros(len(sizes))), torch.zeros(len(sizes)), zero_moments(count, len(sizes), 'cpu')
    opt = opt_func([p], 1e-3, mom=.9, wd=0)
    opt.set_hyper('eps', scale*1e-5)
    for i in range(200):
        p.grad = (1 + sample([len(sizes)], i))*sizes
        opt.step()
        update.step(weight, None, p.grad, moments, Update(1e-3, mom=.9, sqr_mom=.99, eps=scale*1e-5, count=i + 1, dither=bits.dither_at(i)))
    errors = (weight/p - 1).abs()
    assert errors.mean() < .08 and errors.max() < .3


def test_a_block_regains_its_digits_once_a_dead_weight_has_faded():
    def error(dead):
        second = torch.linspace(1, 2, BLOCK)
        second[0] = dead
        return (stored([torch.ones(BLOCK), second])[1]/second - 1)[1:].abs().max()
    assert error(0) == error(1e-25) < .005 < error(1e-15) < .13


# The kernels

@pytest.fixture(params=['one tile', "a GPU's tiles"])
def kernels(request, cuda, monkeypatch):
    "The interpreter's tiles hold a whole small tensor, so it also runs with those that a GPU has"
    module = pytest.importorskip('fastamp.lean.kernels')
    if request.param != 'one tile': monkeypatch.setattr(module, '_rows_in_tile', lambda rows, width, on_gpu: on_gpu//width)
    return module

def on_device(kernel, *args):
    "Run `kernel` on copies of the tensors, and copy the results back. Nothing beyond the end of a tensor may change."
    def upload(t):
        padded.append((t, torch.cat([t.flatten(), t.new_ones(256)]).cuda()))
        return padded[-1][1][:t.numel()].view(t.shape)
    padded = []
    kernel(*backend.map_tensors(upload, args))
    for t, copy in padded:
        t.copy_(copy[:t.numel()].view(t.shape))
        assert (copy[t.numel():] == 1).all()


@seeded(15)
@given(st.integers(1, 5000), SEEDS, st.integers(0, 12), ODD, FLOATS)
def test_join(kernels, size, seed, decades, odd, dtype):
    weight, remainder = split(sample([size], seed, decades, odd))
    on_device(kernels.join, weight, remainder, out := torch.zeros(size, dtype=dtype))
    assert_same(out, bits.joined(weight, remainder).to(dtype))


@seeded(40)
@given(st.integers(1, 2500), SEEDS, st.sampled_from([0, 7, 14]), ODD, DITHERS, st.integers(0, 2), st.booleans(), st.booleans(),
       st.sampled_from([(0., 0.), (1., 0.), (0., .1)]), st.integers(1, 1000))
def test_step(kernels, size, seed, decades, odd, dither, count, in_8_bits, is_split, decay, steps):
    numbers = Update(.01, *decay, mom=.9, sqr_mom=.99, eps=1e-8, count=steps, dither=dither, chunk=10*BLOCK)
    start, sizes = sample([size], seed), sample([size], seed + 1, decades).abs()
    def stepped(step):
        weight, remainder = split(start) if is_split else (start.clone(), None)
        grad = (sample([size], seed + 2, 0, odd)*sizes).to(weight.dtype)
        averages = [sample([size], seed + 3)*sizes, sizes**2][:count]
        moments = quantized(averages) if in_8_bits and count else [Moment(t) for t in averages]
        step(weight, remainder, grad, moments, numbers)
        return bits.joined(weight, remainder) if is_split else weight, *read_moments(moments, size)
    (weight, *moments), (reference, *reference_moments) = stepped(lambda *args: on_device(kernels.step, *args)), stepped(update.step)
    assert_same(weight.isfinite(), reference.isfinite())
    is_finite = reference.isfinite()
    assert ((weight - reference).abs() <= 2**-14*(reference.abs() + start.abs() + (count < 2)*.01*sizes))[is_finite].all()
    for actual, expected in zip(moments, reference_moments):  # A value at the edge of two codes may take either.
        assert_same(actual.isfinite(), expected.isfinite())
        differs = ~torch.isclose(actual, expected, rtol=1e-3, atol=0) & expected.isfinite()
        assert differs.sum() <= 1 + size/200


SHAPES = st.tuples(st.integers(1, 600), st.integers(1, 40), st.just(1)) | st.tuples(st.integers(1, 12), st.integers(1, 9), st.integers(2, 300)) \
    | st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(2040, 4200))

@seeded(40)
@given(SHAPES, SEEDS, st.sampled_from([0, 3]), ODD, FLOATS, st.sampled_from(['smooth', 'signed', 'positive']))
def test_quantize_and_dequantize(kernels, shape, seed, decades, odd, dtype, kind):
    values = (sample(shape, seed, decades, odd) + sample([shape[1], 1], seed)).to(dtype)
    if kind == 'positive': values.relu_()
    def round_trip(quantize, dequantize):
        codes, ranges = (t.zero_() for t in levels.empty_codes(values, kind))
        quantize(values, codes, ranges, kind)
        dequantize(codes, ranges, out := torch.zeros_like(values))
        return out.float(), ranges[0].float().repeat_interleave(levels.rows_in_group(shape[2]), 0)[:shape[0], :, None]
    def quantize(*args): on_device(kernels.quantize, *args)
    def dequantize(*args): on_device(kernels.dequantize, *args)
    reference, step = round_trip(levels.quantize, levels.dequantize)
    is_finite, last_bit = reference.isfinite(), torch.finfo(dtype).eps*values.float().abs()
    for pair in (quantize, dequantize), (quantize, levels.dequantize), (levels.quantize, dequantize):
        actual, _ = round_trip(*pair)
        assert_same(actual.isfinite(), is_finite)
        assert ((actual - reference).abs() <= 2.1*step + 2*last_bit)[is_finite].all()
        if kind != 'smooth': assert_same(actual.sign()[is_finite], values.float().sign()[is_finite])
    actual, _ = round_trip(quantize, dequantize)
    assert ((actual - values).abs() <= (.51 if kind == 'smooth' else 1.01)*step + 2*last_bit)[is_finite].all()


@pytest.mark.skipif(sys.platform != 'linux', reason='Triton comes with torch on Linux only')
@pytest.mark.parametrize('target', ['cuda 75', 'cuda 80', 'cuda 90', 'hip gfx942'])
def test_every_kernel_compiles(target, tmp_path):
    env = {k: v for k, v in os.environ.items() if k != 'TRITON_INTERPRET'} | dict(TRITON_CACHE_DIR=str(tmp_path))
    done = subprocess.run([sys.executable, Path(__file__).with_name('compile_main.py'), *target.split()], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == {'join_kernel', 'step_kernel', 'quantize_kernel', 'dequantize_kernel'}


# The choice between them

def trained(device, epochs=2):
    learn = make(lambda: nn.Sequential(nn.Linear(8, 160), nn.ReLU(), nn.Linear(160, 1)), bs=32, n=2, device=device).to_bf16(lean=True)
    learn.fit(epochs)
    return learn

@pytest.fixture
def untried(cuda, monkeypatch):
    "Triton's kernels, none of which has had its trial"
    monkeypatch.setattr(backend, '_faults', {})
    return pytest.importorskip('fastamp.lean.kernels')

def without_compiler(kernel): return lambda *args: throw(RuntimeError)(None)
def doing_nothing(kernel): return noop

def failing_on_real_sizes(kernel):
    def run(first, *args):
        if first.numel() in (8*160, 32*160): raise RuntimeError('on purpose')
        kernel(first, *args)
    return run

@pytest.mark.parametrize('broken', [without_compiler, doing_nothing, failing_on_real_sizes])
@pytest.mark.parametrize('name', ['step', 'quantize', 'dequantize'])
def test_a_kernel_that_fails_or_differs_gives_way(name, broken, untried, monkeypatch):
    "This poses as a GPU on which the kernel is broken. The fit is the one that the eager code gives."
    kernel = getattr(untried, name)
    monkeypatch.setattr(untried, name, getattr(update if name == 'step' else levels, name))
    reference = trained('cuda')
    backend._faults.clear()
    monkeypatch.setattr(untried, name, broken(kernel))
    with caught() as warned: learn = trained('cuda')
    assert len(warned) == 1 and f'Triton kernel `{name}`' in warned[0]
    assert_same(state(learn), state(reference))


def test_the_trials_leave_no_mark(untried, silent):
    first, rng = trained('cuda'), (torch.get_rng_state(), torch.cuda.get_rng_state())
    assert {key[1] for key in backend._faults} >= {'step', 'quantize', 'dequantize'}
    assert_same((state(trained('cuda')), torch.get_rng_state(), torch.cuda.get_rng_state()), (state(first), *rng))


def test_a_gpu_without_triton_trains_in_silence(cuda, silent, monkeypatch):
    with_kernels = trained(cuda).model[0].weight
    monkeypatch.setattr(backend, '_has_kernels', lambda device_type: False)
    monkeypatch.setattr(backend, '_launch', None)
    torch.testing.assert_close(trained(cuda).model[0].weight, with_kernels, atol=2e-2, rtol=0)
