"""Whether one rank's call is within a chip's limits. It needs no card."""

import os
from collections.abc import Collection, Iterator
from math import ceil
from typing import NamedTuple

from hyper_parallel.mc2.npu_backend.chips import FORMS, Form

_MB = 1 << 20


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

    def figures(self) -> dict[str, float]:
        return {
            **{name: getattr(self, name) for name in ("m", "k", "n", "experts", "top_k")},
            "k on all ranks": self.k * self.ranks,
            "experts on a rank": self.experts // self.ranks,
            "rows received": self.m if self.received is None else self.received,
            "MB of rows": self.m * self.k * 2 / _MB,
            "MB of product": self.m * self.n * (4 if self.output == "float32" else 2) / _MB,
        }


def judge(case: Case, chip: str) -> tuple[Form | None, list[str]]:
    """The form that is nearest to the case, and each of its limits that the case is outside."""
    by_chip = FORMS.get(case.kernel, {})
    if chip not in by_chip:
        return None, [
            f"it is documented for {_listed(by_chip, 'and')} only" if by_chip else "torch_npu has no such kernel"
        ]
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
    if case.kernel.startswith("moe_"):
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
