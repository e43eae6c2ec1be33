"""What a terminal shows of each kind of result, and the files that are written beside it."""

import os
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.verify import UsageError, compare_files, load_report, write_report
from hyper_parallel.verify.files.writing import require_writable, write_atomically
from hyper_parallel.verify.report import documents, terminal
from hyper_parallel.verify.report.formats import write_scripts
from hyper_parallel.verify.report.timing_csv import timing_csv
from hyper_parallel.verify.results import Accuracy, Capability, LayerResult, OperatorInfo
from hyper_parallel.verify.results.documents import DocumentCase, DocumentCheck
from hyper_parallel.verify.results.layouts import Mutants, Survivor
from tests.helpers import ROOT
from tests.reports import finding, layouts, precision, report_of, timed


@pytest.fixture
def printed(capsys, monkeypatch):
    """With single spaces, so that a table's row is a phrase."""
    monkeypatch.setenv("COLUMNS", "200")
    return lambda: " ".join(capsys.readouterr().out.split())


@pytest.fixture
def shown(printed):
    def shown(verbose=True, **sections):
        terminal.show_report(report_of(**sections), verbose)
        return printed()

    return shown


def lacks(text, *phrases):
    return [phrase for phrase in phrases if phrase not in text]


def test_layouts_with_their_mutants_advice_and_what_was_left_out(shown):
    check = layouts(mutants=Mutants(3, 2, [Survivor("a -> b", "r.py", 7, "", "none")]), missed=["[Shard(0)] would do"])
    check.meshes[0].skipped = {"too large": 3}
    text = shown(layouts=[check], not_replayed={"a": "random", "b": "random"})
    phrases = ["3 of 4 caught (75%); 2 more", "at line 7, a -> b", "Scale: [Shard(0)] would do", "a, b: random"]
    assert not lacks(text, "Scale mesh 2 pass 30 sound, 20 refused, 0 wrong", "3 skipped: too large", *phrases)
    brief = shown(False, layouts=[check], not_replayed={"a": "random", "b": "random"})
    assert not lacks(brief, *phrases) and "30 sound" not in brief


def test_of_a_library_only_the_failures_get_rows(shown):
    checks = [layouts(f"op{number}", family="views") for number in range(210)] + [layouts("bad", [finding("bad")])]
    checks[0].meshes[0].communication = {f"kind{number}": number + 1 for number in range(8)}
    checks[0].meshes[0].communication_examples = {f"kind{number}": f"case{number}" for number in range(8)}
    text = shown(layouts=checks, host="torch")
    assert not lacks(text, "210 passed, 1 failed", "bad mesh 2 FAIL", "210 more", "211 operators, in 36 of 8440 calls")
    assert not lacks(shown(layouts=checks[:1]), "kind7 8 case7", "2 rarer ones")


def test_layers_and_the_published_standards(shown):
    ours, theirs = precision(), precision("Other", status="failed")
    ours.emulated, ours.reason, ours.warnings, theirs.framework = True, "a noisy unit", ["slow"], "mindspore"
    ours.layers.append(LayerResult("fused", 4, "bf16", "passed", cases={"large": "too large"}))
    verdicts = {"allclose": False, "snr": False}
    ours.accuracy = [Accuracy(4, "bf16", "signed", {"mere": 0.25}, verdicts, 0.5, {"verdicts": {"snr": False}})]
    theirs.accuracy = [Accuracy(2, "bf16", "signed", {}, {}, None, {})]
    text = shown(precision=[ours, theirs])
    assert not lacks(
        text,
        "Scale fused, 2 ranks, bf16 pass",
        "Other fused, 2 ranks, bf16 FAIL",
        "under the sanitizer",
        "in MindSpore",
    )
    assert not lacks(text, "0.25 - - - - 50% allclose snr*", "* The unfused", "a noisy unit", "skipped no peers")
    assert "baseline" not in shown(precision=[theirs]) and "Published" not in shown(precision=[precision()])


def test_times_say_whether_a_card_gave_them(shown):
    check = timed(1)
    check.reason, check.output, check.warnings = "a noisy unit", ["hello"], ["slow"]
    check.cases[0].rates, check.cases[0].baseline = {"tflop_per_s": 1.5}, {"verdict": "regression"}
    text = shown(False, operators=[check])
    assert not lacks(text, "2.0 1.0 2.00 1.5 regression ####", "nothing of a card", "hello", "a noisy unit", "slow")
    check.device = "npu"
    assert "nothing of a card" not in shown(operators=[check])


def test_cases_that_were_not_timed(shown):
    check = timed(2, label="=1+1", status="failed")
    assert timing_csv(check).splitlines()[1].startswith("1,'=1+1,2,2,2,2,1,")
    for case in check.cases:
        case.timing = None
    assert not lacks(shown(operators=[check]), "case 2, S=2, T==1+1 FAIL =1+1", "2 cases on 2 ranks")
    assert len(timing_csv(check).splitlines()) == 1
    assert not lacks(shown(operators=[timed(0)]), "0 cases", "nothing was checked", "INCOMPLETE")


