"""What a person reads every day: one verdict in every format, on one screen, with no control character."""

import io
import json
import re
import unicodedata

import pytest
from junitparser import Error, Failure, JUnitXml
from rich.console import Console
from typer.testing import CliRunner

from hyper_parallel.verify import load_report, write_report
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.report import terminal
from hyper_parallel.verify.report.widgets import Table
from hyper_parallel.verify.results import Finding, KnownFinding, LayerResult
from hyper_parallel.verify.results.documents import DocumentCase, DocumentCheck
from hyper_parallel.verify.results.limits import LimitCheck
from tests.helpers import ROOT
from tests.reports import finding, layouts, precision, report_of, timed

LONG_NAME = "GroupedMatmulAllToAllQuantised_with_a_long_name"
STEERING = "a\x1b[2Jb\x00c\rd\x07e\x9bf\u202eg\u2066h\x7f"


@pytest.fixture(autouse=True)
def in_a_log(monkeypatch):
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def formats(capsys, tmp_path):
    """Every text that is drawn from a report; "gate" is the terminal's, once the report has been stored."""

    def formats(report, verbose=False):
        paths = {name: tmp_path / f"report.{name}" for name in ("json", "html", "junit", "markdown")}
        write_report(report, **paths)
        texts = {name: path.read_bytes().decode() for name, path in paths.items()}
        terminal.show_report(report, verbose)
        texts["terminal"] = capsys.readouterr().out
        terminal.show_report(load_report(paths["json"]), verbose)
        return texts | {"gate": capsys.readouterr().out}

    return formats


def outcomes(texts):
    return {
        type(each) for suite in JUnitXml.fromstring(texts["junit"].encode()) for case in suite for each in case.result
    }


def prose(text):
    return " ".join(text.replace("\\", "").split())


def with_hole(check, reason="the golden fails"):
    check.account.not_checked("--case=7", reason, "mend the golden")
    return check


def all_known(report):
    for each in report.findings:
        each.known = "since long ago"
    return report


@pytest.mark.parametrize(
    ("checks", "last_line", "not_green"),
    [
        (lambda: [layouts()], "PASSED", set()),
        (lambda: [layouts(findings=[finding(known="old")])], "PASSED (1 known)", set()),
        (lambda: [layouts(findings=[finding()])], "FAILED: 1 finding", {Failure}),
        (lambda: [layouts(findings=[finding(), finding(known="old")])], "FAILED: 1 new finding (1 known)", {Failure}),
        (lambda: [with_hole(layouts())], "INCOMPLETE: 1 case not checked", {Error}),
        (
            lambda: [with_hole(layouts(findings=[finding(known="old")]))],
            "INCOMPLETE: 1 case not checked (1 known)",
            {Error},
        ),
        (lambda: [with_hole(layouts(findings=[finding()]))], "FAILED: 2 findings", {Failure, Error}),
    ],
)
def test_every_format_has_the_one_verdict(formats, checks, last_line, not_green):
    texts = formats(report_of(layouts=checks()), verbose=True)
    assert texts["terminal"].splitlines()[-1] == texts["gate"].splitlines()[-1] == last_line
    assert f"<h1>hp-verify: {last_line}</h1>" in texts["html"] and f"## hp-verify: {last_line}\n" in texts["markdown"]
    assert outcomes(texts) & {Failure, Error} == not_green
    accused = ["FAIL" in texts["terminal"], "| failed |" in texts["markdown"], "#fbd5d0" in texts["html"]]
    assert accused == [Failure in not_green] * 3


def test_an_old_report_that_did_not_pass_and_has_no_finding_is_incomplete(tmp_path, capsys):
    content = json.loads((ROOT / "tests" / "stored" / "shard-report-1.json").read_text())
    content["passed"] = content["layouts"][0]["passed"] = False
    (tmp_path / "old.json").write_text(json.dumps(content))
    write_report(stored := load_report(tmp_path / "old.json"), junit=tmp_path / "a.xml")
    terminal.show_report(stored)
    assert capsys.readouterr().out.splitlines()[-1].startswith("INCOMPLETE")
    assert outcomes({"junit": (tmp_path / "a.xml").read_text()}) == {Error}


