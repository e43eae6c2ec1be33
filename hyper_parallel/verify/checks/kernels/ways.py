"""How a case fails, for known findings: words that are alike on every machine, and differ for another fault."""

import re

from torch import Tensor

from ...ranks import collective_log
from ...results.account import way_of
from ...results.errors import RankFailure

#: No rounding, in however narrow a type, makes an error this large beside the golden.
_GROSS = 0.2


def way_of_failure(failure: RankFailure) -> str:
    if failure.kind == "hang":
        logs = failure.collectives
        return f"hang {way_of(collective_log.mismatch(logs) or collective_log.absence(logs) or '')}".strip()
    # A bare assert has no message, and only its line tells it from another.
    lines = re.findall(r'^  File ".*\n    (\S.*)', failure.detail, re.MULTILINE) if failure.raised else []
    return way_of(failure.summary).removeprefix("rank ") + "".join(f" at {way_of(line)}" for line in lines[-1:])


def way_of_mismatch(what: str, is_exact: bool, actual: Tensor | None, golden: Tensor | None) -> str:
    """Where rounding is possible, its pattern depends on the processor, and only the order of the error does not."""
    if actual is None or golden is None:
        return what
    if is_exact:
        return f"{what} of exact inputs"
    actual, golden = actual.double(), golden.double()
    finite = golden.isfinite()
    is_slight = (actual - golden)[finite].norm() <= _GROSS * golden[finite].norm()
    return f"{what} {'slightly' if is_slight else 'far'} off"
