"""The fused matmuls as users call them, on DTensors or on each rank's plain tensors.

x1 is (m, k), or (..., k) with the rows that the collective moves along ``sequence_dim``. x2 is (k, n), or (n, k) with
``trans_x2``. ``bias`` is (n,), and counts once. ``group`` is a mesh axis name or a process group; left out, it is
inferred from the layouts, or for plain tensors is the default group. ``backend`` left out is the device's.
"""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.dtensor.base import DTensorBase, Kwargs, plugin_for
from hyper_parallel.core.shard.ops.fused_matmul import check_options, group_axis_name
from hyper_parallel.core.shard.ops.fused_shapes import sequence_index
from hyper_parallel.mc2 import linear
from hyper_parallel.mc2.calling import (
    Group,
    Operator,
    Place,
    autocast,
    check_alike,
    check_optional_tensors,
    check_tensors,
)
from hyper_parallel.mc2.compiling import traceable


@traceable
def all_gather_matmul(
    input: Tensor,
    x2: Tensor,
    group: Group = None,
    world_size: int | None = None,
    *,
    bias: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    trans_input: bool = False,
    trans_x2: bool = False,
    sequence_dim: int = -2,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Gather the rows of ``input`` over the group and multiply by ``x2``. The arguments are MindSpore's.

    Returns the product and the gathered input, which is a 1-D empty tensor if ``gather_output`` is False.
    The group is the innermost axis that shards the rows.
    """
    options = {
        "bias": bias,
        "gather_index": gather_index,
        "gather_output": gather_output,
        "comm_turn": comm_turn,
        "trans_input": trans_input,
        "trans_x2": trans_x2,
    }
    names = "AllGatherMatmul", "AllGatherLinear"
    return _base_call(names, _gather, 0, input, x2, group, world_size, sequence_dim, backend, options)


@traceable
def matmul_reduce_scatter(
    input: Tensor,
    x2: Tensor,
    group: Group = None,
    world_size: int | None = None,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    comm_turn: int = 0,
    trans_input: bool = False,
    trans_x2: bool = False,
    sequence_dim: int = -2,
    backend: str | None = None,
) -> Any:
    """Multiply ``input`` by ``x2``, sum over the group, and keep this rank's rows. The arguments are MindSpore's.

    The group is an axis that shards k: left out, the innermost.
    """
    options = {
        "reduce_op": reduce_op,
        "bias": bias,
        "comm_turn": comm_turn,
        "trans_input": trans_input,
        "trans_x2": trans_x2,
    }
    names = "MatmulReduceScatter", "LinearReduceScatter"
    return _base_call(names, _scatter, 1, input, x2, group, world_size, sequence_dim, backend, options)


@traceable
def matmul_all_reduce(
    x1: Tensor,
    x2: Tensor,
    group: Group = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    backend: str | None = None,
) -> Any:
    """Multiply and sum over the group, an axis that shards k. Every rank gets the same result.

    On plain tensors, as in a row-parallel layer, every rank gives backward the same gradient of it, which counts once.
    """
    check_optional_tensors(bias=bias)
    operator = Operator("MatmulAllReduce", linear.all_reduce, 2, backend)
    return operator.call(*autocast(x1, x2), group, bias=bias, trans_x2=trans_x2)


@traceable
def matmul_all_reduce_add_rms_norm(
    x1: Tensor,
    x2: Tensor,
    residual: Tensor,
    gamma: Tensor,
    group: Group = None,
    *,
    bias: Tensor | None = None,
    epsilon: float = 1e-6,
    trans_x2: bool = False,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """``y = matmul_all_reduce(x1, x2) + bias + residual``. Returns y, and its RMS norm over n times ``gamma`` (n,)."""
    check_tensors(residual=residual, gamma=gamma)
    check_optional_tensors(bias=bias)
    operator = Operator("MatmulAllReduceAddRmsNorm", linear.all_reduce_add_rms_norm, 4, backend)
    return operator.call(*autocast(x1, x2), residual, gamma, group, bias=bias, epsilon=epsilon, trans_x2=trans_x2)


@traceable
def all_to_all_matmul(
    x1: Tensor,
    x2: Tensor,
    group: Group = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    sequence_dim: int = -2,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Move the group from x1's k to its rows, then multiply. Returns the product and the exchanged x1.

    On plain tensors: (W*m, k) and (W*k, n) give (m, n) and (m, W*k).
    """
    check_optional_tensors(bias=bias)
    operator = Operator("AllToAllMatmul", linear.all_to_all_first, 2, backend)
    return operator.call(*autocast(x1, x2), group, bias=bias, trans_x2=trans_x2, sequence_dim=sequence_dim)


@traceable
def matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    group: Group = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    sequence_dim: int = -2,
    backend: str | None = None,
) -> Any:
    """Multiply, then move the group from the product's rows to its n.

    On plain tensors: (m, k) and (k, W*n), with a bias of W*n, give (W*m, n).
    """
    check_optional_tensors(bias=bias)
    operator = Operator("MatmulAllToAll", linear.all_to_all_last, 2, backend)
    return operator.call(*autocast(x1, x2), group, bias=bias, trans_x2=trans_x2, sequence_dim=sequence_dim)


