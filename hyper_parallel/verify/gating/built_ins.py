"""Every operator that the layer registers needs a spec, and with ``built-in`` among the targets, a check."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..files.fingerprints import name_of
from ..hosts.code import registered_operators
from ..hosts.kernels import BACKENDS, has_kernel
from ..results import Finding
from ..results.wording import listed
from ..specs import built_in_specs, kernel_specs
from .evidence import Evidence
from .failures import gate_failure

Json = dict[str, Any]


def unspecified_operators(report: Json) -> Iterator[Finding]:
    """An operator that a report has was replayed by a spec, even if that is in a user's file."""
    specified = {spec.name for spec in built_in_specs()} | {check["op"] for check in _on_this_layer(report)}
    for name, path in sorted(registered_operators().items()):
        if name not in specified:
            who = name_of(path) if path else "this program"
            true = f"{who} registers a rule for it, and nothing says what it computes"
            remedy = "add its OpSpec, with a golden and samples, to hyper_parallel/verify/specs; see hp-verify scaffold"
            yield gate_failure(name, "no-spec", "a registered operator has no spec, so nothing checks it", true, remedy)


def unchecked_built_ins(checks: Sequence[Evidence], skipped: Sequence[Json]) -> Iterator[Finding]:
    """A user's rule or kernel for an operator says nothing of the built-in one."""
    wanted = {
        "rule": registered_operators().keys() & {spec.name for spec in built_in_specs()},
        "kernel": {spec.name for spec in kernel_specs() if has_kernel(spec.name, BACKENDS[0])},
    }
    met = {(each.op, each.part) for each in checks if each.label.startswith("built-in") and not each.falls_short}
    met |= {(entry["op"], entry["part"]) for entry in skipped if not entry["files"]}
    for part, names in wanted.items():
        if absent := sorted(name for name in names if (name, part) not in met):
            title, remedy = f"some built-in {part}s are in no report", "run a job with no target, on several ranks"
            yield gate_failure("built-in", "untested", title, listed(absent), remedy, "hp-verify run")


def _on_this_layer(report: Json) -> list[Json]:
    return [check for check in report.get("layouts", ()) if not check.get("host")]
