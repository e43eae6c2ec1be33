"""Case documents run on a real rank: right operators pass, wrong ones fail, and the rest is not run."""

import textwrap

import pytest

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.checks.case_documents.check import DocumentRun, check_document
from hyper_parallel.verify.checks.options import Options
from hyper_parallel.verify.checks.run import StopRule
from hyper_parallel.verify.ranks import AdaptiveTimeout, ForkServer
from tests.st.operator_files import HANG_SECONDS

EXP = "torch.exp(x.double()).to(dtype)"
OWN = "[!a]*"  # all but the added cases


@pytest.fixture
def check(tmp_path, write):
    def check(tables=None, adapter=None, **options):
        path = tmp_path / "op-test-cases.md"
        if tables is not None:
            path.write_text(f"```python\nSUPPORTED_DTYPES = [torch.float32]\n{textwrap.dedent(tables).strip()}\n```\n")
        if adapter is not None:
            options["adapter"] = write("import os, signal, time, torch\n" + textwrap.dedent(adapter))
        return check_document(path, Options(**options), ForkServer.shared())

    return check


def statuses(result):
    return " ".join(case.status for case in result.cases)


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        ("((x.float() - 1).sqrt() * (x.float() + 1).sqrt() + x).log().to(dtype)", "x.double().acosh()"),
        ("x.float().flip(-1).cumsum(-1).flip(-1).to(dtype)", "x.double().flip(-1).cumsum(-1).flip(-1).to(dtype)"),
        ("(x.float() * (1 + torch.erf(x.float() * 0.5**0.5)) / 2).to(dtype)", "F.gelu(x.double()).to(dtype)"),
        ("x.mT.contiguous()", "x.transpose(-2, -1)"),
    ],
    ids=["narrow domain", "sums that cancel", "a tail near zero", "no vectors"],
)
def test_a_right_operator_passes_its_self_designed_cases(check, call, reference):
    result = check(call=call, reference=reference)
    assert result.passed, result.key_findings
    assert len(result.cases) >= 30
    assert {case.origin for case in result.cases} == {"self-designed"}
    assert all(case.compared and case.mare is not None for case in result.cases)


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        ("x.clone()", "x.abs()"),
        ("x.relu()", "F.relu6(x)"),
        ("x * 0 + float('nan')", "x.acosh()"),
        ("x.exp() * (x > -6)", EXP),
        ("x.half().exp().to(dtype)", EXP),
        ("x.exp().half()", "x.exp()"),
        ("x.exp().double()", EXP),
        ("x.exp()[None]", EXP),
        ("x.zero_()", "x"),
        ("torch.empty_like(x)", "x.clone()"),
        ("x.exp(), x + 1", "x.exp(), x"),
        ("x.exp()", "x.exp(), x"),
        ("None", EXP),
        ("torch.fft.fft(x).conj().resolve_conj()", "torch.fft.fft(x)"),
        ("x.sum().item() + 1", "x.numpy().sum().item()"),
    ],
)
def test_a_wrong_operator_fails(check, call, reference):
    result = check("TEST_SHAPES = [(8, 128)]", call=call, reference=reference, cases=OWN)
    assert (statuses(result), [finding.kind for finding in result.findings]) == ("failed", ["mismatch"])


def test_the_figures_are_the_standards_and_one_wrong_element_fails(check):
    tables = "BOUNDARY_VALUES = [('two', 2.0), ('four', 4.0)]"
    result = check(tables, call="torch.cat([x[:-1], x[-1:] + 2**-8])", reference="x", cases=OWN)
    two, four = result.cases
    assert (two.status, four.status) == ("failed", "passed")  # MARE is 16 T and 8 T
    assert (two.mare, two.mere) == pytest.approx((2**-9, 2**-19), rel=1e-6)
    assert (two.max_abs_error, two.mean_abs_error, two.shape) == (2**-8, 2**-18, (1024,))
    assert "Boundary values: 1 of 2 fail, at two." in result.key_findings


def test_a_short_document_is_filled_up_and_the_added_cases_find_a_tail(check):
    call = "torch.cat([x[: len(x) // 8 * 8].exp(), x[len(x) // 8 * 8 :]])"
    result = check("TEST_SHAPES = [('1D', 'aligned', (64,))]", call=call, reference=EXP)
    assert [case.origin for case in result.cases] == ["document"] + ["added"] * 29
    assert "has 1 cases, fewer than 30" in result.warnings[0]
    assert result.cases[0].passed
    assert result.findings[0].details["case"].startswith("added-")


