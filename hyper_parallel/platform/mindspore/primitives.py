"""The forms in which MindSpore hands a call to a hook."""

import re
from collections.abc import Callable
from typing import Any

from mindspore.ops import Primitive, tensor_method


def unpacked(func: Any, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function of the operands, and the operands. An older primitive comes as (primitive, name, operands)."""
    if args and isinstance(args[0], Primitive):
        return lambda *operands: func(*args[:2], operands), tuple(args[2])
    return func, args


def composite(name: str) -> Callable[..., Any] | None:
    """For an older signature of a Tensor method, such as DeprecatedSum, MindSpore's Python function behind it."""
    if not name.startswith("Deprecated"):
        return None
    words = re.findall("[A-Z][a-z0-9]*", name.removeprefix("Deprecated"))
    return getattr(tensor_method, "_".join(["deprecated_tensor", *words]).lower(), None)
