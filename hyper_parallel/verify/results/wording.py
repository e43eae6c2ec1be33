"""Counts, lists and shares, written alike in every message."""

from collections.abc import Collection, Iterable


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(names: Iterable[object], most: int | None = 12, separator: str = ", ") -> str:
    """Each once; past ``most``, the others are counted."""
    every = list(dict.fromkeys(map(str, names)))
    if most is None or len(every) <= most + 1:
        return separator.join(every)
    return f"{separator.join(every[:most])} and {len(every) - most:,} more"


def percent(share: float) -> str:
    """Never rounded up to 100%, nor down to 0%."""
    return f"{int(share * 100)}%" if share >= 0.01 or not share else "<1%"


def spans(lines: Collection[int]) -> list[str]:
    """Line numbers, with those that follow each other as one range."""
    own = set(lines)
    starts, ends = (sorted(line for line in own if line + step not in own) for step in (-1, 1))
    return [f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends)]
