"""One set of ranks with the kernel loaded. It is started anew only after a crash or a hang."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import RankFailure
from ..hosts import mindspore_files
from ..ranks import ForkServer, ProcessRanks
from ..watch import mentions_triton, reraise_usage, start_ranks
from . import on_rank
from .calls import Call, Part
from .declared import Declared
from .on_rank import Order, Outcome
from .options import Kernel, PrecisionOptions

_LOAD_TIMEOUT = 120
_LEAST_PATIENCE, _PATIENCE_FACTOR = 3, 20


class Runner:
    def __init__(self, kernel: Kernel, options: PrecisionOptions, server: ForkServer, size: int) -> None:
        self.size, self._kernel, self._options, self._server = size, kernel, options, server
        self._ranks: ProcessRanks | None = None
        self.slowest = 0.0
        self._triton = mentions_triton(kernel.source) if kernel.source else kernel.backend == "triton"

    def start(self) -> Declared:
        self.close()
        self._server.preload(*mindspore_files.modules_to_preload(self._kernel.source, self._options.device))
        kernel, options = self._kernel, self._options
        self._ranks = start_ranks(self._server, self.size, options.device, on_rank.__name__, self._triton)
        arguments = (kernel.spec, kernel.source, kernel.backend, options.device, options.seed)
        declared = self._ask(on_rank.prepare, [arguments] * self.size, max(options.timeout, _LOAD_TIMEOUT))[0]
        declared.interpreted = self._triton and options.device == "cpu"
        return declared

    def run(self, parts: Sequence[Part], *, briefly: bool = False, unfused: bool = False) -> list[Outcome]:
        """By rank. ``briefly`` waits only many times as long as any trial has taken."""
        groups = tuple(part.members for part in parts)
        orders = {
            rank: [_order(call, place) for call in part.calls]
            for part in parts
            for place, rank in enumerate(part.members)
        }
        arguments = [(groups, orders.get(rank, []), unfused) for rank in range(self.size)]
        return self._timed(on_rank.make_calls, arguments, briefly)

    def has_backward(self, part: Part) -> bool:
        arguments = [((part.members,), _order(part.calls[0], place)) for place in range(self.size)]
        return any(self._timed(on_rank.has_backward, arguments, briefly=False))

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()

    def _timed(self, function: Any, arguments: list[Any], briefly: bool) -> list[Any]:
        if self._ranks is None or not self._ranks.alive:
            self.start()
        timeout, began = self._options.timeout, time.monotonic()
        patience = max(_LEAST_PATIENCE, _PATIENCE_FACTOR * self.slowest)
        briefly &= not self._triton  # the interpreter is slow, and the sanitizer sees a deadlock at once
        results = self._ask(function, arguments, min(timeout, round(patience)) if briefly else timeout)
        self.slowest = max(self.slowest, time.monotonic() - began)
        return results

    def _ask(self, function: Any, arguments: list[Any], timeout: float) -> list[Any]:
        assert self._ranks is not None
        try:
            return self._ranks.run_each(function, arguments, timeout)
        except RankFailure as failure:
            reraise_usage(failure)
            raise


def _order(call: Call, place: int) -> Order:
    return Order(
        call.spec,
        call.dtype,
        _arrays(call.inputs[place]),
        call.layouts,
        call.in_place,
        call.delays.get(place, 0),
        call.with_baseline,
        None if call.gradients is None else _arrays(call.gradients[place]),
        call.frozen,
        call.gradient_layout,
    )


def _arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [tensor.float().contiguous().numpy() for tensor in tensors]
