"""Runs an operator on distributed tensors: rule, cache, local kernel, wrapping. It never communicates."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

from hyper_parallel.core.dtensor.base import (
    SKIP_DISPATCH,
    Args,
    DTensorBase,
    GradientHints,
    Kwargs,
    assumed_shape,
    find_dtensors,
    map_dtensors,
    writes_in_place,
)
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.shard import advice, shortcut
from hyper_parallel.core.shard.cache import LayoutCacheManager, Uncacheable, freeze, remember
from hyper_parallel.core.shard.errors import NoRuleError, RefusalError
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS
from hyper_parallel.core.shard.plan import Layouts, Plan, Shaped, confirmed, decide, prepare, with_shapes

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


_OVERRIDES: ContextVar[Overrides] = ContextVar("dispatch_overrides", default=Overrides())  # noqa: B039


@contextmanager
def overriding(overrides: Overrides) -> Iterator[None]:
    token = _OVERRIDES.set(overrides)
    try:
        yield
    finally:
        _OVERRIDES.reset(token)


class OpDispatcher:
    def dispatch(self, op_call: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Call ``op_call``, whose ``__name__`` selects the rule, on arguments that include a distributed tensor."""
        if SKIP_DISPATCH.get():
            args, kwargs = map_dtensors(lambda tensor: tensor.to_local(), (args, kwargs))
            return op_call(*args, **kwargs)
        name = op_call.__name__
        overrides = _OVERRIDES.get()
        if overrides.around is not None:
            with overriding(replace(overrides, around=None)):
                return overrides.around(op_call, args, kwargs)
        rule = overrides.rules.get(name) or _DISTRIBUTED_OPS.get(name)
        if (
            not (kwargs or overrides.on_plan)
            and isinstance(args[0], DTensorBase)
            and not args[0]._needs_history(args, kwargs)
        ):
            result = shortcut.take(rule, op_call, args)
            if result is not None:
                return result
        operands = find_dtensors(args, kwargs)
        if not operands:
            raise NoRuleError(f"{name} got a DTensor inside a container other than a list or a tuple")
        first = operands[0]
        mesh = first._layout.mesh  # another rank's part is refused here, and needs no other advice
        if rule is None:
            raise NoRuleError(
                f"{name} has no layout rule, and got {advice.describe((), args, kwargs)}. "
                + advice.without_rule(name, args, kwargs)
            )
        for other in operands:
            if other._layout.mesh is not mesh and other._layout.mesh != mesh:
                raise RefusalError(
                    f"{name} refuses {advice.describe(rule.operand_names, args, kwargs)}: the meshes differ. "
                    + advice.across_meshes(name, args, kwargs)
                )
        if first._needs_history(_flattened((*args, *kwargs.values())), {}):
            return first._record(name, partial(_run, rule, op_call, mesh, overrides), args, kwargs)
        return _run(rule, op_call, mesh, overrides, args, kwargs)[0]


def _flattened(values: Any) -> Args:
    """torch's own search for a tensor that requires grad does not look into tuples, as in ``cat((a, b))``."""
    flat: list[Any] = []
    for value in values:
        flat += _flattened(value) if isinstance(value, (list, tuple)) else [value]
    return tuple(flat)


def _run(
    rule: DistributedOp, operator: Operator, mesh: DeviceMesh, overrides: Overrides, args: Args, kwargs: Kwargs
) -> tuple[Any, GradientHints]:
    try:
        local_args, local_kwargs, values = prepare(rule, args, kwargs)
        plan = _plan(rule, operator, values, mesh)
        layouts, provisional = plan.layouts, False
        if not (rule._states_shapes and plan.states_shapes):
            layouts, provisional = _shaped(plan, operator, args, kwargs)
    except (ValueError, NotImplementedError) as error:
        raise _refusal(rule, operator, mesh, overrides.advise, args, kwargs, error) from error
    wraps_plainly = type(rule).wrap_output is DistributedOp.wrap_output
    if overrides.on_plan is not None:
        is_plain = plan.kernel is None and wraps_plainly
        overrides.on_plan(operator.__name__, layouts, (local_args, local_kwargs) if is_plain else None)

    local_result = (plan.kernel or operator)(*local_args, **local_kwargs)
    if provisional:
        layouts = confirmed(layouts, plan.layouts, local_result)
    if wraps_plainly:
        result = rule.wrap_output(local_result, layouts)
    else:
        result = _wrap_with_shapes(rule, local_result, layouts)
    if plan.weighted:
        _inherit_weight(result, find_dtensors(args, kwargs))
    if writes_in_place(operator.__name__, kwargs) and _is_first_argument(result, args):
        args[0]._layout = result._layout
        return args[0], plan.hints
    # Only from a plan's second use: most plans that are used once never are again. A watcher must see every call.
    if plan.used and not (kwargs or plan.weighted or overrides.on_plan) and rule._is_pure():
        shortcut.record(rule, operator, args, plan.kernel or operator, result)
    plan.used = True
    return result, plan.hints


