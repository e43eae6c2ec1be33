"""An operator file's exports, checked as far as they can be before anything runs."""

import ast
import difflib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from ...files.sources import parsed, top_level_names
from ...results.errors import UsageError, one_line
from ...results.operators import TIMING_COLUMNS
from . import declarations
from .declarations import Mistake, OperatorCase, RuntimeContext, ShmemConfig
from .timing import BUS_FACTORS

MAX_CASES = 100_000

_FORMS = {
    "make_cases": "def make_cases(runtime)",
    "golden": "def golden(*inputs)",
    "custom_op": "def custom_op(*inputs)",
    "build_plan": "def build_plan(context)",
    "input_factory": "def input_factory(case, runtime)",
    "OPERATOR_NAME": 'OPERATOR_NAME = "name"',
    "DTYPE": "DTYPE = torch.bfloat16",
    "SHMEM": "SHMEM = ShmemConfig(engine=ShmemEngine.MTE, local_mem_size=64 << 20)",
    "BACKWARD": "BACKWARD = True or False",
    "COLLECTIVE": f"COLLECTIVE = one of {', '.join(map(repr, BUS_FACTORS))}",
    "PARTS": 'PARTS = {"communication": function, "computation": function}',
}
_PARAMETERS = {"make_cases": 1, "build_plan": 1, "input_factory": 2}
_API_CLASSES = ("OperatorCase", "InputBundle", "LaunchPlan", "ShmemConfig", "PrepareContext", "RuntimeContext")


