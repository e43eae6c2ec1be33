"""Rules as strings: what each mark and clause means, and where a mistake is shown."""

import pytest
import torch

from hyper_parallel import Partial, RefusalError, distribute_tensor, distributed_operator, factor_rule
from hyper_parallel.core.shard.ops.factors.patterns import PatternError
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op, scratch_registry
from hyper_parallel.verify import UsageError, check_layouts, run_on_ranks
from hyper_parallel.verify.loading.declarations import declarations_of
from tests.helpers import ROOT, S0, S1, R, mesh_of

FILE = """
import torch
from hyper_parallel import factor_rule
from hyper_parallel.verify import OpSpec
factor_rule("mine", {rule!r})
OpSpec("mine", {golden}, {shapes})
"""
MATMUL = "lambda x, w: x @ w", [[(4, 6), (6, 8)], [(2, 4, 6), (6, 8)]]
AFFINE = "lambda x, w, b=None: x @ w + (0 if b is None else b)", [[(4, 6), (6, 8), (8,)], [(4, 6), (6, 8)]]


@pytest.mark.parametrize(
    ("right", "wrong", "golden", "shapes"),
    [
        ("... m k, k n -> ... m n; linear(0); linear(1)", "... m k, k n -> ... m n; linear(0, 1)", *MATMUL),
        ("m k, k n, [n] -> m n; added(2)", "m k, k n, [n] -> m n", *AFFINE),
        ("m n^ -> m n", "m n -> m n", "lambda x: x.softmax(-1)", [[(4, 6)]]),
        ("... -> ...; whole(0)", "... -> ...; whole(1)", "lambda x: x.cumsum(0)", [[(4, 6)]]),
        ("m n+ -> m 1", "m n+ -> m 1; reduce(max)", "lambda x: x.sum(-1, keepdim=True)", [[(4, 6)]]),
        ("m n -> m; rising(0)", "m n -> m; falling(0)", "lambda x: x[:, 0].detach() * 2", [[(4, 6)]]),
        ("m+ n -> m n, n", "m+ n -> m n, n; reduce(max)", "lambda x: (x.sin(), x.cos().sum(0))", [[(4, 6)]]),
        ("m _ -> m _", "_ n -> _ n", "lambda x: x[:, 1:]", [[(4, 6)]]),
        ("... -> ...; resizes(-1)", "... -> ...; resizes(0)", "lambda x: x.diff()", [[(4, 6)]]),
        ("... -> ...; drops((0, 2))", "... -> ...; drops(1, 2)", "lambda x: x.mean((0, 2))", [[(4, 6, 2)]]),
        ("... -> ...; drops(None); reduce(sum)", "... -> ...; drops(None); reduce(max)", "torch.sum", [[(4, 6)]]),
        ("m _ -> m; nonempty", "m _ -> m", "lambda x: x.view(len(x), -1).sum(1)", [[(4, 6)]]),
        ("m n -> n m; moves(0)", "m n -> m n", "lambda x: x.t()", [[(4, 6)]]),
    ],
)
def test_each_mark_is_right_where_it_belongs_and_caught_elsewhere(right, wrong, golden, shapes, write):
    verdicts = [
        check_layouts([write(FILE.format(rule=rule, golden=golden, shapes=shapes))], meshes=["2"], effort=0.1).verdict
        for rule in (right, wrong)
    ]
    assert verdicts == ["PASSED", "FAILED"]


@pytest.mark.parametrize(
    ("marked", "problem"),
    [
        ("m k, k n@", "one ->"),
        ("m -> m @-> m", "one ->"),
        ("m @k! -> m", "a dimension is"),
        ("n @n -> n", r"mark it n\^"),
        ("m k -> m @n", "no input"),
        ("m, [n] -> @n", "always given"),
        ("m k+ -> m @k", "is reduced"),
        ("[m],@ n -> n", "come last"),
        ("m -> m; @lineer(0)", "is no clause"),
        ("m -> m; linear(@1)", "takes 0"),
        ("m -> m; whole(0, @m)", "by number"),
        ("m, m -> m; rising(0, @1)", "only one"),
    ],
)
def test_a_mistake_is_pointed_at(marked, problem):
    with pytest.raises(PatternError, match=problem) as caught:
        factor_rule("mine", marked.replace("@", ""))
    assert str(caught.value).splitlines()[-1].index("^") == 4 + marked.index("@")


