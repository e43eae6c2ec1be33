"""Lets a report make its run again, as known findings may need: at the seed of their record, or without stopping."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec

from ..results import Report
from .exits import without_exits

P = ParamSpec("P")
#: A repeat shows no progress, and leaves the first run's files alone.
_NOT_REPEATED = ("progress", "output", "chart", "save")


def repeatable(command: Callable[P, Report]) -> Callable[P, Report]:
    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> Report:
        with without_exits():
            report = command(*args, **kwargs)
        kept: dict[str, Any] = {name: value for name, value in kwargs.items() if name not in _NOT_REPEATED}
        report.repeat = partial(run, *args, **kept)
        return report

    return run
