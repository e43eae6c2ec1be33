"""A report's key findings. Each sentence is computed from the cases."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ...results import verdict
from ...results.documents import FAILED, NOT_RUN, DocumentCase, DocumentCheck, Phrasebook, Tally

_LISTED = 4


def compared_nothing(check: DocumentCheck) -> bool:
    """Each case may be empty or NaN by design, but not all that the document has."""
    return check.folder is not None and not check.findings and not any(case.compared for case in check.cases)


def unfinished(check: DocumentCheck, say: Phrasebook) -> str | None:
    """Why the command exits with 2. A case whose outputs are empty did run, so it is no such reason."""
    reasons = Counter(case.reason for case in check.cases if case.status == NOT_RUN and case.reason != say("empty"))
    if reasons:
        counts = {"op": check.op, "count": check.tally.not_run, "total": check.tally.total}
        return say(
            "unfinished" if len(reasons) == 1 else "unfinished-mostly", **counts, why=reasons.most_common(1)[0][0]
        )
    return say("nothing-compared", op=check.op) if compared_nothing(check) else None


def key_findings(check: DocumentCheck, has_range: bool, say: Phrasebook) -> list[str]:
    tally = check.tally
    hole = "no-verdict" if tally.not_run else "unread"
    sentences = {verdict.PASSED: "all-passed", verdict.FAILED: "some-failed", verdict.INCOMPLETE: hole}
    found = [say(sentences[check.verdict], **vars(tally))]
    for dtype, cases in check.grouped(lambda case: case.dtype).items():
        found.append(_of_dtype(dtype, cases, say))
    ran = [case for case in check.cases if case.status != NOT_RUN]
    found += _of_sizes([case for case in ran if case.table != "BOUNDARY_VALUES" and case.numel is not None], say)
    found.append(_of_boundaries([case for case in ran if case.table == "BOUNDARY_VALUES"], say))
    ranges = dict.fromkeys("[{:g}, {:g}]".format(*case.input_range) for case in ran if case.input_range)
    if ranges and not has_range:
        found.append(say("assumed-range", ranges=", ".join(ranges)))
    if silent := [case for case in ran if case.passed and case.cosine is None and case.max_abs_error == 0]:
        found.append(say("all-zero", count=len(silent)))
    notes = Counter(note for case in ran for note in case.notes)
    found += [say("noted", count=count, note=note) for note, count in notes.most_common(2 * _LISTED)]
    if check.reason:
        found.append(say("own-limits", reason=check.reason))
    if {case.device for case in ran} == {"cpu"}:
        found.append(say("cpu-only"))
    return found


def _of_dtype(dtype: str, cases: Sequence[DocumentCase], say: Phrasebook) -> str:
    counts = {"dtype": dtype, **vars(Tally.of(cases))}
    measured = [case for case in cases if case.mare is not None]
    if not measured:
        return say("dtype-unmeasured", **counts)
    if not any(case.max_abs_error or case.status == FAILED for case in cases):
        return say("dtype-exact", **counts)
    worst = max(measured, key=lambda case: case.mare or 0)
    return say("dtype-worst", **counts, mere=max(case.mere or 0 for case in measured), mare=worst.mare, case=worst.id)


def _of_sizes(cases: Sequence[DocumentCase], say: Phrasebook) -> Iterator[str]:
    good, bad = ([case.numel or 0 for case in cases if case.passed == wanted] for wanted in (True, False))
    if not cases:
        return
    if not bad or not good:
        yield say("sizes-pass" if good else "sizes-fail", least=min(good or bad), most=max(good or bad))
    elif min(bad) > max(good):
        yield say("sizes-large", good=max(good), bad=min(bad))
    else:
        shapes = {passed: [case.shape for case in cases if case.passed == passed] for passed in (True, False)}
        alike = set(shapes[True]) >= set(shapes[False])
        yield say("sizes-no-matter" if alike else "sizes-some", shapes=_some([str(each) for each in shapes[False]]))


def _of_boundaries(cases: Sequence[DocumentCase], say: Phrasebook) -> str:
    failed = [case.description for case in cases if not case.passed]
    key = "boundaries-fail" if failed else "boundaries-pass" if cases else "boundaries-none"
    return say(key, total=len(cases), failed=len(failed), names=_some(failed))


def _some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_LISTED]) + ", ..." * (len(distinct) > _LISTED)
