"""The spec of one operator. It drives layout replay, gradients and the precision layers."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import torch

from ..results.errors import UsageError
from .fusion import Blocks, Fusion, Result

VALUE_KINDS = ("real", "positive", "ties", "non-finite", "integer", "bool", "index")
#: Drawn as floats. Derived calls add "large", "enormous", "very negative", "repeated" and "pending" ones, and
#: "huge" integers.
REAL_KINDS = ("real", "positive", "ties", "non-finite")


class _Group:
    def __repr__(self) -> str:
        return "GROUP"

    def __reduce__(self) -> str:
        return "GROUP"


#: In a sample, the communication group. Each mesh axis is tried in turn, by name. Goldens get None.
GROUP = _Group()


@dataclass(frozen=True)
class TensorArg:
    dims: tuple[str | int, ...]
    values: str = "real"
    below: str | int | None = None
    #: For each dimension, the factors by which it is longer than its name says. "ranks" is the group's size.
    times: tuple[tuple[str | int, ...], ...] = ()
    #: In a derived call: a narrower type than fp64, and a factor of ``below``.
    dtype: torch.dtype | None = None
    below_times: int = 1

    def __repr__(self) -> str:
        factors = self.times or [()] * len(self.dims)
        dims = " ".join("*".join(map(str, (*own, dim))) for own, dim in zip(factors, self.dims))
        more = f", {self.values!r}" * (self.values != "real") + f", {self.dtype}" * (self.dtype is not None)
        return f"tensor({dims!r}{more})"


def tensor(dims: str | Sequence[str | int], values: str = "real", below: str | int | None = None) -> TensorArg:
    """A tensor argument, as ``tensor("m k")``. The verifier chooses a size for each name; a number is fixed.
    ``"m 2*k"`` is twice as wide as ``"m k"``, and ``"m g*k"`` is some multiple of it, as grouped heads are.

    ``values`` is "real" (signed, all distinct), "positive", "ties" (few, repeated), "non-finite" (some are NaN or
    infinite), "integer", "bool", or "index": integers from 0 up to ``below``, a number or a dimension's name.
    """
    if values not in VALUE_KINDS:
        raise UsageError(f"values must be one of {', '.join(VALUE_KINDS)}, not {values!r}")
    if (values == "index") != (below is not None):
        raise UsageError('values="index" and below= go together')
    words = dims.split() if isinstance(dims, str) else dims
    terms = [[int(term) if term.isdigit() else term for term in str(word).split("*")] for word in words]
    if any(term == "" for own in terms for term in own):
        raise UsageError(f'a dimension is a name or a number, after any factors, as "2*k"; not so in {dims!r}')
    times = tuple(tuple(own[:-1]) for own in terms)
    return TensorArg(tuple(own[-1] for own in terms), values, below, times if any(times) else ())


class Sample:
    """One way to call an operator: its arguments, with ``tensor(...)`` for each tensor, alone or in a list."""

    #: Made from a list of shapes, with names for its sizes. It is dropped if the golden takes no other sizes.
    is_resized = False

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors = tuple(tensors_in((*args, *kwargs.values())))
        names = [dim for arg in self.tensors for dim in arg.dims]
        names += [each for arg in self.tensors for own in arg.times for each in own if each not in Blocks._fields]
        self.symbols = tuple(dict.fromkeys(name for name in names if isinstance(name, str)))
        self.has_group = any(value is GROUP for value in (*args, *kwargs.values()))
        if not self.tensors:
            raise UsageError(f"a sample needs at least one tensor(...), and {args} has none")
        for arg in self.tensors:
            if isinstance(arg.below, str) and arg.below not in self.symbols:
                raise UsageError(f"below={arg.below!r} names no dimension of the sample")

    def __str__(self) -> str:
        return ", ".join([*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())])

    def bind(self, tensors: Sequence[Any], group: Any = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these in place of the tensors."""
        supply = iter(tensors)
        args = tuple([_filled(value, supply, group) for value in self.args])
        return args, {name: _filled(value, supply, group) for name, value in self.kwargs.items()}

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """``sizes`` has one for each name, and then any ``Blocks``."""
        named: dict[Any, int] = dict(zip((*self.symbols, *Blocks._fields), sizes))
        shapes = [tuple([named.get(dim, dim) for dim in arg.dims]) for arg in self.tensors]
        for place, arg in enumerate(self.tensors):
            if arg.times:
                factors = [prod([named.get(factor, factor) for factor in own]) for own in arg.times]
                shapes[place] = tuple(map(prod, zip(shapes[place], factors)))
        return shapes  # type: ignore[return-value]


