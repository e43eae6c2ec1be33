"""What a kernel's check owes, which refusals excuse a case, and how each failing case is told to known findings."""

import pytest

from hyper_parallel.verify import UsageError, accept_known, bench, check_precision, write_known
from tests.corpus import family_kernels as family
from tests.corpus.kernel_parts import BACKWARD, GATHER, REDUCE, source

pytestmark = pytest.mark.usefixtures("warm_server")

ONE_SHAPE = "SHAPES = [(2, 8, 8)]\n"
SEGFAULT = "os.kill(os.getpid(), signal.SIGSEGV)"
AGAIN = "again, ctx.used = hasattr(ctx, 'used'), True\n        if again: "
TWICE = ["fused/backward", "backward-twice"]
LINEAR = "import os, signal" + family.HEADER + family.LINEAR


def run(write, text, **options):
    return check_precision([write(text)], **{"num_cards": 2, "dtypes": "bf16", **options})


def not_owed(report):
    return "\n".join(group["reason"] for group in report.precision[0].account.to_dict()["not_owed"])


def linear(forward="pass", backward="pass"):
    text = LINEAR.replace("    return Fused", f"    {forward}\n    return Fused")
    return text.replace("        rows, wide", f"        {backward}\n        rows, wide")


def forward_only(line, top=""):
    return top + family.HEADER + family.SCATTER.replace("    product =", f"    {line}\n    product =")


def with_gradients(line):
    return source(GATHER, before=f"if x1.requires_grad: {line}")


OUT = "torch.mm(x1, x2, out=x1.new_empty(len(x1), x2.shape[1]))"
WRAPPED = "try: [][0]\n        except IndexError as error: raise RuntimeError('failed') from error"
ALONE, GRADIENTS = ["computation/small"], ["fused/backward"]

#: The file, its cases, and the declaration that the fix names.
ACCIDENTS = {
    "a signal in a second backward": (source(BACKWARD, before=AGAIN + SEGFAULT), TWICE, "BACKWARD = False"),
    "freed rows in a second backward": (source(BACKWARD, between="del ctx.rows"), TWICE, "raise before a second"),
    "a raise after a second backward communicates": (source(BACKWARD, between=AGAIN + "raise OSError"), TWICE, "raise"),
    "a raise that passes on an accident": (source(BACKWARD, before=WRAPPED), GRADIENTS, "BACKWARD = False"),
    "a signal with gradients": (with_gradients(SEGFAULT), GRADIENTS, "BACKWARD = False"),
    "an exit with gradients": (with_gradients("raise SystemExit"), GRADIENTS, "BACKWARD = False"),
    "an error inside torch with gradients": (with_gradients("dist.get_global_rank(group.size, 0)"), GRADIENTS, "BACKW"),
    "one rank refuses gradients": (with_gradients("assert rank"), GRADIENTS, "BACKWARD = False"),
    "a backward refuses tails": (source(BACKWARD, before="assert rows.shape[1] % 16 == 0"), GRADIENTS, "MULTIPLE_OF"),
    "autograd rejects a kernel with a backward": (
        source(BACKWARD).replace("    return Fused", f"    {OUT}\n    return Fused"),
        GRADIENTS,
        "BACKWARD = False",
    ),
    "a declared backward is refused": (with_gradients("raise ValueError") + "BACKWARD = True", GRADIENTS, "BACKWARD"),
    "an IndexError on one rank": (source(GATHER, between="parts[1]"), ALONE, "ONE_RANK = False"),
    "the job's rank in a group of one": (source(GATHER, between="parts[dist.get_rank()]"), ALONE, "SUBGROUPS = False"),
    "a dtype is refused": (source(GATHER, before="assert x1.dtype == torch.float32"), ALONE, "DTYPES"),
    "a linear layer's second backward": (linear(backward=AGAIN + SEGFAULT), TWICE, "BACKWARD = False"),
    "a linear layer's NameError with gradients": (linear("x1.requires_grad and oops"), GRADIENTS, "BACKWARD = False"),
    "a linear layer on one rank": (forward_only("1 / (group.size() - 1)"), ALONE, "ONE_RANK = False"),
    "a linear layer refuses its ranks": (forward_only("assert group.size() == 8"), ["fused/small"], "WORLD_SIZES"),
}


