"""What a rank holds of a document between requests: its cases, its functions, and the case under way."""

import ast
from collections.abc import Generator

import torch

from ...results.documents import Phrasebook
from . import outputs
from .document import Document
from .findings import Loaded, Outcome, Survey
from .options import DocumentOptions
from .plan import Plan
from .program import Program
from .scopes import Scopes
from .tables import dtype_name
from .trial import Trial
from .vocabulary import CALL, REFERENCE
from .words import PHRASES, CannotRun


class Bench:
    def __init__(self, document: Document, options: DocumentOptions) -> None:
        self._document, self._options, self._say = document, options, Phrasebook(PHRASES, options.language)
        scopes = Scopes(document.scripts, document.filename)
        self._program = Program(document, options, scopes)
        self._plan = Plan(document, options, scopes, self._say)
        self._steps: Generator[str, None, Outcome] | None = None

    def survey(self) -> Survey:
        plan = self._plan
        known = [dtype for dtype in plan.dtypes if isinstance(dtype, torch.dtype)]
        return Survey(
            plan.blanks(),
            {dtype_name(dtype): outputs.limits_of(dtype, self._options) for dtype in known},
            [dtype_name(dtype) for dtype in plan.declared_dtypes or plan.dtypes if isinstance(dtype, torch.dtype)],
            plan.bounds is not None,
            plan.warnings,
            plan.unread,
        )

    def load(self) -> Loaded:
        program = self._program
        try:
            program.load()
        except CannotRun as problem:
            return Loaded(program.descriptions, obstacle=problem.told(self._say))
        warnings = [
            self._say("rivals", taken=source.text, others=", ".join(source.rivals), flag=flag)
            for role, flag in ((CALL, "--call"), (REFERENCE, "--reference"))
            if (source := program.sources.get(role)) and source.rivals
        ]
        if self._options.device == "cpu" and self._is_its_own_reference():
            warnings.append(self._say("identical"))
        return Loaded(program.descriptions, warnings)

    def begin(self, case_id: str) -> str | Outcome:
        case = self._plan.cases[case_id]
        self._steps = Trial(case, self._program, self._plan.bounds, self._options, self._say).steps()
        return self.proceed()

    def proceed(self) -> str | Outcome:
        """The name of the part that comes next, or the end."""
        assert self._steps is not None
        try:
            return next(self._steps)
        except StopIteration as end:
            return end.value

    def _is_its_own_reference(self) -> bool:
        call, reference = self._program.call.function, self._program.reference.function
        if call is not None and call is reference:
            return True
        texts = [source.text for source in self._program.sources.values()]
        if call is None and reference is None:
            return texts[0] == texts[1] and not any(source.is_script for source in self._program.sources.values())
        source = self._program.sources.get(CALL)
        called = source.result.func if source and isinstance(source.result, ast.Call) else None
        return isinstance(called, ast.Name) and called.id == getattr(reference, "__name__", None)
