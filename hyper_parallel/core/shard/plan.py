"""What a rule decided for one kind of call, under either of upstream's protocols."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import Args, DTensorBase, GradientHints, Kwargs, find_dtensors, map_dtensors
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import nonlinear_kinds
from hyper_parallel.core.shard.errors import RuleError
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.parallel_ops_register import SHAPE_FUNCTIONS

Layouts = tuple[Layout | None, ...]


class LegacyValues(NamedTuple):
    """The cache values of a rule whose ``preprocess`` returns None."""

    layouts: Layouts
    extra_args: list[Any]


class Shaped(NamedTuple):
    """A plan's layouts with the outputs' global shapes, for one signature of arguments."""

    layouts: Layouts
    #: They were traced for even inputs. If the kernel then contradicts them, it reads its rank, and is taken as even.
    provisional: bool = False


class Plan:
    __slots__ = ("hints", "kernel", "layouts", "shaped", "states_shapes", "used", "weighted")

    def __init__(self, layouts: Layouts, kernel: Callable[..., Any] | None, hints: GradientHints) -> None:
        self.layouts = layouts
        self.kernel = kernel
        self.hints = hints
        self.states_shapes = True
        self.weighted = self.used = False
        for layout in layouts:
            if layout is not None:
                self.states_shapes &= layout.tensor_shape is not None
                self.weighted |= "weighted" in layout._partial
        self.shaped: dict[Any, Shaped] = {}

    def lacks_gradient(self, operands: Sequence[DTensorBase]) -> bool:
        """Whether backward would meet a pending reduction that it cannot pass without communicating."""
        if self.hints.whole_gradient or not self.hints.differentiable:
            return False
        layouts = [*filter(None, self.layouts), *(each._layout for each in operands)]
        return any(nonlinear_kinds(layout._partial, layout.mesh_shape) for layout in layouts)


def prepare(rule: DistributedOp, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Sequence[Any]]:
    """Step 1: the local arguments and the cache values."""
    prepared = rule.preprocess(args, kwargs)
    if prepared is not None:
        return prepared
    values = [*args, *kwargs.values()]
    suffix = rule.infer_layout_suffix
    if suffix == "WithTupleExpand":
        values = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    layouts = tuple(value._layout if isinstance(value, DTensorBase) else None for value in values)
    extra = [value for value in values if value is not None and not isinstance(value, DTensorBase)]
    if suffix == "WithShape":
        extra.append([value._shape if isinstance(value, DTensorBase) else None for value in values])
    elif suffix in ("Reshape", "Slice"):
        layouts = layouts[:1]
        target = [tuple(extra)] if suffix == "Reshape" and isinstance(extra[0], int) else extra
        extra = [*target, args[0]._shape]
    local_args, local_kwargs = map_dtensors(lambda tensor: tensor.to_local(), (args, kwargs))
    return local_args, local_kwargs, LegacyValues(layouts, extra)


def decide(rule: DistributedOp, operator: Callable[..., Any], values: Sequence[Any], mesh: DeviceMesh) -> Plan:
    """Steps 2 and 3: the output layouts and the local kernel."""
    if isinstance(values, LegacyValues):
        answer = rule.infer_layout(values.layouts, values.extra_args)
        if rule.infer_layout_suffix in ("Reshape", "Slice"):
            answer, *local_bounds = answer
            kernel: Callable[..., Any] | None = lambda local, *_, **__: operator(local, *local_bounds)  # noqa: E731
        else:
            kernel = rule.get_expand_impl(operator, answer, values.layouts, values.extra_args)
        return Plan(_checked(rule, answer, mesh), kernel, GradientHints())
    result = rule.infer_layout(values)
    if not (isinstance(result, tuple | list) and len(result) == 2 and not isinstance(result[1], Layout)):
        raise RuleError(f"{type(rule).__name__}.infer_layout must return (layouts, extra), not {result!r}")
    layouts = _checked(rule, result[0], mesh)
    return Plan(layouts, rule.get_expand_impl(operator, result, values), rule.gradient_hints(result, values))


def with_shapes(plan: Plan, operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> Shaped:
    """Give each layout its output's global shape, where that can be known before the kernel runs."""
    shapes_of = SHAPE_FUNCTIONS.get(operator.__name__)
    shapes, even = shapes_of(*args, **kwargs) if shapes_of else None, False
    if shapes is None and not plan.states_shapes:
        operands = find_dtensors(args, kwargs)
        shapes = operands[0]._trace_shapes(operator, args, kwargs)
        even = all(tensor._layout.sharding.is_even(tensor._shape, tensor.device_mesh.mesh_shape) for tensor in operands)
        if shapes is None and not even:
            raise ValueError(
                "the shards are uneven, and the outputs' global shapes cannot be traced on meta tensors; "
                "the rule can state them with Layout.set_tensor_meta"
            )
    if shapes is None or len(shapes) != len(plan.layouts):
        return Shaped(plan.layouts)
    layouts = tuple([layout and layout.__copy__() for layout in plan.layouts])
    for layout, shape in zip(layouts, shapes):
        if layout is not None and layout.tensor_shape is None:
            layout.tensor_shape = shape
    return Shaped(layouts, provisional=even)


def confirmed(traced: Layouts, unshaped: Layouts, local_result: Any) -> Layouts:
    """Drop each traced shape that does not give this rank the part that its kernel returned."""

    def fits(layout: Layout | None, local: Any) -> bool:
        if layout is None or layout.tensor_shape is None or len(layout.sharding.dims) != len(layout.tensor_shape):
            return True
        return (
            layout.sharding.local_shape(layout.tensor_shape, layout.mesh_shape, layout.mesh.coordinate) == local.shape
        )

    outputs = local_result if isinstance(local_result, tuple | list) else [local_result]
    if len(outputs) != len(traced):
        return traced
    return tuple([new if fits(new, local) else old for new, old, local in zip(traced, unshaped, outputs)])


def _checked(rule: DistributedOp, answer: Any, mesh: DeviceMesh) -> Layouts:
    """Private copies: a rule may hand back an input's layout, which its tensor still owns."""
    layouts = []
    for layout in answer if isinstance(answer, tuple | list) else [answer]:
        if layout is not None:
            try:
                if not isinstance(layout, Layout):
                    raise ValueError(f"{layout!r} is not a Layout")
                if layout.mesh != mesh:
                    raise ValueError(f"it is on mesh {layout.mesh}, and the inputs on {mesh}")
                layout.sharding  # noqa: B018  (validates)
            except ValueError as error:
                raise RuleError(f"{type(rule).__name__} returned an impossible layout: {error}") from None
            layout = layout.__copy__()
            layout.mesh = mesh
        layouts.append(layout)
    return tuple(layouts)
