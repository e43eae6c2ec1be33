"""The verifier. Names load on first use, so that ``hp-verify --help`` needs no torch.

It shares no logic with what it judges: only ``hosts`` imports the operator layer, and imports here are relative.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.bench import bench
    from .api.gating import gate, load_report, write_report
    from .api.known import accept_known, write_known
    from .api.limits import check_limits
    from .api.machine import doctor, list_operators
    from .api.scaffolding import scaffold_document
    from .api.verifying import check_layouts, check_precision, run
    from .errors import RankFailure, UsageError
    from .live import CheckFailure, checking
    from .ranks import run_on_ranks
    from .results import Finding, Report
    from .saved import compare_files
    from .specs import OpSpec, Sample, tensor
    from .standards import compare_precision
    from .starter import scaffold
    from .testing import assert_rule

__all__ = [
    "CheckFailure",
    "Finding",
    "OpSpec",
    "RankFailure",
    "Report",
    "Sample",
    "UsageError",
    "accept_known",
    "assert_rule",
    "bench",
    "check_layouts",
    "check_limits",
    "check_precision",
    "checking",
    "compare_files",
    "compare_precision",
    "doctor",
    "gate",
    "list_operators",
    "load_report",
    "run",
    "run_on_ranks",
    "scaffold",
    "scaffold_document",
    "tensor",
    "write_known",
    "write_report",
]

_HOMES = {
    "api.bench": ("bench",),
    "api.gating": ("gate", "load_report", "write_report"),
    "api.known": ("accept_known", "write_known"),
    "api.limits": ("check_limits",),
    "api.machine": ("doctor", "list_operators"),
    "api.scaffolding": ("scaffold_document",),
    "api.verifying": ("check_layouts", "check_precision", "run"),
    "errors": ("RankFailure", "UsageError"),
    "live": ("CheckFailure", "checking"),
    "ranks": ("run_on_ranks",),
    "results": ("Finding", "Report"),
    "saved": ("compare_files",),
    "specs": ("OpSpec", "Sample", "tensor"),
    "standards": ("compare_precision",),
    "starter": ("scaffold",),
    "testing": ("assert_rule",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
