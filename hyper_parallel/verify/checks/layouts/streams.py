"""Lazy orders in which any prefix is a fair share of the whole, so that a limit may end them anywhere."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from math import gcd, prod
from typing import TypeVar

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


def in_turn(*streams: Iterable[T]) -> Iterator[T]:
    waiting = deque(map(iter, streams))
    while waiting:
        stream = waiting.popleft()
        for item in stream:
            waiting.append(stream)
            yield item
            break


def unique(items: Iterable[H]) -> Iterator[H]:
    seen: set[H] = set()
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item


def scattered(pools: Sequence[Sequence[T]], start: int) -> Iterator[list[T]]:
    """The whole product, in steps of the golden ratio."""
    total = prod(map(len, pools))
    step = next(each for each in count(total * 618 // 1000 + 1) if gcd(each, total) == 1) if total else 0
    for turn in range(total):
        index, chosen = (start + turn * step) % total, []
        for pool in pools:
            index, place = divmod(index, len(pool))
            chosen.append(pool[place])
        yield chosen
