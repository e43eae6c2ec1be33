"""What the user adds to a document, checked once, and how it is written as a command."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...results.documents import LANGUAGES
from ...results.errors import UsageError
from ...standards.limits import canonical_standard
from .vocabulary import with_ascii_punctuation

_LANGUAGE_NAMES = {"english": "en", "chinese": "zh", "cn": "zh", "中文": "zh"}


@dataclass
class DocumentOptions:
    call: str | None = None
    reference: str | None = None
    adapter: str | os.PathLike[str] | None = None
    operator: str | None = None
    dtypes: Sequence[str] = ()
    standard: str | None = None
    rtol: float | None = None
    atol: float | None = None
    threshold: float | None = None
    reason: str | None = None
    input_range: str | Sequence[float] | None = None
    language: str = "en"
    cases: Sequence[str] = ()
    device: str = "cpu"
    seed: int = 0
    timeout: float = 60
    #: Run every case, however many crash or hang. A failure may be a known one, which must hide no other.
    keep_going: bool = False

    def __post_init__(self) -> None:
        self.dtypes, self.cases = _words(self.dtypes), _words(self.cases)
        language = self.language.lower().replace("_", "-").partition("-")[0]
        if _LANGUAGE_NAMES.get(language, language) not in LANGUAGES:
            raise UsageError(f"the language must be one of {', '.join(LANGUAGES)}, not {self.language!r}")
        self.language = _LANGUAGE_NAMES.get(language, language)
        if self.adapter is not None and not Path(self.adapter).is_file():
            raise UsageError(f"--adapter {self.adapter}: no such file")
        self.bounds = None if self.input_range is None else checked_range(self.input_range, "--input-range")
        has_tolerance = self.rtol is not None or self.atol is not None
        self.deciding = canonical_standard(self.standard or ("allclose" if has_tolerance else "mere-mare"))

    def flags(self) -> list[str]:
        """Each as ``--name=value``, since an expression or a range may begin with a minus."""
        values = {
            "as": self.operator,
            "call": self.call,
            "reference": self.reference,
            "adapter": self.adapter,
            "input-range": self.bounds and ",".join(map(repr, self.bounds)),
            "standard": self.standard,
            "rtol": self.rtol,
            "atol": self.atol,
            "threshold": self.threshold,
            "reason": self.reason,
            "lang": None if self.language == "en" else self.language,
            "device": None if self.device == "cpu" else self.device,
            "seed": self.seed or None,
            "timeout": None if self.timeout == 60 else f"{self.timeout:g}",
        }
        pairs = [*values.items(), *(("dtype", dtype) for dtype in self.dtypes)]
        return [f"--{name}={value}" for name, value in pairs if value is not None]


def checked_range(given: str | Sequence[float], where: str) -> tuple[float, float]:
    try:
        parts = with_ascii_punctuation(given).strip("[]() ").split(",") if isinstance(given, str) else given
        low, high = map(float, parts)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise UsageError(f"{where} must be two finite numbers, the lower first, as in 1,11; not {given!r}")
    return low, high


def _words(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))
