"""Blame for an operator file: a result that is wrong in the same way with no other rank is the computation's doing."""

from contextlib import closing

from ...results.errors import RankFailure, UsageError
from ...results.operators import CaseResult
from ...standards.tolerance import Tolerance
from .messages import Mismatch
from .steps import check_open_case, open_case
from .workers import Workers

#: An operator that needs peers may wait for them for ever.
PATIENCE = 10


def fails_alike(lone: Workers, case: CaseResult, seen: Mismatch, tolerance: Tolerance, launches: int) -> bool:
    """``lone`` is a job of one rank. A file that does not run on one, or has other cases there, tells nothing."""
    with closing(lone):
        try:
            offered = [(each.labels, each.input_shapes) for each in lone.start().cases]
            if offered[case.number - 1 : case.number] != [(case.labels, case.input_shapes)]:
                return False
            lone.begin([case.number])
            open_case(lone, case.number)
            (verdict,) = check_open_case(lone, tolerance, launches)
        except (RankFailure, UsageError):
            return False
    return verdict.mismatch is not None and not verdict.hazards and _outline(verdict.mismatch) == _outline(seen)


def _outline(mismatch: Mismatch) -> tuple[str, int, bool]:
    """Before its diagnosis, a mismatch has a pattern only if it was never written, or is rounding."""
    return mismatch.path, mismatch.launch, bool(mismatch.pattern)
