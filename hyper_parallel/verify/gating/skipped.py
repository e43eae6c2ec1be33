"""The targets that jobs skipped under ``--changed-since``. The gate checks again that each is unaffected."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..files.fingerprints import path_of
from ..files.git import merge_base
from ..results import Finding
from ..results.errors import UsageError
from .affected import Selection
from .dependencies import Dependencies
from .evidence import Evidence
from .failures import gate_failure

Json = dict[str, Any]

DEFAULT_BRANCH = "origin/main"


class Skipped:
    """Those that the change cannot affect, as the files are now. ``given`` are the reports, which are no change."""

    def __init__(self, report: Json, checks: Sequence[Evidence], branch: str | None, given: Collection[Path]) -> None:
        self._checks, self._branch = checks, branch
        self._selection = cache(lambda since, checkout, base: Selection(since, checkout, base, given))
        self.entries: list[Json] = []
        self.failures: list[Finding] = []
        self.dependencies: list[Dependencies] = []
        for entry in report.get("unaffected", ()):
            try:
                reason = self._why_affected(entry)
            except UsageError as error:
                reason = f"the gate cannot confirm that: {error}"
            if reason is None:
                self.entries.append(entry)
            elif not self._was_run(entry, report):
                name, true = [*entry["files"], entry["op"]][0], f"a job skipped it as unaffected, and {reason}"
                remedy = "run its job again, with --changed-since set to the branch that is merged into"
                self.failures.append(
                    gate_failure(name, "stale-report", "a skipped target may be affected", true, remedy)
                )

    @property
    def files(self) -> set[str]:
        return {name for entry in self.entries for name in entry["files"]}

    def parts_excused(self) -> set[tuple[str, str]]:
        """Each operator's rule or kernel that was skipped, and of which no other was run."""
        skipped = {(entry["op"], entry["part"]) for entry in self.entries}
        return skipped - {(each.op, each.part) for each in self._checks}

    def devices_excused(self) -> set[str]:
        """Those whose jobs had nothing to run."""
        skipped = {entry["device"] for entry in self.entries if entry["part"] == "kernel"}
        return skipped - {each.check.get("device") for each in self._checks}

    def _why_affected(self, entry: Json) -> str | None:
        checkout, files = entry["checkout"] and path_of(entry["checkout"]).resolve(), list(map(path_of, entry["files"]))
        own = self._selection(entry["since"], checkout, entry["base"])
        if own.affects(files):
            return f"a change since {entry['since']} can affect it"
        # The job may have compared with less than the whole of the pull request.
        branch = self._branch_for(entry["since"]) if Path.cwd().is_relative_to(own.root) else None
        if branch is not None and self._selection(branch, checkout, None).affects(files):
            return f"a change since {branch} can affect it"
        self.dependencies += [
            own.dependencies_of(file) for file in files if not (checkout and file.resolve().is_relative_to(checkout))
        ]
        return None

    def _branch_for(self, since: str) -> str | None:
        if self._branch is None and not since.startswith(os.path.dirname(DEFAULT_BRANCH) + "/"):
            with suppress(UsageError):
                merge_base(DEFAULT_BRANCH)
                return DEFAULT_BRANCH
        return self._branch

    def _was_run(self, entry: Json, report: Json) -> bool:
        is_run = any(
            (each.op, each.part) == (entry["op"], entry["part"]) for each in self._checks if not each.falls_short
        )
        return is_run and (entry["checkout"] or set(entry["files"]) <= set(report.get("targets", ())))
