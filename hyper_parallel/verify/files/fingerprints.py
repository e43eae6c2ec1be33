"""The names and digests of the files that a verdict rests on, which show when a report is stale."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2]
TEMPLATES = PACKAGE / "verify" / "templates"
#: With what is installed beside it.
OURS = (PACKAGE, PACKAGE.with_name("_hp_verify"), PACKAGE.with_name("operator_api.py"))
#: The package's own entry among a report's sources.
PACKAGE_NAME = "hyper_parallel/"
#: In place of the digest of a file that changed between two reads.
SEVERAL_VERSIONS = "several versions"

#: What the digest of a folder covers. A checkout's YAML files choose the rule of each operator.
CODE_SUFFIXES = (".py", ".yaml", ".yml")

_BLOCK = 1 << 20


def name_of(path: Path, follow: bool = True) -> str:
    """As another machine with the same checkout would find it. Without ``follow``, a link keeps its own name."""
    path = path.resolve() if follow else Path(os.path.abspath(path))
    if path.is_relative_to(PACKAGE):
        return PACKAGE_NAME + path.relative_to(PACKAGE).as_posix()
    name = (Path(os.path.relpath(path)) if path.is_relative_to(project()) else path).as_posix()
    return f"./{name}" if name.startswith(PACKAGE_NAME) else name  # a checkout's file is not the package's


def names_of(given: Iterable[object]) -> list[str]:
    """Of those among a command's targets that are files."""
    paths = (Path(each) for each in given if isinstance(each, str | os.PathLike) and os.path.isfile(each))
    return list(dict.fromkeys(map(name_of, paths)))


def project() -> Path:
    """The git checkout in which the command runs, or else its folder."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if os.path.exists(folder / ".git")), here)


def library_folders() -> tuple[str, ...]:
    """What the paths of installed code begin with. A virtual environment may lie within the project."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    folders += [each for each in (sys.prefix, sys.base_prefix) if not Path.cwd().is_relative_to(Path(each).resolve())]
    folders += ["/proc", "/sys", "/dev/pts", *map(str, OURS[:2])]
    both = [os.path.join(own, "") for each in folders for own in (each, os.path.realpath(each))]
    return (*dict.fromkeys(both), str(OURS[2]))


def path_of(name: str) -> Path:
    return PACKAGE / name.removeprefix(PACKAGE_NAME) if name.startswith(PACKAGE_NAME) else Path(name)


def digest(path: Path) -> str | None:
    """Of a file, or of a folder's Python and YAML files, whatever the line ends of text. None if it is gone."""
    summary = hashlib.sha256()
    try:
        if path.is_file():
            with path.open("rb") as opened:
                if b"\0" in opened.read(_BLOCK) or path.stat().st_size > 16 * _BLOCK:
                    return digest_of_data(path)
        for file in _code_in(path) if path.is_dir() else [path] if path.is_file() else []:
            summary.update(file.relative_to(path).as_posix().encode() + file.read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return None
    return summary.hexdigest() if path.exists() else None


def digest_of_data(path: Path) -> str | None:
    """Of a file's very bytes, however many. None if it is gone, or is a pipe."""
    summary = hashlib.sha256()
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            summary.update(block)
    return summary.hexdigest()


def _code_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*.[py]*") if file.suffix in CODE_SUFFIXES)


def fingerprints(paths: Iterable[str | os.PathLike[str]] = ()) -> dict[str, str]:
    """Of the package, and of these files and folders, as they are now."""
    digests = {PACKAGE_NAME: digest(PACKAGE), **{name_of(path): digest(path) for path in map(Path, paths)}}
    return {name: value for name, value in digests.items() if value is not None}
