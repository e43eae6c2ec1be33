"""The fused operators as users call them. Arguments after the group are MindSpore's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.dtensor.base import Kwargs, find_dtensors
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.sharding import Shape
from hyper_parallel.core.shard._op_dispatch import _OP_DISPATCHER
from hyper_parallel.core.shard.ops.fused_matmul import (
    Operands,
    check_options,
    distributed_shape,
    group_axis_name,
    product_shape,
)
from hyper_parallel.core.shard.ops.parallel_ops_register import SHAPE_FUNCTIONS
from hyper_parallel.mc2 import backends

Group = str | ProcessGroup | None


def all_gather_matmul(
    input: Tensor,
    x2: Tensor,
    group: Group = None,
    world_size: int | None = None,
    *,
    bias: None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    trans_input: bool = False,
    trans_x2: bool = False,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Gather the rows of ``input`` (m, k) over the group and multiply by ``x2`` (k, n).

    Returns the product and the gathered input, which is a 1-D empty tensor if ``gather_output`` is False.
    ``group`` is a mesh axis name or a process group. Left out, it is the innermost axis that shards m, or
    for plain tensors the default group. With ``trans_x2``, x2 is (n, k). ``backend`` is "portable" or "triton".
    """
    options = {
        "bias": bias,
        "gather_index": gather_index,
        "gather_output": gather_output,
        "comm_turn": comm_turn,
        "trans_input": trans_input,
        "trans_x2": trans_x2,
    }
    return _call(_Kernel("AllGatherMatmul", _gather_locally, backend), 0, input, x2, group, world_size, options)


def matmul_reduce_scatter(
    input: Tensor,
    x2: Tensor,
    group: Group = None,
    world_size: int | None = None,
    *,
    reduce_op: str = "sum",
    bias: None = None,
    comm_turn: int = 0,
    trans_input: bool = False,
    trans_x2: bool = False,
    backend: str | None = None,
) -> Any:
    """Multiply ``input`` (m, k) by ``x2`` (k, n), sum over the group, and keep this rank's block of rows.

    ``group`` is a mesh axis name or a process group. Left out, it is the innermost axis that shards k, or
    for plain tensors the default group. With ``trans_x2``, x2 is (n, k). ``backend`` is "portable" or "triton".
    """
    options = {
        "reduce_op": reduce_op,
        "bias": bias,
        "comm_turn": comm_turn,
        "trans_input": trans_input,
        "trans_x2": trans_x2,
    }
    return _call(_Kernel("MatmulReduceScatter", _scatter_locally, backend), 1, input, x2, group, world_size, options)


def matmul_all_reduce(
    x1: Tensor, x2: Tensor, group: ProcessGroup | None = None, *, backend: str | None = None
) -> Tensor:
    """Multiply ``x1`` (m, k) by ``x2`` (k, n) and sum over the group. Every rank gets the same (m, n) result.

    As in a row-parallel layer, every rank gives backward the same gradient of it, which counts once.
    """
    ranks = _plain_call("matmul_all_reduce", group, x1=x1, x2=x2)
    product_shape(x1.shape, x2.shape, trans_x2=False)
    return backends.load(backend).matmul_all_reduce(x1, x2, ranks)


def reverse_all_to_all(x: Tensor, group: ProcessGroup | None = None, *, backend: str | None = None) -> Tensor:
    """From all tokens of this rank's heads to all heads of this rank's tokens: (W*S, H, D) to (S, W*H, D).

    On rank r of W, ``out[s, p*H + h]`` is rank p's ``x[r*S + s, h]``.
    """
    return _exchange("reverse_all_to_all", group, backend, split_dim=0, x=x)[0]


