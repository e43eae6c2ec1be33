# ruff: noqa: RUF001
"""The words of a case document's report, in English and in Chinese."""

from ..results.documents import DocumentCase, DocumentCheck, Phrasebook
from ..results.wording import spans
from ..standards.limits import DESCRIPTIONS

_PHRASES = {
    "title": ("{op} precision report", "{op} 精度验证报告"),
    "document": ("Cases", "用例来源"),
    "call": ("Call", "算子调用"),
    "reference": ("Reference", "参考实现"),
    "ran-on": ("Ran on", "运行设备"),
    "seed": ("Seed", "随机种子"),
    "environment": ("Environment", "环境"),
    "nothing": ("none", "无"),
    "overview": ("Overview", "总览"),
    "counts": ("Total|Passed|Failed|Not run|Pass rate", "总用例数|通过|失败|未运行|通过率"),
    "summary": (
        "{total} cases: {passed} passed, {failed} failed, {not_run} not run. Pass rate {rate:.1f}%.",
        "共 {total} 个用例：通过 {passed}，失败 {failed}，未运行 {not_run}。通过率 {rate:.1f}%。",
    ),
    "verdict": ("Verdict: {verdict}", "结论：{verdict}"),
    "with-known": (", with {count} known finding(s)", "（含 {count} 个已知问题）"),
    "known": ("Known: {reason}.", "已知问题：{reason}。"),
    "not-owed": ("The verdict does not cover:", "本结论不涵盖："),
    "warnings": ("Warnings", "警告"),
    "thresholds": ("Precision thresholds", "精度阈值标准"),
    "threshold": ("Threshold", "阈值"),
    "limit": ("{name} limit", "{name} 上限"),
    "equal": ("must be equal", "须完全相等"),
    "mere-mare": (
        "Standard: CANN's open standard for ecosystem operators. The relative error is |actual - golden| / "
        "(|golden| + 1e-7); MERE is its mean and MARE its maximum. A case passes if MERE < T and MARE < 10 T, "
        "with the threshold T of its output's dtype.",
        "标准：生态算子开源精度标准。相对误差为 |actual - golden| / (|golden| + 1e-7)，MERE 为其均值，MARE 为其最大值。"
        "通过条件：MERE < T 且 MARE < 10 T，阈值 T 取决于输出的 dtype。",
    ),
    "other-standard": (
        "Standard: {name}, {asks}. MERE and MARE are given too.",
        "标准：{name}（{asks}）。另列出 MERE 与 MARE。",
    ),
    "reason": ("Reason for these limits: {reason}", "采用此阈值的理由：{reason}"),
    "shapes": ("Regular shape tests", "常规 Shape 测试结果"),
    "boundaries": ("Boundary value tests", "边界值测试结果"),
    "by-dtype": ("Summary by dtype", "按 dtype 汇总统计"),
    "range": ("{name} range", "{name} 范围"),
    "case-columns": ("Case|Description|Shape", "用例|描述|Shape"),
    "elements": ("Elements", "元素数"),
    "value": ("Value", "值"),
    "result": ("Result", "结果"),
    "passed": ("PASS", "通过"),
    "failed": ("FAIL", "失败"),
    "not-run": ("NOT RUN", "未运行"),
    "added": ("added", "补充"),
    "self-designed": ("self-designed", "自行设计"),
    "failures": ("Failed cases", "失败用例"),
    "unrun": ("Cases not run", "未运行的用例"),
    "count": ("{count} case(s)", "{count} 个用例"),
    "lines": (", line {lines}", "，第 {lines} 行"),
    "more": ("and {count} more, in the report", "另有 {count} 个，见报告"),
    "reproduce": ("To reproduce", "复现命令"),
    "key-findings": ("Key findings", "关键发现"),
    "written": ("Report", "报告"),
}


def words_for(check: DocumentCheck) -> Phrasebook:
    return Phrasebook(_PHRASES, check.language)


def verdict(check: DocumentCheck) -> str:
    say = words_for(check)
    known = sum(finding.known is not None for finding in check.findings)
    return say("verdict", verdict=check.verdict) + say("with-known", count=known) * bool(known)


def standard_in_words(check: DocumentCheck) -> list[str]:
    say = words_for(check)
    key = "mere-mare" if check.standard == "mere-mare" else "other-standard"
    reason = [say("reason", reason=check.reason)] if check.reason else []
    return [say(key, name=check.standard, asks=DESCRIPTIONS[check.standard]), *reason]


def provenance(check: DocumentCheck) -> dict[str, str]:
    """What was checked against what, and where."""
    say = words_for(check)
    devices = ", ".join(sorted({case.device for case in check.cases if case.device}))
    return {
        say("document"): str(check.document or say("self-designed")),
        say("call"): check.call or say("nothing"),
        say("reference"): check.reference or say("nothing"),
        say("ran-on"): devices or say("nothing"),
    }


def described(case: DocumentCase, say: Phrasebook) -> str:
    return case.description if case.origin == "document" else f"{case.description} ({say(case.origin)})"


def not_run(check: DocumentCheck) -> list[str]:
    """Each reason, with the lines that it holds for."""
    say, sentences = words_for(check), []
    for reason, cases in check.grouped(lambda case: case.reason if case.status == "not-run" else None).items():
        lines = sorted({case.line for case in cases if case.line and case.origin == "document"})
        where = say("lines", lines=", ".join(spans(lines))) if lines else ""
        sentences.append(f"{say('count', count=len(cases))}{where}: {reason}")
    return sentences


def threshold(limits: dict[str, float] | None, say: Phrasebook) -> str:
    if not limits:
        return "-" if limits is None else say("equal")
    return figure(limits["mere"]) if "mere" in limits else ", ".join(f"{k} {v:g}" for k, v in limits.items())


def figure(value: float | None, digits: str = ".2e") -> str:
    return "-" if value is None else format(value, digits)
