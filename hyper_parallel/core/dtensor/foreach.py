"""torch's calls on lists of tensors, which its optimizers make: each tensor goes through its own operator's rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.base import Args, Kwargs

_PREFIX = "_foreach_"
_OPERATORS = (
    "abs add addcdiv addcmul clamp_max clamp_min div lerp maximum minimum mul neg pow reciprocal rsqrt sign sqrt sub"
)
FOREACH = " ".join(
    [f"{_PREFIX}{name}{suffix}" for name in _OPERATORS.split() for suffix in ("", "_")]
    + [f"{_PREFIX}{name}" for name in ("copy_", "zero_", "norm")]
)
FUSED_STEPS = "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"

#: Unlike their namesakes, these take numbers too.
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def one_by_one(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    name = func.__name__.removeprefix(_PREFIX)
    if name.startswith("addc") and len(args) > 3:
        args, kwargs = args[:3], {**kwargs, "value": args[3].tolist() if isinstance(args[3], Tensor) else args[3]}
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    if len(set(map(len, lists))) > 1:
        raise ValueError(f"{func.__name__} needs lists of one length, not {', '.join(str(len(x)) for x in lists)}")
    name = _CLAMPS.get(name, name)
    operator = torch.linalg.vector_norm if name == "norm" else getattr(Tensor if name.endswith("_") else torch, name)
    return tuple(
        operator(*[_item(each, place) for each in args], **{key: _item(each, place) for key, each in kwargs.items()})
        for place in range(len(lists[0]))
    )


def refuse_fused_step(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    raise NotImplementedError("an optimizer with fused=True cannot step DTensors; leave it out, or pass foreach=True")


def _item(argument: Any, place: int) -> Any:
    return argument[place] if isinstance(argument, list | tuple) else argument
