"""The checks of test_triton_arithmetic. Import this only where TRITON_INTERPRET is set."""

import contextlib
import io
import operator

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from hyper_parallel.shmem import SymmetricHeap

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@triton.jit
def _map(out, x, y, z, function: tl.constexpr, size: tl.constexpr):
    each = tl.arange(0, size)
    tl.store(out + each, function(tl.load(x + each), tl.load(y + each), tl.load(z + each)))


def mapped(function, dtype, x, y=None, z=None):
    """``function`` of Triton tensors, stored as ``dtype``."""
    out = torch.empty(len(x), dtype=dtype)
    operands = [x if each is None else each for each in (x, y, z)]
    count = function.__code__.co_argcount if hasattr(function, "__code__") else 2
    _map[(1,)](out, *operands, lambda *loaded: function(*loaded[:count]), len(x))
    return out


@triton.jit
def _block(out, x, y, function: tl.constexpr, side: tl.constexpr):
    square = tl.arange(0, side)[:, None] * side + tl.arange(0, side)[None, :]
    tl.store(out + square, function(tl.load(x + square), tl.load(y + square)))


def blockwise(function, dtype, x, y=None):
    out = torch.empty(x.shape, dtype=dtype)
    _block[(1,)](out, x, x if y is None else y, function, len(x))
    return out


def same(actual, expected, what="", signed_zero=True):
    assert actual.dtype == expected.dtype
    actual, expected = actual.double(), expected.double().expand(actual.shape)
    equal = (actual == expected) & ((actual.signbit() == expected.signbit()) | (not signed_zero))
    wrong = ~(equal | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), f"{what}: {int(wrong.sum())} differ: {actual[wrong][:4]} for {expected[wrong][:4]}"


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize, dtype=torch.int32)
    return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def shuffled(values, seed=0):
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))
    return values.double()[order].to(values.dtype)


