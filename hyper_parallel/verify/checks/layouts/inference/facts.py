"""One call of a golden, and what is true of it on one mesh axis. Each fact comes from running the golden on parts."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, reduce
from itertools import combinations, islice, product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....torch_versions import run_backward
from ....numerics.geometry import Role
from ....numerics.values import Values
from ....specs.spec import REAL_KINDS
from ..problems import Problem

_COMBINE: dict[Any, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "prod": torch.mul,
}
#: For each flow, the reductions of its members and of the result.
FLOWS = {
    "moves": (("sum", "sum"), ("max", "max"), ("min", "min"), ("prod", "prod")),
    "linear": (("sum", "sum"),),
    "rising": (("max", "max"), ("min", "min")),
    "falling": (("max", "min"), ("min", "max")),
}
#: A threshold may lie anywhere.
_SCALES = (1.0, 12.0, 1e-9, 300.0, 1e9)
_MOST_CANDIDATES, _MOST_MEMBERS = 300, 4
HOLDS, UNLESS_EMPTY, FAILS = range(3)


class Split(NamedTuple):
    """One way to shard a call."""

    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    length: int


class Facts:
    def __init__(self, problem: Problem, is_random: bool, cautious: bool, with_gradients: bool = False) -> None:
        """``cautious`` gives the golden no empty part, and no lengths that differ where they were equal. Some of
        torch's kernels do not check, and end the process."""
        self._problem, self.shapes = problem, problem.shapes
        self._cautious, self._with_gradients = cautious, with_gradients and problem.spec.differentiable
        self._inputs = [whole.tensor() for whole in problem.inputs]
        self._known: dict[Split, int] = {}
        self._kinds = [each.values for each in problem.sample.tensors]
        outputs = None if is_random or problem.written else self._run(self._inputs)
        #: None where no short rule can describe the call, even on replicas.
        self.outputs = outputs if outputs and self._equal(outputs, problem.outputs) else None

    def splits(self) -> list[Split]:
        """Those that one string can state together: no dimension is in two, and they reduce alike."""
        chosen: list[Split] = []
        for split in sorted(self._true_splits(), key=lambda each: (_reduction(each) != "", each.inputs.count(None))):
            shares = any(type(a) is int and a == b for other in chosen for a, b in _pairs(split, other))
            if not shares and {_reduction(each) for each in chosen} <= {"", _reduction(split)}:
                chosen.append(split)
        return chosen

    def test(self, split: Split) -> int:
        if split not in self._known:
            length = split.length
            cuts = [size for size in (1, min(2, length - 1), length - 3) if size > 0]
            holds = length == 1 or self._holds(split, cuts)
            if holds and isinstance(split.outputs[0], str):
                holds = self._reduces_other_values(split)
            holds = holds and (length == 1 or all(each._holds(split, cuts) for each in self._with_odd_values))
            if holds and length > 1 and self._with_gradients and split.outputs[0] not in ("max", "min", "prod"):
                holds = self._same_gradients(split, cuts)
            takes_empty = holds and not self._cautious and self._holds(split, [length, 0])
            self._known[split] = HOLDS if takes_empty else UNLESS_EMPTY if holds else FAILS
        return self._known[split]

    @cached_property
    def _with_odd_values(self) -> list["Facts"]:
        """With values that match one another, and with the largest index in one place only. For a user's golden, also
        with no positive value, and with one infinity, as a check for overflow would see it."""
        odd = [[x.sign() if kind == "real" else x for x, kind in zip(self._inputs, self._kinds)]]
        odd *= any(not each.is_floating_point() for each in self.outputs or ()) and self._kinds.count("real") > 1
        for place, (own, kind) in enumerate(zip(self._inputs, self._kinds)):
            is_first = torch.arange(own.numel()).view(own.shape) == 0
            others = [own.max() * is_first] if kind == "index" and not self._cautious else []
            if kind == "real" and self._problem.spec.family == "user":
                others = [-own.abs(), own.masked_fill(is_first, torch.inf)]
            odd += [[*self._inputs[:place], other, *self._inputs[place + 1 :]] for other in others]
        found = [copy(self) for _ in odd]
        for facts, inputs in zip(found, odd):
            facts._inputs, facts.outputs = inputs, self._run(inputs)
        return [each for each in found if each.outputs]

    def backward_needs_values(self, split: Split) -> bool:
        """Whether an empty shard fails in backward, or leaves an input without its gradient."""
        if self._cautious:
            return False
        whole, empty = (self._gradients(split, [length]) for length in (split.length, 0))
        return whole is not None and (empty is None or any((a is None) != (b is None) for a, b in zip(whole, empty)))

    def flows(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every flow that could be claimed, the plainest first. ``passes`` says which are true."""
        floats = [place for place, kind in enumerate(self._kinds) if kind in REAL_KINDS]
        sizes = range(1, len(floats) + 1) if len(floats) <= _MOST_MEMBERS else (1, len(floats))
        if all(each.is_floating_point() for each in self.outputs or ()):
            for members in (members for size in sizes for members in combinations(floats, size)):
                yield from ((name, members) for name in FLOWS if len(members) == 1 or name in ("moves", "linear"))

    def passes(self, name: str, members: tuple[int, ...], turn: int | None = None) -> bool:
        """With a ``turn``, at only one of the scales."""
        if any(self._kinds[place] in ("bool", "index") for place in members):
            return False
        if name in ("moves", "linear") and not self._is_linear_at_zero(members):
            return False
        scales = _SCALES if turn is None else [_SCALES[turn % len(_SCALES)]]
        return all(self._commutes(members, *pair, scale) for scale in scales for pair in FLOWS[name])

    def _is_linear_at_zero(self, members: tuple[int, ...]) -> bool:
        """Rounding would hide a tiny constant. The gradient there is the same as anywhere."""
        zeros = [x * 0 if n in members else x for n, x in enumerate(self._inputs)]
        if any(each.nan_to_num(0).any() for each in self._run(zeros) or ()):
            return False
        whole = Split((None,) * len(zeros), ("sum",) * len(self.outputs or ()), 1)
        both = [self._gradients(whole, [1], each) for each in (zeros, self._inputs) if self._with_gradients]
        floats = [n for n, each in enumerate(zeros) if each.is_floating_point()]
        pairs = zip(floats, both[0] or (), both[1] or ()) if both else ()
        return all(a is None or b is None or self._equal([a], [b]) for n, a, b in pairs if n in members)

    def _commutes(self, members: tuple[int, ...], before: str, after: str, scale: float) -> bool:
        values = Values(members, before, scale, self.shapes)

        def drawn(like: Tensor) -> Tensor:
            return (values.normal(like.shape) * (scale if like.is_floating_point() else 12)).to(like.dtype)

        first, second = ([drawn(x) if n in members else x for n, x in enumerate(self._inputs)] for _ in range(2))
        if before == "sum" and scale == _SCALES[1] and (own := first[members[0]]).is_floating_point():
            own[(0,) * own.ndim] = torch.nan  # an operator that skips it would still count the other ranks' parts
        whole = [_COMBINE[before](a, b) if n in members else a for n, (a, b) in enumerate(zip(first, second))]
        expected, *parts = map(self._run, (whole, first, second))
        return expected is not None and self._combines(parts, (after,) * len(expected), expected)

    def _true_splits(self) -> Iterator[Split]:
        for length in sorted({size for shape in self.shapes for size in shape if size > 1}) if self.outputs else ():
            dims: list[list[Any]] = [[dim for dim, size in enumerate(shape) if size == length] for shape in self.shapes]
            choices = [own if own and self._cautious else [None, *own] for own in dims]
            for inputs in product(*choices) if prod(map(len, choices)) <= _MOST_CANDIDATES else ():
                if inputs.count(None) == len(inputs):
                    continue
                yield from islice((each for each in self._candidates(inputs, length) if self.test(each) != FAILS), 1)

    def _candidates(self, inputs: tuple[Role, ...], length: int) -> Iterator[Split]:
        """The shapes that one part gives say where the dimension goes, or that it is reduced."""
        part, outputs = self._run(self._part(inputs, 0, length - 1)), self.outputs or []
        if part is None or [each.ndim for each in part] != [each.ndim for each in outputs]:
            return
        changed = [[dim for dim in range(a.ndim) if a.shape[dim] != b.shape[dim]] for a, b in zip(part, outputs)]
        if all(len(dims) == 1 for dims in changed):
            yield Split(inputs, tuple(dims[0] for dims in changed), length)
        elif not any(changed):
            yield from (Split(inputs, (kind,) * len(outputs), length) for kind in _COMBINE)
            for place in (place for place, role in enumerate(inputs) if role is None):
                if self._kinds[place] in REAL_KINDS:
                    yield Split((*inputs[:place], "sum", *inputs[place + 1 :]), ("sum",) * len(outputs), length)

    def _holds(self, split: Split, cuts: Sequence[int]) -> bool:
        parts = [self._run(self._part(split.inputs, sum(cuts[:n]), size)) for n, size in enumerate(cuts)]
        for part, size in zip(parts, cuts):
            for piece, role in zip(part or (), split.outputs):
                if isinstance(role, int) and piece.shape[role : role + 1] != (size,):
                    return False
        return self._combines(parts, split.outputs, self.outputs or [])

    def _same_gradients(self, split: Split, cuts: Sequence[int]) -> bool:
        whole = self._gradients(split, [split.length])
        parts = whole and self._gradients(split, cuts)
        if whole is None or parts is None:
            return whole is None
        pairs = [(a, b) for a, b in zip(parts, whole) if b is not None]
        return all(a is not None for a, _ in pairs) and self._equal([a for a, _ in pairs], [b for _, b in pairs])

    def _gradients(self, split: Split, cuts: Sequence[int], at: Sequence[Tensor] = ()) -> Sequence[Any] | None:
        """Of the parts' results, put together. None if there is no backward."""
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in at or self._inputs]
        with torch.enable_grad(), suppress(Exception):
            parts: Any = [
                self._run(self._part(split.inputs, sum(cuts[:n]), size, leaves)) for n, size in enumerate(cuts)
            ]
            roots = [
                _joined(pieces, role) for pieces, role in zip(zip(*parts), split.outputs) if pieces[0].requires_grad
            ]
            starts = [torch.arange(each.numel()).cos().view(each.shape).to(each.dtype) for each in roots]
            wanted = tuple(each for each in leaves if each.requires_grad)
            return (
                run_backward(tuple(roots), tuple(starts), False, False, wanted, True, accumulate_grad=False)
                if roots
                else None
            )
        return None

    def _reduces_other_values(self, split: Split) -> bool:
        """On few values, one reduction may pass for another. So the dimension is joined with other values."""
        for sign in (1, -1, 0):
            other = [
                x.flip(role) * (sign if kind == "real" else bool(sign) if kind == "bool" else 1)
                if isinstance(role, int)
                else x
                for x, role, kind in zip(self._part(split.inputs, 0, split.length), split.inputs, self._kinds)
            ]
            if sign < 0 and not self._cautious:  # a length may depend on the largest index
                other = [
                    x + 99 if kind == "index" and isinstance(role, int) else x
                    for x, role, kind in zip(other, split.inputs, self._kinds)
                ]
            both = [
                torch.cat(pair if sign else pair[::-1], role) if isinstance(role, int) else pair[0]
                for role, *pair in zip(split.inputs, self._inputs, other)
            ]
            other = [torch.zeros_like(x) if role == "sum" else x for x, role in zip(other, split.inputs)]
            if (expected := self._run(both)) and not self._combines(
                [self.outputs, self._run(other)], split.outputs, expected
            ):
                return False
        return True

    def _part(self, roles: Sequence[Role], start: int, length: int, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
        return [
            each.narrow(role, start, length)
            if isinstance(role, int)
            else each.where(torch.tensor(not (role and start)), 0)
            if role
            else each
            for each, role in zip(inputs or self._inputs, roles)
        ]

    def _combines(self, parts: Sequence[list[Tensor] | None], roles: Sequence[Role], expected: list[Tensor]) -> bool:
        if any(part is None or len(part) != len(expected) for part in parts):
            return False
        joined = []
        for pieces, role, whole in zip(zip(*parts), roles, expected):
            shape = list(whole.shape)
            for piece in pieces:
                if isinstance(role, int):
                    shape[role] = piece.shape[role]
                if list(piece.shape) != shape or piece.dtype != whole.dtype:
                    return False
            if (whole.is_complex() and role in ("max", "min")) or (whole.dtype == torch.bool and role == "sum"):
                return False
            joined.append(_joined(pieces, role))
        return self._equal(joined, expected)

    def _equal(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        for own, whole in zip(found, expected):
            if own.shape != whole.shape:
                return False
            if torch.equal(own, whole):
                continue
            if not (whole.is_floating_point() or whole.is_complex()):
                return False
            bound = max(self._rounding, 4 * torch.finfo(whole.dtype).eps) * float(
                whole.detach().abs().nan_to_num(0, 0).max()
            )
            if not torch.allclose(own, whole, 0, bound, equal_nan=True):
                return False
        return True

    @cached_property
    def _rounding(self) -> float:
        dtype = self._problem.lowest_precision
        return torch.finfo(dtype).eps * {torch.float64: 2**12, torch.float32: 32}.get(dtype, 2)

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        copies = [  # an empty shard may have any strides
            x.clone(memory_format=torch.contiguous_format) if x.numel() else x.as_strided(x.shape, [0] * x.ndim)
            for x in tensors
        ]
        args, kwargs = self._problem.sample.bind(copies)
        try:
            with warnings.catch_warnings(record=True):
                result: Any = self._problem.spec.golden(*args, **kwargs)
        except Exception:  # the parts do not fit together
            return None
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        is_plain = all(isinstance(each, Tensor) and each.layout == torch.strided for each in outputs)
        return outputs if is_plain else None


def _joined(pieces: Sequence[Tensor], role: Role) -> Tensor:
    return torch.cat(list(pieces), role) if isinstance(role, int) else reduce(_COMBINE[role], pieces)


def _reduction(split: Split) -> Any:
    """Its kind and its addend, of which a string has one."""
    kind = split.outputs[0]
    return (kind, *(place for place, role in enumerate(split.inputs) if role == "sum")) if isinstance(kind, str) else ""


def _pairs(first: Split, second: Split) -> Iterator[tuple[Role, Role]]:
    return zip((*first.inputs, *first.outputs), (*second.inputs, *second.outputs))
