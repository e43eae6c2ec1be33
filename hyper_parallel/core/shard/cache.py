"""The dispatcher's memory of what rules answered, kept for each mesh and so for each rank."""

from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout

#: Entries for one mesh. A program that passes ever-new scalars must not grow without bound.
MAX_ENTRIES = 1 << 16


class Frozen(tuple[Any, ...]):
    """A cache value that is a faithful key already."""

    __slots__ = ()


_ATOMS = {str, int, type(None), Frozen}


class Uncacheable(Exception):
    """A value that cannot be compared safely, such as a tensor. The rule is then asked on every call."""


def freeze(values: Iterable[Any], tensors_by_shape: bool = False) -> tuple[Hashable, ...]:
    """A key that tells apart whatever a rule could: 1, 1.0 and True differ, and so do lists and tuples."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Layout:
            key.append((value._tensor_map, *value._partial, value.tensor_shape))
        elif kind in _ATOMS:
            key.append(value)
        elif kind is tuple or kind is list:
            key.append((kind, freeze(value, tensors_by_shape)))
        elif kind is dict:
            key.append((kind, *value, freeze(value.values(), tensors_by_shape)))
        elif kind is slice:
            key.append((kind, freeze((value.start, value.stop, value.step), tensors_by_shape)))
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            if not tensors_by_shape:
                raise Uncacheable
            key.append((isinstance(value, DTensorBase), tuple(value.shape), value.dtype))
        elif kind.__hash__ is None:
            raise Uncacheable
        else:
            key.append((kind, value))
    return tuple(key)


def remember(store: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(store) >= MAX_ENTRIES:
        store.clear()
    store[key] = value


class LayoutCacheManager:
    """Knows every mesh that has cached something, so that all can be cleared."""

    _instance: "LayoutCacheManager"

    def __init__(self) -> None:
        self._meshes: WeakValueDictionary[int, DeviceMesh] = WeakValueDictionary()

    @classmethod
    def get_instance(cls) -> "LayoutCacheManager":
        return cls._instance

    def store(self, mesh: DeviceMesh, key: Hashable, plan: Any) -> None:
        self._meshes[id(mesh)] = mesh
        remember(mesh.dispatch_cache, key, plan)

    def clear_cache(self) -> None:
        for mesh in list(self._meshes.values()):
            mesh.dispatch_cache.clear()


LayoutCacheManager._instance = LayoutCacheManager()
