"""A case document's report as Markdown. Every cell and sentence is escaped here, since most hold users' text."""

from collections.abc import Iterator, Sequence

from ..results import Finding, environment
from ..results.documents import FAILED, DocumentCase, DocumentCheck, Phrasebook, Tally
from ..results.verdict import NOT_CHECKED
from . import document_words as words
from .document_words import figure
from .markdown_text import bullets, escaped, table

_FIGURES = ("MERE", "MARE", "MaxAbsErr", "MeanAbsErr", "CosineSim")


def render(check: DocumentCheck) -> str:
    return "\n\n".join(_parts(check, words.words_for(check))) + "\n"


def _parts(check: DocumentCheck, say: Phrasebook) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in environment().items())
    facts = {**words.provenance(check), say("seed"): str(check.seed), say("environment"): versions}
    yield f"# {escaped(say('title', op=check.op))}"
    yield bullets(f"{name}: {value}" for name, value in facts.items())
    yield f"## {say('overview')}"
    yield escaped(words.verdict(check))
    yield table(say("counts").split("|"), [_counts(check.tally)])
    if left_out := [f"{group['reason']}: {', '.join(group['cases'])}" for group in check.account.to_dict()["not_owed"]]:
        yield from (say("not-owed"), bullets(left_out))
    if check.warnings:
        yield from (f"## {say('warnings')}", bullets(check.warnings))
    yield f"## {say('thresholds')}"
    yield from map(escaped, words.standard_in_words(check))
    yield _thresholds(check, say)
    yield f"## {say('shapes')}"
    groups = check.grouped(lambda case: None if case.table == "BOUNDARY_VALUES" else case.category or case.table)
    for category, cases in groups.items():
        yield from (f"### {escaped(category)}", _cases(cases, "elements", say))
    yield from () if groups else (say("nothing"),)
    boundaries = [case for case in check.cases if case.table == "BOUNDARY_VALUES"]
    yield from (f"## {say('boundaries')}", _cases(boundaries, "value", say) if boundaries else say("nothing"))
    yield from (f"## {say('by-dtype')}", _by_dtype(check, say))
    unchecked = [finding for finding in check.findings if finding.kind == NOT_CHECKED]
    if faults := [finding for finding in check.findings if finding.kind != NOT_CHECKED]:
        yield f"## {say('failures')}"
        yield bullets(f"{case.id}: {case.reason}" for case in check.cases if case.status == FAILED)
        yield from _findings(faults, say)
    if unchecked or check.tally.not_run:
        yield f"## {say('unrun')}"
        yield from [bullets(words.not_run(check))] if check.tally.not_run else ()
        yield from _findings(unchecked, say)
    yield f"## {say('key-findings')}"
    yield "\n".join(f"{number}. {escaped(each)}" for number, each in enumerate(check.key_findings, 1))


def _findings(findings: Sequence[Finding], say: Phrasebook) -> Iterator[str]:
    for finding in findings:
        known = f"{say('known', reason=finding.known)} " if finding.known else ""
        yield escaped(f"{finding.message} {known}{say('reproduce')}:")
        yield "\n".join(f"    {line}" for line in finding.reproduce.splitlines())


def _thresholds(check: DocumentCheck, say: Phrasebook) -> str:
    used = {output["format"]: output["limits"] for case in check.cases for output in case.outputs if output["limits"]}
    rows = [
        [dtype, words.threshold(limits, say), figure(limits.get("mere")), figure(limits.get("mare"))]
        for dtype, limits in (check.limits | used).items()
    ]
    return table(["dtype", say("threshold"), say("limit", name="MERE"), say("limit", name="MARE")], rows)


def _cases(cases: Sequence[DocumentCase], column: str, say: Phrasebook) -> str:
    rows = [
        [
            *(case.id, words.described(case, say), "-" if case.shape is None else str(case.shape), case.dtype),
            (case.value or "-") if column == "value" else "-" if case.numel is None else str(case.numel),
            *map(figure, (case.mere, case.mare, case.max_abs_error, case.mean_abs_error)),
            *(figure(case.cosine, ".8f"), say(case.status)),
        ]
        for case in cases
    ]
    return table([*say("case-columns").split("|"), "dtype", say(column), *_FIGURES, say("result")], rows)


def _by_dtype(check: DocumentCheck, say: Phrasebook) -> str:
    rows = [
        [
            *(dtype, *_counts(Tally.of(cases)), words.threshold(check.limits.get(dtype), say)),
            *(_range([case.mere for case in cases]), _range([case.mare for case in cases])),
            _range([case.cosine for case in cases], ".8f"),
        ]
        for dtype, cases in check.grouped(lambda case: case.dtype).items()
    ]
    ranges = [say("range", name=name) for name in ("MERE", "MARE", "CosineSim")]
    return table(["dtype", *say("counts").split("|"), say("threshold"), *ranges], rows)


def _counts(tally: Tally) -> list[str]:
    return [*map(str, vars(tally).values()), f"{tally.pass_rate:.1f}%"]


def _range(values: Sequence[float | None], digits: str = ".2e") -> str:
    known = [value for value in values if value is not None]
    return f"{figure(min(known), digits)} .. {figure(max(known), digits)}" if known else "-"
