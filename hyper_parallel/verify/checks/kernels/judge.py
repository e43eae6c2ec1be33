"""Holds what the ranks returned to what they should have.

What only travels, and small integers, must be exact. The rest is held to a bound on each element, and to an SNR.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, log2, log10

import torch
from torch import Tensor

from ...numerics.comparison import Result as Compared
from ...numerics.comparison import SnrFloor, Standard, Within, compare_tensors, differing_bits, finite_count, snr_db
from ...specs.fusion import Result
from ...specs.quantised import decoded
from ...standards.limits import DUAL, SNR_FLOOR_DB
from ...standards.tolerance import Tolerance
from .calls import WELL_CONDITIONED, Call, Part
from .formats import FORMATS
from .messages import Packed, Response, Returned, Value
from .wording import way_of_mismatch

#: Below this many elements, rounding errors need not average out. Beside a bound, an SNR counts only for many more.
_FEW, _FEW_ALLOWANCE_DB, _MANY = 64, 15, 256
#: For a result that is computed from another that was rounded: a norm, and gradients.
_CHAINED_ALLOWANCE_DB = 5
#: One symmetric int8 rounding of a normal row gives about 45 dB.
_INT8_ROW_DB = 35
_ROWS_AT_ONCE = 512

#: By a rank's place in the group.
ByPlace = Mapping[int, Tensor]


@dataclass
class Fault:
    kind: str  # mismatch, input-modified or nondeterministic
    text: str
    part: Part
    number: int  # which of the part's calls
    place: int = 0  # which of the part's ranks
    #: What is wrong, for a mismatch: form, values, rounding, gradient, replicas or overwritten.
    aspect: str = ""
    #: The output; or for a gradient, its operand.
    output: int = 0
    operand: str = ""
    #: That tensor on each rank, by place.
    compared: Mapping[int, Compared] = field(default_factory=dict)
    #: What else of its kind is wrong in the trial, and itself. A known fault must not hide a later one.
    ways: set[str] = field(default_factory=set)

    @property
    def call(self) -> Call:
        return self.part.calls[self.number]

    @property
    def rank(self) -> int:
        return self.part.members[self.place]

    @property
    def result(self) -> Compared:
        return self.compared.get(self.place, Compared())


def find_faults(
    parts: Sequence[Part], responses: Sequence[Response], tolerance: Tolerance, deterministic: bool
) -> list[Fault]:
    """The first fault of each kind. Wrong results come first, since the others may only follow from them."""
    found: dict[str, Fault] = {}
    for part in parts:
        judges = [
            Judge(part, number, [responses[rank].returned[number] for rank in part.members], tolerance)
            for number in range(len(part.calls))
        ]
        results = [list(judge.wrong_results()) for judge in judges]
        faults = [fault for own in results for fault in own]
        for number, judge in enumerate(judges):
            faults += judge.other_faults(deterministic)
            # Where either is wrong, they differ by more than the order of a sum, and the mismatch is the finding.
            if judge.call.repeats and not (results[number - 1] or results[number]):
                faults += judge.changes_since(judges[number - 1])
        for fault in faults:
            what = f"{fault.aspect or fault.kind}{' in a later output' * bool(fault.output)}"
            what = f"gradient of {fault.operand}" if fault.operand else what
            found.setdefault(fault.kind, fault).ways.add(way_of_mismatch(what, fault.call.exact, fault.result))
    return list(found.values())


class Judge:
    """Of one call."""

    def __init__(self, part: Part, number: int, returned: Sequence[Returned], tolerance: Tolerance) -> None:
        self.call, self._members, self._returned, self._tolerance = (
            part.calls[number],
            part.members,
            returned,
            tolerance,
        )
        self._blank, fusion = Fault("mismatch", "", part, number), self.call.fusion
        # The SNR that a right kernel's roundings leave. It is under a published floor only in bf16, past 8 ranks.
        roundings = max(self.call.roundings, 3 + len(returned) * (fusion.exchange.sums or fusion.sums_on_arrival))
        self._reachable = 6.02 * (1 - log2(torch.finfo(self.call.dtype).eps)) + 7.44 - 10 * log10(roundings)
        self._published = min(SNR_FLOOR_DB[str(self.call.dtype).removeprefix("torch.")], self._reachable)

    def wrong_results(self) -> Iterator[Fault]:
        call, most = self.call, len(self.call.results)
        for place, own in enumerate(self._returned):
            if not call.required <= len(own.outputs) <= most:
                text = f"rank {self._members[place]} returns {len(own.outputs)} outputs, not {most}"
                yield replace(self._blank, text=text, place=place, aspect="form")
                return
        first = call.inputs(0)[call.names()[0]].dtype if call.scheme else call.dtype
        dtypes = call.fusion.output_dtypes([first, *[call.dtype] * len(call.fusion.operands)], call.reference_inputs[0])
        for output, (role, dtype) in enumerate(zip(call.results, dtypes)):
            if role is not Result.ROW_SCALES and (fault := next(self._output(output, role, dtype), None)):
                yield fault

    def other_faults(self, replicas_agree: bool) -> Iterator[Fault]:
        first = self._returned[0]
        for place, (rank, own) in enumerate(zip(self._members, self._returned)):
            fault = replace(self._blank, place=place)
            if own.overwritten:
                text = f"on rank {rank}, a later call changed the result that this one had returned"
                yield replace(fault, text=text, aspect="overwritten")
            if replicas_agree and self.call.fusion.replicated and (count := _differing(own.outputs, first.outputs)):
                text = f"ranks {self._members[0]} and {rank} hold replicas that differ in {count} elements"
                yield replace(fault, text=text, aspect="replicas")
            if own.modified:
                text = f"the kernel changed {' and '.join(own.modified)} on rank {rank}"
                yield replace(fault, kind="input-modified", text=text)
        if any(own.gradients is not None for own in self._returned):
            wanted = (name for name in self.call.names() if name not in self.call.manner.frozen)
            yield from filter(None, (next(self._gradient(name), None) for name in wanted))

    def changes_since(self, before: "Judge") -> Iterator[Fault]:
        for place, (own, earlier) in enumerate(zip(self._returned, before._returned)):
            if count := _differing(own.outputs, earlier.outputs):
                text = f"on rank {self._members[place]}, {count} elements differ between two calls on the same inputs"
                yield replace(self._blank, kind="nondeterministic", text=text, place=place)

    def _output(self, output: int, role: Result, dtype: torch.dtype) -> Iterator[Fault]:
        """Only its first fault means anything: each stage presumes that those before it passed."""
        call, fault = self.call, replace(self._blank, text=f"output {output}", aspect="values", output=output)
        goldens, actuals = dict(enumerate(own[output] for own in call.goldens)), {}
        for place, own in enumerate(self._returned):
            if role is Result.MOVED_IF_WANTED and (
                output >= len(own.outputs) or _is_left_out(own.outputs[output], call)
            ):
                continue
            value = own.outputs[output]
            # Beside an fp32 operand, torch's own arithmetic would give fp32.
            is_promoted = call.wide and role in (Result.COMPUTED, Result.NORM) and isinstance(value, Packed)
            wanted = torch.float32 if is_promoted and value[0] == torch.float32 else dtype
            actual = _received(own.outputs, call.goldens[place], output, role, wanted)
            if isinstance(actual, str):
                yield replace(
                    fault, text=f"{fault.text} on rank {self._members[place]} {actual}", place=place, aspect="form"
                )
            else:
                actuals[place] = actual
        if role is Result.NORM or (output == 0 and call.roundings and not call.exact):
            yield from self._rounded(fault, actuals, goldens, role)
        elif role is Result.EXPERT_ROWS and dtype == torch.int8:
            yield from self._above(_INT8_ROW_DB, replace(fault, text="the dequantised rows"), actuals, goldens)
        else:
            yield from self._within(None, fault, actuals, goldens)

    def _rounded(self, fault: Fault, actuals: ByPlace, goldens: ByPlace, role: Result) -> Iterator[Fault]:
        call = self.call
        if self._tolerance.standard is not None and not call.exact:
            yield from self._by_standard(fault, actuals, goldens)
            yield from self._within([inf] * len(goldens), fault, actuals, goldens)
        elif role is Result.NORM:
            floor = -inf if call.cancels else self._published - _CHAINED_ALLOWANCE_DB
            yield from self._above(floor, fault, actuals, goldens)
            yield from self._norm_fits_its_sum(fault, actuals)
        elif call.scheme is not None and call.unquantised is not None:
            floor, name = min(self._published, SNR_FLOOR_DB["bfloat16"]), f"{fault.text}, against the"
            yield from self._above(
                floor, replace(fault, text=f"{name} dequantised operands' product,"), actuals, goldens
            )
            originals = dict(enumerate(own[0] for own in call.results_of(call.unquantised)))
            # The published floor, unless these very operands lost more than that when they were quantised.
            floor = min(FORMATS[call.scheme.format].floor_db, snr_db(_joined(goldens), _joined(originals)) - 1)
            yield from self._above(floor, replace(fault, text=f"{name} unquantised product,"), actuals, originals)
        else:
            yield from self._within(call.bounds, fault, actuals, goldens)
            # Half types must be accumulated in fp32: twice the noise of the roundings that a right kernel may make.
            floor = max(self._published, -inf if call.dtype == torch.float32 else self._reachable - 10 * log10(2))
            if not call.cancels and call.values != WELL_CONDITIONED and self._distinct(goldens) >= _MANY:
                yield from self._above(floor, fault, actuals, goldens)

    def _norm_fits_its_sum(self, fault: Fault, actuals: ByPlace) -> Iterator[Fault]:
        """An SNR would let a few wrong elements among many pass. The sum has been held to its bound already."""
        own, limits = self.call.reference_inputs[0], torch.finfo(self.call.dtype)
        gamma, unit, norms = own["gamma"], 4 * limits.eps + 2.0**-24 * len(own["gamma"]), {}
        for place, returned in enumerate(self._returned):
            if not isinstance(total := returned.outputs[0], Packed) or total.shape != actuals[place].shape:
                return
            norms[place] = torch.rms_norm(total.tensor().double(), gamma.shape, gamma, own.get("epsilon", 1e-6))
        bounds = [unit * (norm.abs() + gamma.abs()) + limits.smallest_normal for norm in norms.values()]
        yield from self._within(bounds, replace(fault, text=f"{fault.text}, as the norm of output 0,"), actuals, norms)

    def _by_standard(self, fault: Fault, actuals: ByPlace, goldens: ByPlace) -> Iterator[Fault]:
        """Signed sums cancel, so a standard on each element's relative error applies to positive inputs alone."""
        call, standard = self.call, self._tolerance.standard
        applies = call.values == WELL_CONDITIONED or (call.values is not None and standard in ("snr", *DUAL))
        if not applies or (standard in DUAL and not call.manner.with_baseline):
            return
        compared = {}
        for place, actual in ((place, each) for place, each in actuals.items() if each.numel()):
            baseline = self._returned[place].baseline
            criterion = Standard(self._tolerance, baseline[fault.output].tensor() if baseline else None)
            compared[place] = compare_tensors(actual, goldens[place], criterion, actual.dtype)
        for found in self._first_wrong(replace(fault, aspect="rounding"), compared):
            is_fair = fault.output or any(self._within(call.bounds, fault, actuals, goldens))
            unfair = "" if is_fair else "; rounding alone explains this, so a correct kernel can fail here"
            yield replace(found, text=found.text.rstrip(".") + unfair)

    def _gradient(self, name: str) -> Iterator[Fault]:
        call, fault = self.call, replace(self._blank, text=f"the gradient of {name}", aspect="gradient", operand=name)
        goldens, actuals = dict(enumerate(call.gradients[name])), {}
        is_shared = any(each.shared for each in call.fusion.operands if each.name == name)
        for place, own in enumerate(self._returned):
            value = (own.gradients or {}).get(name, "missing")
            actuals[place] = value.tensor() if isinstance(value, Packed) else torch.zeros_like(goldens[place])
            if isinstance(value, str) and not is_shared and goldens[place].any():
                yield replace(fault, text=f"{fault.text} on rank {self._members[place]} is {value}", place=place)
        if is_shared and not call.counts_once:  # which rank's copy gets which share is the kernel's choice
            actuals, goldens = (
                {0: torch.stack([each.double() for each in own.values()]).sum(0)} for own in (actuals, goldens)
            )
        floor = self._published - _CHAINED_ALLOWANCE_DB
        if is_shared or not call.spec.exact:
            yield from self._above(floor, fault, actuals, goldens)
        elif call.exact or self._tolerance.standard is not None:
            yield from self._within(None if call.exact else [inf] * len(goldens), fault, actuals, goldens)
        else:
            yield from self._within(call.gradient_bounds(name), fault, actuals, goldens)
            yield from self._above(floor, fault, actuals, goldens)

    def _within(
        self, bounds: Sequence[Tensor | float] | None, fault: Fault, actuals: ByPlace, goldens: ByPlace
    ) -> Iterator[Fault]:
        compared = {
            place: Within(bounds[place] if bounds else None).judge(actual, goldens[place])
            for place, actual in actuals.items()
        }
        for found in self._first_wrong(fault, compared):
            is_exact = bounds is None and found.result.failure == "values"
            yield replace(found, text=found.text + ", and no rounding is possible" * is_exact)

    def _above(self, floor: float, fault: Fault, actuals: ByPlace, goldens: ByPlace) -> Iterator[Fault]:
        """An SNR over all ranks."""
        yield from self._within([inf] * len(goldens), fault, actuals, goldens)
        floor -= _FEW_ALLOWANCE_DB * (max(each.numel() for each in goldens.values()) < _FEW)
        if not (measured := snr_db(_joined(actuals), _joined(goldens))) >= floor:
            compared = {place: SnrFloor(inf).judge(actual, goldens[place]) for place, actual in actuals.items()}
            worst = min(actuals, key=lambda place: snr_db(actuals[place], goldens[place]))
            text = (
                f"{fault.text} has an SNR of {measured:.1f} dB, below {floor:.1f}; rank {self._members[worst]} is worst"
            )
            yield replace(fault, text=text, place=worst, compared=compared)

    def _first_wrong(self, fault: Fault, compared: Mapping[int, Compared]) -> Iterator[Fault]:
        for place in [place for place, result in compared.items() if not result.passed][:1]:
            text = f"{fault.text} on rank {self._members[place]} {compared[place].text}"
            yield replace(fault, text=text, place=place, compared=compared)

    def _distinct(self, goldens: ByPlace) -> int:
        counts = [finite_count(each) for each in goldens.values()]
        return counts[0] if self.call.fusion.replicated else sum(counts)


