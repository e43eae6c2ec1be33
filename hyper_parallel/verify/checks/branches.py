"""A user's rule or kernel as code: the constants that it holds, its branches, and which of them have run.

While it is traced, its functions run a copy of their code that reports each branch. A trace function would slow
every call of the layer and of torch, and would displace coverage.py's.
"""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

#: Where a function's body or a branch begins: its file, line and column.
Place = tuple[str, int, int]

_REPORT = "__hp_verify_ran__"
_MOST_CONSTANTS = 6
#: What no replay can vary.
_OF_THE_MACHINE = re.compile(
    r"\bdevice(_type)?\b|(?<![a-z])(cuda|npu|ascend|platform|mindspore)(?![a-z])|is_available|__version__|op_name"
    r"|__name__|TYPE_CHECKING|ImportError|ModuleNotFoundError",
    re.IGNORECASE,
)
_NO_COVER = re.compile(r"#\s*pragma:?\s*no\s*cover", re.IGNORECASE)
_TYPE_TESTS = re.compile(r"\b(isinstance|hasattr|callable|is_tensor)\(|\bis (not )?None\b")
_NEVER_RETURN = re.compile(r"refuse|reject|unsupported|fail|raise|error", re.IGNORECASE)


class Branch(NamedTuple):
    place: Place
    #: The function or the branch that it lies in.
    within: Place
    text: str
    #: Whether its condition names only constants, and parameters that have a default.
    is_fixed: bool = False


class UserCode:
    """A kernel or a rule's methods, and the functions that they name, as far as those are in the user's files."""

    def __init__(self, rule: object, source: Path, others: Collection[Any] = ()) -> None:
        """``others``, such as the golden, may share its files and are no part of it."""
        self._source, self._values = source.resolve(), list(getattr(rule, "__dict__", {}).values())
        self._others, self._seen = others, set[int]()
        self._is_users = cache(self._find_whether_users)
        self._functions: list[FunctionType] = []
        self._visit(rule if inspect.isroutine(rule) or isinstance(rule, partial) else type(rule))

    @cached_property
    def constants(self) -> tuple[Any, ...]:
        flat = [each for value in self._values for each in (value if type(value) in (tuple, list) else [value])]
        flat += [each for value in self._values if type(value) in (set, frozenset) for each in sorted(value, key=repr)]
        integers = sorted({each for each in flat if type(each) is int and each > 3})
        floats = sorted({each for each in flat if type(each) is float})
        words = sorted({each for each in flat if type(each) is str and each.isidentifier()})
        return *integers[-_MOST_CONSTANTS:], *floats[:_MOST_CONSTANTS], *words

    @property
    def untraced(self) -> list[str]:
        """As after an edit, or pytest's rewriting of asserts."""
        codes = ((each.__code__, self._files.get(each.__code__.co_filename)) for each in self._functions)
        return [code.co_name for code, file in codes if code.co_name != "<lambda>" and not (file and file.holds(code))]

    @property
    def names(self) -> set[str]:
        """The globals and attributes that it uses."""
        return {name for each in self._functions for code in _codes_in(each.__code__) for name in code.co_names}

    @property
    def branches(self) -> list[Branch]:
        return [each for file in self._files.values() for each in file.branches]

    def never_ran(self, ran: Collection[Place]) -> list[Branch]:
        """The outermost ones, in functions that were entered."""
        return [each for each in self.branches if each.within in ran and each.place not in ran]

    def report_to(
        self, ran: set[Place], functions: Collection[FunctionType] | None = None
    ) -> list[tuple[FunctionType, CodeType]]:
        """Returns the code that each function had."""
        originals = []
        for function in self._functions if functions is None else functions:
            if file := self._files.get(function.__code__.co_filename):
                originals.append((function, function.__code__))
                function.__globals__[_REPORT], function.__code__ = ran.add, file.reporting(function.__code__)
        return originals

    @contextmanager
    def traced(self, make: Callable[[], Any], ran: set[Place]) -> Iterator[Callable[[], Any]]:
        """Gives a ``make`` whose rules report to ``ran``. Each rank may have run the rule's file anew."""
        originals: list[tuple[FunctionType, CodeType]] = []

        def make_traced() -> Any:
            rule = make()
            originals.extend(self.report_to(ran, UserCode(rule, self._source, self._others)._functions))
            return rule

        try:
            yield make_traced
        finally:
            for function, code in reversed(originals):
                function.__code__ = code

    @cached_property
    def _files(self) -> dict[str, "_File"]:
        files = {}
        for name in dict.fromkeys(function.__code__.co_filename for function in self._functions):
            with suppress(OSError, SyntaxError):  # as for a rule that was typed into a prompt
                files[name] = _File(name)
        return files

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._values.append(value)
        if isinstance(value, type):
            own = [vars(each) for each in value.__mro__ if self._has_users_functions(each)]
            for member in (
                member for each in own for name, member in each.items() if not _is_dunder_data(name, member)
            ):
                self._visit(member)
        elif isinstance(value, FunctionType) and _start(value) in map(_start, self._others):
            return
        elif isinstance(value, FunctionType) and self._is_users(value.__code__.co_filename):
            self._functions.append(value)
            self._values += value.__defaults__ or ()
            codes = list(_codes_in(value.__code__))
            names = [name for code in codes for name in code.co_names]
            self._values += [each for code in codes for each in code.co_consts]
            named = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [vars(each) for each in named if isinstance(each, ModuleType)]
            modules = [each for each in modules if self._is_users(each.get("__file__") or "")]
            named += [module[name] for module in modules for name in names if name in module]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it is still empty
                    named.append(cell.cell_contents)
            for each in named:
                self._visit(each)
        elif not isinstance(value, ModuleType):
            for name in ("__func__", "__wrapped__", "fget", "func", "fn"):
                if (inner := inspect.getattr_static(value, name, None)) is not None:
                    self._visit(getattr(value, name, inner))

    def _has_users_functions(self, cls: type) -> bool:
        module = inspect.getmodule(cls)
        files = [each.__code__.co_filename for each in vars(cls).values() if isinstance(each, FunctionType)]
        return any(map(self._is_users, [*files, getattr(module, "__file__", None) or ""]))

    def _find_whether_users(self, name: str) -> bool:
        file, folder = Path(name).resolve(), self._source.parent
        if not name or file == self._source:
            return bool(name)
        is_library = "hyper_parallel" in file.parts or "site-packages" in file.parts[len(folder.parts) :]
        return file.is_relative_to(folder) and file.is_file() and not is_library


