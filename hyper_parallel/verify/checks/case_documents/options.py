"""The options that only a case document takes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...results.documents import LANGUAGES
from ...results.errors import UsageError
from ..options import Options
from .vocabulary import with_ascii_punctuation

#: Those on which a case's result depends.
FLAGS = (
    *("operator", "call", "reference", "adapter", "input_range", "standard", "rtol", "atol", "threshold", "reason"),
    *("language", "device", "seed", "timeout", "dtypes"),
)
_LANGUAGE_NAMES = {"english": "en", "chinese": "zh", "cn": "zh", "中文": "zh"}


def checked(options: Options) -> Options:
    """With the language as its code, the range as two numbers, and dtypes as text."""
    language = options.language.lower().replace("_", "-").partition("-")[0]
    if (language := _LANGUAGE_NAMES.get(language, language)) not in LANGUAGES:
        raise UsageError(f"the language must be one of {', '.join(LANGUAGES)}, not {options.language!r}")
    if options.adapter is not None and not Path(options.adapter).is_file():
        raise UsageError(f"--adapter {options.adapter}: no such file")
    bounds = None if options.input_range is None else checked_range(options.input_range, "--input-range")
    return replace(options, language=language, input_range=bounds, dtypes=tuple(map(str, options.dtypes)))


def standard_of(options: Options) -> str:
    return options.standard or ("mere-mare" if (options.rtol, options.atol) == (None, None) else "allclose")


def checked_range(given: str | Sequence[float], where: str) -> tuple[float, float]:
    try:
        parts = with_ascii_punctuation(given).strip("[]() ").split(",") if isinstance(given, str) else given
        low, high = map(float, parts)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise UsageError(f"{where} must be two finite numbers, the lower first, as in 1,11; not {given!r}")
    return low, high