def _is_left_out(value: Value, call: Call) -> bool:
    """The vendor's kernels give None for an input that is not wanted, or an empty tensor."""
    if isinstance(value, str):
        return value == "missing"
    return not value.content and (len(value.shape) == 1 or not call.fusion.routing)


def _received(
    outputs: Sequence[Value], goldens: Sequence[Tensor], output: int, role: Result, dtype: torch.dtype
) -> Tensor | str:
    """An output in its golden's form, or else what is wrong with its form."""
    value, golden = outputs[output], goldens[output]
    if isinstance(value, str):
        return f"is {value}"
    if value.dtype != dtype and role is not Result.COUNTS:
        return f"is {value.dtype}, not {dtype}"
    actual = decoded(value.tensor()) if value.dtype.itemsize == 1 else value.tensor()
    if role is Result.EXPERT_ROWS and actual.shape[1:] == golden.shape[1:] and len(actual) >= len(golden):
        if dtype == torch.int8:
            scales = outputs[2]
            if isinstance(scales, str) or (scales.dtype, scales.shape) != (torch.float32, actual.shape[:1]):
                return "comes without a float32 scale for each row"
            actual = actual * scales.tensor().unsqueeze(1)
        actual = in_order_of(actual, *goldens)
    return actual if actual.shape == golden.shape else f"has shape {tuple(actual.shape)}, not {tuple(golden.shape)}"


