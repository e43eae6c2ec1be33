"""Which files a verdict rests on, and their digests, so that a report on older code can be told from a current one."""

import ast
import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .errors import UsageError
from .sources import parsed

PACKAGE = Path(__file__).resolve().parent.parent
#: The package's own entry among a report's sources.
PACKAGE_NAME = "hyper_parallel/"


def name_of(path: Path) -> str:
    """As another machine with the same checkout would find it."""
    path = path.resolve()
    if path.is_relative_to(PACKAGE):
        return PACKAGE_NAME + path.relative_to(PACKAGE).as_posix()
    name = (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()
    return f"./{name}" if name.startswith(PACKAGE_NAME) else name  # a checkout's file is not the package's


def path_of(name: str) -> Path:
    return PACKAGE / name.removeprefix(PACKAGE_NAME) if name.startswith(PACKAGE_NAME) else Path(name)


def digest(path: Path) -> str | None:
    """Of a file, or of a folder's Python and YAML files, whatever their line ends. None if it is gone."""
    summary = hashlib.sha256()
    try:
        for file in _code_in(path) if path.is_dir() else [path] if path.is_file() else []:
            summary.update(file.relative_to(path).as_posix().encode() + file.read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return None
    return summary.hexdigest() if path.exists() else None


def _code_in(folder: Path) -> list[Path]:
    """A checkout's YAML files choose the rule of each operator."""
    return sorted(file for file in folder.rglob("*.[py]*") if file.suffix in (".py", ".yaml", ".yml"))


def fingerprints(paths: Iterable[str | os.PathLike[str]] = (), folders: Iterable[str | Path] = ()) -> dict[str, str]:
    """Of the package, of these files and the neighbours that they import, and of these folders."""
    files = [own for path in map(Path, paths) if path.is_file() for own in with_neighbours(path)]
    digests = {PACKAGE_NAME: digest(PACKAGE), **{name_of(file): digest(file) for file in (*files, *map(Path, folders))}}
    return {name: value for name, value in digests.items() if value is not None}


def with_neighbours(path: Path, package: str = "") -> list[Path]:
    """A file, and those in its folder or below that it imports, directly or not. ``package`` is the folder's name."""
    found = [path.resolve()]
    for file in found:
        for candidate in _imported(file, found[0].parent, package) if file.suffix == ".py" else ():
            if candidate not in found and candidate.is_file():
                found.append(candidate)
    return found


def _imported(file: Path, root: Path, package: str) -> Iterable[Path]:
    with suppress(UsageError):  # the check itself says what is wrong with it
        for node in ast.walk(parsed(file)):
            if isinstance(node, ast.Import):
                modules, folder = [alias.name for alias in node.names], root
            elif isinstance(node, ast.ImportFrom):
                modules = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
                folder = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
            else:
                continue
            for module in modules:
                if parts := module.removeprefix(f"{package}." if package else "").strip("."):
                    stem = folder.joinpath(*parts.split("."))
                    yield from (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
