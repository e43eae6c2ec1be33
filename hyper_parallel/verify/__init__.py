"""The verifier. Names load on first use, so that ``hp-verify --help`` needs no torch.

It shares no logic with what it judges: only ``hosts`` imports the operator layer, and imports here are relative.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checks.live import CheckFailure, checking
    from .checks.tensor_files import compare_files
    from .commands.doctor import doctor
    from .commands.gating import gate, load_report, write_report
    from .commands.inferring import infer_rule
    from .commands.limits import check_limits
    from .commands.scaffolding import scaffold, scaffold_document, scaffold_wrapper
    from .commands.tools import list_calls, list_operators
    from .commands.verifying import (
        assert_program,
        assert_rule,
        bench,
        check_layouts,
        check_precision,
        check_program,
        run,
    )
    from .gating.known.accepting import accept_known, write_known
    from .ranks import run_on_ranks
    from .results import Finding, Report
    from .results.errors import RankFailure, UsageError
    from .sanitizer.supplied import stand_in
    from .specs import OpSpec, Sample, tensor
    from .standards import compare_precision

__all__ = [
    "CheckFailure",
    "Finding",
    "OpSpec",
    "RankFailure",
    "Report",
    "Sample",
    "UsageError",
    "accept_known",
    "assert_program",
    "assert_rule",
    "bench",
    "check_layouts",
    "check_limits",
    "check_precision",
    "check_program",
    "checking",
    "compare_files",
    "compare_precision",
    "doctor",
    "gate",
    "infer_rule",
    "list_calls",
    "list_operators",
    "load_report",
    "run",
    "run_on_ranks",
    "scaffold",
    "scaffold_document",
    "scaffold_wrapper",
    "stand_in",
    "tensor",
    "write_known",
    "write_report",
]

_HOMES = {
    "commands.gating": ("gate", "load_report", "write_report"),
    "gating.known.accepting": ("accept_known", "write_known"),
    "commands.limits": ("check_limits",),
    "commands.inferring": ("infer_rule",),
    "commands.doctor": ("doctor",),
    "commands.tools": ("list_calls", "list_operators"),
    "commands.scaffolding": ("scaffold", "scaffold_document", "scaffold_wrapper"),
    "commands.verifying": (
        "assert_program",
        "check_program",
        "assert_rule",
        "bench",
        "check_layouts",
        "check_precision",
        "run",
    ),
    "results.errors": ("RankFailure", "UsageError"),
    "checks.live": ("CheckFailure", "checking"),
    "sanitizer.supplied": ("stand_in",),
    "ranks": ("run_on_ranks",),
    "results": ("Finding", "Report"),
    "checks.tensor_files": ("compare_files",),
    "specs": ("OpSpec", "Sample", "tensor"),
    "standards": ("compare_precision",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
