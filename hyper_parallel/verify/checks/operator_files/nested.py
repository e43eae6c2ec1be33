"""Tensors nested in tuples, lists and dicts."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_MAX_DEPTH, _MAX_ITEMS = 16, 1000


def _opened(value: Any) -> Any:
    """A dataclass or a namespace is a dict of its fields."""
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else value


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """Each with its path, as ``output['kv'][1]``."""
    value = _opened(value)
    if isinstance(value, Mapping | tuple | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(inner, f"{path}[{key!r}]")
    else:
        yield path, value


def tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    value = _opened(value)
    if isinstance(value, Mapping):
        return {key: mapped(inner, change) for key, inner in value.items()}
    if isinstance(value, tuple | list):
        return [mapped(inner, change) for inner in value]
    return change(value) if isinstance(value, Tensor) else value


def difference_in_form(actual: Any, golden: Any, path: str = "output") -> tuple[str, str] | None:
    """The first place at which two results are nested differently. A tuple is as good as a list."""
    ours, theirs = _form(actual), _form(golden)
    if ours != theirs:
        return path, f"is {ours}, and the golden is {theirs}"
    keys = golden if isinstance(golden, Mapping) else range(len(golden)) if isinstance(golden, tuple | list) else ()
    return next(filter(None, (difference_in_form(actual[key], golden[key], f"{path}[{key!r}]") for key in keys)), None)


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {', '.join(sorted(map(repr, value))) or 'none'}"
    if isinstance(value, tuple | list):
        return f"a sequence of {len(value)}"
    if value is None or isinstance(value, Tensor):
        return "None" if value is None else "a tensor"
    return "a number" if isinstance(value, Real) else f"of type {type(value).__name__}"


def plain(value: Any, depth: int = 0) -> Any:
    """As strict JSON holds it. What has no such form becomes its text."""
    if isinstance(value, Tensor):
        return plain(value.item()) if value.ndim == 0 else f"tensor {tuple(value.shape)} of {value.dtype}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, Mapping | tuple | list) and (depth >= _MAX_DEPTH or len(value) > _MAX_ITEMS):
        return f"{type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return {str(key): plain(inner, depth + 1) for key, inner in value.items()}
    return [plain(inner, depth + 1) for inner in value] if isinstance(value, tuple | list) else str(value)
