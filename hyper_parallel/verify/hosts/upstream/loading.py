"""Imports a checkout under its own name, in a process where the verifier goes by another."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ...results.errors import UsageError, one_line
from .rank_state import RankStates
from .tree import DISPATCHER, PACKAGE, Tree

_VERIFIER = __name__.removesuffix(".hosts.upstream.loading")
#: What users' files import from the verifier.
_FOR_USERS = ("", ".specs")


class Checkout:
    """The loaded tree. There can be one in a process."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.states = tree, RankStates(PACKAGE)
        os.environ["HYPER_PARALLEL_PLATFORM"] = "torch"
        sys.path.append(str(tree.root))  # for whatever lies beside the package
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]  # a start-up file imported the installed one
        sys.meta_path.insert(0, _Finder(tree, self.states))
        try:
            with self.states.shared():
                self._import()
        except (Exception, SystemExit) as error:
            raise UsageError(f"the checkout at {tree.root} cannot be imported: {self._cause(error)}") from error
        if not self.rules:
            raise UsageError(f"the checkout at {tree.root} registers no layout rule")
        for name in _FOR_USERS:
            sys.modules[f"{PACKAGE}.verify{name}"] = import_module(_VERIFIER + name)

    def _import(self) -> None:
        import_module(PACKAGE)
        self.dtensor, self.placements, self.meshes = (
            import_module(self.tree.module(name)) for name in ("dtensor", "placement_types", "device_mesh")
        )
        dispatch = import_module(f"{PACKAGE}.{DISPATCHER}")
        self.dispatcher = dispatch._OP_DISPATCHER
        self.cache = dispatch.LayoutCacheManager.get_instance()
        register = import_module(f"{PACKAGE}.core.shard.ops.parallel_ops_register")
        self.rules: dict[str, Any] = register._DISTRIBUTED_OPS
        # The loader of rule files needs this of a layer, and upstream lacks it.
        vars(register).setdefault("scratch_registry", self._scratch_registry)

    def source_of(self, name: str) -> Path | None:
        """The file that defines the class of this operator's rule."""
        module = sys.modules.get(type(self.rules[name]).__module__) if name in self.rules else None
        return Path(module.__file__) if module is not None and module.__file__ else None

    def described(self, name: str) -> str:
        """Many names share one class, and so its faults."""
        place = str(self.source_of(name)).removeprefix(f"{self.tree.root}{os.sep}")
        return f"{type(self.rules[name]).__name__}, in {place}"

    @contextmanager
    def _scratch_registry(self) -> Iterator[list[tuple[str, Any]]]:
        before = dict(self.rules)
        added: list[tuple[str, Any]] = []
        try:
            yield added
        finally:
            added += [(name, rule) for name, rule in self.rules.items() if before.get(name) is not rule]
            self.rules.clear()
            self.rules.update(before)

    def _cause(self, error: BaseException) -> str:
        if isinstance(error, SyntaxError):
            return f"{error.filename}, line {error.lineno}: syntax error: {error.msg}"
        frames = traceback.extract_tb(error.__traceback__)
        inside = [frame for frame in frames if frame.filename.startswith(f"{self.tree.package}{os.sep}")]
        place = f"{inside[-1].filename}, line {inside[-1].lineno}: " if inside else ""
        missing = isinstance(error, ModuleNotFoundError) and not (error.name or PACKAGE).startswith(PACKAGE)
        return place + one_line(error) + "; install what it needs beside hp-verify" * missing


class _Finder:
    """Comes before any installed package of the same name. A module that a rank imports late is every rank's."""

    def __init__(self, tree: Tree, states: RankStates) -> None:
        self._tree, self._states = tree, states

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE:
            return None
        spec = PathFinder.find_spec(name, [str(self._tree.root)] if path is None else path)
        if spec is None:  # or the finder of an editable install would supply ours
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._states)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, states: RankStates) -> None:
        super().__init__(name, path)
        self._states = states

    def get_code(self, fullname: str) -> Any:
        """From the source: bytecode is never written there, and any that lies there may be stale."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        with self._states.shared():
            super().exec_module(module)
