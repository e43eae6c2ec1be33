"""The operators under ``torch.compile``.

On plain tensors, a dense operator is one node of the graph, and its backward another. DTensors, and the operators
whose shapes depend on values, run eagerly between two graphs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from hyper_parallel.core.dtensor.base import find_dtensors
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.mc2.backends import PORTABLE, Route
from hyper_parallel.mc2.calling import CallContext
from hyper_parallel.mc2.kernels import KERNELS, Group, Kernel

P = ParamSpec("P")
R = TypeVar("R")
Tensors = tuple[Tensor, ...]
Shapes = list[tuple[int, ...]]


class DenseKernel(Kernel):
    """A kernel whose outputs' shapes follow from its operands'. As given here, it takes ``(x1, x2, group)``."""

    #: Its forward takes the route, the group, and the tensors.
    autograd: ClassVar[Any]
    returns_tuple: ClassVar[bool] = False

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        raise NotImplementedError

    def differentiable(self, route: Route, group: Group, tensors: Sequence[Tensor], split_dim: int) -> Any:
        return self.autograd.apply(route, group, *tensors)

    def to_node(self, *args: Any) -> tuple[Sequence[Tensor], Any, int]:
        """The kernel's arguments as a node of the graph takes them: tensors, the group, and ``split_dim``."""
        x1, x2, group, *optional = args
        return [x1, x2, *(each for each in optional if each is not None)], group, 0

    def from_node(self, tensors: Sequence[Tensor], group: Group, split_dim: int) -> tuple[Any, ...]:
        return *tensors[:2], group, *tensors[2:]


def traceable(function: Callable[P, R]) -> Callable[P, R]:
    """Eager for DTensors only."""

    @untraced
    def eagerly(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    @wraps(function)
    def operator(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() and find_dtensors(args, kwargs):
            return eagerly(*args, **kwargs)
        return function(*args, **kwargs)

    return operator


def fused(kernel: str, context: CallContext, *tensors: Tensor, split_dim: int = 0) -> Tensors:
    """A dense kernel's outputs, with their gradients."""
    if torch.compiler.is_compiling():
        assert context.group is not None
        return tuple(
            torch.ops.hyper_parallel.fused(kernel, tensors, context.group.group_name, context.backend, split_dim)
        )
    return _differentiable(kernel, context.route(tensors[0]), context.group, tensors, split_dim)


def _dense(name: str) -> DenseKernel:
    return cast(DenseKernel, KERNELS[name])


def _differentiable(kernel: str, route: Route, group: Group, tensors: Sequence[Tensor], split_dim: int) -> Tensors:
    return _as_tuple(_dense(kernel).differentiable(route, group, tensors, split_dim))


def _as_tuple(result: Any) -> Tensors:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class _TracedRoute(Route):
    """Puts each kernel into the graph as an opaque node."""

    def run(self, kernel: str, *args: Any) -> Any:
        tensors, group, split_dim = _dense(kernel).to_node(*args)
        node = torch.ops.hyper_parallel.kernel
        outputs = node(kernel, tensors, group.group_name, self.backend, self.strict, split_dim)
        return outputs if _dense(kernel).returns_tuple else outputs[0]


def _decompose(kernel: str, tensors: list[Tensor], name: Any, backend: str | None, split_dim: int) -> list[Tensor]:
    group = _resolve_process_group(name)
    chosen = CallContext(group, backend).route(tensors[0])
    return list(_differentiable(kernel, _TracedRoute(chosen.backend, chosen.strict), group, tensors, split_dim))


def _run(kernel: str, tensors: list[Tensor], name: Any, backend: str, strict: bool, split_dim: int) -> list[Tensor]:
    group = _resolve_process_group(name)
    route = replace(CallContext(group, PORTABLE).route(tensors[0]), backend=backend, strict=strict, ranks_alike=strict)
    args = _dense(kernel).from_node(tensors, group, split_dim)
    with torch.no_grad():
        return [output.contiguous() for output in _as_tuple(route.run(kernel, *args))]


def _shapes(kernel: str, tensors: list[Tensor], name: Any, backend: str, strict: bool, split_dim: int) -> list[Tensor]:
    shapes = _dense(kernel).output_shapes(tensors, _resolve_process_group(name).size(), split_dim)
    return [tensors[0].new_empty(shape) for shape in shapes]


_LIBRARY = torch.library.Library("hyper_parallel", "FRAGMENT")
_LIBRARY.define("fused(str kernel, Tensor[] tensors, str group, str? backend, int split_dim) -> Tensor[]")
_LIBRARY.define("kernel(str kernel, Tensor[] tensors, str group, str backend, bool insists, int split_dim) -> Tensor[]")
_LIBRARY.impl("fused", _decompose, "CompositeImplicitAutograd")
_LIBRARY.impl("kernel", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("kernel", _shapes, "Meta")