def _start(function: Any) -> tuple[str, int] | None:
    """It is the same each time that its file is run."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


def _is_dunder_data(name: str, member: Any) -> bool:
    return name.startswith("__") and not isinstance(member, FunctionType)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _codes_in(each) if isinstance(each, CodeType) else ()


class _File:
    def __init__(self, name: str) -> None:
        self._name, source = name, Path(name).read_bytes()
        tree, self._lines = ast.parse(source, name), source.splitlines()
        self.branches: list[Branch] = []
        self._plain = self._compiled(tree)
        self._constants, self._defaulted = _constants_of(tree), set[str]()
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        self._refusing = {node.name for node in functions if isinstance(node.body[-1], ast.Raise)}
        bodies = [node.body for node in functions]
        for function in functions:
            if not self._is_excluded(function.lineno):
                self._defaulted = _defaulted(function)
                bodies += self._find(function.body, self._place(function.body))
        for body, place in [(body, self._place(body)) for body in bodies]:
            report = ast.Expr(ast.Call(ast.Name(_REPORT, ast.Load()), [ast.Constant(place)], []))  # type: ignore[arg-type]
            body.insert(0, ast.copy_location(report, body[0]))
        self._reporting = self._compiled(ast.fix_missing_locations(tree))

    def holds(self, code: CodeType) -> bool:
        key = code.co_firstlineno, code.co_name
        is_same = key in self._plain and self._plain[key].co_code == code.co_code and code.co_name != "<lambda>"
        return is_same and self._reporting[key].co_freevars == code.co_freevars

    def reporting(self, code: CodeType) -> CodeType:
        return self._reporting[code.co_firstlineno, code.co_name] if self.holds(code) else code

    def _compiled(self, tree: ast.Module) -> dict[tuple[int, str], CodeType]:
        module = compile(tree, self._name, "exec", dont_inherit=True)
        return {(code.co_firstlineno, code.co_name): code for code in _codes_in(module)}

    def _place(self, body: list[ast.stmt]) -> Place:
        return self._name, body[0].lineno, body[0].col_offset

    def _find(self, statements: list[ast.stmt], within: Place) -> Iterator[list[ast.stmt]]:
        """Notes the branches that are owed, and yields their bodies."""
        for statement in statements:
            for header, body, line in _bodies(statement):
                if header is None:
                    yield from self._find(body, within)
                elif not self._is_exempt(header, body, line):
                    if not isinstance(statement, ast.For):  # a loop over no axes is usual, in code that rules share
                        self.branches.append(Branch(self._place(body), within, header, self._is_fixed(statement)))
                    yield body
                    yield from self._find(body, self._place(body))

    def _is_fixed(self, statement: ast.stmt) -> bool:
        nodes = list(ast.walk(statement.test)) if isinstance(statement, ast.If) else []
        names = {node.id for node in nodes if isinstance(node, ast.Name)} - self._defaulted
        has_state = any(isinstance(node, ast.Subscript | ast.Call | ast.In | ast.NotIn) for node in nodes)
        return bool(nodes) and (not names or (not has_state and all(each in self._constants for each in names)))

    def _is_excluded(self, line: int) -> bool:
        return bool(_NO_COVER.search(self._lines[line - 1].decode(errors="replace")))

    def _is_exempt(self, header: str, body: list[ast.stmt], line: int) -> bool:
        lines = range(min(line, body[0].lineno), body[0].lineno + 1)
        if needs(header, _OF_THE_MACHINE) or any(map(self._is_excluded, lines)):
            return True
        if all(isinstance(each, ast.Pass | ast.Import | ast.ImportFrom) for each in body) or self._refuses(body):
            return True
        # It brings another type of argument into the usual form, and the golden may take no such argument.
        is_short = len(body) == 1 and isinstance(body[0], ast.Return | ast.Assign | ast.Continue | ast.Expr)
        return is_short and bool(_TYPE_TESTS.search(header)) and not re.search(r"[<>%]|==|!=", header)

    def _refuses(self, body: list[ast.stmt]) -> bool:
        match body[-1]:
            case ast.Raise() | ast.Assert(test=ast.Constant(value=False)) | ast.Return(ast.Name("NotImplemented")):
                return True
            case ast.Return(ast.Call(func=function)) | ast.Expr(ast.Call(func=function)):
                name = ast.unparse(function).rpartition(".")[2]
                return name in self._refusing or bool(_NEVER_RETURN.search(name))
            case ast.If(body=first, orelse=second) if len(body) == 1:  # a guard for another guard
                return self._refuses(first) and (not second or self._refuses(second))
            case ast.For(body=inner) if len(body) == 1:
                return self._refuses(inner)
        return False


def needs(header: str, pattern: re.Pattern[str]) -> bool:
    """Whether a branch can run only by a condition that matches. One for ``x.is_cuda or k > 512`` can run here too."""

    def matches(test: ast.expr, holds: bool) -> bool:
        if isinstance(test, ast.BoolOp):
            combined = any if isinstance(test.op, ast.And) == holds else all
            return combined(matches(each, holds) for each in test.values)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return matches(test.operand, not holds)
        return bool(pattern.search(ast.unparse(test)))

    if found := re.fullmatch(r"(else, after )?if (.*)", header, re.DOTALL):
        return matches(ast.parse(found[2], mode="eval").body, not found[1])
    return bool(pattern.search(header))


def _defaulted(function: ast.FunctionDef) -> set[str]:
    given = function.args
    names = [each.arg for each in given.args[len(given.args) - len(given.defaults) :]]
    return {*names, *(each.arg for each, default in zip(given.kwonlyargs, given.kw_defaults) if default)}


def _constants_of(tree: ast.Module) -> set[str]:
    """The names that are given a value outside functions, and in none."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    inside = [node for function in functions for node in ast.walk(function)]
    local = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in inside if isinstance(node, ast.arg)}
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id.isupper()} - local


def _bodies(statement: ast.stmt) -> Iterator[tuple[str | None, list[ast.stmt], int]]:
    """Each block of a statement, with the condition on which it runs, if it has one, and the line of that."""
    line = statement.lineno
    match statement:
        case ast.If(test=test, body=body, orelse=orelse):
            yield f"if {ast.unparse(test)}", body, line
            if len(orelse) == 1 and isinstance(orelse[0], ast.If):
                yield None, orelse, line
            elif orelse:
                yield f"else, after if {ast.unparse(test)}", orelse, orelse[0].lineno - 1
        case ast.For(target=target, iter=items, body=body):
            yield f"for {ast.unparse(target)} in {ast.unparse(items)}", body, line
        case ast.While(test=test, body=body):
            yield f"while {ast.unparse(test)}", body, line
        case ast.Match(subject=subject, cases=cases):
            for each in cases:
                yield f"case {ast.unparse(each.pattern)} of {ast.unparse(subject)}", each.body, each.pattern.lineno
        case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=last):
            yield None, [*body, *orelse, *last], line
            for handler in handlers:
                yield f"except {ast.unparse(handler.type) if handler.type else ''}", handler.body, handler.lineno
        case ast.With(body=body):
            yield None, body, line
