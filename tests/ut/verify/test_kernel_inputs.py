"""The inputs keep their promises of exactness, and the bound holds every right order of a sum."""

from dataclasses import replace
from functools import reduce
from itertools import chain, count, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.verify.checks.kernels.basic.calls import Call
from hyper_parallel.verify.checks.kernels.basic.cases import Plan
from hyper_parallel.verify.checks.kernels.cases import generator_for
from hyper_parallel.verify.checks.kernels.check import one_thread
from hyper_parallel.verify.checks.kernels.declared import Declared
from hyper_parallel.verify.checks.kernels.family.cases import Abilities, cases_of
from hyper_parallel.verify.checks.kernels.family.draws import Draw
from hyper_parallel.verify.checks.kernels.family.judge import Judge
from hyper_parallel.verify.checks.kernels.messages import Packed, Returned
from hyper_parallel.verify.numerics import inputs
from hyper_parallel.verify.numerics.bound import outside
from hyper_parallel.verify.numerics.diagnosis import diagnose, looks_like_rounding
from hyper_parallel.verify.numerics.error_map import error_map
from hyper_parallel.verify.ranks.processes import MOST_JOINED
from hyper_parallel.verify.specs import find_spec
from hyper_parallel.verify.specs.family import FAMILY_SPECS
from hyper_parallel.verify.specs.kernels import KERNEL_SPECS
from hyper_parallel.verify.standards.tolerance import Tolerance

RANKS = st.integers(1, MOST_JOINED) | st.just(MOST_JOINED)
SEEDS = st.integers(0, 1 << 30).map(torch.Generator().manual_seed)
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    with one_thread():
        yield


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
    # Past 8 ranks, the hops in bf16 can explain one rank's whole share. The exact inputs show it missing there.
    assert outside(golden - x1[0] @ x2[0], golden, bound).any() or (ranks > 8 and dtype == torch.bfloat16)


def holds(dtype, tensors):
    return all(torch.equal(each.to(dtype).double(), each) for each in tensors)


def assert_nothing_rounds(call):
    """In whichever order the ranks' terms are added, each partial sum is a whole number of units, and small."""
    spec, dtype = call.spec, call.dtype
    assert holds(dtype, chain(*call.inputs, *call.goldens)), call.label
    if spec.reduces and not call.overflows:
        sent = torch.stack([spec.sent(own)[0] for own in call.inputs])
        unit = 2.0 ** int(call.label.partition("2**")[2].rstrip(")") or 0)
        assert not (sent / unit % 1).any() and sent.abs().sum(0).max() <= 256 * unit, call.label
    if call.gradients is not None:
        assert holds(dtype, chain(*call.gradients, *call.input_gradients)), call.label


@pytest.mark.parametrize(
    "spec", [spec for spec in KERNEL_SPECS if spec.collective.name != "all_to_all"], ids=lambda spec: spec.name
)
def test_every_scenario_with_a_sum_is_exact_on_the_most_ranks(spec):
    """At everyday shapes: the long ones take gigabytes there, and their generators are tested above."""
    plan = Plan(spec, Declared(), MOST_JOINED, seed=0, by_standard=False)
    for case in {case.scenario: replace(case, shapes=(0, "small")) for case in reversed(plan.cases)}.values():
        dtypes = (torch.bfloat16, torch.float16) if case.name == "extremes" else (torch.bfloat16,)
        for dtype, layer in product(dtypes, {"communication", "fused"} & set(case.layers)):
            for call in plan.together(case, dtype, bare=layer == "communication")[0].calls:
                if call.exact:
                    assert_nothing_rounds(call)


@pytest.mark.parametrize("spec", [spec for spec in FAMILY_SPECS if spec.sums], ids=lambda spec: spec.name)
def test_the_familys_sums_are_exact_on_the_most_ranks_and_not_thinned_to_nothing(spec):
    usual = next(cases_of(spec, Abilities(), MOST_JOINED))
    for bare, keywords in ((True, ()), (False, ("bias",))):
        case = replace(usual, sizes=(1, 35, 5), keywords=keywords)
        call = Draw(spec, case, MOST_JOINED, torch.bfloat16, generator_for(0), bare, positive=False).call(exact=True)
        terms = torch.stack(call.terms)
        assert call.exact and not (terms % 1).any() and terms.max() <= 256 and terms.mean() > 1


@pytest.mark.parametrize("ranks", [8, 9, 16, MOST_JOINED])
@pytest.mark.parametrize("name", ["LinearReduceScatter", "QuantMatmulReduceScatter"])
def test_the_familys_floor_passes_a_right_ring_and_fails_a_coarser_one(name, ranks):
    spec, dtype = find_spec(name, FAMILY_SPECS), torch.bfloat16
    case = replace(next(cases_of(spec, Abilities(), ranks)), sizes=(4, 8, 37))
    call = Draw(spec, case, ranks, dtype, generator_for(0), bare=False, positive=False).call(exact=False)

    def faults(add):
        total = reduce(add, [(own["x1"] @ own["x2"]).to(dtype) for own in call.meant])
        returned = [Returned([Packed.of(block)]) for block in total.tensor_split(ranks, -2)]
        return list(Judge(case, call, dtype, Tolerance(), range(ranks), returned).faults(None))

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


@pytest.mark.parametrize("k", [1, 2, 3])
def test_cancelling_integers_have_their_shape_however_short_k_is(k):
    x1, x2 = inputs.cancelling_integers(2, 5, k, 4, torch.Generator().manual_seed(0))
    assert (x1.shape, x2.shape) == ((2, 5, k), (2, k, 4))
    assert torch.equal((x1.bfloat16().float() @ x2.bfloat16().float()).double(), x1 @ x2)


def test_small_integers_are_drawn_again_when_a_sum_would_round(monkeypatch):
    signed, draws = inputs.signed_integers, count()
    monkeypatch.setattr(
        inputs, "signed_integers", lambda *args: signed(*args).abs() if next(draws) < 2 else signed(*args)
    )
    passes = list(inputs.small_integers(1, 2, 300, 2, False, torch.Generator().manual_seed(0)))
    assert max((x1 @ x2).abs().max() for x1, x2 in passes) <= 256  # the first draw, all of one sign, gives 300 or more
    assert sum(x2.any(2) for _, x2 in passes).all()
