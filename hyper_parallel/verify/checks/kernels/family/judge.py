"""Judges one call. What only travels, and small integers, must be exact; the rest is held to its SNR and a bound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import log2, log10
from typing import Any

import torch
from torch import Tensor

from ....numerics.bound import outside, rounding_bound
from ....numerics.diagnosis import diagnose
from ....numerics.error_map import error_map
from ....results import Accuracy
from ....standards import compare
from ....standards.limits import SNR_FLOOR_DB
from ....standards.tolerance import Tolerance
from ..messages import Packed, Returned, Value, as_tensor, numbers_of
from ..options import dtype_name
from .calls import SHARED, Call
from .cases import Case
from .formats import FORMATS

#: Below this many elements, rounding errors need not average out.
_FEW, _FEW_ALLOWANCE_DB = 64, 15
#: For a result that is computed from another that was rounded: a norm, and gradients.
_CHAINED_ALLOWANCE_DB = 5
#: One symmetric int8 rounding of a normal row gives about 45 dB.
_INT8_ROW_DB = 35


@dataclass
class Fault:
    kind: str
    text: str
    #: What is wrong, if not the result: gradient, overwritten or replicas.
    aspect: str = ""
    actual: Tensor | None = None
    golden: Tensor | None = None
    pattern: str | None = None
    #: For each rank: its number, its result, the golden, and the bound on each element.
    compared: Sequence[tuple[int, Tensor, Tensor, Tensor | None]] = ()
    #: Whether it may only follow from a wrong result. It is then told to known findings alone.
    follows: bool = False

    def error_maps(self) -> dict[int, dict[str, Any] | None]:
        return {
            rank: error_map(actual, golden, outside(actual, golden, bound))
            for rank, actual, golden, bound in self.compared
        }


def snr_db(actual: Tensor, golden: Tensor) -> float:
    signal, noise = float(golden.square().sum()), float((actual - golden).square().sum())
    if noise == 0:
        return float("inf")
    return 10 * log10(signal / noise) if signal > 0 and noise < float("inf") else -float("inf")


class Judge:
    def __init__(
        self,
        case: Case,
        call: Call,
        dtype: torch.dtype,
        tolerance: Tolerance,
        ranks: Sequence[int],
        own: list[Returned],
    ) -> None:
        self._case, self._call, self._spec, self._dtype = case, call, call.spec, dtype
        self._tolerance, self._ranks, self._returned = tolerance, ranks, own
        #: The product, the bias and the last addition; and each hop of a sum.
        self._roundings = 3 + (len(own) if call.spec.sums else 0) + 2 * call.spec.has_ids
        #: The SNR that is left after so many roundings. It is under a published floor only in bf16, past 8 ranks.
        self._reachable = 6.02 * (1 - log2(torch.finfo(dtype).eps)) + 7.44 - 10 * log10(self._roundings)
        self._published = min(SNR_FLOOR_DB[str(dtype).removeprefix("torch.")], self._reachable)

    def faults(self, before: list[Returned] | None) -> Iterator[Fault]:
        for place, (rank, own) in enumerate(zip(self._ranks, self._returned)):
            if own.modified:
                yield Fault("input-modified", f"on rank {rank}, {' and '.join(own.modified)} changed during the call")
            if own.overwritten:
                yield Fault("mismatch", f"on rank {rank}, a later call changed what this one returned", "overwritten")
            if self._call.repeats and before and own.outputs != before[place].outputs:
                yield Fault("nondeterministic", f"rank {rank} gave other bits for the same inputs")
        wrong = next(self._dispatched() if self._spec.name == "MoeDispatch" else self._results(), None)
        if wrong is not None:
            yield wrong
        if any(own.gradients is not None for own in self._returned) and (gradient := next(self._gradients(), None)):
            yield replace(gradient, follows=wrong is not None)

    def accuracy(self) -> Accuracy | None:
        """After ``faults`` found none. A quantised form is measured against the operands before they were quantised."""
        call, scheme = self._call, self._case.scheme
        if call.exact or self._spec.name == "MoeDispatch":
            return None
        goldens = call.results_for(call.unquantised) if scheme else call.goldens
        actual, golden = _joined(self._outputs(0)).to(self._dtype), _joined([own[0] for own in goldens])
        result = compare(actual, golden)
        verdicts = result.verdicts
        if scheme is not None:
            verdicts = {"snr": snr_db(actual, golden) >= FORMATS[scheme.format].floor_db}
        inputs = scheme.name if scheme else "well-conditioned" if self._tolerance.standard else "signed"
        return Accuracy(len(self._ranks), dtype_name(self._dtype), inputs, result.metrics.to_dict(), verdicts, None, {})

    def _results(self) -> Iterator[Fault]:
        call, spec = self._call, self._spec
        for index in range(len(call.goldens[0])):
            moved = index == 1 and not spec.has_norm
            if moved and all(_is_left_out(own.outputs[1:]) for own in self._returned):
                continue
            dtype = call.given[0][spec.operands[0]].dtype if moved else self._dtype
            goldens = [own[index] for own in call.goldens]
            yield from self._forms(index, dtype, [each.shape for each in goldens])
            what, actuals = f"output {index}", self._outputs(index)
            if moved or (call.exact and not index):
                yield from self._within(what, actuals, goldens, [None] * len(goldens))
            else:
                yield from self._rounded(what, actuals, goldens, chained=index > 0)
            if spec.replicated and any(
                own.outputs[index] != self._returned[0].outputs[index] for own in self._returned
            ):
                yield Fault("mismatch", f"{what} is not the same on all ranks, bit for bit", "replicas")

    def _rounded(self, what: str, actuals: list[Tensor], goldens: list[Tensor], chained: bool) -> Iterator[Fault]:
        call, scheme = self._call, self._case.scheme
        if not all(each.isfinite().all() for each in goldens):  # those must match in place, and the rest is judged
            leeway = [torch.where(each.isfinite(), torch.inf, 0) for each in goldens]
            yield from self._within(what, actuals, goldens, leeway)
            actuals = [each.where(like.isfinite(), 0) for each, like in zip(actuals, goldens)]
            goldens = [each.where(each.isfinite(), 0) for each in goldens]
        if self._tolerance.standard is not None and not call.exact:
            actual, golden = _joined(actuals).to(self._dtype), _joined(goldens)
            options = {"reference": golden.to(self._dtype), **self._tolerance.arguments()}
            if golden.numel() and not (result := compare(actual, golden, **options)).passed:
                yield Fault("mismatch", f"{what}: {result.summary.rstrip('.')}", "", actual, golden)
        elif scheme is not None:
            floor = min(self._published, SNR_FLOOR_DB["bfloat16"])
            yield from self._clear(f"{what}, against the dequantised operands' product,", actuals, goldens, floor)
            originals = [own[0] for own in call.results_for(call.unquantised)]
            # The published floor, unless these very operands lost more than that when they were quantised.
            floor = min(FORMATS[scheme.format].floor_db, snr_db(_joined(goldens), _joined(originals)) - 1)
            yield from self._clear(f"{what}, against the unquantised product,", actuals, originals, floor)
        elif chained:
            yield from self._clear(what, actuals, goldens, self._published - _CHAINED_ALLOWANCE_DB)
            yield from self._fits_its_sum(self._outputs(1))
        else:
            steps = len(actuals) * (self._case.sizes[1] + 1)
            bounds = [rounding_bound(terms, steps, terms, self._roundings, self._dtype) for terms in call.terms]
            yield from self._within(what, actuals, goldens, bounds)
            yield from self._clear(what, actuals, goldens, self._floor())

    def _fits_its_sum(self, actuals: list[Tensor]) -> Iterator[Fault]:
        """An SNR would let a few wrong elements among many pass. The sum has been held to its bound already."""
        own = self._call.meant[0]
        gamma, unit = own["gamma"], 4 * torch.finfo(self._dtype).eps + 2.0**-24 * len(own["gamma"])
        norms = [torch.rms_norm(total, gamma.shape, gamma, own.get("epsilon", 1e-6)) for total in self._outputs(0)]
        bounds = [unit * (norm.abs() + gamma.abs()) + torch.finfo(self._dtype).smallest_normal for norm in norms]
        yield from self._within("output 1, as the norm of output 0,", actuals, norms, bounds)

    def _floor(self) -> float:
        """Half types must be accumulated in fp32: twice the noise of the roundings that a right kernel may make."""
        if self._dtype == torch.float32:
            return self._published
        return max(self._published, self._reachable - 10 * log10(2))

    def _forms(self, index: int, dtype: torch.dtype | None, shapes: Sequence[Sequence[int]]) -> Iterator[Fault]:
        for rank, own, shape in zip(self._ranks, self._returned, shapes):
            output = own.outputs[index] if index < len(own.outputs) else "missing"
            if isinstance(output, str) or output.shape != tuple(shape) or dtype not in (None, output.dtype):
                found = output if isinstance(output, str) else f"{output.dtype} {output.shape}"
                yield Fault(
                    "mismatch", f"on rank {rank}, output {index} is {found}, not {dtype or 'of'} {tuple(shape)}"
                )

    def _outputs(self, index: int) -> list[Tensor]:
        return [_numbers(own.outputs[index]) for own in self._returned]

    def _within(
        self, what: str, actuals: list[Tensor], goldens: list[Tensor], bounds: Sequence[Tensor | None], aspect: str = ""
    ) -> Iterator[Fault]:
        compared = list(zip(self._ranks, actuals, goldens, bounds))
        for rank, actual, golden, bound in compared:
            if (wrong := outside(actual, golden, bound)).any():
                first = tuple(wrong.nonzero()[0].tolist())
                how = "differ" if bound is None else "are further off than rounding can explain"
                text = (
                    f"on rank {rank}, {int(wrong.sum())} of {wrong.numel()} elements of {what} {how}; "
                    f"at {list(first)} it is {float(actual[first]):.6g}, not {float(golden[first]):.6g}"
                )
                pattern = diagnose(actual, golden.double(), wrong)
                yield Fault("mismatch", text, aspect, actual, golden, pattern, compared)

    def _clear(
        self, what: str, actuals: list[Tensor], goldens: list[Tensor], floor: float, aspect: str = ""
    ) -> Iterator[Fault]:
        actual, golden = _joined(actuals), _joined(goldens)
        floor -= _FEW_ALLOWANCE_DB * (max(each.numel() for each in goldens) < _FEW)
        if not (measured := snr_db(actual, golden)) >= floor:
            worst = min(range(len(actuals)), key=lambda place: snr_db(actuals[place], goldens[place]))
            text = f"{what} has an SNR of {measured:.1f} dB, below {floor:.1f}; rank {self._ranks[worst]} is worst"
            yield Fault("mismatch", text, aspect, actuals[worst], goldens[worst])

    def _dispatched(self) -> Iterator[Fault]:
        """Neither the order of an expert's rows nor the padding after them is looked at."""
        goldens, quantised = self._call.goldens, "quantise" in self._case.keywords
        yield from self._forms(1, None, [counts.shape for _, counts in goldens])
        yield from self._within("the counts", self._outputs(1), [own[1] for own in goldens], [None] * len(goldens))
        rooms = [(*getattr(own.outputs[0], "shape", ()), 0)[0] for own in self._returned]
        shapes = [(max(room, len(rows)), rows.shape[1]) for room, (rows, _) in zip(rooms, goldens)]
        yield from self._forms(0, torch.int8 if quantised else self._dtype, shapes)
        actuals = self._outputs(0)
        if quantised:
            yield from self._forms(2, torch.float32, [shape[:1] for shape in shapes])
            actuals = [rows * scales.unsqueeze(1) for rows, scales in zip(actuals, self._outputs(2))]
        actuals = [_in_order_of(actual, *golden) for actual, golden in zip(actuals, goldens)]
        if quantised:
            yield from self._clear("the dequantised rows", actuals, [own[0] for own in goldens], _INT8_ROW_DB)
        else:
            yield from self._within("the rows", actuals, [own[0] for own in goldens], [None] * len(goldens))

    def _gradients(self) -> Iterator[Fault]:
        for name, goldens in self._call.gradients().items():
            found = [(own.gradients or {}).get(name) for own in self._returned]
            actuals = [
                _numbers(each) if isinstance(each, Packed) else torch.zeros_like(like)
                for each, like in zip(found, goldens)
            ]
            # Which rank's copy gets which share is the kernel's choice.
            if name in SHARED and not self._spec.replicated:
                actuals, goldens = [torch.stack(actuals).sum(0)], [torch.stack(goldens).sum(0)]
            what = f"the gradient of {name}"
            if self._call.exact and name not in SHARED:
                yield from self._within(what, actuals, goldens, [None] * len(goldens), "gradient")
            else:
                yield from self._clear(what, actuals, goldens, self._published - _CHAINED_ALLOWANCE_DB, "gradient")


def _is_left_out(second: list[Value]) -> bool:
    """The moved input is optional. The vendor's kernels give None for it, or a 1-D empty tensor."""
    return second in ([], ["NoneType"]) or getattr(second[0], "shape", None) == (0,)


def _in_order_of(actual: Tensor, golden: Tensor, counts: Tensor) -> Tensor:
    """For each golden row, the nearest of its expert's. Golden rows differ, so a right kernel's pair off."""
    pairs = zip(actual[: len(golden)].split(counts.tolist()), golden.split(counts.tolist()))
    return torch.cat([own[torch.cdist(_far(like), _far(own)).argmin(1)] if len(own) else own for own, like in pairs])


def _far(rows: Tensor) -> Tensor:
    """NaN and infinity as numbers that no drawn value is near."""
    return rows.nan_to_num(1e3, 2e3, -2e3)


def _numbers(value: Value) -> Tensor:
    return numbers_of(as_tensor(value))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])
