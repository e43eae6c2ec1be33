"""Which kernel is checked, and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..errors import UsageError
from ..specs.kernels import KernelSpec
from ..standards import compare
from ..standards.limits import find_format
from ..tolerance import Tolerance

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def dtype_name(given: object) -> str:
    for name, dtype in DTYPES.items():
        if find_format(given) == find_format(dtype):
            return name
    raise UsageError(f"the dtype must be one of {', '.join(DTYPES)}, not {given!r}")


@dataclass(frozen=True)
class Kernel:
    spec: KernelSpec
    source: Path | None  # a kernel file, or None for the built-in kernel
    backend: str  # of the built-in kernel
    command: Sequence[str]  # how a shell would check it again

    @property
    def label(self) -> str:
        return str(self.source or f"built-in ({self.backend})")


@dataclass
class PrecisionOptions:
    sizes: Sequence[int]
    #: None given means all that the kernel takes.
    dtypes: Sequence[str] = ()
    device: str = "cpu"
    seed: int = 0
    timeout: float = 60
    tolerance: Tolerance = field(default_factory=Tolerance)
    #: Only these, each a case's name, alone or as layer/name.
    cases: Sequence[str] = ()
    #: Each case in one dtype and on one number of ranks, by turns, rather than in all.
    survey: bool = False
    #: Writes a file of a failing case's tensors, given its name and bytes.
    save: Callable[[str, bytes], Path] | None = None

    def __post_init__(self) -> None:
        self.dtypes = list(dict.fromkeys(map(dtype_name, self.dtypes)))
        if self.tolerance.standard is None and (self.tolerance.rtol, self.tolerance.atol) != (None, None):
            self.tolerance = replace(self.tolerance, standard="allclose")
        if self.tolerance.standard is None and self.tolerance.threshold is not None:
            raise UsageError("--threshold needs --standard mere-mare, cann or snr")

    def check_tolerance(self, dtype: str) -> None:
        """Refuse a looser limit with no reason before any case runs."""
        one = torch.ones(1, dtype=DTYPES[dtype])
        compare(one, one, reference=one, **self.tolerance.arguments())
