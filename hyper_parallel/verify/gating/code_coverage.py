"""coverage.py's data from any number of jobs and ranks, as figures for files, and for the lines that a change adds."""

import json
import tempfile
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import coverage
from coverage.files import flat_rootname

from ..files.fingerprints import OURS, PACKAGE, name_of, path_of
from ..files.writing import write_atomically
from ..results.errors import UsageError
from ..results.wording import listed, spans
from .changes import changed_lines
from .coverage_files import CoverageFile, as_usage_error, statement_starts
from .listing import python_files


class CodeCoverage:
    """With ``source``, the files there count even if they never ran, and only they count for the total.

    ``skipped`` are the files of targets that no change affects. No job ran them, so they are left out of the total.
    """

    def __init__(
        self, files: Sequence[CoverageFile], config: str | None, source: Sequence[str], skipped: Collection[Path] = ()
    ) -> None:
        for name in (name for name in source if not python_files(Path(name))):
            raise UsageError(
                f"source lists {name}, which {'has no Python' if Path(name).exists() else 'does not exist'}"
            )
        kinds = {file.data.has_arcs(): file.path for file in files}
        if len(kinds) > 1:
            raise UsageError(f"{kinds[True]} has branches and {kinds[False]} has none: measure that with --branch too")
        with as_usage_error():
            self._coverage = coverage.Coverage(data_file=None, config_file=config or True)
            for option, value in (("run:relative_files", False), ("run:disable_warnings", ["no-data-collected"])):
                self._coverage.set_option(option, value)
            data = self._coverage.get_data()
            for file in files:
                _add(data, file)
            if not files:
                data.add_arcs({})
        self.has_branches = data.has_arcs()
        self._files: dict[Path, dict[str, Any]] = {}
        measured = {path for file in files for path in file.places.values()}
        # To a project that only uses the layer, it is a library like any other.
        if Path.cwd() != PACKAGE.parent:
            measured = {path for path in measured if not any(map(path.is_relative_to, OURS))} or measured
        self._wanted = sorted({file.resolve() for name in source for file in python_files(Path(name))} or measured)
        self._wanted = [path for path in self._wanted if path not in skipped]

    @cached_property
    def _counted(self) -> list[Path]:
        """Less those that coverage.py's settings omit."""
        return sorted(self._analyse(self._wanted))

    def figures(self, names: Iterable[str] | None = None) -> dict[str, Any] | None:
        """Of these files, or of all. ``gaps`` says what did not run."""
        paths = self._counted if names is None else [path_of(name).resolve() for name in names]
        files = self._analysed([path for path in paths if path.is_file()])

        def total(key: str) -> int:
            return sum(own["summary"].get(key, 0) for own in files.values())

        by_need = sorted(files.items(), key=lambda item: -len(item[1]["missing_lines"]))
        figures = {
            "lines": [total("covered_lines"), total("num_statements")],
            "branches": [total("covered_branches"), total("num_branches")] if self.has_branches else None,
            "gaps": [f"{name_of(path)}: {gaps}" for path, own in by_need if (gaps := _gaps(own))],
        }
        return figures if files else None

    def of_change(self, branch: str, targets: Iterable[Path]) -> dict[str, Any]:
        """Of the statements that differ from ``branch``. A target counts even if no job has measured it."""
        changed, counted = changed_lines(branch), {*self._counted, *(path.resolve() for path in targets)}
        lines, gaps = [0, 0], []
        for path, own in self._analysed(sorted(counted & changed.keys())).items():
            touched = {first for line, first in statement_starts(path).items() if line in changed[path]}
            missed = touched & {*own["missing_lines"]}
            covered = len(touched & {*own["executed_lines"]} - {*own["excluded_lines"]})
            lines = [lines[0] + covered, lines[1] + covered + len(missed)]
            gaps += [f"{name_of(path)}: {', '.join(spans(missed))}"] * bool(missed)
        return {"lines": lines, "gaps": gaps}

    @cached_property
    def cobertura(self) -> str:
        with tempfile.TemporaryDirectory() as folder, as_usage_error():
            self._coverage.xml_report(list(map(str, self._counted)), outfile=f"{folder}/coverage.xml")
            return Path(folder, "coverage.xml").read_text(encoding="utf-8")

    def write_pages(self, folder: Path) -> dict[str, str]:
        """coverage.py's own HTML. Returns each file's page, by the file's name."""
        paths = sorted({*self._counted, *self._files})
        with tempfile.TemporaryDirectory() as draft, as_usage_error():
            self._coverage.html_report(list(map(str, paths)), directory=draft)
            for page in Path(draft).iterdir():
                write_atomically(folder / page.name, page.read_bytes())
        shown = {path: path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path for path in paths}
        pages = {name_of(path): folder / f"{flat_rootname(str(name))}.html" for path, name in shown.items()}
        return {name: str(page) for name, page in pages.items() if page.exists()}

    def _analysed(self, paths: Sequence[Path]) -> dict[Path, dict[str, Any]]:
        if new := [path for path in paths if path not in self._files]:
            self._analyse(new, include=["*"], omit=[])
        return {path: self._files[path] for path in paths if path in self._files}

    def _analyse(self, paths: Sequence[Path], **selection: Any) -> dict[Path, dict[str, Any]]:
        if not paths:  # coverage.py would take that for all
            return {}
        with tempfile.TemporaryDirectory() as folder, as_usage_error():
            self._coverage.json_report(list(map(str, paths)), outfile=f"{folder}/files.json", **selection)
            found = json.loads(Path(folder, "files.json").read_bytes())["files"]
        files = {Path(name).resolve(): own for name, own in found.items()}
        self._files |= files
        return files


def _add(whole: coverage.CoverageData, file: CoverageFile) -> None:
    for name, path in file.places.items():
        if file.data.has_arcs():
            whole.add_arcs({str(path): file.data.arcs(name) or ()})
        else:
            whole.add_lines({str(path): file.data.lines(name) or ()})


def _gaps(file: dict[str, Any]) -> str:
    missing = set(file["missing_lines"])
    jumps = [
        f"{source}->{target if target > 0 else 'exit'}"
        for source, target in file.get("missing_branches", ())
        if not {source, target} & missing
    ]
    return listed([*spans(missing), *jumps])