def in_order_of(actual: Tensor, golden: Tensor, counts: Tensor) -> Tensor:
    """For each golden row, the nearest of its expert's. Golden rows differ, so a right kernel's pair off."""

    def far(rows: Tensor) -> Tensor:  # NaN and infinity, as numbers that no drawn value is near
        return rows.double().nan_to_num(1e3, 2e3, -2e3)

    def paired(own: Tensor, like: Tensor) -> Tensor:
        keys = (far(rows) @ torch.arange(1, rows.shape[1] + 1).double().sqrt() for rows in (own, like))
        ours, theirs = map(torch.argsort, keys)
        if torch.equal(far(by_key := own[ours][theirs.argsort()]), far(like)):
            return by_key
        return own[torch.cat([torch.cdist(some, far(own)).argmin(1) for some in far(like).split(_ROWS_AT_ONCE)])]

    return torch.cat(list(map(paired, *(rows[: len(golden)].split(counts.tolist()) for rows in (actual, golden)))))


def _joined(tensors: ByPlace) -> Tensor:
    return torch.cat([each.flatten().double() for each in tensors.values()])


def _differing(ours: Sequence[Value], theirs: Sequence[Value]) -> int:
    return sum(
        differing_bits(first.tensor(), second.tensor())
        for first, second in zip(ours, theirs)
        if isinstance(first, Packed) and isinstance(second, Packed) and first[:2] == second[:2] and first != second
    )
