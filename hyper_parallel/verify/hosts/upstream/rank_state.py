"""Gives each simulated rank its own copy of a package's state, as each process of a job has.

Upstream keeps meshes, groups, caches and its first rank in module globals and singletons, and a user's fork may keep
more. So nothing is listed by name: every namespace and container that the package's modules can reach is watched,
and at each switch of ranks, what one rank changed is put aside and what the next had changed is put back.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType, ModuleType
from typing import Any

#: One rank's state: each watched object that it changed, with the contents that it left there.
Changes = dict[int, tuple[Any, Any]]

_CONTAINERS = (dict, list, set, deque)
_NOT_STATE = ("__builtins__", "__annotations__", "__warningregistry__", "__all__", "__path__")


class RankStates:
    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."
        #: Each object, the live view of its contents, and its contents before any rank ran.
        self._watched: list[tuple[Any, Any, Any]] = []
        self._memoised: list[Any] = []
        self._current: Changes | None = None
        self._depth = 0

    def switch_to(self, changes: Changes | None) -> None:
        """Switch to the rank that owns ``changes``. A new rank's are empty; None is no rank."""
        if changes is self._current:
            return
        left = {} if self._current is None else self._current
        left.clear()
        for owner, view, original in self._watched:
            if _differs(view, original):
                left[id(owner)] = owner, view.copy()
                _refill(owner, original)
        for function in self._memoised:
            function.cache_clear()
        for owner, contents in (changes or {}).values():
            _refill(owner, contents)
        self._current = changes

    @contextmanager
    def shared(self) -> Iterator[None]:
        """What the block does, such as an import, it does for all ranks."""
        if self._depth:
            yield
            return
        rank, self._depth = self._current, 1
        self.switch_to(None)
        try:
            yield
        finally:
            self._depth = 0
            self._watch()
            self.switch_to(rank)

    def _watch(self) -> None:
        self._watched, self._memoised = [], []
        pending: list[Any] = [module for name, module in sys.modules.items() if name.startswith(self._prefix)]
        seen = {id(sys.modules)}
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if type(value) in (tuple, staticmethod, classmethod):
                pending += value if type(value) is tuple else [value.__func__]
            elif isinstance(value, _CONTAINERS):
                self._watched.append((value, value, value.copy()))
                pending += _values(value) if isinstance(value, dict) else value
            elif self._is_own(value):
                namespace = vars(value)
                # A package gains an attribute after each import of a submodule, and all ranks need that.
                if "__path__" not in namespace:
                    self._watched.append((value if isinstance(value, type) else namespace, namespace, dict(namespace)))
                pending += _values(namespace)
                if hasattr(type(value), "cache_clear"):
                    self._memoised.append(value)

    def _is_own(self, value: Any) -> bool:
        """One of the package's modules, classes, instances or memoised functions."""
        if isinstance(value, ModuleType):
            home = value.__name__
        elif isinstance(value, type) or hasattr(type(value), "cache_clear"):
            home = value.__module__
        else:
            home = type(value).__module__
        return str(home).startswith(self._prefix) and hasattr(value, "__dict__")


def _values(namespace: Mapping[Any, Any]) -> list[Any]:
    return [value for name, value in namespace.items() if not (type(name) is str and name in _NOT_STATE)]


def _differs(view: Any, original: Any) -> bool:
    """Equality looks at identity first, so unchanged contents cost little and run no code of the package."""
    try:
        return bool(view != original)
    except Exception:  # a value was replaced by one, such as a tensor, that has no plain equality
        return True


def _refill(owner: Any, contents: Any) -> None:
    if isinstance(owner, type):
        present: MappingProxyType[str, Any] = vars(owner)
        for name in present.keys() - contents.keys():
            delattr(owner, name)
        for name, value in contents.items():
            if name not in present or present[name] is not value:
                setattr(owner, name, value)
    elif type(owner) is dict:
        # Never emptied on the way: it may be the globals of code that is running.
        for key in owner.keys() - contents.keys():
            del owner[key]
        owner.update(contents)
    else:
        owner.clear()
        (owner.extend if isinstance(owner, list | deque) else owner.update)(contents)
