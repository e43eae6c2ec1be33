"""A fused operator as data: its operands, its results, its collective, and the one program that says what it computes.

The program is what one rank does, written as a generator. It yields what it hands to the collective, and is sent what
arrives. Run for all ranks in step, it gives each rank's golden. Run alone, with the collective left out, it is the
golden on whole tensors. Run over ``torch.distributed``, it is the unfused baseline.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import ROWS, Collective, Tensors
from .domain import MODEL_LENGTHS, Domain
from .quantised import dequantised

#: One rank's, by name. A program also finds "rank" and "ranks" there.
Arguments = dict[str, Any]
Steps = Generator[Tensors, Tensors, Tensors]
Program = Callable[[Arguments], Steps]
Exchange = Callable[[Sequence[Tensors]], Sequence[Tensors]]


class Role(Enum):
    INPUT = auto()  # activations
    WEIGHT = auto()  # a matmul's second factor, with k as its last dimension but one
    TERM = auto()  # added once to the result
    GAIN = auto()  # multiplies element by element
    EXPERTS = auto()  # gains, which a kernel gets as the function ``experts(rows, counts)`` that applies them
    ROUTING = auto()  # comes from ``Fusion.routing``


class Result(Enum):
    COMPUTED = auto()  # in ``output_dtype``, or else the inputs' dtype
    MOVED = auto()  # an input that only travels, as it is stored
    MOVED_IF_WANTED = auto()  # likewise, but a kernel may leave it out
    NORM = auto()  # the RMS norm of the first result, times ``gamma``
    EXPERT_ROWS = auto()  # moved; in any order within an expert, and with any padding after them
    COUNTS = auto()  # of each expert's rows
    ROW_SCALES = auto()  # only with ``quantise``, which makes the rows int8


class Operand(NamedTuple):
    """An argument of a kernel. ``dims`` are one rank's: "ranks*k" is one k for each rank, and "..." may be a batch."""

    name: str
    dims: str = ""
    role: Role = Role.INPUT
    #: Whether it is the same on all ranks, as a replicated parameter is.
    shared: bool = False
    #: Whether it is a keyword, which a kernel need not take.
    optional: bool = False
    #: Whether it may be fp32 beside inputs of a half type.
    wide: bool = False

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        dims = self.dims.replace("...", "b" if "b" in sizes else "").split()
        return tuple(prod(sizes[factor] for factor in dim.split("*")) for dim in dims)


class Blocks(NamedTuple):
    """What a golden gets for its group, if its meaning depends on the mesh."""

    shards: int  # the ranks that split the rows
    ranks: int  # in the group: so many neighbouring blocks exchange rows