def test_an_added_shape_that_the_operator_refuses_is_no_fault(check):
    tables = "TEST_SHAPES = [(8, 4)]\nBOUNDARY_VALUES = [('one', 1)]"
    assert check(tables, call="x.view(8, 4).exp()", reference=EXP).passed


def test_a_case_has_the_same_inputs_alone_and_others_with_another_seed(check):
    options = {"tables": "TEST_SHAPES = [(9,), (65,)]", "call": "x + 1", "reference": "x"}
    whole = check(**options, cases=OWN).cases[1]
    assert check(**options, cases=whole.id).cases == [whole]
    assert check(**options, cases=whole.id, seed=1).cases[0].mere != whole.mere
    with pytest.raises(UsageError, match="no case is named 'shape-3-float32'"):
        check(**options, cases="shape-3-float32")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"call": "torch.ops.npu.exp(x)"}, "run on an NPU"),
        ({"call": "x.npu().exp()"}, "needs an NPU"),
        ({"call": "x.exp()", "device": "npu"}, "no npu can be used"),
        ({"call": None, "adapter": "import absent_npu_package"}, "absent_npu_package"),
        ({"call": "torch.expp(x)"}, "no attribute 'expp'"),
        ({"reference": "x.view(3)"}, "the reference raised RuntimeError"),
        ({"reference": "os._exit(3)"}, "the reference or make_inputs did not end well"),
        ({"reference": "x.acosh()", "call": "x / 0 * 0", "input_range": "0,0.9"}, "NaN or infinite throughout"),
        ({"reference": "x[:0]", "call": "x[:0] + 1"}, "nothing to compare"),
        ({"reference": "None", "call": "print()"}, "nothing to compare"),
        ({"input_range": "0,1e6", "dtypes": "fp16"}, "float16 cannot hold the range"),
        ({"input_range": "0.2,0.8", "dtypes": "int32"}, "int32 cannot hold the range"),
        ({"reference": "str(x)"}, "the result is a str, not a tensor"),
        ({"call": "absent_module.exp(x)"}, "uses absent_module, which nothing defines"),
        ({"adapter": "def make_inputs(row, dtype): pass"}, "make_inputs returned no inputs"),
    ],
)
def test_what_cannot_be_judged_is_not_run(check, options, told):
    result = check("TEST_SHAPES = [(4,)]", **{"call": "x.exp()", "reference": EXP, "cases": OWN, **options})
    assert (statuses(result), result.verdict) == ("not-run", "INCOMPLETE")
    assert told in result.unfinished


def test_rows_that_cannot_run_leave_the_others_checked_but_the_run_unfinished(check):
    tables = """
        TEST_SHAPES = [
            ("huge", "more than any memory", (1 << 20, 1 << 20, 1 << 20)),
            ("more", "with a mode", (4,), "mode"),
            ("unknown", "a name", (BATCH, 4)),
            ("empty", "no element", (0, 4)),
            ("scalar", "no dimension", ()),
        ]
        BOUNDARY_VALUES = [("over float32", 1e60), ("in words", "all zero"), ("infinite", float("inf"))]
    """
    result = check(tables, call="x.exp()", reference=EXP, cases=OWN)
    assert statuses(result) == "not-run not-run not-run passed passed not-run not-run passed"
    reasons = {case.line: case.reason for case in result.cases}
    assert ["too large" in reasons[4], "make_inputs" in reasons[5], "BATCH" in reasons[6]] == [True] * 3
    assert not result.passed
    assert "5 of 8 cases were not run" in result.unfinished


def test_an_adapter_gets_each_row_as_written_and_the_document_gives_the_rest(check):
    tables = """
        TEST_SHAPES = [("flat", 3, 5, True), ("parameters", (100_000, 100_000, 100_000)), ("huge", 1 << 22, 1 << 22, 0)]
        BOUNDARY_VALUES = [
            {"desc": "wrong", "k": 3}, ("refused", {"k": -1}, "ValueError"), ("must fail", {"k": 1}), "in words",
        ]
        def op_ref(left, right, k=1):
            return {"sum": left + right * k, "count": (left > 0).sum(), "none": None}
        # NPU call
        checked = math.sqrt(k)
        count = (inputs[1] != 0).sum().int() * int(checked > 0)
        out = {"sum": left.add_(right * min(k, 2)), "count": count, "none": None}
    """
    adapter = """
        def make_inputs(row, dtype):
            assert not isinstance(row, str), "no such row"
            options = row if isinstance(row, dict) else row[1] if isinstance(row[1], dict) else {}
            shape = row[1:3] if len(row) == 4 else (2, 2)
            tensors = torch.ones(shape, dtype=dtype), torch.rand(shape, dtype=dtype) + 1
            return (*tensors, options["k"]) if options else tensors
    """
    result = check(tables, adapter, cases=OWN)
    assert statuses(result) == "passed passed not-run failed passed failed not-run"
    assert (result.cases[0].shape, len(result.cases[0].outputs)) == ((3, 5), 2)
    assert "too large" in result.cases[2].reason
    assert "expects an error, and the call returned" in result.cases[5].reason
    assert "make_inputs raised AssertionError: no such row" in result.cases[6].reason


