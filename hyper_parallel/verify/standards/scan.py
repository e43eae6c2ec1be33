"""The single pass over two tensors, or three with a reference."""

import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import numpy as np

from .formats import holds, round_to
from .limits import RtolAtol
from .meter import Meter, bits, first_of
from .operands import Block, Operand, blocks
from .scratch import Scratch
from .tally import Tally

#: Two megabytes of float64: small enough for the cache, and large enough that threads seldom wait for Python.
BLOCK_ELEMENTS = 1 << 18
_MOST_THREADS = 4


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
    tolerances: list[RtolAtol]
    equal_nan: bool

    @property
    def rounds_golden(self) -> bool:
        return self.golden.element != self.actual.element and holds(self.golden.element, self.actual.element)

    def run(self) -> Tallies:
        every = list(blocks(self.actual.extent, BLOCK_ELEMENTS))
        # Another thread would not be on the card's current stream.
        threads = 1 if any(side and side.on_card for side in self.sides) else min(_threads(), len(every) // 2)
        if threads <= 1:
            measured = self._measure(every)
        else:
            measured, waiting = [], iter(every)
            with ThreadPoolExecutor(threads) as pool:
                try:
                    for share in pool.map(self._measure, [waiting] * threads):
                        measured += share
                finally:
                    every.clear()  # after Ctrl-C, the threads find nothing more to do
        # Added in one order, so the figures do not depend on the threads.
        totals, *rest = (tallies for _, tallies in sorted(measured, key=lambda pair: pair[0]))
        for tallies in rest:
            for total, tally in zip(totals, tallies):
                total.add(tally)
        return Tallies(*(tally for tally in totals for _ in range(1 if self.rounds_golden else 2)))

    @property
    def sides(self) -> tuple[Operand | None, ...]:
        return self.actual, self.golden, self.reference

    def _measure(self, share: Iterable[tuple[int, Block]]) -> list[tuple[int, list[Tally]]]:
        size = self.actual.size
        scratch = Scratch(min(size, BLOCK_ELEMENTS))
        meters = [Meter(scratch, size, self.format, self.tolerances, self.equal_nan) for _ in fields(Tallies)]
        with np.errstate(all="ignore"):
            return [(offset, self._block(iter(meters), offset, block)) for offset, block in share]

    def _block(self, meters: Iterator[Meter], offset: int, block: Block) -> list[Tally]:
        stored = [side.stored(block) for side in (self.actual, self.reference) if side is not None]
        golden = self.golden.stored(block)
        rounded = round_to(golden, self.actual.element) if self.rounds_golden else golden
        tallies = []
        for values in stored:
            tallies.append(next(meters).measure(values, rounded, offset))
            if rounded is not golden:
                precise = golden
                if tallies[-1].nonfinite_matched:  # a golden beyond the dtype's range is rightly infinite there
                    limit, result = rounded.astype(np.float64), values.astype(np.float64)
                    precise = np.where(np.isinf(limit) & (result == limit), limit, golden.astype(np.float64))
                tallies.append(next(meters).measure(values, precise, offset))
        if self.actual.dtype == self.golden.dtype and not tallies[0].differing:  # other values have other bits anyway
            tallies[0].other_bits = first_of(bits(stored[0]) != bits(golden), offset)
        return tallies


def _threads() -> int:
    """As many as torch would use, so that OMP_NUM_THREADS and torch.set_num_threads hold here too."""
    torch = sys.modules.get("torch")
    return min(_MOST_THREADS, torch.get_num_threads() if torch else os.cpu_count() or 1)
