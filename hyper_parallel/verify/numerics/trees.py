"""Nested arguments and results. This is the verifier's only import of torch's pytree, which is private.

Users' code also returns dataclasses, namespaces and its own mappings and sequences, which pytree takes for leaves.
Registering them would change pytree for that code too, so they are opened here.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ...torch_versions import pytree


def plain(tree: Any, sort_keys: bool = False) -> Any:
    """The same leaves, in nothing but lists and dicts."""
    if (items := _items(tree)) is None:
        return tree
    if sort_keys and isinstance(tree, Mapping):
        items = {key: tree[key] for key in sorted(tree)}
    return pytree.tree_map(lambda each: plain(each, sort_keys), items, is_leaf=lambda each: each is not items)


def leaves(tree: Any, keep: type = Tensor) -> list[Any]:
    """In order. None is a leaf, and so is a dataclass of the type ``keep``."""
    if isinstance(tree, Tensor):
        return [tree]
    found = []
    for leaf in pytree.tree_leaves(tree):
        found += [leaf] if isinstance(leaf, keep) or (items := _items(leaf)) is None else leaves(items, keep)
    return found


def named_leaves(tree: Any, root: str = "output") -> dict[str, Any]:
    """By path, as ``output['kv'][1]``."""
    return {root + pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(plain(tree))}


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Containers keep their types, but for a user's own mapping or sequence of tensors: a dict or a list."""

    def changed(leaf: Any) -> Any:
        if (items := _items(leaf)) is None or not tensors(items):
            return change(leaf)
        items = map_leaves(change, items)
        if isinstance(leaf, Mapping | tuple | list):
            return items
        record = copy.copy(leaf)
        for name, value in items.items():
            object.__setattr__(record, name, value)  # it may be frozen
        return record

    return pytree.tree_map(changed, tree)


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def with_tensors(tree: Any, replacements: Sequence[Any]) -> Any:
    """With these in place of ``tensors(tree)``."""
    supply = iter(replacements)
    return map_tensors(lambda _: next(supply), tree)


def operands(tree: Any) -> list[Tensor]:
    """The tensors that a dispatcher sees. To it a dataclass is a handle, such as the routing of a dispatch."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_operands(tree: Any, replacements: Sequence[Any]) -> Any:
    supply = iter(replacements)
    return pytree.tree_map_only(Tensor, lambda _: next(supply), tree)


def _items(node: Any) -> dict[Any, Any] | list[Any] | None:
    """What a container holds, as a new dict or list. None for a leaf."""
    if isinstance(node, Tensor):
        return None
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return list(node)
    if is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in fields(node)}
    return dict(vars(node)) if isinstance(node, SimpleNamespace) else None
