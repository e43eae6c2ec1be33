"""The three functions that a case needs, from the command line, the adapter or the document. This happens on a rank."""

import ast
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...results.errors import UsageError, failed_to_load, one_line
from ..options import Options
from .document import Document
from .phrases import CannotRun
from .roles import Source
from .scopes import Scopes
from .statements import Broken, Statement, compiled, names_read
from .vocabulary import CALL, REFERENCE

_ADAPTER_NAMES = {CALL: "call", REFERENCE: "reference"}
_CONTEXT = ("dtype", "device")
_FIRST_INPUT = ("x", "input", "self")
_ABSENT = re.compile(
    r"'_OpNamespace'|has no attribute 'npu'|device string: npu|Could not run '.*' backend|not compiled with"
    r"|no NVIDIA driver|not linked with support for|Could not load this library"
)


class Function:
    """A call or a reference. Its expression sees the inputs by name; a function gets them by position."""

    def __init__(self, role: str, source: Source | None, program: "Program", given: Any = None) -> None:
        self._role, self._source, self._program = _ADAPTER_NAMES[role], source, program
        self.function: Any = given
        if source is None:
            return
        if "torch.ops." in "".join([source.text, *(each.text for each in source.script.statements)]):
            program.scopes.register_operators()
        self._require_operators(source.text)
        is_name = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(source.result))
        _, from_inputs = _steps_from(source, {*_FIRST_INPUT, *_CONTEXT, "inputs"})
        may_be_function = isinstance(source.result, ast.Lambda) or (is_name and not source.is_script)
        if may_be_function and not names_read(source.result) & from_inputs:
            found = self._evaluate({})
            self.function = found if callable(found) else None

    def __call__(self, inputs: tuple[Any, ...], dtype: Any, device: str) -> Any:
        context = {"dtype": dtype, "device": device}
        function = self.function or self._evaluate({**context, **self._program.name_inputs(inputs)})
        if not callable(function):
            return function
        signature = _signature(function)
        if signature is None:
            return function(*inputs)
        unfilled = [
            name
            for position, (name, parameter) in enumerate(signature.parameters.items())
            if position >= len(inputs) or parameter.kind is parameter.KEYWORD_ONLY
        ]
        keywords = {name: value for name, value in context.items() if name in unfilled}
        try:
            signature.bind(*inputs, **keywords)
        except TypeError as error:
            wants = ", ".join(signature.parameters)
            raise CannotRun(f"{self._role}-inputs", wants=wants, count=len(inputs)) from error
        return function(*inputs, **keywords)

    def _evaluate(self, values: dict[str, Any]) -> Any:
        source, scopes = self._source, self._program.scopes
        assert source is not None
        steps, known = _steps_from(source, set(values))
        reads = names_read(source.result).union(*(each.reads for each in steps))
        # An example's own x, and what it derives from that, must not stand in for the case's.
        examples = [each for each in source.before if each in steps or each.binds & known]
        missing = scopes.provide(source.script, reads - known, without=examples)
        missing = [name for name in missing if not (source.is_option and scopes.import_module(source.script, name))]
        if missing or (source.is_script and values and not reads & (set(values) - set(_CONTEXT))):
            key = "unknown-names" if missing else "no-input"
            raise CannotRun(f"{self._role}-{key}", origin=source.origin, names=", ".join(missing))
        names = {**scopes.namespace(source.script), **values}
        for each in steps:
            exec(compiled(each.node, self._program.filename), names)
        return eval(compiled(source.result, source.origin if source.is_option else self._program.filename), names)

    def _require_operators(self, text: str) -> None:
        for namespace, name in re.findall(r"torch\.ops\.(\w+)\.(\w+)", text):
            if not hasattr(getattr(torch.ops, namespace), name):
                raise CannotRun("unregistered", name=f"torch.ops.{namespace}.{name}")