@pytest.mark.parametrize(("off", "status"), [(0, "passed"), (1, "failed")])
def test_inputs_may_be_numbers_and_the_result_a_dataclass(check, off, status):
    adapter = f"""
        from dataclasses import make_dataclass
        Result = make_dataclass("Result", ["values", "count"])
        make_inputs = lambda row, dtype: (row[0],)
        reference = lambda count: Result(torch.arange(count), count)
        call = lambda count: Result(torch.ones(count).long().cumsum(0) - 1, count + {off})
    """
    (case,) = check("TEST_SHAPES = [(4,)]", adapter, cases=OWN).cases
    assert case.status == status and case.reason.startswith("output 2: " * off)


@pytest.mark.parametrize(
    ("options", "told"),
    [({"adapter": "make_inputs = 3"}, "make_inputs must be a function"), ({"device": "tpu"}, "the device must be one")],
)
def test_bad_usage_that_shows_only_once_a_rank_is_asked(check, options, told):
    with pytest.raises(UsageError, match=told):
        check("TEST_SHAPES = [(4,)]", call="x", reference="x", **options)


def test_a_refusal_must_be_for_the_value_and_of_the_stated_type(check):
    tables = "TEST_SHAPES = [(2, 3)]\nBOUNDARY_VALUES = [('a', -1.0, ValueError), ('b', -1.0, KeyError)]"
    result = check(tables, call="x * math.sqrt(x[1, 2])", reference="x", cases="boundary-*")
    assert statuses(result) == "passed failed" and "the call raised ValueError" in result.cases[1].reason


def test_a_dtype_in_the_documents_own_words_is_not_guessed(check):
    result = check("SUPPORTED_DTYPES = ['hifloat9']\nTEST_SHAPES = [(4,)]", call="+x", reference="x", cases=OWN)
    assert statuses(result) == "not-run" and "'hifloat9' is not a dtype" in result.unfinished


def test_a_number_where_the_reference_has_nan_fails_and_nan_alone_verifies_nothing(check):
    tables = "SUPPORTED_DTYPES = [torch.float32]\nBOUNDARY_VALUES = [('negative', -1.0)] * 30"
    assert statuses(check(tables, call="x.abs().sqrt()", reference="x.sqrt()", cases="boundary-1-*")) == "failed"
    result = check(tables, call="x**0.5", reference="x.sqrt()")
    assert not result.passed and result.unfinished == "op: no case has a finite value to compare"


def test_an_adapter_that_cannot_be_loaded_again_after_a_crash_leaves_the_rest_not_run(check, tmp_path):
    adapter = f"""
        assert not os.path.exists({str(tmp_path / "crashed")!r}) or __import__("absent_driver")
        def call(x):
            os.mkdir({str(tmp_path / "crashed")!r})
            os._exit(1)
    """
    result = check("TEST_SHAPES = [1, 2]", adapter, reference="x", cases=OWN)
    assert statuses(result) == "failed not-run" and "absent_driver" in result.cases[1].reason


def test_empty_outputs_of_an_adapters_inputs_are_a_hole_unless_an_input_is_empty(check):
    adapter = "make_inputs = lambda row, dtype: (torch.rand(row),)"
    result = check("TEST_SHAPES = [(0,), (4,), (9,)]", adapter, call="x[5:] + 0", reference="x[5:]", cases=OWN)
    assert (statuses(result), result.verdict, result.unfinished) == ("passed not-run passed", "INCOMPLETE", None)


@pytest.mark.parametrize(
    ("call", "status"), [("x.view(5)", "passed"), ("x.veiw(5)", "failed"), ("sys.exit()", "failed")]
)
def test_a_slip_is_no_refusal(check, call, status):
    result = check("TEST_SHAPES = [('bad', 'must fail', (4,))]", call=call, reference="x", cases=OWN)
    assert statuses(result) == status


