"""``--known`` and ``--write-known``: an entry excuses the failures that it recorded, and no others.

Cases are recorded and compared at seed 0. So the file is the same whichever seed wrote it, and a case that passed only
on that seed's values raises no alarm under another. Where a known fault lies in a cache, a case's result also depends
on the calls before it, so it is compared with the meshes and the effort that recorded it.
"""

import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...checks.options import Recheck
from ...files.fingerprints import digest, name_of
from ...report import documents
from ...results import Finding, KnownFinding, Report
from ...results.account import Account, Check
from ...results.identity import identity_of, scope_in
from ...results.known import KnownFindings, Place
from . import file as known_file

FIRST_REASON = "it was there when this list was made, and has not been examined"
#: The arguments with which a run may leave out the cases of an entry that does not name them.
_NARROWING = ("cases", "dtypes", "num_cards", "meshes", "effort")
_IT_PASSED, _NEW_CASES = "it passed", ", in cases that the known finding does not excuse"
_ORDERING = ("cases", "meshes", "effort")


class _PlacedCheck(NamedTuple):
    place: Place
    check: Check

    def findings(self) -> Iterator[tuple[str, Finding]]:
        return ((identity_of(self.place[0], finding), finding) for finding in self.check.findings)

    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.check.findings if finding.known is None]


def accept_known(report: Report, known: str | os.PathLike[str]) -> Report:
    """Mark the report's findings that the file excuses, so that they do not fail it, and note the stale entries."""
    path = Path(known)
    listed = known_file.read(path)
    if path.is_file() and not Path(name_of(path)).is_absolute():  # an entry that is taken out must fail again
        report.sources |= {name_of(path): digest(path) or ""}
    _complete(report, listed, path, is_writing=False)
    return _apply(report, listed, path)


def write_known(report: Report, known: str | os.PathLike[str]) -> Report:
    """Add the report's findings to the file, which need not exist, and accept them. Its entries are all kept."""
    path = Path(known)
    listed = known_file.read_if_present(path)
    before = set(listed.entries)
    _complete(report, listed, path, is_writing=True)
    at_seed_0 = _repeated(report, listed, path, is_writing=True) if report.findings else report
    _record(listed, _checks(at_seed_0, path), with_cases=True)
    _record(listed, _checks(report, path), with_cases=False)
    for own in _checks(report, path):
        if own.check.account.depends_on_order:
            listed.plans[own.place] = _plan_of(report)
    known_file.write(path, listed)
    identities = {entry.id for entry in before}
    added = sum(entry.id not in identities for entry in listed.entries)
    changed = len(set(listed.entries) - before) - added
    note = f"{path} lists {len(listed.entries)} findings, {added} of them new" + "; give each a reason" * bool(added)
    report.notes.append(note + f". The cases of {changed} were recorded anew" * bool(changed))
    return _apply(report, listed, path, at_seed_0)


def recheck_of(listed: KnownFindings) -> Recheck:
    cases = defaultdict(set)
    for entry in listed.entries:
        cases[scope_in(entry.id).rpartition("/")[2]].update(entry.cases)
    return {op: sorted(own) for op, own in cases.items()}


def _checks(report: Report, path: Path) -> list[_PlacedCheck]:
    return [_PlacedCheck((scope, _file_name(check.source, path)), check) for scope, check in report.checks()]


def _file_name(source: str | None, known: Path) -> str:
    """From the top of its git checkout, or else from the file of known findings: alike wherever a job runs."""
    if source is None:
        return ""
    file = Path(source).absolute().parent.resolve() / Path(source).name
    top = next((folder for folder in file.parents if os.path.exists(folder / ".git")), known.resolve().parent)
    return Path(os.path.relpath(file, top)).as_posix()


def _is_about(entry: KnownFinding, place: Place) -> bool:
    return scope_in(entry.id) == place[0] and (entry.failing is None or entry.file == place[1])