def test_a_users_rule_takes_the_short_path_and_refuses_what_it_does_not_describe():
    product = distributed_operator("product")(lambda x, w: x @ w)

    def program():
        mesh = mesh_of(2)
        x, w, flat = (
            distribute_tensor(torch.ones(shape), mesh, [at]) for shape, at in (((4, 2), S1), ((2, 2), S0), ((4,), R))
        )
        assert list(product(x, w=w).placements) == [Partial()]
        for call, why in (((flat, w), "1 dimensions"), ((w, x), "shapes|length"), ((x, w, w), "for 2 tensors")):
            with pytest.raises(RefusalError, match=why):
                product(*call)
        with pytest.raises(RefusalError, match="by position"):
            product(w=w, x=x)

    with scratch_registry():
        factor_rule("product", "m k, k 2 -> m 2")
        assert get_distributed_op("product")._is_pure
        run_on_ranks(program, 2)
    with pytest.raises(TypeError, match="name first"):
        factor_rule("m -> m")


def test_the_examples_pass_and_the_gate_sees_their_rules():
    path = ROOT / "examples" / "short_rules.py"
    report = check_layouts([path], meshes=["2"], effort=0.1)
    names = {"rotary", "grouped_attention", "token_loss"}
    assert report.passed and {check.op for check in report.layouts} == names
    assert {each.operator for each in declarations_of(path).registrations if each.is_own_class} == names


def test_a_files_mistake_keeps_its_lines(write):
    with pytest.raises(UsageError, match=r"line 5: 'linaer.0.' is no clause") as caught:
        check_layouts([write(FILE.format(rule="m -> m; linaer(0)", golden="abs", shapes=[[(4,)]]))])
    *_, text, caret = str(caught.value).splitlines()
    assert text[caret.index("^") :] == "linaer(0)"


WITH_A_KERNEL = """
import torch
import torch.nn.functional as F
from hyper_parallel import collectives, factor_rule
from hyper_parallel.verify import OpSpec

def joined(site, x):
    for group in site.groups(["v"]):
        x = collectives.all_reduce(x, group)
    return x

def golden(x, idx=0):
    return {golden}

@factor_rule("mine")
def rule(x, idx=0):
    width = x.shape[-1]

    def kernel(site, x):
        start = site.start("v")
        x = joined(site, F.pad(x, (start, width - start - x.shape[-1])))
        return {kernel}

    return "n v+ -> n _; reduce(max)", kernel

OpSpec("mine", golden, [[(4, 6)]], differentiable=False)
"""
ARGMAX, TOPK = "x.argmax(-1, True)", "x.topk(min(2, x.shape[-1])).indices"


@pytest.mark.parametrize(
    ("golden", "kernel", "verdict"),
    [
        (ARGMAX, ARGMAX, "PASSED"),
        (ARGMAX, "((x == x.amax(-1, True)) * torch.arange(width)).sum(-1, True)", "FAILED"),
        (TOPK, "width - 1 - " + TOPK.replace("x.topk", "x.flip(-1).topk"), "PASSED"),
        ("x[:, [idx]]", "x[:, [idx]]", "PASSED"),
        ("x[:, [idx]]", "(x * (torch.arange(width) == idx)).sum(-1, True)", "FAILED"),
    ],
)
def test_ties_count_where_their_order_is_promised_and_an_index_may_be_negative(golden, kernel, verdict, write):
    path = write(WITH_A_KERNEL.format(golden=golden, kernel=kernel))
    assert check_layouts([path], meshes=["2"]).verdict == verdict
