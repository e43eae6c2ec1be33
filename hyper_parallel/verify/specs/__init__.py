"""What each operator means: a golden on whole tensors, sample arguments, and the collective that it fuses."""

from .catalog import built_in_specs, find_spec
from .spec import GROUP, Fusion, OpSpec, Sample, TensorArg, tensor

__all__ = ["GROUP", "Fusion", "OpSpec", "Sample", "TensorArg", "built_in_specs", "find_spec", "tensor"]