def _entry_for(listed: KnownFindings, identity: str, place: Place) -> KnownFinding | None:
    fitting = [entry for entry in listed.entries if entry.id == identity and _is_about(entry, place)]
    return min(fitting, key=lambda entry: entry.failing is None, default=None)


def _complete(report: Report, listed: KnownFindings, path: Path, is_writing: bool) -> None:
    """A run that knew of no known findings may have stopped at one, or may have sampled none of its cases."""

    def entries_of(own: _PlacedCheck) -> list[KnownFinding]:
        return [entry for entry in listed.entries if _is_about(entry, own.place)]

    def has_stopped(own: _PlacedCheck) -> bool:
        return bool(own.check.account.cases("stopped") and (is_writing or entries_of(own)))

    def may_be_fixed(own: _PlacedCheck) -> bool:
        account, found = own.check.account, dict(own.findings())
        absent = [entry for entry in entries_of(own) if entry.id not in found]
        return account.sampled and any(entry.cases - account.entries.keys() for entry in absent)

    can_repeat = report.repeat is not None and report.repeat.keywords.get("recheck") is None
    if can_repeat and report.repeat and any(has_stopped(own) or may_be_fixed(own) for own in _checks(report, path)):
        vars(report).update(vars(report.repeat(recheck=recheck_of(listed))))
    for own in filter(has_stopped, _checks(report, path)):
        own.check.count_stopped_as_unchecked()


def _repeated(report: Report, listed: KnownFindings, path: Path, plan: str = "", is_writing: bool = False) -> Report:
    """The same run at seed 0, and with the arguments of ``plan``."""
    if report.repeat is None or (report.seed == 0 and plan in ("", _plan_of(report))):
        return report
    changes = {"meshes": (), "effort": None, "cases": (), **json.loads(plan)} if plan else {}
    again = report.repeat(seed=0, recheck=recheck_of(listed), **changes)
    _complete(again, listed, path, is_writing)
    return again


def _plan_of(report: Report) -> str:
    """The arguments that decide in which order a rule gets its calls."""
    arguments = report.repeat.keywords if report.repeat else {}
    return json.dumps({name: arguments[name] for name in _ORDERING if arguments.get(name)})


def _record(listed: KnownFindings, checks: list[_PlacedCheck], with_cases: bool) -> None:
    """What this run saw replaces what was known of the same cases."""
    for place in dict.fromkeys(own.place for own in checks):
        here = [own for own in checks if own.place == place]
        accounts = [own.check.account for own in here if with_cases]
        passed = {case for account in accounts for case in account.cases("passed")}
        failing: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for identity, finding in (pair for own in here for pair in own.findings()):
            failing[identity].update(finding.failing.items() if with_cases else ())
        seen = passed | {case for pairs in failing.values() for case, _ in pairs}
        for own in here:
            titles = {identity: finding.title.removesuffix(_NEW_CASES) for identity, finding in own.findings()}
            for identity, count in Counter(identity for identity, _ in own.findings()).items():
                old = _entry_for(listed, identity, place) or KnownFinding(identity, FIRST_REASON, titles[identity])
                kept = {pair for pair in old.failing or () if pair[0] not in seen}
                new = replace(
                    old, count=max(old.count, count), file=place[1], failing=frozenset(kept | failing[identity])
                )
                listed.entries = [*(entry for entry in listed.entries if entry != old), new]
        entries = [entry for entry in listed.entries if entry.failing is not None and _is_about(entry, place)]
        if entries:
            excused = {case for entry in entries for case in entry.cases}
            listed.passed[place] = (listed.passed.get(place, set()) | passed) - excused
    used = {(scope_in(entry.id), entry.file) for entry in listed.entries if entry.failing is not None}
    listed.passed = {place: cases for place, cases in listed.passed.items() if place in used}