@dataclass(frozen=True)
class Fusion:
    exchange: Collective
    program: Program
    #: Those of a kernel's ``custom_op``, in order.
    operands: Sequence[Operand]
    results: Sequence[Result] = (Result.COMPUTED,)
    #: The other optional keywords, each with a value that changes the result.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Those that only say how tensors are passed and returned, as ``trans_x2`` does.
    forms: Sequence[str] = ()
    #: The sizes that a kernel file's SHAPES lists, and the one of them that must divide among the ranks.
    sizes: str = "mkn"
    scattered: str | None = None
    #: Whether the first two operands are quantised, and come with scales.
    quantised: bool = False
    #: Whether a kernel may round each term of a sum that it makes after the exchange.
    sums_on_arrival: bool = False
    #: From the experts that each rank's tokens choose, and the number on a rank: each rank's ROUTING and its rows, "t".
    routing: Callable[[Sequence[Tensor], int], list[Arguments]] | None = None
    #: Whether its kernel files have the short contract: SHAPES are whole local sizes and not one block's, and a keyword
    #: is passed only if ``custom_op`` names it. A survey spends most on these, since the others are built on them.
    basic: bool = False

    # The rest is for layout replay.
    #: For two matrices: the dimension of each that the ranks split, and the one that moves, always in equal blocks.
    inputs: tuple[int, int] | None = None
    rows: str | None = None
    #: For the others: each usual way for the group to shard the inputs. An input shards the first of the named
    #: dimensions that it has, or nothing if that is written as "-n".
    splits: Sequence[str] = ()
    #: The dimensions that must divide evenly among their own axes and the group.
    even: Sequence[str] = ()
    #: If the result depends on the mesh: the dimension of whose ``Blocks`` the golden is told, and how one block's
    #: arguments come from the whole tensors. The ranks' results are then laid end to end.
    blocks: str | None = None
    block_arguments: Callable[[Arguments, int, Blocks], Arguments] | None = None

    @property
    def collective(self) -> str:
        return self.exchange.name

    @property
    def domain(self) -> Domain:
        dims = {factor for each in self.operands for factor in each.dims.replace("*", " ").replace("t", "m").split()}
        return Domain(
            {dim: MODEL_LENGTHS[dim] for dim in self.sizes if dim in dims},
            batches=(1, 3) if dims & {"b", "..."} else (),
            experts=(1, 8) if self.routing else (),
            top_k=tuple(range(1, 9)) if "expert_ids" in self.positional else (),
            wide=tuple(each.name for each in self.operands if each.wide),
            keywords=(*(each.name for each in self.operands if each.optional), *self.options, *self.forms),
        )

    @property
    def reduces(self) -> bool:
        return self.inputs == (1, 0)

    @property
    def positional(self) -> list[str]:
        return [each.name for each in self.operands if not each.optional]

    @property
    def weight(self) -> Operand | None:
        return next(iter(self.with_role(Role.WEIGHT)), None)

    @property
    def always_batched(self) -> bool:
        return "b" in self.operands[0].dims.split()

    @property
    def computes(self) -> bool:
        return self.results[0] is Result.COMPUTED

    @property
    def multiplies_first(self) -> bool:
        """Whether a product travels, and not an input."""
        return self.weight is not None and Result.MOVED_IF_WANTED not in self.results

    @property
    def replicated(self) -> bool:
        """Whether every rank gets the same results."""
        return self.collective == "all_reduce" or (self.collective == "all_gather" and not self.computes)

    @property
    def narrow_operands(self) -> slice:
        """The factors of a product that is rounded to their dtype, and then joins a residual that may be wider."""
        return slice(2 if self.weight and any(not each.optional for each in self.with_role(Role.TERM)) else 0)

    def with_role(self, *roles: Role) -> list[Operand]:
        return [each for each in self.operands if each.role in roles]

    def output_dtypes(self, dtypes: Sequence[torch.dtype], options: Mapping[str, Any]) -> list[torch.dtype]:
        """From those of the positional tensors. It may list more than a call returns."""
        terms = [own for own, each in zip(dtypes, self.operands) if each.role is Role.TERM and not each.optional]
        computed = options.get("output_dtype") or (torch.promote_types(dtypes[0], terms[0]) if terms else dtypes[0])
        special = {Result.COMPUTED: computed, Result.NORM: computed, Result.COUNTS: torch.int64}
        special |= {Result.ROW_SCALES: torch.float32, Result.EXPERT_ROWS: torch.int8} if options.get("quantise") else {}
        return [special.get(result, dtypes[0]) for result in self.results]

    def golden(self, ranks: Sequence[Arguments], exchange: Exchange | None = None) -> list[Tensors]:
        """Every rank's results, from every rank's arguments in fp64 or quantised. ``exchange`` may stand in."""
        exchange = exchange or self.exchange.along(ranks[0].get("sequence_dim", ROWS)).golden
        return _in_step([self._start(own, rank, len(ranks)) for rank, own in enumerate(ranks)], exchange)

    def sent(self, ranks: Sequence[Arguments]) -> list[Tensors]:
        """What each rank hands to its first collective."""
        return [next(self._start(own, rank, len(ranks))) for rank, own in enumerate(ranks)]

    def unfused(self, own: Arguments, group: dist.ProcessGroup, exchange: Exchange | None = None) -> Tensors:
        """The baseline: ``torch.distributed``'s collective and torch's matmul, in the inputs' own precision."""
        steps = self._start(own, group.rank(), group.size(), torch.float32)
        ((first, *others),) = _in_step([steps], exchange or (lambda sent: [self.exchange.run(sent[0], group)]))
        return first.to(own.get("output_dtype", first.dtype)), *others

    def whole_golden(self, names: Sequence[str]) -> Callable[..., Any]:
        """It takes the tensors ``names``, the group, and keywords. A finding's script can hold its source."""
        program, names = self.program, tuple(names)

        def on_one_device(*args: Any, **options: Any) -> Any:
            steps, sent = program(dict(zip(names, args), **options)), None
            try:
                while True:
                    sent = steps.send(sent)  # type: ignore[arg-type]
            except StopIteration as done:
                return done.value if len(done.value) > 1 else done.value[0]

        def general(*args: Any, **options: Any) -> Any:
            whole = self._dequantised(dict(zip(names, args), **options))
            if self.block_arguments is None:
                return on_one_device(**whole)
            blocks = args[len(names)]
            each = [self.block_arguments(whole, block, blocks) for block in range(blocks.shards)]
            groups = (self.golden(each[start : start + blocks.ranks]) for start in range(0, len(each), blocks.ranks))
            results = tuple(map(torch.cat, zip(*[own for group in groups for own in group])))
            return results if len(results) > 1 else results[0]

        return general if self.quantised or self.blocks else on_one_device

    def _start(self, own: Arguments, rank: int, size: int, dtype: torch.dtype = torch.float64) -> Steps:
        return self.program({**self._dequantised(own, dtype), "rank": rank, "ranks": size})

    def _dequantised(self, own: Arguments, dtype: torch.dtype = torch.float64) -> Arguments:
        return dequantised(own, self.positional[:2], dtype) if self.quantised else own


def _in_step(ranks: Sequence[Steps], exchange: Exchange) -> list[Tensors]:
    received: Sequence[Any] = [None] * len(ranks)
    while True:
        sent, results = [], []
        for steps, arrived in zip(ranks, received):
            try:
                sent.append(steps.send(arrived))
            except StopIteration as done:
                results.append(done.value)
        if results:
            return results
        received = exchange(sent)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    # The same fp32 accumulation as torch's half-precision matmul, which is a hundred times slower on a CPU.
    if x1.is_cpu and x1.dtype == x2.dtype and x1.dtype in (torch.float16, torch.bfloat16):
        return (x1.float() @ x2.float()).to(x1.dtype)
    return x1 @ x2
