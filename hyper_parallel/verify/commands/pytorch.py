"""``layouts --host torch``."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks.layouts import check_rules
from ..checks.layouts.replay import Subject
from ..files.fingerprints import name_of, names_of
from ..files.record import Recording
from ..gating.affected import Selection
from ..loading.pytorch_targets import name_of_overload, resolve_for_pytorch
from ..numerics.geometry import Mesh
from ..results import Report, environment
from ..results.errors import UsageError
from ..specs import OpSpec
from .changed import affected_rules
from .checks import Progress, check_seed_and_timeout, common_words, replay_progress
from .layout_options import layout_options
from .shards import shard_on_host

if TYPE_CHECKING:
    from .verifying import Meshes, Targets

#: PyTorch takes a third of a second a rank to choose a strategy on three axes, so there is one such mesh.
DEFAULT_MESHES = ((2,), (3,), (2, 2), (2, 3), (2, 1), (2, 2, 2))
_MAX_AXES = 4


def check_pytorch(
    targets: "Targets",
    *,
    operator: str | None,
    meshes: "Meshes",
    missed: bool,
    shard: str | None,
    changed_since: str | None,
    seed: int,
    timeout: float,
    progress: Progress | None,
    **rest: Any,
) -> Report:
    check_seed_and_timeout(seed, timeout)
    if missed:
        raise UsageError("--missed is for rules that refuse; PyTorch redistributes instead, and the report says how")
    options = layout_options(meshes or DEFAULT_MESHES, **rest)
    for mesh in options.meshes:
        _require_affordable(mesh)
    given = [targets] if isinstance(targets, str | os.PathLike | OpSpec) else targets
    selection = None if changed_since is None else Selection(changed_since)
    resolved = resolve_for_pytorch(given, operator)
    common = ["--host", "torch", *common_words(seed, timeout)]
    rules = [
        (Subject(spec, rule, host, seed, timeout, prefix=prefix), ["hp-verify", "layouts", *words, *common])
        for words, spec, host, rule, prefix in resolved.targets
    ]
    titles = sorted({target.host.title for target in resolved.targets}, key=len)
    report = Report(
        seed, environment(), host="; ".join(titles), notes=resolved.notes, not_replayed=resolved.not_replayed
    )
    Recording.running().include(each for each in given if not isinstance(each, OpSpec))
    report.only = list(options.cases)
    report.unchecked = resolved.unchecked
    names = [target.words[0] for target in resolved.targets if given]
    report.shard = shard_on_host(shard, names, "torch", options)
    rules = report.shard.take(rules, "targets") if report.shard else rules
    if selection is not None:
        rules = affected_rules(selection, report, rules, given)
    sources = [subject.rule.source for subject, _ in rules]
    report.targets = names_of(sources)
    for target in (each for each in resolved.targets if each.rule.source and each.rule.source in sources):
        for name in map(name_of_overload, target.host.rules.operators):  # those that --as left out too
            report.code[f"{target.host.name}/{name}"] = {"rule": [name_of(Path(target.rule.label))]}
    if given and options.effort is None:
        options = replace(options, effort=1)
    report.layouts = check_rules(rules, options, replay_progress(progress, len(rules)))
    if not given:  # that PyTorch lacks one of our operators is no fault
        for check in [own for own in report.layouts if [each.kind for each in own.findings] == ["nothing-checked"]]:
            report.not_replayed[check.op] = check.findings[0].details["true"]
            report.layouts.remove(check)
    return report


def _require_affordable(mesh: Mesh) -> None:
    if mesh.ndim > _MAX_AXES or mesh.size > 64:
        raise UsageError(f"mesh {mesh} is past the limit of 64 ranks and {_MAX_AXES} axes for --host torch")
