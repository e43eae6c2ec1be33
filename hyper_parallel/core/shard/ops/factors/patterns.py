"""A rule as one string, such as ``"... m k, k n -> ... m n; linear(0); linear(1)"``."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.sharding import ANY_LENGTH
from hyper_parallel.core.shard.ops.factors.expand import label_sizes
from hyper_parallel.core.shard.ops.factors.model import Factors, Flow, New, falling, linear, moves, rising
from hyper_parallel.core.shard.ops.factors.operands import Operand

_BATCH, _ANY, _WHOLE, _REDUCED = "...", "_", "^", "+"
_FLOWS: dict[str, Callable[..., Flow]] = {"linear": linear, "moves": moves, "rising": rising, "falling": falling}
_BY_NUMBER = ("whole", "resizes", "drops")
_FLAGS = ("no_broadcast", "nonempty")
_CLAUSES = (*_FLOWS, *_BY_NUMBER, *_FLAGS, "added", "writes", "grouped", "reduce")
_REDUCTIONS = ("sum", "max", "min", "prod")


class PatternError(Exception):
    """A mistake in a rule's string. It is no ValueError, which would pass for the refusal of a call."""

    def __init__(self, text: str, place: int, problem: str) -> None:
        super().__init__(f"{problem}, at column {place + 1}:\n    {text}\n    {' ' * place}^")


class _Word(NamedTuple):
    text: str
    place: int


@dataclass
class Pattern:
    inputs: list[list[str]] = field(default_factory=list)
    outputs: list[list[str]] = field(default_factory=list)
    #: How many inputs must be given. The others are in brackets.
    required: int = 0
    whole: set[str] = field(default_factory=set)
    reduced: set[Hashable] = field(default_factory=set)
    clauses: list[tuple[str, list[Any]]] = field(default_factory=list)

    def given_to(self, clause: str) -> list[Any]:
        return [value for name, values in self.clauses if name == clause for value in values]

    def has(self, clause: str) -> bool:
        return any(name == clause for name, _ in self.clauses)

    def factors(self, operands: Sequence[Operand], kernel: Callable[..., Any] | None = None) -> Factors:
        if not self.required <= len(operands) <= len(self.inputs):
            raise ValueError(f"the rule is for {len(self.inputs)} tensors, and the call has {len(operands)}")
        inputs = {operand: _labels(operand, dims) for operand, dims in zip(operands, self.inputs)}
        whole, resized, dropped = (self._by_number(clause, inputs) - {_ANY} for clause in _BY_NUMBER)
        whole |= self.whole
        reduced = (self.reduced | (resized | dropped if self.has("reduce") else set())) - whole
        batch = sorted({label for labels in inputs.values() for label in labels if isinstance(label, int)})
        # Such a dimension may have another length in each input.
        apart = {_ANY, *resized, *dropped} - reduced
        for operand, labels in inputs.items():
            labels[:] = [(operand, dim) if label in apart else label for dim, label in enumerate(labels)]
        sizes = label_sizes(Factors(inputs, (), grouped=self.given_to("grouped")))
        for operand, labels in inputs.items() if self.has("no_broadcast") else ():
            for label, size in zip(labels, operand.shape):
                if size != sizes[label]:
                    raise ValueError(f"{operand} has a length of {size} where another input has {sizes[label]}")

        def output(dims: list[str]) -> Iterator[Hashable]:
            for label in (label for dim in dims for label in (batch if dim == _BATCH else [dim])):
                if isinstance(label, str) and label.isdecimal():
                    yield New(int(label))
                elif label == _ANY or label in resized:
                    yield New(ANY_LENGTH)
                elif label not in dropped:
                    yield New(sizes[label]) if label in whole else label

        def given(places: list[int]) -> list[Operand]:
            return [operands[place] for place in places if place < len(operands)]

        return Factors(
            inputs,
            [list(output(dims)) for dims in self.outputs],
            reduced=reduced,
            reduction=(self.given_to("reduce") or ["sum"])[0],
            addend=next(iter(given(self.given_to("added"))), None),
            flows=[_FLOWS[name](*given(places)) for name, places in self.clauses if name in _FLOWS and given(places)],
            written=given(self.given_to("writes")),
            kernel=kernel,
            grouped=self.given_to("grouped"),
            nonempty=self.has("nonempty"),
        )

    def _by_number(self, clause: str, inputs: dict[Operand, list[Hashable]]) -> set[Hashable]:
        dims, first = self.given_to(clause), next(iter(inputs))
        if clause != "whole" and self.has(clause) and not dims:
            raise ValueError("no dimension is named, which means all to some operators and none to others")
        if None in dims or (self.has(clause) and not dims):
            return {label for labels in inputs.values() for label in labels}
        return {inputs[first][label] for label in map(first.label, dims) if first.ndim}


def _labels(operand: Operand, dims: list[str]) -> list[Hashable]:
    """The batch's dimensions are counted from its end, so that they line up as they broadcast."""
    spare = operand.ndim - len(dims) + (_BATCH in dims)
    if spare < 0 or (spare and _BATCH not in dims):
        raise ValueError(f"{operand} has {operand.ndim} dimensions, and the rule has {' '.join(dims) or 'none'}")
    labels: list[Hashable] = [label for dim in dims for label in (range(-spare, 0) if dim == _BATCH else [dim])]
    for label, size in zip(labels, operand.shape):
        if isinstance(label, str) and label.isdecimal() and size != int(label):
            raise ValueError(f"{operand} has a length of {size} where the rule has {label}")
    return labels


