"""The kinds of target. Each has ``words``, which select it on a command line. Nothing here imports torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .declarations import refuse_bare_kernels

if TYPE_CHECKING:
    from ..hosts.host import Host, Rule
    from ..specs import OpSpec


@dataclass(frozen=True)
class KernelTarget:
    words: tuple[str, ...]
    spec: "OpSpec"
    #: None for the built-in kernel.
    path: Path | None = None


@dataclass(frozen=True)
class RuleTarget:
    words: tuple[str, ...]
    spec: "OpSpec"
    rule: "Rule"
    host: "Host"
    #: The user's file that has the rule or the spec.
    path: Path | None = None
    #: Begins the name of each case, where an operator has several specs and this is not the first.
    prefix: str = ""
    #: Whether the spec was passed as a Python object, and so has no file that git could compare.
    is_object: bool = False
    #: The built-in kernel that ``run`` checks beside a user's rule for a fused operator.
    kernel: KernelTarget | None = None


@dataclass(frozen=True)
class OperatorTarget:
    words: tuple[str, ...]
    #: An operator file. ``bench`` also takes a kernel file, or the name of a built-in kernel.
    source: Path | str

    @property
    def path(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None


@dataclass(frozen=True)
class DocumentTarget:
    words: tuple[str, ...]
    #: None where the options alone describe the operator. The file need not exist.
    path: Path | None


@dataclass(frozen=True)
class ProgramTarget:
    words: tuple[str, ...]
    path: Path
    arguments: tuple[str, ...] = ()
    #: For the run on one rank. None means the script's own.
    reference: Path | None = None
    reference_arguments: tuple[str, ...] | None = None


Target = RuleTarget | KernelTarget | OperatorTarget | DocumentTarget | ProgramTarget


def word_for(path: Path, is_ambiguous: bool = False) -> str:
    """The path as a word that cannot be taken for an option, or for a name."""
    return os.path.join(os.curdir, path) if is_ambiguous or str(path).startswith("-") else str(path)


def bench_target(given: str | os.PathLike[str]) -> OperatorTarget:
    """Only the ranks load it. A file that is missing or is not Python is refused before they start."""
    if isinstance(given, str) and re.fullmatch(r"\w[\w-]*", given) and not os.path.isfile(given):
        return OperatorTarget((given,), given)
    refuse_bare_kernels(Path(given))
    return OperatorTarget((word_for(Path(given)),), Path(given))
