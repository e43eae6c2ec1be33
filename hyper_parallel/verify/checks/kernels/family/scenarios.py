"""The sequence of calls in each kind of case."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from ....specs.family import STORED, Operands
from ..cases import TWICE, VERY_LATE_SECONDS, extreme_exponents
from .calls import Call
from .cases import NOT_FINITE
from .draws import Draw

_LATE_SECONDS = 0.05


def calls_of(draw: Draw) -> list[Call]:
    name = draw.case.name
    return list(_SCENARIOS.get(name, _backward if name.startswith("backward") else _exact_and_random)(draw))


def _plain(draw: Draw, exact: bool = True) -> Call:
    """Rows that are only sent are told apart by their values, and so must all differ."""
    return draw.call(exact and draw.spec.name != "MoeDispatch")


def _noted(call: Call, note: str, **changes: object) -> Call:
    return replace(call, label=f"{call.label}; {note}", **changes)  # type: ignore[arg-type]


def _exact_and_random(draw: Draw) -> list[Call]:
    return [_plain(draw), _plain(draw, exact=draw.bare)]


def _not_finite(draw: Draw) -> Iterator[Call]:
    """A clean call follows, which nothing of them may reach."""
    spoils_weight = not (draw.bare or draw.spec.has_ids or draw.spec.has_norm)
    yield from map(draw.spoiled, draw.spec.operands[: 1 + spoils_weight])
    yield _plain(draw)


def _extremes(draw: Draw) -> Iterator[Call]:
    def scaled(ranks: list[Operands], factor: float) -> list[Operands]:
        names = (draw.spec.operands[0], "residual", STORED)
        return [{name: each * factor if name in names else each for name, each in own.items()} for own in ranks]

    for name, exponent in extreme_exponents(draw.dtype).items():
        call = _plain(draw)
        given = scaled(call.given, 2.0**exponent)
        if call.exact:
            meant = scaled(call.meant, 2.0**exponent)
        else:  # tiny fractions are rounded as they are stored
            meant = [like | dict.fromkeys(("x", STORED), own["x"].double()) for own, like in zip(given, call.meant)]
        yield _noted(call, f"{name} values, times 2**{exponent}", given=given, meant=meant)


def _determinism(draw: Draw) -> list[Call]:
    call = _plain(draw, exact=draw.bare)
    return [call, replace(call, repeats=True), replace(call, repeats=True)]


def _late_ranks(draw: Draw) -> Iterator[Call]:
    for call, late in zip(_exact_and_random(draw), (0, draw.ranks - 1)):
        yield replace(call, delays={late: _LATE_SECONDS})


def _a_very_late_rank(draw: Draw) -> Iterator[Call]:
    """For a kernel that sleeps, or polls for a while, where it should wait."""
    yield _plain(draw)
    yield _noted(_plain(draw), f"rank {draw.ranks - 1} comes very late", delays={draw.ranks - 1: VERY_LATE_SECONDS})


def _strides(draw: Draw) -> Iterator[Call]:
    for layout in ("transposed", "padded", "spaced", "offset"):
        yield _noted(_plain(draw), f"every input {layout}", layouts=[layout])
    yield _noted(_plain(draw, exact=draw.bare), "transposed on every other rank", layouts=["transposed", "contiguous"])


def _backward(draw: Draw) -> Iterator[Call]:
    yield draw.with_gradients(exact=True)
    yield draw.with_gradients(exact=False)


def _frozen(draw: Draw) -> Iterator[Call]:
    """A kernel may leave out work that no gradient needs, but every rank must still take part in the rest."""
    call = draw.with_gradients(exact=True)
    for name in call.differentiable:
        yield _noted(call, f"{name} needs no gradient", frozen=[name])
    if call.seeds is not None and not draw.spec.replicated:
        *others, last = call.seeds
        yield _noted(call, "one rank's gradient all zero", seeds=[*others, tuple(map(torch.zeros_like, last))])


def _backward_strides(draw: Draw) -> Iterator[Call]:
    for layout in ("transposed", "spaced"):
        yield _noted(draw.with_gradients(exact=True), f"every input and gradient {layout}", layouts=[layout])


def _twice(draw: Draw) -> Iterator[Call]:
    yield _noted(draw.with_gradients(exact=True), "a second backward through one call", twice=True)


_SCENARIOS: dict[str, Callable[[Draw], Iterable[Call]]] = {
    NOT_FINITE: _not_finite,
    "extremes": _extremes,
    "determinism": _determinism,
    "late-ranks": _late_ranks,
    "very-late-rank": _a_very_late_rank,
    "strides": _strides,
    "backward-frozen": _frozen,
    "backward-strides": _backward_strides,
    TWICE: _twice,
}
