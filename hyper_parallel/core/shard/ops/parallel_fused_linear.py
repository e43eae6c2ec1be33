"""The rules of the fused matmuls with batches, bias and scales. A quantised form has the rule of its plain one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import GradientHints
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Axes, Shape
from hyper_parallel.core.shard.ops.fused_rule import Call, Dims, FusedRule
from hyper_parallel.core.shard.ops.fused_shapes import check_norm, linear_sizes, sequence_index


class Product(NamedTuple):
    """``x1 @ x2``: its shape, and the axes that shard each dimension."""

    shape: Shape
    rows: Dims
    k1: Axes
    k2: Axes
    n: Axes
    sequence_dim: int

    @staticmethod
    def read(call: Call) -> "Product":
        transposed = call.options["trans_x2"]
        first, second = call.unpacked("x1", -1), call.unpacked("x2", -1 if transposed else -2)
        _, columns = linear_sizes(first, second, call.shapes.get("bias"), transposed)
        call.check_scale("x1", first)
        call.check_scale("x2", second)
        k2, n = call.dims("x2")[:: -1 if transposed else 1]
        if "bias" in call.layouts:
            call.check_alike("bias", call.dims("bias")[0], n, "x2's n")
        return Product((*first[:-1], columns), call.dims("x1")[:-1], call.dims("x1")[-1], k2, n, _sequence_dim(call))

    def with_sequence(self, move: Callable[[int, Axes, str], Axes]) -> Dims:
        at = self.sequence_dim
        return (*self.rows[:at], move(self.shape[at], self.rows[at], "rows of x1"), *self.rows[at + 1 :])

    def summed(self, call: Call) -> Axes:
        call.check_alike("x2's k", self.k2, self.k1, "x1's")
        return self.k1

    def left_to_sum(self, call: Call) -> Axes:
        """After a reduction over the group."""
        if call.axis not in self.summed(call):
            raise ValueError(f"the group {call.group!r} must shard k, or the sum would count the product again")
        return tuple(axis for axis in self.k1 if axis != call.axis)


def _sequence_dim(call: Call) -> int:
    return sequence_index(len(call.shapes["x1"]), call.options.get("sequence_dim", 0))


class LinearRule(FusedRule):
    operand_names: Sequence[str] = ("x1", "x2")

    def __init_subclass__(cls) -> None:
        cls._is_pure = cls.__module__ == __name__  # a user's may do anything in any step

    def group_dim(self, call: Call) -> int:
        return -1

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Any, cache_values: Sequence[Any], *_: Any
    ) -> Callable[..., Any] | None:
        """Of the ranks whose products are still to be summed, only the first adds the bias."""
        product = infer_result[0][0]
        if any(kind and place for kind, place in zip(product.partial, product.mesh.coordinate)):
            return lambda *args, **options: func(*args, **{**options, "bias": None})
        return None


class AllGatherLinearDistributedOp(LinearRule):
    """As AllGatherMatmul, along the sequence dimension."""

    def group_dim(self, call: Call) -> int:
        return _sequence_dim(call)

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        product = Product.read(call)
        rows = product.with_sequence(call.gathered)
        result = call.output(product.shape, (*rows, product.n), product.summed(call))
        if not call.options.get("gather_output", True):
            return result, call.output((0,), ((),))
        return result, call.output(call.shapes["x1"], (*rows, product.k1))

    def gradient_hints(self, infer_result: Any, cache_values: Sequence[Any]) -> GradientHints:
        keeps_bias = not infer_result[0][0].is_partial()
        return GradientHints(redundant_axes=(Call(*cache_values).axis,), same_graph=keeps_bias, fresh=True)


class QuantMatmulReduceScatterDistributedOp(LinearRule):
    """As MatmulReduceScatter, along the sequence dimension."""

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        product = Product.read(call)
        summed = product.left_to_sum(call)
        return (call.output(product.shape, (*product.with_sequence(call.scattered), product.n), summed),)


class LinearReduceScatterDistributedOp(QuantMatmulReduceScatterDistributedOp):
    """Backward gathers the product's gradient anyway, so each rank of the group takes the bias's whole gradient."""

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Any, cache_values: Sequence[Any], *_: Any
    ) -> Callable[..., Any]:
        return partial(super().get_expand_impl(func, infer_result, cache_values) or func, whole_gradient=True)

    def gradient_hints(self, infer_result: Any, cache_values: Sequence[Any]) -> GradientHints:
        return GradientHints(reduced_axes=(Call(*cache_values).axis,), fresh=True)


class QuantMatmulAllReduceDistributedOp(LinearRule):
    """The product is replicated on the group, and Partial on any other axis that shards k."""

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        product = Product.read(call)
        return (call.output(product.shape, (*product.rows, product.n), product.left_to_sum(call)),)


class MatmulAllReduceDistributedOp(QuantMatmulAllReduceDistributedOp):
    """Each rank of the group asks for the whole gradient, so that backward need not communicate."""

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Any, cache_values: Sequence[Any], *_: Any
    ) -> Callable[..., Any]:
        return partial(super().get_expand_impl(func, infer_result, cache_values) or func, whole_gradient=True)

    def gradient_hints(self, infer_result: Any, cache_values: Sequence[Any]) -> GradientHints:
        return GradientHints(reduced_axes=(Call(*cache_values).axis,))


class MatmulAllReduceAddRmsNormDistributedOp(MatmulAllReduceDistributedOp):
    """The norm needs each row whole and summed: only the group shards k, and nothing shards n."""

    operand_names = ("x1", "x2", "residual", "gamma")

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        product = Product.read(call)
        check_norm(product.shape, call.shapes["residual"], call.shapes["gamma"])
        if product.left_to_sum(call) or product.n:
            raise ValueError("the norm needs whole rows of the whole sum: only the group may shard k, and no axis n")
        dims = (*product.rows, ())
        for dim, (axes, wanted) in enumerate(zip(call.dims("residual"), dims)):
            call.check_alike(f"dimension {dim} of residual", axes, wanted, "the product's")
        call.check_alike("gamma", call.dims("gamma")[0], (), "x2's n")
        return call.output(product.shape, dims), call.output(product.shape, dims)


class AllToAllMatmulDistributedOp(LinearRule):
    """The group leaves x1's k, where it is innermost, and becomes the minor axis of the sequence."""

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        product = Product.read(call)
        k = call.gathered(call.shapes["x1"][-1], product.k1, "columns of x1")
        call.check_alike("x2's k", product.k2, k, "x1's is after the exchange")
        rows = product.with_sequence(call.scattered)
        return call.output(product.shape, (*rows, product.n), k), call.output(call.shapes["x1"], (*rows, k))