def _plan(rule: DistributedOp, operator: Operator, values: Any, mesh: DeviceMesh) -> Plan:
    try:
        key = (rule, operator, freeze(values))
        plan = mesh.dispatch_cache.get(key)
    except (Uncacheable, TypeError):
        return decide(rule, operator, values, mesh)
    if plan is None:
        plan = decide(rule, operator, values, mesh)
        LayoutCacheManager.get_instance().store(mesh, key, plan)
    return plan


def _shaped(plan: Plan, operator: Operator, args: Args, kwargs: Kwargs) -> Shaped:
    try:
        signature = freeze((*args, kwargs), tensors_by_shape=True)
        shaped = plan.shaped.get(signature)
    except (Uncacheable, TypeError):
        return with_shapes(plan, operator, args, kwargs)
    if shaped is None:
        shaped = with_shapes(plan, operator, args, kwargs)
        remember(plan.shaped, signature, shaped)
    return shaped


def _wrap_with_shapes(rule: DistributedOp, local_result: Any, layouts: Layouts) -> Any:
    """A ``wrap_output`` written for upstream calls ``from_local`` without a shape, and so assumes even shards."""
    known = iter([copy.copy(layout) for layout in layouts if layout is not None])

    def restore(output: DTensorBase) -> DTensorBase:
        layout = next(known, None)
        if layout is None or layout.tensor_shape in (None, output._shape) or layout != output._layout:
            return output
        if output._shape != assumed_shape(output._local.shape, layout):
            return output
        return output._wrap(output._local, output._layout, layout.tensor_shape or ())

    return map_dtensors(restore, rule.wrap_output(local_result, layouts))


def _inherit_weight(result: Any, operands: list[DTensorBase]) -> None:
    for output in find_dtensors([result]):
        if output._weight is None:
            output._weight = next((tensor._weight for tensor in operands if tensor._weight is not None), None)


def _is_first_argument(result: Any, args: Args) -> bool:
    first = args[0] if args else None
    return isinstance(result, DTensorBase) and isinstance(first, DTensorBase) and result._local is first._local


def _refusal(
    rule: DistributedOp, operator: Operator, mesh: DeviceMesh, advise: bool, args: Args, kwargs: Kwargs, why: Exception
) -> RefusalError:
    def accepts(trial_args: Args, trial_kwargs: Kwargs) -> bool:
        try:
            plan = decide(rule, operator, prepare(rule, trial_args, trial_kwargs)[2], mesh)
            with_shapes(plan, operator, trial_args, trial_kwargs)
        except Exception:  # a trial layout that crashes the rule is no advice either
            return False
        return True

    if not advise:
        return RefusalError(why)
    reason = " ".join(str(why).split()).rstrip(".")
    if (
        operator.__name__ in ("stack", "linalg_vector_norm") and "Partial status (norm" in reason
    ):  # as in torch's clipping
        reason += ". To clip gradients, call hyper_parallel.mc2.clip_grad_norm_"
    return RefusalError(
        f"{operator.__name__} refuses {advice.describe(rule.operand_names, args, kwargs)}: {reason}. "
        f"{advice.redistribution(operator.__name__, accepts, rule.operand_names, args, kwargs)}."
    )


def distributed_operator(name: str) -> Callable[[Operator], Operator]:
    """Make a function of plain tensors an operator: given DTensors, it goes through the rule registered as ``name``."""

    def decorate(function: Operator) -> Operator:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        kernel.__name__ = name

        @wraps(function)
        def operator(*args: Any, **kwargs: Any) -> Any:
            if find_dtensors(args, kwargs):
                return _OP_DISPATCHER.dispatch(kernel, args, kwargs)
            return function(*args, **kwargs)

        return operator

    return decorate


_OP_DISPATCHER = OpDispatcher()
DTensorBase._dispatch = _OP_DISPATCHER.dispatch
