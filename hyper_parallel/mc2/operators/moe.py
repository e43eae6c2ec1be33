"""Tokens to their experts, and the experts' answers back. Expert j lives on rank ``j // (num_experts / W)``."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.base import Kwargs
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.core.shard.ops.fused_shapes import check_combine, check_dispatch, check_norm
from hyper_parallel.mc2.backends import PORTABLE
from hyper_parallel.mc2.calling import CallContext, GroupArgument, Operator, check_tensors, declare
from hyper_parallel.mc2.gradients import inference_only
from hyper_parallel.mc2.kernels import Declined, Group, Kernel, OutsideLimits, Pair
from hyper_parallel.mc2.limits import Case, Form, Forms, judge, powers
from hyper_parallel.mc2.npu_backend import VendorCall, name_of, vendor_call
from hyper_parallel.mc2.routing import DispatchPlan, padded, plan_dispatch
from hyper_parallel.mc2.steps import rms_norm, size_of
from hyper_parallel.platform import npu

__all__ = ["moe_combine", "moe_combine_add_rms_norm", "moe_dispatch"]

_PER_TOKEN_INT8 = 2
_SIZES = {"top_k": range(1, 17), "experts": range(1, 1025)}
_A2 = {**_SIZES, "m": range(1, 257), "k": range(32, 7169, 32)}
_A3 = {**_SIZES, "m": range(1, 513), "k": range(1024, 8193)}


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


class _VendorState(NamedTuple):
    """What a dispatch tells its combine. The vendor's tensors are opaque, and only passed on."""

    case: Case
    call: VendorCall
    capacity: int
    assist_info: Tensor
    recv_counts: Tensor
    expand_scales: Tensor | None


def _forms(operator: str) -> Forms:
    a2_ranks = (*range(2, 9), *powers(16, 256))
    return {
        "A2": [Form(operator, a2_ranks, _A2, needs_buffer=True, options={"comm_alg": "fullmesh"})],
        "A3": [Form(operator, range(2, 769), _A3, needs_buffer=True)],
    }


class MoeKernel(Kernel):
    sizes, divided = ("m", "k", "experts", "top_k"), ("experts",)


