"""What git knows: the lines of Python that a change adds, committed or not, and which files are the tests."""

import os
import subprocess
import tempfile
from collections.abc import Container
from pathlib import Path

from diff_cover.diff_reporter import GitDiffReporter  # type: ignore[import-untyped]
from diff_cover.git_diff import GitDiffFileTool  # type: ignore[import-untyped]

from ..errors import UsageError

#: So that neither the user's git settings nor a checkout's line ends change the answer.
_PLAIN = "--no-color --no-ext-diff --no-textconv --text --src-prefix=a/ --dst-prefix=b/ --ignore-cr-at-eol -M -U0"
_EVERY_LINE = range(1 << 30)
_TESTS = [f":(top,glob)**/{name}" for name in ("test_*.py", "*_test.py", "conftest.py")]


def changed_lines(branch: str) -> dict[Path, Container[int]]:
    """Against the merge base with ``branch``."""

    def git(*words: str) -> bytes:
        try:
            done = subprocess.run(["git", "-c", "core.quotePath=false", *words], capture_output=True)
        except OSError as error:
            raise UsageError(f"the changes against {branch} cannot be found without git: {error.strerror}") from error
        if done.returncode:
            why = os.fsdecode(done.stderr).strip().partition("\n")[0] or "the histories have no commit in common"
            raise UsageError(f"the changes against {branch} cannot be found: {why}. Fetch it, and not shallowly")
        return done.stdout

    base = os.fsdecode(git("merge-base", "--", branch, "HEAD")).strip()
    root = Path(os.fsdecode(git("rev-parse", "--show-toplevel")).rstrip("\n"))
    patch = git("-C", str(root), "diff", *_PLAIN.split(), "--inter-hunk-context=0", base, "--", "*.py")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "patch").write_text(patch.decode(errors="replace").replace("\r", ""), encoding="utf-8")
        diff = GitDiffReporter(git_diff=GitDiffFileTool(str(Path(folder, "patch"))))
        lines: dict[str, Container[int]] = {name: set(diff.lines_changed(name)) for name in diff.src_paths_changed()}
    untracked = git("-C", str(root), "ls-files", "-z", "--others", "--exclude-standard", "--", "*.py")
    lines |= dict.fromkeys(filter(None, os.fsdecode(untracked).split("\0")), _EVERY_LINE)
    return {(root / name).resolve(): own for name, own in lines.items()}


def tracked_tests() -> list[Path]:
    """None outside a git checkout. A file that git does not track may be absent from another job's."""
    try:
        listed = subprocess.run(["git", "ls-files", "-z", "--", *_TESTS], capture_output=True).stdout
    except OSError:
        return []
    return [Path(name).resolve() for name in os.fsdecode(listed).split("\0") if os.path.isfile(name)]
