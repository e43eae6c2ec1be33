"""Which derived cases a kernel gets next. That depends on its refusals, its speed, and what code has run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from .calls import fusion_of
from .choices import BACKWARD, GRADIENT, LAYOUT, Choices, without
from .covering import Covering, Row
from .excuses import Excuses
from .plan import Plan, Task

#: Of the kernel's own time on all ranks: for a case of the covering array, and for one size in Triton's interpreter.
_SECONDS, _SECONDS_ALONE = 0.2, 3
#: However slow the kernel, the covering array keeps a tail past this.
_SHORTEST = 128


class Derivation:
    """Its generators read what came of a task before they give the next."""

    def __init__(
        self, covering: Covering, plans: Mapping[int, Plan], excuses: Excuses, first_size: int, is_fixed: bool
    ) -> None:
        """``is_fixed``: the covering array must be the same on every machine, as for known findings."""
        self._is_fixed = is_fixed
        self._covering, self._plans, self._excuses, self._first_size = covering, plans, excuses, first_size
        self._given: set[str] = set()
        #: The rows that were meant for a number of ranks that the kernel does not take.
        self._moved: list[Row] = []
        self._reached: dict[str, set[int]] = defaultdict(set)
        #: By dimension: a length that has run, and the seconds that each rank took; for the array, and for one alone.
        self._paces: list[dict[str, tuple[int, float]]] = [{}, {}]
        self.was_slow = False
        #: Whether the task that is out is long, and not known to be quick. No other has cause to be slow.
        self.may_be_slow = False
        #: For the check to fill: the seconds of each task that passes.
        self.passed: dict[Task, float] = {}

    def tasks(self, rows: Sequence[Row]) -> Iterator[Task]:
        """A slow kernel gets shorter lengths here, and each whole length once, by itself."""
        for row in rows:
            dim, length, seconds = self._expected(row, self._paces[0])
            if seconds > _SECONDS and length > _SHORTEST and not self._is_fixed:
                shorter = max(int(length * _SECONDS / seconds) // _SHORTEST, 1) * _SHORTEST + length % 2 * 3
                row = row._replace(choices={**row.choices, dim: shorter})
            yield from self._timed(row, self._paces[0])

    def move(self, rows: Sequence[Row]) -> None:
        """Their pairs must not be lost with their number of ranks."""
        self._moved += [row._replace(size=self._first_size) for row in rows if row.size != self._first_size]

    def last_tasks(self, has_holes: Callable[[], bool], sizes: Sequence[int]) -> Iterator[Task]:
        covering, size = self._covering, self._first_size
        yield from self.tasks([*self._moved, covering.many_calls(size)])
        for row in (
            *covering.alone(size, self._reached),
            *covering.partly_aligned(size),
            *covering.around_constants(size),
        ):
            yield from self._paced(row)
        if has_holes():
            longs = [{}, *covering.without_rows(), *covering.steered(max(sizes))]
            for row in sorted(covering.pairs(sizes, longs), key=lambda row: row.size):
                yield from self._paced(row) if has_holes() else ()

    def _paced(self, row: Row) -> Iterator[Task]:
        dim, _, seconds = self._expected(row, self._paces[1])
        if self._plans[row.size].declared.interpreted and seconds > _SECONDS_ALONE:
            self.was_slow = True
            yield self._task(
                row, row.choices, f"Triton's interpreter is too slow past {dim} = {self._paces[1][dim][0]:,}"
            )
        else:
            yield from self._timed(row, self._paces[1])

    def _expected(self, row: Row, pace: Mapping[str, tuple[int, float]]) -> tuple[str, int, float]:
        """Its longest dimension, that length, and the seconds that it may take."""
        dim = max(fusion_of(self._plans[row.size].spec).sizes, key=lambda dim: row.choices.get(dim, 0))
        length, (reached, seconds) = row.choices.get(dim, 1), pace.get(dim, (1, 0))
        return dim, length, row.size * seconds * length / reached

    def _timed(self, row: Row, pace: dict[str, tuple[int, float]]) -> Iterator[Task]:
        dim, length, expected = self._expected(row, pace)
        seconds = 0.0
        for task in self._tasks(row):
            self.may_be_slow = length > _SHORTEST * 2 and not 0 < expected <= _SECONDS_ALONE
            yield task
            self.may_be_slow = False
            seconds += self.passed.get(task, 0)
        if seconds and length > max(_SHORTEST * 2, pace.get(dim, (0, 0))[0] // 2):
            pace[dim] = length, seconds / row.size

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
