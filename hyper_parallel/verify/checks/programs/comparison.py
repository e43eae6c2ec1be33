"""One step of both runs, side by side: which tensors some layout explains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from .fitting import Allowance, Fitter, Layout, Pieces, grids_of
from .records import GRADIENT, LOOSE, OUTPUT, OUTPUT_GRADIENT, UPDATED, WEIGHT, Key, Record, Step
from .sketch import Sketch, can_join, error, joined

_PARAMETERS = (WEIGHT, GRADIENT, UPDATED)
#: Of the largest tensor of its kind: a smaller gradient is zero but for rounding.
_SMALL = 1e-4
#: Adam makes a step of such a gradient. In fp64, up to this share of the learning rate is put down to that.
_OF_A_STEP = 1e-5
#: With the program's own dtypes: times what was measured, and units in the last place besides.
_MARGIN, _UNITS = 8, 4


class Comparison:
    def __init__(
        self, true: Step, ranks: Sequence[Step], perturbed: Step | None, tolerance: float, learning_rate: float
    ) -> None:
        """``perturbed`` is the reference with other rounding, where the work is not in fp64."""
        self.true, self.ranks, self._tolerance = true, ranks, tolerance
        self.fitter = Fitter(grids_of(len(ranks), [each.groups for each in ranks]), perturbed is None)
        self._floors: dict[str, float] = {}
        for key, records in true.records.items():
            size = _SMALL * records[0].sketch.rms * (key.kind in (GRADIENT, OUTPUT_GRADIENT))
            self._floors[key.kind] = max(self._floors.get(key.kind, 0), size)
        for kind in (WEIGHT, UPDATED):
            self._floors[kind] = learning_rate * (1 if perturbed else _OF_A_STEP / tolerance)
        self._measured = self._measure(perturbed) if perturbed else {}
        self._layouts: dict[Key, Layout | None] = {}

    def _measure(self, perturbed: Step) -> Mapping[Key, float]:
        moved = {
            key: max(error(b.sketch, a.sketch, self._floors[key.kind]) for a, b in zip(own, perturbed.records[key]))
            for key, own in self.true.records.items()
            if [each.sketch.shape for each in own] == [each.sketch.shape for each in perturbed.records.get(key, ())]
        }
        kinds = {key.kind for key in moved}
        usual = {kind: median(own for key, own in moved.items() if key.kind == kind) for kind in kinds}
        return {
            key: _MARGIN * max(own, usual[key.kind]) + _UNITS * self.true.records[key][0].epsilon
            for key, own in moved.items()
        }

    def allowance(self, key: Key) -> Allowance:
        return Allowance(self._measured.get(key, self._tolerance), self._floors[key.kind])

    def is_paired(self, key: Key) -> bool:
        return key in self.true.records and any(key in each.records for each in self.ranks)

    def keys(self, *kinds: str) -> list[Key]:
        """Those that both runs have, in the order of the ranks."""
        return sorted(filter(self.is_paired, self.true.keys(*kinds)), key=lambda key: self.record(key).time)

    def record(self, key: Key) -> Record:
        return self.holder(key).records[key][0]

    def holder(self, key: Key) -> Step:
        return next(each for each in self.ranks if key in each.records)

    def pieces(self, key: Key, call: int = 0) -> Pieces:
        return [each.records[key][call].sketch if key in each.records else None for each in self.ranks]

    def whole(self, key: Key, call: int = 0) -> Sketch:
        return self.true.records[key][call].sketch

    def layout(self, key: Key) -> Layout | None:
        if key not in self._layouts:
            self._layouts[key] = self._of_parameter(key) if key.kind in _PARAMETERS else self.fit(key, partial=True)
        return self._layouts[key]

    def _of_parameter(self, key: Key) -> Layout | None:
        """A gradient and a new value must lie as the parameter does, which equal values do not tell by themselves."""
        layout, weight = self.fit(key), key._replace(kind=WEIGHT)
        if layout is None or key == weight or not self.is_paired(weight):
            return layout
        pairs = list(zip((self.whole(key), *self.pieces(key)), (self.whole(weight), *self.pieces(weight))))
        if any(own and not (before and can_join([own, before])) for own, before in pairs):
            return layout
        floor = self._floors[key.kind]
        sizes = [max(each.rms, self._floors[own.kind]) or 1 for own in (key, weight) for each in [self.whole(own)]]
        true, *pieces = (own and before and own.beside(before.scaled(sizes[0] / sizes[1])) for own, before in pairs)
        relative = max(self.allowance(key).relative, self.allowance(weight).relative)
        assert true is not None
        return self.fitter.fit(pieces, true, Allowance(relative, max(floor, sizes[0]))) and layout

    def fit(self, key: Key, partial: bool = False, scaled: bool = False) -> Layout | None:
        """Call by call, or else with each run's micro-batches joined."""
        allowance, calls = self.allowance(key), [each.records.get(key, []) for each in (self.true, *self.ranks)]
        if len({len(own) for own in calls if own}) == 1:
            found = []
            for call in range(len(calls[0])):
                if not (
                    own := self.fitter.fit(self.pieces(key, call), self.whole(key, call), allowance, partial, scaled)
                ):
                    break
                found.append(own)
            else:
                return replace(found[0], error=max(each.error for each in found))
        sketches = [[each.sketch for each in own] for own in calls]
        for dim in (0, 1) if max(map(len, calls)) > 1 else ():
            if all(can_join(own, dim) for own in sketches if own):
                true, *pieces = (joined(own, dim) if own else None for own in sketches)
                if true and (layout := self.fitter.fit(pieces, true, allowance, partial, scaled)):
                    return layout
        return None

    def has_a_fitting_shape(self, key: Key) -> bool:
        if any(len(each.records.get(key, ())) > 1 for each in (self.true, *self.ranks)):
            return True
        return any(self.fitter.candidates(self.pieces(key), self.whole(key), self.allowance(key), partial=True))

    @property
    def results(self) -> list[Key]:
        """The outputs that leave the model. The others matter through these, and through the gradients."""
        outermost = [key for key in self.true.keys(OUTPUT) if self.true.places[key.name].is_outermost and not key.call]
        last = [key.name for key in outermost if not key.is_inference][-1:]
        trains = bool(self.true.keys(GRADIENT))
        return [
            key
            for key in outermost
            # A rank's own loss may be weighted later, and the gradients show whether rightly.
            if not trains or key.is_inference or (key.name in last and self.whole(key).size > 1)
        ]


