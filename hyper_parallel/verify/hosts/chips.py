"""The limits that the torch_npu back end holds each call to."""

from hyper_parallel.mc2.calling import OPERATORS
from hyper_parallel.mc2.kernels import KERNELS, Kernel
from hyper_parallel.mc2.limits import CHIPS, FP4, HALVES, SCALES, Case, chip_of, judge

__all__ = ["CHIPS", "FP4", "HALVES", "KERNELS", "SCALES", "Case", "Kernel", "chip_of", "judge", "vendor_kernels"]


def vendor_kernels() -> dict[str, Kernel]:
    """By the name of each function that torch_npu can run."""
    return {each.function.__name__: each.kernel for each in OPERATORS.values() if each.kernel.forms}
