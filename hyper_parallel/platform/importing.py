"""Acts on a module if and when the program imports it, for modules that take seconds to load and are seldom used."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class _Watcher(MetaPathFinder):
    """It finds nothing itself: the other finders do, and their loader is then followed by the actions."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}

    def find_spec(self, fullname: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(fullname, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader = _Followed(spec.loader, self.actions[fullname])
        return spec


class _Followed:
    def __init__(self, loader: Any, actions: list[Action]) -> None:
        self._loader, self._actions = loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            action(module)


_WATCHER = _Watcher()


def when_imported(name: str, action: Action) -> None:
    """Call ``action`` with the module: now if it is loaded, or else before anyone gets it from an import."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _WATCHER.actions.setdefault(name, []).append(action)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
