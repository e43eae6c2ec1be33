"""Triton's interpreter, patched, against torch. The kernels run in ranks, so that this process stays unpatched."""

import os

import pytest

from hyper_parallel.verify.ranks import ProcessRanks

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
HALF = ["bfloat16", "float16"]


def check(name, *args):
    os.environ["TRITON_INTERPRET"] = "1"
    from hyper_parallel.verify.sanitizer import arithmetic
    from tests.st import triton_arithmetic

    arithmetic.install()
    try:
        getattr(triton_arithmetic, name)(*args)
    except Exception as error:  # raised from here, it would end the ranks that the other tests share
        return repr(error)


@pytest.fixture(scope="module")
def rank(triton_server):
    with ProcessRanks(triton_server, 1) as ranks:
        yield ranks


@pytest.mark.parametrize("dtype", HALF + FLOAT8)
@pytest.mark.parametrize("name", ["casts", "casts_toward_zero", "operators", "fma", "constants", "dot", "reductions"])
def test_every_narrow_type_agrees_with_torch(rank, name, dtype):
    assert rank.run(check, name, dtype) == [None]


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("name", ["integer_casts", "math_functions", "scalar_arguments", "atomics", "nan_padding"])
def test_half_types_agree_with_torch(rank, name, dtype):
    assert rank.run(check, name, dtype) == [None]


@pytest.mark.parametrize("name", ["fma_rounds_once", "scaled_dot", "printing", "unknown_format", "wide_atomics"])
def test_corners(rank, name):
    assert rank.run(check, name) == [None]


def test_additions_from_two_processes_are_never_lost(triton_server):
    with ProcessRanks(triton_server, 2) as ranks:
        assert ranks.run(check, "contended_additions", timeout=200) == [None, None]


def test_the_stock_interpreter_fails_these_checks(triton_server):
    def stock():
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.st import triton_arithmetic

        for name in ["casts", "casts_toward_zero", "operators", "fma", "dot", "reductions", "scalar_arguments"]:
            with pytest.raises(AssertionError):
                getattr(triton_arithmetic, name)("bfloat16")

    with ProcessRanks(triton_server, 1) as ranks:
        ranks.run(stock, timeout=200)
