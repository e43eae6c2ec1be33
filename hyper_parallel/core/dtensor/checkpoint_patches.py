"""The places where ``torch.distributed.checkpoint`` and safetensors have no protocol for a tensor of ours.

Each patch takes torch's function first, and changes nothing for a call that has none of our DTensors.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from math import prod
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.core.dtensor import checkpoint, gradients
from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.rendezvous import every_rank
from hyper_parallel.platform.importing import when_imported
from hyper_parallel.torch_versions import pytree

Function = Callable[..., Any]
State = dict[str, Any]


def _reduced_state(original: Function, state_dict: State) -> State:
    """Both kinds of save begin here, on the caller's thread. Ranks reduce by name, since their orders may differ."""
    state_dict = original(state_dict)
    if not any(map(checkpoint.pending_kinds, _ours(state_dict))):
        return state_dict
    named, structure = pytree.tree_flatten_with_path(state_dict)
    leaves = [leaf for _, leaf in named]
    for place in sorted(range(len(named)), key=lambda place: pytree.keystr(named[place][0])):
        if isinstance(leaf := leaves[place], DTensorBase) and checkpoint.pending_kinds(leaf):
            leaves[place] = _reduced(leaf)
    return pytree.tree_unflatten(leaves, structure)


def _reduced(tensor: Any) -> Any:
    reduced = gradients.detach(tensor).reduce_partial()
    reduced._packed = tensor._packed
    return reduced


def _save(original: Function, *args: Any, **kwargs: Any) -> Any:
    """torch checks that the boxes fill each tensor only when several ranks save."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    alone = given.get("no_dist") or dist.get_world_size(given.get("process_group")) == 1
    storage_format = getattr(given["storage_writer"], "serialization_format", None)
    for tensor in _ours(given["state_dict"]):
        if tensor._packed is not None and getattr(storage_format, "value", None) == "safetensors":
            raise ValueError(
                "the safetensors writer keeps one box of a tensor for each rank, and a layer with parts has several; "
                "save the state that StateDictOptions(full_state_dict=True) gives"
            )
        if alone and given.get("use_collectives", True) and tensor._is_split():
            raise ValueError(
                f"one rank alone would save only its part of a tensor with placements {list(tensor.placements)} on "
                f"mesh {tensor.device_mesh}; save on every rank together, or save full_tensor() of each tensor"
            )
    with _together(
        _ours(given["state_dict"]) * given.get("use_collectives", True), "torch.distributed.checkpoint.save"
    ):
        return original(*args, **kwargs)


def _together(tensors: list[Any], call: str) -> AbstractContextManager[None]:
    """It reads only the placements, which another rank's part has too."""
    split = next((each for each in tensors if not all(own.is_replicate() for own in each.placements)), None)
    return nullcontext() if split is None else every_rank(split.device_mesh, call)


