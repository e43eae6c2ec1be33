"""``infer``: what it finds, what it must not claim, and that its files run on each layer."""

import contextlib
import inspect
import itertools

import pytest
import torch

from hyper_parallel import RefusalError, distribute_tensor, distributed_operator
from hyper_parallel.core.shard.ops.parallel_ops_register import scratch_registry
from hyper_parallel.verify import OpSpec, Sample, UsageError, check_layouts, infer_rule, tensor
from hyper_parallel.verify.checks.layouts.goldens import GoldenRunner
from hyper_parallel.verify.checks.layouts.inference import writing
from hyper_parallel.verify.checks.layouts.inference.reading import read_rule
from hyper_parallel.verify.checks.layouts.inference.search import Search
from hyper_parallel.verify.loading.goldens import spec_of_function
from tests.helpers import ROOT, S0, hp_verify, numbers, on_mesh

X = tensor("a b")
QUICK = {"meshes": ["2"], "effort": 0.05}
FILE = """
import torch
from hyper_parallel import factor_rule
from hyper_parallel.verify import OpSpec, Sample, tensor

def golden({parameters}):
    return {body}

OpSpec("mine", golden, {samples})
"""


def file_of(body="x.tanh() @ w", parameters="x, w", samples="[[(4, 6), (6, 8)]]"):
    return FILE.format(body=body, parameters=parameters, samples=samples)


def claims(golden, sample):
    """What the inferred rule lets one axis do for the sample, as the inputs' roles and the first output's."""
    rule = next(Search(OpSpec("mine", golden, [sample]), (), 0, GoldenRunner()).rules())
    case, trial = next((case, own) for case in rule.cases for own in case.trials if not own.distance)
    columns = read_rule(case.text.format(**trial.arguments), trial.facts.shapes)[1]
    return {(*inputs, outputs[0]) for inputs, outputs, _ in columns if "avg" not in inputs and "min" not in inputs}


@pytest.mark.parametrize(
    ("golden", "sample", "expected"),
    [
        (lambda x: x.softmax(-1), Sample(X), {(0, 0)}),
        (lambda x, dim: x.cumsum(dim), Sample(X, 0), {(1, 1), ("sum", "sum")}),
        (lambda x: (-x).exp().t(), Sample(X), {(0, 1), (1, 0), ("max", "min")}),
        (lambda x: x.sin().amax(1), Sample(X), {(0, 0), (1, "max")}),
        (lambda x: x.sin().mean(1), Sample(X), {(0, 0)}),
        (lambda x: x.nanmean(1), Sample(X), {(0, 0)}),
        (lambda x: x.sin().where(x.isfinite().all(), 0), Sample(X), set()),
        (torch.nn.functional.one_hot, Sample(tensor("8 9", "index", below=3)), set()),
        (lambda x: x.sin() + x.sin().sum(), Sample(X), set()),
        (lambda x: torch.where(x > 1e6, -x, x + 1e-300), Sample(X), {(0, 0), (1, 1)}),
        (lambda x: torch.bincount(x, minlength=9), Sample(tensor("n", "index", below=3)), set()),
        (
            lambda x, w, b: x.sin() @ w.sin() + b,
            Sample(X, tensor("b c"), tensor("c")),
            {(0, None, None, 0), (None, 1, 0, 1), (1, 0, "sum", "sum"), (None, None, "max", "max")},
        ),
    ],
)
def test_it_claims_all_that_is_true_and_nothing_else(golden, sample, expected):
    assert claims(golden, sample) == expected


def test_a_rule_follows_the_arguments_and_refuses_those_that_it_has_not_seen():
    def golden(x, mode="rows", parts=(1, 2)):
        return x.softmax(-1 if mode == "rows" else 0) * len(parts)

    spec = OpSpec("mine", golden, [Sample(X), Sample(X, mode="columns")])
    source = writing.own_layer([next(Search(spec, (), 0, GoldenRunner()).rules())])
    operator = distributed_operator("mine")(golden)

    def body(mesh):
        x = distribute_tensor(numbers(4, 2), mesh, [S0])
        assert torch.equal(operator(x).full_tensor(), golden(numbers(4, 2)))
        for mode, why in (("columns", "mine refuses"), ("other", "not established")):
            with pytest.raises(RefusalError, match=why):
                operator(x, mode)

    with scratch_registry():
        exec(source, {"__name__": "inferred"})
        on_mesh((2,), body)


def test_the_saved_file_passes_and_one_with_a_wrong_rule_is_shown_the_inferred_one(write, tmp_path):
    report = infer_rule(write(file_of()), output=tmp_path / "out.py", **QUICK)
    assert report.passed and report.inferred == (tmp_path / "out.py").read_text()
    assert check_layouts([tmp_path / "out.py"], meshes=["2x2"], effort=0.05).passed
    (finding,) = check_layouts(
        [write(file_of() + 'factor_rule("mine", "m k, k n -> m n; linear(0)")')], **QUICK
    ).findings
    assert '"a b+, b+ c -> a c; linear(1)"' in finding.details["inferred"]


