"""A document is read whole, in every mode, or it is not passed."""

import pytest

from hyper_parallel.verify.checks.case_documents.check import check_document
from hyper_parallel.verify.checks.options import Options
from hyper_parallel.verify.ranks import ForkServer

TABLES = (
    "```python\nSUPPORTED_DTYPES = [torch.float16, torch.float32]\nTEST_SHAPES = [(4, 8), (3, 5), (2, 9)]\n{}\n```\n\n"
)
TOTAL = "| Kind | Shapes | Total cases |\n|---|---|---|\n| Usual | 3 | 6 |\n| **Total** | 3 | **{}** |\n"
ADAPTER = """
import torch
def make_inputs(row, dtype, modes):
    return torch.randn(8).to(dtype), str((row, *modes.values()))
def reference(x, words):
    return x + 1
def call(x, words):
    return x + 1 + ({wrong!r} in words)
"""


@pytest.fixture
def check(tmp_path, write):
    def check(text, wrong=None, **options):
        (path := tmp_path / "op-test-cases.md").write_text(text, encoding="utf-8")
        given = {"adapter": write(ADAPTER.format(wrong=wrong))} if wrong else {"call": "x.neg()", "reference": "-x"}
        return check_document(path, Options(**given | options), ForkServer.shared())

    return check


def own(result):
    return [case for case in result.cases if case.origin == "document"]


@pytest.mark.parametrize("total", [TOTAL, "共 {} 个用例。", "Total: {} cases.", "总用例数：(3 + 4) × 2 = {}"])  # noqa: RUF001
def test_fewer_cases_than_the_total_are_incomplete_with_both_numbers(check, total):
    (finding,) = check(TABLES.format("") + total.format(14)).findings
    assert finding.kind == "not-checked" and "counts 14" in finding.message and "6 were read" in finding.message
    assert check(TABLES.format("") + total.format(6), dtypes=["fp16"]).passed


@pytest.mark.parametrize("heading", ["## Stress", "## 补充", "## Notes"])
def test_a_table_of_shapes_is_read_under_any_heading(check, heading):
    result = check(f"{TABLES.format('')}{heading}\n\n| Name | Shape |\n|---|---|\n| long | 1,4099 |\n| again | 4,8 |\n")
    assert result.passed and [case.shape for case in own(result)[6::2]] == [(1, 4099), (4, 8)]


@pytest.mark.parametrize(
    ("code", "prose", "count", "last"),
    [
        ("GATE_MODES = ['none', 'zero', 'random']", "", 18, "random"),
        ("", "`LAYOUTS = [(False, False), (True, False)]`\n\n", 12, "(True, False)"),
        ("KEEP = [True, False]\nDIMS = [0, -1]\nSEEDS = [1, 2, 3]", TOTAL.format(24), 24, "False, -1"),
        ("BOUNDARY_VALUES = ['absent', 'zero']", TOTAL.format(12), 12, "zero"),
        ("", "| Mode | Meaning |\n|---|---|\n| up | a |\n| down | b |\n\n" + TOTAL.format(12), 12, "down"),
    ],
)
def test_shapes_run_in_every_mode_and_the_adapter_gets_it(check, code, prose, count, last):
    text = TABLES.format(code) + prose
    result = check(text, wrong="never")
    assert result.passed and len(own(result)) == count
    assert [finding.kind for finding in check(text, wrong=last).findings] == ["mismatch"]
    assert {finding.kind for finding in check(text).findings} == {"not-checked"}


def test_a_tables_other_columns_go_to_the_adapter(check):
    text = TABLES.format("") + "| Pattern | Shape | Input |\n|---|---|---|\n| ties | 1,17 | equal columns |\n"
    assert not check(text).passed and check(text, wrong="never").passed and not check(text, wrong="equal col").passed


@pytest.mark.parametrize(
    ("expected", "message", "passes"),
    [
        ("ACLNN_ERR_PARAM_INVALID", "device lost", False),
        ("ACLNN_ERR_PARAM_INVALID", "x must be 2-D", False),
        ("ACLNN_ERR_PARAM_INVALID", "call aclnnOp failed, error code is 161002", True),
        ("ACLNN_ERR_PARAM_INVALID", "ACLNN_ERR_PARAM_INVALID: x", True),
        ("RuntimeError", "device lost", False),
        ("must fail", "NPU out of memory", False),
        ("RuntimeError", "x must be 2-D", True),
    ],
)
def test_only_the_error_that_a_row_names_satisfies_it(check, write, expected, message, passes):
    adapter = write(f"def call(x):\n    if x.ndim == 1: raise RuntimeError({message!r})\n    return -x\n")
    text = TABLES.format(f"GENERAL_SHAPES = [('bad', 'a vector', (7,), {expected!r})]")
    assert check(text, adapter=adapter, call=None, cases=["general-*"]).passed == passes


def test_a_call_that_is_more_exact_than_its_reference_is_told_so_with_an_option_that_helps(check):
    text = TABLES.format("GENERAL_SHAPES = [(64, 300)]\nINPUT_LOW = 1\nINPUT_HIGH = 2")
    options = {"call": "x.double().sum(-1).to(dtype)", "reference": "sum(x.unbind(-1))", "cases": ["general-1-float16"]}
    (finding,) = check(text, **options).findings
    assert "more exact than the reference" in finding.message and "--standard l2" in finding.message
    assert check(text, **options, standard="l2").passed
    (finding,) = check(text, **options | {"call": options["reference"], "reference": options["call"]}).findings
    assert "more exact" not in finding.message
