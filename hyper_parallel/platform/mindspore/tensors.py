"""Local work on plain MindSpore tensors, custom gradients, and the way to torch and back."""

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter as Parameter
from mindspore import Tensor as Tensor
from mindspore import mint as mint
from mindspore import ops as ops
from mindspore._c_expression import typing as dtypes
from mindspore.common._grad_function import _Function
from mindspore.graph.api import _pynative_executor
from mindspore.utils.dlpack import to_dlpack

HALF_TYPES = (ms.float16, ms.bfloat16)

_BY_TYPE_ID = {dtypes.type_to_type_id(dtype): dtype for dtype in (*ms.dtype.number_type, ms.bool_)}


def dtype_of(given: Any) -> Any:
    """Some primitives get a dtype as its number."""
    return _BY_TYPE_ID.get(given, given) if type(given) is int else given


def dataless(shape: Sequence[int], dtype: Any) -> Tensor:
    """A tensor whose values cannot be read, nor those of anything computed from it."""
    return mint.empty(tuple(shape), dtype=dtype, device="meta")


def copied(x: Tensor) -> Tensor:
    """On a CPU, clone has no kernel and copy_ fails on some views."""
    return mint.cat([x]) if x.ndim else mint.empty((), dtype=x.dtype).copy_(mint.cat([x.reshape((1,))]).reshape(()))


def full(shape: Sequence[int], value: float, dtype: Any) -> Tensor:
    zeros = ops.zeros(tuple(shape), dtype)
    return (zeros + value).astype(dtype) if value else zeros


def among_zeros(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """``x`` at ``start`` of a dimension that is ``length`` long."""
    before, after = (
        [full((*x.shape[:dim], size, *x.shape[dim + 1 :]), 0, x.dtype)] if size else []
        for size in (start, length - start - x.shape[dim])
    )
    return mint.cat([*before, x, *after], dim) if before or after else x


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    if x1.device == "CPU" and x1.dtype in HALF_TYPES:  # MindSpore has no bf16 matmul there; a card sums in fp32 too
        return mint.matmul(x1.astype(ms.float32), x2.astype(ms.float32)).astype(x1.dtype)
    return mint.matmul(x1, x2)


def is_recording() -> bool:
    """Whether this runs inside ``mindspore.grad`` or its like."""
    return _pynative_executor.requires_grad()


def with_gradient(
    forward: Callable[[], Sequence[Tensor]], backward: Callable[..., Sequence[Any]], *inputs: Tensor
) -> Any:
    """The outputs of ``forward``. ``backward`` takes their gradients, None where unused, and gives the inputs'."""
    if not (is_recording() and any(each._requires_grad for each in inputs)):
        return tuple(forward())
    return _Custom.apply(forward, backward, *inputs)


def linear_map(x: Tensor, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    return with_gradient(lambda: [forward(x).data], lambda gradient: [adjoint(gradient)], x)[0]


class _Custom(_Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *inputs: Tensor) -> Any:
        ctx.adjoint, ctx.sources = backward, inputs
        ctx.set_materialize_grads(False)
        return tuple(forward())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * (2 + len(ctx.sources))
        with ms._no_grad():
            found = ctx.adjoint(*gradients)
        # Refuse only a second derivative that is really taken: after an error inside grad, MindSpore records for good.
        if is_recording():
            found = [each if each is None else _final(each, *given, *ctx.sources) for each in found]
        return None, None, *found


def _final(gradient: Tensor, *sources: Tensor) -> Tensor:
    def refuse(_: Tensor) -> Any:
        raise NotImplementedError("distributed operators have first derivatives only")

    return with_gradient(lambda: [gradient.data], refuse, *sources)[0]


def to_torch(x: Tensor) -> Any:
    """Over the same memory, if ``x`` is contiguous. torch is imported here, since a job on Ascend never needs it."""
    import torch

    array = x.asnumpy()
    if x.dtype == ms.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def memory_of(x: Tensor) -> Any:
    """As a torch tensor over the same memory, for a view too, once MindSpore's queue has done its reads and writes."""
    import torch

    _pynative_executor.sync()
    return torch.from_dlpack(to_dlpack(x)) if x.size else to_torch(x)


def write_in_place(x: Tensor, write: Callable[[Tensor], Tensor]) -> Tensor:
    """On a CPU, MindSpore's ``add_`` and its like only return the result, and a write to a view can be lost."""
    if x.device == "CPU":
        result = write(copied(x))
        memory_of(x).copy_(memory_of(result))
    elif (result := write(x))._data_ptr() != x._data_ptr():
        x.copy_(result)
    return x


def from_torch(x: Any) -> Tensor:
    """Over the same memory, if ``x`` is contiguous."""
    import torch
    from mindspore.common import np_dtype

    x = x.detach().contiguous()
    if x.dtype == torch.bfloat16:
        return Tensor.from_numpy(x.view(torch.int16).numpy().view(np_dtype.bfloat16))
    return Tensor.from_numpy(x.numpy())
