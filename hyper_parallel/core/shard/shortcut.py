"""A repeated call's way past the five steps, for rules whose answer depends only on what a ``Signature`` holds.

It makes no decision of its own: it repeats what the full path did for the same signatures. A tensor that it returns
builds its ``Layout`` only if someone asks.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from hyper_parallel.core.dtensor.base import (
    SKIP_DISPATCH,
    Args,
    Backward,
    DTensorBase,
    Epoch,
    GradientHints,
    Kwargs,
    Signature,
    filled_in,
    find_dtensors,
    rebuild,
    replace_dtensors,
)
from hyper_parallel.core.dtensor.sharding import ANY_LENGTH
from hyper_parallel.core.shard.cache import remember
from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS
from hyper_parallel.core.shard.overrides import NO_OVERRIDES, OVERRIDES
from hyper_parallel.core.shard.plan import Layouts

_ATOMS = {int, str, type(None), type(...)}
_PLAIN = DTensorBase._wrappers
_EVERY_ARGUMENT = object()
#: In a key, for a value that it cannot hold. No such key is stored.
_UNKNOWN = object()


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
    """``hints`` are None for a call that may have written to an input.

    An entry has the kernel; a function and a form that wrap its result, unless that is the first operand; where the
    DTensors are, if all are positional; and how its gradients lie, if that is known.
    """
    key, tensors = [rule, operator], find_dtensors(args, kwargs)
    for value in (*args, kwargs) if kwargs else args:
        _read(value, key)
    cache = tensors[0].device_mesh.dispatch_cache
    if (known := cache.get(tuple(key))) and known[-1] is not None:
        return
    outputs = list(result) if isinstance(result, tuple) else [result]
    if _UNKNOWN in key or not outputs or not all(isinstance(each, DTensorBase) for each in outputs):
        return
    stated = [layout and layout.tensor_shape for layout in layouts]
    wrap: Any = type(outputs[0])._wrap_signed
    form: Any = outputs[0]._sign()
    if result is tensors[0]:
        wrap = None
    elif isinstance(result, tuple) or ANY_LENGTH in (stated[0] or ()):
        wrap, form = partial(_wrapped, wrap), [(x._sign(), shape or x._shape) for x, shape in zip(outputs, stated)]
    places: Any = [place for place, value in enumerate(args) if isinstance(value, DTensorBase)]
    places = None if len(places) < len(tensors) else places if kwargs or len(places) < len(args) else _EVERY_ARGUMENT
    backward = wrap is not None and hints and _backward(tensors, outputs, hints, isinstance(form, Signature))
    remember(cache, tuple(key), (kernel, wrap, form, places, backward))


def _backward(inputs: Sequence[Any], outputs: Sequence[Any], hints: GradientHints, is_one: bool) -> Backward | bool:
    """False if it takes more than labels on the local gradients."""
    shardings, sizes = [each._layout.sharding for each in (*outputs, *inputs)], inputs[0].device_mesh.mesh_shape
    summed, following, chains = set(), set(), True
    for axis in (axis for axis, size in enumerate(sizes) if size > 1):
        replicas = [each.is_replicated_on(axis) for each in shardings]
        if axis in hints.reduced_axes and any(replicas):
            chains = False
        elif not all(replicas[: len(outputs)]):
            summed.add(axis)
        elif all(replicas):
            following.add(axis)
            chains = False
        else:
            return False
    kinds = {kind for each in shardings for kind in each.partial if kind}
    is_known = hints.differentiable and kinds <= ({"sum"} if hints.same_graph else set()) and (chains or is_one)
    return is_known and Backward(frozenset(summed), frozenset(following), chains, hints.fresh)


def _wrapped(wrap: Callable[..., Any], result: Any, forms: Sequence[tuple[Signature, Sequence[int]]]) -> Any:
    """Several outputs, or one with a length that depends on values."""
    is_one, outputs = not isinstance(result, tuple | list), []
    for local, (signature, shape) in zip([result] if is_one else result, forms, strict=True):
        if ANY_LENGTH in shape:
            signature = Signature.of(signature.layout(), filled_in(shape, local.shape), local.dtype)
        outputs.append(wrap(local, signature))
    return outputs[0] if is_one else rebuild(result, outputs) if isinstance(result, tuple) else tuple(outputs)


def tried_before(otherwise: Callable[[Any, Args, Kwargs], Any], skipped: Container[str] = ()) -> Callable[..., Any]:
    """A function that takes a call's shortcut, if it has one.

    It has the form of ``__torch_function__`` so that it can be that, and it is written for speed: each further Python
    call would add a twentieth to the layer's time.
    """

    def call(kind: Any, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, overrides = operator.__name__, OVERRIDES.get()
        if overrides is NO_OVERRIDES:
            rule = _DISTRIBUTED_OPS.get(name)
        else:  # a watcher must see every call
            rule = None if overrides.around or overrides.on_plan else overrides.rule(name)
        if rule is None or not rule._is_pure or name in skipped or SKIP_DISPATCH.get():
            return otherwise(operator, args, kwargs or {})
        key, mesh = [rule, operator], None
        for value in args:
            if type(value) is kind and (signature := value._signature):
                key.append(signature)
                mesh = signature.mesh
            else:
                _read(value, key)
        if kwargs:
            _read(kwargs, key)
        if mesh is None and (found := find_dtensors(args, kwargs)):
            mesh = found[0].device_mesh
        if mesh is None or (known := mesh.dispatch_cache.get(tuple(key))) is None:
            return otherwise(operator, args, kwargs or {})
        kernel, wrap, form, places, backward = known
        tensors: Any = args if places is _EVERY_ARGUMENT else find_dtensors(args, kwargs)
        first = tensors[0]
        if kind and first._packed is not None:
            return otherwise(operator, args, kwargs or {})
        if first._live is None and not (Epoch.now or first._may_need_history(*tensors)):
            parts = []
            for each in tensors:
                parts.append(each._local)
        elif (taken := first._parts_to_call(tensors, backward, wrap)) is not None:
            parts, wrap = taken
        else:
            return otherwise(operator, args, kwargs or {})
        if tensors is args:
            local = kernel(*parts)
        elif places:
            given = list(args)
            for place, part in zip(places, parts):
                given[place] = part
            local = kernel(*given, **kwargs) if kwargs else kernel(*given)
        else:
            given, named = replace_dtensors((args, kwargs or {}), parts)
            local = kernel(*given, **named)
        return wrap(local, form) if wrap else first

    return call


def _read(value: Any, key: list[Any]) -> None:
    """Adds to the key all that a rule could tell apart."""
    kind = type(value)
    if kind in _ATOMS:
        key.append(value)
    elif isinstance(value, DTensorBase):
        key.append(value._signature or value._sign() or _UNKNOWN)
    elif kind is float and getattr(key[0], "_numbers", False):  # a learning rate that changes costs no miss
        key.append((kind, value > 0, value < 0, value - value == 0))
    elif kind is tuple or kind is list or kind is dict or kind is slice:
        members = value.values() if kind is dict else (value.start, value.stop, value.step) if kind is slice else value
        key.append((kind, *value) if kind is dict else (kind, len(members)))
        for member in members:
            _read(member, key)
    elif kind in _PLAIN and _PLAIN[kind]._has_no_history(value):
        key.append((value.shape, value.dtype))
    elif kind is float or kind is bool or kind.__name__ in ("dtype", "device", "memory_format", "Size"):
        key.append((kind, value))
    else:
        key.append(_UNKNOWN)
