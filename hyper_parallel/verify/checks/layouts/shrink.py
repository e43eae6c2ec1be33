"""Makes a failing case smaller, by ``Case.complexity``, for as long as it fails in the same way."""

from collections.abc import Callable, Iterator, Sequence

from ...numerics.geometry import Layout, Mesh
from ...specs import OpSpec, Sample
from ...specs.derived import Derived
from .case import SIZINGS, Case, Combination, reductions


def shrink(case: Case, spec: OpSpec, still_fails: Callable[[Case], bool]) -> Case:
    while True:
        smaller = {other for other in _variants(case, spec) if other.complexity() < case.complexity()}
        ordered = sorted(smaller, key=lambda other: (other.complexity(), other.encoded()))
        found = next(filter(still_fails, ordered), None)
        if found is None:
            return case
        case = found


def shortest_history(history: Sequence[Case], still_fails: Callable[[Sequence[Case]], bool]) -> Sequence[Case]:
    """Halve the calls that come before a failure, while one half is enough to cause it."""
    while len(history) > 1:
        middle = len(history) // 2
        enough = next(filter(still_fails, (history[:middle], history[middle:])), None)
        if enough is None:
            break
        history = enough
    return history


def _variants(case: Case, spec: OpSpec) -> Iterator[Case]:
    for sizing in SIZINGS:
        yield case._replace(sizing=sizing)
    yield case._replace(mesh=Mesh(case.mesh.shape))
    call, signature = spec.calls[case.combination.sample], _signature(spec.calls[case.combination.sample])
    for number, other in spec.calls.items():
        is_plainer = number < len(spec.samples) or (isinstance(call, Derived) and other is call.parent)
        if is_plainer and _signature(other) == signature:
            yield case._replace(combination=case.combination._replace(sample=number))
    for mesh, combination in _neighbours(case.mesh, case.combination, spec):
        yield Case(mesh, combination, case.sizing)
        yield Case(mesh, combination, "even")


def _neighbours(mesh: Mesh, combination: Combination, spec: OpSpec) -> Iterator[tuple[Mesh, Combination]]:
    index, group, layouts = combination

    def each(change: Callable[[Layout], Layout]) -> tuple[Layout | None, ...]:
        return tuple(layout and change(layout) for layout in layouts)

    for axis, size in enumerate(mesh.shape):
        if mesh.ndim > 1 and axis != group:
            moved = None if group is None else group - (group > axis)
            fewer = each(lambda layout: layout.without(axis))  # noqa: B023  (called at once)
            yield mesh._replace(shape=mesh.shape[:axis] + mesh.shape[axis + 1 :]), Combination(index, moved, fewer)
        for fewer_ranks in {2, 3, size // 2} if size > 2 else ():
            if fewer_ranks > 1:
                yield mesh._replace(shape=(*mesh.shape[:axis], fewer_ranks, *mesh.shape[axis + 1 :])), combination
        yield mesh, Combination(index, group, each(lambda layout: layout.replicating(axis)))  # noqa: B023

    tensors = spec.calls[index].tensors
    for position, layout in enumerate(layouts):
        simpler = [Layout.whole(len(tensors[position].dims), mesh)]
        simpler += [layout.replicating(axis) for axis in range(mesh.ndim)] if layout else []
        # A rule that ignores an input is wrong for its shards as well as for its pieces.
        for axis in range(mesh.ndim):
            if layout and layout.partial[axis]:
                free = layout.replicating(axis)
                simpler += [
                    free._replace(dims=(*free.dims[:dim], (*axes, axis), *free.dims[dim + 1 :]))
                    for dim, axes in enumerate(free.dims)
                ]
        for new in simpler:
            yield mesh, Combination(index, group, (*layouts[:position], new, *layouts[position + 1 :]))
    in_order = each(lambda layout: layout._replace(dims=tuple(tuple(sorted(axes)) for axes in layout.dims)))
    yield mesh, Combination(index, group, in_order)


def _signature(call: Sample) -> tuple[object, ...]:
    return call.has_group, *((len(arg.dims), reductions(arg)) for arg in call.tensors)
