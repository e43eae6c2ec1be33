"""Where MindSpore on a CPU is not as on Ascend, and a right kernel would look wrong.

There a write to a view is lost or fails, ``add_`` makes a new tensor, and several kernels lack bf16 or are missing.
"""

from collections.abc import Callable, Iterator, Sequence
from math import nan
from typing import Any

import mindspore as ms
import torch
from mindspore import Tensor, mint
from mindspore.ops import functional_overload
from mindspore.ops.auto_generate import gen_ops_prim, pyboost_inner_prim

from hyper_parallel.platform.mindspore.tensors import HALF_TYPES, copied, dtype_of, full, memory_of

#: An object, the name of its attribute, and what to put there.
Change = tuple[Any, str, Any]
Function = Callable[..., Any]

_WRITES: tuple[str, ...] = ("copy_", "zero_", "fill_", "add_", "sub_", "mul_", "div_")
_WRITES += ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
#: A card computes these in fp32 and rounds once.
_WIDENED = ("MatMulExt", "BatchMatMulExt", "Dense", "SumExt", "Select")


def changes(note_write: Function) -> Iterator[Change]:
    for name in _WRITES:
        yield Tensor, name, _on_plain(getattr(Tensor, name), _write(name, note_write))
    for owner, name in [
        *[(getattr(gen_ops_prim, primitive), "__call__") for primitive in _WIDENED],
        (pyboost_inner_prim._PyboostMatMulPrim, "__call__"),
        (pyboost_inner_prim._PyboostBatchMatMulPrim, "__call__"),
        (Tensor, "matmul"),
        (Tensor, "sum"),
    ]:
        yield owner, name, _on_plain(getattr(owner, name), _widened(getattr(owner, name)))
    standins: list[Change] = [
        (Tensor, "clone", copied),
        (Tensor, "mm", lambda x, other: x.matmul(other)),
        (Tensor, "new_empty", lambda x, size, dtype=None, device=None: unwritten(size, dtype or x.dtype)),
        (functional_overload, "_empty_like_instance", lambda x, dtype=None, **_: unwritten(x.shape, dtype or x.dtype)),
        (functional_overload, "_empty_instance", _poisoned(functional_overload._empty_instance)),
        (gen_ops_prim.Clone, "__call__", lambda _, x: copied(x)),
        (gen_ops_prim.Mm, "__call__", lambda _, x, other: x.matmul(other)),
        (gen_ops_prim.ZerosLikeExt, "__call__", lambda _, x, dtype=None: full(x.shape, 0, dtype_of(dtype) or x.dtype)),
        (pyboost_inner_prim._PyboostStackExtPrim, "__call__", _stack),
    ]
    for owner, name, standin in standins:
        yield owner, name, _on_plain(getattr(owner, name), standin)


def unwritten(shape: Sequence[int], dtype: Any) -> Tensor:
    """NaN, so that old contents cannot pass for a result."""
    return full(shape, nan if dtype.is_floating_point else 0, dtype)


def _on_plain(real: Function, standin: Function) -> Function:
    """A call on DTensors must still reach their hook."""

    def function(*args: Any, **kwargs: Any) -> Any:
        distributed = any(hasattr(each, "__fallback__") for each in _flat(args))
        return (real if distributed else standin)(*args, **kwargs)

    return function


def _write(name: str, note: Function) -> Function:
    def write(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        note(name, x, *args)
        # A copy of the source, since torch refuses one that overlaps the target.
        getattr(memory_of(x), name)(*_converted(args, lambda each: torch.clone(memory_of(each))), **kwargs)
        return x

    return write


def _widened(real: Function) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        given = [*_flat(args), *kwargs.values()]
        dtypes = {each.dtype for each in given if isinstance(each, Tensor)} - {ms.bool_}
        if len(dtypes) != 1 or not dtypes <= set(HALF_TYPES):
            return real(*args, **kwargs)
        result = real(*_converted(args, lambda x: x.astype(ms.float32) if x.dtype in dtypes else x), **kwargs)
        return result if any(isinstance(each, ms.dtype.Type) for each in given) else result.astype(dtypes.pop())

    return function


def _poisoned(real: Function) -> Function:
    def empty(*args: Any, device: str | None = None, **kwargs: Any) -> Tensor:
        made = real(*args, device="meta", **kwargs)
        return made if device == "meta" else unwritten(made.shape, made.dtype)

    return empty


def _stack(primitive: Any, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return mint.cat([x.unsqueeze(dim) for x in tensors], dim)


def _flat(args: Sequence[Any]) -> list[Any]:
    return [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]


def _converted(value: Any, convert: Function) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_converted(item, convert) for item in value)
    return convert(value) if isinstance(value, Tensor) else value
