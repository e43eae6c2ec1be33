"""What the torch_npu kernels share: choosing the vendor's operator or declining, and the operands' formats."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel import collectives, torch_versions
from hyper_parallel.mc2.kernels import KERNELS, RANKS_ALIKE, Declined, Group, OutsideLimits, Quantised, unpacked_shape
from hyper_parallel.mc2.limits import Case, Form, chip_of, judge
from hyper_parallel.mc2.steps import size_of
from hyper_parallel.platform import npu
from hyper_parallel.platform.npu import DTYPE_CODES
from hyper_parallel.platform.rank_local import RankLocalDict

_FIRST = RankLocalDict("the one communicator")
#: torch_npu's numbers for the kinds of scale.
PER_CHANNEL, PER_TOKEN, MX = 2, 3, 6
_MX_BLOCK = 32
_UNLIKE = "the operands differ in shape or dtype between the ranks"


class VendorCall(NamedTuple):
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


def vendor_call(
    case: Case, operand: Tensor, group: Group, unsupported: str | None = None, routed: bool = False
) -> VendorCall:
    """The vendor's operator for a call. Raises Declined, on all ranks of the group alike, if there is none.

    ``unsupported`` is a reason of the caller's own to decline. With ``routed``, ranks differ in their rows.
    """
    device = npu.device_name(operand)
    if device is None:
        raise Declined(f"the tensors are on {operand.device}, and not on an NPU")
    chip = chip_of(device)
    if chip is None:
        raise Declined(f"torch_npu documents no fused operator for {device}")
    if group is None:
        raise Declined("a mesh axis of one rank has no communicator")
    rows = [case.m] * case.ranks
    form, breaches = judge(KERNELS[case.kernel].forms, case, chip)
    if unsupported:
        breaches.append(unsupported)
    if form is not None and npu.operator(form.operator) is None:
        breaches.append(f"this torch_npu has no {form.operator}")
    if form is not None and form.one_communicator and _FIRST.get("group", group) is not group:
        breaches.append("a model's fused matmuls must all use one group, and another came first")
    if routed or not RANKS_ALIKE.get():
        rows, others = _agree_across_ranks(
            case._replace(m=0, received=0, for_a_peer=None) if routed else case, case.m, breaches, operand, group
        )
        breaches = breaches or others
    if breaches or form is None:
        reason = f"on {chip}, {'; '.join(breaches)}"
        raise Declined(reason) if breaches == [_UNLIKE] else OutsideLimits(reason, chip)
    if form.one_communicator:
        _FIRST["group"] = group
    return VendorCall(chip, form, group, rows)


def _agree_across_ranks(
    common: Case, rows: int, breaches: list[str], operand: Tensor, group: ProcessGroup
) -> tuple[list[int], list[str]]:
    """A rank that fell back alone would leave the others waiting in the fused kernel."""
    own = torch.tensor([[bool(breaches), zlib.crc32(repr(common).encode()), rows]], device=operand.device)
    outside, calls, all_rows = collectives.all_gather(own, group).t().tolist()
    if any(outside):
        return all_rows, [f"the call is outside the limits on rank {outside.index(1)} of the group"]
    return all_rows, [_UNLIKE] * (len(set(calls)) > 1)


def dense_call(kernel: str, x1: Tensor, x2: Tensor, group: Group, unsupported: str | None = None) -> VendorCall:
    """Never pass it a bias: the vendor's kernels refuse one, or add it once for each rank."""
    dtype, (m, k) = name_of(x1.dtype), x1.shape
    return vendor_call(Case(kernel, size_of(group), (dtype, dtype), dtype, m, k, x2.shape[1]), x1, group, unsupported)


def packed(weight: Tensor) -> Tensor:
    """A weight may be contiguous, or the transposed view of one that is."""
    return weight if weight.mT.is_contiguous() else weight.contiguous()


def for_exchange(weight: Tensor, call: VendorCall) -> Tensor:
    """torch_npu's documentation allows a transposed weight on A3 too, and CANN's does not."""
    return packed(weight) if call.chip == "950" else weight.contiguous()


def case_of(kernel: str, x: Quantised, weight: Quantised, group: Group, dtype: torch.dtype) -> Case:
    (m, k), n = unpacked_shape(x.values, -1), weight.values.shape[-1]
    dtypes = name_of(x.values.dtype), name_of(weight.values.dtype)
    return Case(kernel, size_of(group), dtypes, name_of(dtype), m, k, n, _kind(x, weight))


def _kind(x: Quantised, weight: Quantised) -> str:
    if _is_mx(x, -1) and _is_mx(weight, -2):
        return "mx"
    if any(each.scale is not None and each.scale.shape[dim] > 1 for each, dim in ((x, -1), (weight, -2))):
        return "block"
    return "tensor" if all(each.scale is None or each.scale.numel() == 1 for each in (x, weight)) else "token"


def _is_mx(operand: Quantised, k_dim: int) -> bool:
    shape = list(unpacked_shape(operand.values, k_dim))
    shape[k_dim] = -(-shape[k_dim] // _MX_BLOCK)
    scale = operand.scale
    is_e8m0 = scale is not None and scale.dtype == torch.float8_e8m0fnu and list(scale.shape) == shape
    return is_e8m0 and operand.block_size == _MX_BLOCK


def scales_along(operand: Quantised, length: int) -> Tensor:
    """One fp32 scale for each of ``length`` tokens or channels."""
    if operand.scale is None:
        return torch.ones(length, dtype=torch.float32, device=operand.values.device)
    return operand.scale.float().reshape(-1).expand(length).contiguous()


def mx_operands(x: Quantised, weight: Quantised, names: tuple[str, str]) -> tuple[list[Tensor], dict[str, Any]]:
    """The two operands and then their scales; and the arguments that say which formats their bytes hold.

    Scales are paired along k. The weight and its scale must be transposed views of tensors whose k is innermost.
    """
    assert x.scale is not None and weight.scale is not None
    x_scale = _contiguous(x.scale).unflatten(-1, (-1, 2))
    weight_scale = _contiguous(weight.scale.mT).unflatten(-1, (-1, 2)).transpose(-2, -3)
    values = [_contiguous(x.values), _contiguous(weight.values.mT).mT]
    formats = {f"{name}_scale_dtype": DTYPE_CODES[torch.float8_e8m0fnu] for name in names}
    if x.values.dtype == torch_versions.FP4:
        formats |= {f"{name}_dtype": DTYPE_CODES[torch_versions.FP4] for name in names}
    else:
        values = [values[0].view(x.values.dtype), values[1].view(weight.values.dtype)]
    return [*values, x_scale, weight_scale], formats


def _contiguous(one_byte: Tensor) -> Tensor:
    return one_byte.view(torch.uint8).contiguous()
