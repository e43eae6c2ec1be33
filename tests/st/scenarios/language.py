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


def tuned(heap):
    out = torch.empty(1)
    tuned_kernel.cache.clear()
    tuned_kernel[(1,)](out)
    return out.item()
