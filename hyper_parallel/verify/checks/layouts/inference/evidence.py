"""The calls on which a rule is established: the samples, those derived from them, and changes to both."""

import inspect
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from math import prod
from typing import Any

import numpy as np
import torch

from .....torch_versions import OpOverload, schema_of
from ....results.errors import UsageError
from ....specs import OpSpec, Sample, TensorArg
from ....specs.derived import derive
from ....specs.signatures import REQUIRED, Parameter, bound, of_schema, signatures
from ..goldens import GoldenFailure, GoldenRunner
from ..problems import ONE_RANK, Problem, sizes_on_one_rank
from .facts import Facts

_MOST_ELEMENTS, _MOST_STEERED_ELEMENTS = 1 << 14, 1 << 20
#: With each one's successor, these are the integers from -2 to 3.
_SMALL, _LONG = (-2, 0, 2), 11
_LITERALS = (bool, int, float, str, type(None), torch.dtype)


@dataclass(eq=False)
class Trial:
    #: With a number for each length.
    call: Sample
    #: By the rule's parameters, defaults included.
    arguments: dict[str, Any]
    facts: Facts
    #: 0 for a sample, 1 for a call that replay derives too, and 2 for any other.
    distance: int


class Evidence:
    def __init__(self, spec: OpSpec, constants: Sequence[Any], seed: int, runner: GoldenRunner, cautious: bool) -> None:
        """``constants`` are those in the golden's code."""
        self.spec, self._constants, self._seed, self._runner = replace(spec), constants, seed, runner
        self.signature, self.trials = _signature_for(spec), list[Trial]()
        self._tried, self._random, self._cautious = set[str](), random.Random(seed), cautious
        #: Why the last call that the golden rejected was rejected.
        self.error = ""

    def gather(self, most: int) -> None:
        spec = self.spec
        for sample in spec.samples:
            self._add(sample, 0)
        given = [each.call for each in self.trials]
        self._add_some([self._derived(sample, ()) for sample in spec.samples], 1, most)
        self._add_some([self._derived(sample, self._constants, True) for sample in spec.samples], 2, most)
        self._add_some([self._changed(call) for call in given], 2, most // 2)

    def vary(self, trials: Sequence[Trial], most: int) -> None:
        """Around calls that a rule is about to accept."""
        self._add_some([self._changed(each.call) for each in trials], 2, most)

    def resize(self, trial: Trial, dims: Sequence[Any]) -> None:
        """A few values may agree by luck, and a length of 1 may mean something else. ``dims`` has a dimension of each
        tensor, or something else."""
        for length in (_LONG, 1):
            tensors = [
                replace(each, dims=(*each.dims[:dim], length, *each.dims[dim + 1 :])) if isinstance(dim, int) else each
                for each, dim in zip(trial.call.tensors, dims)
            ]
            args, kwargs = trial.call.bind(tensors)
            self._add(Sample(*args, **kwargs), 2)

    def give_dimensions(self, trial: Trial, counts: Sequence[int]) -> None:
        """So many to each tensor: with its own last lengths, and with equal ones, which fit any string."""
        for size in (None,) if self._cautious else (None, 2, 1):
            tensors = []
            for each, count in zip(trial.call.tensors, counts):
                dims = (size,) * count if size else (*[2] * count, *each.dims)[len(each.dims) :]
                tensors.append(replace(each, dims=dims, below=each.below and (size or each.below)))
            args, kwargs = trial.call.bind(tensors)
            self._add(Sample(*args, **kwargs), 2)

    def cross(self, trials: Sequence[Trial], refuted: Sequence[Trial], most: int) -> None:
        """Arguments that are each harmless may do something together. So these calls get several of another's."""
        unruly = [each for each in self.trials if each.facts.outputs is None]
        for donors in islice(cycle(filter(None, [self.trials, refuted, unruly])), most):
            call, donor = self._random.choice(trials).call, self._random.choice(donors)
            own = self.signature.bind(*call.args, **call.kwargs).arguments
            for name, other in donor.arguments.items():
                chance = 0.9 if type(other) in (bool, float) else 0.5  # an integer may have to fit the shapes
                if is_literal(other) and is_literal(own.get(name)) and self._random.random() < chance:
                    call = self._with_argument(call, name, other)
            self._add(call, 2)

    def _with_argument(self, call: Sample, name: str, value: Any) -> Sample:
        names = list(self.signature.parameters)[: len(call.args)]
        args = [value if own == name else old for own, old in zip(names, call.args)]
        return Sample(*args, **call.kwargs | ({} if name in names else {name: value}))

    def _add_some(self, streams: Sequence[Iterable[tuple[Hashable, Sample]]], distance: int, most: int) -> None:
        """Each kind of change is made once before any is made again."""
        offered, turns = [each for stream in streams for each in stream], dict[Hashable, list[Sample]]()
        self._random.shuffle(offered)
        for change, call in offered:
            turns.setdefault(change, []).append(call)
        goal, tries = len(self.trials) + most, 4 * most
        while (turns := {change: calls for change, calls in turns.items() if calls}) and len(self.trials) < goal:
            for calls in turns.values():
                tries -= self._add(calls.pop(), distance)
            if tries <= 0:
                break

    def _derived(self, sample: Sample, constants: Sequence[Any], steered: bool = False) -> Iterator[tuple[str, Sample]]:
        for call in derive(self.spec, sample, constants) if constants or not steered else ():
            if call.aspect == "spelling":  # these come last
                break
            is_narrow = any(each.dtype or each.values in ("huge", "pending", "repeated") for each in call.tensors)
            is_risky = self._cautious and "tensor" in call.change
            if not (is_narrow or is_risky or (call.aspect == "size" and not call.is_steered)):
                yield call.change, call

    def _changed(self, call: Sample) -> Iterator[tuple[Hashable, Sample]]:
        yield from (each for each in self._derived(call, _SMALL) if each[1].aspect != "values")  # type: ignore[attr-defined]
        given = self.signature.bind(*call.args, **call.kwargs)
        given.apply_defaults()
        for name, value in given.arguments.items():
            for other in _other_values(value) if name != "inplace" else ():
                with suppress(UsageError):  # no tensor is left
                    yield (name, repr(other)), self._with_argument(call, name, other)
        for change, tensors in _other_tensors(call.tensors, self._cautious):
            args, kwargs = call.bind(tensors)
            yield change, Sample(*args, **kwargs)

    def _add(self, call: Sample, distance: int) -> bool:
        """Whether the golden was asked."""
        try:
            self.signature.bind(*call.args, **call.kwargs)
            fixed = self._with_numbers(call)
        except (TypeError, UsageError):
            return False
        limit = _MOST_STEERED_ELEMENTS if not distance or getattr(call, "is_steered", False) else _MOST_ELEMENTS
        shapes = fixed.shapes(())
        if (text := repr((str(fixed), shapes))) in self._tried or not all(0 < prod(each) <= limit for each in shapes):
            return False
        self._tried.add(text)
        number, state = len(self.spec.calls), torch.get_rng_state()
        self.spec.calls[number] = fixed
        with suppress(GoldenFailure, TypeError):  # numpy cannot hold some results
            problem = Problem(self.spec, number, (), ONE_RANK, self._seed, runner=self._runner)
            is_random = not torch.equal(state, torch.get_rng_state())
            self.error = str(problem.undefined or self.error)
            if any(np.isfinite(each).any() for each in problem.expected):
                arguments = self.signature.bind(*fixed.args, **fixed.kwargs)
                arguments.apply_defaults()
                facts = self._runner.run("parts", lambda: Facts(problem, is_random, self._cautious, distance < 2))
                self.trials.append(Trial(fixed, dict(arguments.arguments), facts, distance))
        return True

    def _with_numbers(self, call: Sample) -> Sample:
        """Its keywords come in the signature's order, which is that of a rule's tensors."""
        order = list(self.signature.parameters)
        call = Sample(*call.args, **dict(sorted(call.kwargs.items(), key=lambda item: order.index(item[0]))))
        self.spec.calls[-1] = call
        sizes = sizes_on_one_rank(self.spec, -1)
        named: dict[Any, Any] = dict(zip(call.symbols, sizes))
        tensors = [
            replace(each, dims=shape, times=(), below=named.get(each.below, each.below))
            for each, shape in zip(call.tensors, call.shapes(sizes))
        ]
        args, kwargs = call.bind(tensors)
        return Sample(*args, **kwargs)


def is_literal(value: Any) -> bool:
    return type(value) in _LITERALS or (type(value) in (list, tuple) and all(type(x) in (int, float) for x in value))


def _other_values(value: Any) -> Iterator[Any]:
    if type(value) is bool:
        yield not value
    elif type(value) is float:
        yield from (0.0, 0.5, 2 * value, -value)
    elif type(value) is int:
        yield from (value + 1, 2 * value, -3, 5, (value,), None)
    elif type(value) in (list, tuple) and value and all(type(each) is int for each in value):
        kind, items = type(value), list(value)
        yield from map(kind, (items[::-1], items[1:], [*items, 1], [1, *items], items * 2, [x + 1 for x in items]))
        for place in range(len(items)):
            yield from (kind([*items[:place], new, *items[place + 1 :]]) for new in (-1, 0, 1, 2, 3))
        yield items[0]
    elif type(value) in (list, tuple) and value and all(isinstance(each, TensorArg) for each in value):
        yield from ([*value, value[0]], value[1:] or value, value[0])
    elif isinstance(value, TensorArg):
        yield from ([value], None)


def _other_tensors(tensors: Sequence[TensorArg], cautious: bool) -> Iterator[tuple[Hashable, list[TensorArg]]]:
    """Another length for one dimension: alone, or with those of the other tensors that may correspond to it."""
    shapes: list[Any] = [each.dims for each in tensors]
    places = [(n, dim) for n, shape in enumerate(shapes) for dim in range(len(shape))]
    for n, dim in places:
        alike = [(other, own) for other, own in places if shapes[other][own] == shapes[n][dim]]
        from_end = [(other, own) for other, own in alike if own - len(shapes[other]) == dim - len(shapes[n])]
        ways = [alike, [(n, dim)], from_end, [each for each in alike if each[1] == dim]]
        for how, chosen in enumerate(ways[:1] if cautious else ways):
            for size in (1, 3, 2 * shapes[n][dim], shapes[n][dim] + 1):
                dims = [
                    [size if (m, d) in chosen else old for d, old in enumerate(own)] for m, own in enumerate(shapes)
                ]
                yield (how, dim, min(size, 4)), [replace(each, dims=tuple(own)) for each, own in zip(tensors, dims)]
    yield (
        "a last dimension",
        [replace(each, dims=(*each.dims, 3)) if each.dims == shapes[0] else each for each in tensors],
    )
    yield "ties", [replace(each, values="ties") if each.values == "real" else each for each in tensors]
    yield "wider", [replace(each, below=3 * each.below) if type(each.below) is int else each for each in tensors]
    yield "signed", [replace(each, values="real") if each.values == "positive" else each for each in tensors]


def _signature_for(spec: OpSpec) -> inspect.Signature:
    """One that takes every sample, though torch may have several. It has the names of the one that fits the most."""
    known = [of_schema(schema_of(spec.golden))] if isinstance(spec.golden, OpOverload) else signatures(spec)
    best = max(
        known, key=lambda own: (sum(bound(own, each) is not None for each in spec.samples), len(own)), default=()
    )
    parameters = {each.name: each for each in best}
    for place in range(sum(not each.keyword_only for each in best), max(len(each.args) for each in spec.samples)):
        parameters[f"arg{place}"] = Parameter(f"arg{place}")
    for name in (name for sample in spec.samples for name in sample.kwargs):
        parameters.setdefault(name, Parameter(name, keyword_only=True))
    made, is_optional = [], False
    for place, each in enumerate(sorted(parameters.values(), key=lambda each: each.keyword_only)):
        is_left_out = any(len(own.args) <= place and each.name not in own.kwargs for own in spec.samples)
        is_optional |= each.default is not REQUIRED or is_left_out or each.keyword_only
        default = (each.default if is_literal(each.default) else None) if is_optional else REQUIRED
        kind = inspect.Parameter.KEYWORD_ONLY if each.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        name = each.name + "_" * (each.name in ("from", "lambda"))
        made += [inspect.Parameter(name, kind, default=default)] * (name != "out")
    return inspect.Signature(made)
