"""The operators under ``torch.compile``.

On plain tensors, a dense operator is one node of the graph, and its backward another. DTensors, and the operators
whose shapes depend on values, run eagerly between two graphs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from hyper_parallel.core.dtensor.base import find_dtensors
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.mc2 import gradients
from hyper_parallel.mc2.backends import PORTABLE, Route
from hyper_parallel.mc2.calling import Place
from hyper_parallel.mc2.kernels import Group

P = ParamSpec("P")
R = TypeVar("R")
Tensors = tuple[Tensor, ...]

_FUNCTIONS: dict[str, Any] = {
    "all_gather_matmul": gradients.AllGatherMatmul,
    "matmul_all_reduce": gradients.MatmulAllReduce,
    "all_to_all_matmul": gradients.AllToAllMatmul,
    "matmul_all_to_all": gradients.MatmulAllToAll,
}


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


def fused(kernel: str, place: Place, *tensors: Tensor, split_dim: int = 0) -> Tensors:
    """A dense kernel's outputs, with their gradients."""
    if torch.compiler.is_compiling():
        assert place.group is not None
        return tuple(torch.ops.hyper_parallel.fused(kernel, tensors, place.group.group_name, place.backend, split_dim))
    return _differentiable(kernel, place.route(tensors[0]), place.group, tensors, split_dim)


def _differentiable(kernel: str, route: Route, group: Group, tensors: Sequence[Tensor], split_dim: int) -> Tensors:
    if kernel == "all_to_all":
        return gradients.AllToAll.apply(route, group, split_dim, *tensors)
    if kernel == "matmul_reduce_scatter":
        return (gradients.MatmulReduceScatter.apply(route, group, *tensors, None),)
    return _as_tuple(_FUNCTIONS[kernel].apply(route, group, *tensors))


def _as_tuple(result: Any) -> Tensors:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class _TracedRoute(Route):
    """Puts each kernel into the graph as an opaque node."""

    def run(self, kernel: str, *args: Any) -> Any:
        if kernel == "all_to_all":
            tensors, group, split_dim = args
        else:
            x1, x2, group, *addend = args
            tensors, split_dim = [x1, x2, *(each for each in addend if each is not None)], 0
        node = torch.ops.hyper_parallel.kernel
        outputs = node(kernel, tensors, group.group_name, self.backend, self.insists, split_dim)
        return outputs[0] if kernel.startswith("matmul") else outputs


def _decompose(kernel: str, tensors: list[Tensor], name: Any, backend: str | None, split_dim: int) -> list[Tensor]:
    group = _resolve_process_group(name)
    chosen = Place(group, backend).route(tensors[0])
    return list(_differentiable(kernel, _TracedRoute(chosen.backend, chosen.insists), group, tensors, split_dim))


def _run(kernel: str, tensors: list[Tensor], name: Any, backend: str, insists: bool, split_dim: int) -> list[Tensor]:
    group = _resolve_process_group(name)
    route = replace(Place(group, PORTABLE).route(tensors[0]), backend=backend, insists=insists, alike=insists)
    args: list[Any] = [tuple(tensors), group, split_dim] if kernel == "all_to_all" else [*tensors[:2], group]
    if kernel == "matmul_reduce_scatter":
        args.append(tensors[2] if len(tensors) > 2 else None)
    with torch.no_grad():
        return [output.contiguous() for output in _as_tuple(route.run(kernel, *args))]


def _shapes(kernel: str, tensors: list[Tensor], name: Any, backend: str, insists: bool, split_dim: int) -> list[Tensor]:
    size = _resolve_process_group(name).size()

    def turned(shape: Sequence[int], dim: int) -> tuple[int, ...]:
        return tuple(n // size if at == dim else n * size if at == 1 - dim else n for at, n in enumerate(shape))

    if kernel == "all_to_all":
        return [tensor.new_empty(turned(tensor.shape, split_dim)) for tensor in tensors]
    (m, k), n = tensors[0].shape, tensors[1].shape[1]
    shapes: dict[str, list[tuple[int, ...]]] = {
        "all_gather_matmul": [(m * size, n), (m * size, k)],
        "matmul_reduce_scatter": [(m // size, n)],
        "matmul_all_reduce": [(m, n)],
        "all_to_all_matmul": [(m // size, n), turned((m, k), 0)],
        "matmul_all_to_all": [turned((m, n), 1)],
    }
    return [tensors[0].new_empty(shape) for shape in shapes[kernel]]


_LIBRARY = torch.library.Library("hyper_parallel", "FRAGMENT")
_LIBRARY.define("fused(str kernel, Tensor[] tensors, str group, str? backend, int split_dim) -> Tensor[]")
_LIBRARY.define("kernel(str kernel, Tensor[] tensors, str group, str backend, bool insists, int split_dim) -> Tensor[]")
_LIBRARY.impl("fused", _decompose, "CompositeImplicitAutograd")
_LIBRARY.impl("kernel", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("kernel", _shapes, "Meta")
