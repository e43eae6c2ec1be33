"""The files that a path or a pattern of the settings stands for. Links are followed, and no folder is entered twice."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ..loading.declarations import PYTHON_SUFFIXES, is_markdown
from ..results.errors import UsageError

_NOT_THE_PROJECTS = ("__pycache__", ".git", ".ipynb_checkpoints", "site-packages")
_DOCUMENT_NAME = re.compile(r"test[-_ ]?cases?$", re.IGNORECASE)


def matching(pattern: str) -> list[Path]:
    """A file's own name comes first, since it may hold brackets. ``*.py`` matches ``K.PY`` too."""
    return [Path(pattern)] if Path(pattern).exists() else sorted(set(_matches(Path(), Path(pattern).parts)))


def _matches(start: Path, parts: Sequence[str]) -> Iterator[Path]:
    if not parts:
        yield from [start] * start.exists()
    elif parts[0] == "**":
        for folder in _folders(start):
            if not any(name.startswith(".") for name in folder.relative_to(start).parts):
                yield from _matches(folder, parts[1:] or ["*"])
    elif not glob.has_magic(parts[0]):
        yield from _matches(start / parts[0], parts[1:])
    else:
        for child in _children(start):
            is_hidden = child.name.startswith(".") and not parts[0].startswith(".")
            if not is_hidden and any(
                fnmatchcase(own, parts[0]) for own in (child.name, child.stem + child.suffix.lower())
            ):
                yield from _matches(child, parts[1:])


def python_files(path: Path) -> list[Path]:
    """Those in a folder, or the file itself."""
    return [file for file in _files(path) if file == path or file.suffix.lower() in PYTHON_SUFFIXES]


def checkable_files(path: Path) -> list[Path]:
    """A folder's Python files and case documents, or the file itself."""
    return [
        file
        for file in _files(path)
        if not file.stem.endswith("_precision_report")  # a job writes these beside its document
        and (file == path or file.suffix.lower() in PYTHON_SUFFIXES or _is_case_document(file))
    ]


def _is_case_document(path: Path) -> bool:
    """By its name, or because the reader finds cases in it."""
    if not is_markdown(path) or _DOCUMENT_NAME.search(path.stem):
        return is_markdown(path)
    from ..checks.case_documents.document import read
    from ..checks.options import Options

    try:
        document = read(path, Options())
    except UsageError:
        return False
    return path.stem.lower() != "readme" or all(document.sources.values())


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] * path.exists()
    return sorted(child for folder in _folders(path) for child in _children(folder) if child.is_file())


def _folders(top: Path) -> list[Path]:
    """A link to a folder above ``top`` is a loop, and would bring in all that lies beside it."""
    found, seen = [top], {top.resolve(), *top.resolve().parents}
    for folder in found:
        for child in sorted(_children(folder), key=Path.is_symlink):
            is_foreign = child.name in _NOT_THE_PROJECTS or os.path.exists(child / "pyvenv.cfg")
            if os.path.isdir(child) and not is_foreign and child.resolve() not in seen:
                seen.add(child.resolve())
                found.append(child)
    return found


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir()) if os.path.isdir(folder) else []
    except OSError as error:
        raise UsageError(f"the folder {folder} cannot be read: {error.strerror}") from error
