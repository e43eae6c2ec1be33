"""Runs users' code under the sanitizer in a rank, and reads the hazards in the parent, which may have no torch."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..results.errors import RankFailure
from .hazards import Deadlock, Hazard
from .session import watching

#: What a fork server preloads for kernels that run in Triton's interpreter.
INTERPRETER = f"{__package__}:preload"
#: What ``install`` would otherwise import in every rank.
CPU_MODULES = [f"{__package__}.standins", f"{__package__}.shared_state"]


class DeadlockFound(Exception):
    """The sanitizer found a deadlock. It is the last of ``hazards``; the races before it are often its cause."""

    follows_from_others = True  # a peer that has crashed leaves this rank stuck too

    def __init__(self, hazards: list[Hazard]) -> None:
        super().__init__(hazards)
        self.hazards = hazards


@contextmanager
def watched(device: str) -> Iterator[list[Hazard]]:
    """On a CPU the sanitizer is on, and ``torch.empty`` holds NaN, so that old contents cannot pass for a result."""
    import torch

    from ...torch_versions import set_deterministic

    found: list[Hazard] = []
    seen: list[Hazard] = []
    before = torch.are_deterministic_algorithms_enabled()
    # torch fills new memory only in this mode. On a card the mode would also change which kernels run.
    if device == "cpu" and not before:
        set_deterministic(True, warn_only=True)
    try:
        with watching() as seen:
            yield found
    except Deadlock as error:
        raise DeadlockFound([*seen, error.hazard]) from None
    finally:
        if device == "cpu" and not before:
            set_deterministic(False)
        found += seen


def hazards_of(failure: RankFailure) -> list[Hazard]:
    """Empty unless the failure is a deadlock that the sanitizer found."""
    stuck = [error for error in failure.own_errors if isinstance(error, DeadlockFound)]
    return (
        [hazard for error in stuck for hazard in error.hazards if not hazard.if_wrong]
        if failure.own_errors[:1] == stuck[:1]
        else []
    )


def distinct(hazards: list[Hazard]) -> list[Hazard]:
    found: dict[Hashable, Hazard] = {}
    for hazard in hazards:
        found.setdefault((hazard.kind, hazard.key), hazard)
    return list(found.values())


def confirmed(hazards: list[Hazard], is_wrong: bool) -> list[Hazard]:
    return [hazard for hazard in distinct(hazards) if is_wrong or not hazard.if_wrong]


def uses_triton(source: Path | str | None, backend: str | None = None) -> bool:
    """Of a file; or else of a built-in kernel, by its back end."""
    if isinstance(source, Path):
        return source.is_file() and b"triton" in source.read_bytes()
    return backend == "triton"
