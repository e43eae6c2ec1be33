"""One call on one rank, as a rule's kernel sees it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hyper_parallel.core.dtensor.base import Args, Kwargs, framework_of
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.random import next_seed
from hyper_parallel.core.dtensor.sharding import LINEAR, Shape, span
from hyper_parallel.core.shard.ops.factors.expand import Adjustment, Solution
from hyper_parallel.core.shard.ops.factors.operands import Path


class Site:
    def __init__(
        self, solution: Solution, mesh: DeviceMesh, operator: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> None:
        self._solution, self._mesh, self._operator = solution, mesh, operator
        self._positional = len(args)
        self._arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        #: The inputs as they were passed, before any slicing.
        self.given = [_at(self._arguments, operand.path) for operand in solution.operands]

    @property
    def kernels(self) -> Any:
        """The framework's local computations."""
        return next(filter(None, map(framework_of, self.given)))._kernels

    def run(self) -> Any:
        solution = self._solution
        inputs = [
            self._adjusted(value, operand.shape, solution.adjustments[operand])
            if operand in solution.adjustments
            else value
            for operand, value in zip(solution.operands, self.given)
        ]
        return self.call(*inputs) if solution.factors.kernel is None else solution.factors.kernel(self, *inputs)

    def call(self, *inputs: Any) -> Any:
        """The operator as the program called it, on these inputs."""
        arguments = self._arguments
        for operand, value in zip(self._solution.operands, inputs):
            arguments = _replaced(arguments, operand.path, value)
        values = list(arguments.items())
        return self._operator(*[value for _, value in values[: self._positional]], **dict(values[self._positional :]))

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """The same operator, with other arguments."""
        return self._operator(*args, **kwargs)

    def is_split(self, *labels: Hashable) -> bool:
        return bool(self._axes(labels))

    def groups(self, labels: Iterable[Hashable]) -> list[Any]:
        """The process groups across which these labels are split."""
        return [self._mesh.get_group(axis) for axis in self._axes(labels)]

    def start(self, label: Hashable) -> int:
        """Where this rank's part of a label begins."""
        mesh, solution = self._mesh, self._solution
        return span(solution.sizes[label], solution.axes.get(label, ()), mesh.mesh_shape, mesh.coordinate)[0]

    def local_shape(self) -> Shape:
        """Of the first output."""
        sharding, shape = self._solution.outputs[0]
        return sharding.local_shape(shape, self._mesh.mesh_shape, self._mesh.coordinate)

    def seeded(self, labels: Iterable[Hashable], like: Any) -> AbstractContextManager[None]:
        """Random draws that differ between blocks of these labels, and agree everywhere else."""
        block = [self.start(label) for label in labels]
        token, recomputing = self.kernels.name_random_call()
        return self.kernels.seeded(next_seed(self._mesh, token, recomputing, block), like)

    def _axes(self, labels: Iterable[Hashable]) -> list[int]:
        axes = [axis for label in labels for axis in self._solution.axes.get(label, ())]
        return sorted(axis for axis in axes if self._mesh.mesh_shape[axis] > 1)

    def _adjusted(self, value: Any, shape: Shape, adjustment: Adjustment) -> Any:
        divisor, source, target = adjustment
        if framework_of(value) is not None:
            value = value / divisor if divisor > 1 else value
            value = self.kernels.redistribute_local(value, shape, self._mesh, source, target)
            # Every piece of a non-linear reduction gets the whole gradient, and a replicated member must count it once.
            copies = zip(source.partial, target.partial, self._mesh.coordinate)
            repeated = any(index and not old and new not in (None, *LINEAR) for old, new, index in copies)
            return self.kernels.with_zero_gradient(value) if repeated else value
        for kind, index in zip(target.partial, self._mesh.coordinate):
            if index and kind in ("sum", "prod"):
                return type(value)(kind == "prod")
        return value


def _at(container: Any, path: Path) -> Any:
    for key in path:
        container = container[key]
    return container


def _replaced(container: Any, path: Sequence[Any], value: Any) -> Any:
    if not path:
        return value
    changed = dict(container) if isinstance(container, dict) else list(container)
    changed[path[0]] = _replaced(container[path[0]], path[1:], value)
    return type(container)(changed)
