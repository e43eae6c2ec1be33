"""The lines of Python that a change adds, committed or not."""

import tempfile
from collections.abc import Container
from pathlib import Path

from diff_cover.diff_reporter import GitDiffReporter  # type: ignore[import-untyped]
from diff_cover.git_diff import GitDiffFileTool  # type: ignore[import-untyped]

from ..files.git import git, git_paths, merge_base

#: So that neither the user's git settings nor a checkout's line ends change the answer.
_PLAIN = "--no-color --no-ext-diff --no-textconv --text --src-prefix=a/ --dst-prefix=b/ --ignore-cr-at-eol -M -U0"
_EVERY_LINE = range(1 << 30)


def changed_lines(branch: str) -> dict[Path, Container[int]]:
    """Against the merge base with ``branch``."""
    root, base = merge_base(branch)
    patch = git("diff", *_PLAIN.split(), "--inter-hunk-context=0", base, "--", "*.py", folder=root)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "patch").write_text(patch.decode(errors="replace").replace("\r", ""), encoding="utf-8")
        diff = GitDiffReporter(git_diff=GitDiffFileTool(str(Path(folder, "patch"))))
        lines: dict[str, Container[int]] = {name: set(diff.lines_changed(name)) for name in diff.src_paths_changed()}
    untracked = git_paths("ls-files", "-z", "--others", "--exclude-standard", "--", "*.py", folder=root)
    lines |= dict.fromkeys(map(str, untracked), _EVERY_LINE)
    return {(root / name).resolve(): own for name, own in lines.items()}