class OperatorFile:
    """``path`` is None for a built-in operator."""

    def __init__(self, exports: Mapping[str, Any], path: Path | None) -> None:
        self.path, self._exports = path, exports
        self._tree = ast.Module([], []) if path is None else parsed(path)
        self._lines = {name: node.lineno for name, node in top_level_names(self._tree).items()}
        self.warnings: list[str] = []
        self._check_functions()
        self.golden: Callable[..., Any] = exports["golden"]
        self.custom_op, self.build_plan = exports.get("custom_op"), exports.get("build_plan")
        self.input_factory = exports.get("input_factory")
        self.name = self._value("OPERATOR_NAME", lambda name: isinstance(name, str)) or (path.stem if path else "")
        self.dtype = self._value("DTYPE", lambda dtype: isinstance(dtype, torch.dtype)) or torch.bfloat16
        self.shmem: ShmemConfig | None = self._value("SHMEM", lambda config: isinstance(config, ShmemConfig))
        self.collective = self._value("COLLECTIVE", lambda name: isinstance(name, str) and name in BUS_FACTORS)
        self.parts: Mapping[str, Callable[..., Any]] = self._value("PARTS", _are_parts) or {}
        self.backward: bool | None = self._value("BACKWARD", lambda backward: isinstance(backward, bool))

    def mistake(self, name: str, text: str) -> UsageError:
        """About the export ``name``."""
        return UsageError(f"{self.path}{f', line {self._lines[name]}' if name in self._lines else ''}: {text}")

    @contextmanager
    def naming_mistakes(self, *also: type[BaseException]) -> Iterator[None]:
        """Misuse of the API is bad input, told with the file's line, and so are errors of these types."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, UsageError) and not isinstance(error, Mistake):
                raise
            if not (isinstance(error, also) or _misuses_api(error)):
                raise
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
            ]
            where = f"{self.path}{f', line {lines[-1]}' if lines else ''}"
            raise UsageError(f"{where}: {_explained(error)}") from error

    def require_callable_with(self, name: str, function: Any, *args: Any, **kwargs: Any) -> None:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            given = f"{len(args)} positional argument{'s' * (len(args) != 1)}" + "".join(f", {key}=" for key in kwargs)
            form = f"; write {_FORMS[name]}" if name in _PARAMETERS else ""
            raise self.mistake(name, f"{name} cannot be called with {given}: {error}{form}") from None
        except ValueError:  # a compiled function may have no signature to read
            pass

    def cases(self, runtime: RuntimeContext) -> list[OperatorCase]:
        with self.naming_mistakes(Exception, SystemExit):
            made = self._exports["make_cases"](runtime)
            cases = list(islice(made, MAX_CASES + 1)) if isinstance(made, Iterable) else None
        if not cases:
            what = "no cases" if cases is not None else type(made).__name__
            raise self.mistake("make_cases", f"make_cases returned {what}; return a list of OperatorCase(...)")
        if len(cases) > MAX_CASES:
            raise self.mistake("make_cases", f"make_cases returned more than {MAX_CASES:,} cases, which is the limit")
        for number, case in enumerate(cases, 1):
            if problem := self._problem(case, cases[0]):
                raise self.mistake("make_cases", f"case {number} of make_cases {problem}")
        return cases

    def _problem(self, case: Any, first: OperatorCase) -> str | None:
        if not isinstance(case, OperatorCase):
            return f"is a {type(case).__name__}; write OperatorCase(input_shapes=..., labels=...)"
        if not isinstance(case.labels, Mapping) or not all(isinstance(name, str) and name for name in case.labels):
            return f'has labels={case.labels!r}; write a dict with names for keys, as {{"S": 2048}}'
        if set(case.labels) != set(first.labels):
            return f"has the labels {list(case.labels)}, and case 1 has {list(first.labels)}; give every case the same"
        if taken := set(case.labels) & set(TIMING_COLUMNS):
            return f"has the label {taken.pop()!r}, which is a timing column's name; choose another"
        shapes = case.input_shapes
        if self.input_factory is None and not (isinstance(shapes, list | tuple) and all(map(is_shape, shapes))):
            return f"has input_shapes={shapes!r}; write one shape for each input, as ((4, 8),)"
        for name in ("bytes", "flops"):
            amount = getattr(case, name)
            if amount is not None and not (isinstance(amount, Real) and 0 <= float(amount) < 1e30):
                return f"has {name}={amount!r}; write a number"
        return None

    def _check_functions(self) -> None:
        given = {name for name in _FORMS if self._exports.get(name) is not None}
        if {"custom_op", "build_plan"} <= given:
            other = f" (line {self._lines['custom_op']})" if "custom_op" in self._lines else ""
            raise self.mistake("build_plan", f"both custom_op{other} and build_plan are defined; keep one of them")
        for choices in (("make_cases",), ("golden",), ("custom_op", "build_plan")):
            if not given & set(choices):
                self._refuse_near_misses(choices, required=True)
                wanted = " or ".join(_FORMS[name] for name in choices)
                raise UsageError(f"{self.path}: {' or '.join(choices)} is missing; write {wanted}")
        self._refuse_near_misses(
            [name for name in ("input_factory", "OPERATOR_NAME", "DTYPE", "SHMEM") if name not in given], required=False
        )
        for name in given & {"golden", "custom_op", *_PARAMETERS}:
            self._value(name, callable)
            if name in _PARAMETERS:
                self.require_callable_with(name, self._exports[name], *[None] * _PARAMETERS[name])

    def _refuse_near_misses(self, wanted: Iterable[str], required: bool) -> None:
        """A name that the file defines, and never uses, was meant for the launcher."""
        used = {
            node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }
        imported = {
            name for name, node in top_level_names(self._tree).items() if isinstance(node, ast.Import | ast.ImportFrom)
        }
        spare = {name.lower(): name for name in self._lines if name not in {*used, *imported, *_FORMS}}
        for name in wanted:
            for near in difflib.get_close_matches(name.lower(), spare, n=1, cutoff=0.7 if required else 0.8):
                mistake = self.mistake(
                    spare[near], f"{spare[near]} is not a name that is looked for; write {_FORMS[name]}"
                )
                if required or near == name.lower() or name.lower() not in near:
                    raise mistake
                self.warnings.append(f"{mistake} if it was meant so")  # W_DTYPE may be a name of its own

    def _value(self, name: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self._exports.get(name)
        if value is None or is_valid(value):
            return value
        if name in ("COLLECTIVE", "PARTS", "BACKWARD"):  # a file for another launcher may use these for its own ends
            purpose = "gradients" if name == "BACKWARD" else "rates"
            self.warnings.append(str(self.mistake(name, f"{name} is left aside; for {purpose}, write {_FORMS[name]}")))
            return None
        raise self.mistake(name, f"{name} is {value!r}; write {_FORMS[name]}")


def is_shape(shape: Any) -> bool:
    return isinstance(shape, list | tuple) and all(hasattr(size, "__index__") and size >= 0 for size in shape)


def _are_parts(parts: Any) -> bool:
    return (
        isinstance(parts, dict)
        and set(parts) == {"communication", "computation"}
        and all(map(callable, parts.values()))
    )


def _misuses_api(error: BaseException) -> bool:
    if isinstance(error, AttributeError):
        return type(error.obj).__module__ == declarations.__name__
    return isinstance(error, Mistake) or (isinstance(error, TypeError) and str(error).startswith(_API_CLASSES))


def _explained(error: BaseException) -> str:
    if isinstance(error, Mistake):
        return str(error)
    owner = str(error).partition(".")[0]
    if isinstance(error, TypeError) and owner in _API_CLASSES and ".__init__" in str(error):
        return (
            f"{one_line(error)}; {owner} takes {', '.join(inspect.signature(getattr(declarations, owner)).parameters)}"
        )
    if isinstance(error, AttributeError) and _misuses_api(error):
        return f"{one_line(error)}; it has {', '.join(name for name in dir(error.obj) if not name.startswith('_'))}"
    return one_line(error)
