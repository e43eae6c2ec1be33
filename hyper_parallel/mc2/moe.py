"""Tokens to their experts, and the experts' answers back. Expert j lives on rank ``j // (num_experts / W)``."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.core.shard.ops.fused_shapes import check_combine, check_dispatch
from hyper_parallel.mc2.backends import PORTABLE
from hyper_parallel.mc2.calling import Group, Operator, Place, check_tensors
from hyper_parallel.mc2.gradients import inference_only


@dataclass(frozen=True, eq=False)
class Routing:
    """What a dispatch tells its combine. It is opaque: it differs between back ends, and is never to be compared."""

    num_experts: int
    backend: str = PORTABLE
    state: Any = field(default=None, repr=False)
    #: A copy of this rank's, as they were dispatched.
    expert_ids: Tensor | None = field(default=None, repr=False)


class Dispatched(NamedTuple):
    #: Room for the worst routing. The real rows come first, sorted by this rank's experts.
    rows: Any
    #: How many rows each of this rank's experts got.
    counts: Any
    #: With ``quantise``, each row's scale.
    scales: Any
    routing: Routing


@untraced
def moe_dispatch(
    x: Tensor,
    expert_ids: Tensor,
    num_experts: int,
    group: Group = None,
    *,
    quantise: bool = False,
    backend: str | None = None,
) -> Dispatched:
    """Send each token of ``x`` (T, H) to the K different experts in its row of ``expert_ids`` (T, K).

    T may differ between ranks, and may be 0. With ``quantise``, tokens travel as int8 with a scale each, for inference.
    """
    check_tensors(x=x, expert_ids=expert_ids)
    _check_ids(expert_ids)
    if type(num_experts) is not int or num_experts < 1:
        raise ValueError(f"num_experts must be a positive integer, not {num_experts!r}")
    operator = Operator("MoeDispatch", _dispatch, 2, backend)
    return Dispatched(*operator.call(x, expert_ids, group, num_experts=num_experts, quantise=quantise))


@untraced
def moe_combine(rows: Tensor, expert_ids: Tensor, weights: Tensor, routing: Routing, group: Group = None) -> Any:
    """Return the experts' ``rows`` to their tokens, and sum each token's by ``weights`` (T, K): (T, H).

    ``expert_ids`` and ``group`` are those of the dispatch, whose back end runs this too.
    """
    check_tensors(rows=rows, expert_ids=expert_ids, weights=weights)
    _check_ids(expert_ids)
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be the one that moe_dispatch returned, not {type(routing).__name__}")
    if not (rows.dtype.is_floating_point and rows.dtype.itemsize > 1):
        raise ValueError(f"rows must be floating point, not {rows.dtype}: apply their scales first")
    operator = Operator("MoeCombine", _combine, 3, routing.backend)
    return operator.call(rows, expert_ids, weights, group, num_experts=routing.num_experts, state=_Opaque(routing))


class _Opaque:
    """Unhashable, so that no cache keeps a routing alive."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, routing: Routing) -> None:
        self.state, self._dispatched = routing.state, routing.expert_ids

    def check_ids(self, expert_ids: Tensor) -> None:
        if self._dispatched is not None and not torch.equal(self._dispatched, expert_ids.long()):
            raise ValueError("expert_ids differ from those of the moe_dispatch that returned this routing")


def _check_ids(expert_ids: Tensor) -> None:
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expert_ids must be int32 or int64, not {expert_ids.dtype}")


def _dispatch(place: Place, x: Tensor, expert_ids: Tensor, *, num_experts: int, quantise: bool) -> tuple[Any, ...]:
    check_dispatch(x.shape, expert_ids.shape, num_experts)
    place.check_divides(num_experts, "experts")
    route, trains = place.route(x), x.requires_grad and torch.is_grad_enabled() and not quantise
    if trains and not route.insists:
        route = replace(route, obstacle="it has no gradient")

    def compute() -> tuple[Any, ...]:
        (*outputs, state), backend = route.run_and_tell(
            "moe_dispatch", x, expert_ids, num_experts, place.group, quantise
        )
        return *outputs, Routing(num_experts, backend, state, expert_ids.to(torch.int64, copy=True))

    # The portable kernels are made of differentiable steps, and the way back is the adjoint of the way there.
    if not quantise and (route.backend == PORTABLE or route.obstacle):
        return compute()
    return inference_only(f"moe_dispatch with {'quantise=True' if quantise else route.backend}", compute, x)


def _combine(
    place: Place, rows: Tensor, expert_ids: Tensor, weights: Tensor, *, num_experts: int, state: _Opaque
) -> Tensor:
    check_combine(rows.shape, expert_ids.shape, weights.shape)
    route = place.route(rows)

    def compute() -> Tensor:
        return route.run("moe_combine", rows, expert_ids, weights, num_experts, place.group, state.state)

    if route.backend == PORTABLE:
        combined = compute()
        state.check_ids(expert_ids)  # after the exchange, which does not read them, so that no rank is left waiting
        return combined
    state.check_ids(expert_ids)
    return inference_only(f"moe_combine with {route.backend}", compute, rows, weights)
