"""Whose fault a failure is. Each answer comes with its evidence, and None is an answer too."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from ....numerics.diagnosis import ENOUGH
from ....ranks import collective_log
from ..runner import Part
from .calls import Call
from .cases import Case
from .contributions import read_contributions
from .judge import Fault
from .trials import Trial

_ALONE = "it happens with no other rank, too"
_NOT_ALONE = "the kernel does not run on one rank, so its parts cannot be told apart"


class Blame(NamedTuple):
    part: str | None  # communication, computation or fusion
    because: str


class Inquiry(NamedTuple):
    """The experiments that blame may make."""

    #: The case on one-rank groups, with or without an identity weight. None if the kernel does not allow them.
    alone: Callable[[Case, torch.dtype, bool], Trial | None]
    #: The case with an identity weight.
    bare: Callable[[Case, torch.dtype], Trial]
    #: These very calls.
    again: Callable[[Trial, Part[Call]], Trial]


def blame_failure(trial: Trial, inquiry: Inquiry) -> Blame:
    """For a crash or a hang."""
    assert trial.failure is not None
    if trial.layer == "computation" and not trial.strayed:
        return Blame("computation", "it happens with no other rank")
    logs = trial.collectives
    hung = trial.failure.kind == "hang"
    missing = collective_log.absence if hung else collective_log.skipped
    if evidence := trial.strayed or collective_log.mismatch(logs) or missing(logs):
        return Blame("communication", evidence)
    alone = None if hung else inquiry.alone(trial.case, trial.dtype, trial.layer == "communication")
    if alone is not None and alone.fails_like(trial):
        return Blame("computation", _ALONE)
    return Blame(None, "")


def blame_fault(trial: Trial, fault: Fault, inquiry: Inquiry) -> Blame:
    if trial.layer == "computation":  # a backward may leave the group that its forward kept to
        return Blame("communication", trial.strayed) if trial.strayed else Blame("computation", "")
    if fault.kind == "input-modified" or fault.aspect == "overwritten":
        alone = inquiry.alone(trial.case, trial.dtype, trial.layer == "communication")
        is_alike = alone is not None and any(
            (own.kind, own.aspect) == (fault.kind, fault.aspect) for own in alone.faults
        )
        return Blame("computation", _ALONE) if is_alike else Blame(None, "")
    if evidence := trial.strayed or collective_log.mismatch(trial.collectives):
        return Blame("communication", evidence)
    alone = inquiry.alone(trial.case, trial.dtype, trial.layer == "communication")
    if alone is not None and alone.fault(fault.kind):
        return Blame("computation", _ALONE)
    is_right_alone = alone is not None and alone.failure is None
    reading = read_contributions(fault)
    if reading and reading.decisive:
        return Blame("communication", reading.text)
    spec = fault.call.spec
    if fault.aspect == "replicas":
        return Blame("communication", "each rank has added the contributions in an order of its own")
    if fault.aspect == "values" and fault.output >= spec.results:
        return Blame("communication", reading.text if reading else "the gathered input has met no computation")
    if not is_right_alone:
        return _without_isolation(trial, fault, inquiry)
    if fault.kind == "nondeterministic":
        return Blame("communication" if spec.reduces else None, "on one rank, repeats give the same bits")
    if fault.aspect == "gradient":
        # After a gather the weight's gradient is local. Otherwise a lost or repeated block spoils whole rows.
        is_local = spec.matmul == "after" and fault.output == 1
        rows = None if fault.wrong is None else fault.wrong.flatten(1)
        in_blocks = rows is None or rows[rows.any(1)].double().mean() > 0.3
        return Blame("communication" if in_blocks and not is_local else None, "on one rank, backward is right")
    if not spec.matmul or fault.aspect == "form":
        return Blame("communication", reading.text if reading else "on one rank the result is right")
    bare = trial if trial.layer == "communication" else inquiry.bare(trial.case, trial.dtype)
    laid_bare = bare.fault("mismatch")
    if laid_bare is None:
        if bare.failure is not None:
            return Blame(None, "with an identity weight the ranks crash or hang")
        if not inquiry.again(trial, fault.part).failed:
            return Blame(None, "the same calls are right when they are made again, so their passes clear no part")
        return Blame("fusion", "the same case is right on one rank, and on all ranks with an identity weight")
    return _with_identity(bare, laid_bare, inquiry)


def _without_isolation(trial: Trial, fault: Fault, inquiry: Inquiry) -> Blame:
    """A contribution in the wrong place is the communication's doing, whatever the computation does."""
    if trial.layer == "fused" and fault.kind == "mismatch" and fault.call.spec.matmul and fault.aspect != "gradient":
        laid_bare = inquiry.bare(trial.case, trial.dtype).fault("mismatch")
        reading = laid_bare and read_contributions(laid_bare)
        if reading and reading.decisive:
            return Blame("communication", reading.text)
    return Blame(None, _NOT_ALONE)


def _with_identity(trial: Trial, fault: Fault, inquiry: Inquiry) -> Blame:
    """The computation is right alone, and the result is wrong even when the weight only copies."""
    reading = read_contributions(fault)
    if reading and reading.decisive:
        return Blame("communication", reading.text)
    if (
        fault.call.spec.matmul == "after"
        and fault.wrong is not None
        and not torch.equal(fault.wrong, fault.wrong.flip(1))
    ):
        # With the weight's columns reversed, damage to the gathered input moves with them. Later damage stays.
        call = replace(fault.call, inputs=[(x1, x2.flip(1)) for x1, x2 in fault.call.inputs], in_place=())
        again = inquiry.again(trial, Part(fault.part.members, [call])).fault("mismatch")
        if again is not None and again.place == fault.place and again.wrong is not None:
            if torch.equal(again.wrong.flip(1), fault.wrong):
                return Blame("communication", f"rank {fault.rank} multiplies other values than those that were sent")
            if torch.equal(again.wrong, fault.wrong) and fault.wrong.sum() >= ENOUGH:
                return Blame("fusion", "the gathered values are right, and so is the matmul on one rank")
    if reading:
        return Blame("communication", reading.text)
    return Blame(
        None,
        "the computation is right alone, and the error stays with an identity weight, "
        "but no rank's contribution is moved, missing, repeated or rescaled",
    )
