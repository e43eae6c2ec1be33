"""Reaches a checkout's rules for operators that torch does not have. A finding's script carries these as source."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def named(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Hand the dispatcher what MindSpore's hook would, with a kernel that is written in torch."""
    from hyper_parallel.core.shard._op_dispatch import _OP_DISPATCHER

    def operator(*args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs)

    vars(operator)["name"] = operator.__name__ = name
    return lambda *args, **kwargs: _OP_DISPATCHER.dispatch(operator, args, kwargs)


def install(name: str, rule: Any) -> None:
    """The March dispatcher runs only what its YAML files list, and takes a rule's suffix from there."""
    from hyper_parallel.core.shard._op_dispatch import _OP_DISPATCHER
    from hyper_parallel.core.shard.ops.parallel_ops_register import register_distributed_op

    register_distributed_op(name, rule)
    entry = getattr(_OP_DISPATCHER, "layout_infer_ops", {}).setdefault(name, {})
    if getattr(rule, "infer_layout_suffix", ""):
        entry["infer_layout_suffix"] = rule.infer_layout_suffix


def load_rule(path: str, class_name: str, name: str) -> None:
    """Run a rule file as a module of the layer's own, where the verifier is not there to be imported."""
    import os
    import runpy
    import sys
    from unittest.mock import MagicMock

    from hyper_parallel.core.shard import ops
    from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op

    sys.modules["hyper_parallel.verify"] = sys.modules["hyper_parallel.verify.specs"] = MagicMock()
    sys.path.append(os.path.dirname(path))
    ops.__path__.append(os.path.dirname(path))
    kind = runpy.run_path(path, run_name=f"{ops.__name__}.rule_file")[class_name]
    rule = get_distributed_op(name)
    install(name, rule if type(rule) is kind else kind(name) if kind.__init__.__code__.co_argcount > 1 else kind())


def fused(operator: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """MindSpore's fused matmuls take the group's size after the group."""

    def call(x1: Any, x2: Any, group: Any, **options: Any) -> Any:
        group = mesh.get_group(group) if isinstance(group, str) else group
        return operator(x1, x2, group, dist.get_world_size(group), **options)

    return call


def all_gather_matmul(x1: Any, x2: Any, group: Any, world_size: int, **options: Any) -> Any:
    pieces = [torch.empty_like(x1) for _ in range(world_size)]
    dist.all_gather(pieces, x1.contiguous(), group=group)
    gathered = torch.cat(pieces)
    product = gathered @ (x2.T if options.get("trans_x2") else x2)
    return product, gathered if options.get("gather_output", True) else x1.new_empty(0)


def matmul_reduce_scatter(x1: Any, x2: Any, group: Any, world_size: int, **options: Any) -> Any:
    product = x1 @ (x2.T if options.get("trans_x2") else x2)
    dist.all_reduce(product, group=group)
    return product.tensor_split(world_size)[dist.get_rank(group)]


FUSED_KERNELS = {"AllGatherMatmul": all_gather_matmul, "MatmulReduceScatter": matmul_reduce_scatter}
