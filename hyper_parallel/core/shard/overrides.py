"""What stands in the registry's place, or watches each call."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hyper_parallel.core.dtensor.base import Args, Kwargs
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS
from hyper_parallel.core.shard.plan import Layouts

Operator = Callable[..., Any]


@dataclass
class Overrides:
    """A private view of dispatch, for whoever examines rules. It holds in one thread, and changes no registry."""

    rules: Mapping[str, DistributedOp] = field(default_factory=dict)
    advise: bool = True  # searching for a valid redistribute costs far more than the refusal
    #: Called before the kernel, and may raise to stop there. It gets the operator's name, the outputs' layouts, and
    #: the local arguments if they go to the operator itself.
    on_plan: Callable[[str, Layouts, tuple[Args, Kwargs] | None], None] | None = None
    around: Callable[[Operator, Args, Kwargs], Any] | None = None  # makes each call in the dispatcher's place

    def rule(self, name: str) -> DistributedOp | None:
        return self.rules.get(name) or _DISTRIBUTED_OPS.get(name)


NO_OVERRIDES = Overrides()
OVERRIDES: ContextVar[Overrides] = ContextVar("dispatch_overrides", default=NO_OVERRIDES)
