"""How many ranks a command runs on. Nothing here imports torch unless a card is asked for."""

import os
from collections.abc import Sequence

from ..hosts import devices
from ..results.errors import UsageError
from .cards import VISIBLE_DEVICES
from .processes import joined_ranks, most_ranks

DEFAULT_CARDS = (2, 4)


def group_sizes(num_cards: Sequence[int], device: str) -> list[int]:
    """The numbers of ranks to run on, each of which the machine has cards for."""
    sizes = list(dict.fromkeys(num_cards))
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
