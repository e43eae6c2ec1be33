"""Copies, casts, and tensors made in the likeness of another."""

from typing import Any

from hyper_parallel.core.shard.ops.factors import (
    Factors,
    Flow,
    New,
    Operand,
    Site,
    factor_rule,
    linear,
    moves,
    rising,
)
from hyper_parallel.core.shard.ops.parallel_elementwise import pointwise

_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
_CASTS |= {"long": "int64", "int": "int32", "short": "int16", "byte": "uint8", "bool": "bool"}


def cast_flows(input: Operand, dtype: Any) -> list[Flow]:
    """Rounding to a floating type keeps the order of values, and near enough their sum."""
    name = str(dtype).lower().rpartition(".")[2]
    if dtype is None or name == str(input.dtype).lower().rpartition(".")[2]:
        return [moves(input)]
    if name.startswith(("float", "bfloat", "complex")):
        return [linear(input), rising(input, affine=True)]
    # To an integer, a losing piece may be out of range. A sum of integers survives, since it wraps alike.
    return [linear(input)] if name in ("int64", "int32") and not input.is_float else []


@factor_rule("contiguous")
def _contiguous(input: Operand, **options: Any) -> Factors:
    def kernel(site: Site, x: Any) -> Any:
        return site.call(x if options else site.kernels.as_whole_would(x, input.shape, [slice(None)], unit_stride=True))

    return Factors({input: input.labels}, [input.labels], flows=[moves(input)], kernel=kernel)


@factor_rule("clone positive cpu")
def _same(input: Operand, *settings: Any, **options: Any) -> Factors:
    return pointwise([input], [moves(input)])


@factor_rule("detach")
def _detach(input: Operand) -> Factors:
    return Factors({input: input.labels}, [input.labels], flows=[moves(input)], differentiable=False)


@factor_rule("to type_as")
def _to(input: Operand, *settings: Any, **options: Any) -> Factors:
    given = [*settings, *options.values()]
    models = [value for value in given if isinstance(value, Operand)]
    dtypes = [value.dtype for value in models] + [value for value in given if _is_dtype(value)]
    flows = cast_flows(input, dtypes[0] if dtypes else None)
    return Factors({input: input.labels}, [input.labels], flows=flows, ignored=models)


def _is_dtype(value: Any) -> bool:
    return hasattr(value, "is_floating_point") or value in (float, int, bool, complex)


@factor_rule("type")
def _type(input: Operand, dtype: Any = None, non_blocking: bool = False) -> Factors:
    return pointwise([input], cast_flows(input, dtype))


def _register_cast(name: str, dtype: str) -> None:
    factor_rule(name)(lambda input, **options: pointwise([input], cast_flows(input, dtype)))


for _name, _dtype in _CASTS.items():
    _register_cast(_name, _dtype)


@factor_rule("copy_")
def _copy(input: Operand, other: Operand, non_blocking: bool = False) -> Factors:
    return pointwise([input, other], [flow._replace(members=(input, other)) for flow in cast_flows(other, input.dtype)])


@factor_rule("fill_", numbers=True)
def _fill(input: Operand, value: Operand) -> Factors:
    return pointwise([input, value], [moves(input, value)])


@factor_rule("zero_")
def _zero(input: Operand) -> Factors:
    return pointwise([input], [moves(input)])


def like(input: Operand, options: dict[str, Any]) -> Factors:
    """The same shards. No value is read, so nothing is left to reduce."""
    _refuse_requires_grad(options)
    shards = Operand(input.path, input.shape, input.dtype, input.sharding and input.sharding.reduced())
    return Factors({shards: input.labels}, [input.labels], ignored=[input], differentiable=False)


@factor_rule("zeros_like ones_like empty_like full_like", numbers=True)
def _like(input: Operand, fill_value: Any = None, **options: Any) -> Factors:
    return like(input, options)


@factor_rule("new_zeros new_ones new_empty")
def _new(input: Operand, *dims: Any, size: Any = None, **options: Any) -> Factors:
    _refuse_requires_grad(options)
    shape = sizes_in(dims) if size is None else size
    return Factors({}, [list(map(New, shape))], ignored=[input], differentiable=False)


@factor_rule("new_full")
def _new_full(input: Operand, size: Any, fill_value: Any, **options: Any) -> Factors:
    return _new(input, size, **options)


@factor_rule("tril triu")
def _triangle(input: Operand, diagonal: int = 0) -> Factors:
    def shifted(site: Site, x: Any) -> Any:
        return site.apply(x, diagonal + site.start(-2) - site.start(-1))

    if input.ndim < 2:
        raise ValueError("the input must have at least 2 dimensions")
    return Factors({input: input.labels}, [input.labels], flows=[moves(input)], kernel=shifted)


def sizes_in(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    sizes = tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    if not all(isinstance(size, int) for size in sizes):
        raise ValueError(f"expected integers, not {sizes}")
    return sizes


def _refuse_requires_grad(options: dict[str, Any]) -> None:
    wanted = options.get("requires_grad")
    if wanted.sign if isinstance(wanted, Operand) else wanted:
        raise ValueError("requires_grad=True is not supported here; call requires_grad_() on the result")