@lru_cache(maxsize=1024)
def parse(text: str) -> Pattern:
    return _Parser(text).pattern


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self.pattern = text, Pattern()
        head, *clauses = _split(_Word(text, 0), ";")
        sides = _split(head, "->")
        if len(sides) != 2:
            place = sides[2].place - 2 if sides[2:] else len(head.text)
            raise PatternError(text, place, "a rule has one ->, between its inputs and its outputs")
        self._has_several = "," in sides[1].text
        for operand in _split(sides[0], ","):
            self._input(operand)
        for operand in _split(sides[1], ","):
            self.pattern.outputs.append(self._dims(operand, is_output=True))
        # As in einsum, what two inputs share and the output lacks is summed.
        counts = Counter(dim for dims in self.pattern.inputs for dim in dims if _is_name(dim))
        kept = {dim for dims in self.pattern.outputs for dim in dims}
        self.pattern.reduced |= {dim for dim, count in counts.items() if count > 1 and dim not in kept}
        for clause in clauses:
            self._clause(clause)

    def _input(self, operand: _Word) -> None:
        pattern, optional = self.pattern, re.fullmatch(r"(\s*\[)(.*)\]\s*", operand.text)
        if not optional and pattern.required < len(pattern.inputs):
            raise PatternError(self._text, operand.place, "the optional inputs come last")
        pattern.required += not optional
        inner = _Word(optional[2], operand.place + len(optional[1])) if optional else operand
        pattern.inputs.append(self._dims(inner, is_output=False))

    def _dims(self, operand: _Word, is_output: bool) -> list[str]:
        pattern, dims = self.pattern, list[str]()
        for found in re.finditer(r"\S+", operand.text):
            word, problem = re.fullmatch(r"(\.\.\.|_|[0-9]+)|(?!_\W)([^\W\d]\w*)([+^]?)", found[0]), ""
            name, mark = (word[1] or word[2], word[3]) if word else ("", "")
            if not word:
                problem = "a dimension is a name, which may end in ^ or +; a number; _; or ..."
            elif name == _ANY or name.isdecimal():
                pass
            elif name in dims and _WHOLE not in (mark, _WHOLE * (name in pattern.whole)):
                problem = f"{name} comes twice" + f". If no comma is missing, mark it {name}^: it cannot be sharded" * (
                    name != _BATCH
                )
            elif is_output and not any(name in own for own in pattern.inputs[: pattern.required]):
                problem = f"no input that is always given has {name}; write a new dimension as _ or as its length"
            elif is_output and (mark == _REDUCED or (name in pattern.reduced and not self._has_several)):
                problem = f"{name} is reduced, so the output lacks it"
            if problem:
                raise PatternError(self._text, operand.place + found.start(), problem)
            pattern.whole |= {name} if mark == _WHOLE else set()
            pattern.reduced |= {name} if mark == _REDUCED else set()
            dims.append(name)
        return dims

    def _clause(self, clause: _Word) -> None:
        found = re.fullmatch(r"\s*(\w+)(?:\((.*)\))?\s*", clause.text)
        if not found or found[1] not in _CLAUSES or (found[1] in _FLAGS) != (found[2] is None):
            place = clause.place + len(clause.text) - len(clause.text.lstrip())
            raise PatternError(
                self._text,
                place,
                f"{clause.text.strip()!r} is no clause. They are {', '.join(_CLAUSES)}, as in linear(0) or nonempty",
            )
        name, inputs, values = found[1], self.pattern.inputs, list[Any]()
        allowed = {
            "reduce": _REDUCTIONS,
            "grouped": sorted({dim for dims in inputs for dim in dims if _is_name(dim)}),
        }
        choices = allowed.get(name, [str(place) for place in range(len(inputs))])
        # An f-string may have put a tuple or a list of dimensions there.
        listed = re.sub(r"[][()]", " ", found[2]) if name in _BY_NUMBER else found[2] or ""
        for word in (each for each in _split(_Word(listed, clause.place + found.start(2)), ",") if each.text.strip()):
            value, place = word.text.strip(), word.place + len(word.text) - len(word.text.lstrip())
            if not (re.fullmatch(r"-?[0-9]+|None", value) if name in _BY_NUMBER else value in choices):
                what = "dimensions of the first input, by number" if name in _BY_NUMBER else " or ".join(choices)
                raise PatternError(self._text, place, f"{name} takes {what}")
            if values and name in ("rising", "falling", "added", "reduce"):
                raise PatternError(self._text, place, f"{name} takes only one")
            values.append(value if name in allowed else None if value == "None" else int(value))
        self.pattern.clauses.append((name, values))


def _is_name(dim: str) -> bool:
    return dim.isidentifier() and dim != _ANY


def _split(word: _Word, separator: str) -> list[_Word]:
    parts, place = [], word.place
    for text in word.text.split(separator):
        parts.append(_Word(text, place))
        place += len(text) + len(separator)
    return parts


def as_factors(describe: Callable[..., Any], args: Any, kwargs: Any) -> Factors:
    """It may return a string, or a string and a kernel. The inputs are its tensors, in its signature's order."""
    answer = describe(*args, **kwargs)
    if isinstance(answer, Factors):
        return answer
    text, kernel = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
    if not isinstance(text, str):
        raise TypeError(f"{describe.__name__} must return a rule's string, or that and a kernel, not {answer!r}")
    bound = inspect.signature(describe).bind(*args, **kwargs)
    return parse(text).factors(list(operands_in(bound.arguments)), kernel)


def operands_in(value: Any) -> Iterator[Operand]:
    if isinstance(value, Operand):
        yield value
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from operands_in(member)
