"""Checks a fused call on plain tensors: each rank's outputs against the golden of all ranks' inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...hosts.live import LocalCall
from ...numerics import trees
from ...numerics.geometry import Mesh
from ...specs import OpSpec
from .call_check import ALL_NAN, VENDOR_ORDER, Fault, Verdict, different_operators, wrong_count
from .pieces import Gathered, Piece, broadcast_from_judge, gather_to_judge
from .rounding import Reference

_ONE_RANK = Mesh((1,))


class LocalCheck:
    def __init__(self, call: LocalCall, spec: OpSpec, slack: float) -> None:
        assert spec.fusion is not None
        self._call, self._names, self._fusion, self._slack = call, spec.operands, spec.fusion, slack
        self._named = [name for name, value in call.options.items() if isinstance(value, Tensor)]
        self._operands = [*call.tensors, *(call.options[name] for name in self._named)]
        self._before = [Piece.of(each) for each in self._operands]

    def forward(self, result: Any) -> Verdict:
        call = self._call
        if "expert_ids" in self._names and call.is_vendors:
            return VENDOR_ORDER
        settings = {
            name: each for name, each in call.options.items() if isinstance(each, int | float | torch.dtype | None)
        }
        changed = any(Piece.of(each).data != before.data for each, before in zip(self._operands, self._before))
        own = (
            call.name,
            changed,
            (self._named, settings),
            self._before,
            [Piece.of(each) for each in trees.operands(result)],
        )
        everyone = gather_to_judge(call, own)
        with torch.no_grad(), torch.device("cpu"):
            return broadcast_from_judge(call, None if everyone is None else self._judge(*zip(*everyone)))

    def _judge(self, names: Sequence[str], changed: Sequence[bool], forms: Any, before: Any, after: Any) -> Verdict:
        if fault := different_operators(names):
            return fault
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

        inputs = [Gathered(_ONE_RANK, [piece]) for own in before for piece in own]
        reference = Reference(
            golden, inputs, self._slack, in_own_dtypes=False, intermediates=inputs[self._fusion.narrow_operands]
        )
        outputs = [(rank, place, piece) for rank, own in enumerate(after) for place, piece in enumerate(own)]
        if fault := wrong_count(len(outputs), reference):
            return fault
        for position, (rank, place, piece) in enumerate(outputs):
            dtype = self._fusion.output_dtypes([each.dtype for each in before[rank]], forms[rank][1])[place]
            actual = Gathered(_ONE_RANK, [piece])
            if why := reference.wrong_form(position, actual, dtype) or reference.wrong_values(position, actual):
                shapes = ", ".join(f"{each.shape} {str(each.dtype).removeprefix('torch.')}" for each in before[rank])
                details = {"call": f"{shapes} on rank {rank} of a group of {len(names)}", "found": why}
                return Fault("mismatch", None, f"output {place} differs from one device's", details)
        return ALL_NAN if reference.is_all_nan else None
