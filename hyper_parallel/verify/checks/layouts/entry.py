"""The pipeline's way in: from rule targets and options to jobs."""

from collections.abc import Sequence
from functools import partial

from ...hosts.host import Host
from ...loading.targets import RuleTarget
from ...numerics.geometry import Mesh
from ...results import LayoutCheck
from ...results.errors import UsageError
from ...specs import OpSpec, moves
from ..job import Context, Job
from ..options import Options
from .check import DEFAULT_MESHES, LayoutOptions, check_rules
from .replay import Subject
from .space import Space

_LEAST_BUDGET, _MOST_BUDGET, _COMBINATIONS_AT_FULL_BUDGET = 0.06, 0.45, 1000


def plan(targets: Sequence[RuleTarget], options: Options) -> list[Job]:
    return [Job(partial(_run, targets, options, replay_options(targets[0].host, options)), weight=len(targets))]


def _run(targets: Sequence[RuleTarget], options: Options, replay: LayoutOptions, context: Context) -> list[LayoutCheck]:
    rules = [(subject_of(target, options), options.command_for("layouts", target.words)) for target in targets]
    checks = check_rules(rules, replay, lambda name, share: context.advance(f"layouts: {name}", share / len(rules)))
    for target, check in zip(targets, checks):
        for op, files in target.host.rule_files(check.op, target.rule).items():
            context.note_code(op, "rule", files)
        if described := target.host.describe_rule(check.op, target.rule):
            for finding in check.findings:
                finding.details["rule"] = described
    return checks


def replay_options(host: Host, options: Options) -> LayoutOptions:
    if options.missed and host.redistributes:
        raise UsageError("--missed is for rules that refuse; PyTorch redistributes instead, and the report says how")
    given = options.meshes or host.default_meshes
    meshes = list(dict.fromkeys(Mesh.parse(each) if isinstance(each, str) else Mesh.of(tuple(each)) for each in given))
    for mesh in meshes:
        host.require_mesh(mesh)
    effort = options.effort or (None if options.survey else 1)
    cases = options.cases if options.command == "layouts" else ()
    return LayoutOptions(meshes or DEFAULT_MESHES, effort, cases, options.missed, options.jobs, options.recheck)


def subject_of(target: RuleTarget, options: Options) -> Subject:
    budget = _budget(target.spec) if target.host.has_slow_calls else None
    return Subject(target.spec, target.rule, target.host, options.seed, options.timeout, budget, target.prefix)


def _budget(spec: OpSpec) -> float:
    """A call costs some twenty times as much in a checkout as here. So a rule gets what its cases on one axis need."""
    if spec.family == moves.FAMILY:
        return 1
    if spec.fusion:
        return _MOST_BUDGET
    return min(max(Space(spec).count(Mesh((2,))) / _COMBINATIONS_AT_FULL_BUDGET, _LEAST_BUDGET), _MOST_BUDGET)
