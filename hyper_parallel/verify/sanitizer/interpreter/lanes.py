"""Whether a kernel runs on whole AI cores, each a matrix unit with two vector lanes, or on vector cores alone."""

from collections.abc import Callable
from functools import cache
from typing import Any

import triton.language as tl

from .names import names_used


@cache
def cores_used(kernel: Callable[..., Any]) -> tuple[int, bool]:
    """How many lanes to run for each program, and whether the kernel takes whole cores.

    The second lane of a kernel that never asks which it is would only repeat the first.
    """
    called = [callee for _, callee in names_used(kernel)]
    whole = any(each is tl.dot or getattr(each, "takes_whole_cores", False) is True for each in called)
    return 2 if whole and any(getattr(each, "tells_lanes_apart", False) is True for each in called) else 1, whole
