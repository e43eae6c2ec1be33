"""DTensors over MindSpore tensors, through the same layouts, rules and dispatcher as torch's."""

from hyper_parallel.core.dtensor.base import SkipDTensorDispatch
from hyper_parallel.core.mindspore.dtensor import DTensor, distribute_tensor
from hyper_parallel.core.mindspore.fused import fused_matmul

__all__ = ["DTensor", "SkipDTensorDispatch", "distribute_tensor", "fused_matmul"]
