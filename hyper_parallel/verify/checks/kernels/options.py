"""Which kernel is checked, and how."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...ranks.processes import MOST_JOINED
from ...results.errors import UsageError
from ...standards import compare
from ...standards.limits import find_format
from ...standards.tolerance import Tolerance

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def dtype_name(given: object) -> str:
    for name, dtype in DTYPES.items():
        if find_format(given) == find_format(dtype):
            return name
    raise UsageError(f"the dtype must be one of {', '.join(DTYPES)}, not {given!r}")


@dataclass(frozen=True)
class Kernel:
    spec: Any  # a KernelSpec or a FamilySpec
    source: Path | None  # a kernel file, or None for the built-in kernel
    backend: str  # of the built-in kernel
    command: Sequence[str]  # how a shell would check it again

    @property
    def label(self) -> str:
        return str(self.source or f"built-in ({self.backend})")


@dataclass
class PrecisionOptions:
    #: The numbers of ranks that were asked for, or else the default ones that the machine has cards for.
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
    #: Run every case, however many crash or hang. A failure may be a known one, which must hide no other.
    keep_going: bool = False
    sizes_are_asked: bool = True
    default_sizes: Sequence[int] = ()
    #: The most ranks that can run here.
    cards: int = MOST_JOINED

    def __post_init__(self) -> None:
        self.dtypes = list(dict.fromkeys(map(dtype_name, self.dtypes)))
        if self.tolerance.standard is None and (self.tolerance.rtol, self.tolerance.atol) != (None, None):
            self.tolerance = replace(self.tolerance, standard="allclose")
        if self.tolerance.standard is None and self.tolerance.threshold is not None:
            raise UsageError("--threshold needs --standard mere-mare, cann or snr")

    def dtypes_for(self, kernel: Kernel, taken: Sequence[str]) -> list[str]:
        """Those asked for that the kernel takes. A looser limit with no reason is refused, before any case runs."""
        dtypes = [name for name in self.dtypes or taken if name in taken]
        if not dtypes:
            raise UsageError(f"{kernel.label} takes only {', '.join(taken)}, not {', '.join(self.dtypes)}")
        for name in dtypes:
            one = torch.ones(1, dtype=DTYPES[name])
            compare(one, one, reference=one, **self.tolerance.arguments())
        return dtypes

    @property
    def narrowing(self) -> list[str]:
        """The words of a command that runs the same dtypes and cases."""
        return [*(f"--dtype={name}" for name in self.dtypes), *(f"--case={name}" for name in self.cases)]

    def selects(self, layer: str, case: str) -> bool:
        return not self.cases or any(_names(name, layer, case) for name in self.cases)

    def require_cases(self, known: Collection[tuple[str, str]]) -> None:
        """``known`` has each layer and case of the kernel."""
        for name in self.cases:
            if not any(_names(name, *each) for each in known):
                names = ", ".join(dict.fromkeys(case for _, case in known))
                raise UsageError(f"no case is called {name!r}. Give a layer, a case or layer/case; the cases: {names}")


def _names(name: str, layer: str, case: str) -> bool:
    return name in (layer, case, f"{layer}/{case}")
