"""Each standard at both sides of each of its limits, and the verdict for every edge case."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
import torch

from hyper_parallel import distribute_tensor
from hyper_parallel.verify import UsageError, standards
from hyper_parallel.verify.standards import STANDARDS, assert_meets, canonical_standard, compare, compare_precision
from tests.helpers import S0, mesh_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
NAN, INF = math.nan, math.inf


def f32(*values):
    return np.array(values, np.float32)


def ones_with(*changes, size=100, base=1.0):
    values = np.full(size, base)
    values[: len(changes)] = changes
    return values


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 5e-3), (torch.float32, 1e-5)], ids=str
)
def test_compare_precision_has_a_tolerance_for_each_dtype(dtype, tolerance):
    zero = torch.zeros(3, dtype=dtype)
    assert compare_precision(zero + 0.95 * tolerance, zero).limits == {"rtol": tolerance, "atol": tolerance}
    with pytest.raises(AssertionError, match="3 of 3 elements outside"):
        compare_precision(zero + 1.05 * tolerance, zero)


def test_the_error_is_relative_to_the_golden():
    loose = {"rtol": 0.5, "atol": 0, "reason": "to tell the sides apart"}
    assert compare_precision(f32(1), f32(2), **loose)
    with pytest.raises(AssertionError, match=r"worst at \[0\]: actual 2, golden 1"):
        compare_precision(f32(2), f32(1), **loose)


def test_compare_precision_refuses_other_dtypes_and_strict_nan():
    with pytest.raises(AssertionError, match="dtype mismatch: actual is float16 and golden is float32"):
        compare_precision(torch.ones(2).half(), torch.ones(2))
    with pytest.raises(ValueError, match="unsupported dtype float64"):
        compare_precision(np.ones(2), np.ones(2))
    with pytest.warns(UserWarning, match="no value was compared"):
        assert compare_precision(f32(NAN), f32(NAN))
    with pytest.raises(AssertionError, match="NaN"):
        compare_precision(f32(NAN), f32(NAN), equal_nan=False)


def test_a_tighter_tolerance_holds_and_a_looser_one_needs_a_reason():
    actual, golden = torch.tensor([2**-8]).bfloat16(), torch.zeros(1).bfloat16()
    assert compare_precision(actual, golden)
    with pytest.raises(AssertionError):
        compare_precision(actual, golden, 1e-3, 1e-3)
    for reason in (None, " "):
        with pytest.raises(UsageError, match=r"rtol 0\.001 is looser than allclose's 1e-05.*reason"):
            compare_precision(f32(1), f32(1), 1e-3, reason=reason)
    loosened = compare(f32(1.0005), f32(1), rtol=1e-3, reason="fast exp")
    assert loosened.passed and loosened.verdicts["allclose"] is False
    assert loosened.reason == "fast exp" and "fast exp" in loosened.summary


@pytest.mark.parametrize(
    ("standard", "tighter", "looser"), [("mere-mare", 1e-9, 1), ("cann", 1e-9, 1), ("snr", 150, 3)]
)
def test_a_threshold_is_looser_in_its_own_direction(standard, tighter, looser):
    assert compare(f32(1.00001), f32(1), standard)
    assert not compare(f32(1.00001), f32(1), standard, threshold=tighter)
    with pytest.raises(UsageError, match="written reason"):
        compare(f32(1.1), f32(1), standard, threshold=looser)
    assert compare(f32(1.1), f32(1), standard, threshold=looser, reason="a lookup table")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": NAN, "reason": "x"}, "finite"),
        ({"atol": INF, "reason": "x"}, "finite"),
        ({"atol": -1}, "0 or more"),
        ({"threshold": 1}, "no meaning for allclose"),
        ({"standard": "exact", "rtol": 0}, "no meaning for exact"),
        ({"standard": "cann", "threshold": 0}, "exact"),
        ({"standard": "l2"}, "needs a reference"),
        ({"reference": f32(1, 2)}, "reference's shape"),
        ({"standard": "nope"}, "choose from allclose, mere-mare"),
        ({"format": "fp7"}, "unknown format"),
        ({"format": "e4m3"}, "no limits for float8_e4m3fn.*snr"),
        ({"reason": True}, "written text"),
    ],
)
def test_bad_usage_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        compare(f32(1), f32(1), **options)


def test_standards_have_the_names_that_users_try():
    tried = ["MERE", "mere_mare", "MERE/MARE", "L2", "dual-l0", "bitwise", "Bit_Exact", "compare_precision"]
    meant = ["mere-mare"] * 3 + ["l2", "l0", "bit-exact", "bit-exact", "allclose"]
    assert [canonical_standard(name) for name in (*tried, *STANDARDS)] == [*meant, *STANDARDS]


@pytest.mark.parametrize(
    ("format", "power"),
    [("fp16", -10), ("bf16", -7), ("fp32", -13), ("hifloat32", -11), *zip(FP8, (-3, -3, -2, -2))],
)
@pytest.mark.parametrize("standard", ["mere-mare", "cann"])
def test_mere_and_mare_each_have_their_limit(standard, format, power):
    def passes(actual):
        return compare(actual, np.ones(100), standard, format=format).passed

    limit = 2.0**power
    assert passes(np.full(100, 1 + 0.99 * limit)) and not passes(np.full(100, 1 + 1.01 * limit))
    assert passes(ones_with(1 + 9.9 * limit)) and not passes(ones_with(1 + 10.1 * limit))


def test_the_small_value_rule_counts_absolute_errors():
    golden = ones_with(*[0] * 10)

    def verdicts(count, error=2**-15, **options):
        found = compare(ones_with(*[error] * count, *[0] * (10 - count)), golden, format="fp16", **options).verdicts
        return found["mere-mare"], found["cann"]

    assert verdicts(10, 2**-16) == verdicts(2) == (False, True)
    assert verdicts(3) == (False, False)
    reference = ones_with(*[2**-15] * 3, *[0] * 7)
    assert verdicts(6, reference=reference) == (False, True)
    assert verdicts(7, reference=reference) == (False, False)


@pytest.mark.parametrize("standard", ["cann", "l0"])
def test_the_small_value_rule_hides_no_fault(standard):
    golden = ones_with(0, size=100_000)
    garbage = compare(ones_with(0.1, size=100_000), golden, standard, format="fp16", reference=golden)
    assert not garbage and garbage.worst_index == (0,) and "one by 0.1" in garbage.summary
    # Many zeros do not dilute the mean of the rest.
    golden = ones_with(1, base=0.0)
    assert not compare(ones_with(1.004, 1e-6, base=0.0), golden, standard, format="fp16", reference=golden)


@pytest.mark.parametrize(("level", "mare", "mere"), [("l0", 10, 2), ("l1", 5, 1.5), ("l2", 2, 1.2)])
def test_the_dual_benchmark_bounds_three_ratios(level, mare, mere):
    def judged(errors, golden=None):
        golden = np.ones(1000) if golden is None else golden
        return compare(golden * (1 + errors), golden, level, reference=golden * 1.001)

    for factor, passed in ((0.99, True), (1.01, False)):
        assert judged(ones_with(factor * mare, size=1000) * 1e-3).passed is passed
        assert judged(np.full(1000, factor * mere * 1e-3)).passed is passed
        # One large golden carries the RMSE, and leaves the other two ratios inside their limits.
        heavy = judged(ones_with(factor * mere, size=1000) * 1e-3, ones_with(1e6, size=1000))
        assert heavy.passed is passed and heavy.metrics.rmse_ratio == pytest.approx(factor * mere)


def test_a_perfect_reference_leaves_room_for_rounding():
    golden = np.ones(8)
    assert compare(golden + 2**-11, golden, "l2", reference=golden, format="fp16").metrics.rmse_ratio == 1
    assert not compare(golden + 2**-10, golden, "l2", reference=golden, format="fp16")


@pytest.mark.parametrize(
    ("format", "floor"), [("fp32", 80), ("fp16", 50), ("bf16", 45), *zip(FP8, (25, 25, 20, 20)), ("fp4", 10)]
)
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_snr_has_a_floor_for_each_format_at_any_scale(format, floor, scale):
    golden = np.full(16, scale, float)
    assert compare(golden * (1 + 10 ** (-(floor + 0.1) / 20)), golden, "snr", format=format)
    assert not compare(golden * (1 + 10 ** (-(floor - 0.1) / 20)), golden, "snr", format=format)


@pytest.mark.parametrize(
    ("format", "atol"), [("fp32", 1e-4), ("bf16", 1e-2), ("fp16", 1e-2), ("e5m2", 0.1), ("fp4", 0.5)]
)
def test_turbo_allclose_has_its_own_table(format, atol):
    assert compare(f32(0.99 * atol), f32(0), "turbo-allclose", format=format)
    assert not compare(f32(1.01 * atol), f32(0), "turbo-allclose", format=format)


@pytest.mark.parametrize("name", [*FP8, "float4_e2m1fn"])
def test_quantised_results_are_judged_by_snr(name):
    golden = np.random.default_rng(0).normal(size=4096).astype(np.float32)
    quantised = golden.astype(getattr(ml_dtypes, name))
    result = compare(quantised, golden, None)
    assert (
        result.passed and result.standard == "snr" and result.verdicts["exact"] and result.verdicts["allclose"] is None
    )
    assert not compare(quantised[::-1], golden, None)


def test_a_format_without_infinity_saturates_and_keeps_nan():
    assert compare(f32(448).astype(ml_dtypes.float8_e4m3fn), f32(1000), "exact")
    assert not compare(f32(0).astype(ml_dtypes.float4_e2m1fn), f32(NAN), "exact")


def test_only_bit_exact_tells_the_zeros_and_the_nans_apart():
    for actual, golden in ((f32(1, -0.0), f32(1, 0)), (f32(1, -NAN), f32(1, NAN))):
        result = compare(actual, golden, "bit-exact")
        assert not result and result.worst_index == (1,) and result.verdicts["exact"]
        assert compare(actual, actual.copy(), "bit-exact")
    verdicts = compare(f32(1 + 2**-23), f32(1)).verdicts
    assert verdicts["allclose"] and verdicts["exact"] is verdicts["bit-exact"] is False


@pytest.mark.parametrize("standard", STANDARDS)
class TestEveryStandard:
    def judged(self, standard, actual, golden):
        result = compare(actual, golden, standard, reference=golden)
        json.dumps(result.to_dict(), allow_nan=False)
        assert result.verdicts[standard] is result.passed
        return result

    def test_nan_and_infinity_must_match(self, standard):
        golden = f32(NAN, INF, -INF, 1)
        assert self.judged(standard, golden.copy(), golden).metrics.nonfinite_matched == 3
        assert self.judged(standard, golden.copy(), golden)
        for at, value in ((0, 1), (0, INF), (1, -INF), (1, 3e38), (2, NAN), (3, NAN), (3, INF), (3, 2)):
            actual = golden.copy()
            actual[at] = value
            result = self.judged(standard, actual, golden)
            assert not result and result.worst_index == (at,)

    def test_empty_scalar_and_zero(self, standard):
        assert self.judged(standard, torch.empty(0, 3), torch.empty(0, 3)).metrics.mere is None
        assert self.judged(standard, torch.empty(0, 3), torch.empty(0, 3))
        assert not self.judged(standard, torch.empty(0, 3), torch.empty(3, 0))
        assert self.judged(standard, torch.tensor(2.0), np.float32(2))
        assert self.judged(standard, torch.tensor(3.0), np.float32(2)).worst_index == ()
        zeros = self.judged(standard, torch.zeros(5), torch.zeros(5))
        assert zeros and zeros.metrics.cosine is None and zeros.metrics.snr_db == INF
        assert not self.judged(standard, torch.ones(5), torch.zeros(5))
        assert not self.judged(standard, torch.zeros(5), torch.ones(5))

    def test_nothing_broadcasts_or_converts(self, standard):
        for shape, other in (((3,), (1,)), ((3, 1), (3,)), ((), (1,))):
            assert "shape mismatch" in self.judged(standard, torch.ones(shape), torch.ones(other)).summary
        for dtypes in (
            ("float32", "float16"),
            ("float16", "bfloat16"),
            ("bfloat16", "float16"),
            FP8[:2],
            ("int32", "int64"),
            ("int32", "float64"),
            ("float32", "complex64"),
        ):
            result = self.judged(standard, *(torch.ones(2).to(getattr(torch, name)) for name in dtypes))
            assert not result and "dtype mismatch" in result.summary

    def test_integers_must_be_equal(self, standard):
        for dtype, value, other, gap in (
            ("int64", 2**62 + 1, 2**62, 1),
            ("uint64", 2**64 - 2, 2**64 - 1, 1),
            ("int64", -(2**63), 2**63 - 1, 2.0**64),
            ("int8", -128, 127, 255),
            ("bool", False, True, 1),
        ):
            actual, golden = (torch.tensor([each], dtype=getattr(torch, dtype)) for each in (value, other))
            result = self.judged(standard, actual, golden)
            assert not result and result.metrics.max_abs_error == gap and f"actual {value}" in result.summary
            assert self.judged(standard, actual, actual.clone())


def test_a_wider_golden_is_rounded_except_for_snr_and_the_dual_benchmark():
    golden = torch.tensor([1.003, 3.3, 1e5, -7.77], dtype=torch.float64)
    result = compare(golden.half(), golden, reference=golden.half())
    assert result.verdicts == {**dict.fromkeys(STANDARDS, True), "bit-exact": None}
    assert result.metrics.mare == 0 and 60 < result.metrics.snr_db < 90
    assert not compare(golden.half(), golden, same_dtype=True)
    assert "cannot hold float32" in compare(golden.half(), golden, format=torch.float32).summary
    assert "same-precision reference" in compare(golden.bfloat16(), golden, reference=golden.half()).summary


def test_assert_meets_raises_the_summary():
    assert assert_meets(f32(1), f32(1), "cann").standard == "cann"
    with pytest.raises(
        AssertionError, match=r"fails cann \(float32\): MERE 1 \(limit 0.000122\), MARE 1 \(limit 0.00122"
    ):
        assert_meets(f32(2), f32(1), "cann")


def test_a_tensor_that_holds_no_plain_numbers_is_bad_usage():
    with pytest.raises(UsageError, match=r"is a distributed tensor; pass its full_tensor\(\)"):
        compare(distribute_tensor(torch.ones(4), mesh_of(2), [S0]), torch.ones(2))
    with pytest.raises(UsageError, match="has dtype bits8"):
        compare(torch.empty(2, dtype=torch.bits8), torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantised_tensor_is_compared_by_its_values():
    values = torch.tensor([-1.5, 0, 2])
    stored = torch.quantize_per_tensor(values, 0.5, 3, torch.qint8)
    assert compare(stored, values, "exact").passed and not compare(stored, values + 0.5, "exact").passed


def test_a_format_with_no_published_limits_takes_the_users_own_with_a_reason():
    golden = torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn)
    actual, options = (golden.float() + 0.25).to(golden.dtype), {"rtol": 0, "reason": "one step of fp8"}
    assert [compare(actual, golden, "allclose", atol=atol, **options).passed for atol in (0.25, 0.2)] == [True, False]


def test_tensors_of_zeros_that_are_read_in_parts_agree():
    zeros = np.zeros(1 << 21, np.float32)
    assert compare(zeros, zeros).passed and not compare(zeros, zeros + 1).passed


def test_a_name_that_the_package_lacks_is_an_attribute_error():
    assert not hasattr(standards, "compare_nothing")
