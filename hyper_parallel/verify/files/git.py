"""Questions to git. It is only ever read."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..results.errors import UsageError


def git(*words: str | Path, folder: Path = Path(), given: bytes = b"") -> bytes:
    """Raises OSError where there is no git, and CalledProcessError where it refuses."""
    command = ["git", "-c", "core.quotePath=false", "--no-optional-locks", *map(str, words)]
    return subprocess.run(command, cwd=folder, input=given, capture_output=True, check=True).stdout


def git_paths(*words: str | Path, folder: Path = Path(), given: bytes = b"") -> list[Path]:
    """The paths that a command with ``-z`` prints, from ``folder``."""
    return [folder / name for name in os.fsdecode(git(*words, folder=folder, given=given)).split("\0") if name]


def merge_base(branch: str, folder: Path = Path()) -> tuple[Path, str]:
    """The root of the checkout, and the last commit that it shares with ``branch``."""
    problem = f"the changes against {branch or repr(branch)} cannot be found"
    try:
        root = Path(os.fsdecode(git("rev-parse", "--show-toplevel", folder=folder)).rstrip("\n"))
    except OSError as error:
        raise UsageError(f"{problem} without git: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise UsageError(f"{problem}: {folder.resolve()} is in no git checkout ({_said(error)})") from error
    try:
        return root.resolve(), git("merge-base", "--", branch, "HEAD", folder=root).decode().strip()
    except subprocess.CalledProcessError as error:
        why = _said(error) or "the histories have no commit in common"
        raise UsageError(f"{problem} in {root}: {why}. Fetch it, and not shallowly") from error


def tracked(paths: Sequence[Path]) -> set[Path]:
    """Those of these that git tracks here."""
    return set(paths) & set(_if_git("ls-files", "-z", "--", ":/")) if paths else set()


def ignored(paths: Sequence[Path]) -> set[Path]:
    """Those of these that git ignores here. They need not exist."""
    return {path for path in paths if _if_git("check-ignore", "-z", "--stdin", given=os.fsencode(path))}


def tracked_tests() -> list[Path]:
    """None outside a git checkout. A file that git does not track may be absent from another job's."""
    names = [f":(top,glob)**/{name}" for name in ("test_*.py", "*_test.py", "conftest.py")]
    return [path.resolve() for path in _if_git("ls-files", "-z", "--", *names) if path.is_file()]


def _if_git(*words: str, given: bytes = b"") -> list[Path]:
    try:
        return [Path(os.path.abspath(path)) for path in git_paths(*words, given=given)]
    except (OSError, subprocess.CalledProcessError):
        return []


def _said(error: subprocess.CalledProcessError) -> str:
    return os.fsdecode(error.stderr).strip().partition("\n")[0]
