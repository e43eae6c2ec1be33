"""The cases of each layer, and the calls that each makes on given ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ....specs.kernels import KernelSpec
from ..cases import (
    COMPUTING,
    LAYERS,
    MOVING,
    NEIGHBOURS,
    PLAIN_COLLECTIVES,
    TWICE,
    generator_for,
    groups_of,
    rounded_up,
)
from ..declared import Declared
from ..runner import Part
from . import scenarios
from .calls import Call
from .draws import Draw

#: One rank's sizes; a dimension that is scattered is this long for each rank. 523 is a prime past a tile of 512.
_SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "mkn": {
        "aligned": (16, 256, 32),
        "small": (1, 5, 3),
        "tails": (37, 139, 67),
        "tail-m": (523, 24, 24),
        "tail-k": (8, 523, 16),
        "tail-n": (8, 40, 523),
        "long-k": (2, 4107, 16),
    },
    "mn": {"aligned": (16, 32), "small": (1, 3), "tails": (37, 67), "tail-m": (523, 8), "tail-n": (2, 4107)},
    "shd": {
        "aligned": (16, 2, 128),
        "small": (1, 1, 3),
        "tails": (19, 3, 35),
        "tail-s": (523, 1, 8),
        "tail-h": (2, 67, 8),
        "tail-d": (3, 2, 523),
    },
}
#: Several tiles in every dimension at once: whole, ragged, and with the least and the most that a tile can leave over.
#: The second shape is for Triton's interpreter, which is slow.
_LARGE: dict[str, dict[str, tuple[tuple[int, ...], ...]]] = {
    "mkn": {
        "large": ((256, 512, 256), (64, 64, 128)),
        "large-tails": ((261, 267, 269), (67, 35, 131)),
        "one-over": ((129, 257, 257), (33, 33, 65)),
        "one-short": ((127, 255, 255), (31, 31, 63)),
    },
    "mn": {
        "large": ((256, 512), (64, 128)),
        "large-tails": ((261, 267), (67, 131)),
        "one-over": ((257, 257), (33, 65)),
        "one-short": ((255, 255), (31, 63)),
    },
    "shd": {
        "large": ((128, 4, 128), (32, 4, 64)),
        "large-tails": ((67, 5, 131), (35, 2, 67)),
        "one-over": ((129, 1, 129), (33, 1, 65)),
        "one-short": ((127, 1, 127), (31, 1, 63)),
    },
}
#: For the cases that are about something other than the shape: two that differ in every dimension.
_EVERYDAY = {"mkn": ((7, 35, 19), (10, 48, 24)), "mn": ((7, 19), (10, 24)), "shd": ((5, 2, 19), (6, 3, 24))}

_BY_STANDARD = "a standard decides the rounding, so accumulation in fp32 is not demanded"


@dataclass(frozen=True)
class Case:
    name: str
    scenario: scenarios.Scenario
    layers: Sequence[str]
    #: The names of its two shapes, or their places among those that the file declares.
    shapes: tuple[str | int, str | int] = (0, 1)
    #: Why it cannot be run.
    skipped: str | None = None
    #: Whether one dtype answers its question for all.
    once: bool = False


PLAIN_BACKWARD = Case("backward", scenarios.one_backward, ["fused"], ("aligned", 0))


def without_gradients(case: Case) -> Case:
    def scenario(draw: Draw, other: Draw) -> list[Call]:
        return [replace(call, gradients=None) for call in case.scenario(draw, other)]

    return replace(case, scenario=scenario)


class Plan:
    """The cases of one kernel on one number of ranks."""

    def __init__(self, spec: KernelSpec, declared: Declared, size: int, seed: int, by_standard: bool) -> None:
        self.spec, self.declared, self.size, self._seed = spec, declared, size, seed
        self._family = "".join(spec.dims)
        self._pinned = self._usable(size)
        self.cases = list(self._cases(by_standard))
        if declared.shapes and not self._pinned:
            unfit = f"no shape in SHAPES divides among {size} ranks"
            self.cases = [replace(case, skipped=unfit) for case in self.cases]

    def together(self, case: Case, dtype: torch.dtype, bare: bool) -> list[Part[Call]]:
        groups = self._subgroups(case.name) if case.name.endswith("sub-groups") else [tuple(range(self.size))]
        return [Part(group, self._calls(case, dtype, bare, len(group), len(group), group[0])) for group in groups]

    def alone(self, case: Case, dtype: torch.dtype, bare: bool, ranks: int) -> list[Part[Call]]:
        """Each of ``ranks`` in a group of its own, at the local shapes that it has among the others."""
        calls = self._calls(case, dtype, bare, 1, self.size, 0)
        return [Part((rank,), calls) for rank in range(ranks)]

    def _calls(self, case: Case, dtype: torch.dtype, bare: bool, ranks: int, among: int, salt: int) -> list[Call]:
        generator = generator_for(self._seed, case.name, dtype, bare, ranks, among, salt)
        draws = [
            Draw(self.spec, self.declared, self._sizes(shape, among), ranks, dtype, generator, bare)
            for shape in case.shapes
        ]
        return list(case.scenario(*draws))

    def _sizes(self, shape: str | int, among: int) -> dict[str, int]:
        if self.declared.shapes:
            usable = self._usable(among)
            return usable[shape % len(usable) if isinstance(shape, int) else 0]
        if isinstance(shape, int):
            lengths: Sequence[int] = _EVERYDAY[self._family][shape]
        else:
            lengths = _SHAPES[self._family].get(shape) or _LARGE[self._family][shape][self.declared.interpreted]
        sizes = {}
        for dim, length in zip(self.spec.dims, lengths):
            multiple = self.declared.multiple_of.get(dim, 1)
            sizes[dim] = rounded_up(length, multiple) * (among if dim == self.spec.scattered else 1)
        return sizes

    def _usable(self, ranks: int) -> list[dict[str, int]]:
        scattered = self.spec.scattered
        return [shape for shape in self.declared.shapes if scattered is None or shape[scattered] % ranks == 0]

    def _subgroups(self, case: str = "sub-groups") -> list[tuple[int, ...]]:
        groups = [group for group in groups_of(case, self.size) if self.declared.takes(len(group))]
        return [group for group in groups if self._usable(len(group)) or not self.declared.shapes]

    def _cases(self, by_standard: bool) -> Iterator[Case]:
        rules_out = self.declared.rules_out
        yield from self._shape_cases()
        yield Case(PLAIN_COLLECTIVES, scenarios.placement, ["communication"])
        yield Case("standards", scenarios.standards, COMPUTING, ("aligned", 0))
        by_bound = _BY_STANDARD if by_standard else None
        if self.spec.matmul:
            yield Case("accumulation", scenarios.accumulation, COMPUTING, ("tails", "long-k"), by_bound)
        yield Case("extremes", scenarios.extremes, COMPUTING)
        yield Case("nan-and-infinity", scenarios.nan_and_infinity, COMPUTING)
        yield Case("strides", scenarios.strides, COMPUTING, skipped=rules_out("CONTIGUOUS"))
        yield Case("repeated-calls", scenarios.repeated_calls, COMPUTING)
        if self.size > 1:
            yield Case("late-ranks", scenarios.late_ranks, MOVING)
            yield Case("very-late-rank", scenarios.a_very_late_rank, ["communication"], once=True)
        whole_job = self.declared.rules_out_sub_groups(groups_of("sub-groups", self.size))
        whole_job = whole_job or (None if self._subgroups() else "no shape fits a sub-group")
        if self.size > 2:
            yield Case("sub-groups", scenarios.placement, MOVING, skipped=whole_job)
            yield Case(NEIGHBOURS, scenarios.one_pass, ["fused"], skipped=whole_job, once=True)
        yield Case("determinism", scenarios.determinism, COMPUTING, ("tails", 0), rules_out("DETERMINISTIC"))
        forward_only = rules_out("BACKWARD")
        yield Case("backward", scenarios.backward, COMPUTING, (0, "tails"), forward_only)
        if self.spec.matmul:
            shapes, why = ("tail-m", "tail-n"), forward_only or by_bound
            yield Case("backward-accumulation", scenarios.backward_accumulation, COMPUTING, shapes, why)
        if self.size > 2:
            why = forward_only or whole_job
            yield Case("backward-sub-groups", scenarios.one_backward, ["fused"], skipped=why, once=True)
        yield Case(TWICE, scenarios.backward_twice, ["fused"], skipped=forward_only, once=True)

    def _shape_cases(self) -> Iterator[Case]:
        for place, shape in enumerate(self._pinned):
            yield Case("x".join(map(str, shape.values())), scenarios.placement_and_rounding, LAYERS, (place, place))
        for shape in (shape for shape in self.declared.shapes if shape not in self._pinned):
            unfit = f"a shape in SHAPES does not divide among {self.size} ranks"
            yield Case("x".join(map(str, shape.values())), scenarios.placement_and_rounding, LAYERS, skipped=unfit)
        for name in () if self.declared.shapes else _SHAPES[self._family]:
            # A gather moves x1, whatever n is; a reduction moves the product, whatever k is.
            idle = {"after": ("tail-n", "long-k"), "before": ("tail-k", "long-k")}.get(self.spec.matmul or "", ())
            layers = [layer for layer in LAYERS if layer != "communication" or name not in idle]
            yield Case(name, scenarios.placement_and_rounding, layers, (name, name))
        for name in () if self.declared.shapes else _LARGE[self._family]:
            yield Case(name, scenarios.one_pass, ["fused"], (name, name), once=True)