def _whole_only(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """safetensors reads a tensor's memory by its shape."""
    if isinstance(tensors, dict) and _ours(tensors):
        for name, tensor in tensors.items():
            if isinstance(tensor, DTensorBase) and tensor._is_split():
                raise ValueError(
                    f"this rank holds only a part of {name}, which has placements {list(tensor.placements)}; on every "
                    "rank, call its full_tensor() or hyper_parallel.mc2.full_state_dict(model), and save that"
                )
        tensors = pytree.tree_map_only(
            DTensorBase, lambda each: each._local.reshape(checkpoint.stored_shape(each)), tensors
        )
    return original(tensors, *args, **kwargs)


class _Destination:
    """What the planner asks of a tensor, in the shape that the checkpoint has for it."""

    def __init__(self, tensor: Any, stored: Any) -> None:
        self._tensor, self._merged = tensor, getattr(stored, "size", None) != tensor._shape
        self.wanted = 0

    def size(self) -> torch.Size:
        return torch.Size(checkpoint.stored_shape(self._tensor) if self._merged else self._tensor._shape)

    def __create_chunk_list__(self) -> list[Any]:
        chunks = checkpoint.chunks_to_load(self._tensor, self._merged)
        self.wanted = sum(prod(chunk.sizes) for chunk in chunks)
        return chunks


def _load_plan(original: Function, state_dict: State, metadata: Any, *args: Any, **kwargs: Any) -> Any:
    """torch compares shapes before it asks for boxes, and leaves as it was whatever the checkpoint lacks."""
    ours = {
        name: _Destination(value, metadata.state_dict_metadata.get(name))
        for name, value in state_dict.items()
        if isinstance(value, DTensorBase)
    }
    plan = original({**state_dict, **ours}, metadata, *args, **kwargs)
    for item in plan.items:
        if item.dest_index.fqn in ours:
            ours[item.dest_index.fqn].wanted -= prod(item.lengths)
    if lacking := [name for name, destination in ours.items() if destination.wanted > 0]:
        raise ValueError(f"the checkpoint lacks some of this rank's part of {', '.join(lacking)}")
    return plan


def _staged(original: Function, stager: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, DTensorBase):
        return original(stager, tensor, *args, **kwargs)
    return _over(tensor, original(stager, tensor._local, *args, **kwargs))


def _visited(original: Function, value: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's walk for copying a state to the CPU, which a writer's own staging uses too."""
    if not isinstance(value, DTensorBase):
        return original(value, *args, **kwargs)
    if isinstance(companion := kwargs.get("companion_obj"), DTensorBase):
        kwargs["companion_obj"] = companion._local
    local = original(value._local, *args, **kwargs)
    return _over(value, local) if isinstance(local, Tensor) else local


def _over(tensor: Any, local: Tensor) -> Any:
    made = tensor._holding(local, tensor._layout.bare_copy())
    made._packed = tensor._packed
    return made


def _gathered(original: Function, state_dict: State, **options: Any) -> State:
    """``full_state_dict=True``. Each whole tensor leaves the card before the next is made."""

    def whole(tensor: Any) -> Any:
        full = gradients.detach(tensor).full_tensor().reshape(checkpoint.stored_shape(tensor))
        return original({"": full}, **options).get("")

    if ours := _ours(state_dict):
        with _together(ours, "get_state_dict, get_model_state_dict or get_optimizer_state_dict"):
            state_dict = pytree.tree_map_only(DTensorBase, whole, state_dict)
    return original(state_dict, **options)


def _scattered(original: Function, full_state: State, local_state: State, *args: Any, **kwargs: Any) -> None:
    """torch puts the whole tensors in the place of ours, and each is then cut as the one before it was."""
    ours = {name: value for name, value in local_state.items() if isinstance(value, DTensorBase)}
    original(full_state, local_state, *args, **kwargs)
    for name, like in ours.items():
        whole = local_state.get(name)
        if isinstance(whole, Tensor) and not isinstance(whole, DTensorBase):
            whole = whole.reshape(like._shape) if whole.shape == checkpoint.stored_shape(like) else whole
            if whole.shape != like._shape:
                raise ValueError(f"{name} has shape {tuple(whole.shape)} in the state, and {like._shape} here")
            local = gradients.local_under(whole.detach(), like.device_mesh, like._layout.sharding)
            local_state[name] = _over(like, local.clone(memory_format=torch.contiguous_format))


def _ours(state_dict: State) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(state_dict) if isinstance(leaf, DTensorBase)]


_PATCHES: dict[str, dict[str, Function]] = {
    "_state_dict_utils": {"_iterate_state_dict": _visited},
    "checkpoint._state_dict_stager": {"StateDictStager._offload_tensor": _staged},
    "checkpoint.default_planner": {"create_default_local_load_plan": _load_plan},
    "checkpoint.state_dict": {
        "_gather_state_dict": _gathered,
        "_distribute_state_dict": _scattered,
        "_broadcast_state_dict": _scattered,
    },
    "checkpoint.state_dict_saver": {"_stateful_to_state_dict": _reduced_state, "_save_state_dict": _save},
}


def _apply(path: str, patch: Function, module: ModuleType) -> None:
    """A torch that lacks the function must still import."""
    *owners, name = path.split(".")
    owner = getattr(module, owners[0], None) if owners else module
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def install() -> None:
    for module, patches in _PATCHES.items():
        for path, patch in patches.items():
            when_imported(f"torch.distributed.{module}", partial(_apply, path, patch))
    when_imported("safetensors.torch", partial(_apply, "_flatten_as_ptr", _whole_only))
