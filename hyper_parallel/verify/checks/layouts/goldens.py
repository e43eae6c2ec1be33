"""Runs a user's golden so that an error, an exit or a hang in it is only a reason for which a case has no answer."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from ...hosts.host import is_deliberate
from ...ranks.scheduler import Scheduler
from ...results.errors import RankFailure, one_line

T = TypeVar("T")

#: How torch and numpy reject sizes and values that an operator is not defined for.
_OUT_OF_DOMAIN = (RuntimeError, ValueError, IndexError, ArithmeticError)
_NO_DERIVATIVE = re.compile("NotImplementedError|requires? grad|not implemented|not differentiable")


class GoldenFailure(Exception):
    def __init__(self, text: str, is_broken: bool) -> None:
        super().__init__(text)
        #: Otherwise the operator may just be undefined at these sizes.
        self.is_broken = is_broken


@dataclass
class GoldenRunner:
    #: None for our own goldens, which are spared the cost of a thread.
    timeout: float | None = None
    _hung: dict[Hashable, GoldenFailure] = field(default_factory=dict)

    @property
    def hangs(self) -> int:
        return len(self._hung)

    def run(self, what: Hashable, function: Callable[[], T]) -> T:
        """Raises ``GoldenFailure``. Once ``what`` has hung, it is not waited for again."""
        results: list[T] = []
        failures: list[GoldenFailure] = []

        def attempt(rank: int = 0) -> None:
            try:
                results.append(function())
            except (Exception, SystemExit) as error:
                is_expected = isinstance(error, _OUT_OF_DOMAIN) or (
                    is_deliberate(error) and isinstance(error, Exception)
                )
                failures.append(GoldenFailure(one_line(error), not is_expected))

        if self.timeout is None:
            attempt()
        elif what not in self._hung:
            try:
                Scheduler(1, lambda rank: None, lambda rank: None).run(attempt, self.timeout)
            except RankFailure:
                self._hung[what] = GoldenFailure(f"Timeout: it did not finish in {self.timeout:g} s", True)
        if results:
            return results[0]
        raise failures[0] if failures else self._hung[what]


def means_no_backward(error: str) -> bool:
    """Whether this is how torch says that some step has no derivative, or leaves torch for numpy."""
    return bool(_NO_DERIVATIVE.search(error))
