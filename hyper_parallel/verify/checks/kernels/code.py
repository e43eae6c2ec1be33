"""Which of a kernel file's branches the cases owe."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..branches import Branch, Place, UserCode, needs
from .declared import DTYPES, Declared

#: On a rank: what has run since it started.
RAN: set[Place] = set()

#: No case varies these: other dtypes, the machine's settings, the moment at which a peer answers, and tuning.
_NEVER_VARIED = r"float64|double|complex|\bu?int\d|is_floating_point|environ|getenv|is_completed|^while |autotun|config"
_NAMES_OF = {"fp16": "(?<!b)float16|half", "bf16": "bfloat16", "fp32": r"float32|torch\.float\b"}
_OF_RANKS = r"\bsize\b|world|rank|\bw\b"
#: Their compilers read a function's code, and would meet the calls that report to us.
_COMPILED = re.compile(rb"torch\.compile|\bmindspore\b")


def trace(kernel: Callable[..., Any], source: Path, declared: Declared) -> None:
    """On a rank, for as long as it lives. It adds the kernel's constants and branches to ``declared``."""
    code = UserCode(kernel, source)
    declared.constants = [each for each in code.constants if type(each) is int]
    declared.asks_about_grad = not code.names.isdisjoint(("requires_grad", "is_grad_enabled", "is_inference"))
    if not _COMPILED.search(source.read_bytes()):
        code.report_to(RAN)
        is_excluded = partial(needs, pattern=re.compile("|".join(_excluded(declared)), re.IGNORECASE))
        declared.branches = [each for each in code.branches if not (each.is_fixed or is_excluded(each.text))]


def holes(declared: Declared, ran: set[Place], has_run: Callable[[str], bool]) -> list[Branch]:
    """``has_run`` says whether the kernel has taken a batch, a backward or a group of one rank."""
    unless = {
        "batch": r"\bdim\(\)|ndim|len\(\w+\.shape",
        "backward": "grad",
        "alone": r"(size|world|ranks|\bw)\S* (== 1|<= 1|< 2|> 1|!= 1|>= 2)\b",
    }
    pattern = re.compile("|".join(["$^", *(own for what, own in unless.items() if not has_run(what))]), re.IGNORECASE)
    never_ran = (each for each in declared.branches if each.within in ran and each.place not in ran)
    return [each for each in never_ran if not needs(each.text, pattern)]


def depends_on_ranks(branch: Branch) -> bool:
    return needs(branch.text, re.compile(_OF_RANKS, re.IGNORECASE))


def _excluded(declared: Declared) -> list[str]:
    """The conditions that the file's declarations may make false."""
    by_declaration = {
        "contiguous|stride": declared.contiguous,
        _OF_RANKS: declared.world_sizes,
        "group": not declared.subgroups,
        "%|pad|tail|rem": declared.multiple_of,
        "[<>%=]": declared.shapes,
        "[<>]": declared.largest or declared.multiple_of,
        "scale|block|dtype": declared.narrows_formats,
    } | {_NAMES_OF[name]: name not in declared.dtypes for name in DTYPES}
    return [_NEVER_VARIED, *(pattern for pattern, is_declared in by_declaration.items() if is_declared)]
