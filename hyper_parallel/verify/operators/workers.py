"""The ranks that run one operator file. They are started anew only after a crash or a hang."""

import time
from pathlib import Path
from typing import Any

from ..errors import RankFailure, UsageError
from ..ranks import ForkServer, ProcessRanks
from ..watch import mentions_triton, reraise_usage, start_ranks
from .messages import FileInfo

_ON_RANK = f"{__package__}.on_rank"
_LOAD_TIMEOUT = 120
_LEAST_PATIENCE, _PATIENCE_FACTOR = 3, 20
_MAX_OUTPUT_LINES = 100


class Workers:
    def __init__(
        self,
        server: ForkServer,
        target: Path | str,
        built_in: dict[str, Any],
        size: int,
        device: str,
        seed: int,
        timeout: float,
    ) -> None:
        self._server, self._size, self._device, self._timeout = server, size, device, timeout
        self._load = (target, built_in, device, seed)
        self._triton = mentions_triton(target) if isinstance(target, Path) else built_in["backend"] == "triton"
        self._ranks: ProcessRanks | None = None
        self._slowest = 0.0
        self.hangs = 0
        self.chosen: list[int] | None = None
        #: What the ranks printed: each line, and who printed it first.
        self.output: dict[str, int] = {}

    @property
    def alive(self) -> bool:
        return self._ranks is not None and self._ranks.alive

    def start(self) -> FileInfo:
        self._ranks = start_ranks(self._server, self._size, self._device, _ON_RANK, self._triton)
        infos = self._ask("load", [self._load] * self._size, max(self._timeout, _LOAD_TIMEOUT))
        for rank, info in enumerate(infos):
            if difference := _difference(infos[0], info, rank):
                raise UsageError(f"{info.where}{difference}; make_cases must return the same cases on every rank")
        if self.chosen is not None:
            self.begin(self.chosen)
        return infos[0]

    def begin(self, chosen: list[int]) -> None:
        self.chosen = chosen
        self._ask("begin", [(chosen,)] * self._size, max(self._timeout, _LOAD_TIMEOUT))

    def ask(self, request: str, *arguments: Any) -> list[Any]:
        return self.ask_each(request, [arguments] * self._size)

    def ask_each(self, request: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Once the ranks have hung, the wait is only many times as long as any request has taken."""
        if not self.alive:
            self.start()
        began, patience = time.monotonic(), round(max(_LEAST_PATIENCE, _PATIENCE_FACTOR * self._slowest))
        answers = self._ask(request, arguments, min(self._timeout, patience) if self.hangs else self._timeout)
        self._slowest = max(self._slowest, time.monotonic() - began)
        return answers

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()

    def _ask(self, request: str, arguments: list[tuple[Any, ...]], timeout: float) -> list[Any]:
        assert self._ranks is not None
        try:
            answers = self._ranks.run_each(_serve, [(request, *own) for own in arguments], timeout)
        except RankFailure as failure:
            reraise_usage(failure)
            self.hangs += failure.kind == "hang"
            raise
        for rank, text in enumerate(self._ranks.output()):
            for line in text.splitlines()[: max(_MAX_OUTPUT_LINES - len(self.output), 0)]:
                self.output.setdefault(line, rank)
        return answers


def _serve(request: str, *arguments: Any) -> Any:
    from . import on_rank  # in the rank, where torch is loaded already

    return getattr(on_rank, request)(*arguments)


def _difference(first: FileInfo, other: FileInfo, rank: int) -> str | None:
    if len(first.cases) != len(other.cases):
        return f"rank 0 has {len(first.cases)} cases, and rank {rank} has {len(other.cases)}"
    for number, (ours, theirs) in enumerate(zip(first.cases, other.cases), 1):
        for name in ("labels", "input_shapes"):
            one, other = getattr(ours, name), getattr(theirs, name)
            if one != other:
                return f"case {number} has {name} {one} on rank 0, and {other} on rank {rank}"
    return None
