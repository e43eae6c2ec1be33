"""Keeps ``torch.compile`` out of the layer's own Python, which reads ranks, caches and thread state."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """As ``torch.compiler.disable``, less its wrapper on every call and the two seconds that it takes to import."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
