"""In a rank: names for modules and parameters that both runs share, and the user's lines."""

import linecache
import sys
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from .records import Place

#: Under these names DDP, FSDP, checkpointing and the compiler hold the module that they wrap.
_WRAPPED = {"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[3])


class Names:
    """A *tree* is a module that no other holds. The first has no prefix."""

    def __init__(self) -> None:
        self._parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        #: By prefix.
        self.trees: dict[str, nn.Module] = {}
        self.places: dict[str, Place] = {}
        self._labels: dict[str, str] = {}
        nn.modules.module.register_module_module_registration_hook(self._note_parent)

    def of(self, module: nn.Module) -> str:
        if module not in self._names:
            self._name_tree(module)
        return self._names[module]

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Looked up anew, since FSDP puts others in their place."""
        for prefix, tree in self.trees.items():
            for path, parameter in tree.named_parameters():
                name = _joined(prefix, path)
                if name not in self.places:
                    self.places[name] = Place(_joined(self._labels[prefix], path))
                yield name, parameter

    def _note_parent(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None:
            self._parents[child] = weakref.ref(parent)

    def _name_tree(self, module: nn.Module) -> None:
        tree, seen = module, {module}
        while (parent := self._parents.get(tree, lambda: None)()) is not None and parent not in seen:
            if tree not in parent.children():
                break
            seen.add(tree := parent)
        known = next((prefix for prefix, own in self.trees.items() if own in tree.modules()), None)
        has_parameters = next(tree.parameters(), None) is not None
        prefix = f"#{len(self.trees)}" * bool(self.trees) if has_parameters else f"#{type(tree).__name__}"
        prefix = prefix if known is None else known
        if has_parameters:
            self.trees[prefix] = tree
        is_leaf = next(tree.children(), None) is None
        label = self._labels[prefix] = _variable(tree) if prefix or is_leaf else ""
        for path, own in tree.named_modules():
            name = self._names[own] = _joined(prefix, path)
            self.places[name] = Place(_joined(label, path) or _variable(tree), kind=type(own).__name__)


def _joined(prefix: str, path: str) -> str:
    return ".".join(word for word in (prefix, *path.split(".")) if word and word not in _WRAPPED)


def _users_frames() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES))


def _variable(module: nn.Module) -> str:
    scopes = (scope for frame in _users_frames() for scope in (frame.f_locals, frame.f_globals))
    names = (name for scope in scopes for name, value in scope.items() if value is module and name != "self")
    return next(names, type(module).__name__)


def current_line(module: nn.Module | None = None) -> str:
    """In the module's own ``forward``, if the user wrote it; or else the user's innermost."""
    frames, code = list(_users_frames()), getattr(getattr(type(module), "forward", None), "__code__", None)
    frame = next((each for each in frames if each.f_code is code), next(iter(frames), None))
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}: {linecache.getline(file, line).strip()}"