def pool_flat_shards(true: Step, ranks: Sequence[Step]) -> None:
    """An optimizer of flattened shards has other tensors than the reference's. Compare all its gradients as one."""
    steps = (true, *ranks)
    shapes = [[each.records[key][0].sketch.shape for key in each.keys(GRADIENT)] for each in steps]
    if not any(key.name.startswith(LOOSE) for each in steps for key in each.keys(GRADIENT)):
        return
    ranks_of = [list(map(len, own)) for own in shapes]
    if all(each.keys(GRADIENT) == true.keys(GRADIENT) for each in ranks) and ranks_of.count(ranks_of[0]) == len(steps):
        return
    for step in (each for each in steps if each.keys(GRADIENT)):
        records = [step.records.pop(key)[0] for key in step.keys(GRADIENT)]
        for key in (key for key in step.keys(WEIGHT, UPDATED) if key.name.startswith(LOOSE)):
            del step.records[key]
        for key in step.keys(UPDATED):
            del step.records[key]  # the ranks gather them later
        flat = [each.sketch.flattened() for each in records]
        total = Sketch((sum(each.size for each in flat),), (np.sum([each.sums[0] for each in flat], 0),))
        step.records[Key(GRADIENT, "all parameters")] = [records[0]._replace(sketch=total)]
