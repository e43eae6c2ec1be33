"""A block of 8 lanes of which 5 are loaded, with no ``other``, and what a kernel then does with the rest."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, numbers, out, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    inside = at < 5
    values, counts = tl.load(x + at, inside, care_padding=False), tl.load(numbers + at, inside, care_padding=False)
    zeros = tl.load(x + at, inside, other=0.0, care_padding=False)
    rows, zero_rows = values[:, None] + at[None, :], zeros[:, None] * (at[None, :] + 1)
    result = zeros
    if HOW == "stored under the mask":
        result = tl.exp(values * 2).to(tl.bfloat16) + counts
    elif HOW == "chosen away, then summed":
        result += tl.sum(tl.where(inside, values, 0))
    elif HOW == "summed along the other axis":
        result = tl.sum(rows, 1)
    elif HOW == "a product's rows":
        result = tl.sum(tl.dot(rows, zero_rows), 1)
    elif HOW == "integers times zero":
        result += tl.sum(counts * inside) + tl.sum(counts.to(tl.float32) * zeros)
    elif HOW == "a running sum":
        result = tl.cumsum(values, 0)
    elif HOW == "an index under the mask":
        result = tl.load(x + counts, inside & (counts >= 0), other=0.0)
    elif HOW == "summed":
        result += tl.sum(values)
    elif HOW == "the largest":
        result += tl.max(values)
    elif HOW == "compared and counted":
        result += tl.sum((values > 0).to(tl.int32))
    elif HOW == "floats times zero":
        result += tl.sum(values * zeros)
    elif HOW == "a product's inner dimension":
        result = tl.sum(tl.dot(tl.trans(rows), zero_rows), 1)
    elif HOW == "a running sum from the end":
        result = tl.cumsum(values, 0, reverse=True)
    elif HOW == "wide integers":
        result += tl.sum((counts.to(tl.int64) + 1)[None, :], 1)
    elif HOW == "an index":
        result = tl.load(x + counts)
    elif HOW == "a mask":
        tl.store(out + at, zeros, counts > 0)
    tl.store(out + at, result, inside)


def use(heap, how):
    kernel[(1,)](torch.arange(1.0, 6), torch.arange(5, dtype=torch.int32), out := torch.zeros(8), how)
    return bool(out.isfinite().all())
