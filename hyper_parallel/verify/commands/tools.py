"""``list``."""

from dataclasses import replace

from ..checks.layouts.calls import working_calls
from ..checks.layouts.replay import Subject
from ..hosts.host import Rule
from ..hosts.native import NativeHost
from ..loading.loader import suggestion
from ..results import CallInfo, OperatorInfo
from ..results.errors import UsageError
from ..specs import built_in_specs, find_spec
from ..specs.derived import root_of
from ..specs.mc2 import PLAIN_COLLECTIVES


def list_operators() -> list[OperatorInfo]:
    return [
        OperatorInfo(spec.name, spec.family, spec.fusion.collective if spec.fusion else None, has_rule=has_rule)
        for specs, has_rule in ((built_in_specs(), True), (PLAIN_COLLECTIVES, False))
        for spec in specs
    ]


def list_calls(name: str) -> list[CallInfo]:
    """The calls with which a built-in operator's rule is checked: its samples, and those derived from them."""
    specs = built_in_specs()
    if (spec := find_spec(name, specs)) is None:
        raise UsageError(f"{name!r} is no built-in operator.{suggestion(name, (each.name for each in specs))}")
    subject = Subject(replace(spec), Rule(), NativeHost())
    given = [CallInfo(index, f"{spec.name}({sample})", "") for index, sample in enumerate(spec.samples)]
    derived = sorted(working_calls(subject, False), key=lambda call: spec.samples.index(root_of(call)))
    return given + [CallInfo(call.number, f"{spec.name}({call})", call.change) for call in derived]
