"""What a caller may say about the checks on real ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..standards.tolerance import Tolerance
from .checks import Recheck, tolerance_of


@dataclass(kw_only=True)
class PrecisionRequest:
    num_cards: Sequence[int] | int = ()
    dtypes: Sequence[str] = ()
    device: str = "cpu"
    backend: str | None = None
    cases: Sequence[str] = ()
    save: str | os.PathLike[str] | None = None

    standard: str | None = None
    rtol: float | None = None
    atol: float | None = None
    threshold: float | None = None
    reason: str | None = None

    call: str | None = None
    reference: str | None = None
    adapter: str | os.PathLike[str] | None = None
    input_range: str | tuple[float, float] | None = None
    language: str = "en"
    recheck: Recheck | None = None

    def __post_init__(self) -> None:
        self.dtypes, self.cases = ([own] if isinstance(own, str) else own for own in (self.dtypes, self.cases))

    @property
    def tolerance(self) -> Tolerance:
        return tolerance_of(self.standard, self.rtol, self.atol, self.threshold, self.reason)

    @property
    def describes_an_operator(self) -> bool:
        return any(own is not None for own in (self.call, self.reference, self.adapter))
