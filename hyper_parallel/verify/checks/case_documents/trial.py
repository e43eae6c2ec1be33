"""One case, on a rank: inputs, reference, call, verdict.

It is a generator that pauses before each part, so that a crash or a hang is laid at the right door.
"""

import random
import traceback
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...hosts.host import is_deliberate
from ...results.account import way_of
from ...results.documents import FAILED, PASSED, DocumentCase, Phrasebook
from ...results.errors import UsageError, one_line
from ...standards.limits import DUAL
from . import inputs as making
from . import outputs
from .findings import Fault, Outcome
from .inputs import Range
from .options import DocumentOptions
from .plan import Case
from .program import Program, absence
from .rows import Row
from .words import CannotRun

_PACKAGE = str(Path(__file__).parent)


class _CallRaised(Exception):
    """The cause is the operator's own error."""


@dataclass
class _Prepared:
    inputs: tuple[Any, ...]
    bounds: Range | None
    goldens: outputs.Outputs
    #: The reference's own copies of the inputs, as it left them.
    used: tuple[Any, ...] = ()
    precise: outputs.Outputs | None = None


@dataclass
class Trial:
    case: Case
    program: Program
    stated: Range | None
    options: DocumentOptions
    say: Phrasebook

    def steps(self) -> Generator[str, None, Outcome]:
        rows = [self.case.row, *self.case.row.alternatives]
        if self.program.make_inputs is not None:
            del rows[1:]
        refusal: Outcome | None = None
        refused = ""
        for row in rows:
            result = self.case.blank(row)
            if refusal is not None and row.shape != self.case.row.shape:
                result.notes.append(self.say("other-shape"))
            try:
                return replace((yield from self._attempt(row, result)), refusal=refused)
            except CannotRun as problem:
                result.reason = problem.told(self.say)
                refusal = refusal or Outcome(result, key=problem.key)
                if problem.key not in ("reference-raised", "not-finite", "value-outside"):
                    return Outcome(result, key=problem.key)
            except _CallRaised as raised:
                error = raised.__cause__ or raised
                refusal, refused = self._crash(result, error), type(error).__name__
                if not self.case.row.call_may_refuse or _is_accident(error):
                    break
        assert refusal is not None
        return refusal

    def _attempt(self, row: Row, result: DocumentCase) -> Generator[str, None, Outcome]:
        problem = row.unreadable or (row.unclear if self.program.make_inputs is None else None)
        if problem is not None:
            raise problem
        yield "reference"
        prepared = self._prepare(row)
        if row.expects is not None:
            yield "call"
            return self._expect_error(row, prepared, result)
        verdict = yield from self._judge(prepared, result)
        if verdict.is_cancellation and prepared.bounds is not None and self.stated is None:
            # The range was our choice, and the standard is one for well-conditioned inputs.
            result.notes.append(self.say("calmer-range"))
            yield "reference"
            prepared = self._with_goldens(row, making.calm_part(prepared.bounds))
            verdict = yield from self._judge(prepared, result)
        return self._conclude(prepared, verdict, result)

    def _prepare(self, row: Row) -> _Prepared:
        is_random = self.program.make_inputs is None and row.value is None
        if self.program.make_inputs is None:
            if not isinstance(self.case.dtype, torch.dtype):
                raise CannotRun("unknown-dtype", dtype=self.case.dtype)
            making.require_room(row.shape or (), self.case.dtype)
        ranges: list[Any] = [None]
        if is_random:
            ranges = [self.stated] if self.stated else making.usual_ranges(self.case.dtype)
        if row.expects is not None:
            return _Prepared(self._inputs(row, ranges[0]), ranges[0], [])
        shares, problems = {}, []
        for bounds in ranges:
            try:
                prepared = self._with_goldens(row, bounds)
            except CannotRun as problem:
                if problem.key != "reference-raised":
                    raise
                problems.append(problem)
                continue
            shares[bounds] = outputs.finite_share(prepared.goldens)
            if shares[bounds] == 1 and not outputs.all_zero(prepared.goldens):
                return prepared
        if not shares:
            raise problems[0]
        best = max(shares, key=shares.__getitem__)
        # NaN or infinity throughout proves nothing, unless that is what the row set out to see.
        if not shares[best] and (row.table != "BOUNDARY_VALUES" or row.origin != "document"):
            raise CannotRun("not-finite")
        return prepared if prepared.bounds == best else self._with_goldens(row, best)

    def _inputs(self, row: Row, bounds: Range | None) -> tuple[Any, ...]:
        self._seed()
        if self.program.make_inputs is not None:
            with _not_the_operators_fault("inputs-raised"), making.memory_limit(0.25, self.options.device):
                made = self.program.make_inputs(making.copied((row.written,))[0], self.case.dtype)
            if made is None or (isinstance(made, tuple | list) and not made):
                raise CannotRun("inputs-none")
            return tuple(made) if isinstance(made, tuple | list) else (made,)
        with _not_the_operators_fault("unloadable"):
            if bounds is not None:
                return (making.random_input(row.shape or (), self.case.dtype, bounds),)
            assert row.value is not None
            return (making.constant_input(row.shape or (), self.case.dtype, row.value),)

    def _with_goldens(self, row: Row, bounds: Range | None) -> _Prepared:
        inputs = self._inputs(row, bounds)
        with _not_the_operators_fault("reference-raised"), making.memory_limit(0.8, self.options.device):
            used = making.copied(inputs)
            prepared = _Prepared(inputs, bounds, self._reference(used, self.case.dtype), used)
            if self.options.deciding in DUAL:
                wide = torch.float64 if getattr(self.case.dtype, "is_floating_point", False) else self.case.dtype
                prepared.precise = self._reference(making.copied(inputs, widen=True), wide)
        return prepared

    def _reference(self, inputs: tuple[Any, ...], dtype: Any) -> outputs.Outputs:
        self._seed()
        return outputs.kept(outputs.flattened(self.program.reference(inputs, dtype, "cpu")))

    def _call(self, prepared: _Prepared, result: DocumentCase) -> outputs.Outputs:
        device = self.options.device
        if device != "cpu":
            prepared.inputs = making.with_tensors(prepared.inputs, lambda each: each.to(device), lambda each: each)
        first = next((each for each in prepared.inputs if isinstance(each, torch.Tensor)), None)
        if first is not None:
            result.shape, result.numel = tuple(first.shape), first.numel()
        result.input_range = prepared.bounds
        self._seed()
        try:
            with making.memory_limit(0.8, device), _new_memory_poisoned(device):
                actuals = outputs.flattened(self.program.call(prepared.inputs, self.case.dtype, device))
                result.device = next((each.device.type for each in actuals if each is not None), device)
                return outputs.kept(actuals)
        except CannotRun:
            raise
        except (Exception, SystemExit) as error:
            raise absence(error) or _CallRaised() from error

    def _judge(self, prepared: _Prepared, result: DocumentCase) -> Generator[str, None, outputs.Verdict]:
        yield "call"
        actuals = self._call(prepared, result)
        yield "comparison"
        with _not_the_operators_fault("unloadable"):
            return outputs.judge(actuals, prepared.goldens, prepared.precise, self.case.dtype, self.options, self.say)

    def _conclude(self, prepared: _Prepared, verdict: outputs.Verdict, result: DocumentCase) -> Outcome:
        goldens = [each for each in prepared.goldens if each is not None]
        has_empty_input = any(isinstance(each, torch.Tensor) and not each.numel() for each in prepared.used)
        is_designed = has_empty_input or self.case.row.table == "BOUNDARY_VALUES"
        if not (verdict.faults or is_designed or any(each.numel() for each in goldens)):
            raise CannotRun("empty" if prepared.bounds is None else "no-output")
        result.outputs = [each.to_dict() for each in verdict.comparisons]
        for name in ("mere", "mare", "max_abs_error", "mean_abs_error", "cosine"):
            figures = [each["metrics"][name] for each in result.outputs if each["metrics"][name] is not None]
            setattr(result, name, (min if name == "cosine" else max)(figures, default=None))
        result.compared = sum(
            each.metrics.elements - (each.metrics.nonfinite_matched or 0) for each in verdict.comparisons
        )
        result.notes += dict.fromkeys(verdict.notes)
        if any(each.metrics.nonfinite_matched for each in verdict.comparisons):
            result.notes.append(self.say("non-finite"))
        if not outputs.same_values(prepared.inputs, prepared.used):
            result.notes.append(self.say("inputs-differ"))
        if not verdict.faults:
            result.status = PASSED
            return Outcome(result)
        result.status, result.reason = FAILED, "; ".join(verdict.faults)
        hint = self.say("near-zero") if verdict.is_cancellation else verdict.pattern
        return Outcome(result, Fault("mismatch", "title-mismatch", hint, way="; ".join(verdict.ways)))

    def _expect_error(self, row: Row, prepared: _Prepared, result: DocumentCase) -> Outcome:
        assert row.expects is not None
        try:
            self._call(prepared, result)
        except _CallRaised as raised:
            error = raised.__cause__ or raised
            if not isinstance(error, row.expects) or (row.expects is Exception and _is_accident(error)):
                return self._crash(result, error)
            result.status, result.device = PASSED, self.options.device
            result.notes.append(self.say("refused-as-expected", error=one_line(error)[:200]))
            return Outcome(result)
        result.status, result.reason = FAILED, self.say("not-refused")
        return Outcome(result, Fault("mismatch", "title-not-refused"))

    def _crash(self, result: DocumentCase, error: BaseException) -> Outcome:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_PACKAGE)]
        result.status, result.reason = FAILED, self.say("call-raised", error=one_line(error)[:500])
        result.device = self.options.device
        picture = "".join(traceback.format_list(frames[-4:]))
        return Outcome(result, Fault("crash", "title-raised", picture=picture, way=way_of(one_line(error))))

    def _seed(self) -> None:
        """By the case's name, so that it has the same inputs when it runs alone."""
        seed = zlib.crc32(f"{self.options.seed} {self.case.id}".encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


def _is_accident(error: BaseException) -> bool:
    """An operator refuses with a ``raise``, or with the error of a library that checks its arguments."""
    slips = (AttributeError, KeyError, ZeroDivisionError, RecursionError)
    return isinstance(error, SystemExit) or (isinstance(error, slips) and not is_deliberate(error))


@contextmanager
def _not_the_operators_fault(key: str) -> Iterator[None]:
    try:
        yield
    except (CannotRun, UsageError):
        raise
    except (Exception, SystemExit) as error:
        raise absence(error) or CannotRun(key, error=one_line(error)[:500]) from error


@contextmanager
def _new_memory_poisoned(device: str) -> Iterator[None]:
    """``torch.empty`` gives NaN. Else an output that is never written may hold what the reference just freed."""
    before = torch.get_deterministic_debug_mode()
    if device == "cpu":  # on a card, the mode would also choose other kernels
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
