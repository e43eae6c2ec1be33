"""``--changed-since``: which targets a change can affect. A job asks it, and the gate asks it again."""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..files.fingerprints import PACKAGE
from ..files.git import git_paths, merge_base
from ..files.imports import imports_in, with_imports
from ..results.errors import UsageError
from .dependencies import Dependencies, Project

#: They choose the versions that everything runs on, or the gate's demands.
_ENVIRONMENT = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|\S*(requirements|constraints)\S*\.(txt|in)|\S+\.(lock|pth)|environment\.ya?ml"
    r"|(site|user)customize\.py|\.python-version"
)
_RULES = ("core", "shard", "ops")


class Change:
    """Of one git checkout against its merge base with a branch: committed, uncommitted and untracked."""

    def __init__(self, since: str, folder: Path, ignoring: Collection[Path]) -> None:
        self.root, self.base = merge_base(since, folder)
        # Without -M a rename is a deletion and an addition, and both count.
        differing = ("diff", "-z", "--name-only", "--no-renames", "--ignore-submodules=none", self.base, "--")
        untracked = git_paths("ls-files", "-z", "--others", "--exclude-standard", folder=self.root)
        environments = tuple(
            os.path.join(each.parent, "")
            for each in untracked
            if each.name == "pyvenv.cfg" and each.parent != self.root
        )
        untracked = [each for each in untracked if each not in ignoring and "__pycache__" not in each.parts]
        untracked = [each for each in untracked if not str(each).startswith(environments)]
        self.paths = [*git_paths(*differing, folder=self.root), *untracked]
        self.known = {*git_paths("ls-files", "-z", folder=self.root), *self.paths}
        self.project = Project(self.known)

    @cached_property
    def affects_all(self) -> bool:
        """A folder among the changes is a submodule, or a link to one."""
        return any(
            path.is_relative_to(PACKAGE)
            or _ENVIRONMENT.fullmatch(path.name)
            or path.is_dir()
            or path.is_symlink()
            or _lists_known_findings(path)
            for path in self.paths
        )

    def affects(self, file: Path) -> bool:
        """git says nothing of a file that it ignores, or that a link brings in from elsewhere."""
        found = self.project.dependencies_of([file])
        return not self.known.issuperset(found.files) or any(map(found.include, self.paths))


class Selection:
    """``checkout`` is the package of ``--host PATH``. ``base`` is the commit that a job found for ``since``."""

    def __init__(
        self, since: str, checkout: Path | None = None, base: str | None = None, ignoring: Collection[Path] = ()
    ) -> None:
        self._checkout = checkout
        self._changes = [Change(base or since, checkout or Path(), ignoring)]
        self.root, self.base = self._changes[0].root, self._changes[0].base
        if checkout is not None and not Path.cwd().is_relative_to(self.root):
            with suppress(UsageError):  # the user's own files are then all run
                self._changes.append(Change(since, Path(), {*ignoring, self.root}))

    def affects(self, files: Sequence[Path]) -> bool:
        """``files`` are those of one target. A built-in one has none."""
        if any(change.affects_all for change in self._changes) or self._changed_rules is None:
            return True
        for file in (each.resolve() for each in files):
            if self._checkout is not None and file.is_relative_to(self._checkout):
                affected = bool(self._changed_rules & {*self._with_helpers(file)})
            else:
                change = self._change_of(file)
                affected = change is None or change.affects(file) or self._builds_on_changed_rule(change, file)
            if affected:
                return True
        return False

    def dependencies_of(self, file: Path) -> Dependencies:
        change = self._change_of(file.resolve())
        return Dependencies(is_unbounded=True) if change is None else change.project.dependencies_of([file.resolve()])

    def _change_of(self, file: Path) -> Change | None:
        return next((change for change in self._changes if file in change.known), None)

    def _with_helpers(self, rule: Path) -> list[Path]:
        return with_imports(rule, ".".join(("hyper_parallel", *_RULES)))

    def _builds_on_changed_rule(self, change: Change, file: Path) -> bool:
        """A user's rule may derive from one of the checkout's."""
        code = [each for each in change.project.dependencies_of([file]).files if each.suffix == ".py"]
        words = {word for each in code for module, _ in imports_in(each) for word in module.split(".")}
        rules = self._checkout.joinpath(*_RULES).glob("*.py") if self._checkout and self._changed_rules else ()
        return any({*self._with_helpers(rule)} & (self._changed_rules or set()) for rule in rules if rule.stem in words)

    @cached_property
    def _changed_rules(self) -> set[Path] | None:
        """The checkout's rule files that have changed. None if anything has that its rules share."""
        package, change = self._checkout, self._changes[0]
        if package is None:
            return set()
        if package / "__init__.py" not in change.known:
            return None
        folder, extra = package.joinpath(*_RULES), os.environ.get("HYPER_PARALLEL_OPS_YAML_DIR")
        paths = [path for each in self._changes for path in each.paths if path.suffix.lower() != ".md"]
        if extra and not any(Path(extra).resolve() == file.parent for each in self._changes for file in each.known):
            return None
        inside = [
            path for path in paths if path.is_relative_to(package) or (extra and path.parent == Path(extra).resolve())
        ]
        rules = {
            path for path in inside if path.parent == folder and re.fullmatch(r"parallel_(?!ops)\w+\.py", path.name)
        }
        if set(inside) - rules or not all(path.is_file() for path in rules):
            return None
        # Whatever lies beside the package can be imported by it.
        beside = {
            path.relative_to(package.parent).parts[0].partition(".")[0]
            for path in paths
            if path.is_relative_to(package.parent) and path.suffix in (".py", ".so") and path not in inside
        }
        if rules or beside:
            shared = {rule.stem for rule in folder.glob("*.py") if rules & {*self._with_helpers(rule)}}
            for file in package.rglob("*.py"):
                is_rule = file.parent == folder and file.name != "__init__.py"
                if _imports_any(file, beside, set() if is_rule else shared):
                    return None
        return rules


def _imports_any(file: Path, packages: set[str], modules: set[str]) -> bool:
    """Most files need no parsing for that."""
    if not (packages | modules) & set(re.findall(r"\w+", file.read_text(errors="replace"))):
        return False
    named = [(module.split("."), start) for module, start in imports_in(file)]
    return any(modules.intersection(parts) or (start is None and parts[0] in packages) for parts, start in named)


def _lists_known_findings(path: Path) -> bool:
    """An entry that is taken out must fail again."""
    with suppress(OSError, ValueError, RecursionError):
        if path.suffix == ".json" and path.stat().st_size <= 4 << 20:
            content = json.loads(path.read_bytes())
            return isinstance(content, dict) and {"version", "findings"} <= content.keys()
    return False