def qkv_all_to_all(
    q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup | None = None, *, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """From all heads of this rank's tokens to all tokens of this rank's heads: each (S, W*H, D) to (W*S, H, D).

    On rank r of W, ``out[p*S + s, h]`` is rank p's ``q[s, r*H + h]``. The three may differ in S, H and D.
    """
    q, k, v = _exchange("qkv_all_to_all", group, backend, split_dim=1, q=q, k=k, v=v)
    return q, k, v


def _exchange(
    operator: str, group: ProcessGroup | None, backend: str | None, split_dim: int, **tensors: Tensor
) -> tuple[Tensor, ...]:
    ranks = _plain_call(operator, group, **tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != 3:
            raise ValueError(f"{name} must be 3-D (tokens, heads, head size), not {tuple(tensor.shape)}")
        _check_divides(tensor.shape[split_dim], f"{('tokens', 'heads')[split_dim]} of {name}", ranks)
    return backends.load(backend).all_to_all(tuple(tensors.values()), ranks, split_dim)


def _plain_call(operator: str, group: Group, **tensors: Tensor) -> ProcessGroup:
    """Check the operands of an operator that has no layout rule, and give its group."""
    if find_dtensors(tuple(tensors.values())):
        raise TypeError(f"{operator} takes plain tensors, not DTensors: pass x.to_local() and mesh.get_group(axis)")
    _check_tensors(**tensors)
    return _plain_group(group)


def _call(kernel: "_Kernel", group_dim: int, x1: Any, x2: Any, group: Group, size: int | None, opts: Kwargs) -> Any:
    backends.load(kernel.backend)
    operands = find_dtensors((x1, x2))
    if not operands:
        return kernel(x1, x2, group, size, **opts)
    # Rules written for upstream expect to be told both.
    mesh, dims = operands[0].device_mesh, operands[0].layout.sharding.dims
    if group is None and len(dims) == 2:
        group = group_axis_name(mesh, None, dims[group_dim])
    if size is None and isinstance(group, ProcessGroup):
        size = group.size()
    elif size is None and group in mesh.axis_names:
        size = mesh.size(group)
    return _OP_DISPATCHER.dispatch(
        _Kernel(kernel.name, kernel.local, kernel.backend, mesh), (x1, x2, group, size), opts
    )


@dataclass(frozen=True)
class _Kernel:
    """The operator on local tensors. It knows the mesh, so that a rule may pass an axis name through."""

    name: str
    local: Callable[..., Any]
    backend: str | None
    mesh: DeviceMesh | None = None

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(
        self,
        x1: Tensor,
        x2: Tensor,
        group: Group,
        world_size: int | None = None,
        *,
        trans_x2: bool = False,
        **options: Any,
    ) -> Any:
        flags = {"gather_output": options.pop("gather_output")} if "gather_output" in options else {}
        check_options(**{"bias": None, **options})
        _check_tensors(x1=x1, x2=x2)
        product_shape(x1.shape, x2.shape, trans_x2)
        ranks = self._process_group(group)
        size = 1 if ranks is None else ranks.size()
        if world_size not in (None, size):
            raise ValueError(f"world_size is {world_size}, but the group has {size} ranks")
        return self.local(backends.load(self.backend), x1, x2.t() if trans_x2 else x2, ranks, **flags)

    def _process_group(self, group: Group) -> ProcessGroup | None:
        if self.mesh is None or isinstance(group, ProcessGroup):
            return _plain_group(group)
        return self.mesh.get_group(group) if self.mesh.size(self.mesh.axis_index(group)) > 1 else None


def _plain_group(group: Group) -> ProcessGroup:
    if isinstance(group, ProcessGroup):
        return group
    if group is not None:
        raise ValueError(f"plain tensors have no mesh, so the group must be a process group, not {group!r}")
    if dist.group.WORLD is None:
        raise ValueError("plain tensors need a process group: call torch.distributed.init_process_group first")
    return dist.group.WORLD


def _check_tensors(**tensors: Tensor) -> None:
    names, operands = " and ".join(tensors), tensors.values()
    if not all(isinstance(each, Tensor) for each in operands):
        raise TypeError(f"{names} must be tensors, not {' and '.join(type(each).__name__ for each in operands)}")
    if len({each.dtype for each in operands}) > 1:
        raise ValueError(f"{names} must have the same dtype, not {' and '.join(str(each.dtype) for each in operands)}")


def _check_divides(length: int, what: str, group: ProcessGroup | None) -> None:
    if group is not None and length % group.size():
        raise ValueError(f"the number of {what}, {length}, does not divide among {group.size()} ranks")


def _gather_locally(
    backend: backends.Backend, x1: Tensor, x2: Tensor, group: ProcessGroup | None, gather_output: bool = True
) -> Any:
    product, gathered = backend.all_gather_matmul(x1, x2, group)
    return product, gathered if gather_output else x1.new_empty(0)


def _scatter_locally(backend: backends.Backend, x1: Tensor, x2: Tensor, group: ProcessGroup | None) -> Tensor:
    _check_divides(x1.shape[0], "rows of x1", group)
    return backend.matmul_reduce_scatter(x1, x2, group)


def _checked_sizes(x1: Any, x2: Any, group: Group, world_size: int | None, trans_x2: bool, scatters: bool) -> Shape:
    """m, k and n. A rule written for upstream sees no sizes, and blocks of unequal size would hang the ranks."""
    sizes = distributed_shape(x1, x2, trans_x2)
    _check_tensors(x1=x1, x2=x2)
    operands = Operands.read(x1.layout, x2.layout, trans_x2)
    name = group_axis_name(operands.mesh, group, operands.k1 if scatters else operands.m)
    axis = operands.group_axis(name, world_size)
    operands.check_rows(sizes[0], (*operands.m, axis) if scatters and axis not in operands.m else operands.m)
    return sizes


def _gather_shapes(x1: Any, x2: Any, group: Group, world_size: int | None, **options: Any) -> list[Shape | None]:
    m, k, n = _checked_sizes(x1, x2, group, world_size, options.get("trans_x2", False), scatters=False)
    return [(m, n), (m, k) if options.get("gather_output", True) else (0,)]


def _scatter_shapes(x1: Any, x2: Any, group: Group, world_size: int | None, **options: Any) -> list[Shape | None]:
    m, _, n = _checked_sizes(x1, x2, group, world_size, options.get("trans_x2", False), scatters=True)
    return [(m, n)]


SHAPE_FUNCTIONS.update(AllGatherMatmul=_gather_shapes, MatmulReduceScatter=_scatter_shapes)
