"""Users' code under watch in a rank, and what was seen, in a form that a parent without torch can read."""

import linecache
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..results.account import way_of
from ..results.errors import RankFailure

#: What a fork server preloads for kernels that run in Triton's interpreter.
INTERPRETER = f"{__package__}:preload"


class Hazard(NamedTuple):
    kind: str  # race, out-of-bounds, uninitialised-read or hang
    title: str
    details: dict[str, str]
    key: Hashable
    local: bool = False

    def blame(self, alone: bool) -> str:
        computing = alone and (self.local or self.kind not in ("race", "hang"))
        return "computation" if computing else "communication"

    @property
    def way(self) -> str:
        """For known findings: the text of its lines, since their numbers change with any edit above them."""
        sites = self.key[1:] if isinstance(self.key, tuple) else ()
        lines = sorted(way_of(linecache.getline(*site[0])) for site in sites if site)
        return "; ".join([way_of(self.title), *lines])


class Stuck(Exception):
    """The sanitizer found a deadlock. It is the last of ``hazards``; the races before it are often its cause."""

    follows_from_others = True  # a peer that has crashed leaves this rank stuck too

    def __init__(self, hazards: list[Hazard]) -> None:
        super().__init__(hazards)
        self.hazards = hazards


@contextmanager
def watched(device: str) -> Iterator[list[Hazard]]:
    """On a CPU the sanitizer is on, and ``torch.empty`` holds NaN, so that old contents cannot pass for a result."""
    import torch

    from .. import sanitizer

    found: list[Hazard] = []
    seen: list[sanitizer.Hazard] = []
    before = torch.are_deterministic_algorithms_enabled()
    # torch fills new memory only in this mode. On a card the mode would also change which kernels run.
    if device == "cpu" and not before:
        torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with sanitizer.watching() as seen:
            yield found
    except sanitizer.Deadlock as error:
        raise Stuck([Hazard(**vars(each)) for each in (*seen, error.hazard)]) from None
    finally:
        if device == "cpu" and not before:
            torch._C._set_deterministic_algorithms(False)
        found += [Hazard(**vars(each)) for each in seen]


def hazards_of(failure: RankFailure) -> list[Hazard]:
    """Empty unless the failure is a deadlock that the sanitizer found."""
    stuck = [error for error in failure.own_errors if isinstance(error, Stuck)]
    return [hazard for error in stuck for hazard in error.hazards] if failure.own_errors[:1] == stuck[:1] else []


def distinct(hazards: list[Hazard]) -> list[Hazard]:
    found: dict[Hashable, Hazard] = {}
    for hazard in hazards:
        found.setdefault((hazard.kind, hazard.key), hazard)
    return list(found.values())


def uses_triton(source: Path | str | None, backend: str | None = None) -> bool:
    """Of a file; or else of a built-in kernel, by its back end."""
    if isinstance(source, Path):
        return source.is_file() and b"triton" in source.read_bytes()
    return backend == "triton"
