"""A repeated call's way past the five steps, for rules whose answer depends only on what a ``Signature`` holds.

It makes no decision of its own: it repeats what the full path did for the same signatures. A tensor that it returns
builds its ``Layout`` only if someone asks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from hyper_parallel.core.dtensor.base import (
    Args,
    DTensorBase,
    GradientHints,
    Kwargs,
    Signature,
    map_dtensors,
    rebuild,
)
from hyper_parallel.core.dtensor.sharding import ANY_LENGTH
from hyper_parallel.core.shard.cache import remember
from hyper_parallel.core.shard.plan import Layouts

_ATOMS = {int, str, type(None), type(...)}
_PLAIN = DTensorBase._wrappers

#: The kernel; the result's signature, or a function of the first operand and the local result; whether the DTensors
#: are all among the positional arguments; and the hints, if the framework alone can record the call for backward.
Shortcut = tuple[Callable[..., Any], Signature | Callable[[Any, Any], Any], bool, GradientHints | None]


def record(
    rule: Any,
    operator: Any,
    args: Args,
    kwargs: Kwargs,
    kernel: Callable[..., Any],
    result: Any,
    layouts: Layouts,
    hints: GradientHints | None,
) -> None:
    """``hints`` are None for a call that writes to an input."""
    key, tensors = [rule, operator], list[Any]()
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not (read(args, key, tensors) and (not kwargs or read_named(kwargs, key, tensors))):
        return
    if not all(isinstance(each, DTensorBase) for each in outputs):
        return
    stated = [layout and layout.tensor_shape for layout in layouts]
    finish: Any
    if result is tensors[0]:
        finish = _first_operand
    elif isinstance(result, tuple) or ANY_LENGTH in (stated[0] or ()):
        finish = partial(_wrapped, [(each._sign(), shape or each._shape) for each, shape in zip(outputs, stated)])
    else:
        finish = result._sign()
    is_flat = len(tensors) == sum(isinstance(value, DTensorBase) for value in args)
    plain = hints if hints and result is not tensors[0] and _has_plain_backward(tensors, outputs, hints) else None
    remember(tensors[0].device_mesh.dispatch_cache, tuple(key), (kernel, finish, is_flat, plain))


def _has_plain_backward(inputs: Sequence[Any], outputs: Sequence[Any], hints: GradientHints) -> bool:
    """Whether each gradient's layout is known now. If all results are replicas, theirs may come whole or in pieces."""
    shardings, sizes = [each._layout.sharding for each in (*outputs, *inputs)], inputs[0].device_mesh.mesh_shape
    for axis in (axis for axis, size in enumerate(sizes) if size > 1):
        replicas = [each.is_replicated_on(axis) for each in shardings]
        if all(replicas[: len(outputs)]) or (axis in hints.reduced_axes and any(replicas)):
            return False
    kinds = {kind for each in shardings for kind in each.partial if kind}
    return hints.differentiable and kinds <= ({"sum"} if hints.same_graph else set())


def _first_operand(first: Any, local: Any) -> Any:
    return first


def _wrapped(forms: Sequence[tuple[Signature, Sequence[int]]], first: Any, result: Any) -> Any:
    """Several outputs, or one with a length that depends on values."""
    is_one, outputs = not isinstance(result, tuple | list), []
    for local, (signature, shape) in zip([result] if is_one else result, forms, strict=True):
        if ANY_LENGTH in shape:
            whole = tuple([own if size == ANY_LENGTH else size for size, own in zip(shape, local.shape)])
            signature = Signature.of(signature.layout(), whole, local.dtype)
        outputs.append(first._wrap_signed(local, signature))
    return outputs[0] if is_one else rebuild(result, outputs) if isinstance(result, tuple) else tuple(outputs)


def take(rule: Any, operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """The result, or None if there is no shortcut."""
    key, tensors = [rule, operator], []  # type: ignore[var-annotated]
    if not (read(args, key, tensors) and (not kwargs or read_named(kwargs, key, tensors)) and tensors):
        return None
    first = tensors[0]
    known = (first._signature or first._sign()).mesh.dispatch_cache.get(tuple(key))
    if known is None:
        return None
    kernel, finish, is_flat, hints = known
    parts = first._parts_to_call(tensors, hints)
    if parts is None:
        return None
    if len(parts) == len(args) and is_flat:
        local = kernel(*parts, **kwargs) if kwargs else kernel(*parts)
    elif is_flat:
        parts.reverse()
        local = kernel(*[parts.pop() if isinstance(each, DTensorBase) else each for each in args], **kwargs)
    else:
        supply = iter(parts)
        args, kwargs = map_dtensors(lambda _: next(supply), (args, kwargs))
        local = kernel(*args, **kwargs)
    return first._wrap_signed(local, finish) if type(finish) is Signature else finish(first, local)


def read_named(kwargs: Kwargs, key: list[Any], tensors: list[Any]) -> bool:
    key.append((dict, *kwargs))
    return read(kwargs.values(), key, tensors)


def read(values: Iterable[Any], key: list[Any], tensors: list[Any]) -> bool:
    """Adds to the key all that a rule could tell apart. False if there is a value that it cannot hold."""
    for value in values:
        if isinstance(value, DTensorBase):
            if (signature := value._signature or value._sign()) is None:
                return False
            key.append(signature)
            tensors.append(value)
        elif (kind := type(value)) in _ATOMS:
            key.append(value)
        elif kind is float and getattr(key[0], "_numbers", False):  # a learning rate that changes costs no miss
            key.append((kind, value > 0, value < 0, value - value == 0))
        elif kind is tuple or kind is list:
            key.append((kind, len(value)))
            if not read(value, key, tensors):
                return False
        elif kind is slice:
            key.append(kind)
            if not read((value.start, value.stop, value.step), key, tensors):
                return False
        elif kind in _PLAIN and _PLAIN[kind]._has_no_history(value):
            key.append((value.shape, value.dtype))
        elif kind is float or kind is bool or kind.__name__ in ("dtype", "device", "memory_format", "Size"):
            key.append((kind, value))
        else:
            return False
    return True
