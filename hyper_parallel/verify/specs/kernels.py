"""What each kernel means on one rank's plain tensors: a collective, with a matmul before it, after it, or neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Collective:
    """Each rank cuts its tensor along ``splits`` and sends block r to rank r; with None it sends all to everyone.

    The receiver lays the blocks along ``joins`` in rank order; with None it adds them.
    """

    name: str
    splits: int | None
    joins: int | None

    def block(self, tensor: Tensor, receiver: int, size: int) -> Tensor:
        return tensor if self.splits is None else tensor.tensor_split(size, self.splits)[receiver]

    def golden(self, sent: Sequence[Tensor]) -> list[Tensor]:
        size = len(sent)
        if self.joins is None:
            total = sum(sent[1:], sent[0])
            return [self.block(total, rank, size) for rank in range(size)]
        if self.splits is None:
            return [torch.cat(list(sent), self.joins)] * size
        return [torch.cat([self.block(own, rank, size) for own in sent], self.joins) for rank in range(size)]

    def run(self, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        """By ``torch.distributed``'s own call."""
        size = group.size()
        sent = tensor if self.splits is None else torch.cat(tensor.chunk(size, self.splits))
        sent = sent.clone(memory_format=torch.contiguous_format)
        if self.name == "all_reduce":
            dist.all_reduce(sent, group=group)
            return sent
        rows = {"all_gather": len(sent) * size, "reduce_scatter": len(sent) // size, "all_to_all": len(sent)}
        received = sent.new_empty((rows[self.name], *sent.shape[1:]))
        getattr(dist, f"{self.name}_single")(received, sent, group=group)
        return torch.cat(received.chunk(size), self.joins) if self.joins else received


@dataclass(frozen=True)
class KernelSpec:
    name: str
    collective: Collective
    #: Each operand's name, and the names of its local dimensions.
    operands: Mapping[str, str]
    #: When the matmul comes: "before" the collective, "after" it, or never.
    matmul: str | None = None

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys("".join(self.operands.values())))

    @property
    def scattered(self) -> str | None:
        """The dimension that must divide among the ranks."""
        return None if self.collective.splits is None else next(iter(self.operands.values()))[self.collective.splits]

    @property
    def reduces(self) -> bool:
        return self.collective.joins is None

    @property
    def results(self) -> int:
        """How many outputs a kernel must return. The gathered input after them is optional."""
        return 1 if self.matmul else len(self.operands)

    @property
    def replicated(self) -> bool:
        """Whether every rank gets the same result."""
        return self.collective.splits is None and self.matmul != "after"

    def shapes(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        return [tuple(sizes[dim] for dim in dims) for dims in self.operands.values()]

    def sent(self, inputs: Tensors) -> Tensors:
        """What one rank hands to the collective."""
        if self.matmul is None:
            return inputs
        return (inputs[0] @ inputs[1],) if self.matmul == "before" else inputs[:1]

    def finish(self, received: Tensors, inputs: Tensors) -> Tensors:
        return (received[0] @ inputs[1], received[0]) if self.matmul == "after" else received

    def golden(self, inputs: Sequence[Tensors]) -> list[Tensors]:
        """Every rank's outputs, from every rank's inputs."""
        received = zip(*[self.collective.golden(sent) for sent in zip(*map(self.sent, inputs))])
        return [self.finish(arrived, own) for arrived, own in zip(received, inputs)]

    def unfused(self, *inputs: Tensor, group: dist.ProcessGroup) -> Tensors:
        """The baseline: ``torch.distributed``'s collective and torch's matmul, in the inputs' own precision."""
        if self.matmul == "before":
            return (self.collective.run(local_product(*inputs), group),)
        if self.matmul == "after":
            gathered = self.collective.run(inputs[0], group)
            return local_product(gathered, inputs[1]), gathered
        return tuple(self.collective.run(tensor, group) for tensor in inputs)


def local_product(x1: Tensor, x2: Tensor) -> Tensor:
    # The same fp32 accumulation as torch's half-precision matmul, which is a hundred times slower on a CPU.
    return (x1.float() @ x2.float()).to(x1.dtype) if x1.is_cpu else x1 @ x2


_GATHER, _SCATTER = Collective("all_gather", None, 0), Collective("reduce_scatter", 0, None)
_REDUCE = Collective("all_reduce", None, None)
_MATMUL = {"x1": "mk", "x2": "kn"}

PLAIN_COLLECTIVES = [
    KernelSpec("AllGather", _GATHER, {"x": "mn"}),
    KernelSpec("AllReduce", _REDUCE, {"x": "mn"}),
    KernelSpec("ReduceScatter", _SCATTER, {"x": "mn"}),
    KernelSpec("AllToAll", Collective("all_to_all", 0, 0), {"x": "mn"}),
]
KERNEL_SPECS = [
    KernelSpec("AllGatherMatmul", _GATHER, _MATMUL, "after"),
    KernelSpec("MatmulReduceScatter", _SCATTER, _MATMUL, "before"),
    KernelSpec("MatmulAllReduce", _REDUCE, _MATMUL, "before"),
    KernelSpec("ReverseAllToAll", Collective("all_to_all", 0, 1), {"x": "shd"}),
    KernelSpec("QkvAllToAll", Collective("all_to_all", 1, 0), dict.fromkeys("qkv", "shd")),
    *PLAIN_COLLECTIVES,
]
