"""torch's calls on lists of tensors, which its optimizers make: each tensor goes through its own operator's rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, find_dtensors, map_dtensors
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Sharding

_PREFIX = "_foreach_"
_OPERATORS = (
    "abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow reciprocal rsqrt sign "
    "sqrt sub"
)
FOREACH = " ".join(
    [f"{_PREFIX}{name}{suffix}" for name in _OPERATORS.split() for suffix in ("", "_")]
    + [f"{_PREFIX}{name}" for name in ("copy_", "zero_", "norm", "max")]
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


def fused_step(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    """It is elementwise, so each rank steps its own parts. The lists begin with the parameters and their gradients."""
    parameters, gradients, *state = args
    gradients = list(gradients)
    for place, parameter in enumerate(parameters):
        layout = getattr(parameter, "_layout", None)
        if layout is not None and isinstance(gradients[place], DTensorBase) and gradients[place]._layout != layout:
            moved = DTensorBase._moved_if_asked(func.__name__, gradients[place], layout.sharding)
            gradients[place] = gradients[place] if moved is None else moved
        for each in (own[place] for own in (gradients, *state) if isinstance(own, list | tuple) and own):
            is_step_count = each is not gradients[place] and not isinstance(each, DTensorBase) and not each.ndim
            if not is_step_count and (getattr(each, "_layout", None) != layout or (layout and layout.is_partial())):
                raise ValueError(
                    f"{func.__name__} needs a parameter, its gradient and its state to lie alike, nothing pending; "
                    f"those of shape {tuple(parameter.shape)} do not. Say p.grad = p.grad.reduce_partial() first"
                )
    local_args, local_kwargs = map_dtensors(lambda tensor: tensor._local, ((parameters, gradients, *state), kwargs))
    func(*local_args, **local_kwargs)


def unscale(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    """For ``GradScaler``. An infinity in one rank's part must make every rank skip the step."""
    gradients, found, scale = args
    flags = {}
    for mesh in dict.fromkeys(each.device_mesh for each in find_dtensors([gradients]) if each._is_split()):
        pending = Sharding((), ("max",) * mesh.ndim)
        flags[mesh] = find_dtensors([gradients])[0]._wrap(found.view(()), Layout.from_sharding(mesh, pending), ())
        if DTensorBase._moved_if_asked(func.__name__, flags[mesh], pending) is None:
            raise ValueError(
                "GradScaler must learn of an infinity on any rank, which takes communication; "
                "call its unscale_ and step under auto_redistribute()"
            )
    func(map_dtensors(lambda tensor: tensor._local, gradients), found, scale)
    for flag in flags.values():
        found.copy_(DTensorBase._moved_if_asked("unscale_", flag, flag._layout.sharding.reduced())._local)


def _item(argument: Any, place: int) -> Any:
    return argument[place] if isinstance(argument, list | tuple) else argument
