"""Triton kernels on CPU ranks: run concurrently in Triton's interpreter, and watched for races, bounds and hangs.

Everything here is called inside a rank, and costs next to nothing until Triton is imported there. Importing
this package imports no torch.
"""

from .hazards import Deadlock, Hazard
from .session import advice, install, launches, mark_uninitialised, preload, read_result, unobserved, watching

__all__ = [
    "Deadlock",
    "Hazard",
    "advice",
    "install",
    "launches",
    "mark_uninitialised",
    "preload",
    "read_result",
    "unobserved",
    "watching",
]
