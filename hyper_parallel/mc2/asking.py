"""A parallelised model asks for moves in its forward, and in torch's optimizers, clipping and gradient scaler.

Who is running is read from the stack, once a call has been refused. So it costs other calls nothing, it holds when
activation checkpointing runs a layer again, and no exception can leave it switched on.
"""

import sys
from collections import deque
from typing import Any

import torch
from torch import nn

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.dtensor import DTensor, distribute_tensor
from hyper_parallel.core.shard.moves import Asker, Move, moved

_ATTRIBUTE, _MOST_MOVES = "_parallel_state", 10_000
_OPTIMIZERS, _OTHER_TRAINING = "torch.optim.optimizer", ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")


class ModelState:
    """Shared by all the modules of one model."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.moves, self.is_generating = mesh, deque[Move](maxlen=_MOST_MOVES), False

    def install(self, model: nn.Module) -> None:
        for module in model.modules():
            vars(module)[_ATTRIBUTE] = self
            module.register_load_state_dict_pre_hook(_distribute_assigned)
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end)
        self._claim_mesh()

    def _claim_mesh(self) -> None:
        """The moves of a training step go to the model that last ran a forward for one."""
        if self.mesh.find_asker is None:
            self.mesh.dispatch_cache.clear()  # it has shortcuts past the question
        self.mesh.find_asker = self._find_asker

    def _find_asker(self) -> Asker | None:
        frame: Any = sys._getframe()
        while (frame := frame.f_back) is not None:
            if frame.f_code.co_name in ("forward", "_call_impl"):
                if state := getattr(frame.f_locals.get("self"), "__dict__", {}).get(_ATTRIBUTE):
                    return Asker(state.moves)
            elif (module := frame.f_globals.get("__name__")) == _OPTIMIZERS or module in _OTHER_TRAINING:
                return Asker(self.moves, module == _OPTIMIZERS and not torch.is_grad_enabled())
        return None

    def _begin(self, model: nn.Module, args: Any) -> None:
        if not self.is_generating:
            self.moves.clear()
        if torch.is_grad_enabled() or self.mesh.find_asker is None:
            self._claim_mesh()

    def _end(self, model: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, dict):
            for name, value in list(output.items()):
                if (finished := self._finished(value)) is not value:
                    output[name] = finished
            return output
        return tuple(map(self._finished, output)) if type(output) is tuple else self._finished(output)

    def _finished(self, value: Any) -> Any:
        """A loss is carried out, so that it can be read. ``generate`` gets plain logits."""
        if not isinstance(value, DTensorBase) or not (self.is_generating or not value._shape):
            return value
        sharding = value._layout.sharding
        whole = moved("output", value, sharding.replicated(len(value._shape), len(sharding.partial)))
        return whole.to_local() if self.is_generating else whole


def _distribute_assigned(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """With ``assign=True``, a one-device tensor would take a parameter's place as it is."""
    for name, own in module.named_parameters(recurse=False) if metadata.get("assign_to_params_buffers") else ():
        given: Any = state.get(prefix + name)
        if isinstance(own, DTensor) and type(given) in (torch.Tensor, nn.Parameter) and given.shape == own.shape:
            state[prefix + name] = distribute_tensor(given.detach(), own.device_mesh, own.placements)


def state_of(model: nn.Module) -> ModelState:
    if not isinstance(model, nn.Module) or _ATTRIBUTE not in vars(model):
        raise TypeError(f"expected a model from parallelize, not this {type(model).__name__}")
    return vars(model)[_ATTRIBUTE]


def moves_of(model: nn.Module) -> list[Move]:
    """What a model from ``parallelize`` has moved by itself since its last forward or ``generate`` began.

    The entries are those of ``auto_redistribute``. The collectives that its plan states are not among them.
    """
    return list(state_of(model).moves)
