"""A kernel's source, rewritten so that plain Python does what the compiler would, and says what a wait waits for.

Line numbers stay as they are, for findings and for coverage.
"""

import ast
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import Any

from triton.runtime import interpreter

from ...files.sources import last_name
from ...results.errors import UsageError
from ..scheduler import KERNEL_CODE
from . import helpers

_HELPERS = "_hp_verify"
_COMPARISON = "_InterpreterComparison"  # which Triton 3.9 puts in the code
#: By the comparison that keeps a loop going: the one that ends it, and the same with its sides exchanged.
_ENDS = {
    ast.Eq: ("!=", "!="), ast.NotEq: ("==", "=="), ast.Lt: (">=", "<="), ast.LtE: (">", "<"), ast.Gt: ("<=", ">="),
    ast.GtE: ("<", ">"),
}  # fmt: skip


def definition(function: Callable[..., Any]) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(function.__code__)
    except OSError as error:
        raise UsageError(
            f"the kernel {function.__name__} must be defined in a file: Triton reads its source"
        ) from error
    indented = lines[0][0].isspace()
    tree: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    return ast.increment_lineno(tree.body[0] if indented else tree, first - 1 - indented)


def closure_of(function: Callable[..., Any]) -> dict[str, Any]:
    names = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names


@cache
def rewritten(function: Any) -> Callable[..., Any]:
    tree = definition(function)
    tree.decorator_list, tree.returns, tree.args.defaults = [], None, []
    tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    tree = _Rewriter().visit(tree)
    tree.name = f"{tree.name}_"  # its own name still means the global

    given: dict[str, Any] = {
        name: value for name, value in helpers.BUILTINS.items() if name not in function.__globals__
    }
    given |= closure_of(function) | {_HELPERS: helpers, _COMPARISON: getattr(interpreter, _COMPARISON, None)}
    module: Any = ast.parse(f"def make({', '.join(given)}): return {tree.name}")
    ast.increment_lineno(module, tree.lineno - 1).body[0].body.insert(0, tree)
    made: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec"), function.__globals__, made)
    result = made["make"](**given)
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    result.__code__ = result.__code__.replace(co_name=function.__name__)
    if not function.__module__.startswith("triton.language"):
        KERNEL_CODE[id(result.__code__)] = result.__code__
    return result


class _Rewriter(interpreter.ASTTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        every = list(ast.walk(node))
        self._read = {each.id for each in every if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if not _names(node.targets) & self._read:
            _mark_blind(node.value)
        node.value = _helper("assigned", node.value, at=node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = "both" if isinstance(node.op, ast.And) else "either"
        return _helper(name, node.values[0], *map(_later, node.values[1:]), at=node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node.operand, at=node) if isinstance(node.op, ast.Not) else node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and last_name(node.iter.func) == "range":
            node.iter.func = _member("counted")
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        self.generic_visit(node)
        _mark_blind(node.value)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        deciding, polls = _condition_inputs(node)
        _mark_wait_condition(node)
        self.generic_visit(node)
        if not polls:
            return node
        spin = f"{_HELPERS}_spin_{node.lineno}"
        wrapper: Any = ast.parse(
            f"with {_HELPERS}.Spin() as {spin}: {spin}.again({_HELPERS}.state({deciding!r}))"
        ).body[0]
        for each in ast.walk(wrapper):
            ast.copy_location(each, node.test)
        node.body.append(wrapper.body[0])
        wrapper.body = [node]
        return wrapper


def _mark_blind(call: ast.expr) -> None:
    if isinstance(call, ast.Call) and last_name(call.func).startswith(("atomic_", "wait", "consume_token")):
        call.func = _helper("blind", call.func, at=call.func)


def _mark_wait_condition(loop: ast.While) -> None:
    """``while poll(...) < x: pass`` and ``while v < x: v = poll(...)`` can sleep until the word is at least x."""
    test, (body, *more) = loop.test, loop.body
    if more or not isinstance(test, ast.Compare) or len(test.ops) != 1 or type(test.ops[0]) not in _ENDS:
        return
    sides = (test.left, test.comparators[0])
    for (polled, bound), end in zip((sides, sides[::-1]), _ENDS[type(test.ops[0])]):
        if isinstance(body, ast.Assign) and isinstance(polled, ast.Name):
            if _names(body.targets) != {polled.id} or polled.id in _names([body.value, bound]):
                continue
            polled = body.value
        elif not isinstance(body, ast.Pass):
            continue
        if isinstance(polled, ast.Call) and _reads(polled) and not any(map(_may_read, _calls([bound]))):
            polled.func = _helper("until", polled.func, ast.Constant(end), deepcopy(bound), at=polled.func)
            return


def _condition_inputs(loop: ast.While) -> tuple[tuple[str, ...], bool]:
    """The variables on which a loop's condition depends, and whether it may depend on memory."""
    assignments = list(_assignments(loop.body, []))
    sources: list[ast.AST] = [loop.test]
    while taken := [each for each in assignments if each[0] & _names(sources)]:
        assignments = [each for each in assignments if not any(each is other for other in taken)]
        sources += [source for _, needed in taken for source in needed]
    return tuple(sorted(_names(sources))), any(map(_may_read, _calls(sources)))


def _assignments(body: list[ast.stmt], conditions: list[ast.AST]) -> Iterable[tuple[set[str], list[ast.AST]]]:
    """The names that each statement sets, and the expressions that decide to what."""
    for statement in body:
        header = [getattr(statement, part) for part in ("test", "iter") if hasattr(statement, part)]
        nested = getattr(statement, "body", []) + getattr(statement, "orelse", [])
        yield from _assignments(nested, conditions + header)
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        if targets != [None]:
            yield _names(targets), [*conditions, *(header or [statement])]


def _names(nodes: Iterable[Any]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _calls(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def _reads(call: ast.Call) -> bool:
    return last_name(call.func) == "load" or last_name(call.func).startswith("atomic_")


def _may_read(call: ast.Call) -> bool:
    return _reads(call) or last_name(call.func) not in helpers.PURE


def _member(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())


def _helper(name: str, *args: ast.expr, at: ast.AST) -> ast.expr:
    return ast.copy_location(ast.Call(_member(name), list(args), []), at)


def _later(value: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), value), value)
