"""Real ranks for the family's kernels. The built-in ones all share them, since starting ranks costs most."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import RankFailure
from ...ranks import ForkServer, ProcessRanks
from ...specs.family import FamilySpec
from ...watch import mentions_triton, reraise_usage, start_ranks
from ..options import PrecisionOptions
from . import on_rank
from .cases import Abilities
from .draws import Call
from .on_rank import Order, Outcome, Packed

_LOAD_TIMEOUT = 120
_LEAST_PATIENCE, _PATIENCE_FACTOR = 3, 20

#: Each group's ranks, and its calls.
Parts = dict[tuple[int, ...], list[Call]]


@dataclass(frozen=True)
class FamilyKernel:
    spec: FamilySpec
    source: Path | None  # a kernel file, or None for the built-in kernel
    backend: str
    command: Sequence[str]

    @property
    def label(self) -> str:
        return str(self.source or f"built-in ({self.backend})")


class Pool:
    def __init__(self, server: ForkServer, options: PrecisionOptions) -> None:
        self._server, self._options = server, options
        self._ranks: dict[int, ProcessRanks] = {}
        self._loaded: dict[int, tuple[FamilyKernel, Abilities]] = {}
        self._slowest = 0.0

    def load(self, kernel: FamilyKernel, size: int) -> Abilities:
        options = self._options
        if size not in self._ranks or not self._ranks[size].alive:
            triton = mentions_triton(kernel.source) if kernel.source else kernel.backend == "triton"
            self._ranks[size] = start_ranks(self._server, size, options.device, on_rank.__name__, triton)
            self._loaded.pop(size, None)
        if size not in self._loaded or self._loaded[size][0] is not kernel:
            arguments = (kernel.spec, kernel.source, kernel.backend, options.device, options.seed)
            answers = self._ask(size, on_rank.prepare, [arguments] * size, max(options.timeout, _LOAD_TIMEOUT))
            self._loaded[size] = kernel, answers[0]
        return self._loaded[size][1]

    def run(self, kernel: FamilyKernel, size: int, parts: Parts, briefly: bool) -> list[Outcome]:
        """By rank. ``briefly`` waits only many times as long as any case has taken."""
        self.load(kernel, size)
        orders = {
            rank: [_order(call, place) for call in calls]
            for members, calls in parts.items()
            for place, rank in enumerate(members)
        }
        timeout, began = self._options.timeout, time.monotonic()
        if briefly and self._slowest:
            timeout = min(timeout, round(max(_LEAST_PATIENCE, _PATIENCE_FACTOR * self._slowest)))
        arguments = [(tuple(parts), orders.get(rank, [])) for rank in range(size)]
        outcomes = self._ask(size, on_rank.make_calls, arguments, timeout)
        self._slowest = max(self._slowest, time.monotonic() - began)
        return outcomes

    def close(self) -> None:
        for ranks in self._ranks.values():
            ranks.close()

    def _ask(self, size: int, function: Any, arguments: list[Any], timeout: float) -> list[Any]:
        try:
            return self._ranks[size].run_each(function, arguments, timeout)
        except RankFailure as failure:
            reraise_usage(failure)
            raise


def _order(call: Call, place: int) -> Order:
    arguments = {name: Packed.of(value) for name, value in call.given[place].items()}
    seeds = None if call.seeds is None else [Packed.of(seed) for seed in call.seeds[place]]
    return Order(arguments, seeds, call.delays.get(place, 0), call.transposed)
