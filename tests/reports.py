"""Results made up for the tests of formats and of the gate."""

from hyper_parallel.verify.files.fingerprints import fingerprints
from hyper_parallel.verify.results import Finding, LayerResult, LayoutCheck, MeshCounts, PrecisionCheck, Report
from hyper_parallel.verify.results.operators import CaseResult, OperatorCheck, Timing

NASTY = '<img src=x onerror=alert(1)> ]]> | `a` *b* [c](d) & "q" \x00\x1b[31m 算子'


def report_of(sources=(), **sections):
    return Report(0, {"torch": "2.13.0"}, sources=fingerprints(sources), **sections)


def layouts(op="Scale", findings=(), **more):
    mesh = MeshCounts("2", 100, sound=30, refused=20, wrong=len(findings), replays=40, gradients=5)
    check = LayoutCheck(op, "built-in", meshes=[mesh], findings=list(findings), **more)
    check.account.sampled = True
    return _with_cases(check, ["passed"])


def precision(op="Scale", device="cpu", status="passed"):
    rows = [LayerResult("fused", 2, "bf16", status), LayerResult("computation", 2, "bf16", "skipped", note="no peers")]
    return _with_cases(PrecisionCheck(op, "built-in", device, "gloo", rows), [status])


def finding(op="Scale", text="it is wrong", **more):
    return Finding.tell(op, "mismatch", "layout", text, {"true": text}, f"hp-verify layouts {text}", **more)


def timed(count, op="ring", label="x", status="passed", findings=()):
    cases = [
        CaseResult(number, {"S": number, "T": label}, [], status, label, timing=Timing([2.0], [1.0]))
        for number in range(1, count + 1)
    ]
    check = OperatorCheck(op, "ring.py", 2, "cpu", "gloo", "snr", None, ["S", "T"], cases, findings=list(findings))
    return _with_cases(check, [status] * count)


def _with_cases(check, statuses):
    for number, status in enumerate(statuses, 1):
        if status in ("passed", "failed"):
            getattr(check.account, status)(f"--case={number}")
    return check
