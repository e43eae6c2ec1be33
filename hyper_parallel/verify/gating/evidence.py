"""Which checks count as evidence. A job may pass without having checked anything that the gate requires."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..report.outline import scope_of
from ..results.verdict import NOT_CHECKED

Json = dict[str, Any]


class Shortfall(NamedTuple):
    true: str
    remedy: str


CHOSEN_CASES = Shortfall("the jobs ran chosen cases of it, or one layer", "run it without --case")
ONE_RANK = Shortfall(
    "it ran on one rank only, where nothing is split or sent", "run it with a --mesh or --num-cards of 2 or more"
)
NO_CASE = Shortfall("no case of it was accepted and judged", "make it accept the cases that it is meant for")

#: By section: the part of an operator that it checks, and the field that names the user's file.
_SECTIONS = {
    "layouts": ("rule", "rule"),
    "precision": ("kernel", "kernel"),
    "operators": ("kernel", "file"),
    "documents": ("kernel", "document"),
    "programs": ("kernel", "script"),
}
_JUDGED = ("passed", "failed")


class Evidence(NamedTuple):
    section: str
    check: Json
    #: Why it meets no target, no threshold and no device; or None if it may.
    shortfall: Shortfall | None
    #: Whether its own findings stop the merge.
    has_new_finding: bool

    @property
    def op(self) -> str:
        """As the settings name it."""
        return "/".join(filter(None, (self.check.get("host"), self.check["op"])))

    @property
    def part(self) -> str:
        return _SECTIONS[self.section][0]

    @property
    def label(self) -> str:
        """Its file as the job was given it, with a rule's class after a colon; or "built-in"."""
        return self.check.get(_SECTIONS[self.section][1]) or ""

    @property
    def falls_short(self) -> bool:
        """Whether the gate has to say that it falls short. A check that judged no case may have said so itself."""
        return self.shortfall is not None and not (self.shortfall is NO_CASE and self.has_new_finding)


def evidence_in(report: Json) -> Iterator[Evidence]:
    by_scope: dict[str, list[Json]] = {}
    for finding in report["findings"]:
        by_scope.setdefault(scope_of(finding), []).append(finding)
    for section in _SECTIONS:
        for check in report.get(section, ()):
            findings = by_scope.get(check.get("scope", ""), [])
            is_new = any(not each.get("known") for each in findings)
            yield Evidence(section, check, _shortfall(section, check, findings), is_new)


def has_several_ranks(mesh: Json) -> bool:
    return set(mesh["mesh"].partition("-")[0].split("x")) != {"1"}


def _shortfall(section: str, check: Json, findings: list[Json]) -> Shortfall | None:
    """A case that fails has been judged, so a known finding lets its target through."""
    if check.get("only"):
        return CHOSEN_CASES
    if section == "layouts":
        rows = [(has_several_ranks(mesh), bool(mesh["accepted"] + mesh["crashed"])) for mesh in check["meshes"]]
    elif section == "precision":  # the computation layer runs on each rank alone
        layers = check["layers"]
        rows = [(row["ranks"] > 1, row["status"] in _JUDGED and row["layer"] != "computation") for row in layers]
    elif section == "operators":
        rows = [(check["ranks"] > 1, any(case["status"] in _JUDGED for case in check["cases"]))]
    elif section == "programs":
        rows = [(True, bool(check["account"]["passed"] + check["account"]["failed"]))]
    else:  # a case document is about an operator of one card
        rows = [(True, any(case["status"] in _JUDGED for case in check["cases"]))]
    if rows and not any(is_spread for is_spread, _ in rows):
        return ONE_RANK
    # A crash while the file loads comes before any case.
    has_fault = not check["passed"] and any(each["kind"] not in (NOT_CHECKED, "nothing-checked") for each in findings)
    has_refused = section == "layouts" and any(mesh["refused"] for mesh in check["meshes"])
    return None if (True, True) in rows or (has_fault and not has_refused) else NO_CASE
