"""How MindSpore's calls reach the dispatcher.

A rule sees a call in its own terms, and the local kernel is still the primitive that the program called. A rule that
is registered under a primitive's name, as upstream's are, comes first, and sees the call as MindSpore gives it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any

from hyper_parallel.core.dtensor.base import (
    SKIP_DISPATCH,
    Args,
    DTensorBase,
    Kwargs,
    find_dtensors,
    map_dtensors,
    writes_in_place,
)
from hyper_parallel.core.mindspore.fused import fused_matmul
from hyper_parallel.core.mindspore.primitives import PRIMITIVES, SPELLINGS, Entry
from hyper_parallel.core.shard.errors import RefusalError, RuleError
from hyper_parallel.core.shard.overrides import OVERRIDES
from hyper_parallel.platform import MINDSPORE_OPERATORS
from hyper_parallel.platform.mindspore.primitives import composite, unpacked
from hyper_parallel.platform.mindspore.tensors import Tensor, dtype_of, ops, write_in_place

Run = Callable[..., Any]

_RUN: ContextVar[Run] = ContextVar("local_call")


@dataclass(frozen=True)
class _Operator:
    """Runs the call in progress. MindSpore makes a new function object for each call, which no cache could key on."""

    rule: str
    primitive: str

    @property
    def __name__(self) -> str:
        return self.rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not writes_in_place(self.rule, {}):
            return _RUN.get()(*args, **kwargs)
        return write_in_place(args[0], lambda target: _RUN.get()(target, *args[1:], **kwargs))


def dispatch(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = func.name
    run, args = unpacked(func, args)
    if name in MINDSPORE_OPERATORS.values():
        return fused_matmul(name, *args, **kwargs)
    if name in ("typeof", "DType") or SKIP_DISPATCH.get():
        args, kwargs = map_dtensors(lambda tensor: tensor.to_local(), (args, kwargs))
        return run(*args, **kwargs)
    if OVERRIDES.get().rule(name) is None:
        if name in PRIMITIVES:
            return _by_entry(name, PRIMITIVES[name], run, args, kwargs)
        if name in _ADAPTERS:
            return _ADAPTERS[name](name, run, *args, **kwargs)
        if (function := composite(name)) is not None:
            return function(*args, **kwargs)
    return _through(name, name, run, *args, **kwargs)


def index(tensor: Any, key: Any) -> Any:
    return _through("__getitem__", "__getitem__", lambda local, own: local[own], tensor, key)


def _through(rule: str, primitive: str, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    token = _RUN.set(run)
    try:
        result = DTensorBase._dispatch(_Operator(rule, primitive), args, kwargs)
    except RefusalError as error:
        if rule == primitive:
            raise
        raise RefusalError(f"{primitive}: {error}") from None
    finally:
        _RUN.reset(token)
    for output in find_dtensors([result]) if rule != primitive or rule == "__getitem__" else ():
        _check_shape(output, rule, primitive)
    return result


def _check_shape(output: DTensorBase, rule: str, primitive: str) -> None:
    """The rules state torch's shapes. Where a primitive's differ, its layout cannot be trusted either."""
    mesh = output.device_mesh
    expected = output._layout.sharding.local_shape(output._shape, mesh.mesh_shape, mesh.coordinate)
    if output._local.shape != expected:
        raise RuleError(
            f"{primitive} gave a part of shape {output._local.shape}, and the rule of {rule} expects {expected}"
        )


def _by_entry(primitive: str, entry: Entry, run: Run, args: Args, kwargs: Kwargs) -> Any:
    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    places: dict[str, Any] = {}  # by the rule's name for an argument, its position or keyword in the call
    for place, value in arguments.items():
        name = "".join(entry.names[place : place + 1]) if isinstance(place, int) else SPELLINGS.get(place, place)
        if name in entry.names and not name.startswith("-"):
            places[name] = place
        elif isinstance(value, Tensor) and (isinstance(value, DTensorBase) or value.size != 1):
            raise RefusalError(f"{primitive}: argument {place} must be a number, or a plain tensor of one element")
        elif not (entry.open_ended or f"-{name.removeprefix('-')}" in entry.names or value is None or value is False):
            raise RefusalError(f"{primitive}: argument {place} is not supported on DTensors, and is {value!r}")

    def run_locally(*local_args: Any, **local_kwargs: Any) -> Any:
        """Options are the program's own; only operands, which the rule may slice or spread, are taken from it."""
        local = dict(arguments)
        for name, value in zip(entry.positional, local_args):
            if name in places:
                local[places[name]] = value
        return run(*[local[place] for place in range(len(args))], **{key: local[key] for key in kwargs})

    given = {name: arguments[place] for name, place in places.items()}
    positional = [given.pop(name, None) for name in entry.positional]
    while positional[-1] is None:
        positional.pop()
    return _through(entry.rule, primitive, run_locally, *positional, **_options(entry.rule, positional, given))


