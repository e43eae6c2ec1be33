"""Runs just the statements of a document that a name needs. This happens on a rank.

Each block is a module of its own, so a call and a reference that share a name cannot replace each other.
"""

import builtins
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from ...results.errors import one_line
from .phrases import CannotRun
from .statements import Script, Statement, compiled
from .vocabulary import USUAL_MODULES


class Scopes:
    def __init__(self, scripts: Sequence[Script], filename: str) -> None:
        self._scripts, self._filename = scripts, filename
        self._namespaces: dict[Script, dict[str, Any]] = {}
        self._started: set[int] = set()
        self._asked: set[tuple[Script, str]] = set()

    def namespace(self, script: Script) -> dict[str, Any]:
        if script not in self._namespaces:
            module = ModuleType(f"_case_document_{len(self._namespaces)}")
            sys.modules[module.__name__] = module  # dataclasses look it up
            self._namespaces[script] = module.__dict__
        return self._namespaces[script]

    def provide(self, script: Script, names: Iterable[str], without: Sequence[Statement] = ()) -> list[str]:
        """Define ``names`` in the script's namespace, and list those that nothing defines."""
        names = sorted(names)
        skipped = {id(each) for each in without}
        usable = [each for each in script.statements if id(each) not in skipped]
        imported = {name for each in usable if each.is_import for name in each.binds} | set(USUAL_MODULES)
        wanted, needed = set(names), {}
        while new := [
            each for each in usable if id(each) not in needed and wanted & (each.binds | (each.changes - imported))
        ]:
            needed.update({id(each): each for each in new})
            wanted.update(*(each.reads for each in new))
        namespace = self.namespace(script)
        for name in sorted(wanted - set(namespace)):
            first = next((each for each in usable if name in each.binds), None)
            if first is None or (name in first.reads and not first.is_definition):
                self._borrow(script, name)
        if any(name not in namespace and not hasattr(builtins, name) for name in wanted - _bound(needed.values())):
            needed.update({id(each): each for each in usable if each.text.endswith("import *")})
        for each in usable:
            if id(each) in needed:
                self._run(script, each)
        return [name for name in names if name not in namespace and not hasattr(builtins, name)]

    def register_operators(self) -> None:
        """``torch.ops`` is filled by side effects, which no name leads to. One that fails shows when it is missed."""
        for script in self._scripts:
            for each in script.statements:
                if each.is_import or "torch.library" in each.text or "load_library(" in each.text:
                    with suppress(CannotRun):
                        self.provide(script, each.reads | each.binds)
                        self._run(script, each)
        with suppress(Exception):
            importlib.import_module("ascend_kernel")  # the package that an AscendC operator project builds

    def import_module(self, script: Script, name: str) -> bool:
        """Whether ``name`` is that of a module."""
        if name not in USUAL_MODULES and importlib.util.find_spec(name) is None:
            return False
        try:
            module = importlib.import_module(USUAL_MODULES.get(name, name))
        except Exception as error:
            raise CannotRun("absent", error=one_line(error)) from error
        self.namespace(script)[name] = module.dataclass if name == "dataclass" else module
        return True

    def _borrow(self, script: Script, name: str) -> None:
        """From the nearest block that defines it, earlier ones first. Usage examples lend no data."""
        line = script.block.line
        others = sorted(self._scripts, key=lambda other: (other.block.line > line, abs(other.block.line - line)))
        for other in (script, *others):
            for broken in other.broken:
                if broken.name == name and (broken.is_function or other is script or name.isupper()):
                    raise CannotRun("syntax", line=broken.line, error=broken.message)
            lends = [each for each in other.statements if name in each.binds and other is not script]
            if any(each.is_definition or each.is_import or _is_constant(name, other) for each in lends):
                if name not in self.namespace(other) and (other, name) not in self._asked:
                    self._asked.add((other, name))  # two blocks may need each other
                    try:
                        self.provide(other, [name])
                    finally:
                        self._asked.remove((other, name))
                if name in self.namespace(other):
                    self.namespace(script)[name] = self.namespace(other)[name]
                    return
        if name in USUAL_MODULES:
            self.import_module(script, name)

    def _run(self, script: Script, statement: Statement) -> None:
        if id(statement) in self._started:
            return
        self._started.add(id(statement))
        torch.manual_seed(statement.line)  # a random weight is the same after a rank is restarted
        try:
            exec(compiled(statement.node, self._filename), self.namespace(script))
        except (Exception, SystemExit) as error:
            self._started.remove(id(statement))
            raise CannotRun("statement", line=statement.line, error=one_line(error)) from error


def _is_constant(name: str, script: Script) -> bool:
    """``EPS`` is lent by any block. The ``weight`` of an example would be a guess at an input."""
    return (name.isupper() and len(name) > 1) or not (script.block.is_usage or name == "x")


def _bound(statements: Iterable[Statement]) -> set[str]:
    return {name for each in statements for name in each.binds}
