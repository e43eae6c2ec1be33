"""One case on a rank, step by step: inputs, reference, call, verdict."""

import copy
import inspect
import traceback
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...hosts.host import is_deliberate
from ...numerics import trees, values
from ...numerics.comparison import same_bits
from ...numerics.values import Range
from ...ranks.pool import GOLDEN, OPERATOR, VERIFIER, Step
from ...results.account import way_of
from ...results.documents import PASSED, DocumentCase
from ...results.errors import UsageError, one_line
from ...sanitizer.watch import watched
from ...standards.limits import DUAL
from ..options import Options
from ..run import Outcome
from . import outputs, vocabulary
from .memory import memory_limit, require_room
from .options import standard_of
from .outcomes import Reporter, name_of
from .phrases import CannotRun
from .plan import Case
from .program import Program, absence
from .rows import Row
from .tables import dtype_name

_PACKAGE = str(Path(__file__).parent)

T = TypeVar("T")
Steps = Generator[Step, Any, T]


class _CallRaised(Exception):
    """The cause is the operator's own error."""


@dataclass
class _Prepared:
    inputs: tuple[Any, ...]
    bounds: Range | None
    goldens: outputs.Outputs
    #: The reference's own copies, as it left them.
    reference_inputs: tuple[Any, ...] = ()
    precise: outputs.Outputs | None = None


