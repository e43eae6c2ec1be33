"""Calls that take a parallelised model as a whole, and so need every rank: its full state, saving, generating."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.dtensor.base import DTensorBase, map_dtensors
from hyper_parallel.core.dtensor.checkpoint import stored_shape
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.dtensor import DTensor
from hyper_parallel.core.dtensor.placement_types import Shard
from hyper_parallel.core.dtensor.rendezvous import every_rank
from hyper_parallel.core.dtensor.torch_kernels import default_generator
from hyper_parallel.mc2.asking import state_of


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The one-device model's state, as plain tensors on the CPU. Every rank must call it, and every rank gets it."""
    with every_rank(state_of(model).mesh, "full_state_dict(model)"):
        return _gathered(model, None, keeps=True)


def install(model: nn.Module) -> None:
    """On the instance, since transformers stores the name of a model's class."""
    for name, method in (("generate", _generate), ("save_pretrained", _save_pretrained)):
        if hasattr(type(model), name):
            vars(model)[name] = partial(method, model)


@torch.no_grad()
def _gathered(model: nn.Module, state: dict[str, Any] | None, keeps: bool) -> dict[str, Any]:
    """Tied weights stay one tensor. They are known by the parameter, since an empty part has no address."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    wholes: dict[int, Tensor] = {}
    gathered = {}
    for name, value in (model.state_dict() if state is None else state).items():
        if isinstance(value, DTensor):
            key = id(parameters.get(name, value))
            if key not in wholes:
                whole = value.full_tensor().reshape(stored_shape(value))
                wholes[key] = whole.cpu() if keeps else whole.new_empty(0)
            value = wholes[key]
        gathered[name] = value.cpu() if isinstance(value, Tensor) else value
    return gathered


def _save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **kwargs: Any
) -> None:
    mesh, failure = state_of(model).mesh, None
    writes = mesh.rank == mesh.rank_list[0]
    with every_rank(mesh, "model.save_pretrained(...)"):
        state = _gathered(model, state_dict, keeps=writes)
        try:
            if writes:
                type(model).save_pretrained(model, save_directory, is_main_process, state, *args, **kwargs)
        except Exception as error:
            failure = error
        # No rank may go on to read the folder before it is complete.
        has_failed = _from_first_rank(torch.tensor(int(failure is not None)), mesh, next(model.parameters()).device)
    if has_failed:
        raise failure or RuntimeError(f"save_pretrained failed on rank {mesh.rank_list[0]}, which writes the files")


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Its own code sees plain tensors, the same on every rank, so that all ranks choose the same tokens."""
    state = state_of(model)
    with every_rank(state.mesh, "model.generate(...)"):
        args, kwargs = map_dtensors(DTensor.full_tensor, (args, kwargs), DTensorBase)
        state.moves.clear()
        outer, state.is_generating = state.is_generating, True
        try:
            with _drawing_alike(state.mesh, next(model.parameters()).to_local()):
                return type(model).generate(model, *args, **kwargs)
        finally:
            state.is_generating = outer


@contextmanager
def _drawing_alike(mesh: DeviceMesh, like: Tensor) -> Iterator[None]:
    """All ranks sample from the first one's generator. One that was seeded otherwise gets its own back."""
    generator = default_generator(like)
    own = generator.get_state()
    shared = _from_first_rank(own, mesh, like.device)
    generator.set_state(shared)
    try:
        yield
    finally:
        if not torch.equal(own, shared):
            generator.set_state(own)


def _from_first_rank(value: Tensor, mesh: DeviceMesh, device: torch.device) -> Tensor:
    return (
        DTensor.from_local(value.to(device)[None], mesh, [Shard(0)] * mesh.ndim).full_tensor()[0].to("cpu", copy=True)
    )
