"""From a file to blocks of Python. Tables and labelled expressions that stand in prose become blocks too."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from . import vocabulary
from .vocabulary import with_ascii_punctuation

_PYTHON = re.compile(r"py.*|ipython\d?|text|txt|plain.*|", re.I)
_TABLE_NAME = re.compile(rf"[\W\d]*({'|'.join(vocabulary.TABLES)})(?![A-Za-z_])")
_NAMES = "|".join((*vocabulary.TABLES, *vocabulary.SETTINGS))
_ASSIGNMENT = re.compile(rf"(?<![A-Za-z_])({_NAMES})[*`]*\s*[=:|][*`\s]*")
_BRACKETS = re.compile(r"[\[(].*", re.S)
_NUMBER = re.compile(r"[-+]?[\d.]+(?:e[-+]?\d+)?(?=[`*]*\s*(?:$|[,;|#(]|\.\s|\.$)|`|\s+[^\W\d])", re.I | re.M)
_NUMBERING = re.compile(r"#|no\.?|序号|编号", re.I)
_USES_X = re.compile(r"\bx\b")
_MAX_PROSE_LINE = 2000


@dataclass(frozen=True)
class Block:
    line: int
    text: str
    headings: tuple[str, ...]
    #: The line of prose, or the heading, that introduces it.
    lead: str = ""
    fenced: bool = True

    @property
    def is_usage(self) -> bool:
        sections = [heading for heading in self.headings if not re.search(r"config|配置", heading, re.I)]
        is_example = any(vocabulary.USAGE_HEADING.search(heading) for heading in sections)
        return is_example and not self.is_benchmark

    @property
    def is_benchmark(self) -> bool:
        return any(vocabulary.BENCHMARK_HEADING.search(heading) for heading in self.headings)


def tree_of(text: str) -> SyntaxTreeNode:
    return SyntaxTreeNode(MarkdownIt("commonmark").enable("table").disable("inline").parse(text))


def blocks_of(text: str) -> list[Block]:
    text = re.sub(r"\r\n?", "\n", text)
    lines = text.split("\n")
    blocks: list[Block] = []
    sections: dict[int, str] = {}
    lead, listed = "", set[str]()
    nodes = tree_of(text)
    titles = [node for node in nodes.children if node.tag == "h1"]
    for node in nodes.walk(include_self=False):
        if node.map is None:
            continue
        first, headings = node.map[0] + 1, tuple(sections.values())
        if node.type == "heading":
            level, lead = int(node.tag[1]), node.children[0].content
            sections = {depth: words for depth, words in sections.items() if depth < level}
            listed.clear()
            if titles != [node]:  # an operator's name may hold any word
                sections[level] = lead
        elif node.type in ("fence", "code_block"):
            if node.type == "code_block" or _PYTHON.fullmatch(re.split(r"[\s{,]", node.info.strip())[0]):
                code = with_ascii_punctuation(textwrap.dedent(node.content))
                table = _table_named(lead) if code.startswith("[") else None
                code = f"{table} = {code}" if table else code
                blocks.append(Block(first + (node.type == "fence"), code, headings, lead))
            lead = ""
        elif node.type in ("bullet_list", "ordered_list", "table"):
            table = _table_named(lead) or _table_named(headings[-1] if headings else "")
            if table and table not in listed and not any(f"{table} =" in block.text for block in blocks[-3:]):
                listed.add(table)  # a later list in the section is remarks
                blocks.extend(Block(first, code, headings, fenced=False) for code in _listed(table, node, first))
        elif node.type in ("paragraph", "tr"):
            own = node.children[0].content if node.type == "paragraph" else lines[first - 1]
            blocks.extend(Block(first + row, code, headings, fenced=False) for row, code in _in_prose(own, lead))
            lead = own.rpartition("\n")[2][:_MAX_PROSE_LINE]
            if any(_USES_X.search(code) for _, code in _in_prose(lead, "")):
                lead = ""  # a label with its own expression is not the next block's
    return blocks


def expression(text: str) -> ast.expr | None:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _table_named(title: str) -> str | None:
    if named := _TABLE_NAME.match(title):
        return named[1]
    titles = vocabulary.TABLE_TITLES.items()
    return next((name for name, words in titles if re.fullmatch(rf"[\W\d]*(?:{words})\W*", title, re.I)), None)


def _in_prose(paragraph: str, lead: str) -> Iterator[tuple[int, str]]:
    """Assignments, each with its line within the paragraph."""
    plain = with_ascii_punctuation(paragraph)
    for match in _ASSIGNMENT.finditer(plain):
        value = _leading_value(plain[match.end() :])
        if value is not None:
            yield plain.count("\n", 0, match.start()), f"{match[1]} = {value}"
    for row, line in enumerate(paragraph.split("\n")):
        role, rest = vocabulary.split_label(line[:_MAX_PROSE_LINE]) or (None, "")
        if role is None and re.fullmatch(r"`[^`]+`", line.strip()):
            role, rest = vocabulary.role_named_in(lead), line.strip()
        spans = re.findall(r"`+([^`]+)`", rest)
        code = with_ascii_punctuation(spans[0] if rest.startswith("`") and spans else rest.strip("`| ")).strip(" .;")
        is_meant_as_code = rest.startswith("`") and _USES_X.search(code)  # if it is not, that is reported
        if role is not None and (is_meant_as_code or _is_code(code)):
            yield row, f"{role} = {code}"
        lead = line


def _is_code(text: str) -> bool:
    """Words such as "none" or "see below (section 2)" may parse, or nearly."""
    tree = expression(text)
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)] if tree else []
    return bool(names) and all(name.isascii() for name in names)


def _leading_value(text: str) -> str | None:
    """The number, or the bracketed value, with which ``text`` begins. One that never closes is kept, to be reported."""
    if number := _NUMBER.match(text):
        return number[0]
    if not _BRACKETS.match(text):
        return None
    depth = 0
    for mark in re.finditer(r""""[^"\n]*"|'[^'\n]*'|#[^\n]*|([\[(])|([\])])""", text):
        depth += bool(mark[1]) - bool(mark[2])
        if depth == 0:
            return text[: mark.end()] if text[0] == "[" or expression(text[: mark.end()]) else None
    return text


def _listed(name: str, node: SyntaxTreeNode, first: int) -> Iterator[str]:
    """A list or a pipe table under a table's name, as an assignment with each row on its own line."""
    code, line = f"{name} = [", first
    rows = node.children if node.type != "table" else [row for part in node.children[1:] for row in part.children]
    is_numbered = node.type == "table" and _NUMBERING.fullmatch(cells_of(node.children[0])[0])
    for row in rows:
        cells = cells_of(row)[bool(is_numbered) :]
        if row.map is None or not cells or _ASSIGNMENT.search(with_ascii_punctuation(cells[0])):
            return
        fields = [_field(cell) for cell in (cells if node.type == "table" else cells[:1])]
        code += "\n" * (row.map[0] + 1 - line) + f"({', '.join(fields)}),"
        line = row.map[0] + 1
    yield f"{code}]"


def cells_of(node: SyntaxTreeNode) -> list[str]:
    return [part.content for part in node.walk() if part.type == "inline"]


def _field(cell: str) -> str:
    """A cell is Python if it holds nothing but values; else it is words."""
    words = cell.replace("`", "").strip()
    tree = expression(with_ascii_punctuation(words))
    if tree is None or isinstance(tree, ast.Name | ast.Compare | ast.BoolOp):
        return repr(words)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return f"({ast.unparse(tree)})" if names <= {"torch", "math", "float"} else repr(words)
