"""Other calls of an operator, each a sample with one thing changed. Nothing here knows which the golden accepts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product
from typing import Any
from zlib import crc32

import torch

from ..results.errors import UsageError
from .signatures import ALIASES, REQUIRED, Signature, bound, signatures, values_of
from .spec import GROUP, REAL_KINDS, OpSpec, Sample, TensorArg, tensors_in

#: What a change is to. Of two calls that fail alike, the one with the earlier aspect is reported.
ASPECTS = ("size", "argument", "dimensions", "spelling", "dtype", "values")
MOST_DIMS = 5
#: Sizes at which kernels commonly take another path. A rule's own constants are added to them.
ALIGNED = 16
_LEAST_STEERED, _MOST_STEERED = 4, 1 << 17
NUMBERS_AN_ASPECT = 10**7


class Derived(Sample):
    parent: Sample
    aspect: str
    #: In words that follow "with". The same change to two samples has the same words.
    change: str
    #: Its sizes come from a constant of the rule.
    is_steered = False
    #: Its tensors are its parent's, in their order.
    keeps_operands = True
    #: Once that is known: whether the spec's kernel, on one device, stands in for its golden.
    by_kernel: bool | None = None

    @cached_property
    def text(self) -> str:
        return str(self)

    @cached_property
    def number(self) -> int:
        """From its text, so that a case keeps its name whichever other calls there are."""
        plainness = 1 + 2 * ASPECTS.index(self.aspect) + (" and " in self.change)
        return plainness * NUMBERS_AN_ASPECT + crc32(self.text.encode()) % NUMBERS_AN_ASPECT


def root_of(call: Sample) -> Sample:
    return root_of(call.parent) if isinstance(call, Derived) else call


def is_unusual(call: Sample) -> bool:
    """No sample shows that the operator is meant to be called so. Other sizes are always meant."""
    return isinstance(call, Derived) and (call.aspect != "size" or is_unusual(call.parent))


def has_special_values(call: Sample) -> bool:
    """It asks about a dtype or a range, and so runs forward only."""
    return isinstance(call, Derived) and call.aspect in ("dtype", "values")


def derive(spec: OpSpec, sample: Sample, constants: Sequence[Any]) -> Iterator[Derived]:
    """``constants`` are those in the rule's code."""
    integers = [each for each in constants if type(each) is int]
    if spec.fusion is not None:  # its samples and its promises cover the rest
        yield from (call for call in _sizes(sample, integers) if call.is_steered)
        return
    fitting = [(each, found) for each in signatures(spec) if (found := bound(each, sample)) is not None]
    changed = [
        call
        for signature, arguments in fitting
        for call in _arguments(sample, signature, arguments, constants, spec.family != "user")
    ]
    yield from changed
    yield from _sizes(sample, integers)
    yield from _numbers_for_tensors(sample)
    yield from _dimensions(sample)
    yield from _dtypes_and_values(sample, spec)
    yield from _sequences(sample)
    for call in (sample, *changed):
        for signature, _ in fitting:
            yield from _spellings(call, signature)


def in_pairs(spec: OpSpec, sample: Sample) -> Iterator[Derived]:
    """Each two optional arguments that the sample leaves out: every value of an enumeration, and one of the others."""
    for signature in signatures(spec) if spec.fusion is None else ():
        if (arguments := bound(signature, sample)) is None:
            continue
        options = {}
        for each in (each for each in signature if each.name not in arguments):
            values = values_of(each, each.default, sample, (), spec.family != "user")
            options[each.name] = values if values and isinstance(values[0], str | TensorArg) else values[:1]
        for names in combinations(options, 2):
            for pair in product(*(options[name] for name in names)):
                yield _with_arguments(sample, signature, dict(zip(names, pair)))


