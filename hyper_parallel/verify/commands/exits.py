"""A rule file runs in the caller's process, which may be pytest's. It must not end that process with success."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ..results.errors import UsageError


@contextmanager
def without_exits() -> Iterator[None]:
    """``os._exit(0)`` raises as ``sys.exit`` does, and is then a finding or bad input. A fork may still exit."""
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
