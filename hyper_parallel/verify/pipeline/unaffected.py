"""``--changed-since``: leaves out the targets that no change can affect, and lists them for the gate to confirm."""

from collections.abc import Sequence
from pathlib import Path

from ..checks.options import Options
from ..files.fingerprints import name_of
from ..files.record import WATCH
from ..gating.affected import Selection
from ..loading.declarations import operator_of
from ..loading.targets import DocumentTarget, OperatorTarget, ProgramTarget, RuleTarget, Target
from ..results import Report
from ..results.wording import listed


def affected_targets(
    targets: Sequence[Target], options: Options, report: Report, checkout: Path | None
) -> list[Target]:
    assert options.changed_since is not None
    selection, kept = Selection(options.changed_since, checkout), []
    for target in targets:
        files = _files_of(target, options)
        with WATCH.paused():
            is_affected = files is None or selection.affects(files)
        if files is None or is_affected:
            kept.append(target)
            continue
        entry = {
            "op": _operator_of(target, options),
            "files": list(map(name_of, files)),
            "device": options.device,
            "since": options.changed_since,
            "base": selection.base,
            "checkout": checkout and name_of(checkout),
            "part": "rule" if isinstance(target, RuleTarget) else "kernel",
        }
        report.unaffected += [entry] * (entry not in report.unaffected)
    names = (each["op"] if checkout or not each["files"] else each["files"][0] for each in report.unaffected)
    if skipped := listed(dict.fromkeys(names)):
        head = "these targets were skipped, and are not owed" if kept else "nothing is affected, so nothing ran"
        report.notes.append(f"{head}: no change since {options.changed_since} can affect {skipped}")
    return kept


def _files_of(target: Target, options: Options) -> list[Path] | None:
    """A built-in target has none. None for what was given as an object or an expression: git cannot compare that."""
    files = [target.path]
    if options.call or options.reference or not target.words:
        return None
    if isinstance(target, RuleTarget):
        if target.is_object or (target.rule.make is not None and target.rule.source is None):
            return None
        files.append(target.rule.source)
    elif isinstance(target, DocumentTarget) and options.adapter is not None:
        files.append(Path(options.adapter))
    return list(dict.fromkeys(filter(None, files)))


def _operator_of(target: Target, options: Options) -> str:
    """As the gate's settings name it."""
    if isinstance(target, OperatorTarget):
        return operator_of(Path(target.source))
    if isinstance(target, DocumentTarget):
        from ..checks.case_documents.document import operator_name

        return operator_name(target.path, options)
    assert not isinstance(target, ProgramTarget)
    return "/".join(filter(None, (target.host.name if isinstance(target, RuleTarget) else "", target.spec.name)))