def document_case(number, status, **more):
    return DocumentCase(
        f"case-{number}", "TEST_SHAPES", "document", number, "2D", "a|b", "float16", status=status, **more
    )


def test_a_document_with_failed_and_unrun_cases(shown, tmp_path):
    output = {"format": "float16", "limits": {"mere": 0.001, "mare": 0.01}, "metrics": {"nonfinite_mismatched": 0}}
    cases = [document_case(number, "failed", mere=0.5, mare=2.0, outputs=[output]) for number in range(1, 43)]
    cases += [document_case(number, "not-run", reason="it needs a card") for number in (50, 51, 53)]
    cases.append(DocumentCase("edge", "BOUNDARY_VALUES", "added", None, "", "x", "int8", value="-1", status="passed"))
    check = DocumentCheck("acosh", None, tmp_path, cases=cases, findings=[finding()], limits={"int8": {}})
    check.warnings, check.key_findings = ["no\x1b[31m range"], ["most fail"]
    both = ["3 case(s), line 50-51, 53: it needs a card", "most fail", "must be equal", "2.1%"]
    text = shown(documents=[check])
    assert not lacks(text, *both, "MERE 5.00e-01, MARE 2.00e+00", "and 2 more", "report.md") and "\x1b" not in text
    documents.write(check)
    markdown = check.report_files[0].read_text()
    assert not lacks(markdown, *both, "| case-42 | a\\|b |", "x (added)", "| float16 | 1.00e-03 |", "To reproduce")


def test_a_document_that_passes_has_no_section_for_failures(shown, tmp_path):
    check = DocumentCheck("acosh", None, tmp_path, cases=[document_case(1, "passed")])
    check.account.passed("--case=case-1")
    documents.write(check)
    assert lacks(check.report_files[0].read_text(), "Failed cases", "Cases not run") == [
        "Failed cases",
        "Cases not run",
    ]
    text = shown(False, documents=[check])
    assert text.endswith("PASSED") and not lacks(text, "1 passed, 0 failed", *map(str, check.report_files))


def test_a_tensor_without_a_partner_and_one_with_nan(printed, tmp_path):
    np.savez(tmp_path / "actual.npz", a=np.array([np.nan]), b=np.ones(1))
    np.savez(tmp_path / "golden.npz", a=np.ones(1))
    terminal.show_report(compare_files(tmp_path / "actual.npz", tmp_path / "golden.npz"))
    assert not lacks(printed(), "a FAIL NaN/inf", "b FAIL unpaired")


def test_a_stored_report_with_many_operators_and_a_known_finding(printed):
    stored = load_report(ROOT / "tests" / "stored" / "gate-report-1.json")
    stored.content["coverage"]["operators"] = stored.content["coverage"]["operators"][:1] * 40
    terminal.show_report(stored)
    text = printed()
    assert not lacks(text, "100% of changed lines", "FAILED: 8 new findings (1 known)", "nothing ran on a card")
    terminal.show_report(stored, verbose=True)
    assert "(all files)" not in text and not lacks(printed(), "(all files) 100% 100%", "Checks: ")


def test_operators_and_capabilities(printed):
    terminal.show_operators([OperatorInfo("a", "mc2", "all_gather"), OperatorInfo("b", "mc2", "all_gather")])
    terminal.show_capabilities([Capability("npu", False, "no card")])
    assert not lacks(printed(), "mc2 layouts, precision a b", "npu no no card")


def test_a_log_hears_of_a_long_run(capsys, monkeypatch):
    clock = iter([0, 30, 60])
    monkeypatch.setattr(terminal, "monotonic", lambda: next(clock))
    with terminal.progress_bar() as update:
        update("layouts: [mean]\x1b[2J", 0.5)
        update("layouts: the next", 0.6)  # each line is followed by a longer silence
    assert capsys.readouterr().err == " 50% layouts: [mean]\\x1b[2J\n"


def test_scripts_of_findings_that_are_alike_get_a_file_each(tmp_path):
    write_scripts(
        report_of(layouts=[layouts(findings=[finding(script="1"), finding(script="2"), finding()])]), tmp_path
    )
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["1", "2"]


def test_a_summary_is_cut_to_fit_a_comment(tmp_path):
    report = report_of(layouts=[layouts(findings=[finding(text="long " * 1000)] * 20)])
    write_report(report, markdown=tmp_path / "a.md")
    text = (tmp_path / "a.md").read_text()
    assert len(text) < 65_536 and text.endswith("The rest is in the full report.\n")


def test_a_file_that_cannot_be_written_is_named_and_a_stream_is_not_replaced(tmp_path):
    (tmp_path / "file").touch()
    for path, words in ((tmp_path, "it is a folder"), (tmp_path / "file" / "a", "not a writable folder")):
        with pytest.raises(UsageError, match=words):
            require_writable(path)
    with pytest.raises(UsageError, match="cannot write"):
        write_atomically(tmp_path / "file" / "a", "")
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as output, open(writing, "wb"):
        require_writable(Path(f"/dev/fd/{writing}"))
        write_atomically(Path(f"/dev/fd/{writing}"), "text")
        assert output.read(4) == b"text"
