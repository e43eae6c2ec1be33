"""Runs an operator on distributed tensors: rule, cache, local kernel, wrapping.

It communicates only where the user has asked for moves.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

from hyper_parallel.core.dtensor.base import (
    INSIDE_RULE,
    SKIP_DISPATCH,
    Args,
    DTensorBase,
    GradientHints,
    Kwargs,
    NotLocal,
    assumed_shape,
    find_dtensors,
    framework_of,
    map_dtensors,
    writes_in_place,
)
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.placement_types import Replicate
from hyper_parallel.core.shard import advice, automatic, moves, shortcut
from hyper_parallel.core.shard.alternatives import replicas
from hyper_parallel.core.shard.cache import LayoutCacheManager, Uncacheable, freeze, remember
from hyper_parallel.core.shard.errors import NoRuleError, RefusalError
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.overrides import OVERRIDES, Operator, Overrides
from hyper_parallel.core.shard.plan import Layouts, Plan, Shaped, confirmed, decide, prepare, with_shapes

_NO_RESULT = object()


@contextmanager
def overriding(overrides: Overrides) -> Iterator[None]:
    token = OVERRIDES.set(overrides)
    try:
        yield
    finally:
        OVERRIDES.reset(token)


class OpDispatcher:
    def dispatch(self, op_call: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Call ``op_call``, whose ``__name__`` selects the rule, on arguments that include a distributed tensor."""
        return _shortcut_or_in_full(None, op_call, (), args, kwargs)


