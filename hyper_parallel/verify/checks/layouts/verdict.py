"""From the ranks' traces of one case to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...numerics.geometry import Layout, Mesh
from ...specs import moves
from ...specs.derived import is_unusual
from .case import Case
from .goldens import GoldenFailure, means_no_backward
from .judge import LocalPart, ShardedResult, weighted_pieces
from .problems import Problem, as_array
from .rank_work import Raised, Trace, is_slip

CANNOT_EXPRESS = "the host cannot express these inputs"
TOO_LARGE = "its tensors would be too large on this mesh"
UNAVAILABLE = "the rule calls another framework"


class Skip(NamedTuple):
    """Why a call was not judged."""

    reason: str
    error: str = ""
    #: The golden is at fault, and not merely undefined at these sizes.
    is_broken: bool = False

    @staticmethod
    def of(failure: GoldenFailure) -> "Skip":
        how = "fails" if failure.is_broken else "is undefined"
        return Skip(
            f"the golden {how} at these sizes ({str(failure).partition(':')[0]})", str(failure), failure.is_broken
        )


@dataclass
class Failure:
    #: Where it showed: output, repeat (the second, cached call), gradient, input, written (an input that one device
    #: changes too), ranks, claim, kernel, rule or hang.
    stage: str
    text: str
    symptom: str = ""
    subject: str = ""  # "output 1", "the gradient of x2"
    claim: LocalPart | None = None
    sharded: ShardedResult | None = None
    place: str = ""
    raised: str = ""  # the name of the exception, for a crash
    #: For a gradient: by output, the layout of the gradient that backward started from.
    grad_outputs: dict[int, Layout | None] = field(default_factory=dict)


@dataclass
class Outcome:
    case: Case
    verdict: str  # sound, wrong, crashed, refused, unsupported or skipped
    failure: Failure | None = None
    note: str = ""  # why it was refused
    ran_backward: bool = False
    claims: tuple[Layout | None, ...] = ()
    problems: Sequence[Problem] = ()  # of the first call, and of the second
    #: The collectives that rank 0 entered in the first call, less a fused operator's own.
    added: tuple[str, ...] = ()
    #: Why it was skipped, or else why its second call was.
    skip: Skip | None = None
    called_again: bool = False
    #: Where the golden gives no gradients: whether the operator does.
    has_backward: bool = False


def decide(case: Case, problems: Sequence[Problem], calls: Sequence[Sequence[Trace]]) -> Outcome:
    """``calls`` has every rank's trace of the first call; and of the second, with backward, if there was one.

    Where there are three, only the third needed gradients.
    """
    problem, first = problems[0], calls[0]
    raised = [trace.raised for trace in first]
    if all(error and error.kind == "refused" for error in raised):
        return Outcome(case, "refused", note=raised[0].text if raised[0] else "", problems=problems)
    if is_unusual(problem.sample) and _is_loud(raised):
        return Outcome(case, "unsupported", note=next(filter(None, raised)).text, problems=problems)
    if lacking := next((error for error in raised if error and error.kind == "unavailable"), None):
        return Outcome(case, "skipped", skip=Skip(UNAVAILABLE, lacking.text))
    failure = _errors(raised) or _outputs(case.mesh, problem, first)[0]
    modified = next((trace.modified for trace in first if trace.modified), None)
    if modified and failure is None:
        failure = Failure("input", modified)
    claims, asked = (
        tuple([part.layout for part in first[0].outputs]),
        moves.ends(problem.spec, case.combination.layouts)[1],
    )
    if failure is None and problem.spec.family == moves.FAMILY and claims != (asked,):
        failure = Failure("output", "its values are right, but another layout was asked for", "target", "the output")
        failure.claim = first[0].outputs[0]
    ran_backward, has_backward, called_again = False, False, len(calls) > 1 and failure is None
    if called_again:
        failure, ran_backward = _second_call(case, problems[1], first, calls[1])
    if len(calls) > 2 and failure is None and problems[1].gradients is None:
        failure, has_backward = (None, False) if is_unusual(problem.sample) else _without_golden(calls[2])
    elif len(calls) > 2 and failure is None:
        failure, ran_backward = _call_for_gradients(case, problems[1], calls[2])
    verdict = "sound" if failure is None else "crashed" if failure.stage in ("kernel", "rule", "hang") else "wrong"
    fusion = problem.spec.fusion  # a fused kernel's own collectives are no addition: one, or for the others any number
    added = first[0].collectives[: None if fusion is None else -1 if fusion.inputs else 0]
    return Outcome(case, verdict, failure, "", ran_backward, claims, problems, added, None, called_again, has_backward)


def _is_loud(raised: Sequence[Raised | None]) -> bool:
    """The program stops with an error, on some rank. An unusual call may end so."""
    errors = [error for error in raised if error and error.kind != "deadlock"]
    return any(error.kind != "refused" for error in errors) and not any(is_slip(error.text) for error in errors)


def _errors(raised: Sequence[Raised | None]) -> Failure | None:
    if not any(raised):
        return None
    first = {}
    for rank, error in reversed(list(enumerate(raised))):
        first[error.kind if error else "returned"] = rank, error or Raised("")
    if "impossible" in first:
        return Failure("claim", first["impossible"][1].text.partition(": ")[2])
    if "crashed" in first:
        rank, error = first["crashed"]
        # Where the plain kernel fails on what the rule let through, the fault is in accepting it.
        stage = "kernel" if error.after_rule else "rule"
        name = error.text.partition(":")[0]
        return Failure(stage, f"rank {rank} raised {error.text}", name, place=error.place, raised=name)
    if "refused" in first:
        rank, error = first["refused"]
        other = first["returned" if "returned" in first else "deadlock"][0]
        text = f"rank {rank} refuses ({error.text}), while rank {other} goes ahead"
        return Failure("ranks", text, "hang" if "deadlock" in first else "")
    error = first["deadlock"][1]
    return Failure("kernel" if error.after_rule and not error.place else "hang", error.text.partition(": ")[2], "hang")


def _outputs(mesh: Mesh, problem: Problem, traces: Sequence[Trace]) -> tuple[Failure | None, Problem]:
    count = len(problem.expected)
    for rank, trace in enumerate(traces):
        if len(trace.outputs) != count:
            text = f"rank {rank} returns {len(trace.outputs)} outputs, and one device returns {count}"
            return Failure("output", text, "count"), problem
    if problem.spec.random and (claim := traces[0].outputs[0].layout) is not None:
        pieces = [trace.outputs[0].local for trace in traces]
        drawn = ShardedResult(mesh, pieces, problem.expected[0], problem.outputs[0].dtype, False).assembled(claim)
        problem = problem if drawn is None else problem.with_draws(drawn)
    for index, expected in enumerate(problem.expected):
        subject = "the output" if count == 1 else f"output {index}"
        if problem.spec.in_place:
            subject = "the written input" if index else "the output"
        parts = [trace.outputs[index] for trace in traces]
        dtype = problem.outputs[index].dtype
        failure = _tensor("output", subject, mesh, parts, expected, dtype, problem, problem.own_errors[index])
        if failure:
            # A random operator's golden follows the claim, so no other layout can be held against it.
            failure.symptom = "draws" if problem.spec.random and failure.symptom == "values" else failure.symptom
            return failure, problem
    for position, left in problem.written.items():
        subject = f"{problem.spec.operand_name(position)}, which the call writes to,"
        parts = [trace.written[position] for trace in traces]
        if failure := _tensor("written", subject, mesh, parts, as_array(left), left.dtype, problem):
            return failure, problem
    return None, problem


def _tensor(
    stage: str,
    subject: str,
    mesh: Mesh,
    parts: Sequence[LocalPart],
    expected: np.ndarray,
    dtype: torch.dtype,
    problem: Problem,
    own_error: float = 0,
) -> Failure | None:
    sharded = ShardedResult(
        mesh, weighted_pieces(mesh, parts), expected, dtype, problem.spec.exact, problem.lowest_precision, own_error
    )
    mismatch = sharded.against_claims(parts)
    return mismatch and Failure(stage, mismatch.text, mismatch.symptom, subject, parts[0], sharded)


def _second_call(
    case: Case, problem: Problem, first: Sequence[Trace], second: Sequence[Trace]
) -> tuple[Failure | None, bool]:
    raised = [trace.raised for trace in second]
    if all(error and error.kind == "refused" for error in raised):
        return Failure("repeat", f"it is refused ({raised[0].text if raised[0] else ''})"), False
    if is_unusual(problem.sample) and _is_loud(raised):
        return None, False
    failure = _errors(raised)
    if failure is None:
        failure, problem = _outputs(case.mesh, problem, second)
    if failure is None and [part.layout for part in first[0].outputs] != [part.layout for part in second[0].outputs]:
        failure = Failure("repeat", "its outputs have other layouts")
    if failure is not None:
        if failure.symptom != "draws":  # those of the first call agreed by luck
            failure.stage = "repeat"
        return failure, False
    return _gradients(case, problem, second)


def _call_for_gradients(case: Case, problem: Problem, traces: Sequence[Trace]) -> tuple[Failure | None, bool]:
    raised = [trace.raised for trace in traces]
    if all(error and error.kind == "refused" for error in raised) or (is_unusual(problem.sample) and _is_loud(raised)):
        return None, False
    if (failure := _errors(raised)) is None:
        failure, problem = _outputs(case.mesh, problem, traces)
    if failure is None:
        return _gradients(case, problem, traces)
    symptom = "error" if failure.raised else failure.symptom
    return replace(
        failure, stage="gradient", text=f"when the inputs need gradients, {failure.text}", symptom=symptom
    ), False


def _without_golden(traces: Sequence[Trace]) -> tuple[Failure | None, bool]:
    """No gradient can be judged. An error still can, and it shows whether the operator has a backward at all."""
    steps: list[Sequence[Any]] = [[trace.raised for trace in traces], *zip(*[trace.gradients for trace in traces])]
    for step in steps:
        errors = [found if isinstance(found, Raised) else None for found in step]
        if all(error and (error.is_deliberate or means_no_backward(error.text)) for error in errors):
            return None, False
        if failure := _errors(errors):
            return replace(failure, stage="gradient", text=f"with gradients, {failure.text}", symptom="error"), True
    return None, any(part and part.local.any() for step in steps[1:] for found in step for part in found)


def _gradients(case: Case, problem: Problem, traces: Sequence[Trace]) -> tuple[Failure | None, bool]:
    ran = False
    for grad_outputs, *passes in zip(traces[0].grad_outputs, *[trace.gradients for trace in traces]):
        errors = [found if isinstance(found, Raised) else None for found in passes]
        if all(error and error.kind == "refused" for error in errors):
            continue
        if is_unusual(problem.sample) and _is_loud(errors):
            continue
        if failure := _errors(errors):
            text = f"in backward, {failure.text}"
            return replace(failure, stage="gradient", text=text, symptom="error", grad_outputs=grad_outputs), True
        ran = True
        for position, expected in enumerate(problem.gradients or ()):
            if case.combination.layouts[position] is not None:
                found = [gradients[position] for gradients in passes if not isinstance(gradients, Raised)]
                if failure := _gradient(case, problem, position, found, expected):
                    return replace(failure, grad_outputs=grad_outputs), True
    return None, ran


def _gradient(
    case: Case, problem: Problem, position: int, found: Sequence[LocalPart | None], expected: np.ndarray | None
) -> Failure | None:
    subject = f"the gradient of {problem.spec.operand_name(position)}"
    parts = [part for part in found if part is not None]
    if not parts and (expected is None or not expected.any()):
        return None
    if len(parts) < len(found):
        return Failure("gradient", f"rank {found.index(None)} gets none, though one device does", "lost", subject)
    if expected is None:
        expected = np.zeros(problem.shapes[position])
    return _tensor("gradient", subject, case.mesh, parts, expected, torch.float64, problem)
