"""The words of a finding: its title, its usual fix, and how a case fails, for known findings."""

import re

from ...numerics.comparison import Result
from ...ranks import collective_log
from ...results.account import way_of
from ...results.errors import RankFailure

NEEDS_HISTORY = "the case passed when it ran alone, so the fault depends on earlier calls, or on timing"
#: No rounding, in however narrow a type, makes an error this large beside the golden.
_GROSS = 0.2

_BY_BLAME = {
    "computation": "the computation is wrong, even with no other rank",
    "communication": "the communication is wrong",
    "fusion": "computation and communication are each right alone, but not together",
    None: "the result is wrong, and it cannot be told which part is at fault",
}
#: Each of these is a finding of its own.
BY_SYMPTOM = {
    "crash": "a rank crashes",
    "hang": "ranks hang",
    "input-modified": "the kernel changes its input",
    "nondeterministic": "the same inputs give other bits",
    "overwritten": "the kernel returns a buffer that it goes on to reuse",
    "gradient": "a gradient is wrong",
    "replicas": "replicas of the result differ",
}
FIXES = {
    "nondeterministic": "fix the order of the sums; a kernel that adds atomically declares DETERMINISTIC = False",
    "overwritten": "return a new tensor from each call",
    "input-modified": "work on a copy",
}
REFUSAL_FIX = "if the kernel is not meant for this call, declare DTYPES, MULTIPLE_OF, LARGEST, SHAPES or WORLD_SIZES"
COUNTS_ONCE_FIX = (
    "every rank holds the same result and the same gradient of it, which counts once, as on one device: "
    "do not all-reduce it in backward; or declare BACKWARD = False"
)


def title(symptom: str, blame: str | None) -> str:
    return BY_SYMPTOM.get(symptom) or _BY_BLAME[blame]


def way_of_failure(failure: RankFailure) -> str:
    """Words that are alike on every machine, and differ for another fault."""
    if failure.kind == "hang":
        logs = failure.collectives
        return f"hang {way_of(collective_log.mismatch(logs) or collective_log.absence(logs) or '')}".strip()
    # A bare assert has no message, and only its line tells it from another.
    lines = re.findall(r'^  File ".*\n    (\S.*)', failure.detail, re.MULTILINE) if failure.raised else []
    return way_of(failure.summary).removeprefix("rank ") + "".join(f" at {way_of(line)}" for line in lines[-1:])


def way_of_mismatch(what: str, is_exact: bool, result: Result) -> str:
    """Where rounding is possible, its pattern depends on the processor, and only the order of the error does not."""
    if result.actual is None or result.golden is None:
        return what
    if is_exact:
        return f"{what} of exact inputs"
    actual, golden = result.actual.double(), result.golden.double()
    finite = golden.isfinite()
    is_slight = (actual - golden)[finite].norm() <= _GROSS * golden[finite].norm()
    return f"{what} {'slightly' if is_slight else 'far'} off"