def _apply(report: Report, listed: KnownFindings, path: Path, at_seed_0: Report | None = None) -> Report:
    checks = _checks(report, path)
    repeats = {"": at_seed_0} if at_seed_0 else {}
    for own in checks:
        for finding, entry, new_cases in _mark(own, listed):
            plan = "" if at_seed_0 else listed.plans.get(own.place, "")
            if plan not in repeats:
                repeats[plan] = _repeated(report, listed, path, plan)
            held = [each for each in _checks(repeats[plan], path) if each.place == own.place]
            for each in held if repeats[plan] is not report else ():
                _mark(each, listed)
            if repeats[plan] is not report and held and not any(each.new_findings() for each in held):
                finding.known = entry.reason
            else:
                _report_new_cases(finding, entry, new_cases, own.check.account)
    for own in checks:
        for identity, finding in own.findings():
            if finding.known and (used := _entry_for(listed, identity, own.place)) and used.failing is None:
                command = f"{own.check.account.command or 'hp-verify run'} --write-known {shlex.quote(str(path))}"
                report.outdated_known.setdefault(str(path), command)
    _note_unused(report, listed, checks)
    if report.sources and (own_digest := digest(path)):
        report.sources[name_of(path)] = own_digest
    for document in report.documents:  # its own reports give the verdict too
        documents.write(document)
    return report


def _mark(own: _PlacedCheck, listed: KnownFindings) -> list[tuple[Finding, KnownFinding, dict[str, str]]]:
    """Accept what is excused. Returns each other finding that has an entry, with what its new cases did before."""
    before: dict[str, set[str]] = defaultdict(set)
    for case, way in (pair for entry in listed.entries if _is_about(entry, own.place) for pair in entry.failing or ()):
        before[case].add(way)
    passed, account = listed.passed.get(own.place, set()), own.check.account
    used: Counter[str] = Counter()
    with_new_cases = []
    for identity, finding in own.findings():
        entry = _entry_for(listed, identity, own.place)
        used[identity] += 1
        finding.known = None
        if entry is None or used[identity] > entry.count:
            continue
        new_cases = {}
        for case, way in finding.failing.items():
            if case in before and way not in before[case]:
                new_cases[case] = f"it failed in another way: {min(before[case])}"
            elif case not in before and passed & {case, account.groups.get(case)}:
                new_cases[case] = _IT_PASSED
        if new_cases:
            with_new_cases.append((finding, entry, new_cases))
        else:
            finding.known = entry.reason
    return with_new_cases


def _report_new_cases(finding: Finding, entry: KnownFinding, new_cases: dict[str, str], account: Account) -> None:
    """It describes its smallest case, which is most likely the known one."""
    case = min(new_cases, key=lambda case: (new_cases[case] != _IT_PASSED, len(case), case))
    details = {"case": case.removeprefix("--case "), "before": new_cases[case], "now": finding.failing[case]}
    details |= {"known": f"only its other cases, because {entry.reason}"}
    details |= {name: text for name, text in finding.details.items() if name == "rule"}
    title = f"{finding.title.removesuffix(_NEW_CASES)}{_NEW_CASES}"
    rest = {"cases": len(new_cases), "fault": entry.id.rpartition("#")[2], "failing": finding.failing}
    reported = Finding.tell(finding.op, finding.kind, finding.blame, title, details, account.reproduce(case), **rest)
    vars(finding).update(vars(reported))


def _note_unused(report: Report, listed: KnownFindings, checks: list[_PlacedCheck]) -> None:
    """One file serves many commands, so an entry whose cases this run left out is not stale."""
    arguments = report.repeat.keywords if report.repeat else {}
    is_narrowed = bool(report.only) or any(arguments.get(name) for name in _NARROWING)
    report.stale, others = [], 0
    for entry in listed.entries:
        here = [own for own in checks if _is_about(entry, own.place)]
        if any(entry.id in dict(own.findings()) for own in here):
            continue
        if entry.failing is None:
            is_stale = bool(here) and not is_narrowed and not any(own.check.findings for own in here)
        else:
            is_stale = bool(entry.cases) and entry.cases <= {
                c for own in here for c in own.check.account.cases("passed")
            }
        report.stale += [entry] * is_stale
        others += not is_stale
    if others:
        report.notes.append(f"{others} known findings are about what this run did not check")
