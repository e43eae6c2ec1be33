"""Atomics that hold between processes, for every type.

The interpreter has no bf16 addition and no exchange of floats, and adds fp16 under a lock of its own process.
"""

from typing import Any

import numpy as np
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from .formats import NARROW, numbers, rounded


def install() -> None:
    InterpreterBuilder.create_atomic_rmw = lambda self, op, ptr, val, mask, sem, scope: atomic_rmw(
        op, ptr, val, mask, sem
    )
    InterpreterBuilder.create_atomic_cas = lambda self, ptr, cmp, val, sem, scope: atomic_cas(ptr, cmp, val, sem)


def atomic_rmw(op: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, sem: Any) -> TensorHandle:
    """Read, modify and write each element that ``mask`` selects. Returns the old values."""
    dtype, data = values.dtype.scalar, values.data
    if op == ir.ATOMIC_OP.FADD and dtype.name in NARROW:
        return TensorHandle(_add_by_swapping(pointers.data, values, mask.data).view(data.dtype), dtype)
    old = native.atomic_rmw(
        InterpreterBuilder.ir_rmw_op_to_interpreter_rmw_op[op],
        pointers.data,
        data.view(f"u{data.itemsize}") if op == ir.ATOMIC_OP.XCHG else data,
        mask.data,
        InterpreterBuilder.ir_sem_to_interpreter_sem[sem],
    )
    return TensorHandle(old.view(data.dtype), dtype)


def atomic_cas(pointers: TensorHandle, expected: TensorHandle, values: TensorHandle, sem: Any) -> TensorHandle:
    """Write each value whose element has the bits of ``expected``. Returns the old values."""
    order = InterpreterBuilder.ir_sem_to_interpreter_sem[sem]
    # The native call reads one value for each pointer, whatever the arrays' sizes.
    pair = [np.broadcast_to(each.data, pointers.data.shape).copy() for each in (expected, values)]
    return TensorHandle(native.atomic_cas(pointers.data, *pair, order), expected.dtype.scalar)


def _add_by_swapping(pointers: np.ndarray, values: TensorHandle, mask: np.ndarray) -> np.ndarray:
    addresses, terms = pointers.ravel(), numbers(values).ravel()
    old = np.zeros(addresses.size, np.uint16)  # a guess, which each failed swap corrects
    pending = np.flatnonzero(mask)
    while pending.size:
        guess = old[pending]
        with np.errstate(all="ignore"):
            sums = numbers(TensorHandle(guess, values.dtype)) + terms[pending]
        new = rounded(sums, values.dtype.scalar).data.view(np.uint16)
        old[pending] = native.atomic_cas(addresses[pending], guess.copy(), new, native.MEM_SEMANTIC.ACQUIRE_RELEASE)
        pending = pending[old[pending] != guess]
    return old.reshape(pointers.shape)
