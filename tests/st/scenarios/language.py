"""What Ascend's Triton has and the stock interpreter lacks, and the interpreter's shortcuts."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def blocks_kernel(x, out, padded, CHECKED: tl.constexpr):
    """Copy a (3, 5) matrix to its transpose in (4, 4) blocks."""
    source = tl.make_block_ptr(x, (3, 5), (5, 1), (0, 0), (4, 4), (1, 0))
    target = tl.make_block_ptr(base=out, shape=(3, 5), strides=(1, 3), offsets=(0, 0), block_shape=(4, 4), order=(0, 1))
    for _ in range(2):
        block = tl.load(source, boundary_check=CHECKED, padding_option="nan")
        tl.store(target, block.to(target.dtype.element_ty), boundary_check=(0, 1))
        source, target = tl.advance(source, (0, 4)), target.advance([0, 4])
    tl.store(padded, tl.sum((block != block).to(tl.int32)))


def blocks(heap, checked):
    x, out, padded = torch.arange(15.0).view(3, 5), torch.empty(5, 3).bfloat16(), torch.empty(1)
    blocks_kernel[(1,)](x, out, padded, checked)
    return torch.equal(out.float(), x.t()), padded.item()


@triton.jit
def library_kernel(x, out):
    offsets = tl.arange(0, 20)
    values = tl.load(x + offsets)
    tl.store(out + offsets, libdevice.tanh(values))
    tl.store(out + 20 + offsets, libdevice.pow(values, 3.0))
    tl.store(out + 40 + offsets, libdevice.isnan(libdevice.log1p(values)))


def library(heap, dtype):
    x, out = torch.linspace(-3, 3, 20).to(dtype), torch.empty(3, 20, dtype=dtype)
    library_kernel[(1,)](x, out)
    wide = x.double()
    return torch.equal(out, torch.stack([wide.tanh(), wide**3, wide.log1p().isnan()]).to(dtype))


@triton.jit
def integers_kernel(out, n):
    values = tl.arange(0, 7) - 3
    for row in range(n):
        wide = values.to(tl.int64) * (row.to(tl.int64) << 33)
        tl.store(out + row * 7 + tl.arange(0, 7), wide + values // 2 * 10 + values % 2)


def integers(heap):
    out = torch.empty(2, 7, dtype=torch.int64)
    integers_kernel[(1,)](out, 2)
    return out.tolist()


@triton.jit
def masks_kernel(x, out):
    """Masks and values that are narrower, and wider, than their pointers."""
    rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 3)[None, :]
    tile = rows * 3 + columns
    tl.store(out + tile, tl.load(x + tile, columns < 2, 7.0))
    tl.store(out + 6 + tile, tl.load(x + columns, rows < 1, 0.0))
    tl.store(out + 12 + tile, tl.load(x + rows), tl.arange(0, 3) > 0)


def masks(heap):
    out = torch.full((3, 6), 9.0)
    masks_kernel[(1,)](torch.arange(1.0, 7), out)
    return out.tolist()


@triton.autotune([triton.Config({"BLOCK": block}) for block in (2, 4)], key=[])
@triton.jit
def tuned_kernel(out, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)


def tuned(heap, dtype=torch.float32):
    out = torch.empty(1, dtype=dtype)
    tuned_kernel.cache.clear()
    tuned_kernel[(1,)](out)
    return out.item()


@triton.jit
def expression_kernel(x, out, EXPRESSION: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.reshape(EXPRESSION(x, tl.arange(0, 4)), [4]))


def _block(x, order=(0,)):
    return tl.make_block_ptr(x, (4,), (1,), (0,), (4,), order)


#: Of a pointer and the numbers 0 to 3.
EXPRESSIONS = {
    "bitwise": lambda x, each: each & 2 | 4,
    "a new axis": lambda x, each: each[None],
    "a constexpr bound": lambda x, each: tl.arange(2, tl.constexpr(6)),
    "an integer product": lambda x, each: tl.dot(*[(each + 100).to(tl.int8).reshape(2, 2)] * 2),
    "an empty range": lambda x, each: tl.arange(4, 4),
    "an empty block": lambda x, each: tl.zeros([0], tl.int32),
    "a float length": lambda x, each: tl.block_type(tl.int32, [2.0]),
    "a huge block": lambda x, each: tl.arange(0, 2048)[:, None] + tl.arange(0, 1024)[None, :],
    "integers to libdevice": lambda x, each: libdevice.tanh(each),
    "a mask for a block pointer": lambda x, each: tl.load(_block(x), each < 2),
    "a bound too many": lambda x, each: tl.load(_block(x), boundary_check=(0, 1)),
    "an order too long": lambda x, each: _block(x, (1, 0)),
    "bounds for a load": lambda x, each: tl.load(x + each, boundary_check=(0,)),
    "bounds for a store": lambda x, each: tl.store(x + each, each, boundary_check=(0,)),
    "a launch in a launch": lambda x, each: integers_kernel[(1,)](x, 0),
}
LAUNCHES = {
    "a grid of four": lambda: integers_kernel[1, 1, 1, 1](torch.zeros(1), 0),
    "another device": lambda: integers_kernel[(1,)](torch.zeros(1, device="meta"), 0),
}


def evaluate(heap, name):
    out = torch.empty(4, dtype=torch.int32)
    expression_kernel[(1,)](torch.zeros(4), out, EXPRESSIONS[name])
    return out.tolist()


def misuse(heap, how):
    try:
        LAUNCHES[how]() if how in LAUNCHES else evaluate(heap, how)
    except Exception as error:
        return error


def made_in_a_function(heap, step):
    """A kernel that reads a variable of its maker's, counts in a plain loop, and has a hook."""
    stride, out = tl.constexpr(step), torch.zeros(1)

    @triton.jit
    def kernel(out, limit):
        total = 0
        while total < limit:
            total += stride
        tl.store(out, tl.load(out) + total)

    kernel.add_pre_run_hook(lambda out, limit: out.fill_(100))
    kernel[(1,)](out, 10)
    return out.item()