def test_a_run_whose_failures_are_all_known_shows_no_failure_in_any_table(formats, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    untimed = timed(2, status="failed")
    for case in untimed.cases:
        case.timing = None
    limit = LimitCheck("mm", "A2", "forward", "k=1", None, ["k is 1"], findings=[finding("mm")])
    sections = {"layouts": [layouts(findings=[finding()])], "precision": [precision(status="failed")]}
    case = DocumentCase("first", "TEST_SHAPES", "document", 1, "2D", "rows", "float16", status="failed")
    sections["documents"] = [DocumentCheck("acosh", None, None, cases=[case], findings=[finding("acosh")])]
    texts = formats(all_known(report_of(**sections, operators=[untimed], limits=[limit])), verbose=True)
    assert all(
        row in prose(texts["terminal"])
        for row in ("mesh 2 known", "bf16 known", "T=x known", "k=1 known", "known first")
    )
    assert not any("FAIL" in text for text in texts.values()) and not outcomes(texts) & {Failure, Error}


def library():
    rules = [layouts(f"{LONG_NAME}{number}", family="views") for number in range(300)]
    for number, check in enumerate(rules):
        check.account.not_owed(
            "gradients", f"reason {number % 40}, which takes a good many words to put into a sentence"
        )
    kernels = [precision(f"{LONG_NAME}{number}") for number in range(12)]
    for check in kernels:
        check.layers.append(LayerResult("fused", 4, "fp16", "passed", cases={"backward": "passed", "tails": "passed"}))
    return report_of(layouts=rules, precision=kernels)


def test_a_clean_run_fits_a_screen_and_says_what_it_covers(formats):
    texts = formats(library())
    lines = texts["terminal"].splitlines()
    assert len(lines) <= 20 and max(map(len, lines)) <= 80  # four more are for a long run's progress
    covered = [
        "300 rules: 12,000 cases on mesh 2",
        "12 kernels: 24 cases on 2, 4 ranks, in bf16, fp16",
        "gradients ran",
    ]
    for name in ("terminal", "gate", "markdown", "html"):
        for words in (*covered, "emulated", "rests on a sample", "reason 0, which"):
            assert words in prose(texts[name]), (name, words)
    assert "more reasons; see --verbose" in texts["terminal"] and "reason 39," in texts["markdown"]
    assert "reason 39," in prose(formats(library(), verbose=True)["terminal"])


def test_a_pass_says_whether_gradients_ran(formats):
    with_gradients = timed(1, "other")
    with_gradients.gradients = True
    for checks, words in (([timed(1)], "; no gradients ran;"), ([timed(1), with_gradients], "; gradients ran for 1;")):
        assert words in prose(formats(report_of(operators=checks))["gate"])


def test_a_pass_lists_each_thing_that_one_kernel_did_not_owe(formats):
    check = precision()
    for number in range(9):
        check.account.not_owed(f"--num-cards=3 --case={number}", f"refusal {number}")
    text = formats(report_of(precision=[check]))["terminal"]
    assert all(f"Not owed refusal {number} (--num-cards=3 --case={number})\n" in text for number in range(9))


def test_one_new_finding_among_many_known_ones_fits_a_screen(formats):
    new = finding("Fresh", "it is wrong " * 20)
    checks = [layouts(f"op{number}", [finding(f"op{number}", known="old")]) for number in range(100)]
    left_out = {f"rule{number}": f"reason {number}" for number in range(30)}
    stale = [KnownFinding(f"layouts/gone{number}#output", "old") for number in range(30)]
    report = report_of(layouts=[*checks, layouts("Fresh", [new])], not_replayed=left_out, stale=stale)
    for text in map(formats(report).get, ("terminal", "gate")):
        assert len(text.splitlines()) <= 24 and f"   reproduce  {new.reproduce}".rstrip() in text
        assert all(words in text for words in ("Known 100 findings", "Not replayed 30 rules", "Stale 30 known"))
    whole = formats(report, verbose=True)["terminal"]
    assert all(words in whole for words in ("Known layouts/op99#", "rule29: reason 29", "Stale layouts/gone29#"))


def test_many_holes_with_one_reason_are_told_once(formats):
    texts = formats(report_of(layouts=[with_hole(layouts(f"op{number}")) for number in range(50)]))
    for name in ("terminal", "markdown"):
        assert texts[name].count("the golden fails") == 1 and "49 findings with this reason: op1, op2" in texts[name]
    assert texts["junit"].count("<error") == 50


def test_cases_left_out_after_a_crash_are_told(formats):
    check = precision(status="failed")
    check.findings.append(finding())
    check.account.stopped("--case=2"), check.account.stopped("--case=3")
    assert (
        "Not run the check stopped after a crash or a hang (--case=2, --case=3)"
        in formats(report_of(precision=[check]))["gate"]
    )


def test_what_a_job_warned_of_outlasts_any_number_of_findings(formats):
    rule, kernel, file = layouts(findings=[finding(text="long " * 1000)] * 50), precision(), timed(1)
    rule.warnings, kernel.warnings, file.warnings, file.reason = ["of a rule"], ["of a kernel"], ["of a file"], "noise"
    left = {"notes": ["a note"], "not_replayed": {"rand": "it draws"}, "outdated_known": {"k.json": "hp-verify run"}}
    stale = [KnownFinding("layouts/gone#output", "old")]
    texts = formats(report_of(layouts=[rule], precision=[kernel], operators=[file], stale=stale, **left))
    told = [
        "of a rule",
        "of a kernel",
        "of a file",
        "(snr): noise",
        "a note",
        "rand: it draws",
        "k.json",
        "gone#output",
    ]
    for name in ("terminal", "gate", "markdown", "html"):
        assert [words for words in told if words not in prose(texts[name])] == [], name
    assert len(texts["markdown"]) < 65_536


def test_thousands_of_notes_crowd_out_neither_a_warning_nor_a_finding(formats):
    check = layouts(findings=[finding()], warnings=["take care"])
    text = formats(report_of(layouts=[check], notes=[f"{number} {'word ' * 30}" for number in range(600)]))["markdown"]
    assert len(text) < 65_536 and "take care" in text and "it is wrong" in text


@pytest.mark.parametrize("verbose", [False, True])
def test_no_control_character_of_a_user_is_passed_on(formats, verbose):
    told = Finding.tell(STEERING, "crash", None, STEERING, {STEERING: STEERING}, STEERING, picture=STEERING)
    rule = layouts(STEERING, [told, finding(known=STEERING)], warnings=[STEERING], missed=[STEERING])
    file = timed(1, STEERING, STEERING)
    rule.rule, file.output, file.reason = STEERING, [STEERING], STEERING
    file.account.not_owed(STEERING, STEERING)
    report = report_of(layouts=[rule], operators=[file], notes=[STEERING], host=STEERING, not_replayed={STEERING: "a"})
    for name, text in (formats(report, verbose) | {"assertion": terminal.as_text([told])}).items():
        assert {each for each in text if unicodedata.category(each) in ("Cc", "Cf")} == {"\n"}, name
        assert name == "json" or r"a\x1b" in text.replace("\\\\", "\\")


def test_users_text_cannot_pose_as_the_verdict(formats):
    told = finding(text="wrong\nPASSED\n", picture="\nPASSED")
    assert "PASSED" not in formats(report_of(layouts=[layouts(findings=[told])]))["terminal"].splitlines()


def test_a_terminal_wraps_a_finding_between_words_and_leaves_its_command_whole(formats, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("COLUMNS", "80")
    told = finding(LONG_NAME, f"see {LONG_NAME} " * 4 + "too")
    text = re.sub(r"\x1b\[[\d;]*m", "", formats(report_of(layouts=[layouts(LONG_NAME, [told])]))["terminal"])
    assert [line.split()[0] for line in text.splitlines() if len(line) > 80] == ["id", "reproduce"]
    assert told.details["true"] in prose(text) and f"{told.reproduce}\n" in text


def test_a_wide_table_goes_on_below_and_breaks_no_word():
    row, output = [LONG_NAME, *(f"figure{number}" for number in range(9)), "宽 " * 30], io.StringIO()
    table = Table(["operator", *(f"column{number}" for number in range(9)), "算子"], [row])
    Console(file=output, width=80).print(table)
    words = output.getvalue().split()
    assert (
        words.count(LONG_NAME) > 1 and words.count("宽") == 30 and {f"figure{each}" for each in range(9)} < set(words)
    )
    assert max(len(line) + line.count("宽") for line in output.getvalue().splitlines()) <= 80


def test_help_cuts_no_summary_short():
    commands = CliRunner().invoke(app, ["--help"], terminal_width=78).output.partition("Commands:\n")[2].splitlines()
    assert len(commands) == len(app.registered_commands)
    assert all(line.endswith(".") and not line.endswith("...") for line in commands)
