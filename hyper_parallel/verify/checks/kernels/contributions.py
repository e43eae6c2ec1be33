"""Reads a wrong result as the ranks' contributions: which is moved, missing, repeated or rescaled."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...numerics.diagnosis import ENOUGH, alike, times
from ...ranks.collective_log import name_ranks
from ...specs.collectives import Tensors
from ...specs.fusion import Result, Role
from .calls import Call
from .judge import Fault

_NEGLIGIBLE = 0.04  # of a coefficient


class Reading(NamedTuple):
    text: str
    #: Whether only communication can have done it. A wrong matmul can also zero or rescale everything alike.
    decisive: bool


class _Piece(NamedTuple):
    sender: int
    receiver: int  # whom it was meant for
    stale: bool


def read_contributions(fault: Fault) -> Reading | None:
    call = fault.call
    if fault.aspect != "values" or not call.exact or len(fault.part.members) == 1:
        return None
    is_linear = call.results[fault.output] not in (Result.NORM, Result.COUNTS) and Result.ROW_SCALES not in call.results
    return next(_Reader(fault).readings(), None) if is_linear else None


class _Reader:
    def __init__(self, fault: Fault) -> None:
        actual, golden, wrong = fault.result.actual, fault.result.golden, fault.result.wrong
        assert actual is not None and golden is not None and wrong is not None
        self._fault, self._fusion, self._size = fault, fault.call.fusion, len(fault.part.members)
        self._unit, self._joins = torch.finfo(fault.call.dtype).eps / 2, fault.call.joins(fault.output)
        self._whole = actual.double(), golden, wrong
        # The sender whose block the first wrong element should have come from. A sum has all of them in one place.
        self._slot: int | None = None
        if self._joins is not None:
            self._slot = int(wrong.nonzero()[0, self._joins]) * self._size // wrong.shape[self._joins]
        self._actual, self._golden, self._wrong = map(self._in_slot, self._whole)
        #: What the rank holds with no contribution at all, as its bias.
        self._base = self._given(fault.call, None, fault.place)

    def readings(self) -> Iterator[Reading]:
        pieces = dict(self._pieces(self._fault.call, stale=False))
        own = {key: piece for key, piece in pieces.items() if key.receiver == self._fault.place}
        earlier = self._fault.part.calls[max(self._fault.number - 2, 0) : self._fault.number]
        with_stale = [
            own | {key: piece for key, piece in self._pieces(call, stale=True) if key.receiver == self._fault.place}
            for call in reversed(earlier)
            if not self._fusion.routing and _shapes(call) == _shapes(self._fault.call)
        ]
        rightful = own if self._slot is None else {key: own[key] for key in own if key.sender == self._slot}
        first_row = self._wrong.clone(memory_format=torch.contiguous_format)
        first_row[int(self._wrong.nonzero()[0, 0]) + 1 :] = False
        # A ring may treat each chunk in its own way, so one row is tried after the whole.
        for marks in (self._wrong, first_row):
            for candidates in (rightful, own, pieces, *with_stale):
                if (weights := self._fit(candidates, marks)) is not None:
                    yield self._told(weights)
        yield from self._rearranged(list(own.values()))

    def _pieces(self, call: Call, stale: bool) -> Iterator[tuple[_Piece, Tensor]]:
        for sender in range(self._size):
            for receiver in [self._fault.place] if self._fusion.exchange.splits is None else range(self._size):
                yield _Piece(sender, receiver, stale), self._given(call, sender, receiver) - self._base

    def _given(self, call: Call, sender: int | None, receiver: int) -> Tensor:
        """What the rank would hold here, if only the sender's block for the receiver had come to it from ``call``."""
        fault, exchange = self._fault, self._fusion.exchange
        if self._fusion.routing:
            silent = call.changed("", call.names(Role.INPUT), torch.zeros_like).reference_inputs
            inputs = [call.reference_inputs[rank] if rank == sender else own for rank, own in enumerate(silent)]
            return call.results_of(inputs)[fault.place][fault.output]
        slot = sender if self._slot is None else self._slot

        def arriving(sent: Tensor) -> Tensor:
            block = exchange.block(sent, receiver, self._size) * (sender is not None)
            blocks = [block * (rank == slot) for rank in range(self._size)]
            return block if exchange.joins is None else torch.cat(blocks, exchange.joins)

        received: Tensors = tuple(map(arriving, call.sent[sender or 0]))
        (own,) = fault.call.results_of([fault.call.reference_inputs[fault.place]], lambda _: [received])
        return self._in_slot(own[fault.output])

    def _in_slot(self, tensor: Tensor) -> Tensor:
        return tensor if self._slot is None else tensor.chunk(self._size, self._joins or 0)[self._slot]

    def _fit(self, pieces: dict[_Piece, Tensor], marks: Tensor) -> dict[_Piece, float] | None:
        """How many times each piece is in the marked elements, if that explains them and the golden does not."""
        values = (self._actual - self._base)[marks][:4096]
        if self._fusion.routing:  # each row has one sender
            pieces = {key: piece for key, piece in pieces.items() if piece[marks].any()}
        if not pieces or len(values) < len(pieces) + ENOUGH or not values.isfinite().all():
            return None
        columns = torch.stack([piece[marks][:4096] for piece in pieces.values()], 1)
        solved = torch.linalg.lstsq(columns, values[:, None], driver="gelsd")
        weights = dict(zip(pieces, solved.solution[:, 0].tolist()))
        differs = any(abs(weight - self._due(key)) > _NEGLIGIBLE for key, weight in weights.items())
        told_apart = solved.rank == len(pieces)
        return (
            weights if differs and told_apart and alike(values, columns @ solved.solution[:, 0], self._unit) else None
        )

    def _due(self, key: _Piece) -> int:
        return int(not key.stale and key.receiver == self._fault.place and self._slot in (None, key.sender))

    def _told(self, weights: dict[_Piece, float]) -> Reading:
        members, rank = self._fault.part.members, self._fault.rank
        due = {key: weight for key, weight in weights.items() if self._due(key)}
        intruders = [key for key, weight in weights.items() if not self._due(key) and abs(weight) > _NEGLIGIBLE]
        if intruders:
            key = intruders[0]
            alike_senders = [members[each.sender] for each in intruders if each[1:] == key[1:]]
            whose = (
                f"rank {members[key.sender]}'s block"
                if len(alike_senders) == 1
                else f"the blocks of {name_ranks(alike_senders)}"
            )
            if key.stale:
                return Reading(f"rank {rank} holds {whose} of the previous call here", True)
            if self._slot is not None:
                meant = f" for rank {members[key.receiver]}" * (key.receiver != self._fault.place)
                return Reading(
                    f"rank {rank} holds {whose}{meant} here, where rank {members[self._slot]}'s belongs", True
                )
            if len(alike_senders) == self._size:
                return Reading(f"rank {rank} holds rank {members[key.receiver]}'s block here", True)
            return Reading(f"rank {rank} has added {whose} for rank {members[key.receiver]}", True)
        levels: dict[float, list[int]] = {}
        for key, weight in due.items():
            if abs(weight - 1) > _NEGLIGIBLE:
                level = next((known for known in (0, *levels) if abs(known - weight) <= _NEGLIGIBLE), weight)
                levels.setdefault(level, []).append(members[key.sender])
        told = [
            f"the contribution of {name_ranks(senders)} {f'has {times(level)} its weight' if level else 'is missing'}"
            for level, senders in levels.items()
        ]
        level, senders = next(iter(levels.items()))
        uniform = len(levels) == 1 and len(senders) == len(due)
        by_group_size = any(abs(level / factor - 1) < _NEGLIGIBLE for factor in (self._size, 1 / self._size))
        averaged = ", as in an average where a sum is meant" * (uniform and by_group_size and level < 1)
        whole_block_alone = self._slot is not None and self._only_peers_blocks()
        return Reading(
            f"on rank {rank}, {' and '.join(told)}{averaged}", not uniform or by_group_size or whole_block_alone
        )

    def _only_peers_blocks(self) -> bool:
        """Whether whole rows of some blocks are wrong while another block is right."""
        blocks = self._whole[2].chunk(self._size, self._joins or 0)
        return not all(block.any() for block in blocks) and bool(self._wrong[self._golden != 0].all())

    def _rearranged(self, own: list[Tensor]) -> Iterator[Reading]:
        fault, rank = self._fault, self._fault.rank
        values, stacked = self._actual[self._wrong], torch.stack(own)[:, self._wrong]
        if self._slot is None and len(values) >= 2 * ENOUGH:
            for name, other in (("largest", stacked.amax(0)), ("smallest", stacked.amin(0))):
                if torch.equal(values, other):
                    yield Reading(f"rank {rank} holds the {name} of the contributions, and not their sum", True)
        width = self._actual.shape[-1]
        line = int(self._wrong.reshape(-1, width).any(1).nonzero()[0])
        row = self._actual.reshape(-1, width)[line]
        holders = [fault.place] if self._fusion.weight and not self._fusion.multiplies_first else range(self._size)
        for holder in holders if width >= ENOUGH and row.any() else ():
            found = (fault.call.goldens[holder][fault.output].reshape(-1, width) == row).all(1).nonzero()
            if len(found):
                owner = "its" if holder == fault.place else f"rank {fault.part.members[holder]}'s"
                yield Reading(
                    f"rank {rank} holds row {int(found[0])} of {owner} result in another place", holder != fault.place
                )
        if len(values) >= ENOUGH and torch.equal(*(each.flatten().sort()[0] for each in self._whole[:2])):
            yield Reading(f"rank {rank} holds the right values in the wrong places", False)
        errors = (self._actual - self._golden)[self._wrong]
        whole_rows = self._wrong.sum() >= 0.9 * width * self._wrong.reshape(-1, width).any(1).sum()
        if len(values) >= ENOUGH and whole_rows and not errors.std() < 0.1 * self._golden.square().mean().sqrt():
            sender = "some contribution" if self._slot is None else f"rank {fault.part.members[self._slot]}'s block"
            yield Reading(f"on rank {rank}, {sender} is missing, with other values in its place", False)


def _shapes(call: Call) -> tuple[object, ...]:
    return call.spec.name, *(call.reference_inputs[0][name].shape for name in call.names())
