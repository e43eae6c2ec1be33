"""Distributed tensors and operators. Names load on first use, so importing the package is free."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .platform.cann import keep_torch_importable as _keep_torch_importable

__version__ = "0.1.0"

_keep_torch_importable()

if TYPE_CHECKING:
    from hyper_parallel.core.dtensor.device_mesh import DeviceMesh, init_device_mesh
    from hyper_parallel.core.dtensor.dtensor import DTensor, SkipDTensorDispatch, distribute_tensor
    from hyper_parallel.core.dtensor.layout import Layout
    from hyper_parallel.core.dtensor.placement_types import Partial, Placement, Replicate, Shard, StridedShard
    from hyper_parallel.core.dtensor.random import get_rng_state, manual_seed, set_rng_state
    from hyper_parallel.core.shard._op_dispatch import distributed_operator
    from hyper_parallel.core.shard.errors import NoRuleError, RefusalError, RuleError
    from hyper_parallel.core.shard.moves import auto_redistribute
    from hyper_parallel.core.shard.ops.factors.short import factor_rule
    from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
    from hyper_parallel.platform import get_platform

__all__ = [
    "DTensor",
    "DeviceMesh",
    "DistributedOp",
    "Layout",
    "NoRuleError",
    "Partial",
    "Placement",
    "RefusalError",
    "Replicate",
    "RuleError",
    "Shard",
    "SkipDTensorDispatch",
    "StridedShard",
    "auto_redistribute",
    "distribute_tensor",
    "distributed_operator",
    "factor_rule",
    "get_platform",
    "get_rng_state",
    "init_device_mesh",
    "manual_seed",
    "set_rng_state",
]

_HOMES = {
    "core.dtensor.device_mesh": ("DeviceMesh", "init_device_mesh"),
    "core.dtensor.dtensor": ("DTensor", "SkipDTensorDispatch", "distribute_tensor"),
    "core.dtensor.layout": ("Layout",),
    "core.dtensor.placement_types": ("Partial", "Placement", "Replicate", "Shard", "StridedShard"),
    "core.dtensor.random": ("get_rng_state", "manual_seed", "set_rng_state"),
    "core.shard.moves": ("auto_redistribute",),
    "core.shard._op_dispatch": ("distributed_operator",),
    "core.shard.errors": ("NoRuleError", "RefusalError", "RuleError"),
    "core.shard.ops.parallel_ops": ("DistributedOp",),
    "core.shard.ops.factors.short": ("factor_rule",),
    "platform": ("get_platform",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            if module == "core.dtensor.dtensor" and __getattr__("get_platform")().platform_type.value == "mindspore":
                module = "core.mindspore"
            value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
