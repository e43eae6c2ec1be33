"""From a kernel's operands to the vendor's operator, or to a refusal that all ranks of the group make alike."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel import collectives
from hyper_parallel.mc2.kernels import RANKS_ALIKE, Declined, Group
from hyper_parallel.mc2.npu_backend.chips import Form, chip_of
from hyper_parallel.mc2.npu_backend.limits import Case, judge
from hyper_parallel.platform import npu
from hyper_parallel.platform.rank_local import RankLocalDict

_FIRST = RankLocalDict("the one communicator")


class Admitted(NamedTuple):
    chip: str
    form: Form
    group: ProcessGroup
    #: Each rank's m.
    rows: list[int]

    @property
    def address(self) -> tuple[str, int]:
        """The communicator's name and size, which follow the operands in most schemas."""
        return npu.communicator_name(self.group), self.group.size()

    def __call__(self, *args: Any, **options: Any) -> Any:
        # Any comm_mode at all needs a newer CANN, so it is given only where the default is wrong.
        mode = {"comm_mode": self.form.comm_mode} if self.form.comm_mode else {}
        return npu.operator(self.form.operator)(*args, **options, **self.form.options, **mode)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ranks_of(group: Group) -> int:
    return 1 if group is None else group.size()


def admit(case: Case, operand: Tensor, group: Group, obstacle: str | None = None, routed: bool = False) -> Admitted:
    """``obstacle`` is a reason of the caller's own to decline. With ``routed``, ranks differ in their rows."""
    device = npu.device_name(operand)
    if device is None:
        raise Declined(f"the tensors are on {operand.device}, and not on an NPU")
    chip = chip_of(device)
    if chip is None:
        raise Declined(f"torch_npu documents no fused operator for {device}")
    if group is None:
        raise Declined("a mesh axis of one rank has no communicator")
    rows = [case.m] * case.ranks
    form, breaches = judge(case, chip)
    if obstacle:
        breaches.append(obstacle)
    if form is not None and npu.operator(form.operator) is None:
        breaches.append(f"this torch_npu has no {form.operator}")
    if form is not None and form.one_communicator and _FIRST.get("group", group) is not group:
        breaches.append("a model's fused matmuls must all use one group, and another came first")
    if routed or not RANKS_ALIKE.get():
        rows, others = _confer(case._replace(m=0, received=0) if routed else case, case.m, breaches, operand, group)
        breaches = breaches or others
    if breaches or form is None:
        raise Declined(f"on {chip}, {'; '.join(breaches)}")
    if form.one_communicator:
        _FIRST["group"] = group
    return Admitted(chip, form, group, rows)


def _confer(
    common: Case, rows: int, breaches: list[str], operand: Tensor, group: ProcessGroup
) -> tuple[list[int], list[str]]:
    """A rank that fell back alone would leave the others waiting in the fused kernel."""
    own = torch.tensor([[bool(breaches), zlib.crc32(repr(common).encode()), rows]], device=operand.device)
    outside, calls, all_rows = collectives.all_gather(own, group).t().tolist()
    if any(outside):
        return all_rows, [f"the call is outside the limits on rank {outside.index(1)} of the group"]
    return all_rows, ["the operands differ in shape or dtype between the ranks"] * (len(set(calls)) > 1)
