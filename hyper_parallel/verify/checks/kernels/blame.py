"""Whose fault a failure is. Each answer comes with its evidence, and None is an answer too."""

from typing import NamedTuple

import torch

from ...numerics.diagnosis import ENOUGH
from ...ranks import collective_log
from ...specs.fusion import Result, Role
from .calls import Part
from .contributions import read_contributions
from .judge import Fault
from .layers import Layers
from .messages import Manner
from .runner import Trial

_ALONE = "it happens with no other rank, too"
_STALE = "a buffer is stale: even with an identity weight, new values are right only once the call has been repeated"
_WAIT = "call wait() on its work before its output is read, or its input written"


class Blame(NamedTuple):
    part: str | None  # communication, computation or fusion
    because: str
    fix: str | None = None


def blame_failure(trial: Trial, layers: Layers) -> Blame:
    """For a crash or a hang."""
    assert trial.failure is not None
    logs, hung = trial.collectives, trial.failure.kind == "hang"
    if len(trial.parts) > 1 and not (hung or trial.strayed or layers.as_whole_job(trial).failed):
        return Blame("communication", "the same calls are right when their group is the whole job")
    if trial.layer == "computation" and not trial.strayed:
        return Blame("computation", "it happens with no other rank")
    missing = collective_log.absence if hung else collective_log.skipped
    if evidence := trial.strayed or collective_log.mismatch(logs) or missing(logs):
        return Blame("communication", evidence)
    alone = None if hung else layers.alone(trial)
    return Blame("computation", _ALONE) if alone is not None and alone.fails_like(trial) else Blame(None, "")


def blame_timing(trial: Trial, fault: Fault, layers: Layers) -> Blame | None:
    """A result that is read too early, or left from an earlier call, is wrong on one rank too."""
    if fault.kind == "input-modified" or fault.aspect not in ("", "values", "gradient") or trial.strayed:
        return None
    waiting = layers.waiting_at_once(trial)
    if not waiting.failed and (begun := waiting.responses[fault.rank].left_running):
        because = f"the same calls are right when the {' and the '.join(dict.fromkeys(begun))} is waited for at once"
        return Blame("communication", because, _WAIT)
    if fault.aspect == "values" and layers.plan.size > 1 and layers.lags(trial.dtype):
        return Blame("communication", _STALE, "write and wait for each buffer in the call that reads it")
    return None


def blame_fault(trial: Trial, fault: Fault, layers: Layers) -> Blame:
    if trial.layer == "computation":  # a backward may leave the group that its forward kept to
        return Blame("communication", trial.strayed) if trial.strayed else Blame("computation", "")
    if fault.kind == "input-modified" or fault.aspect == "overwritten":
        alone = layers.alone(trial)
        is_alike = alone and any((own.kind, own.aspect) == (fault.kind, fault.aspect) for own in alone.faults)
        return Blame("computation", _ALONE) if is_alike else Blame(None, "")
    if evidence := trial.strayed or collective_log.mismatch(trial.collectives):
        return Blame("communication", evidence)
    alone = layers.alone(trial)
    if alone is not None and alone.fault(fault.kind):
        return Blame("computation", _ALONE)
    reading, fusion = read_contributions(fault), fault.call.fusion
    if reading and reading.decisive:
        return Blame("communication", reading.text)
    if fault.aspect == "replicas":
        return Blame("communication", "each rank has added the contributions in an order of its own")
    if fault.aspect == "values" and fault.call.results[fault.output] is Result.MOVED_IF_WANTED:
        return Blame("communication", reading.text if reading else "the gathered input has met no computation")
    if alone is None or alone.failure is not None:
        return _without_isolation(trial, fault, layers)
    if fault.kind == "nondeterministic":
        return Blame("communication" if fusion.exchange.sums else None, "on one rank, repeats give the same bits")
    if fault.aspect == "gradient":
        # A lost or repeated block spoils whole rows of a gradient that has travelled.
        travels = fault.operand in fault.call.names(Role.INPUT, *[Role.WEIGHT] * fusion.multiplies_first)
        rows = None if fault.result.wrong is None else torch.atleast_2d(fault.result.wrong).flatten(0, -2)
        in_blocks = rows is None or rows[rows.any(1)].double().mean() > 0.3
        return Blame("communication" if travels and in_blocks else None, "on one rank, backward is right")
    if not fusion.computes or fault.aspect == "form":
        return Blame("communication", reading.text if reading else "on one rank the result is right")
    copying = trial if trial.layer == "communication" else layers.together("communication", trial.case, trial.dtype)
    # A later call with other strides may have a fault of its own.
    if (copied := copying.fault("mismatch")) and (copied.number <= fault.number or not copied.call.manner.layouts):
        return _with_identity(copying, copied, layers)
    if copying.failure is not None:
        return Blame(None, "with an identity weight the ranks crash or hang")
    if not layers.again(trial, fault.part).failed:
        return Blame(None, "the same calls are right when they are made again, so their passes clear no part")
    return Blame("fusion", "the same case is right on one rank, and on all ranks with an identity weight")


def _without_isolation(trial: Trial, fault: Fault, layers: Layers) -> Blame:
    """A contribution in the wrong place is the communication's doing, whatever the computation does."""
    if trial.layer == "fused" and fault.kind == "mismatch" and fault.call.fusion.computes and not fault.operand:
        copied = layers.together("communication", trial.case, trial.dtype).fault("mismatch")
        if (reading := copied and read_contributions(copied)) and reading.decisive:
            return Blame("communication", reading.text)
    return Blame(None, "the kernel does not run on one rank, so its parts cannot be told apart")


def _with_identity(trial: Trial, fault: Fault, layers: Layers) -> Blame:
    """The computation is right alone, and the result is wrong even when the weight only copies."""
    reading, call, wrong = read_contributions(fault), fault.call, fault.result.wrong
    if reading and reading.decisive:
        return Blame("communication", reading.text)
    weights = [] if call.fusion.multiplies_first or fault.output else call.names(Role.WEIGHT)
    if weights and wrong is not None and not torch.equal(wrong, wrong.flip(-1)):
        # With the weight's columns reversed, damage to the gathered input moves with them. Later damage stays.
        flipped = call.changed(call.label, weights, lambda weight: weight.flip(-1), manner=Manner())
        again = layers.again(trial, Part(fault.part.members, [flipped])).fault("mismatch")
        if again is not None and again.place == fault.place and again.result.wrong is not None:
            if torch.equal(again.result.wrong.flip(-1), wrong):
                return Blame("communication", f"rank {fault.rank} multiplies other values than those that were sent")
            if torch.equal(again.result.wrong, wrong) and wrong.sum() >= ENOUGH:
                return Blame("fusion", "the gathered values are right, and so is the matmul on one rank")
    if reading:
        return Blame("communication", reading.text)
    return Blame(
        None,
        "the computation is right alone, and the error stays with an identity weight, "
        "but no rank's contribution is moved, missing, repeated or rescaled",
    )
