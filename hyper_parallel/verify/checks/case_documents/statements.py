"""A block as a list of statements, each with the names that it reads and binds. Nothing here runs any of them."""

import __future__

import ast
import dis
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType

from . import vocabulary
from .markdown import Block, expression

_CONTINUATION = re.compile(r"(?:else|elif|except|finally)\b|[^\w@]")
_DEFINED = re.compile(r"(?:@.*\n)*(?:def |class )?\s*(\w+)")


@dataclass
class Statement:
    node: ast.stmt
    #: The call or the reference, where a comment above it or the prose before its block says so.
    role: str | None = None

    @property
    def line(self) -> int:
        return self.node.lineno

    @property
    def is_import(self) -> bool:
        first = self.node.body[0] if isinstance(self.node, ast.Try) else self.node
        return isinstance(first, ast.Import | ast.ImportFrom)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, ast.FunctionDef | ast.ClassDef)

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @cached_property
    def binds(self) -> set[str]:
        return {step.argval for step in dis.get_instructions(compiled(self.node, "")) if step.opname == "STORE_NAME"}

    @cached_property
    def reads(self) -> set[str]:
        return names_read(self.node)

    @cached_property
    def changes(self) -> set[str]:
        """Names whose value it may change in place, as ``ROWS.append(row)`` and ``table[0] = 1`` do."""
        found = set()
        for node in () if self.is_definition else ast.walk(self.node):
            is_store = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
            root = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
            if is_store or (root is not node and isinstance(root, ast.Attribute)):
                while isinstance(root, ast.Subscript | ast.Attribute):
                    root = root.value
                found |= {root.id} if isinstance(root, ast.Name) else set()
        return found


@dataclass(frozen=True)
class Broken:
    """A statement that is not Python. It matters only if its name is needed."""

    name: str
    line: int
    message: str
    is_function: bool


@dataclass(eq=False)
class Script:
    block: Block
    statements: list[Statement] = field(default_factory=list)
    broken: list[Broken] = field(default_factory=list)


def compiled(node: ast.stmt | ast.expr, filename: str) -> CodeType:
    """Annotations are not evaluated: documents seldom import what theirs name."""
    flags = __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        if isinstance(node, ast.expr):
            return compile(ast.fix_missing_locations(ast.Expression(node)), filename, "eval", flags, dont_inherit=True)
        return compile(ast.Module([node], []), filename, "exec", flags, dont_inherit=True)


def names_read(node: ast.stmt | ast.expr) -> set[str]:
    def within(code: CodeType) -> set[str]:
        own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
        return own.union(*(within(inner) for inner in code.co_consts if isinstance(inner, CodeType)))

    own = {each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)}
    return {name for name in within(compiled(node, "")) if not name.startswith("__")} - own


def parse(block: Block) -> Script:
    script = Script(block)
    lines = block.text.split("\n")
    try:
        nodes = _parsed("\n".join(_labelled(line, comments_only=True) for line in lines), block.line)
    except SyntaxError:
        nodes = []
        for offset, chunk in _chunks([_labelled(line, comments_only=False) for line in lines]):
            try:
                nodes += _parsed(chunk, block.line + offset)
            except SyntaxError as error:
                name = _DEFINED.match(chunk)
                line = block.line + offset + (error.lineno or 1) - 1
                script.broken.append(Broken(name[1] if name else "", line, error.msg, chunk.startswith(("def ", "@"))))
    roles = [(0, vocabulary.role_named_in(block.lead))]
    for number, text in enumerate(lines, block.line):
        if (text.startswith("#") or text.endswith(":")) and (role := _role_of_label(text)):
            roles.append((number, role))
    for node in nodes:
        script.statements.append(Statement(node, [role for line, role in roles if line <= node.lineno][-1]))
    return script


def _role_of_label(line: str) -> str | None:
    if line.startswith("#"):
        return vocabulary.role_named_in(line[:200])
    label = vocabulary.split_label(line[:200]) if line[0].strip() else None
    return label[0] if label else None


def _parsed(code: str, first_line: int) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(code)
        for node in tree.body:
            compiled(node, "")  # a stray return parses
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "too deeply nested") from error
    return [_as_assignment(node) for node in ast.increment_lineno(tree, first_line - 1).body]


def _as_assignment(node: ast.stmt) -> ast.stmt:
    """``NAME: value`` and ``NAME: type = value``, as plain assignments."""
    if not isinstance(node, ast.AnnAssign) or not isinstance(node.target, ast.Name):
        return node
    label = vocabulary.split_label(f"{node.target.id}:") if node.value is None else None
    if label is not None:
        node.target.id = label[0]
    elif node.value is None and node.target.id not in (*vocabulary.TABLES, *vocabulary.SETTINGS):
        return node
    return ast.copy_location(ast.Assign([node.target], node.value or node.annotation), node)


def _labelled(line: str, comments_only: bool) -> str:
    """``CPU 参考: expression``, bare or in a comment, as an assignment. A label by itself becomes a comment."""
    is_comment = line.startswith("#")
    label = vocabulary.split_label(line.lstrip("#")[:2000]) if line[:1].strip() else None
    if label is None or (comments_only and not is_comment):
        return line
    code = vocabulary.with_ascii_punctuation(label[1]).strip("`")
    if not is_comment:
        return f"{label[0]} = {code}" if code else f"# {line}"
    # A plain name for the label may be code that was commented out.
    tree = None if re.match(r"#\s*\w+\s*=", line, re.ASCII) else expression(code)
    return f"{label[0]} = {code}" if isinstance(tree, ast.Call) and "x" in names_read(tree) else line


def _chunks(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Cut before each line that begins a statement, so that one broken statement does not take the others along."""
    starts = [
        number
        for number, line in enumerate(lines)
        if number == 0 or (line and not _CONTINUATION.match(line) and not lines[number - 1].startswith("@"))
    ]
    for start, end in zip(starts, [*starts[1:], len(lines)]):
        yield start, "\n".join(lines[start:end])
