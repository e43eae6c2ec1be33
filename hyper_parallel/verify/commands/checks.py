"""Checks of the options that the commands share. Nothing here imports torch unless a card is asked for."""

import math
import os
from collections.abc import Callable, Mapping, Sequence

from ..hosts import devices
from ..ranks import joined_ranks, most_ranks
from ..ranks.cards import VISIBLE_DEVICES
from ..results.errors import UsageError
from ..standards import canonical_standard
from ..standards.tolerance import Tolerance

#: Called with what is being checked, and the share of the run that is done.
Progress = Callable[[str, float], None]

#: Given when there are known findings: by operator, their cases. A check then stops for no failure, and one that
#: samples runs those cases too.
Recheck = Mapping[str, Sequence[str]]
DEFAULT_TIMEOUT = 60
DEFAULT_CARDS = (2, 4)


def check_seed_and_timeout(seed: int, timeout: float) -> None:
    if not 0 <= seed < 1 << 32:
        raise UsageError(f"the seed must be from 0 to {(1 << 32) - 1}, not {seed}")
    if not (timeout > 0 and math.isfinite(timeout)):
        raise UsageError(f"the timeout must be a positive number of seconds, not {timeout}")


def common_words(seed: int, timeout: float, device: str = "cpu") -> list[str]:
    """For a command that reproduces a finding."""
    return [
        *(["--device", device] if device != "cpu" else []),
        *(["--seed", str(seed)] if seed else []),
        *(["--timeout", f"{timeout:g}"] if timeout != DEFAULT_TIMEOUT else []),
    ]


def replay_progress(progress: Progress | None, rules: int) -> Callable[[str, float], None]:
    """Takes an operator's name, and each share of its rule that has been replayed."""
    done = 0.0

    def advance(name: str, share: float) -> None:
        nonlocal done
        done += share
        if progress is not None:
            progress(f"layouts: {name}", done / rules)

    return advance


def tolerance_of(
    standard: str | None, rtol: float | None, atol: float | None, threshold: float | None, reason: str | None
) -> Tolerance:
    for name, value in (("rtol", rtol), ("atol", atol), ("threshold", threshold)):
        if value is not None and not (value >= 0 and math.isfinite(value)):
            raise UsageError(f"{name} must be a finite number, 0 or more, not {value}")
    known = None if standard is None else canonical_standard(standard)
    return Tolerance(known, rtol, atol, threshold, (reason or "").strip() or None)


def group_sizes(num_cards: Sequence[int] | int, device: str) -> list[int]:
    """The numbers of ranks to run on, each of which the machine has cards for."""
    sizes = [num_cards] if isinstance(num_cards, int) else list(dict.fromkeys(num_cards))
    for size in sizes:
        if not 1 <= size <= most_ranks():
            given = " under this torchrun" if joined_ranks() else ""
            raise UsageError(f"the number of cards must be from 1 to {most_ranks()}{given}, not {size}")
    if device not in devices.BACKENDS:
        raise UsageError(f"the device must be one of {', '.join(devices.BACKENDS)}, not {device!r}")
    if joined_ranks():  # the cards are torchrun's choice
        return sizes or [most_ranks()]
    count, detail = visible_cards(device)
    sizes = sizes or [size for size in DEFAULT_CARDS if size <= count] or [min(DEFAULT_CARDS)]
    if max(sizes) > count:
        raise UsageError(f"--device {device} needs {max(sizes)} cards: {detail}")
    return sizes


def visible_cards(device: str) -> tuple[int, str]:
    """The most ranks that can run here, and why no more can."""
    count, detail = most_ranks(), ""
    if joined_ranks():
        return count, detail
    # Emulated ranks stand for NPUs, so a job script that lists too few fails on a laptop as it would on the cards.
    variable = VISIBLE_DEVICES.get(device, VISIBLE_DEVICES["npu"])
    if os.environ.get(variable, "").strip():
        count = len({card.strip() for card in os.environ[variable].split(",")} - {""})
        detail = f"{variable}={os.environ[variable]} makes only {count} visible"
    if device != "cpu" and (visible := devices.probe(device)).count < count:
        count, detail = visible.count, visible.detail
    return min(count, most_ranks()), detail
