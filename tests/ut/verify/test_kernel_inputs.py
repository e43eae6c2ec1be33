"""The inputs keep their promises of exactness, and the bound holds every right order of a sum."""

from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.verify.fusion.calls import Call
from hyper_parallel.verify.precision import inputs
from hyper_parallel.verify.precision.bound import outside
from hyper_parallel.verify.precision.diagnosis import diagnose
from hyper_parallel.verify.specs import find_spec
from hyper_parallel.verify.specs.kernels import KERNEL_SPECS

RANKS, SEEDS = st.integers(1, 8), st.integers(0, 1 << 30).map(torch.Generator().manual_seed)
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


def ring(x1, x2, dtype, generator):
    """Rounds at every hop, in a random order of the ranks."""
    products = (x1.float() @ x2.float()).to(dtype)
    return reduce(torch.add, products[torch.randperm(len(products), generator=generator)]).double()


@given(RANKS, st.integers(1, 3000), SEEDS)
def test_passes_together_name_each_element(ranks, length, generator):
    passes = torch.stack(list(inputs.identifying((ranks, length), ranks, generator)))
    assert len(passes.flatten(1).unique(dim=1).t()) == ranks * length
    assert passes.all() and passes.abs().sum(1).max() <= 256


@given(RANKS, st.integers(1, 5000), st.integers(1, 9), SEEDS)
def test_small_integers_use_every_step_and_never_round(ranks, k, n, generator):
    used = torch.zeros(ranks, k, dtype=torch.bool)
    for x1, x2 in inputs.small_integers(ranks, 3, k, n, True, generator):
        assert x1.all() and torch.equal(ring(x1, x2, torch.bfloat16, generator), (x1 @ x2).sum(0))
        used |= x2.any(2)
    assert used.all()


@given(RANKS, st.integers(8, 5000), st.floats(0, 1), DTYPES, SEEDS)
def test_cancelling_integers_are_exact_in_fp32_and_show_a_narrow_sum_wherever_it_is_cut(ranks, k, at, dtype, generator):
    x1, x2 = inputs.cancelling_integers(ranks, 5, k, 16, generator)
    assert all(torch.equal(each.to(dtype).double(), each) for each in (x1, x2))
    assert torch.equal(ring(x1, x2, dtype, generator), (x1 @ x2).sum(0))
    cut = 2 + int(at * (k - 4))
    first = x1[..., :cut] @ x2[:, :cut]
    assert dtype == torch.float32 or not torch.equal(first.to(dtype).double(), first)


@given(RANKS, st.integers(1, 2000), DTYPES, st.booleans(), SEEDS)
def test_a_right_ring_stays_within_the_bound_and_one_without_a_rank_does_not(ranks, k, dtype, signed, generator):
    x1, x2 = (
        inputs.signed_random(shape, dtype, generator) if signed else inputs.well_conditioned(shape, k, dtype, generator)
        for shape in ((ranks, 16, k), (ranks, k, 16))
    )
    call = Call(find_spec("matmul_all_reduce", KERNEL_SPECS), dtype, "", list(zip(x1, x2)), exact=False)
    golden, bound = call.goldens[0][0], call.bounds[0]
    assert not outside(ring(x1, x2, dtype, generator), golden, bound).any()
    assert outside(golden - x1[0] @ x2[0], golden, bound).any()


GOLDEN = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (-GOLDEN, "every value is the negative of the golden"),
        (GOLDEN * 1.1, "every value is 11/10 times the golden"),
        (GOLDEN - 2, "every value is 2 too low"),
        (torch.full_like(GOLDEN, 7), "every value is 7"),
        (GOLDEN.t(), "the golden transposed"),
        (GOLDEN.roll(1, 1), "column 0 holds the golden's column 11"),
        (GOLDEN.flatten().roll(5).view(12, 12), "the right ones, in the wrong places"),
        (GOLDEN.index_fill(0, torch.tensor([1, 4, 7, 10]), 0), "one row in every 3, from 1"),
        (GOLDEN.index_fill(1, torch.tensor([4, 5]), torch.inf), "overflow; the error is in only columns 4 to 5"),
        (GOLDEN.half().float(), "as large as fp16's rounding"),
    ],
)
def test_the_pattern_of_an_error_is_named(actual, words):
    assert words in diagnose(actual, GOLDEN, actual != GOLDEN)


def test_unrelated_values_get_no_story():
    actual = 3 * torch.randn(12, 12, generator=torch.Generator().manual_seed(1))
    assert diagnose(actual, GOLDEN, actual != GOLDEN) is None