def test_a_rule_that_replay_fails_is_not_given_out(write, tmp_path):
    kernel = file_of().replace('OpSpec("mine", golden, [[(4, 6), (6, 8)]])', "") + inspect.cleandoc("""
        from hyper_parallel import distributed_operator
        call = distributed_operator("mine")(lambda x, w: golden(x, w) + 1)
        OpSpec("mine", golden, [[(4, 6), (6, 8)]], call=call)
    """)
    report = infer_rule(write(kernel), output=tmp_path / "out.py", **QUICK)
    assert not (report.passed or report.inferred or (tmp_path / "out.py").exists())
    assert "hp-verify infer" in report.findings[0].reproduce and "factor_rule" in report.findings[0].picture


@pytest.mark.parametrize(("layer", "mark"), [("upstream", "(DistributedOp)"), ("torch", "register_sharding")])
@pytest.mark.parametrize("target", ["torch.cummax", None])
def test_it_writes_the_rule_for_another_layer(layer, mark, target, write):
    source = file_of("x.softmax(dim) * scale", "x, dim, scale=2.0", "[Sample(tensor('a b'), 1)]")
    report = infer_rule(target or write(source), layer=layer, **QUICK)
    assert report.passed and mark in report.inferred and "import factor_rule" not in report.inferred.split("def ")[0]


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("torch.rol", {}, "torch.roll"),
        ("torch.manual_seed", {}, "no arguments are known"),
        ("torch.roll", {"layer": "jax"}, "--for must be"),
        ("torch.roll", {"host": "torch"}, "goes with --for"),
        ("torch.nn.functional.softmin", {"layer": "torch"}, "decomposes|never be asked"),
        ("x = 1", {}, "declares no OpSpec"),
        (file_of() + 'factor_rule("mine", "m k, k n -> m n")', {}, "has a rule for each spec"),
        (file_of("x @ w + torch.rand(())"), {}, "random numbers"),
        (file_of("1 / 0"), {}, "works on none of its samples.*division by zero"),
        (ROOT / "examples/ring_kernel.py", {}, "kernel or an operator file"),
    ],
)
def test_what_it_cannot_establish_is_an_error_that_says_why(target, options, cause, write):
    is_source = isinstance(target, str) and not target.startswith("torch.")
    with pytest.raises(UsageError, match=cause):
        infer_rule(write(target) if is_source else target, **options, **QUICK)


def test_it_never_overwrites_its_target(write):
    path = write(file_of())
    with pytest.raises(UsageError, match="would overwrite"):
        infer_rule(path, output=path)
    assert path.read_text() == file_of()


def test_the_command_prints_only_the_rule_file_on_stdout():
    done = hp_verify("infer", "examples/no_rule_yet.py", "--mesh", "2", "--effort", "0.05")
    assert done.returncode == 0 and "PASSED" in done.stderr
    assert compile(done.stdout, "rule.py", "exec") and '@factor_rule("gated_mix")' in done.stdout


@pytest.mark.parametrize("name", ["roll", "cat", "addmv", "isin", "log"])
def test_rules_for_torchs_functions_hold_on_other_ranks_and_values(name, tmp_path):
    assert infer_rule(f"torch.{name}", output=tmp_path / "rule.py", **QUICK).passed
    assert check_layouts([tmp_path / "rule.py"], meshes=["5"], effort=0.03, seed=1).passed


def test_a_guard_lets_in_no_numbers_of_dimensions_that_were_only_right_apart():
    namespace = {"factor_rule": lambda name: lambda function: function}
    exec(writing.short_form(next(Search(spec_of_function("torch.kron"), (), 0, GoldenRunner()).rules())), namespace)
    accepted = 0
    for counts in itertools.product(range(5), repeat=2):
        operands = [torch.ones([2] * count) for count in counts]
        with contextlib.suppress(ValueError):
            (claimed,), _ = read_rule(namespace["kron_rule"](*operands), [each.shape for each in operands])
            assert all(size in (None, own) for size, own in zip(claimed, torch.kron(*operands).shape)), counts
            accepted += 1
    assert accepted > 10


def test_a_rule_for_upstream_passes_with_the_default_options_which_owe_its_branches():
    report, names = infer_rule("torch.cummax", layer="upstream"), {"__name__": "inferred"}
    assert report.passed
    exec(report.inferred, names)
    rule = names["CummaxDistributedOp"]("cummax")
    for extra_args, why in [([torch.ones(2), 0, [None]], "must be a DTensor"), ([0, [(), None]], "no dimensions")]:
        with pytest.raises(ValueError, match=why):  # under the older protocol
            rule.infer_layout([None, None], extra_args)


def test_an_in_place_operator_with_an_ordinary_name_is_told_to_guard_its_target(write):
    spec = """
from hyper_parallel.verify import OpSpec, Sample, tensor
OpSpec("update", lambda total, x: total.add_(x), [Sample(tensor("m n"), tensor("m n"))], in_place=True)
"""
    assert "; writes(0)" in infer_rule(write(spec), meshes=["2"], effort=0.2).inferred
    unguarded = write(
        f'{spec}from hyper_parallel import factor_rule\nfactor_rule("update", "m n, m n -> m n")', "rule.py"
    )
    details = check_layouts([unguarded], meshes=["2"], effort=0.2).findings[0].details
    assert "add writes(0)" in details["fix"] and "; writes(0)" in details["inferred"]
