"""The single pass over two tensors, or three with a reference."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .formats import grid, holds, round_to
from .limits import CANN, Tolerance
from .meter import Meter, first_of
from .operands import Block, Operand, blocks
from .tally import Tally

BLOCK_ELEMENTS = 1 << 15


@dataclass
class Tallies:
    """Errors against the golden rounded to the actual's dtype, and against the golden as given."""

    rounded: Tally
    precise: Tally
    reference_rounded: Tally | None = None
    reference_precise: Tally | None = None


@dataclass
class Scan:
    actual: Operand
    golden: Operand
    reference: Operand | None
    format: str
    tolerances: list[Tolerance]
    equal_nan: bool

    @property
    def rounds_golden(self) -> bool:
        return self.golden.element != self.actual.element and holds(self.golden.element, self.actual.element)

    def run(self) -> Tallies:
        totals = self._stretch(blocks(self.actual.extent, BLOCK_ELEMENTS))
        return Tallies(*(tally for tally in totals for _ in range(1 if self.rounds_golden else 2)))

    def _stretch(self, stretch: Iterable[tuple[int, Block]]) -> list[Tally]:
        size = self.actual.size
        capacity = min(size, BLOCK_ELEMENTS)
        meter = Meter(capacity, size, grid(self.format), self.tolerances, CANN.get(self.format), self.equal_nan)
        buffers = np.empty((3, capacity))
        totals: list[Tally] = []
        with np.errstate(all="ignore"):
            for offset, block in stretch:
                tallies = self._block(meter, buffers, offset, block)
                for total, tally in zip(totals, tallies):
                    total.add(tally)
                totals = totals or tallies
        return totals

    def _block(self, meter: Meter, buffers: np.ndarray, offset: int, block: Block) -> list[Tally]:
        golden = rounded = self.golden.widen(block, buffers[0])
        if self.rounds_golden:
            rounded = buffers[1, : len(golden)]
            round_to(golden, self.actual.element, rounded)
        tallies = []
        for side in (self.actual, self.reference):
            if side is None:
                continue
            values = side.widen(block, buffers[2])
            gaps = _exact_gaps(side.stored(block), self.golden.stored(block)) if "int64" in side.dtype else None
            tallies.append(meter.measure(values, rounded, offset, gaps))
            if rounded is not golden:
                # A golden beyond the dtype's range is rightly infinite there.
                overflowed = np.isinf(rounded) & (values == rounded) if tallies[-1].nonfinite_matched else None
                precise = golden if overflowed is None else np.where(overflowed, rounded, golden)
                tallies.append(meter.measure(values, precise, offset))
        first = tallies[0]
        if self.actual.dtype == self.golden.dtype and not first.differing:  # other values have other bits anyway
            first.other_bits = first_of(_bits(self.actual.stored(block)) != _bits(self.golden.stored(block)), offset)
        return tallies


def _exact_gaps(actual: np.ndarray, golden: np.ndarray) -> np.ndarray:
    """float64 cannot tell neighbouring integers apart beyond 2**53."""
    return (_bits(np.maximum(actual, golden)) - _bits(np.minimum(actual, golden))).astype(np.float64).ravel()


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")
