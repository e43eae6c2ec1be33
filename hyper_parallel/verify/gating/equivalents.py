"""Entries of ``equivalent-mutants`` that excuse nothing any more, and so could one day excuse the wrong thing."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ..checks.mutants.changes import mutants_of
from ..files.fingerprints import PACKAGE, path_of
from ..files.sources import parsed_or_empty
from .listing import python_files


def obsolete_equivalents(names: Iterable[str], report: dict[str, Any]) -> Iterator[str]:
    """Whether a mutant exists is read from its file, so no job need have scored that rule."""
    scores = [check["mutants"] for check in report.get("layouts", ()) if check.get("mutants")]
    survivors = {each["id"] for score in scores for each in score["survivors"]}
    in_reports = [path_of(name) for parts in report.get("code", {}).values() for name in parts.get("rule", ())]
    anywhere = cache(lambda: [*python_files(PACKAGE / "core" / "shard" / "ops"), *python_files(Path())])
    for mutant in (each for each in names if each not in survivors):
        name = mutant.partition(":")[0]
        if not any(mutant in _mutants(file) for file in in_reports if file.name == name) and not any(
            mutant in _mutants(file) for file in anywhere() if file.name == name
        ):
            yield f'the equivalent mutant "{mutant}" no longer exists: take it out of equivalent-mutants'


def _mutants(file: Path) -> set[str]:
    return {each.id for each in mutants_of(file, lambda line: True)} if parsed_or_empty(file).body else set()
