"""The cases that one finding stands for, and the declaration that would rule them out."""

from collections.abc import Sequence
from typing import Any

from ...results.wording import counted
from ..options import Options
from .cases import TWICE
from .plan import Task
from .runner import Trial
from .wording import REFUSAL_FIX

_ONE_RANK = "if it is not meant for one rank, declare ONE_RANK = False"
_SIZE = "if it is not meant for {} ranks, declare WORLD_SIZES, or raise before it communicates"
_LARGEST = "if it is not meant for such a call, declare LARGEST, or raise before it communicates"
_BACKWARD = "if it is not meant for inputs that require grad, declare BACKWARD = False"
_TWICE = "keep what forward saved, or raise before a second backward communicates; or declare BACKWARD = False"


class Failures:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._ways: list[tuple[Task, str]] = []

    def add(self, task: Task, way: str) -> None:
        self._ways.append((task, way))

    @property
    def case_names(self) -> list[str]:
        """A derived case's name is long, and says little."""
        names = [task.case.name for task, _ in self._ways if not task.case.is_derived]
        derived = len({task for task, _ in self._ways if task.case.is_derived})
        return [*dict.fromkeys(names), *[counted(derived, "derived case")] * (derived > (not names))]

    def for_finding(self) -> dict[str, Any]:
        ways: dict[str, list[str]] = {}
        for task, way in self._ways:
            ways.setdefault(task.name(self._options.device), []).append(way)
        return {"cases": len(ways), "failing": {name: "; ".join(own) for name, own in ways.items()}}

    def fix(self, usual: str | None, lead: Trial, extra: Sequence[int]) -> str | None:
        """Where only unusual calls fail, it names their declarations. A wrong result keeps its ``usual`` fix too."""
        has_ended = lead.failure is not None
        if lead.refusal and "declare" not in (usual or ""):
            usual = REFUSAL_FIX
        fixes = dict.fromkeys(self._declaration(task, has_ended, extra) for task, _ in self._ways)
        # Under --case, the ordinary calls may only have been left out.
        if None in fixes or (self._options.cases and not has_ended):
            return usual
        is_enough = has_ended and not lead.refusal and not self._options.cases
        return "; ".join(filter(None, [None if is_enough else usual, *fixes]))

    def _declaration(self, task: Task, has_ended: bool, extra: Sequence[int]) -> str | None:
        failed = [each for each, _ in self._ways]
        among_others = [each for each in failed if not each.is_alone]
        if task.is_alone and all(each.case.name != task.case.name for each in among_others):
            return _ONE_RANK
        if task.size in extra and all(each.size in extra for each in among_others):
            return _SIZE.format(task.size)
        if has_ended and all(each.case.is_derived for each in failed):
            return _LARGEST
        if not has_ended or not task.case.is_backward:
            return None
        # Where it fails forward too, its backward cases only follow.
        alike = [each for each in failed if each.ranks == task.ranks]
        if not all(each.case.is_backward for each in alike):
            return None
        return _TWICE if all(each.case.name == TWICE.name for each in alike) else _BACKWARD
