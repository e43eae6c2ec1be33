"""The published standards' view of a kernel, beside the unfused baseline's."""

from collections.abc import Iterator, Sequence
from typing import Any

from ....results import Accuracy
from ....standards import Comparison, compare
from ..messages import Outcome, Packed, as_tensor
from ..runner import Part
from .calls import Call


def measure(part: Part[Call], outcomes: Sequence[Outcome], dtype: str) -> Iterator[Accuracy]:
    """A row for each call that has a baseline and can round. A standard is met only if every rank meets it."""
    for number, call in enumerate(part.calls):
        returned = [outcomes[rank].returned[number] for rank in part.members]
        if not (call.with_baseline and call.values and call.bounds and call.spec.matmul):
            continue
        goldens = [own[0] for own in call.goldens]
        firsts = [each for own in returned for each in own.outputs[:1] if isinstance(each, Packed)]
        if [(each.dtype, each.shape) for each in firsts] != [(call.dtype, golden.shape) for golden in goldens]:
            continue
        ours, unfused, shares = [], [], []
        for own, golden, bound in zip(returned, goldens, call.bounds):
            actual, baseline = as_tensor(own.outputs[0]), as_tensor(own.baseline[0])
            ours.append(compare(actual, golden, reference=baseline))
            unfused.append(compare(baseline, golden))
            shares.append(((actual - golden).abs() / bound).max())
        share = float(max(shares)) if all(each.isfinite() for each in shares) else None
        worst = _worst(ours)
        yield Accuracy(len(returned), dtype, call.values, worst["metrics"], worst["verdicts"], share, _worst(unfused))


def _worst(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    worst = max(comparisons, key=lambda each: (each.metrics.nonfinite_mismatched or 0, each.metrics.mare or 0))
    verdicts = {
        name: None if verdict is None else all(each.verdicts[name] for each in comparisons)
        for name, verdict in worst.verdicts.items()
    }
    return {"metrics": worst.metrics.to_dict(), "verdicts": verdicts}
