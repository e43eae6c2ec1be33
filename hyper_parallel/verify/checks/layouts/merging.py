"""Merges the tasks of one rule into its check: the findings, one for each cause, and the account."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ...files.fingerprints import name_of
from ...numerics.geometry import Mesh
from ...results import Account, Finding, LayoutCheck
from ...results.verdict import NOT_CHECKED
from ..branches import Branch
from .findings import EARLIER_CALL, Found
from .owed import BACKWARD_REFUSED, Owed
from .task import Task, TaskResult

_BRANCH_FIX = "add a sample that reaches it; or remove it, or mark it with # pragma: no cover"


def merged(
    task: Task, results: Sequence[TaskResult], meshes: Sequence[Mesh], keep_going: bool, never_ran: Sequence[Branch]
) -> LayoutCheck:
    """``task`` is the first."""
    subject, spec = task.subject, task.subject.spec
    check = LayoutCheck(spec.name, subject.rule.label, spec.family, host=subject.host.name)
    if subject.rule.source and subject.rule.label != "built-in":
        check.source = str(subject.rule.source)
    order = {str(mesh): position for position, mesh in enumerate(meshes)}
    check.meshes = sorted(
        (mesh for result in results for mesh in result.meshes), key=lambda mesh: order.get(mesh.mesh, len(order))
    )
    check.missed = [advice for result in results for advice in result.missed]
    by_cause: dict[object, Found] = {}
    for found in sorted((found for result in results for found in result.found), key=lambda found: found.order):
        if (first := by_cause.setdefault(found.cause, found).finding) is not found.finding:
            first.cases += found.finding.cases
            first.failing |= found.finding.failing
    check.findings = [found.finding for found in by_cause.values()]
    check.account = _account(task, results, check.findings, keep_going)
    check.samples, check.derived_calls = len(spec.samples), len(set().union(*(each.derived for each in results)))
    if check.findings or not check.complete_axes:  # then the answers on one axis imply nothing
        for mesh in (mesh for mesh in check.meshes if mesh.implied):
            mesh.not_replayed, mesh.implied, mesh.complete = mesh.not_replayed + mesh.implied, 0, False
    check.on_any_mesh = bool(check.complete_axes) and results[0].is_data and not check.findings
    for function in subject.code.untraced if subject.code else ():
        check.account.not_owed(function, "branches of a function whose file is not the code that runs")
    for branch in never_ran:
        file, line, _ = branch.place
        name, where = f"{Path(file).name}: {branch.text}", f"{name_of(Path(file))}, line {line}"
        check.account.not_checked(name, "a branch of the rule never ran", _BRANCH_FIX, where)
    if subject.is_built_in and not (task.cases or check.findings or check.total("gradients")):
        for name in [name for name, entry in check.account.entries.items() if entry == BACKWARD_REFUSED]:
            reason = "a built-in operator has gradients, and the layer refuses every backward"
            check.account.not_checked(name, reason, "implement it, or declare differentiable=False in the spec")
    # A named case that is refused on every rank is what its finding asked for.
    is_judged = check.total("sound") or (task.cases and check.total("refused"))
    if not (is_judged or check.findings or check.account.cases("not-checked")):
        check.findings = [_nothing_checked(check, results[0].last_refusal, task)]
    return check


def _account(task: Task, results: Sequence[TaskResult], findings: Sequence[Finding], keep_going: bool) -> Account:
    account, owed = Account(shlex.join(task.command), sampled=not task.cases), Owed()
    for result in results:
        owed.add(result.owed)
        account.groups |= result.refusals
        for name in result.passed:
            account.passed(name)
    for name in (name for finding in findings for name in finding.failing):
        account.failed(name)
    account.depends_on_order = any(finding.fault == EARLIER_CALL for finding in findings)
    ended_early = any(result.ended_early for result in results)
    if ended_early and keep_going:
        reason = "the replay cannot get past its hangs or crashes"
        account.not_checked("the other cases", reason, "fix those first")
    elif ended_early:
        account.stopped("the other cases")
    owed.enter(account, task.subject.spec, task.subject.prefix, covers_all_samples=not (task.cases or ended_early))
    return account


def _nothing_checked(check: LayoutCheck, reason: str, task: Task) -> Finding:
    refused, can_list = check.total("refused"), not task.subject.is_black_box
    details = {
        "true": f"{refused} combinations were refused, and none was accepted and replayed"
        + (f" (the last reason: {reason})" if reason else ""),
        "fix": "accept the layouts for which the local kernel is right" + "; --missed lists them" * can_list,
    }
    command = shlex.join([*task.command, *task.scope])
    if refused:
        return Finding.tell(check.op, "nothing-checked", "layout", "the rule refuses everything", details, command)
    details = {"true": "the host can express none of its cases", "fix": "add a sample, or choose other meshes"}
    title, fault = "no case could be replayed", "nothing-checked-no-case-could-be-replayed"
    return Finding.tell(check.op, NOT_CHECKED, None, title, details, command, fault=fault)
