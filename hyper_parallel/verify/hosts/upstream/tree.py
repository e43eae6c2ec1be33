"""What a folder is, read from its files and without running any of them."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ...results.errors import UsageError

PACKAGE = "hyper_parallel"
DISPATCHER = "core.shard._op_dispatch"


@dataclass(frozen=True)
class Tree:
    #: The folder that holds the package.
    root: Path
    #: "march", "middle" or "late"; or "own", for a copy of this project's layer.
    generation: str
    #: Empty for an exported tree, and where git is not installed.
    commit: str = ""

    @property
    def package(self) -> Path:
        return self.root / PACKAGE

    def module(self, name: str) -> str:
        """The full name of ``dtensor``, ``layout``, ``device_mesh`` or ``placement_types``."""
        return f"{PACKAGE}.core.{name}" if self.generation == "march" else f"{PACKAGE}.core.dtensor.{name}"

    def described(self) -> str:
        kind = "this project's layer" if self.generation == "own" else f"{self.generation.title()} generation"
        return ", ".join(filter(None, (f"{PACKAGE} at {self.root}", self.commit, kind)))


def find_tree(path: str | os.PathLike[str]) -> Tree:
    """``path`` is the repository, or the package inside it."""
    try:
        folder = Path(path).expanduser().resolve()
        if not os.fspath(path) or not folder.is_dir():
            problem = "is not a folder" if folder.is_file() else "does not exist"
            raise UsageError(f"--host {path} {problem}; give the folder of a hyper-parallel checkout, or torch")
        inside = folder.name == PACKAGE and not (folder / PACKAGE / "__init__.py").is_file()
        root = folder.parent if inside else folder
        return Tree(root, _generation(root / PACKAGE, path), _commit(root))
    except (OSError, RuntimeError) as error:  # pathlib reports a loop of links as the second
        raise UsageError(f"--host {path} cannot be read: {error}") from error


def _generation(package: Path, given: object) -> str:
    dispatcher = f"{DISPATCHER.replace('.', '/')}.py"
    for needed in ("__init__.py", dispatcher):
        if not (package / needed).is_file():
            raise UsageError(f"--host {given} is no hyper-parallel checkout: it has no {PACKAGE}/{needed}")
    if (package / "core/dtensor/dtensor.py").is_file():
        if b"def overriding(" in (package / dispatcher).read_bytes():
            return "own"
        return "middle" if (package / "platform/platform.py").is_file() else "late"
    if all((package / "core" / name).is_file() for name in ("dtensor.py", "device_mesh.py", "placement_types.py")):
        return "march"
    raise UsageError(
        f"--host {given} is of no generation that is supported: its {PACKAGE}/core has neither dtensor/dtensor.py, "
        "nor dtensor.py beside device_mesh.py and placement_types.py, as trees have since March 2026"
    )


def _commit(root: Path) -> str:
    command = ["git", f"--git-dir={root / '.git'}", "rev-parse", "--short=7", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
