"""An operator that has no rule, on tensors that every rank holds whole. Each rank makes the one-device call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.base import Args, GradientHints, Kwargs, NotLocal, find_dtensors, map_dtensors
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Sharding
from hyper_parallel.core.dtensor.torch_kernels import default_generator
from hyper_parallel.torch_versions import QuickDispatchMode, schema_of, version_of

_RANDOM = "it draws random numbers, which would differ between ranks"


class _Guard(QuickDispatchMode):
    """Stops a call before it has changed anything."""

    def __init__(self, parts: list[Tensor]) -> None:
        super().__init__()
        self._parts = parts

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        named = dict(zip((each.name for each in schema_of(func).arguments), args)) | kwargs
        is_idle = named.get("dropout_p", named.get("training")) in (0, False) or "attention" in func.__name__
        if torch.Tag.nondeterministic_seeded in func.tags and not is_idle:
            raise NotLocal(_RANDOM)
        if func.namespace.endswith(("c10d", "c10d_functional")):
            raise NotLocal("it communicates")
        is_own = bool(args) and any(args[0] is each for each in self._parts)
        if is_own and (torch.Tag.inplace_view in func.tags or func.__name__.startswith(("resize", "set_"))):
            raise NotLocal("it changes a tensor's shape or memory in place")
        return func(*args, **kwargs)


def run_on_replicas(operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Any, GradientHints]:
    operands: list[Any] = find_dtensors(args, kwargs)
    mesh, parts = operands[0].device_mesh, [each._local for each in operands]
    if (getattr(operator, "__module__", None) or "").startswith("torch.distributed"):
        raise NotLocal("it communicates")
    generator, versions = default_generator(parts[0]), list(map(version_of, parts))
    state = generator.get_state()
    local_args, local_kwargs = map_dtensors(lambda tensor: tensor._local, (args, kwargs))
    with _Guard(parts):
        result = operator(*local_args, **local_kwargs)
    if not torch.equal(state, generator.get_state()):  # inside an operator of the user's
        raise NotLocal(_RANDOM)
    if any(tuple(each._local.shape) != tuple(each._shape) for each in operands):
        raise NotLocal("it has resized its output; give it one of the right shape")
    written = {
        id(part): own for own, part, old in zip(operands, parts, versions) if old is None or version_of(part) != old
    }
    plain: list[Tensor] = []
    map_dtensors(plain.append, (args, kwargs), Tensor)

    def wrapped(local: Tensor) -> Any:
        if id(local) in written:
            return written[id(local)]
        if local.layout != torch.strided or (local.requires_grad and local.is_leaf):
            raise NotLocal("its result is sparse, or a new leaf that requires grad")
        if any(local is each for each in plain):
            return local
        layout = Layout.from_sharding(mesh, Sharding.replicated(local.ndim, mesh.ndim))
        return operands[0]._wrap(local, layout, tuple(local.shape))

    hints = GradientHints(redundant_axes=tuple(range(mesh.ndim)), same_graph=True)
    return map_dtensors(wrapped, result, Tensor), hints
