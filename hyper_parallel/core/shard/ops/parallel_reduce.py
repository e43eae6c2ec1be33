"""Reductions. Over a sharded dimension they leave a Partial result, where the pieces can be combined at all."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

from hyper_parallel.core.shard.ops.factors import (
    Factors,
    Flow,
    Labels,
    New,
    Operand,
    Site,
    factor_rule,
    keeps,
    linear,
)
from hyper_parallel.core.shard.ops.parallel_copy import cast_flows
from hyper_parallel.core.shard.ops.parallel_elementwise import extreme

Dims = int | Sequence[int] | None


def _remaining(input: Operand, gone: Sequence[int], keepdim: bool) -> Labels:
    return [New(1) if label in gone else label for label in input.labels if keepdim or label not in gone]


def _reduction(
    input: Operand,
    gone: Sequence[int],
    keepdim: bool,
    kind: str,
    flows: Sequence[Flow] = (),
    on_shards: Callable[[Site, Any], Any] | None = None,
) -> Factors:
    def kernel(site: Site, x: Any) -> Any:
        return on_shards(site, x) if on_shards and site.is_split(*gone) else site.call(x)

    output = _remaining(input, gone, keepdim)
    return Factors({input: input.labels}, [output], gone, kind, flows=flows, kernel=kernel if on_shards else None)


def _needing_whole(input: Operand, dim: Dims, keepdim: bool, outputs: int = 1) -> Factors:
    return Factors({input: input.labels}, [_remaining(input, input.labels_of(dim), keepdim)] * outputs)


def linear_after_cast(input: Operand, dtype: Any) -> list[Flow]:
    return [linear(input)] if any("sum" in flow.kinds for flow in cast_flows(input, dtype)) else []


@factor_rule("sum")
def _sum(input: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Factors:
    return _reduction(input, input.labels_of(dim), keepdim, "sum", linear_after_cast(input, dtype))


@factor_rule("mean")
def _mean(input: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Factors:
    gone = input.labels_of(dim)
    count = prod(input.shape[label] for label in gone)

    def weighted_by_size(site: Site, x: Any) -> Any:
        own = prod(x.shape[label] for label in gone)
        if own or not count:
            return site.call(x) * (own / count if count else 1)
        return x.sum(gone, keepdim, dtype=dtype)  # an empty shard adds nothing, though its own mean is NaN

    return _reduction(input, gone, keepdim, "sum", linear_after_cast(input, dtype), weighted_by_size)


def _nonlinear(
    input: Operand,
    gone: Sequence[int],
    keepdim: bool,
    kind: str,
    identity: float | None,
    absolute: bool = False,
    nan_wins: bool = True,
) -> Factors:
    """``identity`` stands in for an empty shard, where the operator has no answer of its own."""

    def on_shards(site: Site, x: Any) -> Any:
        defined = identity is None or not all(input.shape[label] for label in gone)
        piece = site.call(x if defined else site.kernels.padded(x, gone, identity))
        return site.kernels.sharing_gradient(
            piece, x.abs if absolute else lambda: x, gone, kind, lambda: site.groups(gone), nan_wins
        )

    return _reduction(input, gone, keepdim, kind, on_shards=on_shards)


def _extreme(kind: str, input: Operand, dim: Dims, keepdim: bool, nan_wins: bool = False) -> Factors:
    factors = _nonlinear(input, input.labels_of(dim), keepdim, kind, -inf if kind == "max" else inf, nan_wins=nan_wins)
    factors.flows = [keeps(kind, input)]
    return factors


@factor_rule("amax")
def _amax(input: Operand, dim: Dims = None, keepdim: bool = False) -> Factors:
    return _extreme("max", input, dim, keepdim)


@factor_rule("amin")
def _amin(input: Operand, dim: Dims = None, keepdim: bool = False) -> Factors:
    return _extreme("min", input, dim, keepdim)


def _register_extreme(kind: str) -> None:
    @factor_rule(kind)
    def three_forms(input: Operand, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Factors:
        if other is not None or isinstance(dim, Operand):
            return extreme(kind, input, other or dim)
        # With a dim it returns indices too, and which rank's index wins takes communication.
        return (
            _extreme(kind, input, None, False, nan_wins=True)
            if dim is None
            else _needing_whole(input, dim, keepdim, outputs=2)
        )


_register_extreme("max")
_register_extreme("min")


@factor_rule("prod")
def _prod(input: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Factors:
    factors = _nonlinear(input, input.labels_of(dim), keepdim, "prod", None)
    factors.flows = [keeps("prod", input)] if dtype is None else []
    return factors


def _logical(input: Operand, dim: Dims, keepdim: bool, kind: str) -> Factors:
    gone = () if dim in ((), []) else input.labels_of(dim)
    return _reduction(input, gone, keepdim, kind, [keeps(kind, input)] if input.is_bool else [])


@factor_rule("all")
def _all(input: Operand, dim: Dims = None, keepdim: bool = False) -> Factors:
    return _logical(input, dim, keepdim, "all")


@factor_rule("any")
def _any(input: Operand, dim: Dims = None, keepdim: bool = False) -> Factors:
    return _logical(input, dim, keepdim, "max")


@factor_rule("argmax argmin logsumexp")
def _not_decomposable(input: Operand, dim: Dims = None, keepdim: bool = False) -> Factors:
    return _needing_whole(input, dim, keepdim)


@factor_rule("var std")
def _spread(
    input: Operand, dim: Dims = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Factors:
    dims = None if isinstance(dim, bool) else dim
    factors = _needing_whole(input, dims, keepdim)
    if input.is_split and all(input.shape):  # on an empty shard, torch warns of a division by zero that it never does
        factors.kernel = lambda site, x: site.call(x) if all(x.shape) else x.sum(input.labels_of(dims), keepdim)
    return factors


@factor_rule("linalg_vector_norm")
def _vector_norm(x: Operand, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Factors:
    gone = x.labels_of(dim)
    if ord in (0, 1):
        return _reduction(x, gone, keepdim, "sum")
    if ord in (inf, -inf):
        return _nonlinear(x, gone, keepdim, "max" if ord > 0 else "min", 0 if ord > 0 else inf, absolute=True)
    if isinstance(ord, int | float):
        return _nonlinear(x, gone, keepdim, f"norm{ord:.17g}", None if ord > 0 else inf)
    return _needing_whole(x, dim, keepdim)


@factor_rule("norm")
def _norm(input: Operand, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Factors:
    return _vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim)


@factor_rule("linalg_norm")
def _linalg_norm(
    input: Operand, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Factors:
    if ord not in (None, "fro") and len(input.labels_of(dim)) == 2:
        return _needing_whole(input, dim, keepdim)  # a matrix norm
    return _norm(input, ord, dim, keepdim)
