"""Each standard's rule: from what a pass measured and a set of limits, to a verdict and the words for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .limits import CANN, DUAL, MARE_FACTOR, SMALL_COUNT_FACTOR, SNR_FLOOR_DB, TOLERANCES, RtolAtol
from .scan import Tallies
from .tally import Tally

Limits = dict[str, float]


class Ruling(NamedTuple):
    passed: bool
    figures: str
    worst: int  # the row-major position of the element to show, or -1


def published_limits(standard: str, format: str) -> Limits | None:
    """None where the standard has none for the format."""
    if standard in TOLERANCES:
        return TOLERANCES[standard][format]._asdict() if format in TOLERANCES[standard] else None
    if standard == "snr":
        return {"snr_db": SNR_FLOOR_DB[format]} if format in SNR_FLOOR_DB else None
    if standard in ("exact", "bit-exact"):
        return {}
    if format not in CANN:
        return None
    cann = CANN[format]
    small = {} if standard == "mere-mare" else {"small_value": cann.small_value, "small_error": cann.small_error}
    if standard in DUAL:
        return {f"{name}_ratio": limit for name, limit in DUAL[standard]._asdict().items()} | small
    return relative_limits(cann.threshold) | small


def relative_limits(threshold: float) -> Limits:
    return {"mere": threshold, "mare": MARE_FACTOR * threshold}


@dataclass
class Judge:
    tallies: Tallies
    format: str
    #: The tolerances that the pass counted, in its order.
    tolerances: list[RtolAtol]
    size: int

    def rule(self, standard: str, limits: Limits) -> Ruling:
        rules: dict[str, Callable[[Limits], Ruling]] = {
            **dict.fromkeys(TOLERANCES, self._allclose),
            **dict.fromkeys(DUAL, self._dual),
            "mere-mare": self._mere_mare,
            "cann": self._cann,
            "snr": self._snr,
            "exact": self._exact,
            "bit-exact": self._bit_exact,
        }
        if standard == "bit-exact" and self.tallies.rounded.other_bits.total:
            return self._bit_exact(limits)
        against = self.tallies.precise if standard == "snr" or standard in DUAL else self.tallies.rounded
        wrong = against.nonfinite_mismatched
        if wrong.total:
            return Ruling(False, f"NaN or infinity is mismatched in {self._share(wrong.total)}", wrong.worst[1])
        return rules[standard](limits)

    def ratios(self) -> dict[str, float]:
        """The dual benchmark's three figures; none without a reference."""
        ours, theirs = self.tallies.precise, self.tallies.reference_precise
        if theirs is None or self.format not in CANN:
            return {}
        floor = CANN[self.format].small_value
        return {
            "mare_ratio": ours.ordinary_peak[0] / max(theirs.ordinary_peak[0], floor),
            "mere_ratio": ours.ordinary_mere / max(theirs.ordinary_mere, floor),
            "rmse_ratio": ours.rmse / max(theirs.rmse, floor),
        }

    def _share(self, count: int) -> str:
        return f"{count:,} of {self.size:,} element{'s' * (self.size != 1)}"

    def _allclose(self, limits: Limits) -> Ruling:
        tally = self.tallies.rounded
        outside = tally.outside[self.tolerances.index(RtolAtol(**limits))]
        figures = (
            f"{self._share(outside.total)} outside rtol {limits['rtol']:g} and atol {limits['atol']:g}, "
            f"max abs error {tally.abs_peak[0]:.3g}"
        )
        return Ruling(not outside.total, figures, (outside.worst if outside.total else tally.abs_peak)[1])

    def _mere_mare(self, limits: Limits) -> Ruling:
        return _relative(self.tallies.rounded.mere, *self.tallies.rounded.relative_peak, limits)

    def _cann(self, limits: Limits) -> Ruling:
        plain, tally = self._mere_mare(limits), self.tallies.rounded
        if plain.passed or not tally.small:
            return plain
        ordinary = _relative(tally.ordinary_mere, *tally.ordinary_peak, limits)
        return self._with_small_values(ordinary, tally, self.tallies.reference_rounded)

    def _dual(self, limits: Limits) -> Ruling:
        ratios, tally = self.ratios(), self.tallies.precise
        figures = ", ".join(
            f"{name.removesuffix('_ratio').upper()} ratio {ratio:.3g} (limit {limits[name]:g})"
            for name, ratio in ratios.items()
        )
        passed = all(ratio <= limits[name] for name, ratio in ratios.items())
        ruling = Ruling(passed, figures, tally.ordinary_peak[1] if tally.ordinary_peak[0] else tally.abs_peak[1])
        return self._with_small_values(ruling, tally, self.tallies.reference_precise) if tally.small else ruling

    def _with_small_values(self, ordinary: Ruling, tally: Tally, reference: Tally | None) -> Ruling:
        cann, wrong = CANN[self.format], tally.small_wrong
        their_count, their_worst = (
            (reference.small_wrong.total, reference.small_wrong.worst[0]) if reference else (0, 0)
        )
        allowed = SMALL_COUNT_FACTOR * max(their_count, 1)
        # A count alone would let two elements hold any garbage wherever the golden is zero.
        ceiling = max(cann.near_zero, MARE_FACTOR * their_worst)
        figures = (
            f"{ordinary.figures} where |golden| >= {cann.small_value:.3g}, and {wrong.total:,} of {tally.small:,} "
            f"smaller values off by more than {cann.small_error:.3g} (limit {allowed:,})"
        )
        if wrong.worst[0] > ceiling:
            figures += f", one by {wrong.worst[0]:.3g} (limit {ceiling:.3g})"
        passed = wrong.total <= allowed and wrong.worst[0] <= ceiling
        return Ruling(
            ordinary.passed and passed, figures, wrong.worst[1] if ordinary.passed and not passed else ordinary.worst
        )

    def _snr(self, limits: Limits) -> Ruling:
        tally = self.tallies.precise
        figures = f"SNR {tally.snr_db:.2f} dB (floor {limits['snr_db']:g} dB)"
        return Ruling(tally.snr_db >= limits["snr_db"], figures, tally.abs_peak[1])

    def _exact(self, _: Limits) -> Ruling:
        tally = self.tallies.rounded
        if not tally.differing:
            return Ruling(True, f"{self._share(self.size)} equal", -1)
        figures = f"{self._share(tally.differing)} unequal, max abs error {tally.abs_peak[0]:.3g}"
        return Ruling(False, figures, tally.abs_peak[1])

    def _bit_exact(self, limits: Limits) -> Ruling:
        tally = self.tallies.rounded
        if tally.differing:
            return self._exact(limits)
        if tally.other_bits.total:
            return Ruling(False, f"other bits in {self._share(tally.other_bits.total)}", tally.other_bits.worst[1])
        return Ruling(True, f"the same bits in {self._share(self.size)}", -1)


def _relative(mere: float, mare: float, position: int, limits: Limits) -> Ruling:
    figures = f"MERE {mere:.3g} (limit {limits['mere']:.3g}), MARE {mare:.3g} (limit {limits['mare']:.3g})"
    return Ruling(mere < limits["mere"] and mare < limits["mare"], figures, position if mare else -1)