@pytest.mark.parametrize("name", ACCIDENTS)
def test_an_accident_is_a_finding_that_names_its_declaration(write, name):
    text, cases, declaration = ACCIDENTS[name]
    (finding,) = run(write, text, cases=cases).findings
    assert finding.kind == "crash" and declaration in finding.details["fix"]
    assert [case.rpartition("/")[2] for case in finding.failing] == [cases[-1].rpartition("/")[2]]
    assert finding.reproduce.endswith(cases[-1])


#: The file, its cases beside a plain one, and what the pass says.
REFUSALS = {
    "a second backward": (source(BACKWARD, before=AGAIN + "raise RuntimeError('once')"), TWICE, "RuntimeError: once"),
    "gradients": (with_gradients("raise ValueError('inference')"), ["backward"], "require grad: ValueError: inference"),
    "any backward": (source(BACKWARD, before="raise RuntimeError('later')"), ["backward"], "not implemented"),
    "autograd, after it has communicated": (source(GATHER, after=OUT), ["backward"], "automatic differentiation"),
    "autograd, on one rank only": (source(GATHER, before="rank or x1.float().numpy()"), GRADIENTS, "requires grad"),
    "a linear layer's second backward": (linear(backward=AGAIN + "assert False"), TWICE, "backward twice"),
    "a linear layer's one rank, as it loads": (
        "import torch\nassert torch.distributed.get_world_size() > 1, 'peers'"
        + forward_only("pass")
        + "SUBGROUPS = False",
        ALONE,
        "one rank: AssertionError: peers",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_excuses_an_unusual_call_and_the_pass_lists_it(write, name):
    text, cases, words = REFUSALS[name]
    report = run(write, text, cases=["fused/small", *cases])
    assert report.passed and words in not_owed(report)


def test_a_helper_may_refuse_too(write):
    write("def need_peers(size):\n    raise ValueError('peers')", "kernel_guards.py")
    text = source(GATHER, top="from kernel_guards import need_peers", before="size > 1 or need_peers(size)")
    assert run(write, text, cases=["small"]).passed


def test_a_hang_on_one_rank_is_a_finding(write):
    (finding,) = run(write, source(GATHER, before="time.sleep(600 * (size == 1))"), cases=ALONE, timeout=2).findings
    assert finding.kind == "hang" and "ONE_RANK = False" in finding.details["fix"]


@pytest.mark.parametrize(
    "lines",
    [
        {"before": "size == 3 and oops"},
        {"after": "assert size != 3"},
        {"top": "dist.get_world_size() == 3 and oops"},
    ],
    ids=["NameError", "after it has communicated", "as it loads"],
)
def test_a_crash_on_three_ranks_is_a_finding_by_default(write, lines):
    (finding,) = run(write, source(GATHER, **lines) + ONE_SHAPE, num_cards=()).findings
    assert finding.kind == "crash" and "WORLD_SIZES" in finding.details["fix"]
    assert all(case.startswith("--num-cards=3 ") for case in finding.failing)


def test_three_ranks_may_be_refused_as_the_file_loads(write):
    report = run(write, source(GATHER, top=ONE_SHAPE + "assert dist.get_world_size() != 3, 'even'"), num_cards=())
    assert report.passed and "refuses 3 ranks: AssertionError: even" in not_owed(report)


@pytest.mark.parametrize(("ranks", "dtypes"), [("size == 3", ["fp16", "bf16"]), ("size > 0", ["bf16", "fp16"])])
def test_a_refusal_of_one_dtype_hides_no_other_on_three_ranks(write, ranks, dtypes):
    before = f"assert not ({ranks} and x1.dtype == torch.float16)"
    text = source(GATHER, top=ONE_SHAPE + "ONE_RANK = BACKWARD = False", before=before, after="out += size == 3")
    report = run(write, text, num_cards=(), dtypes=dtypes)
    assert "mismatch" in [each.kind for each in report.findings]
    assert ("refuses 3 ranks" in not_owed(report)) == (ranks == "size == 3")


def test_a_finding_on_fewer_ranks_does_not_hide_three(write):
    text = source(GATHER, top=ONE_SHAPE + "BACKWARD = False", after="x2.add_(size == 2); out += size == 3")
    findings = run(write, text, num_cards=()).findings
    assert {(each.kind, min(each.failing).split()[0]) for each in findings} >= {
        ("input-modified", "--num-cards=2"),
        ("mismatch", "--num-cards=3"),
    }


@pytest.mark.parametrize("declared", ["[3, 64]", "[2 + 1, 64]"], ids=["written out", "computed"])
def test_the_declared_sizes_run_and_no_others_are_owed(write, declared):
    text = source(GATHER, top=f"WORLD_SIZES = {declared}", before="{3: 'table'}[size]")
    report = run(write, text, num_cards=(), cases=["small", "sub-groups"])
    assert report.passed and report.precision[0].account.cases("passed") == [
        f"--num-cards=3 --dtype=bf16 --case={layer}/small" for layer in ("communication", "fused")
    ]
    assert "more ranks than the machine has cards" in not_owed(report) and "WORLD_SIZES = [3, 64]" in not_owed(report)


def test_a_declared_size_is_an_ordinary_call_and_one_rank_still_tells_the_blame(write):
    top = "WORLD_SIZES = [3]\nassert dist.get_world_size() != 2"
    (finding,) = run(write, source(GATHER, top=top, before="assert size != 3"), num_cards=(), cases=["small"]).findings
    assert finding.kind == "crash"
    (finding,) = run(write, source(GATHER, top=top, after="out += 1"), num_cards=(), cases=["small"]).findings
    assert finding.blame == "computation"


@pytest.mark.parametrize(
    ("top", "options", "words"),
    [
        ("WORLD_SIZES = [4, 8]", {}, "cannot be checked on 2 ranks"),
        ("WORLD_SIZES = [64]", {"num_cards": ()}, "at most 8 can run here"),
        ("WORLD_SIZES = []", {}, "must list numbers of ranks"),
        ("WORLD_SIZES = [2, True]", {}, "must list numbers of ranks"),
        ("WORLD_SIZE = [2, 4]", {}, r"write WORLD_SIZES = \[2, 4\]"),
    ],
)
def test_sizes_that_cannot_be_checked_are_bad_input(write, top, options, words):
    with pytest.raises(UsageError, match=words):
        run(write, source(GATHER, top=top), **options)


def test_bench_takes_a_declared_size(write):
    path = write(source(GATHER, top="WORLD_SIZES = [3]\nWORLD_SIZE = dist.get_world_size()", before="assert size == 3"))
    assert bench(path, correctness_only=True, shapes=["2x8x8"]).passed
    with pytest.raises(UsageError, match="cannot be checked on 2 ranks"):
        bench(path, correctness_only=True, num_cards=2)


def test_a_known_crash_hides_no_other_dtype(write, tmp_path):
    known, before = tmp_path / "known.json", "assert x1.dtype != torch.float16"
    options = {"dtypes": ["fp16", "bf16"], "cases": [f"fused/{case}" for case in ("aligned", "small", "tails")]}
    report = write_known(run(write, source(REDUCE, before=before), **options), known)
    assert report.passed and len(report.precision[0].account.cases("passed")) == 3
    report = accept_known(run(write, source(REDUCE, before=before, between="parts = [x1]"), **options), known)
    assert [each.kind for each in report.new_findings] == ["mismatch"]


def test_every_case_runs_after_hangs_that_may_be_known(write):
    text = source(GATHER, before="if rank == 1 and len(x2) != 139: time.sleep(600)")
    cases = [f"fused/{case}" for case in ("aligned", "small", "tails", "tail-m")]
    account = run(write, text, cases=cases, timeout=4, recheck={}).precision[0].account
    assert [entry.status for name, entry in account.entries.items() if " " in name] == [
        "failed",
        "failed",
        "passed",
        "failed",
    ]


def linear_with(old, new):
    return family.HEADER + family.SCATTER.replace(old, new)


@pytest.mark.parametrize(
    ("case", "one", "other"),
    [
        ("tails", source(REDUCE, after="out = (out * 1.03).round()"), source(REDUCE, between="parts = [x1]")),
        ("small", source(REDUCE, before="assert size < 2"), source(REDUCE, before="assert len(x1) > 1")),
        (
            "backward",
            source(BACKWARD, before="rows = rows * 2"),
            source(BACKWARD, before="rows = rows * 2", between="total = local"),
        ),
        (
            "long-k",
            linear_with("x1.float() @ x2.float()", family.CHUNKED_SUM),
            linear_with("collectives.reduce_scatter(product, group, 1)", "product.chunk(2, 1)[0]"),
        ),
    ],
    ids=["rounding, then no sum", "two asserts", "a second gradient", "a linear layer"],
)
def test_another_fault_fails_the_same_case_in_another_way(write, case, one, other):
    def ways(text):
        (finding,) = run(write, "ONE_RANK = False\n" + text, cases=[f"fused/{case}"]).findings
        return finding.failing

    before, after = ways(one), ways(other)
    assert before.keys() == after.keys() and before != after and before == ways("\n\n" + one)
