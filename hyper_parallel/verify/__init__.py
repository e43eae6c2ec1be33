"""The verifier. Names load on first use, so that ``hp-verify --help`` needs no torch.

It shares no logic with what it judges: only ``hosts`` imports the operator layer, and imports here are relative.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import check_layouts, check_precision, doctor, list_operators, run
    from .errors import RankFailure, UsageError
    from .ranks import run_on_ranks
    from .results import Finding, Report
    from .specs import OpSpec, Sample, tensor
    from .starter import scaffold
    from .testing import assert_rule

__all__ = [
    "Finding",
    "OpSpec",
    "RankFailure",
    "Report",
    "Sample",
    "UsageError",
    "assert_rule",
    "check_layouts",
    "check_precision",
    "doctor",
    "list_operators",
    "run",
    "run_on_ranks",
    "scaffold",
    "tensor",
]

_HOMES = {
    "api": ("check_layouts", "check_precision", "doctor", "list_operators", "run"),
    "errors": ("RankFailure", "UsageError"),
    "ranks": ("run_on_ranks",),
    "results": ("Finding", "Report"),
    "starter": ("scaffold",),
    "testing": ("assert_rule",),
    "specs": ("OpSpec", "Sample", "tensor"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