class CaseRun:
    def __init__(
        self, case: Case, program: Program, stated: Range | None, options: Options, reporter: Reporter
    ) -> None:
        self._case, self._program, self._stated, self._options = case, program, stated, options
        self._reporter, self._say = reporter, reporter.say

    def steps(self) -> Steps[tuple[DocumentCase, Outcome]]:
        """Where a shape or a value is our own choice and is refused, the row's alternatives are tried."""
        first, refused_with = self._case.row, ""
        unusable: tuple[DocumentCase, Outcome] | None = None
        for row in [first, *first.alternatives] if self._program.make_inputs is None else [first]:
            result = self._result = self._case.blank(row)
            if unusable is not None and row.shape != first.shape:
                result.notes.append(self._say("other-shape"))
            try:
                outcome = yield from self._attempt(row)
            except CannotRun as problem:
                outcome = self._reporter.not_run(result, problem)
                if problem.key not in ("reference-raised", "not-finite", "value-outside"):
                    return result, outcome
                unusable = unusable or (result, outcome)
            except _CallRaised as raised:
                error = raised.__cause__ or raised
                unusable, refused_with = (result, self._raised(error)), type(error).__name__
                if not first.call_may_refuse or _is_accident(error):
                    break
            else:
                why = f"the call refuses a shape that the document does not list, with {refused_with}"
                outcome.parts_not_owed = {f"{name_of(result)} # first shape": why} if refused_with else {}
                return result, outcome
        assert unusable is not None
        return unusable

    def _attempt(self, row: Row) -> Steps[Outcome]:
        if problem := row.unreadable or (row.unclear if self._program.make_inputs is None else None):
            raise problem
        yield Step(GOLDEN)
        prepared = self._prepare(row)
        if row.expects is not None:
            yield Step(OPERATOR)
            return self._expect_error(row, prepared)
        verdict = yield from self._judge(prepared)
        if verdict.is_cancellation and prepared.bounds is not None and self._stated is None:
            # The range was our choice, and the standard is one for well-conditioned inputs.
            self._result.notes.append(self._say("narrower-range"))
            yield Step(GOLDEN)
            prepared = self._with_goldens(row, values.narrow_range(prepared.bounds))
            verdict = yield from self._judge(prepared)
        if verdict.faults:
            yield Step(GOLDEN)
            verdict.pattern = self._cause(row, prepared, verdict) or verdict.pattern
        return self._conclude(prepared, verdict)

    def _cause(self, row: Row, prepared: _Prepared, verdict: outputs.Verdict) -> str | None:
        """Where rounding is to blame. It names an option only if this case passes with it."""
        precise = prepared.precise
        if precise is None and getattr(self._case.dtype, "is_floating_point", False):
            with suppress(Exception):  # it need not take float64
                precise = self._reference(self._inputs(row, prepared.bounds), torch.float64, widen=True)[0]

        def passes(standard: str, goldens: outputs.Outputs) -> bool:
            options = replace(self._options, standard=standard, threshold=None, rtol=None, atol=None)
            with suppress(UsageError, CannotRun):
                wide = precise if standard in DUAL else None
                return not outputs.judge(verdict.actuals, goldens, wide, self._case.dtype, options, self._say).faults
            return False

        if precise and outputs.is_more_exact(verdict.actuals, prepared.goldens, precise):
            helps = next((name for name in reversed(DUAL) if passes(name, prepared.goldens)), None)
            return self._say("more-exact") + (self._say("standard-helps", name=helps) if helps else "")
        if not verdict.is_cancellation:
            return None
        advice = self._say("standard-helps", name="cann") * passes("cann", prepared.goldens)
        return self._say("near-zero") + advice + self._say("range-helps") * (prepared.bounds is not None)

    def _prepare(self, row: Row) -> _Prepared:
        dtype, ranges = self._case.dtype, list[Range | None]([None])
        if self._program.make_inputs is None:
            if not isinstance(dtype, torch.dtype):
                raise CannotRun("unknown-dtype", dtype=dtype)
            require_room(row.shape or (), dtype)
            if row.value is None:
                ranges = [self._stated] if self._stated else [*values.usual_ranges(dtype)]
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
        shape, dtype = row.shape or (), self._case.dtype
        if self._program.make_inputs is not None:
            with _not_the_operators_fault("inputs-raised"), self._users_code(memory_share=0.25):
                takes_modes = "modes" in inspect.signature(self._program.make_inputs).parameters
                modes = {"modes": _copied(row.modes)} if takes_modes else {}
                made = self._program.make_inputs(_copied(row.written), dtype, **modes)
            if made is None or (isinstance(made, tuple | list) and not made):
                raise CannotRun("inputs-none")
            return tuple(made) if isinstance(made, tuple | list) else (made,)
        with _not_the_operators_fault("unloadable"):
            if bounds is not None:
                with suppress(ValueError):
                    return (values.Values(self._options.seed, self._case.id).in_range(shape, dtype, bounds),)
                raise CannotRun("range-outside", low=bounds[0], high=bounds[1], dtype=dtype_name(dtype))
            assert row.value is not None
            with suppress(ValueError):
                return (values.constant(shape, dtype, row.value),)
            raise CannotRun("value-outside", value=row.value, dtype=dtype_name(dtype))

    def _with_goldens(self, row: Row, bounds: Range | None) -> _Prepared:
        inputs, dtype = self._inputs(row, bounds), self._case.dtype
        with _not_the_operators_fault("reference-raised"):
            prepared = _Prepared(inputs, bounds, *self._reference(inputs, dtype))
            if standard_of(self._options) in DUAL:
                wide = torch.float64 if getattr(dtype, "is_floating_point", False) else dtype
                prepared.precise, _ = self._reference(inputs, wide, widen=True)
        return prepared

    def _reference(self, inputs: tuple[Any, ...], dtype: Any, widen: bool = False) -> tuple[outputs.Outputs, Any]:
        with self._users_code():
            own = _copied(inputs, widen)
            return outputs.cpu_copies(outputs.flattened(self._program.reference(own, dtype, "cpu"))), own

    def _call(self, prepared: _Prepared) -> outputs.Outputs:
        device, result = self._options.device, self._result
        if device != "cpu":
            prepared.inputs = trees.map_tensors(lambda each: each.to(device), prepared.inputs)
        for first in [each for each in prepared.inputs if isinstance(each, Tensor)][:1]:
            result.shape, result.numel = tuple(first.shape), first.numel()
        result.input_range = prepared.bounds
        try:
            with self._users_code(), watched(device):
                actuals = outputs.flattened(self._program.call(prepared.inputs, self._case.dtype, device))
                result.device = next((each.device.type for each in actuals if each is not None), device)
                return outputs.cpu_copies(actuals)
        except CannotRun:
            raise
        except (Exception, SystemExit) as error:
            raise absence(error) or _CallRaised() from error

    def _judge(self, prepared: _Prepared) -> Steps[outputs.Verdict]:
        yield Step(OPERATOR)
        actuals = self._call(prepared)
        yield Step(VERIFIER)
        with _not_the_operators_fault("unloadable"):
            dtype = self._case.dtype
            return outputs.judge(actuals, prepared.goldens, prepared.precise, dtype, self._options, self._say)

    def _conclude(self, prepared: _Prepared, verdict: outputs.Verdict) -> Outcome:
        result, metrics = self._result, [each.metrics for each in verdict.comparisons]
        has_empty_input = any(isinstance(each, Tensor) and not each.numel() for each in prepared.reference_inputs)
        is_designed = has_empty_input or self._case.row.table == "BOUNDARY_VALUES"
        if not (verdict.faults or is_designed or any(each.numel() for each in trees.tensors(prepared.goldens))):
            raise CannotRun("empty" if prepared.bounds is None else "no-output")
        result.outputs = [each.to_dict() for each in verdict.comparisons]
        for name in ("mere", "mare", "max_abs_error", "mean_abs_error", "cosine"):
            figures = [each["metrics"][name] for each in result.outputs if each["metrics"][name] is not None]
            setattr(result, name, (min if name == "cosine" else max)(figures, default=None))
        result.compared = sum(each.elements - (each.nonfinite_matched or 0) for each in metrics)
        result.notes += dict.fromkeys(verdict.notes)
        if any(each.nonfinite_matched for each in metrics):
            result.notes.append(self._say("non-finite"))
        pairs = zip(prepared.inputs, prepared.reference_inputs)
        if not all(same_bits(ours, theirs) for ours, theirs in pairs if isinstance(ours, Tensor)):
            result.notes.append(self._say("inputs-differ"))
        if not verdict.faults:
            result.status = PASSED
            return Outcome()
        reason, way = "; ".join(verdict.faults), "; ".join(verdict.ways)
        return self._reporter.failed(result, "mismatch", "title-mismatch", reason, way, verdict.pattern or "")

    def _expect_error(self, row: Row, prepared: _Prepared) -> Outcome:
        try:
            self._call(prepared)
        except _CallRaised as raised:
            error = raised.__cause__ or raised
            if not _is_expected(error, row):
                return self._raised(error)
            self._result.status, self._result.device = PASSED, self._options.device
            self._result.notes.append(self._say("refused-as-expected", error=one_line(error)[:200]))
            return Outcome()
        return self._reporter.failed(self._result, "mismatch", "title-not-refused", self._say("not-refused"))

    def _raised(self, error: BaseException) -> Outcome:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_PACKAGE)]
        self._result.device, picture = self._options.device, "".join(traceback.format_list(frames[-4:]))
        reason, way = self._say("call-raised", error=one_line(error)[:500]), way_of(one_line(error))
        return self._reporter.failed(self._result, "crash", "title-raised", reason, way, picture=picture)

    @contextmanager
    def _users_code(self, memory_share: float = 0.8) -> Iterator[None]:
        values.seed_global_generators(self._options.device, self._options.seed, self._case.id)
        with memory_limit(memory_share, self._options.device):
            yield


def _copied(inputs: Any, widen: bool = False) -> Any:
    """On the CPU, and sharing nothing with ``inputs``."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = torch.float64 if widen and value.is_floating_point() else value.dtype
            return value.detach().to("cpu", dtype, copy=True).requires_grad_(value.requires_grad)
        with suppress(TypeError, RuntimeError):  # a handle of some kind
            return copy.deepcopy(value)
        return value

    return trees.pytree.tree_map(copied, inputs)


def _is_expected(error: BaseException, row: Row) -> bool:
    assert row.expects is not None
    text = " ".join([*(each.__name__ for each in type(error).__mro__), str(error)])
    if named := row.expects_named:
        return named in text or vocabulary.ERROR_NUMBERS.get(named, named) in text
    is_unrelated = vocabulary.BREAKDOWN.search(str(error)) or (row.expects is Exception and _is_accident(error))
    return isinstance(error, row.expects) and not is_unrelated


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
