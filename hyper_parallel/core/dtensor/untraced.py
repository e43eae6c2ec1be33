"""Keeps ``torch.compile`` out of the layer's own Python, which reads ranks, caches and thread state."""

from collections.abc import Callable
from typing import Any, TypeVar

from hyper_parallel.torch_versions import keep_compiler_out

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """As ``torch.compiler.disable``, less its wrapper on every call and the two seconds that it takes to import."""
    keep_compiler_out(function)
    return function
