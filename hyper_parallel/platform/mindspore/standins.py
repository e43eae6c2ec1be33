"""Ascend's communicating primitives on a CPU: the collectives and the two fused matmuls, over gloo.

Methods are named after the primitives, and take their arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from mindspore import Tensor, mint, ops

from hyper_parallel import collectives, torch_versions
from hyper_parallel.platform.mindspore.cpu_kernels import unwritten
from hyper_parallel.platform.mindspore.tensors import copied, from_torch, matmul, memory_of, to_torch

_REDUCTIONS = {"sum": "SUM", "avg": "AVG", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}


class StandIns:
    def __init__(self, groups: Any) -> None:
        self._groups = groups
        self._deliveries: list[Callable[[], None]] = []
        self._sending: list[tuple[Tensor, bytes]] = []

    def take_deliveries(self) -> list[Callable[[], None]]:
        taken, self._deliveries = self._deliveries, []
        return taken

    def _sent(self, x: Tensor) -> torch.Tensor:
        self._sending.append((x, _bits(x)))
        return to_torch(x).flatten().clone()

    def _deliver(self, work: Any, targets: Sequence[Tensor], received: Sequence[torch.Tensor]) -> None:
        sending, self._sending = self._sending, []

        def deliver() -> None:
            work.wait()
            if any(_bits(x) != before for x, before in sending):
                raise RuntimeError("a tensor was written to while a collective was sending it; call wait() first")
            for target, values in zip(targets, received):
                memory_of(target).copy_(values.reshape(target.shape))

        self._deliveries.append(deliver)

    # Collectives that write to a tensor of the caller's

    def DistCommAllGatherIntoTensor(self, out: Tensor, x: Tensor, size: int, group: str, *_: Any) -> Tensor:
        received = _flat_like(out)
        work = torch_versions.all_gather_single(received, self._sent(x), self._groups[group], True)
        self._deliver(work, [out], [received])
        return out

    def DistCommAllGather(self, outs: Sequence[Tensor], x: Tensor, size: int, group: str, *_: Any) -> Tensor:
        received = [_flat_like(out) for out in outs]
        self._deliver(dist.all_gather(received, self._sent(x), self._groups[group], True), outs, received)
        return x

    def DistCommReduceScatterTensor(self, out: Tensor, x: Tensor, size: int, op: str, group: str, *_: Any) -> Tensor:
        received = _flat_like(out)
        work = torch_versions.reduce_scatter_single(received, self._sent(x), _reduction(op), self._groups[group], True)
        self._deliver(work, [out], [received])
        return out

    def DistCommReduceScatter(self, out: Tensor, parts: Sequence[Tensor], *rest: Any) -> Tensor:
        return self.DistCommReduceScatterTensor(out, _joined(parts), *rest)

    def DistCommAllReduce(self, x: Tensor, op: str, group: str, *_: Any) -> Tensor:
        total = self._sent(x)
        self._deliver(dist.all_reduce(total, _reduction(op), self._groups[group], True), [x], [total])
        return x

    def DistCommBroadcast(self, x: Tensor, source: int, rank: int, group: str, *_: Any) -> Tensor:
        values = self._sent(x)
        self._deliver(dist.broadcast(values, group=self._groups[group], async_op=True, group_src=source), [x], [values])
        return x

    def DistCommAllToAllVSingle(self, out: Tensor, x: Tensor, group: str, sends: Any, receives: Any, *_: Any) -> Tensor:
        received = _flat_like(out)
        work = dist.all_to_all_single(received, self._sent(x), list(receives), list(sends), self._groups[group], True)
        self._deliver(work, [out], [received])
        return out

    def DistCommAllToAllV(
        self, outs: Sequence[Tensor], x: Tensor, group: str, sends: Any, receives: Any, *_: Any
    ) -> Tensor:
        sent = self._sent(x)
        received = sent.new_empty(sum(receives))
        work = dist.all_to_all_single(received, sent, list(receives), list(sends), self._groups[group], True)
        self._deliver(work, outs, received.split_with_sizes(list(receives)))
        return x

    def DistCommBarrier(self, group: str, *_: Any) -> Tensor:
        self._deliver(dist.barrier(self._groups[group], True), [], [])
        return ops.zeros((1,))

    def DistCommIsend(self, x: Tensor, peer: int, group: str, tag: int) -> Tensor:
        self._deliver(dist.isend(self._sent(x), group=self._groups[group], tag=tag, group_dst=peer), [], [])
        return x

    def DistCommIrecv(self, x: Tensor, tag: int, peer: int, group: str) -> Tensor:
        received = _flat_like(x)
        self._deliver(dist.irecv(received, group=self._groups[group], tag=tag, group_src=peer), [x], [received])
        return x

    def DistCommBatchIsendIrecv(self, xs: Sequence[Tensor], group: str, receives: Any, peers: Any) -> Tensor:
        for x, is_receive, peer in zip(xs, receives, peers):
            self.DistCommIrecv(x, 0, peer, group) if is_receive else self.DistCommIsend(x, peer, group, 0)
        return xs[0]

    # Collectives that return a new tensor

    def InnerCommAllGather(self, x: Tensor, size: int, *rest: Any) -> Tensor:
        return self.DistCommAllGatherIntoTensor(unwritten((x.shape[0] * size, *x.shape[1:]), x.dtype), x, size, *rest)

    def InnerCommReduceScatter(self, x: Tensor, size: int, *rest: Any) -> Tensor:
        return self.DistCommReduceScatterTensor(unwritten((x.shape[0] // size, *x.shape[1:]), x.dtype), x, size, *rest)

    def InnerCommAllReduce(self, x: Tensor, *rest: Any) -> Tensor:
        return self.DistCommAllReduce(copied(x), *rest)

    def InnerCommAllToAllV(self, x: Tensor, group: str, sends: Any, receives: Any, *_: Any) -> Tensor:
        return self.DistCommAllToAllVSingle(unwritten((sum(receives),), x.dtype), x, group, sends, receives)

    def AllGather(self, primitive: Any, x: Tensor) -> Tensor:
        return self._now(self.InnerCommAllGather(x, primitive.rank_size, primitive.group))

    def ReduceScatter(self, primitive: Any, x: Tensor) -> Tensor:
        return self._now(self.InnerCommReduceScatter(x, primitive.rank_size, primitive.op, primitive.group))

    def AllReduce(self, primitive: Any, x: Tensor) -> Tensor:
        return self._now(self.InnerCommAllReduce(x, primitive.op, primitive.group))

    def AlltoAll(self, primitive: Any, x: Tensor) -> Tensor:
        dims = primitive.split_dim, primitive.concat_dim
        return from_torch(collectives.all_to_all(to_torch(x), self._groups[primitive.group], *dims))

    def _now(self, result: Tensor) -> Tensor:
        self._deliveries.pop()()
        return result

    # The fused matmuls

    def AllGatherMatmul(
        self, x1: Tensor, x2: Tensor, group: str, size: int, bias: Any, index: int, keep: bool, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        x2 = self._right_factor(x2, group, size, bias, index, *rest)
        gathered = self._now(self.InnerCommAllGather(x1, size, group))
        return matmul(gathered, x2), gathered if keep else ops.zeros((0,), x1.dtype)

    def MatmulReduceScatter(
        self, x1: Tensor, x2: Tensor, group: str, size: int, op: Any, bias: Any, *rest: Any
    ) -> Tensor:
        product = matmul(x1, self._right_factor(x2, group, size, bias, op not in ("sum", 0), *rest))
        return self._now(self.InnerCommReduceScatter(product, size, "sum", group))

    def _right_factor(
        self, x2: Tensor, group: str, size: int, bias: Any, mode: int, turn: int, trans_x1: bool, trans_x2: bool
    ) -> Tensor:
        if bias is not None or mode or turn or trans_x1:
            raise ValueError(
                "Ascend takes only the defaults of bias, gather_index, reduce_op, comm_turn and trans_input"
            )
        if size != self._groups[group].size():
            raise ValueError(f"world_size is {size}, but group {group!r} has {self._groups[group].size()} ranks")
        return x2.T if trans_x2 else x2


def _reduction(op: str) -> Any:
    return getattr(dist.ReduceOp, _REDUCTIONS[op])


def _bits(x: Tensor) -> bytes:
    return x.asnumpy().tobytes()


def _flat_like(x: Tensor) -> torch.Tensor:
    return torch.empty(x.size, dtype=getattr(torch, str(x.dtype).lower()))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return mint.cat([part.reshape((-1,)) for part in parts])
