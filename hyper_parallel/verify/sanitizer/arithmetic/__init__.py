"""Makes Triton's interpreter compute as torch does.

The interpreter holds bf16 and FP8 as unsigned integers, and numpy then adds and compares their bit patterns.
Here they are widened to fp32, and each result is rounded once. Importing this package imports Triton.
"""

from triton.runtime.interpreter import InterpreterBuilder

from . import arguments, atomics, elementwise, reductions
from .atomics import atomic_cas, atomic_rmw
from .library import library_function

__all__ = ["atomic_cas", "atomic_rmw", "install", "library_function"]


def install() -> None:
    """Patch the interpreter, for the rest of this process."""
    if getattr(InterpreterBuilder, "exact_arithmetic", False):
        return
    for part in (arguments, atomics, elementwise, reductions):
        part.install()
    InterpreterBuilder.exact_arithmetic = True  # the Triton back end of mc2 refuses an interpreter without it
