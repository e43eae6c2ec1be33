"""The inputs keep their promises of exactness, and the bound holds every right order of a sum."""

from dataclasses import replace
from functools import reduce
from itertools import chain, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.verify.checks.kernels.calls import Part
from hyper_parallel.verify.checks.kernels.check import one_thread
from hyper_parallel.verify.checks.kernels.declared import of_built_in
from hyper_parallel.verify.checks.kernels.draws import Draw
from hyper_parallel.verify.checks.kernels.formats import Scheme
from hyper_parallel.verify.checks.kernels.judge import Judge
from hyper_parallel.verify.checks.kernels.messages import Packed, Returned
from hyper_parallel.verify.checks.kernels.plan import Plan
from hyper_parallel.verify.checks.options import Options
from hyper_parallel.verify.numerics.bound import outside
from hyper_parallel.verify.numerics.diagnosis import diagnose, looks_like_rounding
from hyper_parallel.verify.numerics.error_map import error_map
from hyper_parallel.verify.numerics.values import Values
from hyper_parallel.verify.ranks.processes import MOST_JOINED
from hyper_parallel.verify.specs import find_spec, kernel_specs
from hyper_parallel.verify.standards.tolerance import Tolerance

RANKS = st.integers(1, MOST_JOINED) | st.just(MOST_JOINED)
SEEDS = st.integers(0, 1 << 30).map(Values)
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
ALL_REDUCE = find_spec("matmul_all_reduce", kernel_specs())


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    with one_thread():
        yield


def ring(call, values):
    """Rounds at every hop, in a random order of the ranks."""
    products = torch.stack([own["x1"].float() @ own["x2"].float() for own in call.reference_inputs]).to(call.dtype)
    return reduce(torch.add, products[values.permutation(len(products))]).double()


@given(RANKS, st.integers(8, 2000), st.floats(0, 1), DTYPES, SEEDS)
def test_cancelling_integers_are_exact_in_fp32_and_show_a_narrow_sum_wherever_it_is_cut(ranks, k, at, dtype, values):
    call = Draw(ALL_REDUCE, {"m": 5, "k": k, "n": 16}, ranks, dtype, values).cancelling(exact=True)
    assert torch.equal(ring(call, values), call.goldens[0][0])
    cut = 2 + int(at * (k - 4))
    first = [own["x1"][:, :cut] @ own["x2"][:cut] for own in call.reference_inputs]
    assert dtype == torch.float32 or not holds(dtype, first)


@given(RANKS, st.integers(1, 600), DTYPES, st.booleans(), SEEDS)
def test_a_right_ring_stays_within_the_bound_and_one_without_a_rank_does_not(ranks, k, dtype, signed, values):
    draw = Draw(ALL_REDUCE, {"m": 16, "k": k, "n": 16}, ranks, dtype, values)
    call = draw.signed() if signed else draw.well_conditioned()
    golden, bound = call.goldens[0][0], call.bounds[0]
    assert not outside(ring(call, values), golden, bound).any()
    # Past 8 ranks, the hops in bf16 can explain one rank's whole share. The exact inputs show it missing there.
    assert outside(golden - call.sent[0][0], golden, bound).any() or (ranks > 8 and dtype == torch.bfloat16)


def holds(dtype, tensors):
    return all(torch.equal(each.to(dtype).double(), each) for each in tensors)


def assert_nothing_rounds(call):
    """In whichever order the ranks' terms are added, each partial sum is a whole number of units, and small."""
    assert holds(call.dtype, [own[name] for own in call.reference_inputs for name in call.names()]), call.label
    assert holds(call.dtype, [own[0] for own in call.goldens]), call.label
    if not (call.overflows or (call.fusion.sums_on_arrival and "running sum" in call.label)):
        unit = 2.0 ** int(call.label.partition("2**")[2].rstrip(")") or 0)
        partials = torch.stack(call.partials) / unit
        assert not (partials % 1).any() and partials.max() <= 256 and partials.mean() > 1, call.label
    if call.grad_outputs is not None:
        assert holds(call.dtype, chain(*call.grad_outputs, *call.gradients.values())), call.label


@pytest.mark.parametrize(
    "name", ["AllReduce", "MatmulReduceScatter", "MatmulAllReduceAddRmsNorm", "QuantMatmulAllReduce", "AllToAllMatmul"]
)
def test_every_scenario_with_a_sum_is_exact_on_the_most_ranks_and_not_thinned_to_nothing(name):
    """At the smallest shapes: the long ones take gigabytes there."""
    spec = find_spec(name, kernel_specs())
    plan = Plan(spec, of_built_in(spec), MOST_JOINED, Options())
    cases = {(case.scenario, case.keywords): case for case in reversed(plan.cases) if case.name != "plain-collectives"}
    for case in cases.values():
        dtypes = ("bf16", "fp16") if case.name == "extremes" else ("bf16",)
        for dtype, layer in product(dtypes, {"communication", "fused"} & set(case.layers)):
            for call in plan.together(replace(case, shapes=("small", "small")), dtype, layer != "fused")[0].calls:
                if call.exact:
                    assert_nothing_rounds(call)


@pytest.mark.parametrize("ranks", [8, 9, 16, MOST_JOINED])
@pytest.mark.parametrize(
    ("name", "scheme"), [("MatmulReduceScatter", None), ("QuantMatmulReduceScatter", Scheme("int8", "per-token"))]
)
def test_the_snr_floor_passes_a_right_ring_and_fails_a_coarser_one(name, scheme, ranks):
    sizes, dtype = {"m": 8 * ranks, "k": 8, "n": 37}, torch.bfloat16
    call = Draw(find_spec(name, kernel_specs()), sizes, ranks, dtype, Values(0), scheme=scheme).signed()

    def faults(add):
        total = reduce(add, [product.to(dtype) for (product,) in call.sent])
        returned = [Returned([Packed.of(block)]) for block in total.tensor_split(ranks)]
        return list(Judge(Part(tuple(range(ranks)), [call]), 0, returned, Tolerance()).wrong_results())

    def add_and_drop_a_bit(total, term):
        return ((total + term).view(torch.int16) & ~1).view(dtype)

    assert not faults(torch.add)
    assert faults(add_and_drop_a_bit)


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


def test_one_nan_among_other_errors_is_told_as_such():
    actual = GOLDEN + 1
    actual[0, 0] = torch.nan
    assert diagnose(actual, GOLDEN, actual != GOLDEN) == "NaN and infinity lie in other places than the golden's"


def test_a_few_small_errors_are_not_put_down_to_rounding():
    golden = torch.rand(40, 40, generator=torch.Generator().manual_seed(0)) + 1
    actual = golden.clone()
    actual[[1, 9, 12, 30, 38], [37, 2, 20, 11, 5]] += torch.tensor([0.01, -0.02, 0.03, -0.01, 0.02])
    assert diagnose(actual, golden, actual != golden) is None


def test_a_neighbouring_value_looks_like_rounding_and_a_nan_or_an_integer_does_not():
    golden = torch.linspace(1, 1.9, 100)
    near = torch.cat([golden[:1].nextafter(torch.tensor(2.0)), golden[1:]])
    assert looks_like_rounding(near, golden)
    assert not looks_like_rounding(near.index_fill(0, torch.tensor(5), torch.nan), golden)
    assert not looks_like_rounding(torch.tensor([10**9 + 1]), torch.tensor([10**9]))


def test_an_empty_result_has_no_error_map():
    assert error_map(torch.ones(0, 3), torch.ones(0, 3), torch.ones(0, 3).bool()) is None
