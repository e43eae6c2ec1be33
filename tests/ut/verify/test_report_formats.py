"""HTML, JUnit and Markdown, from a new report and from a stored one."""

import json
from html.parser import HTMLParser

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from hyper_parallel.verify import UsageError, load_report, write_report
from tests.helpers import ROOT
from tests.reports import NASTY, finding, layouts, precision, report_of, timed

FORMATS = ("json", "html", "junit", "markdown")
SHOWN = '<img src=x onerror=alert(1)> ]]> | `a` *b* [c](d) & "q"'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def written(report, folder):
    paths = {name: folder / f"report.{name}" for name in FORMATS}
    write_report(report, **paths)
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}


def outcomes(texts):
    suites = JUnitXml.fromstring(texts["junit"].encode())
    return [(case.name, *map(type, case.result)) for suite in suites for case in suite]


def test_names_and_messages_stay_text_and_every_format_can_be_rendered_again(tmp_path):
    told = finding(NASTY, NASTY, picture=NASTY)
    report = report_of(layouts=[layouts(NASTY, [told])], operators=[timed(2, NASTY, NASTY)], notes=[NASTY])
    texts = written(report, tmp_path)
    for page in (Page(texts["html"]), Page(MarkdownIt("commonmark").enable("table").render(texts["markdown"]))):
        assert SHOWN in page.text and not page.tags & {"img", "script", "em"}
    (failed, *_), _ = (list(suite) for suite in [*JUnitXml.fromstring(texts["junit"].encode()), []][:2])
    assert failed.result[0].message.startswith(SHOWN) and SHOWN in failed.result[0].text
    assert written(load_report(tmp_path / "report.json"), tmp_path / "again") == texts


def test_junit_has_a_case_for_each_verdict_and_fails_whenever_the_report_does(tmp_path):
    loading = precision("Loads", status="skipped")
    loading.findings = [finding("Loads")]
    accepted = layouts("Old", [finding("Old", known="since long ago")])
    report = report_of(layouts=[layouts(), accepted], precision=[precision(), loading])
    assert [outcome[1:] for outcome in outcomes(written(report, tmp_path))] == [
        *[(), (), (Skipped,)],
        (Skipped,),
        *[(Skipped,), (Skipped,), (Failure,)],
    ]
    assert outcomes(written(report_of(), tmp_path)) == [("nothing was checked", Error)]


def test_a_report_of_the_first_release_opens_whole(tmp_path):
    path = ROOT / "tests" / "stored" / "report-1.json"
    stored = load_report(path)
    texts = written(stored, tmp_path)
    assert json.loads(texts["json"]) == json.loads(path.read_text()) and not stored.passed
    for each in stored.findings:
        assert each.title in Page(texts["html"]).text and each.reproduce in texts["junit"]
    assert len(stored.findings) == sum(Failure in outcome and "mesh" in outcome[0] for outcome in outcomes(texts)) + 1


def test_reports_of_several_jobs_merge_and_pass_only_together(tmp_path):
    paths = [tmp_path / "a.json", tmp_path / "b.json"]
    write_report(report_of(layouts=[layouts()]), json=paths[0])
    write_report(report_of(layouts=[layouts("Other", [finding("Other")])]), json=paths[1])
    both = load_report(*paths)
    assert load_report(paths[0]).passed and not both.passed
    assert [check["op"] for check in both.to_dict()["layouts"]] == ["Scale", "Other"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_opens_as_windows_saves_it(tmp_path, encoding):
    report = report_of(layouts=[layouts()])
    (tmp_path / "a.json").write_bytes(report.to_json().replace("\n", "\r\n").encode(encoding))
    assert load_report(tmp_path / "a.json").to_dict() == report.to_dict()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"schema": 1', '"schema": 2', "from a later release"),
        ('"passed": true', '"passed": "no"', "passed must be boolean"),
        ('"sound": 30', '"sound": NaN', "NaN is not JSON"),
        ('"findings": []', '"other": []', "must contain"),
        ("\n}", "", "is no report"),
    ],
)
def test_what_is_no_report_is_refused(tmp_path, old, new, words):
    (tmp_path / "a.json").write_text(report_of(layouts=[layouts()]).to_json().replace(old, new))
    with pytest.raises(UsageError, match=words):
        load_report(tmp_path / "a.json")


def test_the_page_and_the_summary_stay_small_with_100_000_cases(tmp_path):
    report = report_of(operators=[timed(1, label="long " * 400, status="failed", findings=[finding("ring")])])
    content = report.to_dict()
    content["operators"][0]["cases"] *= 100_000
    content["findings"] *= 5000
    write_report(type("Large", (), {"to_dict": lambda: content}), html=tmp_path / "a.html", markdown=tmp_path / "a.md")
    assert (tmp_path / "a.html").stat().st_size < 5_000_000 and (tmp_path / "a.md").stat().st_size < 65_000
    assert "100,000 failed" in (tmp_path / "a.html").read_text()


def test_an_objection_of_the_gate_shows_at_a_glance_beside_checks_that_passed(tmp_path):
    texts = written(load_report(ROOT / "tests" / "stored" / "gate-report-1.json"), tmp_path)
    row = next(line for line in texts["markdown"].splitlines() if line.startswith("| double "))
    assert row.startswith("| double | passed |") and row.endswith("| failed |")
    assert "nothing ran on a card" in texts["markdown"]
