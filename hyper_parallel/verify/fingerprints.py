"""Which files a verdict rests on, and their digests, so that a report on older code can be told from a current one."""

import glob
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .references import imports_in, path_patterns_in

PACKAGE = Path(__file__).resolve().parent.parent
#: The package's own entry among a report's sources.
PACKAGE_NAME = "hyper_parallel/"


def name_of(path: Path) -> str:
    """As another machine with the same checkout would find it."""
    path = path.resolve()
    if path.is_relative_to(PACKAGE):
        return PACKAGE_NAME + path.relative_to(PACKAGE).as_posix()
    name = (Path(os.path.relpath(path)) if path.is_relative_to(_project()) else path).as_posix()
    return f"./{name}" if name.startswith(PACKAGE_NAME) else name  # a checkout's file is not the package's


def names_of(given: Iterable[object]) -> list[str]:
    """Of those among a command's targets that are files."""
    paths = (Path(each) for each in given if isinstance(each, str | os.PathLike) and os.path.isfile(each))
    return list(dict.fromkeys(map(name_of, paths)))


def _project() -> Path:
    """The git checkout in which the command runs, or else its folder."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if os.path.exists(folder / ".git")), here)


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


def digest_of_data(path: Path) -> str | None:
    """Of a file's very bytes, however many. None if it is gone, or is a pipe."""
    summary = hashlib.sha256()
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            summary.update(block)
    return summary.hexdigest()


def _code_in(folder: Path) -> list[Path]:
    """A checkout's YAML files choose the rule of each operator."""
    return sorted(file for file in folder.rglob("*.[py]*") if file.suffix in (".py", ".yaml", ".yml"))


def fingerprints(paths: Iterable[str | os.PathLike[str]] = (), folders: Iterable[str | Path] = ()) -> dict[str, str]:
    """Of the package, of these files and what they may load of the project, and of these folders."""
    files = list(dict.fromkeys(own for path in map(Path, paths) if path.is_file() for own in with_imports(path)))
    for file in files:
        for named in _files_named_in(file):
            files += [] if named in files else [own for own in with_imports(named) if own not in files]
    digests = {PACKAGE_NAME: digest(PACKAGE), **{name_of(file): digest(file) for file in (*files, *map(Path, folders))}}
    return {name: value for name, value in digests.items() if value is not None}


def _files_named_in(file: Path) -> Iterator[Path]:
    """A path may start at the file's folder, at one above it, or where imports do."""
    project, patterns = _project(), sorted(path_patterns_in(file))
    above = [folder for folder in file.parents if folder.is_relative_to(project)]
    for folder in dict.fromkeys([file.parent, *above, *project_roots()]) if patterns else ():
        for name in (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder))):
            path = (folder / name).resolve()
            is_ours = path.is_relative_to(project) or path.is_relative_to(file.parent)
            if is_ours and path.is_file() and not path.is_relative_to(PACKAGE):
                yield path


def with_imports(path: Path) -> list[Path]:
    """A file, its neighbours, and what they import from elsewhere in the project."""
    return with_neighbours(path, roots=project_roots())


def project_roots() -> list[Path]:
    """The folders from which the project's own modules may be imported."""
    project, standard = _project(), Path(sysconfig.get_path("stdlib")).resolve()
    return [
        folder
        for folder in dict.fromkeys([Path.cwd(), project, *(Path(entry).resolve() for entry in sys.path)])
        if folder.is_relative_to(project)
        and not (folder.is_relative_to(standard) or {"site-packages", "dist-packages"} & set(folder.parts))
    ]


def with_neighbours(path: Path, package: str = "", roots: Sequence[Path] = ()) -> list[Path]:
    """A file, and those in its folder or below that it imports, directly or not. ``package`` is the folder's name."""
    found = [path.resolve()]
    for file in found:
        for module, folder in imports_in(file):
            name = module.removeprefix(f"{package}." if package else "")
            found += [
                each
                for each in module_files(name, [folder] if folder else [found[0].parent, *roots])
                if each not in found
            ]
    return found


def module_files(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing it may run. The layer is left out: it has one digest, as a whole."""
    parts = list(filter(None, module.split(".")))
    for root in dict.fromkeys(roots) if parts[:1] != [PACKAGE_NAME.rstrip("/")] else ():
        for stem in (root.joinpath(*parts[: end + 1]) for end in range(len(parts))):
            yield from filter(os.path.isfile, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))
