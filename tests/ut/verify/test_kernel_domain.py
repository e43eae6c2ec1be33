"""Each spec's domain is what our own operator accepts, and the derived cases cover every pair of its choices."""

import inspect
from itertools import combinations, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.verify.checks.kernels.choices import name_of, read_choices
from hyper_parallel.verify.checks.kernels.covering import Covering
from hyper_parallel.verify.checks.kernels.declared import DTYPES, keywords_of, of_built_in
from hyper_parallel.verify.checks.kernels.on_rank import with_experts
from hyper_parallel.verify.checks.kernels.plan import Plan
from hyper_parallel.verify.checks.kernels.shrinking import shrunk
from hyper_parallel.verify.checks.options import Options
from hyper_parallel.verify.hosts.fused_calls import function_of
from hyper_parallel.verify.hosts.kernels import built_in_kernel
from hyper_parallel.verify.ranks import run_on_ranks
from hyper_parallel.verify.specs import find_spec, kernel_specs

FUSED = [spec for spec in kernel_specs() if spec.family == "mc2"]
#: MindSpore's options, of which our operators take only the default; and what says where a call runs.
FIXED = {"group", "backend", "world_size", "gather_index", "comm_turn", "trans_input", "reduce_op"}
SIZES = (2, 3, 4, 8)


def covering(spec):
    return Covering(spec.fusion, of_built_in(spec), list(DTYPES))


@pytest.mark.parametrize("spec", FUSED, ids=lambda spec: spec.name)
def test_the_domain_has_every_keyword_of_our_operator(spec):
    parameters = inspect.signature(function_of(spec.name)).parameters.values()
    ours = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - FIXED
    required, optional = keywords_of(spec.fusion)
    two_dimensional = {"sequence_dim"} if not spec.fusion.domain.batches else set()
    assert ours - two_dimensional == {*required, *optional} - FIXED


def accepted(name, choices):
    spec = find_spec(name, kernel_specs())
    plan = Plan(spec, of_built_in(spec), 1, Options())
    given = plan.together(plan.derived(choices), "bf16", False)[0].calls[0].inputs(0)
    operands = [given.pop(each) for each in spec.fusion.positional]
    try:
        with_experts(built_in_kernel(name, "portable"), spec.fusion)(*operands, group=None, **given)
    except (ValueError, RuntimeError):
        return False
    return True


def disagreements():
    """The built-in kernels pass the whole domain elsewhere. Here they must refuse what it leaves out."""
    for spec in FUSED:
        fusion, domain = spec.fusion, spec.fusion.domain
        for operand in fusion.operands[1:] if not fusion.quantised else ():
            if operand.role.name not in ("ROUTING", "EXPERTS"):
                keyword = {operand.name: True} if operand.optional else {}
                if accepted(spec.name, {**keyword, f"{operand.name}.dtype": "fp32"}) != (operand.name in domain.wide):
                    yield spec.name, operand.name
        for key, values in {"batch": domain.batches, "experts": domain.experts, "top_k": domain.top_k}.items():
            yield from ((spec.name, key, own) for own in values if not accepted(spec.name, {"experts": 8, key: own}))


def test_our_operators_take_an_fp32_operand_exactly_where_the_domain_says():
    assert run_on_ranks(lambda: list(disagreements()), 1) == [[]]


@pytest.mark.parametrize("name", ["MatmulAllReduceAddRmsNorm", "MoeCombine", "QuantMatmulReduceScatter"])
def test_every_pair_of_choices_is_in_some_case(name):
    own = covering(find_spec(name, kernel_specs()))
    rows = [{**row.choices, "ranks": row.size} for row in own.pairs(SIZES)]
    factors = {key: values for key, values in own.factors.items() if not key.startswith(("bias.", "seq", "experts"))}
    factors = {key: values for key, values in factors.items() if not key.endswith(".dtype")} | {"ranks": SIZES}
    for first, second in combinations(factors, 2):
        assert {(row.get(first), row.get(second)) for row in rows} == set(product(factors[first], factors[second]))
    assert all(own.allows(read_choices(name_of(row.choices))) for row in own.pairs(SIZES))
    assert len(rows) < 100


def test_the_cases_reach_the_sizes_of_models():
    rows = covering(find_spec("MoeCombine", kernel_specs())).pairs(SIZES)
    assert {row.choices.get("experts", 3) * row.size for row in rows} >= {2, 8, 512}
    assert all(row.choices["top_k"] <= row.choices.get("experts", 3) * row.size for row in rows)
    own = covering(find_spec("MatmulReduceScatter", kernel_specs()))
    alone = [row.choices for row in own.alone(2, {dim: set() for dim in "mkn"})]
    assert {each["k"] for each in alone} >= {11008, 28672} and max(each["m"] for each in alone) > 5000


@pytest.mark.parametrize("name", ["k=0", "k=-1", "k=big", "q=3", "x1.layout=sideways", "top_k=2", f"k={1 << 40}", ""])
def test_a_name_outside_the_domain_is_no_case(name):
    assert not covering(find_spec("MatmulReduceScatter", kernel_specs())).allows(read_choices(name))


@given(st.integers(1, 30000), st.integers(1, 40), st.sampled_from([1, 64, 1024]))
def test_a_failure_shrinks_to_where_it_begins(least_k, least_m, tile):
    def fails(choices):
        is_ragged = tile == 1 or choices["k"] % tile
        return bool(choices["k"] >= least_k and is_ragged and choices["m"] >= least_m and "bias" in choices)

    least = shrunk({"m": 40, "k": 30011, "n": 19, "bias": True, "repeated": True}, "mkn", fails)
    assert least.keys() == {"m", "k", "n", "bias"} and (least["m"], least["n"]) == (least_m, 1)
    assert fails(least) and not (least["k"] > 1 and fails({**least, "k": least["k"] - 1}))
    assert tile > 1 or least["k"] == least_k


def test_a_long_k_loses_no_term_in_its_first_exact_call():
    spec = find_spec("MatmulReduceScatter", kernel_specs())
    plan = Plan(spec, of_built_in(spec), 2, Options())
    own = plan.together(plan.derived({"k": 28672}), "bf16", False)[0].calls[0].reference_inputs[0]
    assert torch.all(own["x1"].abs().sum(0) * own["x2"].abs().sum(1) > 0)
