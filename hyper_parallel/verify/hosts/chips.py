"""The limits that the torch_npu back end holds each call to."""

from hyper_parallel.mc2.npu_backend.chips import CHIPS, FORMS, FP4, HALVES, SCALES, chip_of
from hyper_parallel.mc2.npu_backend.limits import Case, judge

__all__ = ["CHIPS", "FORMS", "FP4", "HALVES", "SCALES", "Case", "chip_of", "judge"]
