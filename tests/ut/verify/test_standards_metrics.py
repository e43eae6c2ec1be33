"""The chunked pass against the plain formulas, on every kind of tensor."""

import math
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.standards import compare, operands, scan

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

#: allclose's tolerance, turbo-allclose's, CANN's T, its small value and its small error.
LIMITS = {
    "float32": (1e-5, 1e-4, 2**-13, 2**-14, 2**-30),
    "float16": (1e-3, 1e-2, 2**-10, 2**-11, 2**-16),
    "bfloat16": (5e-3, 1e-2, 2**-7, 2**-8, 2**-16),
}


def assert_agrees_with_the_formulas(actual, golden):
    name = str(actual.dtype).removeprefix("torch.")
    tolerance, turbo, limit, small_value, small_error = LIMITS[name]
    result = compare(actual, golden, "mere-mare")
    a, g = actual.double(), golden.double()
    finite = a.isfinite() & g.isfinite()
    outside = ~torch.isclose(a, g, tolerance, tolerance, equal_nan=True)
    assert result.metrics.outside_tolerance == outside.sum()
    assert result.verdicts["allclose"] == (not outside.any())
    assert result.verdicts["turbo-allclose"] == torch.allclose(a, g, turbo, turbo, equal_nan=True)
    if not finite.any():
        return
    x, y = a[finite], g[finite]
    error = (x - y).abs()
    relative, small = error / (y.abs() + 1e-7), y.abs() < small_value
    info = torch.finfo(actual.dtype)
    spacing = info.eps * 2 ** y.abs().clamp(min=info.smallest_normal).log2().floor()
    expected = {
        "mere": relative.mean(),
        "mare": relative.max(),
        "rmse": error.square().mean().sqrt(),
        "max_abs_error": error.max(),
        "mean_abs_error": error.mean(),
        "max_ulp": (error / spacing).max(),
        "snr_db": 10 * (y.square().sum() / error.square().sum()).log10() if error.any() else math.inf,
        "cosine": x @ y / x.norm() / y.norm() if x.any() and y.any() else None,
        "small_values": small.sum(),
        "small_value_errors": (small & (error > small_error)).sum(),
    }
    for figure, value in expected.items():
        value = (
            None
            if value is None
            else pytest.approx(float(value), rel=1e-10, abs=1e-12 * (figure in ("cosine", "snr_db")))
        )
        assert getattr(result.metrics, figure) == value, figure
    if not result.metrics.nonfinite_mismatched:
        assert result.metrics.differing == (x != y).sum()
        assert result.passed == (relative.mean() < limit and relative.max() < 10 * limit)
        assert result.worst_index == (tuple(finite.nonzero()[relative.argmax()].tolist()) if error.any() else None)


@settings(max_examples=150)
@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    block=st.sampled_from([7, 16, 100, 1000]),
    noise=st.sampled_from([1e-6, 1e-4, 2e-3, 1e-2, 1, 100]),
    share=st.sampled_from([0, 0.1, 1]),
    spread=st.sampled_from([0, 4]),
    special=st.sampled_from([None, 0, math.nan, math.inf]),
    seed=st.integers(0, 1000),
)
def test_any_blocks_give_the_plain_formulas(shape, dtype, block, noise, share, spread, special, seed):
    random = np.random.default_rng(seed)
    golden = random.normal(size=shape) * np.exp(spread * random.normal(-1, size=shape))
    if special is not None:
        golden[random.random(shape) < 0.2] = special
    errors = noise * random.normal(size=shape) * (random.random(shape) < share)
    actual = golden + errors if seed % 2 else golden * (1 + errors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "BLOCK_ELEMENTS", block)
        assert_agrees_with_the_formulas(*(torch.from_numpy(each.T).to(dtype) for each in (actual, golden)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_threads_find_one_wrong_element_and_change_no_figure(dtype, monkeypatch):
    golden = torch.randn(1100, 1001, generator=torch.Generator().manual_seed(0))
    actual, golden = (golden * 1.0003).to(dtype), golden.to(dtype)
    actual[-1, -1] += 1
    monkeypatch.setattr(scan, "_threads", lambda: 1)
    alone = compare(actual, golden)
    monkeypatch.setattr(scan, "_threads", lambda: 2)
    assert compare(actual, golden) == alone and alone.worst_index == (1099, 1000)
    assert_agrees_with_the_formulas(actual, golden)


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 4e307])
def test_squares_neither_overflow_nor_vanish(scale):
    metrics = compare(np.array([3.0, 3.0] * 50) * scale, np.array([3.0, 4.0] * 50) * scale).metrics
    assert metrics.snr_db == pytest.approx(10 * math.log10(25))
    assert metrics.cosine == pytest.approx(21 / 5 / math.sqrt(18))
    assert metrics.rmse / scale == pytest.approx(math.sqrt(0.5))


