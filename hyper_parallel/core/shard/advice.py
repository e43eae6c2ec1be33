"""One-line messages for calls that cannot go ahead, with the smallest ``redistribute`` that would let them."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, find_dtensors, map_dtensors, writes_in_place
from hyper_parallel.core.dtensor.sharding import Sharding, to_placements

#: Layouts to offer a rule before falling back to all-replicated inputs.
_MAX_TRIALS = 4000

_VIEW_NAMES = """__getitem__ adjoint as_strided broadcast_to chunk conj diagonal dsplit expand expand_as flatten hsplit
imag linalg_diagonal moveaxis movedim narrow permute ravel real reshape reshape_as select slice_inverse split
split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten unfold unsqueeze view
view_as view_as_complex view_as_real vsplit atleast_1d atleast_2d atleast_3d DiagonalView"""
#: Operators whose result shares its input's memory, so that a program may write through it.
_VIEWS = frozenset(_VIEW_NAMES.split()) | {"align_to", "refine_names", "rename"}  # those are in an older torch
_NO_VIEW = (
    ". That makes a copy, and a write to a view of it is lost. To write, assign to an index of the tensor itself, "
    "which needs no redistribute, as in x[i] = y"
)

_WRITER_NAMES = """batch_norm instance_norm native_batch_norm embedding_bag
all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all all_to_all_single broadcast
irecv recv reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor BatchNorm BatchNormExt"""
#: Operators that write to arguments, though their names do not say so. Then how MindSpore's begin.
_WRITERS = frozenset(_WRITER_NAMES.split())
_WRITING_PRIMITIVES = ("Inplace", "Assign", "Scatter", "Apply", "Adam", "SGD", "IndexAdd")


def describe(names: Sequence[str], args: Args, kwargs: Kwargs) -> str:
    """``x1 (8, 4) [Shard(0)], x2 (4, 6) [Replicate()] on mesh (tp=2)``"""
    operands = _named_operands(names, args, kwargs)
    meshes = {tensor.device_mesh for _, tensor in operands}
    parts = [f"{name} {tensor._shape} {list(tensor.placements)}" for name, tensor in operands]
    if len(meshes) == 1:
        return f"{', '.join(parts)} on mesh {meshes.pop()}"
    return ", ".join(f"{part} on {tensor.device_mesh!r}" for part, (_, tensor) in zip(parts, operands))


def without_rule(name: str, args: Args, kwargs: Kwargs) -> str:
    operands, written = _named_operands((), args, kwargs), _written(name, args, kwargs)
    start = "Register a DistributedOp for it, or call it on plain tensors: "
    if not written and name not in _VIEWS:
        fixes = [f"{label}.redistribute(mesh, {_everywhere(tensor)}).to_local()" for label, tensor in operands]
        return start + " and ".join(fixes)
    copies = " and ".join(f"{_copy_name(label)} = {label}.full_tensor()" for label, _ in operands)
    returns = [
        f"{label}.copy_(distribute_tensor({_copy_name(label)}, mesh, {_everywhere(tensor)}))"
        for label, tensor in (operands if written else operands[:1])
        if not written or any(tensor is each for each in written)
    ]
    if not returns:
        return start + copies
    when = "so bring the result back" if written else "so after any write to the result, bring it back"
    return f"{start}{copies}. That makes a copy, {when} with {' and '.join(returns)}"


def across_meshes(name: str, args: Args, kwargs: Kwargs) -> str:
    if len({frozenset(tensor.device_mesh.rank_list) for tensor in find_dtensors(args, kwargs)}) > 1:
        return (
            "They have different ranks, so pass full_tensor() of each but the first. If one was loaded from a file, "
            "it holds only one rank's part; torch.distributed.checkpoint saves and loads across meshes."
        )
    moved = "redistribute moves a tensor to another mesh of the same ranks."
    return moved + " It makes a copy, so leave the one that is written to where it is." * bool(
        _written(name, args, kwargs)
    )


def redistribution(
    name: str, accepts: Callable[[Args, Kwargs], bool], names: Sequence[str], args: Args, kwargs: Kwargs
) -> str:
    """Ask the rule itself, so that the advice holds for anyone's rule.

    ``redistribute`` makes a copy. So a tensor that the call writes to stays where it is, if any trial allows that.
    """
    operands, written = _named_operands(names, args, kwargs), _written(name, args, kwargs)
    if kwargs.get("out") is not None:
        return "Call it without out=, and write the result with out.copy_(result)"
    if written and not isinstance(written[0], DTensorBase):
        wholes = " and ".join(f"{label}.full_tensor()" for label, _ in operands)
        return f"It writes to a plain tensor, which every rank holds whole, so pass {wholes}"
    current = [tensor._layout.sharding for _, tensor in operands]
    replicated = tuple(Sharding.replicated(len(sharding.dims), len(sharding.partial)) for sharding in current)
    is_target = [bool(written) and tensor is written[0] for _, tensor in operands]
    # The same tensor may also be a later argument, and there a copy will do.
    is_target = [target and not any(is_target[:place]) for place, target in enumerate(is_target)]
    nearest = list(islice(_nearest_first(current), _MAX_TRIALS))
    others_replicated = tuple(old if target else new for old, new, target in zip(current, replicated, is_target))

    def moves_target(trial: Sequence[Sharding]) -> bool:
        return any(target and old != new for target, old, new in zip(is_target, current, trial))

    for trial in sorted((*nearest, others_replicated, replicated), key=moves_target):
        stand_ins = (tensor._placeholder(sharding) for (_, tensor), sharding in zip(operands, trial))
        if not accepts(*map_dtensors(lambda _, source=stand_ins: next(source), (args, kwargs))):  # type: ignore[misc]
            continue
        fixes = [
            f"{_copy_name(label)} = " * target + f"{label}.redistribute(mesh, {_placed(tensor, new)})"
            for (label, tensor), old, new, target in zip(operands, current, trial, is_target)
            if new != old
        ]
        label, first = operands[0]
        if moves_target(trial):
            back = f"{label}.copy_({_copy_name(label)}.redistribute(mesh, {_placed(first, current[0].reduced())}))"
            return f"Call it on {' and '.join(fixes)}. That makes a copy, so bring the result back with {back}"
        return f"It is valid after {' and '.join(fixes)}" + _NO_VIEW * (name in _VIEWS and trial[0] != current[0])
    return "No redistribute was found that makes this call valid"


def _written(name: str, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that a call writes to. Where that cannot be told, all that it may write to."""
    if name in _WRITERS or name.startswith(_WRITING_PRIMITIVES):
        return find_dtensors(args, kwargs)
    target = kwargs.get("out")
    if target is None and writes_in_place(name, kwargs):
        target = next(iter((*args, *kwargs.values())))
    return [] if target is None else list(target) if isinstance(target, list | tuple) else [target]


def _everywhere(tensor: DTensorBase) -> str:
    return _placed(tensor, Sharding.replicated(len(tensor._shape), tensor.device_mesh.ndim))


def _placed(tensor: DTensorBase, sharding: Sharding) -> str:
    return str(list(to_placements(sharding, tensor.device_mesh.mesh_shape)))


def _copy_name(label: str) -> str:
    """``args[0][1]`` gives ``copy_0_1``."""
    return "copy_" + "_".join(re.findall(r"\w+", label.removeprefix("args")))


def _named_operands(names: Sequence[str], args: Args, kwargs: Kwargs) -> list[tuple[str, DTensorBase]]:
    labels = [names[position] if position < len(names) else f"args[{position}]" for position in range(len(args))]
    return [each for label, value in (*zip(labels, args), *kwargs.items()) for each in _within(label, value)]


def _within(label: str, value: Any) -> Iterator[tuple[str, DTensorBase]]:
    if isinstance(value, DTensorBase):
        yield label, value
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _within(f"{label}[{position}]", item)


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
