"""A DTensor as ``torch.distributed.checkpoint`` sees it: boxes of the whole tensor, each held by some rank.

A *packed* tensor has two dimensions, ``_packed`` and the next, where the one-device model has one. It is stored with
them merged, so that the checkpoint is that model's.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.placement_types import REDUCE_OPS
from hyper_parallel.core.dtensor.sharding import Shape, span


def stored_shape(tensor: Any) -> Shape:
    shape, dim = tuple(tensor._shape), tensor._packed
    return shape if dim is None else (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])


def boxes(tensor: Any, merged: bool) -> dict[Shape, Tensor]:
    """Views of this rank's part, by where each begins in the stored tensor."""
    mesh, local, dims = tensor._layout.mesh, tensor._local.detach(), tensor._layout.sharding.dims
    dim = tensor._packed if merged else None
    if not prod(tensor._shape):  # without one box, the checkpoint would not know of it
        shape = tensor._shape if dim is None else stored_shape(tensor)
        return {(0,) * len(shape): local.new_empty(shape)}
    if not local.numel():  # it may begin where another rank's box does, and torch keeps one box for each place
        return {}
    starts = [span(size, axes, mesh.mesh_shape, mesh.coordinate)[0] for size, axes in zip(tensor._shape, dims)]
    if dim is None:
        return {tuple(starts): local}
    width = tensor._shape[dim + 1]
    return {
        (*starts[:dim], number * width + starts[dim + 1], *starts[dim + 2 :]): part
        for number, part in enumerate(local.unbind(dim), starts[dim])
    }


def write_items(tensor: Any, fqn: str, _: Any) -> list[Any]:
    """Replicas offer the same boxes, and torch writes one of each."""
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    if pending_kinds(tensor):
        raise ValueError(f"{fqn} has placements {list(tensor.placements)}; save its reduce_partial()")
    properties, size = TensorProperties.create_from_tensor(tensor._local), torch.Size(stored_shape(tensor))
    return [
        WriteItem(
            MetadataIndex(fqn, chunk.offsets), WriteItemType.SHARD, tensor_data=TensorWriteData(chunk, properties, size)
        )
        for chunk in _chunks(tensor, merged=True)
    ]


def chunks_to_load(tensor: Any, merged: bool = False) -> list[Any]:
    """Of a pending sum or product, the first rank reads the value. The others' pieces are made neutral here."""
    if not pending_kinds(tensor) <= set(REDUCE_OPS):
        # torch would report a ValueError as bad metadata.
        raise RuntimeError(f"cannot load into placements {list(tensor.placements)}; load into its reduce_partial()")
    for kind, index in zip(tensor._layout.partial, tensor._layout.mesh.coordinate):
        if index and kind in ("sum", "prod"):
            tensor._local.detach().fill_(kind == "prod")
            return []
    return _chunks(tensor, merged)


def box_at(tensor: Any, index: Any) -> Tensor:
    return boxes(tensor, merged=len(index.offset) < len(tensor._shape))[tuple(index.offset)]


def pending_kinds(tensor: Any) -> set[str]:
    sizes = tensor.device_mesh.mesh_shape
    return {each.reduce_op for each, size in zip(tensor.placements, sizes) if size > 1 and each.is_partial()}


def _chunks(tensor: Any, merged: bool) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(start), box.shape) for start, box in boxes(tensor, merged).items()]