def test_an_error_beyond_float64_fails():
    result = compare(np.array([1.7e308, 1]), np.array([-1.7e308, 1]), reference=np.array([1.7e308, 1]))
    assert not any(result.verdicts.values()) and result.to_dict()["metrics"]["max_abs_error"] is None


@pytest.mark.parametrize(("format", "step"), [("fp32", 2**-23), ("hifloat32", 2**-11), ("e4m3", 2**-3), ("fp4", 0.5)])
def test_ulp_is_in_the_units_of_the_format(format, step):
    assert compare(np.float32([1 + 3 * step]), np.float32([1]), "snr", format=format).metrics.max_ulp == 3


def test_large_strided_tensors_are_not_copied():
    row = np.arange(2000, dtype=np.float32)
    actual, golden = np.broadcast_to(row, (6000, 2000)), torch.from_numpy(row).expand(6000, 2000)
    tracemalloc.start()
    try:
        assert compare(actual, golden)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < actual.nbytes


VALUES = torch.arange(1.0, 13).reshape(3, 4)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.clone().requires_grad_(),
        lambda x: torch.nn.Parameter(x) * 1,
        lambda x: x.t().contiguous().t(),
        lambda x: x.to_sparse(),
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: x.numpy().astype(">f4"),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.numpy()[::-1].copy()[::-1],
        # The path of a tensor on a card, as far as a CPU can take it.
        lambda x: operands.CardOperand(x, "float32"),
    ],
)
def test_every_form_of_a_tensor_is_read_alike(form):
    wrong = VALUES.clone()
    wrong[2, 1] += 1
    assert compare(form(VALUES), VALUES, "bit-exact")
    assert compare(form(wrong), VALUES) == compare(wrong, VALUES)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_code_of_a_narrow_format_has_the_value_that_torch_gives_it(name):
    dtype = getattr(torch, name)
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    tensor = torch.from_numpy(codes).view(dtype)
    assert compare(tensor, codes.view(getattr(ml_dtypes, name)), "bit-exact")
    assert compare(tensor.double(), tensor, "exact", format=name)


@pytest.mark.parametrize("block", [3, 4, 100])
def test_packed_fp4_has_its_first_value_in_the_low_half(block, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_ELEMENTS", block)
    packed = torch.tensor([[0x21, 0xF7], [0x00, 0x5A]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert compare(packed, torch.tensor([[0.5, 1, 6, -6], [0, 0, -1, 3]]), "exact")
    wrong = compare(packed, torch.tensor([[0.5, 1, 6, -6], [0, 0, -1, 2]]), "exact")
    assert "worst at [1, 3]: actual 3, golden 2" in wrong.summary


def test_complex_numbers_are_compared_part_by_part():
    golden = torch.tensor([1 + 2j, 3 - 4j])
    assert compare(golden.conj(), golden.numpy().conj(), "bit-exact")
    assert compare(golden.conj(), golden).worst_index == (1, 1)


def test_mindspore_tensors():
    mindspore = pytest.importorskip("mindspore")
    for name in ("float32", "float16", "bfloat16", "int32"):
        tensor, golden = (
            mindspore.Tensor(VALUES.numpy()).astype(getattr(mindspore, name)),
            VALUES.to(getattr(torch, name)),
        )
        assert compare(tensor, golden, "bit-exact")
        assert compare(tensor, golden + 1).metrics.differing == 12
    assert compare(mindspore.Parameter(mindspore.Tensor(2.0, mindspore.float32)), np.float32(2))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "of type NoneType"),
        (np.array(["a"]), "an array of <U1"),
        ([torch.ones(2), torch.ones(3)], "cannot be read as one tensor"),
        (torch.empty(2, device="meta"), "meta tensor"),
    ],
)
def test_what_is_no_tensor_is_refused(value, message):
    with pytest.raises(UsageError, match=message):
        compare(value, np.ones(2))


def test_the_tables_need_no_numpy_and_numpy_arrays_no_framework():
    code = """
import sys
from hyper_parallel.verify import standards
assert "numpy" not in sys.modules
assert standards.compare([1.0], [1.0]) and not {"torch", "mindspore"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
