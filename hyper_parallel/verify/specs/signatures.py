"""The parameters of an operator, from Python's signature or from torch's schemas, and the values that each may take."""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from math import inf
from typing import Any, NamedTuple

import torch

from .spec import OpSpec, Sample, TensorArg
from .torch_calls import torch_function

REQUIRED = inspect.Parameter.empty
#: Numpy's names, which torch's own functions take too.
ALIASES = {"dim": "axis", "keepdim": "keepdims"}

#: For a position that wraps around or is clamped. A sample's fixed lengths may ask for more.
_PAST_DRAWN_LENGTHS = 37
#: An integer may be a count, and a larger one could make the result huge.
_LARGEST_INTEGER = 1024
#: They choose where a result is stored, or are deprecated.
_LEFT_ALONE = {"out", "generator", "layout", "device", "pin_memory", "memory_format", "requires_grad", "non_blocking"}
_LEFT_ALONE |= {"inplace", "sparse", "sparse_grad", "implicit", "copy", "size_average", "reduce", "result"}
#: torch's schemas and signatures say only that these are strings.
_ENUMERATIONS = {
    "reduction": ("sum", "none", "mean"),
    "rounding_mode": ("floor", "trunc"),
    "approximate": ("tanh", "none"),
    "mode": ("reflect", "replicate", "circular", "constant"),
}
_DIMS = ("dim", "dims", "axis", "axes", "dim0", "dim1", "dim2", "axis0", "axis1", "source", "destination")
_KINDS = ("Tensor", "bool", "number", "float", "int", "str")


class Parameter(NamedTuple):
    name: str
    #: One of ``_KINDS``, or empty if nothing says.
    kind: str = ""
    default: Any = REQUIRED
    keyword_only: bool = False
    choices: tuple[Any, ...] = ()


Signature = Sequence[Parameter]


def signatures(spec: OpSpec) -> list[Signature]:
    """The golden's own. If it passes arguments on, or has none, those of the function that it is named for."""
    own = _of_function(spec.golden)
    if own is not None and not own[1]:
        return [own[0]]
    name = spec.name if own is not None else getattr(spec.golden, "__name__", spec.name)
    others = list(_of_schemas(name))
    with suppress(AttributeError):
        named = _of_function(torch_function(name))
        others = [named[0], *others] if named and not named[1] else others
    if own is None or own[1] == "positional":
        return others
    known = {each.name for each in own[0]}
    more = [each._replace(keyword_only=True) for each in next(iter(others), ()) if each.default is not REQUIRED]
    return [[*own[0], *(each for each in more if each.name not in known)]]


def bound(signature: Signature, sample: Sample) -> dict[str, Any] | None:
    """The sample's arguments by name, or None if they do not fit."""
    positional = [each.name for each in signature if not each.keyword_only]
    arguments, by_name = dict(zip(positional, sample.args)), {each.name: each for each in signature}
    if len(sample.args) > len(positional) or not sample.kwargs.keys() <= by_name.keys() - arguments.keys():
        return None
    arguments |= sample.kwargs
    for each in signature:
        value = arguments.get(each.name, each.default)
        if value is REQUIRED or (isinstance(value, TensorArg) and each.kind not in ("Tensor", "")):
            return None
    return arguments


