"""Published precision standards for torch, numpy and MindSpore tensors, usable in any test.

Names load on first use, so that the tables in ``limits`` can be read without numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..results.metrics import Comparison, Metrics
from .limits import STANDARDS, canonical_standard

if TYPE_CHECKING:
    from .checks import assert_meets, compare, compare_precision

__all__ = ["STANDARDS", "Comparison", "Metrics", "assert_meets", "canonical_standard", "compare", "compare_precision"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(".checks", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
