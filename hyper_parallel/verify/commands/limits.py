"""``limits``: would a chip's fused kernel take this call?"""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..files.fingerprints import fingerprints
from ..hosts.chips import CHIPS, FP4, HALVES, KERNELS, SCALES, Case, Kernel, chip_of, judge, vendor_kernels
from ..results import Finding, Report, environment
from ..results.account import way_of
from ..results.errors import UsageError
from ..results.limits import LimitCheck
from ..standards.limits import canonical_format


def check_limits(
    operator: str,
    *,
    chips: Sequence[str],
    num_cards: int,
    sizes: Mapping[str, int],
    dtype: str = "bf16",
    weight_dtype: str | None = None,
    output_dtype: str | None = None,
    scales: str | None = None,
    backward: bool = False,
    seed: int = 0,
) -> Report:
    """Hold one rank's call against each chip's documented limits. ``sizes`` are those of that rank's operands."""
    kernel = _kernel(operator)
    case = _case(kernel, num_cards, sizes, dtype, weight_dtype, output_dtype, scales)
    backward_cases = kernel.backward_cases(case) if backward else []
    if backward_cases is None:
        raise UsageError(f"torch_npu runs {kernel.name} for inference only; leave --backward out")
    steps = [("forward", case), *(("backward", each) for each in backward_cases)]
    if not chips:
        raise UsageError(f"name a chip: {', '.join(dict.fromkeys(CHIPS.values()))}")
    given = {"dtype": dtype, "weight-dtype": weight_dtype, "output-dtype": output_dtype, "scales": scales}
    words = [f"--num-cards={num_cards}", f"--sizes={_joined(sizes, ',')}", *["--backward"] * backward]
    words += [f"--{name}={value}" for name, value in given.items() if value]
    report = Report(seed, environment(), notes=["these are the vendor's documented limits; nothing ran on a card"])
    report.sources = fingerprints()
    for chip in dict.fromkeys(map(_chip, [chips] if isinstance(chips, str) else chips)):
        command = shlex.join(["hp-verify", "limits", operator, f"--chip={chip}", *words])
        report.limits += [_check(operator, chip, step, each, [*sizes], command) for step, each in steps]
    return report


def _check(operator: str, chip: str, step: str, case: Case, names: Sequence[str], command: str) -> LimitCheck:
    form, breaches = judge(KERNELS[case.kernel].forms, case, chip)
    sizes = _joined({name: getattr(case, name) for name in names}, " ")
    described = f"{case.ranks} ranks, {' by '.join(dict.fromkeys(case.dtypes))}, {sizes}"
    check = LimitCheck(operator, chip, step, described, form.operator if form else None, breaches)
    check.account.command = command
    case_name = f"{chip} {step}: {described}"
    (check.account.failed if breaches else check.account.passed)(case_name)
    if breaches:
        title = (
            f"{'its backward, ' + case.kernel + ',' if step == 'backward' else 'the call'} is outside {chip}'s limits"
        )
        then = "the portable back end runs it, with a warning"
        then += ", or backend='torch_npu' refuses it" if step == "forward" else ""
        details = {"case": described, "limits": "; ".join(breaches), "then": then}
        check.findings.append(Finding.tell(operator, "outside-limits", None, title, details, command))
        check.findings[0].failing[case_name] = way_of(details["limits"])
    return check


def _joined(sizes: Mapping[str, int], separator: str) -> str:
    return separator.join(f"{name}={size}" for name, size in sizes.items())


def _kernel(operator: str) -> Kernel:
    known = vendor_kernels()
    for name, kernel in known.items():
        if name.replace("_", "") == operator.lower().replace("_", "").replace("-", ""):
            return kernel
    raise UsageError(f"torch_npu has no kernel for {operator!r}; choose from {', '.join(sorted(known))}")


def _chip(name: str) -> str:
    short = name.strip().upper().removeprefix("ATLAS").removeprefix("ASCEND").strip()
    chip = short if short in CHIPS.values() else chip_of(f"Ascend{short}")
    if chip is None:
        raise UsageError(f"unknown chip {name!r}; choose A2, A3 or 950, or give a device's name such as Ascend910B3")
    return chip


def _dtype(name: str) -> str:
    found = name.lower() if name.lower() in (FP4, "int8") else canonical_format(name)
    return FP4 if found == "float4_e2m1fn" else found


def _case(
    kernel: Kernel,
    ranks: int,
    sizes: Mapping[str, int],
    dtype: str,
    weight_dtype: str | None,
    output_dtype: str | None,
    scales: str | None,
) -> Case:
    names = kernel.sizes
    if set(sizes) != set(names) or not all(type(size) is int and 0 <= size < 2**63 for size in sizes.values()):
        raise UsageError(f"{kernel.name} needs a whole number for each of {', '.join(names)}, not {dict(sizes)}")
    if type(ranks) is not int or not 1 <= ranks < 2**31:
        raise UsageError(f"the number of cards must be a positive whole number, not {ranks!r}")
    for name in kernel.divided:
        if sizes[name] % ranks:
            raise UsageError(f"{name}, {sizes[name]}, does not divide among {ranks} ranks, on any back end")
    if sizes.get("top_k", 0) > sizes.get("experts", 0):
        raise UsageError("top_k cannot be more than experts")
    if not kernel.quantised and (weight_dtype or output_dtype or scales):
        raise UsageError(f"{kernel.name} is not quantised, and has one dtype and no scales")
    if scales not in (None, *SCALES, "block"):
        raise UsageError(f"the scales must be one of {', '.join(SCALES)}, block; not {scales!r}")
    first = _dtype(dtype)
    output = _dtype(output_dtype) if output_dtype else "bfloat16" if kernel.quantised and first not in HALVES else first
    kind = scales or "tensor" if kernel.quantised else None
    return Case(
        kernel.name, ranks, (first, _dtype(weight_dtype or dtype)), output, scales=kind, **dict[str, Any](sizes)
    )