def _filled(value: Any, supply: Iterator[Any], group: Any) -> Any:
    kind = type(value)
    if kind is TensorArg:
        return next(supply)
    if kind is list or kind is tuple:
        return kind([_filled(item, supply, group) for item in value])
    return group if value is GROUP else value


def tensors_in(values: Sequence[Any]) -> Iterator[TensorArg]:
    for value in values:
        if isinstance(value, TensorArg):
            yield value
        elif type(value) in (list, tuple):
            yield from tensors_in(value)


@dataclass
class OpSpec:
    """An operator, for the verifier.

    name: what its rule is registered as.
    golden: the operator on whole, plain torch tensors.
    samples: each a ``Sample``, or just a list of shapes, one for each tensor argument. Sizes that are equal
        there stay equal, and 1 stays 1, while the verifier tries other sizes. It derives further calls from them.
    call: the operator on DTensors. By default ``golden`` is also the local kernel, dispatched as ``name``.
    exact: on integers it is computed without rounding, so the tolerance is zero.
    in_place: it writes its result into its first argument.
    random: it draws random numbers. The golden then gets the operator's own result as ``result=``, and
        returns what that result should be, given the draws that it shows. It first gets None, for the shapes.
    """

    name: str
    golden: Callable[..., Any]
    samples: Sequence[Any]
    call: Callable[..., Any] | None = None
    exact: bool = False
    differentiable: bool = True
    in_place: bool = False
    random: bool = False
    operands: Sequence[str] = ()
    family: str = "user"
    fusion: Fusion | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.golden) or not self.samples:
            raise UsageError(f"the spec of {self.name} needs a callable golden and at least one sample")
        self.samples = [sample for given in self.samples for sample in self._as_samples(given)]
        #: By number: the samples, and while a rule is checked, the calls derived from them.
        self.calls: dict[int, Sample] = dict(enumerate(self.samples))
        if _declared:
            _declared[-1].append((self, sys._getframe(2).f_code.co_filename))

    def operand_name(self, position: int) -> str:
        return self.operands[position] if position < len(self.operands) else f"input {position}"

    def _as_samples(self, given: Any) -> list[Sample]:
        if isinstance(given, Sample):
            return [given]
        shapes = [given] if isinstance(given, tuple | list) and given and isinstance(given[0], int) else given
        if not isinstance(shapes, tuple | list) or not all(map(_is_shape, shapes)):
            raise UsageError(f"a sample of {self.name} must be a Sample or a list of shapes, not {given!r}")
        written = Sample(*map(tensor, shapes))
        resized = Sample(*[tensor([f"d{size}" if size > 1 else size for size in shape]) for shape in shapes])
        resized.is_resized = True
        return [resized, written] if resized.symbols else [written]


def fused(name: str, fusion: Fusion, samples: Sequence[Sample], names: Sequence[str] = ()) -> OpSpec:
    """The spec of a fused operator. ``names`` are those of its positional tensors, if they are not a kernel's."""
    names = names or fusion.positional[: samples[0].args.index(GROUP)]
    keywords = [key for key, value in samples[0].kwargs.items() if isinstance(value, TensorArg)]
    return OpSpec(
        name,
        fusion.whole_golden(names),
        samples,
        exact=Result.NORM not in fusion.results,
        differentiable=not fusion.quantised,
        operands=(*names, *keywords),
        family="mc2",
        fusion=fusion,
    )


_declared: list[list[tuple[OpSpec, str]]] = []


@contextmanager
def declared_specs() -> Iterator[list[tuple[OpSpec, str]]]:
    """Each spec that is made meanwhile, with the file that makes it. A variable may be bound twice, or never."""
    _declared.append([])
    try:
        yield _declared[-1]
    finally:
        _declared.pop()


def specs_of(namespace: Mapping[str, Any], declared: Sequence[tuple[OpSpec, str]], path: Path) -> list[OpSpec]:
    """Those that a file makes, and those that it only holds, alone or in a list."""
    lists = [value if isinstance(value, list | tuple) else [value] for value in namespace.values()]
    held = [each for own in lists for each in own if isinstance(each, OpSpec)]
    return list({id(spec): spec for spec in (*(spec for spec, file in declared if file == str(path)), *held)}.values())


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and all(isinstance(size, int) and size >= 0 for size in shape)
