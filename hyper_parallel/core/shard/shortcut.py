"""A repeated call's way past the five steps, for rules whose answer depends only on what a ``Signature`` holds.

It makes no decision of its own: it repeats what the full path did for the same signatures, which halves the
time that dispatch adds. A tensor that it returns builds its ``Layout`` only if someone asks.
"""

from collections.abc import Callable
from typing import Any

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Signature
from hyper_parallel.core.shard.cache import remember


def take(rule: Any, operator: Callable[..., Any], args: Args) -> Any:
    """The result, or None if there is no shortcut. Only a tensor followed by tensors and integers has one."""
    key: list[Any] = [rule, operator]
    local_args = []
    for value in args:
        if type(value) is int:
            key.append(value)
        elif isinstance(value, DTensorBase) and (signature := value._signature) is not None:
            layout = value.__dict__.get("_layout")
            if layout is not None and (
                layout._tensor_map is not signature.tensor_map or layout._partial != signature.partial
            ):
                return None  # someone has changed it
            key.append(signature)
            value = value._local
        else:
            return None
        local_args.append(value)
    known = key[2].mesh.dispatch_cache.get(tuple(key))
    if known is None:
        return None
    return args[0]._wrap_signed(known[0](*local_args), known[1])


def record(rule: Any, operator: Callable[..., Any], args: Args, kernel: Callable[..., Any], result: Any) -> None:
    if isinstance(result, DTensorBase) and all(type(value) is int or isinstance(value, DTensorBase) for value in args):
        key = (rule, operator, *[value if type(value) is int else _signed(value) for value in args])
        remember(result.device_mesh.dispatch_cache, key, (kernel, _signed(result)))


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
