"""Runs a user's rule or kernel file. It is their own code, with their rights; it leaves the registry as it was."""

import ast
import copy
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from ..files.fingerprints import name_of
from ..files.sources import compiled
from ..hosts.host import Rule
from ..hosts.rules import DistributedOp, ops, scratch_registry
from ..results.errors import UsageError, failed_to_load
from ..specs.spec import declared_specs, specs_of

_serial = count()


@dataclass
class RuleClass:
    """A rule class that the file itself defines, and a name that the file registered it under."""

    cls: type
    registered_as: str | None


class UserFile:
    #: Syntax trees that stand in for files, in a process that replays a mutant.
    changed: ClassVar[dict[Path, ast.Module]] = {}

    def __init__(self, path: Path) -> None:
        self.path = path
        self._code = compiled(path)
        with declared_specs() as declared:
            self.namespace, self._registered = self._execute()
        self.specs = specs_of(self.namespace, declared, path)
        self.own_specs = specs_of({}, declared, path)

    def rule_classes(self) -> list[RuleClass]:
        """Imported classes are not the file's."""
        module = self.namespace["__name__"]
        found = [(type(rule), name) for name, rule in self._registered if type(rule).__module__ == module]
        for value in self.namespace.values():
            is_own_rule = isinstance(value, type) and issubclass(value, DistributedOp) and value.__module__ == module
            if is_own_rule and all(value is not cls for cls, _ in found):
                found.append((value, None))  # type: ignore[arg-type]
        return [RuleClass(cls, name) for cls, name in dict.fromkeys(found)]

    def imported_rules(self) -> dict[str, str]:
        """By operator, the imported classes that running the file registered. A library's own are left out."""
        classes = {name: type(rule) for name, rule in self._registered}
        return {
            name: cls.__name__
            for name, cls in classes.items()
            if cls.__module__ != self.namespace["__name__"] and not _is_of_a_library(cls)
        }

    def rule(self, chosen: RuleClass, operator: str) -> Rule:
        first = self._instance(chosen, operator, self.namespace, self._registered)

        def make() -> Any:
            """Run the file again, so that ranks share no module state and no class state."""
            try:
                with redirect_stdout(io.StringIO()):
                    return self._instance(chosen, operator, *self._execute())
            except UsageError:  # it can run only once in a process, as when it defines a torch.library operator
                return copy.copy(first)

        return Rule(f"{self.path}:{chosen.cls.__name__}", make, self.path)

    def _instance(
        self, chosen: RuleClass, operator: str, namespace: dict[str, Any], registered: list[tuple[str, Any]]
    ) -> Any:
        for name, rule in reversed(registered):
            if (name, type(rule).__qualname__) == (chosen.registered_as, chosen.cls.__qualname__):
                return rule
        cls = namespace.get(chosen.cls.__name__, chosen.cls)
        takes_name = cls.__init__.__code__.co_argcount > 1 or cls.__init__.__code__.co_flags & 0x04  # or *args
        with self._running():
            return cls(operator) if takes_name else cls()

    def _execute(self) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
        # Upstream's rules say "from .parallel_ops import ...", so the file runs as a module of that package.
        module = ModuleType(f"{ops.__name__}._user_file_{next(_serial)}")
        module.__package__, module.__file__ = ops.__name__, str(self.path)
        sys.modules[module.__name__] = module
        try:
            with self._running() as registered:
                tree = self.changed.get(self.path.resolve()) if self.changed else None
                exec(self._code if tree is None else compile(tree, str(self.path), "exec"), module.__dict__)
        finally:
            del sys.modules[module.__name__]
        return module.__dict__, registered

    @contextmanager
    def _running(self) -> Iterator[list[tuple[str, Any]]]:
        folder = str(self.path.resolve().parent)
        if folder not in sys.path:
            sys.path.append(folder)  # for its neighbours, which a function may import much later
        search_path = ops.__path__  # a checkout's may be a namespace's, from which nothing can be removed
        ops.__path__ = [*search_path, folder]
        known = set(vars(ops))
        try:
            with scratch_registry() as registered:
                yield registered
        except UsageError as error:
            raise UsageError(f"{self.path}: {error}") from error
        except (Exception, SystemExit) as error:
            raise failed_to_load(self.path, error) from error
        finally:
            ops.__path__ = search_path
            for neighbour in set(vars(ops)) - known:
                delattr(ops, neighbour)
                sys.modules.pop(f"{ops.__name__}.{neighbour}", None)


def _is_of_a_library(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    path = Path(name_of(Path(file)) if file else "")
    return path.is_absolute() or "site-packages" in path.parts
