"""Which derived cases a kernel gets next. That depends on its refusals, its speed, and what code has run."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from .choices import BACKWARD, GRADIENT, LAYOUT, Choices, without
from .covering import Covering, Row
from .excuses import Excuses
from .plan import Plan, Task

#: In Triton's interpreter, a case that would take longer than this is left out.
_SLOW_SECONDS = 2


class Derivation:
    """Its generators read what came of a task before they give the next."""

    def __init__(self, covering: Covering, plans: Mapping[int, Plan], excuses: Excuses, first_size: int) -> None:
        self._covering, self._plans, self._excuses, self._first_size = covering, plans, excuses, first_size
        self._given: set[str] = set()
        #: The rows that were meant for a number of ranks that the kernel does not take.
        self._moved: list[Row] = []
        self._reached: dict[str, set[int]] = defaultdict(set)
        #: By dimension: the greatest length that has run alone, and the seconds that it took.
        self._pace: dict[str, tuple[int, float]] = {}
        self.was_slow = False
        #: For the check to fill.
        self.passed: set[Task] = set()

    def tasks(self, rows: Sequence[Row]) -> Iterator[Task]:
        for row in rows:
            yield from self._tasks(row)

    def move(self, rows: Sequence[Row]) -> None:
        """Their pairs must not be lost with their number of ranks."""
        self._moved += [row._replace(size=self._first_size) for row in rows if row.size != self._first_size]

    def last_tasks(self, has_holes: Callable[[], bool], sizes: Sequence[int]) -> Iterator[Task]:
        covering, size = self._covering, self._first_size
        yield from self.tasks(self._moved)
        for row in (*covering.alone(size, self._reached), *covering.around_constants(size)):
            yield from self._paced(row)
        if has_holes():
            longs = [{}, *covering.without_rows(), *covering.steered(max(sizes))]
            for row in sorted(covering.pairs(sizes, longs), key=lambda row: row.size):
                yield from self._paced(row) if has_holes() else ()

    def _paced(self, row: Row) -> Iterator[Task]:
        plan = self._plans[row.size]
        dim = max(plan.spec.fusion.sizes, key=lambda dim: row.choices.get(dim, 0))  # type: ignore[union-attr]
        length, began = row.choices.get(dim, 1), time.monotonic()
        reached, seconds = self._pace.get(dim, (1, 0))
        if plan.declared.interpreted and seconds * length / reached > _SLOW_SECONDS:
            self.was_slow = True
            yield self._task(row, row.choices, f"Triton's interpreter is too slow past {dim} = {reached:,}")
            return
        yield from self._tasks(row)
        if length > reached:
            self._pace[dim] = length, time.monotonic() - began

    def _tasks(self, row: Row) -> Iterator[Task]:
        """A backward case checks forward too. Each runs again without any choice that the kernel turns down."""
        forward = without(row.choices, GRADIENT + LAYOUT)
        for choices in [{BACKWARD: True, **row.choices}] * self._excuses.has_gradients(row.dtype) + [forward]:
            while (task := self._task(row, self._excuses.supported(choices))).name("cpu") not in self._given:
                self._given.add(task.name("cpu"))
                yield task
            if task in self.passed and not self._plans[row.size].declared.asks_about_grad:
                break
        if task.case.skipped or self._excuses.refuses(row.size, row.dtype):
            self.move([row])
        else:
            for key, value in row.choices.items():
                self._reached[key].add(value)

    def _task(self, row: Row, choices: Choices, skipped: str | None = None) -> Task:
        return Task(row.size, row.dtype, "fused", self._plans[row.size].derived(choices, skipped))
