"""Why a tensor that meets its standard may still prove nothing, and which files that were left out may hold tensors."""

import filecmp
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...standards import Comparison
from ...standards.limits import DUAL, RELATIVE_EPSILON, is_poor_reference
from ...standards.operands import Operand
from .sets import TensorSet

#: Below this, the error is over a tenth of the golden.
_LEAST_SNR_DB = 20
_NO_TENSORS = re.compile(r"\.(?:log|json|ya?ml|toml|xml|html|md|pdf|png|jpe?g|gif|svg|py|pyc|sh|o|so|a)", re.I)


class Inconclusive(NamedTuple):
    reason: str
    fix: str
    detail: str = ""
    fault: str = ""


def why_inconclusive(
    comparison: Comparison, golden: Operand, has_default_limits: bool, is_alone: bool
) -> Inconclusive | None:
    """Of a comparison that passed. ``is_alone`` says that no other tensor is compared."""
    metrics = comparison.metrics
    if metrics.is_all_non_finite:
        # Such as the best loss so far, in a checkpoint.
        is_sentinel = not is_alone and metrics.elements == 1 and math.isinf(golden.item(0))
        fix = "save them again from inputs that have a finite result; if that is intended, choose others with --tensor"
        return None if is_sentinel else Inconclusive("both sides are NaN or infinite throughout", fix)
    if rests_on_poor_reference(comparison) and not comparison.reason:
        fix = "give a better --reference; or accept this one with --reason"
        detail = f"the reference has {metrics.reference_snr_db:.1f} dB, and the actual {metrics.snr_db:.1f} dB"
        fault = (
            "not-checked-the-reference-is-below-the-snr-floor-so-it-is-a-lax-yardstick"  # as known findings store it
        )
        return Inconclusive("the reference is below the SNR floor, so a poor result would pass", fix, detail, fault)
    snr = metrics.snr_db
    if has_default_limits and comparison.standard == "allclose" and snr is not None and -math.inf < snr < _LEAST_SNR_DB:
        size = (metrics.rmse or 0) * 10 ** (snr / 20)
        # A golden that is only rounding about zero has no digits to agree with, but no right result is all zero there.
        if size > RELATIVE_EPSILON or metrics.cosine is None:
            fix = "judge it with --standard snr; or give --atol, if values of this size do not matter"
            detail = f"the golden's RMS is {size:.3g}, and the error's {metrics.rmse:.3g}"
            return Inconclusive("it is far from a golden that is so small that zeros are within atol", fix, detail)
    return None


def rests_on_poor_reference(comparison: Comparison) -> bool:
    """Whether it passed only because the reference is poor too."""
    verdicts = comparison.verdicts
    uses_reference = comparison.standard in DUAL or (comparison.standard == "cann" and not verdicts["mere-mare"])
    is_poor = is_poor_reference(comparison.metrics.reference_snr_db, comparison.format)
    return uses_reference and is_poor and not verdicts["snr"]


def unread_files(sets: Sequence[TensorSet]) -> Iterator[str]:
    """By its path in the folder, each file of an unknown kind that looks like data, and differs between the sets."""
    for name in dict.fromkeys(name for each in sets for name in each.other_files):
        files = [each.path / name for each in sets if name in each.other_files]
        with suppress(OSError):
            if not any(map(_looks_like_data, files)) or (len(files) == 2 and filecmp.cmp(files[0], files[1], False)):
                continue
        yield name


def _looks_like_data(file: Path) -> bool:
    """Binary, or text that is mostly digits."""
    if _NO_TENSORS.fullmatch(file.suffix) or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(1024)
    is_binary = bool(re.search(rb"[\0-\x06\x0e-\x1a]", start)) and not start.startswith((b"\x7fELF", b"\xff\xfe"))
    return is_binary or len(re.findall(rb"\d", start)) > max(2 * len(re.findall(rb"[A-Za-z]", start)), 3)
