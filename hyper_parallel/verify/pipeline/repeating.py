"""Lets a report make its run again, as known findings may need: at the seed of their record, or without stopping."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec

from ..results import Report
from ..results.errors import UsageError

P = ParamSpec("P")
#: A repeat shows no progress, and leaves the first run's files alone.
_NOT_REPEATED = ("progress", "output", "chart", "save")


def repeatable(command: Callable[P, Report]) -> Callable[P, Report]:
    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> Report:
        with _without_exits():
            report = command(*args, **kwargs)
        kept: dict[str, Any] = {name: value for name, value in kwargs.items() if name not in _NOT_REPEATED}
        report.repeat = partial(run, *args, **kept)
        return report

    return run


@contextmanager
def _without_exits() -> Iterator[None]:
    """A rule file runs in the caller's process, which may be pytest's, and must not end it with success.

    So ``os._exit(0)`` raises as ``sys.exit`` does, and is then a finding or bad input. A fork may still exit.
    """
    real, own = os._exit, os.getpid()

    def exit_or_raise(status: int) -> NoReturn:
        if status % 256 == 0 and os.getpid() == own:
            raise SystemExit(status)
        real(status)

    os._exit = exit_or_raise
    try:
        yield
    except SystemExit as error:
        if error.code not in (None, 0):  # as from the caller's handler of a signal
            raise
        raise UsageError("a file under check called exit before there was a verdict") from error
    finally:
        os._exit = real