def test_what_an_option_or_a_refusal_leaves_out_is_listed(check):
    tables = "SUPPORTED_DTYPES = ['fp16', 'fp32']\nTEST_SHAPES = [(8, 4)]"
    result = check(tables, call="x.view(8, 4) + 0", reference="x", dtypes="fp32", cases="added-1-*")
    reasons = " ".join(group["reason"] for group in result.account.to_dict()["not_owed"])
    assert result.passed and all(words in reasons for words in ("by --case", "by --dtype", "refuses a shape"))


def test_a_wrong_value_that_becomes_zeros_or_nan_fails_in_another_way(check):
    options = {"tables": "TEST_SHAPES = [(64,)]", "reference": "x", "cases": OWN}
    ways = [check(call=f"x * {factor}", **options).findings[0].failing for factor in (2, 0, "torch.nan")]
    assert len({own["--case=shape-1-float32"] for own in ways}) == 3


def test_with_known_findings_every_case_runs_however_many_hang(check, monkeypatch):
    monkeypatch.setattr(DocumentRun, "stop_rule", StopRule(hangs=1))
    call = "time.sleep(600 * (len(x) < 2)) or x + 1"
    result = check("TEST_SHAPES = [1, 2]", call=call, reference="x", cases=OWN, timeout=HANG_SECONDS, recheck={})
    assert [finding.kind for finding in result.findings] == ["hang", "mismatch"]


def test_integers_must_be_equal(check):
    tables = (
        "SUPPORTED_DTYPES = ['int32', torch.uint8, 'bool']\nTEST_SHAPES = [(512,)]\nBOUNDARY_VALUES = [('a', 10**6)]"
    )
    result = check(tables, call="x + (x == 10**6) if dtype == torch.int32 else x | x", reference="x", cases=OWN)
    assert statuses(result) == "passed passed passed failed not-run not-run"


def test_an_operator_that_the_document_registers_is_loaded(check):
    tables = """
        TEST_SHAPES = [(4,)]
        library = torch.library.Library("demo", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CPU")
        NPU_CALL = torch.ops.demo.twice(x)
        CPU_REF = x * 2
    """
    assert check(tables, cases=OWN).passed


@pytest.mark.parametrize(
    "options", [{"call": "x.exp()", "reference": "x.exp( )"}, {"adapter": "call = reference = torch.exp"}]
)
def test_a_call_that_is_its_own_reference_is_pointed_out(check, options):
    result = check("TEST_SHAPES = [(4,)]", cases=OWN, **options)
    assert "The call is the reference itself, so a pass says nothing about the operator." in result.warnings


def test_a_looser_threshold_and_other_standards_decide(check):
    options = {"tables": "TEST_SHAPES = [(64,)]", "call": "x.exp() * 1.001", "reference": EXP, "cases": OWN}
    assert not check(**options, standard="l2").passed
    assert check(**{**options, "call": "x.exp()"}, standard="l2").passed
    loosened = check(**options, threshold=0.002, reason="a fast exponential")
    assert loosened.passed
    assert loosened.key_findings[-2].endswith("a fast exponential")


def test_a_crash_or_a_hang_is_a_finding_and_the_other_cases_still_run(check):
    adapter = """
        def call(x):
            if len(x) == 1:
                os.kill(os.getpid(), signal.SIGSEGV)
            if len(x) == 2:
                raise RuntimeError("tiling failed")
            while len(x) == 4:
                time.sleep(1)
            return x.exp()
    """
    options = {"tables": "TEST_SHAPES = [1, 2, 3, 4, 5]", "adapter": adapter, "reference": EXP}
    crashed = check(**options, cases="shape-[123]-*")
    assert statuses(crashed) == "failed failed passed"
    assert [finding.kind for finding in crashed.findings] == ["crash", "crash"]
    assert "SIGSEGV" in crashed.findings[0].message
    assert "tiling failed" in crashed.findings[1].message
    hung = check(**options, cases="shape-[45]-*", timeout=HANG_SECONDS)
    assert (statuses(hung), hung.findings[0].kind) == ("failed passed", "hang")
    assert "in call" in hung.findings[0].picture


def test_a_hang_that_repeats_is_not_waited_for_again_and_again(check, monkeypatch):
    monkeypatch.setattr(AdaptiveTimeout, "short", 0.1)
    result = check("TEST_SHAPES = [(4,)]", call="time.sleep(600)", reference="x", timeout=HANG_SECONDS)
    assert statuses(result) == "failed" + " not-run" * 29 and "stopped early" in result.cases[4].reason
    assert [case.reason for case in result.cases[5:]] == ["the 5 cases before it all hung"] * 25
    assert not result.passed
