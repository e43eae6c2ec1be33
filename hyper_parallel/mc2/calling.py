"""From a user's call to one rank's work: the rule for DTensors, the process group, the back end, and autocast."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.dtensor.base import find_dtensors
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.shard._op_dispatch import _OP_DISPATCHER
from hyper_parallel.mc2 import backends, kernels
from hyper_parallel.mc2.steps import is_autocasting, size_of

#: A mesh axis name, a process group, or None to infer it.
GroupArgument = str | ProcessGroup | None

#: For the checking mode: it gets the operator, process group, tensors and options, and a rank's work to call.
AROUND: ContextVar[Callable[..., Any] | None] = ContextVar("around_local_work", default=None)


F = TypeVar("F", bound=Callable[..., Any])


class Declared(NamedTuple):
    function: Callable[..., Any]
    kernel: kernels.Kernel


#: Every fused operator, by the name of its rule.
OPERATORS: dict[str, Declared] = {}


def declare(kernel: type[kernels.Kernel], *rules: str) -> Callable[[F], F]:
    """Register a public function, which dispatches to these rules and runs this kernel."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(rules, Declared(function, kernels.KERNELS[kernel.name])))
        return function

    return register


class CallContext(NamedTuple):
    """Where a call runs."""

    group: kernels.Group
    backend: str | None
    on_mesh: bool = False
    uneven: bool = False

    @property
    def size(self) -> int:
        return size_of(self.group)

    def route(self, tensor: Tensor) -> backends.Route:
        route = backends.Route.choose(self.backend, tensor.device.type, self.group, self.uneven)
        return replace(route, ranks_alike=not self.uneven and (self.on_mesh or route.strict))

    def check_divides(self, length: int, what: str) -> None:
        if length % self.size:
            raise ValueError(f"the number of {what}, {length}, does not divide among {self.size} ranks")


@dataclass(frozen=True)
class Operator:
    """``local(place, *tensors, **options)`` under a rule's name. It knows the mesh, so a rule may pass an axis name."""

    name: str
    local: Callable[..., Any]
    #: How many positional arguments come before the group.
    operands: int
    backend: str | None = None
    mesh: DeviceMesh | None = None
    uneven: bool = False

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **options: Any) -> Any:
        group = args[self.operands]
        if self.mesh is None or isinstance(group, ProcessGroup):
            ranks: kernels.Group = _plain_group(group)
        else:
            ranks = self.mesh.get_group(group) if self.mesh.size(self.mesh.axis_index(group)) > 1 else None
        context = CallContext(ranks, self.backend, self.mesh is not None, self.uneven)
        tensors, rest = args[: self.operands], args[self.operands + 1 :]
        if torch.compiler.is_compiling() or (around := AROUND.get()) is None:
            return self.local(context, *tensors, *rest, **options)
        return around(self, ranks, tensors, options, partial(self.local, context, *tensors, *rest, **options))

    def call(self, *args: Any, **options: Any) -> Any:
        if self.backend is not None and not torch.compiler.is_compiling():
            backends.load(self.backend)
        distributed = find_dtensors(args, options)
        if not distributed:
            return self(*args, **options)
        mesh = distributed[0].device_mesh
        even = all(each._layout.sharding.is_even(each._shape, each.device_mesh.mesh_shape) for each in distributed)
        return _OP_DISPATCHER.dispatch(replace(self, mesh=mesh, uneven=not even), args, options)


def _plain_group(group: GroupArgument) -> ProcessGroup:
    if isinstance(group, ProcessGroup):
        return group
    if group is not None:
        raise ValueError(f"plain tensors have no mesh, so the group must be a process group, not {group!r}")
    if dist.group.WORLD is None:
        raise ValueError("plain tensors need a process group: call torch.distributed.init_process_group first")
    return dist.group.WORLD


def check_tensors(**tensors: Any) -> None:
    if not all(isinstance(each, Tensor) for each in tensors.values()):
        kinds = " and ".join(type(each).__name__ for each in tensors.values())
        raise TypeError(f"{' and '.join(tensors)} must be {'tensors' if len(tensors) > 1 else 'a tensor'}, not {kinds}")


def check_optional_tensors(**tensors: Any) -> None:
    check_tensors(**{name: each for name, each in tensors.items() if each is not None})


def check_alike(**tensors: Tensor) -> None:
    check_tensors(**tensors)
    dtypes = [each.dtype for each in tensors.values()]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise ValueError(f"{' and '.join(tensors)} must have the same dtype, not {' and '.join(map(str, dtypes))}")


def check_factors(**factors: Tensor) -> None:
    check_alike(**factors)
    dtype = next(iter(factors.values())).dtype
    if dtype.itemsize == 1 or dtype == torch.int16:
        raise ValueError(
            f"{' and '.join(factors)} are {dtype}, which cannot hold their product: "
            "call the operator's quantised form, or convert them"
        )


def autocast(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors as ``torch.matmul`` would take them. Casting first halves what travels."""
    check_tensors(x1=x1, x2=x2)
    device = x1.device.type
    if not is_autocasting(device):
        return x1, x2
    dtype, castable = torch.get_autocast_dtype(device), (torch.float16, torch.bfloat16, torch.float32)
    return x1.to(dtype) if x1.dtype in castable else x1, x2.to(dtype) if x2.dtype in castable else x2
