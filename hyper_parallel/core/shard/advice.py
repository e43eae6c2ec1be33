"""One-line messages for calls that cannot go ahead, with the smallest ``redistribute`` that would let them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, find_dtensors, writes_in_place
from hyper_parallel.core.dtensor.sharding import Sharding, to_placements
from hyper_parallel.core.shard.alternatives import Accepts, cheapest_accepted

_VIEW_NAMES = """__getitem__ adjoint as_strided broadcast_to chunk conj diagonal dsplit expand expand_as flatten hsplit
imag linalg_diagonal moveaxis movedim narrow permute ravel real reshape reshape_as select slice_inverse split
split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten unfold unsqueeze view
view_as view_as_complex view_as_real vsplit atleast_1d atleast_2d atleast_3d DiagonalView"""
#: Operators whose result shares its input's memory, so that a program may write through it.
VIEWS = frozenset(_VIEW_NAMES.split()) | {"align_to", "refine_names", "rename"}  # those are in an older torch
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
    operands, written = _named_operands((), args, kwargs), written_by(name, args, kwargs)
    start = "Register a DistributedOp for it, or call it on plain tensors: "
    if not written and name not in VIEWS:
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
        written_by(name, args, kwargs)
    )


def redistribution(name: str, accepts: Accepts, names: Sequence[str], args: Args, kwargs: Kwargs) -> str:
    """``redistribute`` makes a copy. So a tensor that the call writes to stays where it is, if that is possible."""
    operands, written = _named_operands(names, args, kwargs), written_by(name, args, kwargs)
    if kwargs.get("out") is not None:
        return "Call it without out=, and write the result with out.copy_(result)"
    if written and not isinstance(written[0], DTensorBase):
        wholes = " and ".join(f"{label}.full_tensor()" for label, _ in operands)
        return f"It writes to a plain tensor, which every rank holds whole, so pass {wholes}"
    tensors, (label, first) = [tensor for _, tensor in operands], operands[0]
    # The same tensor may also be a later argument, and there a copy will do.
    writes_first = bool(written) and first is written[0]
    for keeps_first in dict.fromkeys((writes_first, False)):
        if (trial := cheapest_accepted(accepts, args, kwargs, tensors, _axes_changed, keeps_first)) is None:
            continue
        fixes = [
            f"{own}.redistribute(mesh, {_placed(tensor, new)})"
            for (own, tensor), new in zip(operands, trial)
            if new != tensor._layout.sharding
        ]
        moves_first = trial[0] != first._layout.sharding
        if writes_first and moves_first:
            copy, home = _copy_name(label), _placed(first, first._layout.sharding.reduced())
            back = f"{label}.copy_({copy}.redistribute(mesh, {home}))"
            return f"Call it on {copy} = {' and '.join(fixes)}. That makes a copy, so bring the result back with {back}"
        return f"It is valid after {' and '.join(fixes)}" + _NO_VIEW * (name in VIEWS and moves_first)
    return "No redistribute was found that makes this call valid"


def _axes_changed(tensor: DTensorBase, sharding: Sharding, distance: int) -> int:
    return distance


def written_by(name: str, args: Args, kwargs: Kwargs) -> list[Any]:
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
