"""A function from operands to ``Factors``, as a ``DistributedOp``."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import product, repeat
from typing import Any, TypeVar

from hyper_parallel.core.dtensor.base import Args, GradientHints, Kwargs, writes_in_place
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import ANY_LENGTH, Shape, Sharding
from hyper_parallel.core.shard.cache import Frozen
from hyper_parallel.core.shard.ops.factors.expand import Grid, Solution, expand, label_sizes, output_shapes
from hyper_parallel.core.shard.ops.factors.model import Factors
from hyper_parallel.core.shard.ops.factors.operands import Operand, restore, strip
from hyper_parallel.core.shard.ops.factors.patterns import as_factors
from hyper_parallel.core.shard.ops.factors.site import Site
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.parallel_ops_register import SHAPE_FUNCTIONS

Describe = Callable[..., Factors]
F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONS: dict[str, tuple[Describe, bool]] = {}


class _Unplaced(Operand):
    def __getattribute__(self, name: str) -> Any:
        if name in ("sharding", "is_split"):
            raise LookupError(name)
        return super().__getattribute__(name)


class FactorRule(DistributedOp):
    """Its cache values are the DTensors' layouts, in order, and then the rest of the call."""

    _states_shapes = _is_of_factors = True
    #: The function of a user's rule, and whether numbers are operands.
    _own: tuple[Describe, bool] | None = None

    def __init__(self, op_name: str) -> None:
        """The name selects the function, so a user's subclass is made like any other rule."""
        if not self._own and op_name not in _FUNCTIONS:
            raise ValueError(
                f"no built-in rule is named {op_name!r}; for a new operator, use factor_rule or DistributedOp"
            )
        super().__init__(op_name)
        self._describe, self._numbers = self._own or _FUNCTIONS[op_name]
        self._in_place = writes_in_place(op_name, {})
        self._is_pure = type(self) is FactorRule or "_own" in vars(type(self))  # a subclass may do anything in any step

    def preprocess(self, args: Args, kwargs: Kwargs) -> tuple[Any, Kwargs, list[Any]]:
        values: list[Any] = []
        local_args, known = strip(args, values, self._numbers)
        if not kwargs:
            values.append(Frozen(((), *known)))
            return local_args, kwargs, values
        local_values, known_by_name = strip(kwargs.values(), values, self._numbers)
        values.append(Frozen((tuple(kwargs), *known, *known_by_name)))
        return local_args, dict(zip(kwargs, local_values)), values

    def infer_layout(self, cache_values: Sequence[Any], *_: Any) -> tuple[tuple[Layout, ...], None]:
        solution, mesh = self._solution(cache_values), cache_values[0].mesh
        outputs = []
        for sharding, shape in solution.outputs:
            outputs.append(Layout.from_sharding(mesh, sharding))
            outputs[-1].tensor_shape = shape
        return tuple(outputs), None

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Any, cache_values: Sequence[Any], *_: Any
    ) -> Callable[..., Any] | None:
        solution, mesh = self._solution(cache_values), cache_values[0].mesh
        if solution.factors.kernel is None and not solution.adjustments:
            return None
        return lambda *args, **kwargs: Site(solution, mesh, func, args, kwargs).run()

    def gradient_hints(self, infer_result: Any, cache_values: Sequence[Any]) -> GradientHints:
        return self._solution(cache_values).hints

    def _solution(self, cache_values: Sequence[Any]) -> Solution:
        *layouts, call = cache_values
        grid = Grid(layouts[0].mesh.mesh_shape, layouts[0].mesh.axis_names)
        return solve(self, call, tuple([layout.sharding for layout in layouts]), grid)

    @cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self._describe).parameters)

    def _yields_to_operator(self) -> bool:
        return self._own is None

    def is_data(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether its factors for this call are the same on any mesh, and the operator itself is the kernel."""
        args, kwargs, operands = restore(self.preprocess(args, kwargs)[2][-1], repeat(None), (), self._parameters)
        for operand in operands:
            operand.__class__ = _Unplaced
        try:
            factors = as_factors(self._describe, args, kwargs)
        except (LookupError, TypeError, ValueError):
            return False
        return self._is_pure and not (factors.kernel or factors.regroup or factors.grouped or factors.nonempty)

    def factors(self, call: Frozen, shardings: Any, mesh_shape: Shape) -> Factors:
        args, kwargs, operands = restore(call, shardings, mesh_shape, self._parameters)
        try:
            factors = as_factors(self._describe, args, kwargs)
        except TypeError:
            try:
                inspect.signature(self._describe).bind(*args, **kwargs)
            except TypeError as error:
                raise ValueError(f"these arguments are not supported ({error})") from None
            raise
        for operand in operands:
            if operand.dtype is not None and operand not in factors.inputs and operand not in factors.ignored:
                raise ValueError(f"{operand} must not be a tensor")
        factors.in_place |= self._in_place
        return factors


@lru_cache(maxsize=4096)
def solve(rule: FactorRule, call: Frozen, shardings: tuple[Sharding, ...], grid: Grid) -> Solution:
    """No rank appears in this, so ranks that share a process can share it."""
    factors = rule.factors(call, shardings, grid.shape)
    for operand, axis in product(factors.written, range(len(grid.shape))):
        if operand.sharding is None:
            raise ValueError(f"{operand} is written to, so it must be a DTensor")
        is_sharded = operand.sharding.dim_of(axis) is not None
        if grid.shape[axis] > 1 and not is_sharded and not all(each.is_replicated_on(axis) for each in shardings):
            raise ValueError(f"{operand} is written to, so axis {grid.names[axis]!r} must shard it or split no input")
    solution = expand(factors, grid)
    return solution._replace(hints=replace(solution.hints, writes=True)) if factors.written else solution


@lru_cache(maxsize=4096)
def _shapes(rule: FactorRule, call: Frozen) -> list[Shape | None] | None:
    try:
        factors = rule.factors(call, repeat(None), ())
        shapes = output_shapes(factors, label_sizes(factors))
        return None if any(ANY_LENGTH in shape for shape in shapes) else list(shapes)
    except ValueError:  # another rule for this operator may take what this one does not
        return None


def _shapes_of_call(rule: FactorRule, /, *args: Any, **kwargs: Any) -> list[Shape | None] | None:
    return _shapes(rule, rule.preprocess(args, kwargs)[2][-1])


def factor_rule(names: str, *, numbers: bool = False, kind: type[FactorRule] = FactorRule) -> Callable[[F], F]:
    """Register a function as the rule of the operators in ``names``. With ``numbers``, numbers are operands too."""

    def register(describe: F) -> F:
        for name in names.split():
            _FUNCTIONS[name] = describe, numbers
            SHAPE_FUNCTIONS[name] = partial(_shapes_of_call, kind(name))
        return describe

    return register
