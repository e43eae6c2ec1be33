"""The layer's rule protocol and registry, for loading users' rules. In a checkout's process they are the checkout's."""

import copy
import sys
from pathlib import Path

from hyper_parallel.core.shard import ops
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op, scratch_registry

from ..results.errors import UsageError
from .host import Rule

__all__ = ["DistributedOp", "ops", "registered_rule", "scratch_registry"]


def registered_rule(operator: str) -> Rule:
    """The rule in the registry. One that a program put there is copied for each rank, and named in the report."""
    rule = get_distributed_op(operator)
    if rule is None:
        raise UsageError(f"no rule is registered for {operator}; instantiate one, as in MyRule({operator!r})")
    module = sys.modules.get(type(rule).__module__)
    if module is not None and module.__name__.startswith(f"{ops.__name__}."):
        return Rule()
    source = getattr(module, "__file__", None)
    return Rule(type(rule).__qualname__, lambda: copy.copy(rule), Path(source) if source else None)
