"""The sequence of calls in each kind of case. Ranks make them back to back, with nothing to hold them in step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle
from math import inf, nan

import torch

from ...numerics.values import extreme_exponents
from ...specs.fusion import Role
from ...specs.mc2 import PLAIN_COLLECTIVES
from .calls import Call
from .choices import BACKWARD, CALLS, GRADIENT, LAYOUT, REPEATED, by_operand
from .draws import Draw
from .messages import Manner

#: Given a draw at the case's shape and one at another.
Scenario = Callable[[Draw, Draw], Iterable[Call]]

_LATE, _VERY_LATE = 0.02, 0.25  # seconds
_REPEATS = 4


def placement(draw: Draw, other: Draw) -> Iterable[Call]:
    return draw.covering()


def one_pass(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.exact()


def placement_and_rounding(draw: Draw, other: Draw) -> Iterator[Call]:
    yield from draw.covering()
    yield draw.signed()


def derived(draw: Draw, other: Draw) -> Iterator[Call]:
    layouts = by_operand(draw.choices, LAYOUT)
    gradient = layouts.pop(GRADIENT, "contiguous")
    calls = (
        [draw.exact() for _ in range(draw.choices[CALLS])] if CALLS in draw.choices else [draw.exact(), draw.signed()]
    )
    if REPEATED in draw.choices:
        calls.append(replace(draw.exact("every input updated in place"), manner=Manner(in_place=True)))
    for call in calls:
        call = replace(call, manner=replace(call.manner, layouts=layouts))
        if BACKWARD in draw.choices:
            call = draw.with_backward(replace(call, values=None, exact=call.exact and draw.spec.exact), gradient)
        yield call


def standards(draw: Draw, other: Draw) -> Iterator[Call]:
    for call in (draw.exact(), draw.well_conditioned(), draw.signed()):
        yield replace(call, manner=Manner(with_baseline=True))


def another_input(draw: Draw, other: Draw) -> Iterable[Call]:
    """A standard that decides must see this kind of input too."""
    return standards(draw, other) if draw.by_standard else [draw.exact(), draw.signed()]


def plain_collectives(draw: Draw, other: Draw) -> Iterator[Call]:
    for spec in PLAIN_COLLECTIVES:
        call = Draw(spec, {"m": 7 * draw.ranks, "n": 19}, draw.ranks, draw.dtype, draw.values).exact()
        yield replace(call, manner=Manner(only_baseline=True))


def accumulation(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.cancelling(exact=True)
    yield other.cancelling(exact=True)


def extremes(draw: Draw, other: Draw) -> Iterator[Call]:
    for name, exponent in extreme_exponents(draw.dtype).items():
        call, factor = draw.exact(), 2.0**exponent
        scaled = [call.names()[0], *call.names(Role.TERM)]
        yield call.changed(f"{name} values ({call.label}, times 2**{exponent})", scaled, torch.tensor(factor).mul)
    call = draw.exact("one rank's input all zero")
    first, *_ = call.names()
    call.reference_inputs[-1][first] = torch.zeros_like(call.reference_inputs[-1][first])
    yield call
    if draw.dtype == torch.float16 and draw.fusion.weight and draw.spec.exact and not draw.copying:
        # The first row's every term overflows, with one sign, so the order of the sum cannot matter.
        call = draw.exact().changed("", [draw.fusion.weight.name], lambda x2: x2.abs() + 64)
        yield call.changed("a row that overflows", [first], _large_first_row, overflows=True)


def _large_first_row(x1: torch.Tensor) -> torch.Tensor:
    rows = torch.zeros_like(x1)
    rows[..., :1, :] = 1024
    return rows


def nan_and_infinity(draw: Draw, other: Draw) -> Iterator[Call]:
    """Each lies at an end of a row, where a tile that reads past its tail would pick it up. A clean call follows."""
    inputs = draw.fusion.with_role(Role.INPUT)
    # Whether infinities of both signs sum to NaN depends on where a kernel applies its gains.
    spoiled = {inputs[0].name: (nan,) if draw.fusion.with_role(Role.EXPERTS) else (nan, inf, -inf)}
    last = draw.fusion.weight or inputs[-1]
    if draw.spec.exact and not (draw.copying and draw.fusion.weight):  # an identity weight stays one
        spoiled.setdefault(last.name, (inf, -inf, nan))
    for name, values in spoiled.items():
        call = draw.signed().changed(f"NaN and infinity in {name}", [name], torch.clone, exact=False, values=None)
        for (rank, share, column), value in zip(((0, 0, 0), (-1, 0.5, -1), (-1, 1, 0)), values):
            rows = call.reference_inputs[rank][name].flatten(0, -2)
            if len(rows):
                rows[min(max(int(share * len(rows)), 1), len(rows) - 1), column] = value
        yield call
    yield draw.exact()


def strides(draw: Draw, other: Draw) -> Iterator[Call]:
    pairs = (("contiguous", "transposed"), ("transposed", "contiguous"), ("padded", "spaced"), ("spaced", "padded"))
    tried = []
    for turns in (*pairs, ("transposed",), ("offset",)):
        call = draw.exact()
        if (layouts := _layouts(call, turns)) not in tried:
            tried.append(layouts)
            yield call.noting(", ".join(f"{name} {layouts[name]}" for name in call.names()), layouts=layouts)
    if draw.ranks > 1:  # for a kernel that takes a peer's strides to be its own
        call = draw.exact()
        yield call.noting("transposed on every other rank", layouts=_layouts(call, ["transposed"]), alternates=True)


def _layouts(call: Call, turns: Iterable[str]) -> dict[str, str]:
    tensors = [name for name, value in call.reference_inputs[0].items() if isinstance(value, torch.Tensor)]
    return dict(zip(dict.fromkeys([*call.names(), *tensors]), cycle(turns)))


def repeated_calls(draw: Draw, other: Draw) -> Iterator[Call]:
    """Enough of them to go round a triple buffer."""
    in_place = Manner(in_place=True)
    for _ in range(3):
        yield (before := draw.exact())
    names = before.names()
    for name in names[::-1] if len(names) > 1 else ():  # exact sums stay exact when one operand changes its sign
        yield (before := before.changed(f"{name} updated in place", [name], torch.neg, manner=in_place))
    for name in [
        name for name, own in before.reference_inputs[0].items() if name.endswith("_scale") and own is not None
    ]:
        yield (
            before := before.changed(
                f"{name} updated in place", [name], lambda scale: scale / 2, manner=in_place, exact=False, values=None
            )
        )
    yield replace(draw.exact("every input updated in place"), manner=in_place)
    for dim in () if draw.declared.shapes else draw.fusion.sizes:  # for whatever is cached by only some of the sizes
        yield replace(draw, sizes={**draw.sizes, dim: other.sizes[dim]}).exact(f"only {dim} is new")
    yield other.exact("a new shape")
    yield draw.exact("the first shape again")


def late_ranks(draw: Draw, other: Draw) -> Iterator[Call]:
    for late in (0, draw.ranks - 1, draw.ranks // 2):
        yield draw.exact().noting(f"rank {late} comes late", delays={late: _LATE})


def a_very_late_rank(draw: Draw, other: Draw) -> Iterator[Call]:
    """For a kernel that sleeps, or polls for a while, where it should wait."""
    yield draw.exact()
    yield draw.exact().noting(f"rank {draw.ranks - 1} comes very late", delays={draw.ranks - 1: _VERY_LATE})


def determinism(draw: Draw, other: Draw) -> Iterator[Call]:
    """Ranks come in another order each time, for a kernel that adds in the order of arrival."""
    for call in (draw.signed(), draw.cancelling(exact=False)):
        yield call
        for repeat in range(_REPEATS):
            delays = {repeat % draw.ranks: _LATE / 4} if draw.ranks > 2 else {}
            yield replace(call.noting("again", delays=delays), repeats=True)


def backward(draw: Draw, other: Draw) -> Iterator[Call]:
    """Every forward runs before any backward, as in a model, so what each saves must outlive the next."""
    yield draw.with_backward()
    yield draw.with_backward(replace(draw.signed(), values=None))
    layout = "contiguous" if draw.declared.contiguous else "transposed"
    yield other.with_backward().noting(f"tails, and a {layout} gradient", gradient_layout=layout)


def backward_frozen(draw: Draw, other: Draw) -> Iterator[Call]:
    """A kernel may leave out work that no gradient needs, but every rank must still take part in the rest."""
    call = draw.with_backward()
    for name in call.names() if len(call.names()) > 1 else ():
        yield call.noting(f"{name} needs no gradient", frozen=[name])
    *others, last = call.grad_outputs or []
    zero = [*others, tuple(map(torch.zeros_like, last))]
    yield call if call.counts_once else replace(call.noting("one rank's gradient all zero"), grad_outputs=zero)


def backward_strides(draw: Draw, other: Draw) -> Iterator[Call]:
    for layout in ("transposed", "spaced"):
        call = draw.with_backward()
        yield call.noting(
            f"every input and gradient {layout}", layouts=_layouts(call, [layout]), gradient_layout=layout
        )


def one_backward(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.with_backward()


def backward_twice(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.with_backward().noting("a second backward through one call", twice=True)


def backward_accumulation(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.with_cancelling_gradients()
    yield other.with_backward()
