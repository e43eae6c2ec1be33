"""Single changes to the syntax tree of a rule's source."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from ...files.sources import parsed

_PAIRS = [
    (ast.Eq, ast.NotEq),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.In, ast.NotIn),
    (ast.Is, ast.IsNot),
    (ast.And, ast.Or),
    (ast.Add, ast.Sub),
    (ast.Mult, ast.FloorDiv),
]
_OPPOSITE: dict[type, Any] = {**dict(_PAIRS), **{other: one for one, other in _PAIRS}, ast.Mod: ast.FloorDiv}
_OTHER_WORD = {"sum": "avg", "avg": "sum", "max": "min", "min": "max", "any": "all", "all": "any"}
_LONGEST = 70


class Mutant(NamedTuple):
    path: Path
    line: int
    #: Those of its statement. If none of them runs, the change does nothing.
    lines: range
    function: str
    change: str
    #: Tells equal changes in one function apart.
    repeat: int
    #: The node's place in ``ast.walk``, and what stands there now.
    place: int
    replacement: ast.AST

    @property
    def id(self) -> str:
        """It holds no line number, so that edits elsewhere leave it alone."""
        return f"{self.path.name}:{self.function}: {self.change}" + f" ({self.repeat})" * (self.repeat > 1)

    def tree(self) -> ast.Module:
        tree = parsed(self.path)
        old, new = list(ast.walk(tree))[self.place], self.replacement

        class Replace(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                return ast.copy_location(new, old) if node is old else self.generic_visit(node)

        Replace().visit(tree)
        return ast.fix_missing_locations(tree)


def mutants_of(path: Path, is_used: Callable[[int], bool]) -> Iterator[Mutant]:
    """In each function or method whose first line ``is_used``. Messages and annotations are left alone."""
    tree = parsed(path)
    places = {id(node): place for place, node in enumerate(ast.walk(tree))}
    for name, function in _functions(tree):
        if not is_used(min([function.lineno, *(node.lineno for node in function.decorator_list)])):
            continue
        seen: Counter[str] = Counter()
        for node, lines in (pair for statement in function.body for pair in _changeable(statement, range(0))):
            for new in _variants(node):
                if ast.dump(new) != ast.dump(node):
                    change = f"{_shown(node)} -> {_shown(new)}"
                    seen[change] += 1
                    yield Mutant(path, node.lineno, lines, name, change, seen[change], places[id(node)], new)


def _functions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{prefix}{node.name}.")


def _changeable(node: Any, lines: range) -> Iterator[tuple[Any, range]]:
    if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr | ast.arguments):
        return
    if isinstance(node, ast.stmt):
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
    yield node, lines
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):  # what precedes it only builds the message
        children = [child for child in children if not (child in node.body and isinstance(child, ast.Assign))]
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):  # the order does not matter
        children = [item for child in children for item in (child.elts if _is_searched(child, node) else [child])]
    for child in children:
        if child is not getattr(node, "annotation", None) and child is not getattr(node, "returns", None):
            yield from _changeable(child, lines)


def _is_searched(node: ast.AST, comparison: ast.Compare) -> TypeGuard[ast.Tuple]:
    return node is comparison.comparators[0] and isinstance(node, ast.Tuple)


def _variants(node: ast.AST) -> Iterator[ast.AST]:
    def but(**fields: Any) -> ast.AST:
        changed = copy.copy(node)
        vars(changed).update(fields)
        return changed

    match node:
        case ast.Compare(ops=[op]) if type(op) in _OPPOSITE:
            yield but(ops=[_OPPOSITE[type(op)]()])
        case ast.BoolOp(op=op) | ast.BinOp(op=op) if type(op) in _OPPOSITE:
            yield but(op=_OPPOSITE[type(op)]())
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield operand
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=1)):
            yield ast.Constant(0)
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield ast.Constant(value + 1 if value != 1 else 0)
        case ast.Constant(value=str(word)) if word in _OTHER_WORD:
            yield ast.Constant(_OTHER_WORD[word])
        case ast.IfExp(body=body, orelse=orelse):
            yield from (body, orelse)
        case ast.If():
            yield but(test=ast.Constant(False))
        case ast.Expr(value=ast.Call()):
            yield ast.Pass()
        case ast.Tuple(elts=[first, second], ctx=ast.Load()):
            yield but(elts=[second, first])
        case ast.Call(keywords=[*others, last]) if last.arg is not None:
            yield but(keywords=others)
        case ast.Call(func=ast.Name(id=word)) if word in _OTHER_WORD and word != "sum":
            yield but(func=ast.Name(_OTHER_WORD[word], ast.Load()))


def _shown(node: ast.AST) -> str:
    text = ast.unparse(node).partition("\n")[0]
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}...{text[-_LONGEST // 2 :]}"
