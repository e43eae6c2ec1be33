"""The standards' names and limits, as plain data. docs/tensors.md gives the source of each number."""

import re
from typing import NamedTuple

from ..results.errors import UsageError

#: Each standard, and what it asks.
DESCRIPTIONS = {
    "allclose": "every |actual - golden| <= atol + rtol * |golden|",
    "mere-mare": "mean relative error (MERE) < T and maximum relative error (MARE) < 10 T",
    "cann": "MERE and MARE, with goldens near zero judged by absolute error",
    "l0": "MARE, MERE and RMSE at most 10, 2 and 2 times a same-precision reference's",
    "l1": "MARE, MERE and RMSE at most 5, 1.5 and 1.5 times a same-precision reference's",
    "l2": "MARE, MERE and RMSE at most 2, 1.2 and 1.2 times a same-precision reference's",
    "snr": "signal-to-noise ratio at or above a floor",
    "turbo-allclose": "allclose with Primus-Turbo's tolerances",
    "exact": "equal values; -0 equals +0",
    "bit-exact": "equal bits",
}
STANDARDS = tuple(DESCRIPTIONS)

_STANDARD_ALIASES = {
    "allclose": ("compare_precision", "assert_close", "close", "isclose"),
    "mere-mare": ("mere", "mare", "mare-mere"),
    "cann": ("cann-bench", "small-value"),
    "l0": ("dual-l0", "cann-l0"),
    "l1": ("dual-l1", "cann-l1"),
    "l2": ("dual-l2", "cann-l2"),
    "snr": ("sqnr",),
    "turbo-allclose": ("turbo", "primus", "primus-turbo"),
    "exact": ("equal",),
    "bit-exact": ("bitwise", "bits", "binary"),
}
_DTYPE_ALIASES = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float"),
    "hifloat32": ("hf32", "hifp32"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float8_e4m3fn": ("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3"),
    "float8_e4m3fnuz": ("e4m3fnuz", "fp8_e4m3fnuz"),
    "float8_e5m2": ("e5m2", "fp8_e5m2"),
    "float8_e5m2fnuz": ("e5m2fnuz", "fp8_e5m2fnuz"),
    "float4_e2m1fn": ("fp4", "e2m1", "fp4_e2m1", "float4_e2m1", "float4_e2m1fn_x2"),
}
FORMATS = tuple(_DTYPE_ALIASES)


class RtolAtol(NamedTuple):
    rtol: float
    atol: float


class CannLimits(NamedTuple):
    threshold: float  # T
    small_value: float  # a golden below this is small; also the floor under the dual benchmark's denominators
    small_error: float  # a small value counts as wrong above this absolute error
    near_zero: float  # an error this large is no rounding of a small value


class DualLimits(NamedTuple):
    mare: float
    mere: float
    rmse: float


RELATIVE_EPSILON = 1e-7
MARE_FACTOR = 10
SMALL_COUNT_FACTOR = 2

ALLCLOSE = {
    "float64": RtolAtol(1e-7, 1e-7),
    "float32": RtolAtol(1e-5, 1e-5),
    "float16": RtolAtol(1e-3, 1e-3),
    "bfloat16": RtolAtol(5e-3, 5e-3),
}
TURBO_ALLCLOSE = {
    **dict.fromkeys(("float64", "float32"), RtolAtol(1e-4, 1e-4)),
    **dict.fromkeys(("float16", "bfloat16"), RtolAtol(1e-2, 1e-2)),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), RtolAtol(0.1, 0.1)),
    "float4_e2m1fn": RtolAtol(0.5, 0.5),
}
TOLERANCES = {"allclose": ALLCLOSE, "turbo-allclose": TURBO_ALLCLOSE}
CANN = {
    **dict.fromkeys(("float64", "float32"), CannLimits(2**-13, 2**-14, 2**-30, 2**-8)),
    "hifloat32": CannLimits(2**-11, 2**-12, 2**-28, 2**-8),
    "float16": CannLimits(2**-10, 2**-11, 2**-16, 2**-5),
    "bfloat16": CannLimits(2**-7, 2**-8, 2**-16, 2**-3),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz"), CannLimits(2**-3, 2**-4, 2**-6, 2**-1)),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), CannLimits(2**-2, 2**-3, 2**-5, 1.0)),
}
DUAL = {"l0": DualLimits(10, 2, 2), "l1": DualLimits(5, 1.5, 1.5), "l2": DualLimits(2, 1.2, 1.2)}
SNR_FLOOR_DB = {
    # No floor is published for the first three. 80 dB is a relative error of 1e-4, float32's turbo-allclose.
    **dict.fromkeys(("float64", "float32"), 80.0),
    **dict.fromkeys(("hifloat32", "float16"), 50.0),
    "bfloat16": 45.0,
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz"), 25.0),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), 20.0),
    "float4_e2m1fn": 10.0,
}


def _key(name: object) -> str:
    return re.sub(r"[\s_/-]", "", str(name).lower())


def _index(aliases: dict[str, tuple[str, ...]]) -> dict[str, str]:
    return {_key(alias): name for name, others in aliases.items() for alias in (name, *others)}


_STANDARD_NAMES, _FORMAT_NAMES = _index(_STANDARD_ALIASES), _index(_DTYPE_ALIASES)


def canonical_standard(name: str) -> str:
    """The entry of ``STANDARDS`` that ``name`` means, in any case and with any separators."""
    if _key(name) not in _STANDARD_NAMES:
        raise UsageError(f"unknown standard {name!r}; choose from {', '.join(STANDARDS)}")
    return _STANDARD_NAMES[_key(name)]


def find_format(name: object) -> str | None:
    """The entry of ``FORMATS`` that a name or a framework's dtype means, if any."""
    return _FORMAT_NAMES.get(_key(getattr(name, "__name__", name)).rpartition(".")[2])


def canonical_format(name: object) -> str:
    found = find_format(name)
    if found is None:
        raise UsageError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    return found


def usual_standard(format: str) -> str:
    """After quantisation to 8 or 4 bits, an element-wise tolerance means little."""
    if format == "hifloat32":
        return "cann"
    if format in ALLCLOSE or "float" not in format:
        return "allclose"
    return "snr" if format in SNR_FLOOR_DB else "exact"  # such as the E8M0 scales beside a quantised tensor


def is_poor_reference(snr_db: float | None, format: str) -> bool:
    return snr_db is not None and snr_db < SNR_FLOOR_DB.get(format, 0)
