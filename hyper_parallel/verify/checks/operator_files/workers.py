"""The ranks that run one operator file. They are started anew only after a crash or a hang."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...ranks import ForkServer
from ...ranks.crew import Crew, Patience
from ...results.errors import RankFailure, UsageError
from ...sanitizer.watch import INTERPRETER, uses_triton
from .messages import FileInfo

_ON_RANK = f"{__package__}.on_rank"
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
        self._crew = Crew(server, size, device, Patience(timeout))
        self._loading = (target, built_in, device, seed)
        interpreted = device == "cpu" and uses_triton(target, built_in.get("backend"))
        self._modules = [_ON_RANK, *[INTERPRETER] * interpreted]
        self.hangs = 0
        #: After a hang, wait only for many times the slowest answer.
        self.may_hurry = True
        #: The last request. It is None while the file loads.
        self.request: str | None = None
        self.chosen: list[int] | None = None
        #: What the ranks printed: each line, and who printed it first.
        self.output: dict[str, int] = {}

    @property
    def alive(self) -> bool:
        return self._crew.alive

    def start(self) -> FileInfo:
        self.request = None
        self._crew.start(self._modules)
        with self._noting():
            infos = self._crew.load(_serve, "load", *self._loading)
        for rank, info in enumerate(infos):
            if difference := _difference(infos[0], info, rank):
                raise UsageError(f"{info.where}{difference}; make_cases must return the same cases on every rank")
        if self.chosen is not None:
            self.begin(self.chosen)
        return infos[0]

    def begin(self, chosen: list[int]) -> None:
        self.chosen = chosen
        with self._noting():
            self._crew.load(_serve, "begin", chosen)

    def ask(self, request: str, *arguments: Any) -> list[Any]:
        return self.ask_each(request, [arguments] * self._crew.size)

    def ask_each(self, request: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        if not self.alive:
            self.start()
        self.request, briefly = request, self.may_hurry and self.hangs > 0
        with self._noting():
            return self._crew.ask(_serve, [(request, *own) for own in arguments], briefly=briefly)

    def close(self) -> None:
        self._crew.close()

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Count a request's hang, or keep what it printed."""
        try:
            yield
        except RankFailure as failure:
            self.hangs += failure.kind == "hang"
            raise
        for rank, text in enumerate(self._crew.output()):
            for line in text.splitlines()[: max(_MAX_OUTPUT_LINES - len(self.output), 0)]:
                self.output.setdefault(line, rank)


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
