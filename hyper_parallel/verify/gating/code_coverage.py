"""coverage.py's data from any number of jobs and ranks, as figures for files, and for the lines that a change adds."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import coverage
from coverage.files import flat_rootname

from ..errors import UsageError
from ..fingerprints import PACKAGE, name_of, path_of
from ..report.files import write_atomically
from .objections import some


class CodeCoverage:
    """With ``source``, the files there count even if they never ran, and only they count for the total."""

    def __init__(self, data_files: Sequence[Path], config: str | None, source: Sequence[str]) -> None:
        for missing in (name for name in source if not Path(name).exists()):
            raise UsageError(f"source lists {missing}, which does not exist")
        self._source = {
            file.resolve()
            for name in source
            for file in (Path(name).rglob("*.py") if Path(name).is_dir() else [Path(name)])
        }
        with _as_usage_error():
            self._coverage = coverage.Coverage(data_file=None, config_file=config or True)
            for option, value in (("run:relative_files", False), ("run:disable_warnings", ["no-data-collected"])):
                self._coverage.set_option(option, value)
            self._data = self._coverage.get_data()
            for path in data_files:
                own = coverage.CoverageData(str(path))
                own.read()
                self._data.update(own, map_path=_here)
            self.has_branches = self._data.has_arcs()
            measured = {Path(name) for name in self._data.measured_files() if Path(name).is_file()}
            self.is_empty = not any(self._data.lines(str(path)) for path in measured)
        self._counted = sorted(self._source or measured)
        self._files: dict[Path, dict[str, Any]] = {}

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

    def changed_lines(self, branch: str) -> dict[str, Any]:
        """By diff-cover: against the merge base with ``branch``, with what is not committed yet."""
        with tempfile.TemporaryDirectory() as folder:
            xml, result = Path(folder, "coverage.xml"), Path(folder, "changed.json")
            xml.write_text(self.cobertura, encoding="utf-8")
            words = [xml, f"--compare-branch={branch}", "--include-untracked", "--quiet", f"--format=json:{result}"]
            done = subprocess.run(
                [sys.executable, "-m", "diff_cover.diff_cover_tool", *map(str, words)], capture_output=True, text=True
            )
            if done.returncode or not result.exists():
                said = [line for line in done.stderr.splitlines() if "fatal" in line or "Error" in line]
                raise UsageError(f"the changes against {branch} cannot be found: {' '.join(said[:1]) or done.stderr}")
            found = json.loads(result.read_bytes())
        lines = [found["total_num_lines"] - found["total_num_violations"], found["total_num_lines"]]
        missed = {name: own["violation_lines"] for name, own in found["src_stats"].items() if own["violation_lines"]}
        return {"lines": lines, "gaps": [f"{name}: {_spans(own)}" for name, own in missed.items()]}

    @cached_property
    def cobertura(self) -> str:
        with tempfile.TemporaryDirectory() as folder, _as_usage_error():
            self._coverage.xml_report(list(map(str, self._counted)), outfile=f"{folder}/coverage.xml")
            return Path(folder, "coverage.xml").read_text(encoding="utf-8")

    def write_pages(self, folder: Path) -> dict[str, str]:
        """coverage.py's own HTML. Returns each file's page, by the file's name."""
        paths = sorted({*self._counted, *self._files})
        with tempfile.TemporaryDirectory() as draft, _as_usage_error():
            self._coverage.html_report(list(map(str, paths)), directory=draft)
            for page in Path(draft).iterdir():
                write_atomically(folder / page.name, page.read_bytes())
        shown = {path: path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path for path in paths}
        pages = {name_of(path): folder / f"{flat_rootname(str(name))}.html" for path, name in shown.items()}
        return {name: str(page) for name, page in pages.items() if page.exists()}

    def _analysed(self, paths: Sequence[Path]) -> dict[Path, dict[str, Any]]:
        if new := [str(path) for path in paths if path not in self._files]:
            with tempfile.TemporaryDirectory() as folder, _as_usage_error():
                self._coverage.json_report(new, outfile=f"{folder}/files.json", include=["*"], omit=[])
                found = json.loads(Path(folder, "files.json").read_bytes())["files"]
            self._files |= {Path(name).resolve(): own for name, own in found.items()}
        return {path: self._files[path] for path in paths if path in self._files}


def _here(name: str) -> str:
    """Another job's checkout lay elsewhere: take the longest end of its path that is a file of this one."""
    path = Path(name.replace("\\", "/"))
    if path.is_file() and any(path.resolve().is_relative_to(root) for root in (Path.cwd(), PACKAGE)):
        return str(path.resolve())
    for start in range(path.is_absolute(), len(path.parts)):
        end = Path(*path.parts[start:])
        candidate = path_of(end.as_posix())
        # A bare name could be any library's file, unless the path is gone.
        if candidate.is_file() and (len(end.parts) > 1 or not (path.is_file() or "site-packages" in path.parts)):
            return str(candidate.resolve())
    return name


def _gaps(file: dict[str, Any]) -> str:
    missing = set(file["missing_lines"])
    jumps = [
        f"{source}->{target if target > 0 else 'exit'}"
        for source, target in file.get("missing_branches", ())
        if not {source, target} & missing
    ]
    return some(filter(None, [*_spans(sorted(missing)).split(", "), *jumps]))


def _spans(lines: Sequence[int]) -> str:
    starts, ends = ([line for line in lines if line + step not in set(lines)] for step in (-1, 1))
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends))


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except coverage.CoverageException as error:
        raise UsageError(f"the coverage data cannot be used: {error}") from error