@traceable
def reverse_all_to_all(x: Tensor, group: Group = None, *, backend: str | None = None) -> Any:
    """From all tokens of this rank's heads to all heads of this rank's tokens: (W*S, H, D) to (S, W*H, D).

    On rank r of W, ``out[s, p*H + h]`` is rank p's ``x[r*S + s, h]``.
    """
    _check_heads(x=x)
    return Operator("ReverseAllToAll", linear.heads_to_tokens, 1, backend).call(x, group)


@traceable
def qkv_all_to_all(
    q: Tensor, k: Tensor, v: Tensor, group: Group = None, *, backend: str | None = None
) -> tuple[Any, Any, Any]:
    """From all heads of this rank's tokens to all tokens of this rank's heads: each (S, W*H, D) to (W*S, H, D).

    On rank r of W, ``out[p*S + s, h]`` is rank p's ``q[s, r*H + h]``. The three may differ in S, H and D.
    """
    _check_heads(q=q, k=k, v=v)
    return Operator("QkvAllToAll", linear.tokens_to_heads, 3, backend).call(q, k, v, group)


def _check_heads(**tensors: Tensor) -> None:
    check_alike(**tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != 3:
            raise ValueError(f"{name} must be 3-D (tokens, heads, head size), not {tuple(tensor.shape)}")


def _base_call(
    names: tuple[str, str],
    local: Any,
    group_dim: int,
    x1: Any,
    x2: Any,
    group: Group,
    size: int | None,
    sequence_dim: int,
    backend: str | None,
    options: Kwargs,
) -> Any:
    """Upstream's rules know two matrices and no bias. Any other call has a rule of its own, under the second name."""
    if not isinstance(x1, Tensor) and (plugin := plugin_for(x1)):
        if backend is not None or sequence_dim not in (0, -2):
            raise ValueError("for MindSpore tensors the device chooses the back end, and the operands are matrices")
        return plugin.fused_matmul(names[0], x1, x2, group, size, **options)
    x1, x2 = autocast(x1, x2)
    check_optional_tensors(bias=options["bias"])
    if x1.ndim > 2 or options["bias"] is not None:
        operator = Operator(names[1], local, 2, backend)
        return operator.call(x1, x2, group, world_size=size, sequence_dim=sequence_dim, **options)
    if x1.ndim == 2:
        sequence_index(2, sequence_dim)
    if isinstance(x1, DTensorBase):  # rules written for upstream expect to be told both
        mesh, dims = x1.device_mesh, x1._layout.sharding.dims
        if group is None and len(dims) == 2:
            group = group_axis_name(mesh, None, dims[group_dim])
        if size is None and isinstance(group, ProcessGroup):
            size = group.size()
        elif size is None and group in mesh.axis_names:
            size = mesh.size(group)
    return Operator(names[0], local, 2, backend).call(x1, x2, group, size, **options)


def _gather(place: Place, x1: Tensor, x2: Tensor, world_size: int | None = None, **options: Any) -> Any:
    gather_output = options.pop("gather_output", True)
    return linear.all_gather(place, x1, x2, gather_output=gather_output, **_implemented(place, world_size, options))


def _scatter(place: Place, x1: Tensor, x2: Tensor, world_size: int | None = None, **options: Any) -> Any:
    whole = options.pop("whole_gradient", False)
    return linear.reduce_scatter(place, x1, x2, whole_gradient=whole, **_implemented(place, world_size, options))


def _implemented(place: Place, world_size: int | None, options: Kwargs) -> Kwargs:
    """The options that may vary. The others must be at their defaults."""
    defaults = {"bias": None, "trans_x2": False, "sequence_dim": -2}
    check_options(bias=None, **{name: value for name, value in options.items() if name not in defaults})
    if world_size not in (None, place.size):
        raise ValueError(f"world_size is {world_size}, but the group has {place.size} ranks")
    return {name: options.get(name, default) for name, default in defaults.items()}
