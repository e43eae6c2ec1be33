"""Holds what the ranks returned to what they should have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....numerics.bound import outside
from ....standards import compare
from ....standards.limits import DUAL
from ....standards.tolerance import Tolerance
from ..messages import Outcome, Packed, Returned, Value, as_tensor, numbers_of
from ..runner import Part
from ..ways import way_of_mismatch
from .calls import WELL_CONDITIONED, Call


@dataclass
class Fault:
    kind: str  # mismatch, input-modified or nondeterministic
    text: str
    part: Part[Call]
    number: int  # which of the part's calls
    place: int  # which of the part's ranks
    #: What is wrong, for a mismatch: form, values, rounding, gradient, replicas or overwritten.
    aspect: str = ""
    output: int = 0
    actual: Tensor | None = None
    golden: Tensor | None = None
    wrong: Tensor | None = None
    #: What else of its kind is wrong in the trial, and itself. A known fault must not hide a later one.
    ways: set[str] = field(default_factory=set)

    @property
    def call(self) -> Call:
        return self.part.calls[self.number]

    @property
    def rank(self) -> int:
        return self.part.members[self.place]


def find_faults(
    parts: Sequence[Part[Call]], outcomes: Sequence[Outcome], tolerance: Tolerance, deterministic: bool
) -> list[Fault]:
    """The first fault of each kind."""
    found: dict[str, Fault] = {}
    for part in parts:
        judge = _Judge(part, [outcomes[rank].returned for rank in part.members], tolerance)
        for faults in (judge.mismatches(deterministic), judge.modified_inputs(), judge.changes_on_repeat()):
            for fault in faults:
                what = f"{fault.aspect or fault.kind}{' in a later output' * bool(fault.output)}"
                what = (
                    f"gradient of {list(fault.call.spec.operands)[fault.output]}"
                    if fault.aspect == "gradient"
                    else what
                )
                way = way_of_mismatch(what, fault.call.exact, fault.actual, fault.golden)
                found.setdefault(fault.kind, fault).ways.add(way)
    return list(found.values())


class _Judge:
    def __init__(self, part: Part[Call], returned: list[list[Returned]], tolerance: Tolerance) -> None:
        self._part, self._returned, self._tolerance = part, returned, tolerance

    def _each(self) -> Iterator[tuple[int, Call, int, Returned]]:
        for number, call in enumerate(self._part.calls):
            for place, own in enumerate(self._returned):
                yield number, call, place, own[number]

    def mismatches(self, replicas_agree: bool) -> Iterator[Fault]:
        """Wrong results come first, since the later faults may only follow from them."""
        for number, call, place, own in self._each():
            goldens = call.goldens[place]
            if len(own.outputs) not in (call.spec.results, len(goldens)):
                text = f"rank {self._part.members[place]} returns {len(own.outputs)} outputs, not {len(goldens)}"
                yield Fault("mismatch", text, self._part, number, place, "form")
            for output, (value, golden) in enumerate(zip(own.outputs, goldens)):
                fault = Fault("mismatch", f"output {output}", self._part, number, place, "values", output)
                bound = call.bounds[place] if call.bounds and output == 0 else None
                baseline = own.baseline[output] if own.baseline else None
                yield from self._compared(fault, value, golden, bound, baseline)
        for number, call, place, own in self._each():
            rank, first = self._part.members[place], self._returned[0][number]
            if own.overwritten:
                text = f"on rank {rank}, a later call changed the result that this one had returned"
                yield Fault("mismatch", text, self._part, number, place, "overwritten")
            if replicas_agree and call.spec.replicated and (count := _differing(own.outputs, first.outputs)):
                text = f"ranks {self._part.members[0]} and {rank} hold replicas that differ in {count} elements"
                yield Fault("mismatch", text, self._part, number, place, "replicas")
            for operand, (name, value) in enumerate((own.gradients or {}).items()):
                if operand not in call.frozen:
                    fault = Fault("mismatch", f"the gradient of {name}", self._part, number, place, "gradient", operand)
                    golden = call.input_gradients[place][operand]
                    yield from self._compared(fault, value, golden, call.gradient_bound(place, operand), None)

    def modified_inputs(self) -> Iterator[Fault]:
        for number, _, place, own in self._each():
            if own.modified:
                text = f"the kernel changed {' and '.join(own.modified)} on rank {self._part.members[place]}"
                yield Fault("input-modified", text, self._part, number, place)

    def changes_on_repeat(self) -> Iterator[Fault]:
        for number, call, place, own in self._each():
            before = self._returned[place][number - 1]
            count = _differing(own.outputs, before.outputs) if call.repeats else 0
            # A first call that is wrong, with right ones after it, is a stale result and is reported as such.
            if count and (self._part.calls[number - 1].repeats or self._is_right(number - 1, place)):
                rank = self._part.members[place]
                text = f"on rank {rank}, {count} elements differ between two calls on the same inputs"
                yield Fault("nondeterministic", text, self._part, number, place)

    def _is_right(self, number: int, place: int) -> bool:
        call, outputs = self._part.calls[number], self._returned[place][number].outputs
        fault = Fault("mismatch", "", self._part, number, place)
        bound = call.bounds[place] if call.bounds else None
        return bool(outputs) and not any(self._compared(fault, outputs[0], call.goldens[place][0], bound, None))

    def _compared(
        self, fault: Fault, value: Value, golden: Tensor, bound: Tensor | None, baseline: Value | None
    ) -> Iterator[Fault]:
        """``fault.text`` names the tensor, and is completed here."""
        call, where = fault.call, f"{fault.text} on rank {fault.rank}"
        if isinstance(value, str) or value.dtype != call.dtype or value.shape != golden.shape:
            if isinstance(value, Packed) and value.dtype == call.dtype:
                fault.text = f"{where} has shape {value.shape}, not {tuple(golden.shape)}"
            else:
                kind = value if isinstance(value, str) else value.dtype
                fault.text = f"{where} is {'missing' if kind == 'NoneType' else f'{kind}, not {call.dtype}'}"
            fault.aspect = "gradient" if fault.aspect == "gradient" else "form"
            yield fault
            return
        actual = value.tensor().double()
        wrong = outside(actual, golden, bound)
        if bound is not None and self._tolerance.standard is not None:
            verdict = self._by_standard(call, actual.to(call.dtype), golden, baseline)
            if verdict is not None:
                fair = "" if wrong.any() else "; rounding alone explains this, so a correct kernel can fail here"
                fault.text, fault.aspect = f"{where} {verdict}{fair}", "rounding"
                fault.actual, fault.golden, fault.wrong = actual.to(call.dtype), golden, wrong
                yield fault
                return
            wrong &= ~(actual.isfinite() & golden.isfinite())  # the standard has the last word on finite values
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            allowed = "no rounding is possible" if bound is None else f"rounding explains at most {bound[first]:.3g}"
            fault.text = (
                f"in {where}, {int(wrong.sum())} of {wrong.numel()} elements are wrong; at {list(first)} the value is "
                f"{actual[first]:.8g} instead of {golden[first]:.8g}"
            ) + f", and {allowed}" * bool(actual[first].isfinite() and golden[first].isfinite())
            fault.actual, fault.golden, fault.wrong = actual.to(call.dtype), golden, wrong
            yield fault

    def _by_standard(self, call: Call, actual: Tensor, golden: Tensor, baseline: Value | None) -> str | None:
        """Signed sums cancel, so a standard on each element's relative error applies to positive inputs alone."""
        standard = self._tolerance.standard
        applies = call.values == WELL_CONDITIONED or (call.values is not None and standard in ("snr", *DUAL))
        if not applies or (standard in DUAL and baseline is None):
            return None
        reference = None if baseline is None else as_tensor(baseline)
        wide = golden.to(call.dtype) if standard == "bit-exact" else golden
        comparison = compare(actual, wide, reference=reference, **self._tolerance.arguments())
        return None if comparison.passed else comparison.summary


def _differing(ours: Sequence[Value], theirs: Sequence[Value]) -> int:
    """Elements whose bits differ. Devices do not agree on the bits of NaN."""
    count = 0
    for first, second in zip(ours, theirs):
        if isinstance(first, Packed) and isinstance(second, Packed) and first.shape == second.shape and first != second:
            one, other = numbers_of(first.tensor()), numbers_of(second.tensor())
            count += int(((one.view(torch.int64) != other.view(torch.int64)) & ~(one.isnan() & other.isnan())).sum())
    return count
