"""A fused call on plain tensors, on trial: each rank's outputs against what all ranks' inputs should give it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...hosts.live import LocalCall
from ...numerics.geometry import Mesh
from ...specs import OpSpec
from .meaning import tensors_in
from .pieces import Piece, Spread, announced, collected
from .rounding import Reference
from .trial import OPAQUE, Fault, Verdict, nothing_but_nan

_ALONE = Mesh((1,))


class LocalTrial:
    def __init__(self, call: LocalCall, spec: OpSpec, slack: float) -> None:
        assert spec.fusion is not None
        self._call, self._names, self._fusion, self._slack = call, spec.operands, spec.fusion, slack
        self._named = [name for name, value in call.options.items() if isinstance(value, Tensor)]
        self._operands = [*call.tensors, *(call.options[name] for name in self._named)]
        self._before = [Piece.of(each) for each in self._operands]

    def forward(self, result: Any) -> Verdict:
        call = self._call
        if "expert_ids" in self._names and call.is_vendors:
            return OPAQUE
        settings = {
            name: each for name, each in call.options.items() if isinstance(each, int | float | torch.dtype | None)
        }
        changed = any(Piece.of(each).data != before.data for each, before in zip(self._operands, self._before))
        own = call.name, changed, (self._named, settings), self._before, [Piece.of(each) for each in tensors_in(result)]
        everyone = collected(call, own)
        with torch.no_grad(), torch.device("cpu"):
            return announced(call, None if everyone is None else self._judge(*zip(*everyone)))

    def _judge(self, names: Sequence[str], changed: Sequence[bool], forms: Any, before: Any, after: Any) -> Verdict:
        if len(set(names)) > 1:
            return Fault("mismatch", None, "the ranks call different operators", {"calls": ", ".join(names)})
        if any(changed):
            return Fault(
                "input-modified", None, "it changes an input", {"on": f"rank {changed.index(True)} of the group"}
            )

        def golden(tensors: Sequence[Tensor]) -> list[Tensor]:
            supply, ranks = iter(tensors), []
            for named, settings in forms:
                ranks.append(
                    settings | {name: next(supply) for name in (*self._names[: len(self._call.tensors)], *named)}
                )
            return [output for own in self._fusion.golden(ranks) for output in own]

        inputs = [Spread(_ALONE, [piece]) for own in before for piece in own]
        reference = Reference(golden, inputs, self._slack, native=False, via=inputs[self._fusion.narrow_operands])
        outputs = [(rank, place, piece) for rank, own in enumerate(after) for place, piece in enumerate(own)]
        for position, ((rank, place, piece), wanted) in enumerate(zip(outputs, reference.outputs, strict=True)):
            why: str | None = f"its shape is {piece.shape}, and should be {tuple(wanted.shape)}"
            dtype = self._fusion.output_dtypes([each.dtype for each in before[rank]], forms[rank][1])[place]
            if piece.data and piece.dtype != dtype:
                why = f"its dtype is {piece.dtype}, and should be {dtype}"
            elif piece.shape == tuple(wanted.shape):
                why = reference.mismatch(position, Spread(_ALONE, [piece]))
            if why is not None:
                shapes = ", ".join(f"{each.shape} {str(each.dtype).removeprefix('torch.')}" for each in before[rank])
                details = {"call": f"{shapes} on rank {rank} of a group of {len(names)}", "found": why}
                return Fault("mismatch", None, f"output {place} differs from one device's", details)
        return nothing_but_nan(reference)