def _made(parent: Sample, aspect: str, change: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Derived:
    call = Derived(*args, **kwargs)
    call.parent, call.aspect, call.change = parent, aspect, change
    call.keeps_operands = len(call.tensors) == len(parent.tensors)
    return call


def _with_tensors(parent: Sample, aspect: str, change: str, tensors: Sequence[Any]) -> Iterator[Derived]:
    left = [each for each in tensors if isinstance(each, TensorArg)]
    names = {dim for each in left for dim in each.dims}
    if left and all(each.below in names for each in left if isinstance(each.below, str)):
        yield _made(parent, aspect, change, *parent.bind(tensors, GROUP))


def _with_arguments(parent: Sample, signature: Signature, changes: dict[str, Any]) -> Derived:
    """One that the sample passes by position stays there."""
    positional = [each.name for each in signature][: len(parent.args)]
    args = [changes.get(name, value) for name, value in zip(positional, parent.args)]
    kwargs = parent.kwargs | {name: value for name, value in changes.items() if name not in positional}
    return _made(parent, "argument", " and ".join(f"{key}={value!r}" for key, value in changes.items()), args, kwargs)


def _arguments(
    sample: Sample, signature: Signature, arguments: dict[str, Any], constants: Sequence[Any], is_torch: bool
) -> Iterator[Derived]:
    for each in signature:
        for value in values_of(each, arguments.get(each.name, each.default), sample, constants, is_torch):
            with suppress(UsageError):  # no tensor is left, or an index has lost its bound
                yield _with_arguments(sample, signature, {each.name: value})


def respellings(spec: OpSpec, call: Sample) -> Iterator[Derived]:
    """The same call, with its tensors in the same order."""
    own = Sample(*call.args, **call.kwargs)
    for other in (other for each in signatures(spec) for other in _spellings(own, each) if other.keeps_operands):
        other.parent = call
        yield other


def _spellings(call: Sample, signature: Signature) -> Iterator[Derived]:
    """The first so many arguments by position, and the others by name."""
    if (arguments := bound(signature, call)) is None:
        return
    positional = [each for each in signature if not each.keyword_only]
    most = max((place + 1 for place, each in enumerate(positional) if each.name in arguments), default=0)
    operands = [name for name, value in arguments.items() if any(tensors_in([value]))]
    of = f"{call.change}, and " if isinstance(call, Derived) else ""
    changed = {name for name in arguments if f"{name}=" in of}
    # An argument that was changed is tried both ways. A sample is tried at every split.
    splits = {place + step for place, each in enumerate(positional) if each.name in changed for step in (0, 1)}
    for split in sorted(splits) if of else range(most, -1, -1):
        args = [arguments.get(each.name, each.default) for each in positional[:split]]
        kwargs = {key: value for key, value in arguments.items() if key not in [e.name for e in positional[:split]]}
        if any(each is REQUIRED for each in args) or not operands:
            continue
        how = f"{', '.join(kwargs)} by keyword" if kwargs else "all arguments by position"
        spelled = _made(call, "spelling", of + how, args, kwargs)
        names = [*(each.name for each in positional[:split]), *kwargs]
        spelled.keeps_operands = [name for name in names if name in operands] == operands
        yield spelled
        if len(kwargs) > 1 and kwargs.keys().isdisjoint(operands):
            yield _made(call, "spelling", f"{of}{how} in reverse", args, dict(reversed(kwargs.items())))
        for name in sorted(kwargs.keys() & ALIASES.keys()) if not of or changed & ALIASES.keys() else ():
            renamed = {ALIASES[key] if key == name else key: value for key, value in kwargs.items()}
            yield _made(call, "spelling", f"{of}{ALIASES[name]}= in place of {name}=", args, renamed)


def _sequences(sample: Sample) -> Iterator[Derived]:
    """A tuple as a list or the reverse, and a last one as separate arguments."""
    for place, value in enumerate(sample.args):
        if type(value) in (list, tuple):
            other = (list if type(value) is tuple else tuple)(value)
            args = [*sample.args[:place], other, *sample.args[place + 1 :]]
            # As an index, a list means something else.
            yield _made(sample, "argument", f"a {type(other).__name__} as argument {place}", args, sample.kwargs)
            if value and place == len(sample.args) - 1:
                yield _made(sample, "argument", "its last argument unpacked", [*args[:place], *value], sample.kwargs)


def _numbers_for_tensors(sample: Sample) -> Iterator[Derived]:
    for place, arg in enumerate(sample.tensors):
        if arg.values in REAL_KINDS:
            tensors = [*sample.tensors[:place], 1.5, *sample.tensors[place + 1 :]]
            yield from _with_tensors(sample, "argument", f"a number for tensor {place}", tensors)


def _dimensions(sample: Sample) -> Iterator[Derived]:
    tensors, every = sample.tensors, range(len(sample.tensors))
    fresh = [name for name in (f"b{n}" for n in range(2 * MOST_DIMS)) if name not in sample.symbols]
    most = max(len(each.dims) for each in tensors)

    def changed(change: str, places: Sequence[int], dims: Callable[[tuple], tuple]) -> Iterator[Derived]:
        own = [_resized(each, dims(_terms(each))) if place in places else each for place, each in enumerate(tensors)]
        if all(len(each.dims) <= max(MOST_DIMS, most) for each in own):
            yield from _with_tensors(sample, "dimensions", change, own)

    longest = [place for place in every if len(tensors[place].dims) == most]
    groups = {"": list(every), " in its longest tensors": longest, **{f" in tensor {n}": [n] for n in every}}
    for where, places in groups.items():
        for more in range(1, MOST_DIMS):
            batch = tuple((name,) for name in fresh[:more])
            if more == 1 or len(places) > 1 or not where:
                yield from changed(f"{most + more} dimensions{where}", places, batch.__add__)
        yield from changed(f"a dimension fewer{where}", places, lambda terms: terms[1:])
        yield from changed(f"no dimension{where}", places, lambda terms: ())
    for place in every:
        for dim in range(len(tensors[place].dims)):
            words = f"dimension {dim} of tensor {place} of length 1"
            yield from changed(words, [place], lambda terms: (*terms[:dim], (1,), *terms[dim + 1 :]))  # noqa: B023


def _dtypes_and_values(sample: Sample, spec: OpSpec) -> Iterator[Derived]:
    floats = [place for place, each in enumerate(sample.tensors) if each.values in REAL_KINDS]
    reals = [place for place in floats if sample.tensors[place].values == "real"]
    integers = [place for place, each in enumerate(sample.tensors) if each.values == "integer"]

    def changed(aspect: str, change: str, places: Sequence[int], first: Any = None, **fields: Any) -> Iterator[Derived]:
        own = [replace(each, **fields) if place in places else each for place, each in enumerate(sample.tensors)]
        if first is not None and len(places) > 1:
            own[places[0]] = replace(own[places[0]], dtype=first)
        if places and (first is None or len(places) > 1):
            yield from _with_tensors(sample, aspect, change, own)

    yield from changed("dtype", "bf16 inputs", floats, dtype=torch.bfloat16)
    yield from changed("dtype", "fp32 inputs", floats, dtype=torch.float32)
    yield from changed("dtype", "bf16 before fp32", floats, torch.bfloat16, dtype=torch.float32)
    yield from changed("dtype", "fp32 before bf16", floats, torch.float32, dtype=torch.bfloat16)
    yield from changed("dtype", "integer inputs", reals, values="integer")
    yield from changed("values", "integers too large for a float", [*reals, *integers], values="huge")
    yield from changed("values", "a pending norm or weighted mean", reals, values="pending")
    if spec.family == "user":  # torch's own operators have samples with ties
        yield from changed("values", "repeated values", reals, values="repeated")
        yield from changed("values", "values past the range of fp16", reals, values="enormous")
    for values in () if spec.exact else ("large", "very negative"):
        yield from changed("values", f"{values} values", reals[:1], values=values)


def _sizes(sample: Sample, constants: Sequence[int]) -> Iterator[Derived]:
    """A factor makes each rank's part a multiple of it, and under one sizing equal to it."""

    def changed(change: str, symbols: Sequence[str], term: Callable[[tuple], tuple]) -> Iterator[Derived]:
        own = [
            _resized(each, tuple(term(own) if own[-1] in symbols else own for own in _terms(each)))
            for each in sample.tensors
        ]
        for place, each in enumerate(own):
            if each.below in symbols:  # an index must reach all of what it indexes
                *factors, last = term((each.below,))
                own[place] = replace(each, below=last, below_times=factors[0] if factors else 1)
        yield from _with_tensors(sample, "size", change, own)

    named = [symbol for symbol in sample.symbols if any(symbol in each.dims for each in sample.tensors)]
    if len(named) > 1 and not sample.has_group:
        yield from changed("all sizes equal", named, lambda term: (*term[:-1], named[0]))
    for size in dict.fromkeys([ALIGNED, *(each for each in constants if _LEAST_STEERED <= each <= _MOST_STEERED)]):
        calls: list[Derived] = []
        for symbols in [*([each] for each in named), *(map(list, combinations(named, 2))), named]:
            if symbols and (size in constants or len(symbols) != 2):
                calls += changed(f"{' and '.join(symbols)} a multiple of {size}", symbols, (size,).__add__)
        for symbol in named if size in constants and not sample.has_group else ():
            for fixed in (size, size + 1, size - 1, 4 * size + 3):
                calls += changed(f"{symbol}={fixed}", [symbol], lambda term: (*term[:-1], fixed))  # noqa: B023
        for call in calls:
            call.is_steered = size in constants
            yield call


def _terms(arg: TensorArg) -> tuple[tuple[Any, ...], ...]:
    """For each dimension, its factors and then its name."""
    return tuple((*factors, dim) for factors, dim in zip(arg.times or [()] * len(arg.dims), arg.dims))


def _resized(arg: TensorArg, terms: Sequence[tuple[Any, ...]]) -> TensorArg:
    times = tuple(term[:-1] for term in terms)
    return replace(arg, dims=tuple(term[-1] for term in terms), times=times if any(times) else ())