class DispatchKernel(MoeKernel):
    """To the rows, each local expert's count, the rows' scales, and whatever this back end's combine needs."""

    name = "moe_dispatch"
    forms = _forms("npu_moe_distribute_dispatch_v2")

    def portable(
        self, x: Tensor, expert_ids: Tensor, num_experts: int, group: Group, quantise: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, DispatchPlan]:
        plan = plan_dispatch(expert_ids, num_experts, group)
        tokens = plan.choices // expert_ids.shape[1]

        def deliver(rows: Tensor) -> Tensor:
            return padded(plan.exchange.to_experts(rows[tokens]), plan.capacity)

        counts = torch.tensor(plan.exchange.expert_counts, device=x.device).view(size_of(group), -1).sum(0)
        if not quantise:
            return deliver(x), counts, None, plan
        wide = x.detach().float()
        scales = wide.abs().amax(1) / 127
        values = (wide / scales.masked_fill(scales == 0, 1).unsqueeze(1)).round().clamp(-127, 127).to(torch.int8)
        return deliver(values), counts, deliver(scales), plan

    def torch_npu(
        self, x: Tensor, expert_ids: Tensor, num_experts: int, group: Group, quantise: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, _VendorState]:
        dtype, (m, k), top_k = name_of(x.dtype), x.shape, expert_ids.shape[1]
        case = Case(self.name, size_of(group), (dtype, dtype), dtype, m, k, experts=num_experts, top_k=top_k)
        ordered = expert_ids.sort(dim=1).values
        bad = ((ordered < 0) | (ordered >= num_experts)).any() | (ordered[:, 1:] == ordered[:, :-1]).any()
        unsupported = f"expert_ids must lie in [0, {num_experts}) and differ within a row" if bad else None
        call = vendor_call(case, x, group, unsupported, routed=True)
        call = call._replace(group=npu.twin(call.group))
        rows, scales, assist_info, counts, recv_counts, _, expand_scales = call(
            x, expert_ids.int(), *_address(call, num_experts), quant_mode=_PER_TOKEN_INT8 * quantise,
            global_bs=max(call.rows) * case.ranks, expert_token_nums_type=1,
        )  # fmt: skip
        # The vendor leaves room as if every rank had the most tokens, and does not clear the rows that are unused.
        capacity = sum(call.rows) * min(num_experts // case.ranks, top_k)
        unused = torch.arange(capacity, device=x.device) >= counts.sum()
        if expand_scales is not None and not expand_scales.numel():
            expand_scales = None
        state = _VendorState(case, call, len(rows), assist_info, recv_counts, expand_scales)
        scales = scales[:capacity].masked_fill(unused, 0) if quantise else None
        return rows[:capacity].masked_fill(unused.unsqueeze(1), 0), counts, scales, state


class CombineKernel(MoeKernel):
    """To (T, H). ``state`` is the last output of this back end's dispatch."""

    name = "moe_combine"
    forms = _forms("npu_moe_distribute_combine_v2")

    def portable(
        self,
        rows: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        num_experts: int,
        group: Group,
        state: DispatchPlan | None,
    ) -> Tensor:
        plan = state or plan_dispatch(expert_ids, num_experts, group)
        arrived = sum(plan.exchange.expert_counts)
        if len(rows) < arrived or len(plan.choices) != expert_ids.numel():
            raise ValueError(
                f"the dispatch sent {len(plan.choices)} rows from this rank and brought it {arrived}, "
                f"but combine got {expert_ids.numel()} expert ids and {len(rows)} rows"
            )
        answers = plan.exchange.from_experts(rows[:arrived])[plan.choices.argsort()].view(
            *expert_ids.shape, rows.shape[1]
        )
        wide = torch.promote_types(rows.dtype, torch.float32)
        return (answers.to(wide) * weights.to(wide).unsqueeze(2)).sum(1).to(rows.dtype)

    def torch_npu(
        self, rows: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, group: Group, state: _VendorState
    ) -> Tensor:
        call, operands, options = _vendor_combine(self, rows, expert_ids, weights, state)
        return call(*operands, *_address(call, num_experts), **options)


class CombineNormKernel(MoeKernel):
    """To the sum and its norm, each (T, H)."""

    name = "moe_combine_add_rms_norm"
    forms: ClassVar[Forms] = {
        "A3": [replace(*_forms("npu_moe_distribute_combine_add_rms_norm")["A3"], dtypes=[("bfloat16", "bfloat16")])]
    }

    def portable(
        self, rows: Tensor, ids: Tensor, weights: Tensor, residual: Tensor, gamma: Tensor, epsilon: float, *route: Any
    ) -> Pair:
        total = CombineKernel().portable(rows, ids, weights, *route) + residual
        return total, rms_norm(total, gamma, epsilon)

    def torch_npu(
        self, rows: Tensor, ids: Tensor, weights: Tensor, residual: Tensor, gamma: Tensor, epsilon: float, *route: Any
    ) -> Pair:
        num_experts, _, state = route
        call, operands, options = _vendor_combine(self, rows, ids, weights, state)
        if not rows.dtype == residual.dtype == gamma.dtype:
            raise Declined("rows, residual and gamma must have one dtype")
        address = _address(call, num_experts)
        norm, _, total = call(*operands, residual.unsqueeze(1), gamma, *address, norm_eps=epsilon, **options)
        return total.squeeze(1), norm.squeeze(1)


def _vendor_combine(
    kernel: Kernel, rows: Tensor, expert_ids: Tensor, weights: Tensor, state: _VendorState
) -> tuple[VendorCall, tuple[Tensor, ...], dict[str, Any]]:
    """The operator, its first arguments and its options. The ranks compared their calls in the dispatch."""
    dtype, (m, top_k) = name_of(rows.dtype), expert_ids.shape
    if (m, top_k) != (state.case.m, state.case.top_k) or len(rows) > state.capacity:
        raise ValueError("combine must get the expert ids of its dispatch, and no more rows than that returned")
    case = state.case._replace(kernel=kernel.name, dtypes=(dtype, dtype), output=dtype, k=rows.shape[1])
    form, breaches = judge(kernel.forms, case._replace(m=max(state.call.rows)), state.call.chip)
    if breaches or form is None:
        raise OutsideLimits(f"on {state.call.chip}, {'; '.join(breaches)}", state.call.chip)
    operands = padded(rows, state.capacity), expert_ids.int(), state.assist_info, state.recv_counts, weights.float()
    options = {"expand_scales": state.expand_scales, "global_bs": max(state.call.rows) * case.ranks}
    return state.call._replace(form=form), operands, options


def _address(call: VendorCall, num_experts: int) -> tuple[str, int, int, int]:
    return *call.address, call.group.rank(), num_experts


@declare(DispatchKernel, "MoeDispatch")
@untraced
def moe_dispatch(
    x: Tensor,
    expert_ids: Tensor,
    num_experts: int,
    group: GroupArgument = None,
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


@declare(CombineKernel, "MoeCombine")
@untraced
def moe_combine(
    rows: Tensor, expert_ids: Tensor, weights: Tensor, routing: Routing, group: GroupArgument = None
) -> Any:
    """Return the experts' ``rows`` to their tokens, and sum each token's by ``weights`` (T, K): (T, H).

    ``expert_ids`` and ``group`` are those of the dispatch, whose back end runs this too.
    """
    options = _combine_options(rows, expert_ids, weights, routing)
    operator = Operator("MoeCombine", _combine, 3, routing.backend)
    return operator.call(rows, expert_ids, weights, group, **options)


@declare(CombineNormKernel, "MoeCombineAddRmsNorm")
@untraced
def moe_combine_add_rms_norm(
    rows: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    residual: Tensor,
    gamma: Tensor,
    routing: Routing,
    group: GroupArgument = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Any, Any]:
    """``y = moe_combine(...) + residual``. Returns y, and its RMS norm over H times ``gamma`` (H,)."""
    options = _combine_options(rows, expert_ids, weights, routing)
    check_tensors(residual=residual, gamma=gamma)
    operator = Operator("MoeCombineAddRmsNorm", _combine_add_norm, 5, routing.backend)
    return operator.call(rows, expert_ids, weights, residual, gamma, group, epsilon=epsilon, **options)


def _combine_options(rows: Tensor, expert_ids: Tensor, weights: Tensor, routing: Routing) -> Kwargs:
    check_tensors(rows=rows, expert_ids=expert_ids, weights=weights)
    _check_ids(expert_ids)
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be the one that moe_dispatch returned, not {type(routing).__name__}")
    if not (rows.dtype.is_floating_point and rows.dtype.itemsize > 1):
        raise ValueError(f"rows must be floating point, not {rows.dtype}: apply their scales first")
    return {"num_experts": routing.num_experts, "state": _Opaque(routing)}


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


def _dispatch(
    context: CallContext, x: Tensor, expert_ids: Tensor, *, num_experts: int, quantise: bool
) -> tuple[Any, ...]:
    check_dispatch(x.shape, expert_ids.shape, num_experts)
    context.check_divides(num_experts, "experts")
    route, trains = context.route(x), x.requires_grad and torch.is_grad_enabled() and not quantise
    if trains and not route.strict:
        route = replace(route, unsupported="it has no gradient")

    def compute() -> tuple[Any, ...]:
        (*outputs, state), backend = route.run_and_name_backend(
            DispatchKernel.name, x, expert_ids, num_experts, context.group, quantise
        )
        return *outputs, Routing(num_experts, backend, state, expert_ids.to(torch.int64, copy=True))

    # The portable kernels are made of differentiable steps, and the way back is the adjoint of the way there.
    if not quantise and (route.backend == PORTABLE or route.unsupported):
        return compute()
    return inference_only(f"moe_dispatch with {'quantise=True' if quantise else route.backend}", compute, x)


def _run_combine(
    kernel: str,
    context: CallContext,
    rows: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *more: Any,
    num_experts: int,
    state: _Opaque,
) -> Any:
    """``more`` are the kernel's arguments after ``weights``."""
    check_combine(rows.shape, expert_ids.shape, weights.shape)
    route = context.route(rows)

    def compute() -> Any:
        return route.run(kernel, rows, expert_ids, weights, *more, num_experts, context.group, state.state)

    if route.backend == PORTABLE:
        combined = compute()
        state.check_ids(expert_ids)  # after the exchange, which does not read them, so that no rank is left waiting
        return combined
    state.check_ids(expert_ids)
    return inference_only(f"{kernel} with {route.backend}", compute, rows, weights, *more)


_combine = partial(_run_combine, CombineKernel.name)


def _combine_add_norm(context: CallContext, *tensors: Tensor, epsilon: float, **options: Any) -> Pair:
    rows, expert_ids, _, residual, gamma = tensors
    check_norm((*expert_ids.shape[:1], *rows.shape[1:]), residual.shape, gamma.shape)
    return _run_combine(CombineNormKernel.name, context, rows, expert_ids, *tensors[2:], epsilon, **options)