def around_every_tie(dtype):
    """In fp32: each value, each midpoint between neighbours with the numbers beside it, and what overflows."""
    ladder = every_value(dtype).double().nan_to_num(0, 0, 0).unique()
    beyond = 2 * ladder[-1:] - ladder[-2:-1]
    ladder = torch.cat([-beyond, ladder, beyond])
    ties = ((ladder[1:] + ladder[:-1]) / 2).float()
    extremes = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, 3.4e38, -3.4e38, 1e-45, -1e-45])
    values = torch.cat([extremes, ladder.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    return torch.cat([values, values.new_zeros(triton.next_power_of_2(len(values)) - len(values))])


def small_integers(dtype, seed, side=16, top=4):
    return torch.randint(-top, top + 1, (side, side), generator=torch.Generator().manual_seed(seed)).float().to(dtype)


def tl_type(dtype):
    return tl.str_to_ty(triton.runtime.jit.mangle_type(torch.empty(0, dtype=dtype)), None).element_ty


def casts(name):
    dtype = getattr(torch, name)
    for other in FLOATS:
        same(mapped(lambda x: x, other, every_value(dtype)), every_value(dtype).to(other), f"to {other}")
        source = around_every_tie(dtype).to(other)
        same(mapped(lambda x: x, dtype, source), source.to(dtype), f"from {other}")


def casts_toward_zero(name):
    dtype = getattr(torch, name)
    source, values = around_every_tie(dtype), every_value(dtype).float()
    ladder = values[values >= 0].abs().unique()
    below = ladder[torch.searchsorted(ladder, source.abs().nan_to_num(0, torch.inf), right=True) - 1]
    expected = torch.where(source.isnan(), source, below.copysign(source)).to(dtype)
    same(mapped(lambda x: x.to(tl_type(dtype), fp_downcast_rounding="rtz"), dtype, source), expected)


def integer_casts(name):
    dtype = getattr(torch, name)
    for kind in (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64):
        integers = (torch.arange(-(2**15), 2**15) * 3).to(kind)
        same(mapped(lambda x: x, dtype, integers), integers.to(dtype), f"from {kind}")
    values = every_value(dtype)
    same(mapped(lambda x: x.to(tl.int1), torch.bool, values), values.bool())
    values = torch.where(values.float().abs() < 2**31, values, 0)
    same(mapped(lambda x: x, torch.int32, values), values.int())


def operators(name):
    dtype = getattr(torch, name)
    values = every_value(dtype)
    if dtype.itemsize == 1:
        x, y = (each.contiguous().to(dtype) for each in torch.cartesian_prod(values.float(), values.float()).t())
    else:  # every value with a random one, itself, its neighbour and one of like size
        x, y = values.repeat(4), torch.cat([shuffled(values), values, -values.roll(1), values.roll(300)])
    a, b = x.double().float(), y.double().float()  # quiets the signalling NaNs, which torch.fmax would pass on
    for function in (operator.add, operator.sub, operator.mul):
        same(mapped(function, dtype, x, y), function(a, b).to(dtype), function)
    same(mapped(operator.truediv, torch.float32, x, y), a / b)
    for function in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        same(mapped(function, torch.bool, x, y), function(a, b), function)
    same(mapped(lambda x, y: (x < y) & (x != -y), torch.float32, x, y), ((a < b) & (a != -b)).float())
    same(mapped(lambda x: -x, dtype, x), (-a).to(dtype))
    same(mapped(lambda x: tl.abs(x), dtype, x), a.abs().to(dtype))
    low, high = torch.tensor(-1.0), torch.tensor(2.0)
    for function, expected in [
        (lambda x, y: tl.where(x > y, x, y), torch.where(a > b, a, b)),
        (lambda x, y: tl.maximum(x, y), a.fmax(b)),
        (lambda x, y: tl.minimum(x, y, tl.PropagateNan.ALL), a.minimum(b)),
        (lambda x: tl.clamp(x, -1.0, 2.0), a.fmax(low).fmin(high)),
        (lambda x: tl.clamp(x, -1.0, 2.0, tl.PropagateNan.ALL), a.clamp(low, high)),
    ]:
        same(mapped(function, dtype, x, y), expected.to(dtype), function, signed_zero=False)


def math_functions(name):
    dtype = getattr(torch, name)
    x = every_value(dtype)
    for function in ("ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sin", "sqrt"):
        actual = mapped(lambda x: getattr(tl, function)(x), dtype, x)  # noqa: B023
        # Two libraries' fp32 results may differ in the last places, and so round apart beside a tie.
        exact = getattr(torch, function)(x.double())
        either = [(exact * (1 + nudge)).to(dtype) for nudge in (-(2**-21), 2**-21)]
        same(actual, torch.where(actual == either[0], *either), function)


def fma(name):
    dtype = getattr(torch, name)
    x, y, z = (shuffled(every_value(dtype), seed) for seed in range(3))
    product = x.double() * y.double()
    total = product + z.double()
    exact = (total.float() == total) & (total - product == z.double()) & (total - z.double() == product)
    exact |= ~total.isfinite()  # elsewhere torch would round twice
    assert exact.sum() > len(x) / 100
    actual = mapped(lambda x, y, z: tl.fma(x, y, z), dtype, x, y, z)
    same(actual.float()[exact], total.to(dtype).float()[exact])


def fma_rounds_once():
    # 17 * 17 = 289 is half way between two bf16 values, so the least addend decides.
    x, z = torch.full((4,), 17.0).bfloat16(), torch.tensor([0, 1e-30, -1e-30, 1e-6]).bfloat16()
    assert mapped(lambda x, y, z: tl.fma(x, y, z), torch.bfloat16, x, x, z).tolist() == [288, 290, 288, 290]


def constants(name):
    dtype = getattr(torch, name)
    x = every_value(dtype)
    for value in (0.1, -2.7, 3, 1e-3, float("inf")):
        constant = torch.tensor(float(value)).to(dtype)
        same(mapped(lambda x: tl.full(x.shape, value, x.dtype), dtype, x), constant, value)  # noqa: B023
        same(mapped(lambda x: x * value, dtype, x), (x.float() * constant.float()).to(dtype), value)  # noqa: B023


@triton.jit
def _scale(out, x, plain, wide: tl.float64, half: tl.bfloat16, size: tl.constexpr):
    each = tl.arange(0, size)
    tl.store(out + each, tl.load(x + each) * plain)
    tl.store(out + size, wide)
    tl.store(out + size + 1, half)


def scalar_arguments(name):
    x = every_value(getattr(torch, name))
    out = torch.empty(len(x) + 2, dtype=torch.float64)
    _scale[(1,)](out, x, 0.1, 0.1, half=0.1, size=len(x))
    same(out[:-2], (x.float() * 0.1).double())
    assert out[-2:].tolist() == [0.1, torch.tensor(0.1).bfloat16().item()]


def dot(name):
    dtype = getattr(torch, name)
    x, y = small_integers(dtype, 0, top=100), small_integers(dtype, 1, top=100)
    same(blockwise(lambda x, y: tl.dot(x, y, tl.dot(y, x)), torch.float32, x, y), _both_ways(x.float(), y.float()))
    values, identity = shuffled(every_value(dtype))[:256].view(16, 16), torch.eye(16).to(dtype)
    same(blockwise(lambda x, y: tl.dot(x, y), torch.float32, values, identity), values.float() @ torch.eye(16))


def _both_ways(x, y):
    return x @ y + y @ x


def scaled_dot():
    x, y = small_integers(torch.bfloat16, 0, 32) * 2.0**40, small_integers(torch.float8_e4m3fn, 1, 32)
    actual = blockwise(lambda x, y: tl.dot_scaled(x, None, "bf16", y, None, "e4m3"), torch.float32, x, y)
    same(actual, x.float() @ y.float())


@triton.jit
def _larger(a, b):
    return tl.where(a > b, a, b)


def reductions(name):
    dtype = getattr(torch, name)
    x = small_integers(dtype, 2, top=900 if dtype.itemsize == 2 else 20)  # exact in fp32, and not in dtype
    wide = x.float()
    for function, expected in [
        (lambda x, _: tl.sum(x, 0, keep_dims=True), wide.sum(0, keepdim=True)),
        (lambda x, _: tl.sum(x, 1)[:, None], wide.sum(1, keepdim=True)),
        (lambda x, _: tl.sum(x), wide.sum()),
        (lambda x, _: tl.max(x, 1)[:, None], wide.amax(1, keepdim=True)),
        (lambda x, _: tl.min(x, 0, return_indices=True)[0][None, :], wide.amin(0, keepdim=True)),
        (lambda x, _: tl.reduce(x, 1, _larger)[:, None], wide.amax(1, keepdim=True)),
        (lambda x, _: tl.cumsum(x, 0), wide.cumsum(0)),
        (lambda x, _: tl.cumsum(x, 1, reverse=True), wide.flip(1).cumsum(1).flip(1)),
        (lambda x, _: tl.associative_scan(x, 0, _larger), wide.cummax(0).values),
    ]:
        same(blockwise(function, dtype, x), expected.to(dtype), function)
    same(blockwise(lambda x, _: tl.argmax(x, 1)[:, None], torch.int64, x), wide.argmax(1, keepdim=True))
    x = small_integers(dtype, 3, side=8, top=7)
    same(blockwise(lambda x, _: tl.cumprod(x, 1), dtype, x), x.float().cumprod(1).to(dtype))


@triton.jit
def _add(old, table, places, terms, size: tl.constexpr, times: tl.constexpr = 1):
    each = tl.arange(0, size)
    place, term = tl.load(places + each), tl.load(terms + each)
    for _ in range(times):
        tl.store(old + each, tl.atomic_add(table + place, term, place >= 0), place >= 0)


def atomics(name):
    before = every_value(getattr(torch, name))
    table, terms, old, places = before.clone(), before.roll(300), before.clone(), torch.arange(len(before))
    _add[(1,)](old.zero_(), table, places, terms, len(table))
    same(table, before + terms)
    same(old, before)
    table, places = before.new_zeros(2), torch.tensor([0, 1, 1, -1, 1, 0, 1, -1])
    _add[(1,)](old.zero_(), table, places, before.new_ones(8), 8)
    assert table.tolist() == [2, 4] and sorted(old[:8][places == 1].tolist()) == [0, 1, 2, 3]


@triton.jit
def _swap(old, table, mode: tl.constexpr):
    each = tl.arange(0, 4)
    new = tl.full((4,), -7.5, table.dtype.element_ty)
    if mode == "cas":
        tl.store(old + each, tl.atomic_cas(table + each, tl.full((4,), 2, new.dtype), new))
    else:
        tl.store(old + each, tl.atomic_xchg(table + each, new))


def wide_atomics():
    for dtype, mode, expected in [
        (torch.float32, "xchg", [-7.5] * 4),
        (torch.float32, "cas", [0, 1, -7.5, 3]),
        (torch.bfloat16, "cas", [0, 1, -7.5, 3]),
    ]:
        old, table = torch.zeros(4, dtype=dtype), torch.arange(4, dtype=dtype)
        _swap[(1,)](old, table, mode)
        assert (old.tolist(), table.tolist()) == ([0, 1, 2, 3], expected)


def contended_additions():
    with SymmetricHeap(1 << 20) as heap:
        for dtype in (torch.bfloat16, torch.float16):
            table = heap.peer(heap.empty(1 << 14, dtype).zero_(), 0)
            ones = torch.ones_like(table)
            dist.barrier()
            _add[(1,)](ones.clone(), table, torch.arange(len(table)), ones, len(table), 128)
            dist.barrier()
            assert table.unique().tolist() == [256]


@triton.jit
def _load_past_the_end(out, x):
    block = tl.make_tensor_descriptor(x, [8], [1], [16], padding_option="nan").load([0])
    tl.store(out + tl.arange(0, 16), block)


def nan_padding(name):
    x, out = torch.ones(8, dtype=getattr(torch, name)), torch.zeros(16)
    _load_past_the_end[(1,)](out, x)
    same(out, torch.tensor([1.0] * 8 + [torch.nan] * 8))


def printing():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        mapped(lambda x: (tl.device_print("x", x), x)[1], torch.float32, torch.tensor([1.5, -2]).bfloat16())
    assert "[ 1.5 -2. ]" in printed.getvalue()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        mapped(lambda x: (tl.device_print("x", x, hex=True), x)[1], torch.float32, torch.tensor([1.5, -2]).bfloat16())
    assert "[0x3fc0 0xc000]" in printed.getvalue()


def unknown_format():
    with pytest.raises(Exception, match="fp8e4b15 is not supported"):
        mapped(lambda x: x.to(tl.float8e4b15).to(tl.float32), torch.float32, torch.ones(2))