def _options(rule: str, operands: list[Any], given: Kwargs) -> Kwargs:
    """The keywords, changed where MindSpore means by them something else than the rule does."""
    options = {name: value for name, value in given.items() if value is not None}
    if "dtype" in options:
        options["dtype"] = dtype_of(options["dtype"])
    if isinstance(options.get("dim"), tuple | list) and len(options["dim"]) < 2:
        options["dim"] = next(iter(options["dim"]), None)  # no dimension means all of them
    if rule in ("div", "div_", "mean"):
        floating = [isinstance(each, Tensor) and each.dtype.is_floating_point for each in operands]
        if rule == "mean" and not (floating[0] or "dtype" in options):
            raise RefusalError("the mean of integers is truncated, and so is no sum of the shards' means; cast them")
        if rule != "mean" and not any(floating):  # some of the primitives truncate
            options.setdefault("rounding_mode", "trunc")
    return options


def _transposed_product(
    name: str, run: Run, first: Any, second: Any, transpose_a: bool = False, transpose_b: bool = False
) -> Any:
    def product(*local: Any) -> Any:
        return run(*local[-2:], transpose_a, transpose_b)

    if not (transpose_a or transpose_b):
        return _through("matmul", name, product, first, second)
    equation = f"...{'km' if transpose_a else 'mk'},...{'nk' if transpose_b else 'kn'}->...mn"
    return _through("einsum", name, product, equation, first, second)


def _bias_add(name: str, run: Run, x: Any, bias: Any, data_format: Any) -> Any:
    if x.ndim != 2:
        raise RefusalError(f"{name} takes a 2-D DTensor here; reshape the bias and use add")
    return _through("add", name, lambda *local: run(*local, data_format), x, bias)


def _listed(given: Args, named: Kwargs) -> tuple[int, ...]:
    """``f(2, 3)``, ``f((2, 3))`` and ``f(shape=(2, 3))`` mean the same."""
    values = (*given, *named.values())
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], list | tuple) else values


def _reshape(name: str, run: Run, x: Any, /, *given: Any, **named: Any) -> Any:
    return _through("reshape", name, run, x, _listed(given, named))


def _permute(name: str, run: Run, x: Any, /, *given: Any, **named: Any) -> Any:
    return _through("permute", name, ops.transpose, x, _listed(given, named))


def _broadcast(name: str, run: Run, x: Any, /, *given: Any, **named: Any) -> Any:
    return _through("expand", name, run, x, _listed(given, named))


def _squeeze(name: str, run: Run, x: Any, /, *given: Any, **named: Any) -> Any:
    """As a reshape: MindSpore would also squeeze a shard of length 1."""
    dims = [range(x.ndim)[dim] for dim in _listed(given, named) if dim is not None] or range(x.ndim)
    return _reshape(name, run, x, [size for dim, size in enumerate(x.shape) if size != 1 or dim not in dims])


def _split_evenly(name: str, run: Run, x: Any, dim: int, count: int) -> Any:
    if x.shape[dim] % count:
        raise RefusalError(f"{name}: dimension {dim} of shape {x.shape} does not divide into {count}")
    return _through("chunk", name, lambda local, *_: run(local, dim, count), x, count, dim)


def _statistics(name: str, run: Run, x: Any, dims: Any, unbiased: bool, keepdim: bool) -> Any:
    """The standard deviation and the mean."""

    def one(position: int) -> Any:
        return _through(
            "std", name, lambda local, *_: run(local, dims, unbiased, keepdim)[position], x, dims, None, keepdim
        )

    return one(0), one(1)


_ADAPTERS: dict[str, Run] = {
    **dict.fromkeys(("MatMul", "BatchMatMul"), _transposed_product),
    **dict.fromkeys(("Reshape", "View"), _reshape),
    **dict.fromkeys(("Transpose", "TransposeView"), _permute),
    **dict.fromkeys(("BroadcastTo", "BroadcastToView"), _broadcast),
    "BiasAdd": _bias_add,
    "ExpandAs": lambda name, run, x, other: _broadcast(name, run, x, other.shape),
    "TypeAs": lambda name, run, x, other: ops.cast(x, other.dtype),
    "ViewAs": lambda name, run, x, other: _reshape(name, run, x, other.shape),
    "Flatten": lambda name, run, x: _reshape(name, run, x, x.shape[0], -1),
    "ReduceStd": _statistics,
    "Split": _split_evenly,
    "Squeeze": _squeeze,
    "Size": lambda name, run, x: prod(x.shape),
    "Shape": lambda name, run, x: x.shape,
    "Rank": lambda name, run, x: x.ndim,
}
