"""All-gather then matmul, and matmul then reduce-scatter. Each is the other's backward.

x1 is (m, k), or (..., k) with the rows that the collective moves along ``sequence_dim``. x2 is (k, n), or (n, k) with
``trans_x2``. ``bias`` is (n,), and counts once. ``group`` is a mesh axis name or a process group; left out, it is
inferred from the layouts, or for plain tensors is the default group. ``backend`` left out is the device's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from hyper_parallel.core.dtensor.base import DTensorBase, Kwargs, plugin_for
from hyper_parallel.core.shard.ops.fused_matmul import check_options, group_axis_name
from hyper_parallel.core.shard.ops.fused_shapes import sequence_index
from hyper_parallel.mc2.backends import PORTABLE, Route
from hyper_parallel.mc2.calling import CallContext, GroupArgument, Operator, autocast, check_optional_tensors, declare
from hyper_parallel.mc2.compiling import DenseKernel, Shapes, fused, traceable
from hyper_parallel.mc2.gradients import Gradients, fresh, keep_factors, keep_moved, weight_gradient
from hyper_parallel.mc2.kernels import Group, Pair
from hyper_parallel.mc2.limits import LONG_K, LONG_K_SMALL_PRODUCT, TO_8, TO_64, Case, Form, Forms, powers
from hyper_parallel.mc2.linear import Batch, biased, checked_weight
from hyper_parallel.mc2.npu_backend import dense_call, packed
from hyper_parallel.mc2.steps import gather, matmul, reduce_scatter

__all__ = ["all_gather_matmul", "matmul_reduce_scatter"]


class AllGatherMatmul(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Pair:
        return keep_moved(ctx, route, group, x2, *route.run("all_gather_matmul", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_gathered: Tensor | None) -> Gradients:
        gathered, x2 = ctx.saved_tensors
        of_x1 = None
        if x2 is not None and of_product is not None:
            of_x1 = MatmulReduceScatter.apply(*ctx.call, of_product, x2.t(), of_gathered)
        elif x2 is not None and of_gathered is not None:
            of_x1 = MatmulReduceScatter.apply(*ctx.call, of_gathered[:, :0], x2.t()[:0], of_gathered)
        return None, None, of_x1, weight_gradient(ctx, gathered, of_product)


class MatmulReduceScatter(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor, addend: Tensor | None) -> Tensor:
        keep_factors(ctx, route, group, x1, x2)
        return fresh(route.run("matmul_reduce_scatter", x1, x2, group, addend))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x1, x2 = ctx.saved_tensors
        right = gradient.new_empty(gradient.shape[1], 0) if x2 is None else x2.t()
        of_x1, whole = AllGatherMatmul.apply(*ctx.call, gradient, right)
        of_addend = whole if ctx.needs_input_grad[4] else None
        return None, None, None if x2 is None else of_x1, weight_gradient(ctx, x1, whole), of_addend


class LinearReduceScatter(MatmulReduceScatter):
    """With a bias after the sum. Its gradient is over all ranks' rows, and so needs no all-reduce later."""

    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor, bias: Any) -> Tensor:
        ctx.bias_dtype = bias.dtype
        return (MatmulReduceScatter.forward(ctx, route, group, x1, x2, None) + bias).to(x1.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        *of_factors, whole = MatmulReduceScatter.backward(ctx, gradient)
        return *of_factors, None if whole is None else whole.sum(0, dtype=ctx.bias_dtype)


def _forms(operator: str, newer: str, sizes_950: Mapping[str, range]) -> Forms:
    return {
        "A2": [Form(operator, TO_8, LONG_K, one_communicator=True)],
        "A3": [Form(operator, powers(2, 32), LONG_K)],
        "950": [Form(newer, TO_64, sizes_950)],
    }


class GatherKernel(DenseKernel):
    """(m, k) and (k, n) to the product (W*m, n) and the gathered x1."""

    name = "all_gather_matmul"
    autograd, returns_tuple = AllGatherMatmul, True
    forms = _forms("npu_all_gather_base_mm", "npu_all_gather_quant_mm", LONG_K)

    def portable(self, x1: Tensor, x2: Tensor, group: Group, batches: int = 1) -> Pair:
        """The rows are those of ``batches`` sequences, one after the other, and each is moved by itself."""
        gathered = _in_batches(gather, x1, group, batches)
        return matmul(gathered, x2), gathered

    def torch_npu(self, x1: Tensor, x2: Tensor, group: Group) -> Pair:
        call = dense_call(self.name, x1, x2, group)
        product, gathered, *_ = call(x1.contiguous(), packed(x2), *call.address, gather_output=True)
        return product, gathered

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        (m, k), n = tensors[0].shape, tensors[1].shape[1]
        return [(m * ranks, n), (m * ranks, k)]

    def backward_cases(self, case: Case) -> list[Case]:
        return [case._replace(kernel="matmul_reduce_scatter", m=case.m * case.ranks, k=case.n, n=case.k)]


class ScatterKernel(DenseKernel):
    """(W*m, k) and (k, n) to (m, n). Backward may give ``addend`` (W*m, n), which joins the product."""

    name = "matmul_reduce_scatter"
    divided = ("m",)
    forms = _forms("npu_mm_reduce_scatter_base", "npu_quant_mm_reduce_scatter", LONG_K_SMALL_PRODUCT)

    def portable(self, x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None, batches: int = 1) -> Tensor:
        product = matmul(x1, x2)
        return _in_batches(reduce_scatter, product if addend is None else product.add_(addend), group, batches)

    def torch_npu(self, x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
        unsupported = None if addend is None else "it cannot add the gathered input's own gradient"
        call = dense_call(self.name, x1, x2, group, unsupported)
        result = call(x1.contiguous(), packed(x2), *call.address, reduce_op="sum")
        return result if isinstance(result, Tensor) else result[0]

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        m, n = tensors[0].shape[0], tensors[1].shape[1]
        return [(m // ranks, n)]

    def backward_cases(self, case: Case) -> list[Case]:
        return [case._replace(kernel="all_gather_matmul", m=case.m // case.ranks, k=case.n, n=case.k)]

    def differentiable(self, route: Route, group: Group, tensors: Sequence[Tensor], split_dim: int) -> Tensor:
        return MatmulReduceScatter.apply(route, group, *tensors, None)

    def from_node(self, tensors: Sequence[Tensor], group: Group, split_dim: int) -> tuple[Any, ...]:
        return *tensors[:2], group, tensors[2] if len(tensors) > 2 else None


def _in_batches(collective: Callable[..., Tensor], rows: Tensor, group: Group, batches: int) -> Tensor:
    if batches == 1:
        return collective(rows, group)
    return collective(rows.unflatten(0, (batches, len(rows) // batches)), group, 1).flatten(0, 1)


@declare(GatherKernel, "AllGatherMatmul", "AllGatherLinear")
@traceable
def all_gather_matmul(
    input: Tensor,
    x2: Tensor,
    group: GroupArgument = None,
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


@declare(ScatterKernel, "MatmulReduceScatter", "LinearReduceScatter")
@traceable
def matmul_reduce_scatter(
    input: Tensor,
    x2: Tensor,
    group: GroupArgument = None,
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


def _base_call(
    names: tuple[str, str],
    local: Any,
    group_dim: int,
    x1: Any,
    x2: Any,
    group: GroupArgument,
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


def _gather(context: CallContext, x1: Tensor, x2: Tensor, world_size: int | None = None, **options: Any) -> Pair:
    gather_output = options.pop("gather_output", True)
    bias, trans_x2, sequence_dim = _implemented(context, world_size, options)
    weight, batch = checked_weight(x1, x2, bias, trans_x2), Batch.of(x1, sequence_dim)
    length = batch.length * context.size
    if route := _batched_route(context, x1, batch):
        product, gathered = AllGatherMatmul.apply(route, context.group, x1.flatten(0, -2), weight)
        gathered = batch.unflattened(gathered, length) if gather_output else x1.new_empty(0)
        return batch.unflattened(biased(product, bias), length), gathered
    product, gathered = fused(GatherKernel.name, context, batch.rows(x1), weight)
    gathered = batch.restore(gathered, length) if gather_output else x1.new_empty(0)
    return biased(batch.restore(product, length), bias), gathered


def _scatter(context: CallContext, x1: Tensor, x2: Tensor, world_size: int | None = None, **options: Any) -> Tensor:
    """The bias gets the gradient of this rank's rows, unless the rule has asked for the whole."""
    whole_gradient = options.pop("whole_gradient", False)
    bias, trans_x2, sequence_dim = _implemented(context, world_size, options)
    weight, batch = checked_weight(x1, x2, bias, trans_x2), Batch.of(x1, sequence_dim)
    context.check_divides(batch.length, "rows of x1")
    route, length = _batched_route(context, x1, batch), batch.length // context.size
    rows, shaped = (x1.flatten(0, -2), batch.unflattened) if route else (batch.rows(x1), batch.restore)
    if whole_gradient and bias is not None:
        return shaped(LinearReduceScatter.apply(route or context.route(x1), context.group, rows, weight, bias), length)
    if route:
        product = MatmulReduceScatter.apply(route, context.group, rows, weight, None)
    else:
        (product,) = fused(ScatterKernel.name, context, rows, weight)
    return biased(shaped(product, length), bias)


def _implemented(context: CallContext, world_size: int | None, options: Kwargs) -> list[Any]:
    """``bias``, ``trans_x2`` and ``sequence_dim``. The other options must be at their defaults."""
    defaults = {"bias": None, "trans_x2": False, "sequence_dim": -2}
    check_options(bias=None, **{name: value for name, value in options.items() if name not in defaults})
    if world_size not in (None, context.size):
        raise ValueError(f"world_size is {world_size}, but the group has {context.size} ranks")
    return [options.get(name, default) for name, default in defaults.items()]


def _batched_route(context: CallContext, x1: Tensor, batch: Batch) -> Route | None:
    """Reordering the rows would copy the wide side of the product twice, where the collective copies the narrow one."""
    if torch.compiler.is_compiling() or (batches := prod(x1.shape[: batch.dim])) <= 1:
        return None
    route = context.route(x1)
    return replace(route, batches=batches) if route.backend == PORTABLE else None
