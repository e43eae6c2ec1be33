"""The base class of layout rules."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hyper_parallel.core.dtensor.base import Args, GradientHints, Kwargs, rebuild, wrap_local
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.shard.errors import RuleError
from hyper_parallel.core.shard.ops.parallel_ops_register import register_distributed_op

__all__ = ["DistributedOp"]


class DistributedOp:
    """Says which layouts an operator accepts, and which it returns. Constructing one registers it.

    Each call takes five steps; 2 and 3 are cached by the cache values, which must hold all that they read.

    1. ``preprocess(args, kwargs)`` gives ``(local_args, local_kwargs, cache_values)``.
    2. ``infer_layout(cache_values)`` gives ``(layouts, extra)``, or refuses with a ValueError.
    3. ``get_expand_impl(func, infer_result, cache_values)`` may give a replacement for the local call.
    4. The local call runs.
    5. ``wrap_output(result, layouts)`` makes DTensors.

    If ``preprocess`` returns None, the older protocol applies: ``infer_layout(layouts, extra_args)`` gives
    the layouts alone, and step 3 is ``get_expand_impl(func, output_layout, layouts, extra_args)``.
    """

    #: What error messages call the positional arguments.
    operand_names: Sequence[str] = ()
    #: For the older protocol: "WithShape", "WithTupleExpand", "Reshape" or "Slice".
    infer_layout_suffix = ""
    _allow_partial_inputs = False
    #: The rule checks the arguments' shapes and states every output's, so the dispatcher need do neither.
    _states_shapes = False
    #: It slices a replicated operand to match the others.
    _is_of_factors = False
    #: Whether a repeated call may skip the five steps.
    _is_pure = False

    def __init__(self, op_name: str) -> None:
        self.op_name = op_name
        register_distributed_op(op_name, self)

    def preprocess(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Sequence[Any]] | None:
        return None

    def infer_layout(self, cache_values: Sequence[Any], *extra_args: Any) -> Any:
        """By default the output lies as the first distributed input does."""
        layouts = [value for value in cache_values if isinstance(value, Layout)]
        if not self._allow_partial_inputs:
            self._check_partial_inputs(layouts)
        return (layouts[0],) if extra_args else ((layouts[0],), None)

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Any, cache_values: Sequence[Any], *extra_args: Any
    ) -> Callable[..., Any] | None:
        return None

    def gradient_hints(self, infer_result: Any, cache_values: Sequence[Any]) -> GradientHints:
        return _NO_HINTS

    def wrap_output(self, py_output: Any, output_layouts: Sequence[Layout | None] | Layout) -> Any:
        layouts = (output_layouts,) if isinstance(output_layouts, Layout) else output_layouts
        several = isinstance(py_output, (tuple, list))
        if len(layouts) != (len(py_output) if several else 1):
            count = len(py_output) if several else 1
            raise RuleError(f"{type(self).__name__} gave {len(layouts)} layouts for {count} outputs")
        if not several:
            return py_output if layouts[0] is None else wrap_local(py_output, layouts[0])
        outputs = [local if layout is None else wrap_local(local, layout) for local, layout in zip(py_output, layouts)]
        return rebuild(py_output, outputs) if isinstance(py_output, tuple) else tuple(outputs)

    def _yields_to_operator(self) -> bool:
        """Whether a call that it refuses may run on replicas, as if there were no rule."""
        return False

    def _allows_moves(self, kwargs: Kwargs) -> bool:
        """False if what a call means depends on where its operands lie."""
        return True

    def _check_partial_inputs(self, layouts: Iterable[Layout | None]) -> None:
        for position, layout in enumerate(layouts):
            if layout is not None and layout.is_partial():
                raise ValueError(f"input {position} has Partial status, which {self.op_name} cannot take")


_NO_HINTS = GradientHints()