class MatmulAllToAllDistributedOp(LinearRule):
    """The group leaves the sequence, where it is innermost, and becomes the minor axis of n."""

    def group_dim(self, call: Call) -> int:
        return _sequence_dim(call)

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        product = Product.read(call)
        rows, n = product.with_sequence(call.gathered), call.scattered(product.shape[-1], product.n, "columns of x2")
        return (call.output(product.shape, (*rows, n), product.summed(call)),)


class QkvAllToAllDistributedOp(FusedRule):
    """The group moves from tokens to heads."""

    operand_names: Sequence[str] = ("q", "k", "v")

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        return tuple(self._moved(call, name) for name in self.operand_names)

    def _moved(self, call: Call, name: str) -> Layout:
        shape, dims, source = call.shapes[name], list(call.dims(name)), self.group_dim(call)
        for dim, move in ((source, call.gathered), (1 - source, call.scattered)):
            dims[dim] = move(shape[dim], dims[dim], f"{('tokens', 'heads')[dim]} of {name}")
        return call.output(shape, tuple(dims))


class ReverseAllToAllDistributedOp(QkvAllToAllDistributedOp):
    """The group moves from heads to tokens."""

    operand_names = ("x",)

    def group_dim(self, call: Call) -> int:
        return 1


AllGatherLinearDistributedOp("AllGatherLinear")
AllGatherLinearDistributedOp("AllGatherQuantMatmul")
LinearReduceScatterDistributedOp("LinearReduceScatter")
QuantMatmulReduceScatterDistributedOp("QuantMatmulReduceScatter")
MatmulAllReduceDistributedOp("MatmulAllReduce")
QuantMatmulAllReduceDistributedOp("QuantMatmulAllReduce")
MatmulAllReduceAddRmsNormDistributedOp("MatmulAllReduceAddRmsNorm")
AllToAllMatmulDistributedOp("AllToAllMatmul")
AllToAllMatmulDistributedOp("AllToAllQuantMatmul")
MatmulAllToAllDistributedOp("MatmulAllToAll")
MatmulAllToAllDistributedOp("QuantMatmulAllToAll")
QkvAllToAllDistributedOp("QkvAllToAll")
ReverseAllToAllDistributedOp("ReverseAllToAll")
