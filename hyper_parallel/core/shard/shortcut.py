"""A repeated call's way past the five steps, for rules whose answer depends only on what a ``Signature`` holds.

It makes no decision of its own: it repeats what the full path did for the same signatures. A tensor that it returns
builds its ``Layout`` only if someone asks.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, Signature, map_dtensors
from hyper_parallel.core.shard.cache import remember

_ATOMS = {int, str, type(None), type(...)}
_PLAIN = DTensorBase._wrappers


class Shortcut(NamedTuple):
    kernel: Callable[..., Any]
    #: None where the call returns its first argument.
    result: Signature | None
    #: Where the DTensors are among the positional arguments; None if some are elsewhere.
    places: tuple[int, ...] | None
    #: Whether the layout of each gradient is known now, so that the framework alone can record the call.
    has_plain_backward: bool


def take(rule: Any, operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """The result, or None if there is no shortcut."""
    key, tensors = [rule, operator, tuple(kwargs)], []  # type: ignore[var-annotated]
    if not (_read((*args, *kwargs.values()) if kwargs else args, key, tensors) and tensors):
        return None
    first = tensors[0]
    known = first._signature.mesh.dispatch_cache.get(tuple(key))
    if known is None:
        return None
    kernel, signature, places, has_plain_backward = known
    parts = first._parts_to_call(tensors, has_plain_backward)
    if parts is None:
        return None
    if places is None:
        supply = iter(parts)
        given, kwargs = map_dtensors(lambda _: next(supply), (args, kwargs))
    elif len(places) == len(args):
        given = parts
    else:
        given = list(args)
        for place, part in zip(places, parts):
            given[place] = part
    local = kernel(*given, **kwargs)
    return first if signature is None else first._wrap_signed(local, signature)


def record(
    rule: Any, operator: Any, args: Args, kwargs: Kwargs, kernel: Callable[..., Any], result: Any, is_recordable: bool
) -> None:
    key, tensors = [rule, operator, tuple(kwargs)], []  # type: ignore[var-annotated]
    if isinstance(result, DTensorBase) and _read((*args, *kwargs.values()), key, tensors):
        places = tuple(place for place, value in enumerate(args) if isinstance(value, DTensorBase))
        mesh, sharding = result.device_mesh, result._layout.sharding
        # On an axis that replicates the result, its gradient may come whole or in pieces.
        is_known = not any(size > 1 and sharding.is_replicated_on(axis) for axis, size in enumerate(mesh.mesh_shape))
        only_sums = all(kind in (None, "sum") for each in (*tensors, result) for kind in each._layout._partial)
        in_place = result is tensors[0]
        is_plain = is_known and only_sums and is_recordable and not in_place
        entry = Shortcut(
            kernel, None if in_place else _signed(result), places if len(places) == len(tensors) else None, is_plain
        )
        remember(mesh.dispatch_cache, tuple(key), entry)


def _read(values: Iterable[Any], key: list[Any], tensors: list[Any]) -> bool:
    """Adds to the key all that a rule could tell apart. False if there is a value that it cannot hold."""
    for value in values:
        kind = type(value)
        if kind in _ATOMS:
            key.append(value)
        elif isinstance(value, DTensorBase):
            signature, layout = value._signature, value.__dict__.get("_layout")
            if signature is None or (  # someone may have changed it
                layout is not None
                and (layout._tensor_map is not signature.tensor_map or layout._partial != signature.partial)
            ):
                if value._copy_of is not None or value._weight is not None:
                    return False
                signature = _signed(value)
            key.append(signature)
            tensors.append(value)
        elif kind is float and getattr(key[0], "_numbers", False):  # a learning rate that changes costs no miss
            key.append((kind, value > 0, value < 0, value - value == 0))
        elif kind is tuple or kind is list:
            key.append((kind, len(value)))
            if not _read(value, key, tensors):
                return False
        elif kind is slice:
            key.append(kind)
            if not _read((value.start, value.stop, value.step), key, tensors):
                return False
        elif kind in _PLAIN and _PLAIN[kind]._has_no_history(value):
            key.append((value.shape, value.dtype))
        elif kind is float or kind is bool or kind.__name__ in ("dtype", "device", "memory_format", "Size"):
            key.append((kind, value))
        else:
            return False
    return True


def _signed(tensor: DTensorBase) -> Signature:
    """Equal signatures are one object, so that keys hash and compare by identity."""
    layout = tensor._layout
    key = (layout._tensor_map, tuple(layout._partial), tensor._shape, tensor._local.dtype)
    signature = layout.mesh.dispatch_cache.get(key)
    if signature is None:
        signature = Signature(layout.mesh, layout._tensor_map, layout._partial[:], tensor._shape)
        remember(layout.mesh.dispatch_cache, key, signature)
    layout._tensor_map, tensor._signature = signature.tensor_map, signature
    return signature
