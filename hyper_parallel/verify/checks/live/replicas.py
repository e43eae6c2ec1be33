"""After backward: a gradient that claims to be replicated must be the same on every rank."""

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....torch_versions import pytree
from ...hosts.live import is_distributed, observe, replica_groups
from .call_check import Fault

_FIX = "give to_local() the gradient's true placements, as grad_placements=[Partial()], so that it is summed"


class AfterBackward(TorchFunctionMode):
    """A mode, since it must hold for this thread alone: simulated ranks share a process."""

    def __init__(self, report: Callable[[str, Fault], object]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = list(_leaves(args[:1])) if func in (Tensor.backward, torch.autograd.backward) else []
        result = func(*args, **(kwargs or {}))
        for leaf in (each for each in leaves if is_distributed(each.grad)):
            if ranks := _differing(leaf.grad):
                title = "a gradient that claims to be replicated differs between ranks"
                details = {"claimed": str(list(leaf.grad.placements)), "true": f"ranks {ranks} differ", "fix": _FIX}
                self._report(_name(leaf), Fault("wrong-layout", "layout", title, details))
        return result


def _leaves(outputs: Any) -> Iterator[Any]:
    """In the same order on every rank."""
    pending, seen = [getattr(each, "grad_fn", None) for each in pytree.tree_leaves(outputs)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _differing(gradient: Any) -> list[int] | None:
    """Every rank of the mesh gets the same answer. On a card, atomics may add in another order on each."""
    own, mesh, ranks = observe(gradient).local.contiguous(), gradient.device_mesh, []
    for group in replica_groups(gradient) if own.numel() else ():
        every = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(every, own, group)
        limit = torch.finfo(own.dtype).eps ** 0.5 * float(every[0].nan_to_num(0, 0, 0).abs().max())
        if not all(torch.allclose(each, every[0], 0, limit, equal_nan=True) for each in every):
            ranks = dist.get_process_group_ranks(group)
    for group in (mesh.get_group(axis) for axis, size in enumerate(mesh.mesh_shape) if size > 1):
        answers: list[Any] = [None] * group.size()
        dist.all_gather_object(answers, ranks, group)
        ranks = next(filter(None, answers), [])
    return ranks or None


def _name(leaf: Tensor) -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals["__name__"] != __name__)
    values = [item for frame in frames for scope in (frame.f_locals, frame.f_globals) for item in scope.items()]
    models = (value for _, value in values if issubclass(type(value), nn.Module))
    paths = [path for model in models for path, own in model.named_parameters() if own is leaf]
    return max(paths, key=len, default=next((name for name, value in values if value is leaf), "a parameter"))
