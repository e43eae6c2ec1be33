"""Operators that need some dimensions whole, and treat the others as a batch."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.shard.ops.factors import Factors, Labels, New, Operand, Site, factor_rule, linear, moves
from hyper_parallel.core.shard.ops.parallel_reduce import linear_after_cast


def resized(input: Operand, whole: Sequence[int], size: int | None = None) -> Labels:
    """The input's labels, where each of ``whole`` gives way to a new dimension, by default of the same size."""
    return [New(input.shape[label] if size is None else size) if label in whole else label for label in input.labels]


@factor_rule("softmax log_softmax")
def _softmax(input: Operand, dim: int | None = None, *settings: Any, **options: Any) -> Factors:
    implicit = 0 if input.ndim in (0, 1, 3) else 1  # torch's choice, which it deprecates
    return Factors({input: input.labels}, [resized(input, [input.label(implicit if dim is None else dim)])])


@factor_rule("cumsum")
def _cumsum(input: Operand, dim: int, *, dtype: Any = None) -> Factors:
    return Factors({input: input.labels}, [resized(input, [input.label(dim)])], flows=linear_after_cast(input, dtype))


@factor_rule("flip")
def _flip(input: Operand, *given: Any, dims: Any = ()) -> Factors:
    listed = [dim for value in (*given, dims) for dim in (value if isinstance(value, list | tuple) else [value])]
    return Factors({input: input.labels}, [resized(input, list(map(input.label, listed)))], flows=[moves(input)])


@factor_rule("sort")
def _sort(input: Operand, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Factors:
    return Factors({input: input.labels}, [resized(input, [input.label(dim)])] * 2)


@factor_rule("argsort")
def _argsort(input: Operand, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Factors:
    return Factors({input: input.labels}, [resized(input, [input.label(dim)])])


@factor_rule("topk")
def _topk(input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Factors:
    return Factors({input: input.labels}, [resized(input, [input.label(dim)], k)] * 2)


@factor_rule("layer_norm")
def _layer_norm(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Factors:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape or any(op and op.shape != shape for op in (weight, bias)):
        raise ValueError(f"normalized_shape {shape} must be the end of the input's shape, and the weight's and bias's")
    whole = input.labels[-len(shape) :]
    if weight is None:
        return Factors({input: input.labels, bias: whole}, [resized(input, whole)])

    # The statistics need whole rows. The weight does not, so a sharded one selects this rank's columns.
    columns = [("column", label) for label in whole]

    def kernel(site: Site, x: Any, scale: Any, shift: Any = None) -> Any:
        y = site.apply(x, shape, eps=eps)
        for label, column in zip(whole, columns):
            y = y.narrow(label, site.start(column), scale.shape[label])
        return (y * scale if shift is None else y * scale + shift).to(y.dtype)

    inputs = {input: input.labels, weight: columns, bias: columns}
    needs_kernel = weight.is_split or (bias is not None and bias.is_split)
    output = [*input.labels[: -len(shape)], *columns]
    return Factors(inputs, [output], flows=[linear(weight, bias)], kernel=kernel if needs_kernel else None)


@factor_rule("rms_norm")
def _rms_norm(
    input: Operand, normalized_shape: Sequence[int], weight: Operand | None = None, eps: Any = None
) -> Factors:
    return _layer_norm(input, normalized_shape, weight, None, eps)


@factor_rule("glu")
def _glu(input: Operand, dim: int = -1) -> Factors:
    label = input.label(dim)
    return Factors({input: input.labels}, [resized(input, [label], input.shape[label] // 2)])
