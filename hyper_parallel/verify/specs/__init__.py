"""What each operator means: a golden on whole tensors, sample arguments, and the collective that it fuses."""

from .catalog import built_in_specs, find_spec, kernel_specs
from .fusion import Fusion
from .spec import GROUP, OpSpec, Sample, TensorArg, tensor

__all__ = ["GROUP", "Fusion", "OpSpec", "Sample", "TensorArg", "built_in_specs", "find_spec", "kernel_specs", "tensor"]
