"""Holds the layer's registered operators to the specs and the reports."""

from collections.abc import Collection, Iterator

from ..fingerprints import name_of
from ..hosts.code import registered_operators
from ..results import Finding
from ..specs import built_in_specs
from .objections import objection, some


def unspecified_operators(checked: Collection[str], all_must_be_checked: bool) -> Iterator[Finding]:
    """An operator that a report has was replayed by a spec, even if that is in a user's file."""
    specified = {spec.name for spec in built_in_specs()}
    registered = registered_operators()
    for name in sorted(registered.keys() - specified - set(checked)):
        path = registered[name]
        true = f"{name_of(path) if path else 'this program'} registers a rule for it, and nothing says what it computes"
        remedy = (
            "add an OpSpec with its golden and samples to hyper_parallel/verify/specs; hp-verify scaffold writes one"
        )
        yield objection(name, "no-spec", "a registered operator has no spec, so nothing checks it", true, remedy)
    if all_must_be_checked and (absent := sorted(registered.keys() & specified - set(checked))):
        title = "some built-in operators are in no report"
        yield objection("built-in", "untested", title, some(absent), "run a job with no target", "hp-verify run")
