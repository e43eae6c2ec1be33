"""The replay of a loaded checkout: from targets and options to a report. It runs in the checkout's process."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..checks.layouts import check_rules
from ..checks.layouts.replay import Subject
from ..checks.layouts.space import Space
from ..files.fingerprints import digest, names_of
from ..files.record import Recording
from ..gating.affected import Selection
from ..hosts.upstream import limits
from ..hosts.upstream.layer import CheckoutHost
from ..hosts.upstream.loading import Checkout
from ..loading.checkout_targets import resolve_in_checkout
from ..numerics.geometry import Mesh
from ..ranks.simulated import SimulatedRanks
from ..results import Report, environment
from ..results.errors import RankFailure, UsageError
from ..specs import OpSpec, moves
from .changed import affected_rules
from .checks import Progress, common_words, replay_progress
from .layout_options import layout_options
from .shards import shard_on_host

_LEAST, _MOST, _COMBINATIONS_AT_FULL_BUDGET = 0.06, 0.45, 1000


def check_loaded(
    checkout: Checkout,
    path: str,
    given: Sequence[Any],
    progress: Progress,
    operator: str | None,
    seed: int,
    timeout: float,
    shard: str | None = None,
    changed_since: str | None = None,
    **rest: Any,
) -> Report:
    options = layout_options(**rest)
    selection = None if changed_since is None else Selection(changed_since, checkout.tree.package)
    tree, host = checkout.tree, _host(checkout, timeout)
    resolved, not_replayed = resolve_in_checkout(host.checkout, given, operator, bool(options.cases))
    report = Report(seed, environment(), host=tree.described(), notes=resolved.notes, not_replayed=not_replayed)
    report.unchecked = resolved.unchecked
    files = [each for each in given if isinstance(each, str | os.PathLike)]
    Recording.running().include(
        [*files, *(each.rule.source for each in resolved.targets if each.rule and each.rule.source)]
    )
    report.only = list(options.cases)
    is_own = tree.generation == "own"
    report.notes += [] if is_own else host.limits.notes()
    names = [target.words[0] for target in resolved.targets if given]
    report.shard = shard_on_host(shard, names, digest(tree.package), options)
    if not given:
        count = len(host.checkout.rules)
        replayed = "are split over the shards" if report.shard else "can be replayed" if selection else "were replayed"
        report.notes.append(f"{count - len(not_replayed)} of the {count} names that it registers {replayed}")
    # As an option's value, the word "torch" is no path, and one with a leading dash is another option.
    word = os.path.join(os.curdir, path) if path == "torch" or path.startswith("-") else path
    rules = [
        (
            Subject(
                target.spec, target.rule, host, seed, timeout, None if is_own else _budget(target.spec), target.prefix
            ),
            ["hp-verify", "layouts", *target.words, "--host", word, *common_words(seed, timeout)],
        )
        for target in resolved.targets
        if target.spec is not None and target.rule is not None
    ]
    rules = report.shard.take(rules, "targets") if report.shard else rules
    if selection is not None:
        rules = affected_rules(selection, report, rules, given)
    report.targets = [name for name in names_of(given) if name in names_of(command[2] for _, command in rules)]
    if options.effort is None and given:
        options = replace(options, effort=1)
    report.layouts = check_rules(rules, options, replay_progress(progress, len(rules)))
    for check, (subject, _) in zip(report.layouts, rules):
        for finding in check.findings if subject.rule.source and subject.rule.make is None else ():
            finding.details["rule"] = host.checkout.described(check.op)
    return report


def _budget(spec: OpSpec) -> float:
    """A call costs some twenty times as much there as here. So a rule gets what its cases on one axis need."""
    if spec.family == moves.FAMILY:
        return 1
    if spec.fusion:
        return _MOST
    return min(max(Space(spec).count(Mesh((2,))) / _COMBINATIONS_AT_FULL_BUDGET, _LEAST), _MOST)


def _host(checkout: Checkout, timeout: float) -> CheckoutHost:
    if checkout.tree.generation == "own":
        from ..hosts.upstream.own import OwnCheckoutHost

        return OwnCheckoutHost(checkout)
    host = CheckoutHost(checkout)
    try:
        by_rank = SimulatedRanks(limits.MESH.size, host.on_turn).run(host.measure, limits.MESH, timeout=timeout)
    except RankFailure as failure:
        raise UsageError(f"the checkout at {checkout.tree.root} cannot make a mesh: {failure.summary}") from failure
    host.limits = limits.Limits(*[next(filter(None, answers), None) for answers in zip(*by_rank)])
    return host
