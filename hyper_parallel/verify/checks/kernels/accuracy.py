"""The published standards' view of a kernel, beside the unfused baseline's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...numerics.comparison import snr_db
from ...results import Accuracy
from ...standards import Comparison, compare
from .calls import SIGNED
from .formats import FORMATS
from .messages import Packed
from .runner import Trial


def measure(trial: Trial) -> Iterator[Accuracy]:
    """A standard is met only if every rank meets it. A format's own case is measured against unquantised operands."""
    part, case = trial.parts[0], trial.case
    for number, call in enumerate(part.calls):
        returned = [trial.responses[rank].returned[number] for rank in part.members]
        firsts = [each for own in returned for each in own.outputs[:1] if isinstance(each, Packed)]
        if not (call.values and call.fusion.computes):
            continue
        if [each[:2] for each in firsts] != [(call.dtype, own[0].shape) for own in call.goldens]:
            continue
        if call.scheme and call.unquantised and call.values == SIGNED and case.name == call.scheme.name:
            actual = torch.cat([each.tensor().flatten() for each in firsts])
            golden = torch.cat([own[0].flatten() for own in call.results_of(call.unquantised)])
            verdicts: dict[str, bool | None] = {"snr": snr_db(actual, golden) >= FORMATS[call.scheme.format].floor_db}
            yield Accuracy(
                len(firsts), trial.dtype, case.name, compare(actual, golden).metrics.to_dict(), verdicts, None, {}
            )
        elif case.name == "standards":
            ours, unfused, shares = [], [], []
            for first, own, (golden, *_), bound in zip(firsts, returned, call.goldens, call.bounds or ()):
                if golden.numel():
                    ours.append(compare(first.tensor(), golden, reference=own.baseline[0].tensor()))
                    unfused.append(compare(own.baseline[0].tensor(), golden))
                    shares.append(((first.tensor() - golden).abs() / bound).max())
            share = float(max(shares)) if not call.scheme and all(each.isfinite() for each in shares) else None
            yield Accuracy(
                len(firsts), trial.dtype, call.values, **_worst(ours), share_of_bound=share, baseline=_worst(unfused)
            )


def _worst(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    worst = max(comparisons, key=lambda each: (each.metrics.nonfinite_mismatched or 0, each.metrics.mare or 0))
    verdicts = {
        name: None if verdict is None else all(each.verdicts[name] for each in comparisons)
        for name, verdict in worst.verdicts.items()
    }
    return {"metrics": worst.metrics.to_dict(), "verdicts": verdicts}