class Program:
    def __init__(self, document: Document, options: Options, scopes: Scopes) -> None:
        self._document, self.scopes, self.filename = document, scopes, document.filename
        self._adapter_path = options.adapter
        self._adapter: dict[str, Any] = {}
        #: By role: what runs, in words.
        self.descriptions: dict[str, str] = {}
        #: By role: the sources that the adapter did not replace.
        self.sources: dict[str, Source] = {}

    def load(self) -> None:
        sys.path += [str(Path().resolve()), str(self._document.folder.resolve())]
        if self._adapter_path is not None:
            self._adapter = _run_adapter(Path(self._adapter_path), self._document.adapter_text)
        self.make_inputs: Callable[..., Any] | None = self._adapter.get("make_inputs")
        functions, problems = {}, []
        for role in (CALL, REFERENCE):
            try:
                functions[role] = self._function(role)
            except CannotRun as problem:
                problems.append(problem)
            except Exception as error:
                problems.append(absence(error) or CannotRun("unloadable", error=one_line(error)))
        if problems:
            raise problems[0].joined(problems[1:])
        self.call, self.reference = functions[CALL], functions[REFERENCE]

    def name_inputs(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        """``x`` is the first. The parameters of the reference, or of the call, name the others."""
        names = {"inputs": inputs, **dict.fromkeys(_FIRST_INPUT, inputs[0] if inputs else None)}
        for function in (self.call.function, self.reference.function):
            parameters = getattr(_signature(function), "parameters", {}).values() if function else ()
            for position, parameter in enumerate(parameters):
                if parameter.kind is parameter.VAR_POSITIONAL:
                    break
                if position < len(inputs):
                    names[parameter.name] = inputs[position]
                elif parameter.default is not parameter.empty and parameter.name not in _CONTEXT:
                    names[parameter.name] = parameter.default
        return names

    def is_its_own_reference(self) -> bool:
        call, reference = self.call.function, self.reference.function
        if call is not None and call is reference:
            return True
        texts = [source.text for source in self.sources.values()]
        if call is None and reference is None:
            return texts[0] == texts[1] and not any(source.is_script for source in self.sources.values())
        source = self.sources.get(CALL)
        called = source.result.func if source and isinstance(source.result, ast.Call) else None
        return isinstance(called, ast.Name) and called.id == getattr(reference, "__name__", None)

    def _function(self, role: str) -> Function:
        source, name = self._document.sources[role], _ADAPTER_NAMES[role]
        is_option = isinstance(source, Source) and source.is_option
        if name in self._adapter and not is_option:
            self.descriptions[role] = f"{name} ({self._adapter_path})"
            return Function(role, None, self, self._adapter[name])
        if source is None:
            raise CannotRun(f"{name}-missing")
        if isinstance(source, Broken):
            raise CannotRun("syntax", line=source.line, error=source.message)
        self.descriptions[role], self.sources[role] = f"{source.text} ({source.origin})", source
        if is_option:  # the adapter's imports and helpers are there for it
            self.scopes.namespace(source.script).update(self._adapter)
        return Function(role, source, self)


def absence(error: BaseException) -> CannotRun | None:
    """An error that says what this machine lacks, or what was misspelt, and nothing about the operator."""
    text = one_line(error)
    if isinstance(error, ImportError) or _ABSENT.search(text):
        return CannotRun("absent", error=text[:200])
    if isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory|bad_alloc", text):
        return CannotRun("out-of-memory")
    if isinstance(error, NameError) or (isinstance(error, AttributeError) and inspect.ismodule(error.obj)):
        return CannotRun("unloadable", error=text)
    return None


def _run_adapter(path: Path, text: str) -> dict[str, Any]:
    module = ModuleType("_case_adapter")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    torch.manual_seed(0)
    try:
        exec(compile(text, str(path), "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        raise absence(error) or failed_to_load(path, error) from error
    names = ("make_inputs", *_ADAPTER_NAMES.values())
    for name in names:
        if hasattr(module, name) and not callable(getattr(module, name)):
            raise UsageError(f"{path}: {name} must be a function")
    return module.__dict__


def _steps_from(source: Source, inputs: set[str]) -> tuple[list[Statement], set[str]]:
    """The statements that depend on the inputs and lead to the result; and every name that depends on the inputs."""
    known, dependent = set(inputs), []
    data = inputs - set(_CONTEXT)
    for each in source.before:
        makes_an_input = each.binds & data and not each.reads & (known - set(_CONTEXT))
        if each.reads & known and not (each.is_definition or each.is_import or makes_an_input):
            dependent.append(each)
            known |= each.binds
    wanted, steps = names_read(source.result), list[Statement]()
    for each in reversed(dependent):
        # A bare call may fill an output that it is given.
        is_bare_call = isinstance(each.node, ast.Expr) and not re.match(r"print\(|[\w.]*assert", each.text)
        if wanted & (each.binds | each.changes) & known or (is_bare_call and wanted & each.reads & known):
            steps.insert(0, each)
            wanted |= each.reads
    return steps, known


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return None