def _in_full(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if SKIP_DISPATCH.get():
        args, kwargs = map_dtensors(lambda tensor: tensor.to_local(), (args, kwargs))
        return operator(*args, **kwargs)
    overrides = OVERRIDES.get()
    if overrides.around is not None:
        with overriding(replace(overrides, around=None)):
            return overrides.around(operator, args, kwargs)
    return _Call(overrides.rule(operator.__name__), operator, overrides).dispatch(args, kwargs)


_shortcut_or_in_full = shortcut.tried_before(_in_full)


class _Refused(Exception):
    """The rule's own error is its cause."""


@dataclass
class _Call:
    rule: DistributedOp | None
    operator: Operator
    overrides: Overrides

    def dispatch(self, args: Args, kwargs: Kwargs) -> Any:
        name, operands = self.operator.__name__, find_dtensors(args, kwargs)
        if not operands:
            raise NoRuleError(f"{name} got a DTensor inside a container other than a list or a tuple")
        mesh, stand_ins = operands[0]._layout.mesh, []  # another rank's part is refused here, and needs no other advice
        for each in operands:
            if each._layout.mesh is not mesh and each._layout.mesh != mesh:
                raise RefusalError(
                    f"{name} refuses {advice.describe(self._names, args, kwargs)}: the meshes differ. "
                    + advice.across_meshes(name, args, kwargs)
                )
            if each._copy_of is not None:
                each._require_current()
                stand_ins.append(each)
        if stand_ins and any(getattr(each, "_copy_of", None) for each in advice.written_by(name, args, kwargs)):
            raise RefusalError(
                f"{name} would write to a view of a moved copy, and the original would not change. "
                "Assign to an index of the tensor itself, as in x[i] = y, or clone() the view"
            )
        try:
            result = self._by_rule(args, kwargs)
        except _Refused as refused:
            result, why = _NO_RESULT, refused.__cause__
        if result is _NO_RESULT:
            result = self._otherwise(args, kwargs, why)
            del why  # its traceback holds this frame
        for stand_in in stand_ins:
            for output in find_dtensors([result]):
                output._note_if_view_of(stand_in, stand_in, name in advice.VIEWS)
        if mesh.find_asker is not None and _may_be_an_optimizers(name, result):
            return automatic.for_optimizer(name, operands[0], result)
        return result

    @property
    def _names(self) -> Sequence[str]:
        return self.rule.operand_names if self.rule else ()

    def _by_rule(self, args: Args, kwargs: Kwargs) -> Any:
        if self.rule is None:
            raise _Refused
        return self._recorded(partial(_run, self.rule, self.operator, self.overrides), args, kwargs)

    def _on_replicas(self, args: Args, kwargs: Kwargs) -> Any:
        written = advice.written_by(self.operator.__name__, args, kwargs)
        if written and not isinstance(written[0], DTensorBase):  # its history, too, is a plain tensor's
            args, kwargs = map_dtensors(lambda tensor: tensor.to_local(), (args, kwargs))
            return self.operator(*args, **kwargs)
        run = partial(find_dtensors(args, kwargs)[0]._run_on_replicas, self.operator)
        return self._recorded(run, args, kwargs)

    def _recorded(self, run: Callable[[Args, Kwargs], tuple[Any, GradientHints]], args: Args, kwargs: Kwargs) -> Any:
        first, values = find_dtensors(args, kwargs)[0], _flattened((*args, *kwargs.values()))
        if not first._needs_history(values, {}):
            return run(args, kwargs)[0]
        if any(map(_is_plain_with_history, values)) and moves.lists_for(first.device_mesh):
            args, kwargs = map_dtensors(partial(_as_replica, first), (args, kwargs), type(first._local))
        return first._record(self.operator.__name__, run, args, kwargs)

    def _otherwise(self, args: Args, kwargs: Kwargs, why: BaseException | None) -> Any:
        """The rule has refused, or there is none."""
        name, rule, operands = self.operator.__name__, self.rule, find_dtensors(args, kwargs)
        lists = moves.lists_for(operands[0].device_mesh)
        may_run_whole = rule is None or rule._yields_to_operator()
        reason = ""
        try:
            if may_run_whole and not (any(each._is_split() for each in operands) or (rule and self.overrides.on_plan)):
                return self._on_replicas(args, kwargs)
            if lists and (result := self._with_moves(args, kwargs, lists, may_run_whole)) is not _NO_RESULT:
                return result
        except NotLocal as error:
            reason = f"It cannot run on each rank's replicas, since {error}. " * bool(str(error))
        except Exception:
            if rule is None or lists:
                raise
        if rule is None:
            described = advice.describe((), args, kwargs)
            raise NoRuleError(
                f"{name} has no layout rule, and got {described}. {reason}" + advice.without_rule(name, args, kwargs)
            )
        raise self._refusal(args, kwargs, why) from why

    def _with_moves(self, args: Args, kwargs: Kwargs, lists: Any, may_run_whole: bool) -> Any:
        name, rule, operands = self.operator.__name__, self.rule, find_dtensors(args, kwargs)

        def settled(tensor: Any) -> Any:
            is_ours = isinstance(tensor, DTensorBase)
            return moves.moved(name, tensor, tensor._layout.sharding.reduced(), lists) if is_ours else tensor

        by_parts = operands[0]._by_parts.get(name) if may_run_whole else None
        if by_parts and (result := by_parts(settled, *args, **kwargs)) is not None:
            return result
        written = find_dtensors(advice.written_by(name, args, kwargs))
        keeps_first = bool(written) and written[0] is operands[0]
        if rule is not None and rule._allows_moves(kwargs) and len(written) == keeps_first:
            for_backward = operands[0]._needs_history(tuple(operands), {})
            key, accepts = (rule, self.operator, for_backward), partial(self._accepts, for_backward=for_backward)
            targets = automatic.chosen(key, accepts, args, kwargs, keeps_first, rule._is_of_factors)
            if targets is not None:
                return automatic.call_moved(self._by_rule, name, args, kwargs, targets, lists)
        if not may_run_whole or any(each._is_split() for each in written):
            return _NO_RESULT
        stays = [any(each is own for own in written) for each in operands]
        targets = [x._layout.sharding if own else new for x, new, own in zip(operands, replicas(operands), stays)]
        return automatic.call_moved(self._on_replicas, name, args, kwargs, targets, lists)

    def _accepts(self, args: Args, kwargs: Kwargs, for_backward: bool = False) -> bool:
        assert self.rule is not None
        operands = find_dtensors(args, kwargs)
        try:
            plan = decide(self.rule, self.operator, prepare(self.rule, args, kwargs)[2], operands[0].device_mesh)
            with_shapes(plan, self.operator, args, kwargs)
        except Exception:  # a trial layout that crashes the rule is no way out either
            return False
        return not (for_backward and plan.lacks_gradient(operands))

    def _refusal(self, args: Args, kwargs: Kwargs, why: BaseException | None) -> RefusalError:
        if not self.overrides.advise:
            return RefusalError(why)
        name, reason = self.operator.__name__, " ".join(str(why).split()).rstrip(".")
        if name in ("stack", "linalg_vector_norm") and "Partial status (norm" in reason:  # as in torch's clipping
            reason += ". To clip gradients, call hyper_parallel.mc2.clip_grad_norm_"
        return RefusalError(
            f"{name} refuses {advice.describe(self._names, args, kwargs)}: {reason}. "
            f"{advice.redistribution(name, self._accepts, self._names, args, kwargs)}."
        )


def _may_be_an_optimizers(name: str, result: Any) -> bool:
    return name == "new_zeros" or (isinstance(result, DTensorBase) and result._layout.is_partial())


def _is_plain_with_history(value: Any) -> bool:
    return not isinstance(value, DTensorBase) and getattr(value, "requires_grad", False) and bool(framework_of(value))


def _as_replica(like: Any, tensor: Any) -> Any:
    if not _is_plain_with_history(tensor):
        return tensor
    return like.from_local(tensor, like.device_mesh, [Replicate()] * like.device_mesh.ndim)


def _flattened(values: Any) -> Args:
    """torch's own search for a tensor that requires grad does not look into tuples, as in ``cat((a, b))``."""
    flat: list[Any] = []
    for value in values:
        flat += _flattened(value) if isinstance(value, (list, tuple)) else [value]
    return tuple(flat)


def _run(
    rule: DistributedOp, operator: Operator, overrides: Overrides, args: Args, kwargs: Kwargs
) -> tuple[Any, GradientHints]:
    operands = find_dtensors(args, kwargs)
    mesh = operands[0]._layout.mesh
    try:
        local_args, local_kwargs, values = prepare(rule, args, kwargs)
        plan = _plan(rule, operator, values, mesh)
        layouts, provisional = plan.layouts, False
        if not (rule._states_shapes and plan.states_shapes):
            layouts, provisional = _shaped(plan, operator, args, kwargs)
        if INSIDE_RULE.get() and plan.lacks_gradient(operands) and moves.lists_for(mesh):
            raise ValueError("its backward would need communication")
    except (ValueError, NotImplementedError) as error:
        raise _Refused from error
    wraps_plainly = type(rule).wrap_output is DistributedOp.wrap_output
    if overrides.on_plan is not None:
        is_plain = plan.kernel is None and wraps_plainly
        overrides.on_plan(operator.__name__, layouts, (local_args, local_kwargs) if is_plain else None)

    # Only from a plan's second use: most plans that are used once never are again.
    repeats = plan.used and not (plan.weighted or overrides.on_plan) and rule._is_pure
    repeats = repeats and not (args and args[-1] is None and local_args[-1])  # a shortcut would not fill in a group
    counts = [each._write_count() for each in operands] if repeats else []
    local_result = (plan.kernel or operator)(*local_args, **local_kwargs)
    if provisional:
        layouts = confirmed(layouts, plan.layouts, local_result)
    if wraps_plainly:
        result = rule.wrap_output(local_result, layouts)
    else:
        result = _wrap_with_shapes(rule, local_result, layouts)
    if plan.weighted:
        _inherit_weight(result, operands)
    if writes_in_place(operator.__name__, kwargs) and _is_first_argument(result, args):
        repeats = repeats and args[0]._layout == result._layout
        args[0]._set_layout(result._layout)
        result = args[0]
    if repeats and not (mesh.find_asker and _may_be_an_optimizers(operator.__name__, result)):
        only_reads = None not in counts and counts == [each._write_count() for each in operands]
        hints = plan.hints if only_reads and not plan.hints.writes else None
        shortcut.record(rule, operator, args, kwargs, plan.kernel or operator, result, layouts, hints)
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
DTensorBase._shortcut_before = shortcut.tried_before
DTensorBase._moved_if_asked = moves.moved_if_asked
