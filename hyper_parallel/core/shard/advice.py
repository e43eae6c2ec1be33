"""One-line messages for calls that cannot go ahead, with the smallest ``redistribute`` that would let them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, find_dtensors, map_dtensors
from hyper_parallel.core.dtensor.sharding import Sharding, to_placements

#: Layouts to offer a rule before falling back to all-replicated inputs.
_MAX_TRIALS = 4000


def describe(names: Sequence[str], args: Args, kwargs: Kwargs) -> str:
    """``x1 (8, 4) [Shard(0)], x2 (4, 6) [Replicate()] on mesh (tp=2)``"""
    operands = _named_operands(names, args, kwargs)
    meshes = {tensor.device_mesh for _, tensor in operands}
    parts = [f"{name} {tensor._shape} {list(tensor.placements)}" for name, tensor in operands]
    if len(meshes) == 1:
        return f"{', '.join(parts)} on mesh {meshes.pop()}"
    return ", ".join(f"{part} on {tensor.device_mesh!r}" for part, (_, tensor) in zip(parts, operands))


def without_rule(args: Args, kwargs: Kwargs) -> str:
    fixes = [
        f"{name}.redistribute(mesh, [{', '.join(['Replicate()'] * tensor.device_mesh.ndim)}]).to_local()"
        for name, tensor in _named_operands((), args, kwargs)
    ]
    return f"Register a DistributedOp for it, or call it on plain tensors: {' and '.join(fixes)}"


def redistribution(accepts: Callable[[Args, Kwargs], bool], names: Sequence[str], args: Args, kwargs: Kwargs) -> str:
    """Ask the rule itself, so that the advice holds for anyone's rule."""
    operands = _named_operands(names, args, kwargs)
    current = [tensor._layout.sharding for _, tensor in operands]
    replicated = tuple(Sharding.replicated(len(sharding.dims), len(sharding.partial)) for sharding in current)
    for trial in (*islice(_nearest_first(current), _MAX_TRIALS), replicated):
        stand_ins = (tensor._placeholder(sharding) for (_, tensor), sharding in zip(operands, trial))
        if accepts(*map_dtensors(lambda _, source=stand_ins: next(source), (args, kwargs))):  # type: ignore[misc]
            fixes = [
                f"{name}.redistribute(mesh, {list(to_placements(new, tensor.device_mesh.mesh_shape))})"
                for (name, tensor), old, new in zip(operands, current, trial)
                if new != old
            ]
            return f"It is valid after {' and '.join(fixes)}"
    return "No redistribute was found that makes this call valid"


def _named_operands(names: Sequence[str], args: Args, kwargs: Kwargs) -> list[tuple[str, DTensorBase]]:
    labels = [names[position] if position < len(names) else f"args[{position}]" for position in range(len(args))]
    named = []
    for label, value in (*zip(labels, args), *kwargs.items()):
        if isinstance(value, DTensorBase):
            named.append((label, value))
        else:
            named += [(f"{label}[{position}]", tensor) for position, tensor in enumerate(find_dtensors([value]))]
    return named


def _nearest_first(current: list[Sharding]) -> Iterator[tuple[Sharding, ...]]:
    """Other shardings of the operands, by the number of axes moved, fewest first."""
    rings = [[[sharding]] for sharding in current]  # rings[operand][distance]
    seen = [{sharding} for sharding in current]
    reach = len(current[0].partial)
    for total in range(1, reach * len(current) + 1):
        for own, known in zip(rings, seen):
            if len(own) <= reach:
                own.append([*dict.fromkeys(new for old in own[-1] for new in _moves(old) if new not in known)])
                known.update(own[-1])
        for distances in _splits(total, len(current), reach):
            yield from product(*[own[distance] for own, distance in zip(rings, distances)])


def _splits(total: int, parts: int, most: int) -> Iterator[tuple[int, ...]]:
    if parts == 0:
        yield ()
        return
    for first in range(min(total, most), max(0, total - most * (parts - 1)) - 1, -1):
        for rest in _splits(total - first, parts - 1, most):
            yield (first, *rest)


def _moves(sharding: Sharding) -> Iterator[Sharding]:
    """Every way to give one axis another role, other than Partial."""
    for axis in range(len(sharding.partial)):
        dims = tuple(tuple(other for other in axes if other != axis) for axes in sharding.dims)
        free = Sharding(dims, sharding.partial).with_partial(axis, None)
        yield free
        for dim, axes in enumerate(dims):
            for position in range(len(axes), -1, -1):
                yield free.with_dim(dim, (*axes[:position], axis, *axes[position:]))
