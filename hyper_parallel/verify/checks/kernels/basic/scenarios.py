"""The sequence of calls in each kind of case. Ranks make them back to back, with nothing to hold them in step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf, nan

import torch

from ..cases import VERY_LATE_SECONDS, extreme_exponents
from .calls import Call
from .draws import Draw

#: Given a draw at the case's shape and one at another.
Scenario = Callable[[Draw, Draw], Iterable[Call]]

_LATE = 0.02
_REPEATS = 4


def placement(draw: Draw, other: Draw) -> Iterable[Call]:
    return draw.covering()


def one_pass(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.exact()


def placement_and_rounding(draw: Draw, other: Draw) -> Iterator[Call]:
    yield from draw.covering()
    yield draw.signed()


def standards(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.exact(with_baseline=True)
    yield draw.well_conditioned(with_baseline=True)
    yield draw.signed(with_baseline=True)


def accumulation(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.cancelling(exact=True)
    yield other.cancelling(exact=True)


def extremes(draw: Draw, other: Draw) -> Iterator[Call]:
    for name, exponent in extreme_exponents(draw.dtype).items():
        call = draw.exact()
        inputs = [(own[0] * 2.0**exponent, *own[1:]) for own in call.inputs]
        yield replace(call, label=f"{name} values ({call.label}, times 2**{exponent})", inputs=inputs)
    call = draw.exact()
    inputs = [*call.inputs[:-1], (torch.zeros_like(call.inputs[-1][0]), *call.inputs[-1][1:])]
    yield replace(call, label="one rank's input all zero", inputs=inputs)
    if draw.dtype == torch.float16 and draw.spec.matmul and not draw.bare:
        # The first row's every term overflows, with one sign, so the order of the sum cannot matter.
        inputs = [
            (torch.zeros_like(x1).index_fill(0, torch.tensor([0]), 1024), x2.abs() + 64) for x1, x2 in call.inputs
        ]
        yield replace(call, label="a row that overflows", inputs=inputs, overflows=True)


def nan_and_infinity(draw: Draw, other: Draw) -> Iterator[Call]:
    """Each lies at an end of a row, where a tile that reads past its tail would pick it up. A clean call follows."""
    places = [(0, (nan, inf, -inf)), (-1, (inf, -inf, nan))]
    for operand, values in places[:1] if draw.bare and draw.spec.matmul else places:  # an identity weight stays one
        call = draw.signed()
        inputs = [tuple(tensor.clone() for tensor in own) for own in call.inputs]
        rows = len(inputs[0][operand])
        for (rank, row, column), value in zip(((0, 1, 0), (-1, rows // 2, -1), (-1, rows - 1, 0)), values):
            line = inputs[rank][operand][row % rows].view(-1)
            line[column] = value
        name = list(draw.spec.operands)[operand]
        yield replace(call, label=f"NaN and infinity in {name}", inputs=inputs, exact=False, values=None)
    yield draw.exact()


def strides(draw: Draw, other: Draw) -> Iterator[Call]:
    count = len(draw.spec.operands)
    pairs = (("contiguous", "transposed"), ("transposed", "contiguous"), ("padded", "spaced"), ("spaced", "padded"))
    for layouts in dict.fromkeys((pair * count)[:count] for pair in (*pairs, ("transposed",), ("offset",))):
        call = draw.exact(layouts=layouts)
        described = ", ".join(f"{name} {layout}" for name, layout in zip(draw.spec.operands, layouts))
        yield replace(call, label=f"{call.label}; {described}")
    if draw.ranks > 1:  # for a kernel that takes a peer's strides to be its own
        call = draw.exact(layouts=("transposed",) * count, alternates=True)
        yield replace(call, label=f"{call.label}; transposed on every other rank")


def repeated_calls(draw: Draw, other: Draw) -> Iterator[Call]:
    """Enough of them to go round a triple buffer."""
    everything, last = range(len(draw.spec.operands)), len(draw.spec.operands) - 1
    for _ in range(3):
        yield (before := draw.exact())
    if last:
        # Exact sums stay exact when the weight only changes its sign, or x1 does.
        for operand in (last, 0):
            inputs = [tuple(-each if at == operand else each for at, each in enumerate(own)) for own in before.inputs]
            label = f"{list(draw.spec.operands)[operand]} updated in place"
            yield (before := replace(before, label=label, inputs=inputs, in_place=everything))
    yield draw.exact(label="every input updated in place", in_place=everything)
    for dim in () if draw.declared.shapes else draw.sizes:  # for whatever is cached by only some of the sizes
        yield draw.at({**draw.sizes, dim: other.sizes[dim]}).exact(label=f"only {dim} is new")
    yield other.exact(label="a new shape")
    yield draw.exact(label="the first shape again")


def late_ranks(draw: Draw, other: Draw) -> Iterator[Call]:
    for late in (0, draw.ranks - 1, draw.ranks // 2):
        yield draw.exact(label=f"rank {late} comes late", delays={late: _LATE})


def a_very_late_rank(draw: Draw, other: Draw) -> Iterator[Call]:
    """For a kernel that sleeps, or polls for a while, where it should wait."""
    yield draw.exact()
    yield draw.exact(label=f"rank {draw.ranks - 1} comes very late", delays={draw.ranks - 1: VERY_LATE_SECONDS})


def determinism(draw: Draw, other: Draw) -> Iterator[Call]:
    """Ranks come in another order each time, for a kernel that adds in the order of arrival."""
    for call in (draw.signed(), draw.cancelling(exact=False)):
        yield call
        for repeat in range(_REPEATS):
            delays = {repeat % draw.ranks: _LATE / 4} if draw.ranks > 2 else {}
            yield replace(call, label=f"{call.label}, again", repeats=True, delays=delays)


def backward(draw: Draw, other: Draw) -> Iterator[Call]:
    """Every forward runs before any backward, as in a model, so what each saves must outlive the next."""
    count = len(draw.spec.operands)
    frozen: Sequence[Sequence[int]] = [(), *([at] for at in range(count) if draw.spec.matmul)]
    for without in frozen:
        yield draw.with_gradients(draw.exact(frozen=without))
    yield draw.with_gradients(replace(draw.signed(), values=None))
    if not draw.spec.replicated:
        call = draw.with_gradients(draw.exact(label="one rank's gradient all zero"))
        *others, last = call.gradients or []
        yield replace(call, gradients=[*others, tuple(map(torch.zeros_like, last))])
    layout = "contiguous" if draw.declared.contiguous else "transposed"
    yield other.with_gradients(other.exact(label=f"tails, and a {layout} gradient", gradient_layout=layout))


def one_backward(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.with_gradients(draw.exact())


def backward_twice(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.with_gradients(draw.exact(label="a second backward through one call", twice=True))


def backward_accumulation(draw: Draw, other: Draw) -> Iterator[Call]:
    yield draw.with_cancelling_gradients()
    yield other.with_gradients(other.exact())
