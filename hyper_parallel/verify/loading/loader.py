"""Turns what a user named into targets. A host's subclass says which names it has, and how it reads a file."""

import difflib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..results import Report
from .targets import DocumentTarget, Target

if TYPE_CHECKING:
    from ..specs import OpSpec

Given = Sequence["str | os.PathLike[str] | OpSpec"]


class Loader(ABC):
    """It enters in the report what it learns on the way: notes, and whatever cannot be checked."""

    #: The same for every job that checks this host, wherever the job keeps it.
    identity = ""
    #: The folder of the host's package, if it is a checkout.
    checkout: Path | None = None

    def __init__(self, report: Report, operator: str | None = None) -> None:
        """``operator`` is the value of ``--as``."""
        self.report, self.operator = report, operator

    def load(self, given: Given) -> list[Target]:
        """No target means all that the host has."""
        targets: list[Target] = []
        seen: set[tuple[str, ...]] = set()
        for each in given or self.all_names():
            if not isinstance(each, str | os.PathLike):
                targets.append(self.from_spec(each))
            elif (word := os.fspath(each),) not in seen:
                found = self._from_word(word)
                targets += [target for target in found if target.words not in seen]
                seen.update([(word,), *(target.words for target in found)])
        if self.operator is not None and not any(map(self.uses_operator, targets)):
            note = f"--as {self.operator} was not used: it names the operator of a rule in a file"
            self.report.notes.append(note)
        return targets

    def _from_word(self, word: str) -> Sequence[Target]:
        if (found := self.from_name(word)) is not None:
            return found
        is_path = os.path.exists(word) or os.sep in word or word.endswith(".py")
        return self.from_file(Path(word)) if is_path else self.from_unknown_name(word)

    def uses_operator(self, target: Target) -> bool:
        return "--as" in target.words or isinstance(target, DocumentTarget)

    @abstractmethod
    def all_names(self) -> Iterable[str]: ...

    @abstractmethod
    def from_spec(self, spec: "OpSpec") -> Target:
        """A spec by itself stands for whichever rule the host has for it."""

    @abstractmethod
    def from_name(self, name: str) -> Sequence[Target] | None:
        """None if the host knows no such name."""

    @abstractmethod
    def from_file(self, path: Path) -> Sequence[Target]: ...

    @abstractmethod
    def from_unknown_name(self, name: str) -> Sequence[Target]:
        """Raises ``UsageError``, unless the host has somewhere else to look."""


def case_prefix(number: int) -> str:
    """For the cases of an operator's second spec, and of later ones."""
    return f"spec{number + 1}:" if number else ""


def suggestion(name: str, known: Iterable[str], otherwise: str = " `hp-verify list` shows the operators.") -> str:
    names = {each.lower(): each for each in known}
    near = difflib.get_close_matches(name.lower(), names, n=1)
    return f" Did you mean {names[near[0]]}?" if near else otherwise
