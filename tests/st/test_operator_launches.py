"""Each launch of an operator file has new values, and the default tolerance follows the dtype and the values' size."""

import pytest

from tests.corpus.operator_files import GOLDEN, ONCE, ONE_CASE, body, plan

LATE = "calls.append(gathered(x)); return calls[max(len(calls) - {lag}, 0)] if len(calls) > {after} else calls[-1]"
MATMUL = """
def make_cases(runtime): return [OperatorCase(((64, 1024), (1024, 64)))]
def golden(a, b): return (gathered(a).float() @ b.float()).to(a.dtype)
"""
FACTORIES = {
    "ours": "",
    "the file's": "def input_factory(case, runtime): return (torch.rand(4, 8),)",
    "seeded by the file": "def input_factory(case, runtime): return (torch.rand(4, 8, generator=torch.manual_seed(runtime.rank)),)",  # noqa: E501
}


def fixed(check):
    return [name for name in check.account.cases("not-owed") if name.startswith("new values")]


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize(("lag", "after"), [(2, 1), (5, 4)])
def test_an_earlier_calls_data_is_caught(operator, factory, lag, after):
    custom = body("custom_op", LATE.format(lag=lag, after=after))
    (finding,) = operator(ONE_CASE, GOLDEN, FACTORIES[factory], "\n" + ONCE, custom).check().findings
    assert finding.title == "the result is right at first, and wrong later"


def test_inputs_may_have_other_shapes_and_numbers_each_time(operator):
    factory = body("input_factory", "n = int(torch.randint(1, 9, ()))", "return torch.rand(n), n", parameters="*_")
    functions = [body(name, "log(n)", "return x.view(n, 1)", parameters="x, n") for name in ("golden", "custom_op")]
    file = operator(ONE_CASE, factory, *functions)
    assert file.check().passed and file.log()[:5] == file.log()[5:] and len(set(file.log())) > 1


def test_an_input_that_a_plan_captured_stays_fixed_and_the_others_do_not(operator):
    def packing(product):
        lines = ["a, b = context.inputs.args", "packed, out, calls = b.float(), context.empty((128, 64)), []"]
        launch = f"lambda: calls.append(gathered(a).float()) or out.copy_({product} @ packed)"
        return body("build_plan", *lines, f"return LaunchPlan(launch={launch}, outputs=out)", parameters="context")

    check = operator(MATMUL, packing("calls[-1]")).check()
    assert check.passed and fixed(check) == ["new values of args[1]"]
    for stale in ("calls[0]", "calls[-2:][0]"):
        assert not operator(MATMUL, packing(stale)).check().passed
    assert not fixed(operator(ONE_CASE, GOLDEN, plan()).check())


@pytest.mark.parametrize(
    ("dtype", "result", "passes"),
    [
        ("bfloat16", "sum(p @ q for p, q in zip(a.chunk(8, 1), b.chunk(8)))", True),
        ("float16", "sum((p @ q).half() for p, q in zip(a.chunk(2, 1), b.chunk(2)))", True),
        ("float32", "sum(p @ q for p, q in zip(a.chunk(64, 1), b.chunk(64)))", True),
        ("bfloat16", "a[:, 1:] @ b[1:]", False),
        ("bfloat16", "a @ b * 1.012", False),
        ("float16", "(a @ b).bfloat16()", False),
        ("float32", "(a @ b).half()", False),
    ],
)
def test_the_default_tolerance_is_a_few_roundings_of_the_dtype(operator, dtype, result, passes):
    custom = body(
        "custom_op", "a, b = gathered(a).float(), b.float()", f"return ({result}).to(DTYPE)", parameters="a, b"
    )
    assert operator(f"DTYPE = torch.{dtype}", MATMUL, custom).check().passed == passes


def test_a_tolerance_that_the_user_sets_keeps_its_meaning(operator):
    custom = body("custom_op", "return (golden(a, b).float() * (1 + 2**-8)).to(a.dtype)", parameters="a, b")
    assert not operator(MATMUL, custom).check(rtol=1e-3, atol=1e-3).passed
    assert operator(MATMUL, custom).check(rtol=1e-2, atol=1e-3, reason="one rounding").passed


@pytest.mark.parametrize(
    ("chosen", "passes"), [("ids", True), ("kept", True), ("calls.append(ids.clone()) or calls[0]", False)]
)
def test_a_plans_indices_change_unless_it_has_read_them(operator, chosen, passes):
    factory = body("input_factory", "return torch.rand(9, 8), torch.randint(9, (4,))", parameters="*_")
    kept = "ids.tolist()" if chosen == "kept" else "ids.view(-1).shape"
    lines = "table, ids = context.inputs.args", f"out, calls, kept = torch.zeros(4, 8), [], {kept}"
    launch = f"return LaunchPlan(launch=lambda: out.copy_(table[{chosen}]), outputs=out)"
    parts = (
        body("golden", "return table[ids]", parameters="table, ids"),
        body("build_plan", *lines, launch, parameters="context"),
    )
    check = operator(ONE_CASE, factory, *parts).check()
    assert check.passed == passes and bool(fixed(check)) == (chosen == "kept")
