"""A process group whose ranks are threads of this process. ``torch.distributed``'s own functions drive it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .scheduler import Scheduler

BACKEND = "fake"  # a name that torch knows, and for which it starts nothing

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Deadlock(RuntimeError):
    """Ranks wait for a peer that will never come. Real ranks would hang."""


class MismatchedCollective(RuntimeError):
    """Ranks made calls that do not fit together. Real ranks would hang, abort or corrupt memory."""


class _Call(NamedTuple):
    """One rank's side of an exchange: what it offers each peer, and where it wants each peer's offer."""

    name: str
    offers: Sequence[Tensor | None]
    targets: Sequence[Tensor | None]
    reduction: str | None = None  # combine the offers into the one target


class _Meeting:
    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        self.calls: dict[int, _Call] = {}
        self.done = False
        self.waiters: list[int] = []
        self.error: tuple[type[Exception], str] | None = None

    def abandon(self) -> None:
        present = sorted(self.members[index] for index in self.calls)
        absent = [rank for rank in self.members if rank not in present]
        name = next(iter(self.calls.values())).name
        self.error = Deadlock, f"ranks {present} wait in {name} for ranks {absent}, which never call it"

    def hold(self) -> None:
        calls = [self.calls[index] for index in range(len(self.members))]
        if len({(call.name, call.reduction) for call in calls}) > 1:
            made = ", ".join(
                f"rank {rank}: {call.name} {call.reduction or ''}" for rank, call in zip(self.members, calls)
            )
            self.error = MismatchedCollective, f"the ranks call different collectives ({made})"
            return
        # Read everything before writing anything: a target may be an offer too.
        writes: list[tuple[Tensor, Tensor]] = []
        totals: dict[int, Tensor] = {}
        for index, call in enumerate(calls):
            pairs = [(peer, other.offers[index], call.targets[peer]) for peer, other in enumerate(calls)]
            for peer, offer, target in pairs:
                if offer is not target and _size(offer) != _size(target):
                    self.error = (
                        MismatchedCollective,
                        (
                            f"in {call.name}, rank {self.members[peer]} sends {_size(offer)} "
                            f"where rank {self.members[index]} expects {_size(target)}"
                        ),
                    )
                    return
            if call.reduction is None:
                writes += [(target, offer) for _, offer, target in pairs if target is not None and offer is not None]
            elif call.targets[0] is not None:
                offers = [offer for _, offer, _ in pairs if offer is not None]
                if id(offers[0]) not in totals:
                    total = reduce(_COMBINE[call.reduction], [offer.reshape(-1) for offer in offers])
                    totals[id(offers[0])] = total / len(offers) if call.reduction == "AVG" else total
                writes.append((call.targets[0], totals[id(offers[0])]))
        for target, value in writes:
            target.detach().copy_(value.view(target.shape))


def _size(tensor: Tensor | None) -> tuple[int, torch.dtype] | None:
    return None if tensor is None else (tensor.numel(), tensor.dtype)


class Exchange:
    """Pairs up the ranks' calls: the n-th call of each on one channel, in one step, belong together."""

    def __init__(self) -> None:
        self.scheduler: Scheduler
        self._open: dict[Hashable, _Meeting] = {}
        self._calls_made: dict[int, tuple[int, dict[Hashable, int]]] = {}
        #: By rank, the name of each call that it has made in its present step.
        self.entered: dict[int, list[str]] = defaultdict(list)

    def reset(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._open.clear()
        self._calls_made.clear()
        self.entered.clear()

    def post(self, channel: Hashable, members: Sequence[int], index: int, call: _Call) -> "_Work":
        rank = self.scheduler.current
        step = self.scheduler.steps[rank]
        if self._calls_made.get(rank, (None,))[0] != step:
            self._calls_made[rank] = step, defaultdict(int)
        counts = self._calls_made[rank][1]
        counts[channel] += 1
        self.entered[rank].append(call.name)
        key = (channel, step, counts[channel])
        meeting = self._open.get(key) or self._open.setdefault(key, _Meeting(members))
        meeting.calls[index] = call
        if len(meeting.calls) == len(members) and not meeting.done:
            del self._open[key]
            with torch.no_grad():
                meeting.hold()
            self.scheduler.wake(meeting)
        return _Work(self.scheduler, meeting)


class _Work(dist.Work):
    def __init__(self, scheduler: Scheduler, *meetings: _Meeting) -> None:
        super().__init__()
        self._scheduler, self.meetings = scheduler, meetings

    def wait(self, timeout: Any = None) -> bool:
        for meeting in self.meetings:
            self._scheduler.wait(meeting)
            if meeting.error is not None:
                kind, message = meeting.error
                raise kind(message)
        return True

    is_completed = wait  # a rank that polls must let the others run


class SimulatedGroup(dist.ProcessGroup):
    def __init__(self, exchange: Exchange, name: str, members: Sequence[int], rank: int) -> None:
        self._index, self._count = members.index(rank), len(members)
        super().__init__(self._index, self._count)  # type: ignore[call-arg]
        self._exchange, self._name, self._members = exchange, name, members

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    group_name = property(getGroupName)

    def subgroup(self, ranks: Sequence[int]) -> "SimulatedGroup":
        """Of the world. Named by its members, so that ranks which made their groups in another order still meet."""
        made = self.__dict__.setdefault("_made", defaultdict(int))
        made[tuple(ranks)] += 1
        return SimulatedGroup(self._exchange, f"{list(ranks)}#{made[tuple(ranks)]}", tuple(ranks), self._index)

    def _post(self, name: str, offers: Any, targets: Any, options: Any = None) -> _Work:
        reduction = None if options is None else options.reduceOp.op.name
        copies = {id(offer): offer for offer in offers if offer is not None}
        copies = {key: offer.detach().clone(memory_format=torch.contiguous_format) for key, offer in copies.items()}
        call = _Call(name, [copies.get(id(offer)) for offer in offers], targets, reduction)
        return self._exchange.post(self._name, self._members, self._index, call)

    def _each(self, tensor: Tensor | None) -> list[Tensor | None]:
        return [tensor] * self._count

    def _only(self, index: int, tensor: Tensor | None) -> list[Tensor | None]:
        return [tensor if peer == index else None for peer in range(self._count)]

    def _parts(self, tensor: Tensor, sizes: Sequence[int] | None = None) -> Sequence[Tensor]:
        if sizes:
            return tensor.detach().split_with_sizes(list(sizes))
        if tensor.shape[0] % self._count:
            raise ValueError(f"dimension 0 of shape {tuple(tensor.shape)} does not divide among {self._count} ranks")
        return tensor.detach().tensor_split(self._count)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        return self._post("all_reduce", self._each(tensors[0]), self._each(tensors[0]), opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        target = tensors[0] if opts.rootRank == self._index else None
        return self._post("reduce", self._only(opts.rootRank, tensors[0]), self._each(target), opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> _Work:  # type: ignore[override]
        return self._post("all_gather", self._each(inputs[0]), outputs[0])

    def all_gather_single(self, output: Tensor, piece: Tensor, opts: Any = None) -> _Work:
        return self._post("all_gather", self._each(piece), self._parts(output))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Work:  # type: ignore[override]
        return self._post("reduce_scatter", inputs[0], self._each(outputs[0]), opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> _Work:
        return self._post("reduce_scatter", self._parts(whole), self._each(output), opts)

    # torch's functional collectives, on which its DTensor rests, call the coalesced forms.
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        return self._together([self.allreduce([tensor], opts) for tensor in tensors])

    def all_gather_single_coalesced(self, outputs: list[Tensor], pieces: list[Tensor], opts: Any = None) -> _Work:
        return self._together([self.all_gather_single(*pair) for pair in zip(outputs, pieces)])

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], wholes: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        return self._together([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, wholes)])

    def _together(self, works: Sequence[_Work]) -> _Work:
        return _Work(self._exchange.scheduler, *[meeting for work in works for meeting in work.meetings])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> _Work:
        return self._post("all_to_all", inputs, outputs)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> _Work:
        return self._post("all_to_all", self._parts(whole, input_sizes), self._parts(output, output_sizes))

    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def broadcast(self, tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        offer = tensors[0] if opts.rootRank == self._index else None
        return self._post("broadcast", self._each(offer), self._only(opts.rootRank, tensors[0]))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        return self._post("gather", self._only(opts.rootRank, inputs[0]), outputs[0] if outputs else self._each(None))

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Work:  # type: ignore[override]
        return self._post("scatter", inputs[0] if inputs else self._each(None), self._only(opts.rootRank, outputs[0]))

    def barrier(self, opts: Any = None) -> _Work:
        return self._post("barrier", self._each(None), self._each(None))

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> _Work:
        sent = tensors[0].detach().clone(memory_format=torch.contiguous_format)
        return self._pair(self._index, destination, tag, 0, _Call("send/recv", [None, sent], [None, None]))

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> _Work:
        return self._pair(source, self._index, tag, 1, _Call("send/recv", [None, None], [tensors[0], None]))

    def _pair(self, source: int, destination: int, tag: int, side: int, call: _Call) -> _Work:
        members = (self._members[source], self._members[destination])
        return self._exchange.post((self._name, members, tag), members, side, call)
