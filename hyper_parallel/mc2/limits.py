"""The calls that the vendor documents for torch_npu's operators, and whether one rank's call is among them.

The facts are those of torch_npu 2.13's documentation, and of CANN's for the all-to-all operators on A2 and 950.
torch_npu's own shape functions check none of them. Each kernel states its own ``Forms``. Nothing here needs a card.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NamedTuple

#: By the beginning of a device's name.
CHIPS = {"Ascend910B": "A2", "Ascend910_93": "A3", "Ascend910_95": "950", "Ascend950": "950"}

HALVES = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
FP4 = "float4_e2m1fn_x2"
#: One scale for each operand; one for each token and each channel, or fewer; an E8M0 scale for each 32 along k.
SCALES = ("tensor", "token", "mx")

_MB = 1 << 20
ANY = range(1, 2**31)


@dataclass(frozen=True)
class Form:
    """One documented way to call an operator."""

    operator: str
    ranks: Collection[int]
    #: The values allowed for each of a case's figures.
    sizes: Mapping[str, range]
    #: Of the two operands.
    dtypes: Collection[tuple[str, str]] = tuple(zip(HALVES, HALVES))
    scales: Collection[str | None] = (None,)
    outputs: Collection[str] = HALVES
    comm_mode: str | None = None
    #: A model's calls of all forms that say so must use one communicator.
    one_communicator: bool = False
    #: HCCL_BUFFSIZE must hold the worst routing.
    needs_buffer: bool = False
    options: Mapping[str, str] = field(default_factory=dict)


def powers(first: int, last: int) -> tuple[int, ...]:
    return tuple(2**power for power in range(11) if first <= 2**power <= last)


def int8_form(operator: str, ranks: Collection[int], sizes: Mapping[str, range], comm_mode: str | None = "aiv") -> Form:
    return Form(operator, ranks, sizes, [("int8", "int8")], ("tensor", "token"), comm_mode=comm_mode)


def fp8_form(operator: str, ranks: Collection[int], sizes: Mapping[str, range], *scales: str) -> Form:
    pairs = [(first, second) for first in FP8 for second in FP8]
    return Form(operator, ranks, sizes, pairs, scales, (*HALVES, "float32"))


def mx_form(operator: str, ranks: Collection[int], sizes: Mapping[str, range]) -> Form:
    """Scales come in pairs along k. The vendor pads an odd one out; this back end does not."""
    form, k = fp8_form(operator, ranks, sizes, "mx"), sizes["k"]
    return replace(form, dtypes=[*form.dtypes, (FP4, FP4)], sizes={**sizes, "k": range(max(k.start, 64), k.stop, 64)})


LONG_K = {"m": ANY, "k": range(256, 65535), "n": ANY}
LONG_K_SMALL_PRODUCT = {**LONG_K, "MB of product": range(4097)}
SHORT_K = {"m": ANY, "k": range(1, 65536), "n": ANY}
JOINED_K = {"m": ANY, "k on all ranks": range(2, 65536), "n": ANY}
TO_8, TO_16, TO_64 = powers(2, 8), powers(2, 16), powers(2, 64)

#: By chip.
Forms = dict[str, list[Form]]


def chip_of(device_name: str) -> str | None:
    return next((chip for prefix, chip in CHIPS.items() if device_name.startswith(prefix)), None)


class Case(NamedTuple):
    """The first operand is (m, k) on this rank, and the second has n columns. Tokens are m rows of width k."""

    kernel: str
    ranks: int
    dtypes: tuple[str, str]
    output: str
    m: int
    k: int
    n: int = 1
    scales: str | None = None
    experts: int = 1  # on all ranks together
    top_k: int = 1
    received: int | None = None
    #: The fewest and the most rows that go to or come from one peer. None means as many for each.
    for_a_peer: tuple[int, int] | None = None

    def figures(self) -> dict[str, float]:
        fewest, most = self.for_a_peer or (self.m / self.ranks,) * 2
        return {
            **{name: getattr(self, name) for name in ("m", "k", "n", "experts", "top_k")},
            "k on all ranks": self.k * self.ranks,
            "experts on a rank": self.experts // self.ranks,
            "rows received": self.m if self.received is None else self.received,
            "least MB for a peer": fewest * self.k * 2 / _MB,
            "most MB for a peer": most * self.k * 2 / _MB,
            "MB of product": self.m * self.n * (4 if self.output == "float32" else 2) / _MB,
        }


def judge(by_chip: Forms, case: Case, chip: str) -> tuple[Form | None, list[str]]:
    """The form that is nearest to the case, and each of its limits that the case is outside."""
    if chip not in by_chip:
        return None, [f"it is documented for {_listed(by_chip, 'and')} only"]
    forms = [form for form in by_chip[chip] if case.dtypes in form.dtypes]
    if not forms:
        known = dict.fromkeys(_pair(pair) for form in by_chip[chip] for pair in form.dtypes)
        return None, [f"the dtype is {_pair(case.dtypes)}, and must be {_listed(known)}"]
    scaled = [form for form in forms if case.scales in form.scales]
    if not scaled:
        kinds = [str(kind) for form in forms for kind in form.scales]
        return None, [f"the scales are of kind {case.scales}, and must be {_listed(kinds)}"]
    return scaled[0], list(_breaches(case, chip, scaled[0]))


def _breaches(case: Case, chip: str, form: Form) -> Iterator[str]:
    if case.ranks not in form.ranks:
        yield f"the group's size is {case.ranks}, and must be {_allowed(form.ranks)}"
    if case.output not in form.outputs:
        yield f"the output is {case.output}, and must be {_listed(form.outputs)}"
    figures = case.figures()
    for name, allowed in form.sizes.items():
        value = figures[name]
        if not allowed[0] <= value <= allowed[-1] or (allowed.step > 1 and value % allowed.step):
            yield f"{name} is {value:.10g}, and must be {_allowed(allowed)}"
    if form.needs_buffer:
        setting = os.environ.get("HCCL_BUFFSIZE", "")
        have, need = int(setting) if setting.isdecimal() else 200, _buffer_megabytes(case, chip)
        if have < need:
            yield f"HCCL_BUFFSIZE is {have}, and must be at least {need}"


def _buffer_megabytes(case: Case, chip: str) -> int:
    experts, row = case.experts // case.ranks, 2 * case.k
    if chip == "A2":
        return ceil(2 * (case.m * case.ranks * min(experts, case.top_k) * row / _MB + 2))
    arriving = experts * case.m * case.ranks * _aligned(_aligned(row, 32) + 64, 512)
    return ceil(2 * (arriving + (case.top_k + 1) * case.m * _aligned(row, 512)) / _MB)


def _aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _pair(dtypes: tuple[str, str]) -> str:
    return " by ".join(dict.fromkeys(dtypes))


def _allowed(values: Collection[int]) -> str:
    if not isinstance(values, range):
        return _listed([str(value) for value in values])
    span = f"at least {values[0]}" if values[0] and values.stop == 2**31 else f"from {values[0]} to {values[-1]}"
    return span if values.step == 1 else f"a multiple of {values.step}, {span}"


def _listed(words: Collection[str], last: str = "or") -> str:
    *most, final = words
    return f"{', '.join(most)} {last} {final}" if most else final
