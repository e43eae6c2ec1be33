"""The stages of a verifying command. A check is imported only once it has a target, since ``bench`` needs no torch."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from ..checks.job import Context, Job, Progress
from ..checks.options import NAMED_HOSTS, Options
from ..files.fingerprints import names_of
from ..files.record import Recording
from ..loading.loader import Given, Loader
from ..loading.targets import (
    DocumentTarget,
    KernelTarget,
    OperatorTarget,
    ProgramTarget,
    RuleTarget,
    Target,
    bench_target,
)
from ..report import documents
from ..results import LayoutCheck, Report, environment
from ..results.account import Check
from ..results.documents import DocumentCheck
from ..results.errors import UsageError
from ..results.precision import LAYERS
from ..results.report import Shard
from .unaffected import affected_targets

#: In the order in which they are checked.
_KINDS = (RuleTarget, KernelTarget, OperatorTarget, DocumentTarget)
#: By command, the kinds that it takes, and what it says of another.
_TAKEN = {
    "layouts": (_KINDS[:1], "has no layout rule; check it with `hp-verify precision`"),
    "precision": (_KINDS[1:], "is not a fused kernel; check a rule with `hp-verify layouts`"),
}
#: All the shards of one run have these in common.
_SHARD_OPTIONS = ("command", "meshes", "effort", "mutants", "device", "backend", "dtypes", "num_cards", "cases")

MakeLoader = Callable[[Report], Loader]


def run_pipeline(
    given: Given | Sequence[ProgramTarget],
    options: Options,
    progress: Progress | None = None,
    make_loader: MakeLoader | None = None,
) -> Report:
    """``make_loader`` is for a checkout, which has to be imported first."""
    report, options = Report(options.seed, environment()), replace(options, survey=not given)
    report.only = [] if set(options.cases) == set(LAYERS) else list(options.cases)
    with Context(report, progress) as context:
        if options.command == "program":
            targets: list[Target] = [each for each in given if isinstance(each, ProgramTarget)]
        elif options.command == "bench":  # its shards divide the cases of its one target
            targets = [bench_target(each) for each in given if isinstance(each, str | os.PathLike)]
            report.shard = _shard(targets, options)
        else:
            if options.command == "precision":
                context.start_server()
            loader = make_loader(report) if make_loader else _loader(report, options)
            targets = _select(_load(loader, cast(Given, given), options), loader, options)
        _record(targets, options, report)
        jobs = list(_plan(targets, options))
        if not all(isinstance(target, RuleTarget) for target in targets):
            context.start_server()
        for job in jobs:
            context.job_share = job.weight / sum(each.weight for each in jobs)
            for check in _run(job, context):
                _report(check, report, options)
    return report


def _loader(report: Report, options: Options) -> Loader:
    if options.host == "torch":
        from ..loading.pytorch import PyTorchLoader

        return PyTorchLoader(report, options.operator)
    from ..hosts.automatic import AutomaticHost
    from ..loading.native import NativeLoader

    return NativeLoader(report, options.operator, AutomaticHost() if options.host == "auto" else None)


def _load(loader: Loader, given: Given, options: Options) -> list[Target]:
    """Keep what this command checks. A named target that it cannot check must not pass unnoticed beside others."""
    found: list[Target] = (
        [DocumentTarget((), None)] if options.describes_an_operator and not given else loader.load(given)
    )
    kinds, complaint = _TAKEN.get(options.command, (_KINDS, ""))
    targets = [target for target in found if isinstance(target, kinds)]
    taken = {target.words[:1] for target in targets}
    for target in found if given else ():
        if target.words[:1] not in taken:
            raise UsageError(f"{target.words[0]} {complaint}")
    documents = [target for target in targets if isinstance(target, DocumentTarget)]
    if not documents and (options.describes_an_operator or options.input_range is not None):
        raise UsageError("--call, --reference, --adapter and --input-range are for a case document, or for no target")
    return sorted(targets, key=lambda target: _KINDS.index(type(target)))


def _select(targets: list[Target], loader: Loader, options: Options) -> list[Target]:
    """Apply ``--shard`` and ``--changed-since``."""
    loader.report.shard = shard = _shard(targets, options, loader.identity)
    if shard is not None:
        targets = shard.take(targets, "targets")
    if options.changed_since is not None:
        targets = affected_targets(targets, options, loader.report, loader.checkout)
    rules = [target for target in targets if isinstance(target, RuleTarget) and options.command == "run"]
    return [*targets, *(target.kernel for target in rules if target.kernel is not None)]


def _shard(targets: Sequence[Target], options: Options, host: str = "") -> Shard | None:
    """It names its run, so that the gate can see whether all the shards came."""
    if options.shard is None:
        return None
    words = () if options.survey else dict.fromkeys(target.words[0] for target in targets)
    names = [(names_of([word]) or [word])[0] for word in words]  # each job may have a checkout of its own
    digest = zlib.crc32(repr((names, host, options.flags(*_SHARD_OPTIONS))).encode())
    return Shard.parse(options.shard, f"the run {digest:08x} of {' '.join(names[:3]) or 'all operators'}")


def _record(targets: Sequence[Target], options: Options, report: Report) -> None:
    """A checkout's own rule files count towards the verdict, but are not among the files that the user named."""
    rules = [target.rule for target in targets if isinstance(target, RuleTarget)]
    files = [*(target.path for target in targets), options.adapter, *(rule.source for rule in rules if rule.make)]
    Recording.running().include(filter(None, [*files, *(rule.source for rule in rules)]))
    report.targets = names_of(files)


def _plan(targets: Sequence[Target], options: Options) -> Iterator[Job]:
    """Every option is checked here, before anything long has run."""
    if options.command != "layouts" and not all(isinstance(target, DocumentTarget) for target in targets):
        options.group_sizes()
    if rules := [target for target in targets if isinstance(target, RuleTarget)]:
        from ..checks.layouts import entry as layouts

        yield from layouts.plan(rules, options)
    if rules and options.mutants:
        from ..checks.mutants import entry as mutants

        yield from mutants.plan(rules, options)
    if fused := [target for target in targets if isinstance(target, KernelTarget)]:
        from ..checks.kernels import entry as kernels

        yield from kernels.plan(fused, options)
    if operators := [target for target in targets if isinstance(target, OperatorTarget)]:
        from ..checks.operator_files import entry as operator_files

        yield from operator_files.plan(operators, options)
    if tables := [target for target in targets if isinstance(target, DocumentTarget)]:
        from ..checks.case_documents import entry as case_documents

        yield from case_documents.plan(tables, options)
    if scripts := [target for target in targets if isinstance(target, ProgramTarget)]:
        from ..checks.programs import check as programs

        yield from programs.plan(scripts, options)


def _run(job: Job, context: Context) -> Iterable[Check]:
    with Recording.running().helpers_of(job.source) as files:
        checks = list(job.run(context))
    for check in checks if files else ():
        context.note_code(check.subject, "kernel", files)
    return checks


def _report(check: Check, report: Report, options: Options) -> None:
    is_absent = [each.kind for each in check.findings] == ["nothing-checked"]
    is_named = isinstance(check, LayoutCheck) and options.host is not None and check.host in NAMED_HOSTS
    if is_absent and is_named and options.survey:  # such a host need not have each operator
        report.not_replayed[check.subject] = check.findings[0].details["true"]
    else:
        report.add(check)
    if isinstance(check, DocumentCheck):
        documents.write(check)
