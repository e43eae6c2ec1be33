"""Whose part a pickled DTensor holds.

A pickle has one rank's part, and its mesh comes back as the reader's. A part that is not the reader's therefore gets
no layout. Whatever would take it for the reader's asks for the layout first, and is refused there.
"""

from typing import Any

from hyper_parallel.core.dtensor.base import DTensorBase, ForeignPart
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Shape, span
from hyper_parallel.platform import get_platform

#: The rank that pickled a tensor, and the number of ranks in its job.
Owner = tuple[int, int]


def owner_of(tensor: DTensorBase) -> Owner | None:
    if tensor._foreign is not None:
        return tensor._foreign.owner
    return tensor.device_mesh.rank, get_platform().get_world_size()


def check_owner(tensor: Any, owner: Owner | None) -> None:
    """Mark an unpickled tensor if its part is another rank's. Older files name no owner."""
    layout = tensor._layout
    if tensor._is_split() and (whose := _misfit(layout, tensor._shape, tuple(tensor._local.shape), owner)):
        message = (
            f"this DTensor of shape {tensor._shape} with placements {list(tensor.placements)} on mesh {layout.mesh} "
            f"holds only {whose}. Let each rank save and load a file of its own, or save full_tensor() of each "
            "tensor, or use torch.distributed.checkpoint, which also loads onto another mesh. "
            "to_local() gives the part as it was saved"
        )
        tensor._foreign = ForeignPart(layout, owner, message)
        del tensor.__dict__["_layout"]


def _misfit(layout: Layout, shape: Shape, local_shape: Shape, owner: Owner | None) -> str | None:
    mesh, sharding = layout.mesh, layout.sharding
    here = mesh.get_coordinate()
    if owner is None:
        fits = here is not None and sharding.local_shape(shape, mesh.mesh_shape, here) == local_shape
        return None if fits else f"another rank's part, and this is rank {mesh.rank}"

    def part(coordinate: Shape) -> list[Any]:
        block = [span(size, axes, mesh.mesh_shape, coordinate) for size, axes in zip(shape, sharding.dims)]
        return block + [index for index, kind in zip(coordinate, sharding.partial) if kind]

    (rank, ranks_then), ranks_now = owner, get_platform().get_world_size()
    if here is None or rank not in mesh.rank_list or part(here) != part(mesh._coordinate_of(rank)):
        return f"rank {rank}'s part, and this is rank {mesh.rank}"
    if ranks_now != ranks_then and max(mesh.rank_list) >= ranks_now:
        return f"rank {rank}'s part from a job of {ranks_then} ranks, and this job has {ranks_now}"
    return None
