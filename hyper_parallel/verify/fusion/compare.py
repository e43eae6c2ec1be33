"""Holds every rank's outputs to a trial's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .on_rank import Returned
from .trials import Trial


class Difference(NamedTuple):
    kind: str  # mismatch or input-modified
    text: str


def first_difference(trial: Trial, returned: Sequence[Returned], dtype: torch.dtype) -> Difference | None:
    for rank, (own, expected) in enumerate(zip(returned, trial.expected, strict=True)):
        # A kernel returns the operator's first output, or all of them.
        if len(own.outputs) not in (1, len(expected)):
            return Difference("mismatch", f"rank {rank} returns {len(own.outputs)} outputs, not {len(expected)}")
        for index, ((kind, values), wanted) in enumerate(zip(own.outputs, expected)):
            where = f"output {index} on rank {rank}"
            if values is None or kind != str(dtype):
                return Difference("mismatch", f"{where} is {kind}, not {dtype}")
            if values.shape != wanted.shape:
                return Difference("mismatch", f"{where} has shape {values.shape}, not {tuple(wanted.shape)}")
            bound = trial.bounds[rank] if trial.bounds and index == 0 else None
            if text := _wrong_elements(torch.from_numpy(values), wanted, bound):
                return Difference("mismatch", f"in {where}, {text}")
    for rank, own in enumerate(returned):
        if own.modified:
            return Difference("input-modified", f"the kernel changed {' and '.join(own.modified)} on rank {rank}")
    return None


def _wrong_elements(actual: Tensor, wanted: Tensor, bound: Tensor | None) -> str | None:
    wrong = ~((actual - wanted).abs() <= (0 if bound is None else bound))  # NaN is wrong too
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    allowed = "no rounding is possible" if bound is None else f"rounding explains at most {bound[first]:.3g}"
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {list(first)} the value is "
        f"{actual[first]:.8g} instead of {wanted[first]:.8g}, and {allowed}"
    )