def values_of(parameter: Parameter, now: Any, sample: Sample, constants: Sequence[Any], is_torch: bool) -> list[Any]:
    """Others to try in place of ``now``. The golden decides which of them mean anything."""
    name, kind = parameter.name, parameter.kind or _kind_in(type(now).__name__)
    if name in _LEFT_ALONE or name.startswith("_"):
        return []
    if isinstance(now, TensorArg):
        return [None] * (parameter.default is None)
    ndim = max(len(each.dims) for each in sample.tensors)
    found: Sequence[Any] = ()
    if parameter.choices:
        found = parameter.choices
    elif name in _DIMS or name.endswith("_dim"):
        dims = [*range(ndim + 1), *range(-1, -ndim - 2, -1)]
        turned = [type(now)(each - ndim if each >= 0 else each + ndim for each in now)] if _are_ints(now) else []
        found = [*dims, *turned, (0, -1), (-1,), *[None] * (parameter.default is None)]
    elif name.endswith("dtype"):
        found = torch.float32, torch.float64, torch.int64
    elif is_torch and name in ("p", "ord") and kind != "float":
        found = 1, 2, 3, inf, -inf, 0
    elif kind == "bool":
        found = True, False
    elif kind == "str" or (is_torch and name in _ENUMERATIONS):
        found = [*_ENUMERATIONS.get(name, ()), *(each for each in constants if isinstance(each, str))]
    elif kind == "int" and not isinstance(now, list | tuple):
        near = (each + step for each in constants if type(each) is int and each <= _LARGEST_INTEGER for step in (0, 1))
        fixed = [dim for each in sample.tensors for dim in each.dims if isinstance(dim, int)]
        past = max([_PAST_DRAWN_LENGTHS, *(dim + 1 for dim in fixed if dim <= _LARGEST_INTEGER)])
        found = [1, 2, 0, -1, *(3, past) * (not is_torch), *near]
    elif kind in ("float", "number") or (kind == "Tensor" and isinstance(now, int | float)):
        held = (each * times for each in constants if type(each) is float for times in (1, 2))
        found = [0.25, 2.0, *(() if kind == "float" else (-1.5, 0, 1, 3, inf)), *held]
    elif now is None:
        longest = max((each.dims for each in sample.tensors if each.values == "real"), key=len, default=())
        found = [*(TensorArg((symbol,)) for symbol in sample.symbols), TensorArg(longest), *[0.25] * (not kind)]
    # By their text, since 1 == 1.0 == True.
    return [each for text, each in {repr(each): each for each in found}.items() if text != repr(now)]


def _are_ints(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, int) for each in value)


def _kind_in(annotation: str) -> str:
    return next((kind for kind in _KINDS if kind in annotation), "")


def _of_function(function: Callable[..., Any]) -> tuple[Signature, str] | None:
    """Its named parameters, and which others it takes: "positional", "keyword" or none."""
    try:
        found = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):
        return None
    hints: dict[str, Any] = {}
    with suppress(Exception):  # an annotation may name anything
        hints = typing.get_type_hints(function)
    words = [each for each in getattr(getattr(function, "__code__", None), "co_consts", ()) for each in _words(each)]
    parameters = []
    for each in (each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)):
        hint = hints.get(each.name, type(each.default))
        choices = tuple(_choices(hint)) or tuple(words if isinstance(each.default, str) else ())
        choices += _ENUMERATIONS.get(each.name, ()) if choices else ()
        parameters.append(
            Parameter(each.name, _kind_in(str(hint)), each.default, each.kind is each.KEYWORD_ONLY, choices)
        )
    kinds = {each.kind for each in found}
    takes_more = "keyword" * (inspect.Parameter.VAR_KEYWORD in kinds)
    return parameters, "positional" if inspect.Parameter.VAR_POSITIONAL in kinds else takes_more


def _words(constant: Any) -> list[str]:
    """The strings that a function may compare an option with."""
    if isinstance(constant, tuple | frozenset):
        return sorted(word for each in constant for word in _words(each))
    return [constant] if isinstance(constant, str) and constant.isidentifier() else []


def _choices(hint: Any) -> Iterator[Any]:
    if isinstance(hint, type) and issubclass(hint, Enum):
        yield from hint
    elif typing.get_origin(hint) is typing.Literal:
        yield from typing.get_args(hint)
    else:
        yield from (choice for each in typing.get_args(hint) for choice in _choices(each))


def _default_of(argument: Any) -> Any:
    """An overload may require a keyword, such as ``rounding_mode``, that the function lets one leave out."""
    if argument.has_default_value():
        return argument.default_value
    return None if argument.kwarg_only and str(argument.type).startswith("Optional") else REQUIRED


def _of_schemas(name: str) -> Iterator[Signature]:
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    for schema in getattr(packet, "_schemas", {}).values():
        if not any(each.is_out for each in schema.arguments):
            yield of_schema(schema)


def of_schema(schema: Any) -> Signature:
    return [
        Parameter(
            "input" if each.name == "self" else each.name, _kind_in(str(each.type)), _default_of(each), each.kwarg_only
        )
        for each in schema.arguments
    ]
