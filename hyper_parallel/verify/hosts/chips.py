"""The limits that the torch_npu back end holds each call to."""

from hyper_parallel.mc2.calling import OPERATORS
from hyper_parallel.mc2.kernels import KERNELS, Kernel, OutsideLimits
from hyper_parallel.mc2.limits import CHIPS, FP4, HALVES, SCALES, Case, Form, Forms, chip_of, judge

__all__ = [
    "CHIPS",
    "FP4",
    "HALVES",
    "KERNELS",
    "SCALES",
    "Case",
    "Form",
    "Kernel",
    "chip_of",
    "forms_of",
    "is_for_inference",
    "judge",
    "limit_behind",
    "vendor_kernels",
]  # fmt: skip


def forms_of(operator: str) -> Forms:
    return OPERATORS[operator].kernel.forms if operator in OPERATORS else {}


def is_for_inference(operator: str) -> bool:
    return type(OPERATORS[operator].kernel).backward_cases is Kernel.backward_cases


def limit_behind(error: BaseException) -> tuple[str, str] | None:
    """The chip and the reason, if the torch_npu back end turned a call down for a documented limit."""
    cause = error.__cause__
    return (cause.chip, str(cause)) if isinstance(cause, OutsideLimits) else None


def vendor_kernels() -> dict[str, Kernel]:
    """By the name of each function that torch_npu can run."""
    return {each.function.__name__: each.kernel for each in OPERATORS.values() if each.kernel.forms}
