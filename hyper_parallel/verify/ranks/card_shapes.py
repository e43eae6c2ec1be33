"""HCCL and NCCL take calls that gloo does not. Users' files are for cards, so their ranks on a CPU take them too.

A card gathers into any tensor of the right size, such as a stacked one. An older gloo also lacks whole collectives.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from ...torch_versions import EXCHANGE_METHOD, GATHER_METHOD, GLOO_IS_WHOLE, SCATTER_METHOD
from ..results.errors import UsageError


@cache
def accept_card_shapes() -> None:
    for name in (GATHER_METHOD, SCATTER_METHOD):
        setattr(ProcessGroup, name, _flattening(getattr(ProcessGroup, name)))
    if not GLOO_IS_WHOLE:
        for name in ("allreduce", SCATTER_METHOD):
            setattr(ProcessGroup, name, _averaging(getattr(ProcessGroup, name)))
        for name, make in (("reduce_scatter", _scatter_of_lists), ("alltoall", _exchange_of_lists)):
            setattr(ProcessGroup, name, make())


@cache
def keep_the_job() -> None:
    """A script makes and ends the job's group, as under torchrun. Here that is the harness's to do."""
    destroy = dist.destroy_process_group

    def join_again(backend: Any = None, *args: Any, rank: int = -1, world_size: int = -1, **options: Any) -> None:
        if rank not in (-1, dist.get_rank()) or world_size not in (-1, dist.get_world_size()):
            raise UsageError(
                f"init_process_group asks for rank {rank} of {world_size}, but this is rank {dist.get_rank()} of "
                f"{dist.get_world_size()}"
            )

    def destroy_but_the_job(group: Any = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            destroy(group)

    dist.init_process_group, dist.destroy_process_group = join_again, destroy_but_the_job


def _flattening(method: Callable[..., Any]) -> Callable[..., Any]:
    def flattened(group: Any, output: Tensor, sent: Tensor, *args: Any, **kwargs: Any) -> Any:
        unlike = not sent.ndim or (output.ndim, output.shape[1:]) != (sent.ndim, sent.shape[1:])
        if unlike and output.is_contiguous() and sent.is_contiguous():
            output, sent = output.view(-1), sent.view(-1)
        return method(group, output, sent, *args, **kwargs)

    return flattened


def _averaging(method: Callable[..., Any]) -> Callable[..., Any]:
    def averaged(group: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        if not args or getattr(args[-1], "reduceOp", None) != ReduceOp.AVG:
            return method(group, output, *args, **kwargs)
        args[-1].reduceOp = ReduceOp.SUM
        (work := method(group, output, *args, **kwargs)).wait()
        (output[0] if isinstance(output, list) else output).detach().div_(group.size())
        return work

    return averaged


def _scatter_of_lists() -> Callable[..., Any]:
    all_reduce = ProcessGroup.allreduce

    def reduce_scatter(group: Any, outputs: list[Tensor], inputs: list[list[Tensor]], given: Any) -> Any:
        flat, options = torch.cat([each.detach().flatten() for each in inputs[0]]), torch.distributed.AllreduceOptions()
        options.reduceOp = given.reduceOp
        (work := all_reduce(group, [flat], options)).wait()
        outputs[0].detach().copy_(flat.split([each.numel() for each in inputs[0]])[group.rank()].view_as(outputs[0]))
        return work

    return reduce_scatter


def _exchange_of_lists() -> Callable[..., Any]:
    exchange = getattr(ProcessGroup, EXCHANGE_METHOD)

    def all_to_all(group: Any, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Any:
        sent, counts = torch.cat([each.detach().flatten() for each in inputs]), [each.numel() for each in outputs]
        received = sent.new_empty(sum(counts))
        (work := exchange(group, received, sent, counts, [each.numel() for each in inputs], options)).wait()
        for output, part in zip(outputs, received.split(counts)):
            output.detach().copy_(part.view_as(output))
        return work

    return all_to_all
