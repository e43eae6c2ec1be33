# ruff: noqa: RUF001
"""Everything in a document that looks like cases, under whatever name and in whatever form.

The plan reads the plain ones, and holds the others against its rows: one with a case of its own is a hole.
"""

import ast
import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

from markdown_it.tree import SyntaxTreeNode

from . import vocabulary
from .markdown import Block, cells_of, tree_of
from .statements import Script, Statement
from .vocabulary import with_ascii_punctuation

Shape = tuple[int, ...]


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.I)


_SIZES = r"\d{1,18}(?:\s*,\s*\d{1,18})"
_SHAPE = _words(
    rf"(?<![\w\])])[(\[]\s*(?:{_SIZES}+\s*,?|\d{{1,18}}\s*,)\s*[)\]]|(?<![\w.])[1-9]\d{{0,17}}(?:\s*[x×]\s*\d{{1,18}})+\b"
)
_BARE_SHAPE = _words(rf"[(\[]?\s*{_SIZES}*\s*,?\s*[)\]]?|\d{{1,18}}(?:\s*[x×*]\s*\d{{1,18}})+")
_THOUSANDS = _words(r"\d{1,3}(?:,\d{3})+")
_NUMBER = _words(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf|nan)")
_DTYPE = _words(r"(?<![a-z])(?:b?float|fp|bf|u?int)(?:8|16|32|64)\b")
#: A line that is a row: a shape, perhaps after a label; or a Python row.
_ROW = _words(rf"[-*\s]*(?:(?:[^:=]{{0,40}}[:=]|.{{0,20}}(?:shape|形状))\s*)?(?:[(\[{{]|{_SHAPE.pattern})")
_SHAPES_IN_PROSE = _words(r"[^:]{0,40}(?:shapes|cases|形状|用例)[^:]{0,10}:[\s*]*(?:[(\[]|\d+\s*[x×])")

_OF_CASES = _words(r"shape|\bcases?\b|形状|用例")
_OF_BOUNDARIES = _words(r"boundary|edge|corner|special|边界|特殊")
#: A range looks like a shape, and so does a count such as 5 x 2.
_OF_AMOUNTS = _words(
    r"range|domain|interval|between|\bcounts?\b|total|[x×] ?\d+ ?=|范围|区间|定义域|数量|用例数|总计|合计"
)
_OF_REFUSALS = _words(r"unsupported|not supported|invalid|illegal|error|fail|reject|refus|不支持|非法|异常|报错|失败")
_OF_OTHER_THINGS = _words(r"signature|interface|parameters|arguments|tiling|performance|接口|签名|原型|参数|性能|切分")

_SHAPE_COLUMN = _words(r"(?:(?:input|test|x|输入|测试)[ _]?)?(?:shapes?|形状)")
_DIMENSION_COLUMN = _words(
    r"[bcdehkmnstw]|(?:num_?)?(?:batch|seq|hidden|head|row|col|token|height|width|channel)[\w ]*"
)
_VALUE_COLUMN = _words(r"(?:input |fill )?values?|x|(?:输入|取|数|边界)?值")
COUNT_COLUMN = _words(r"总?用例总?数量?|总数|(?:total |number of |test )*cases(?: count)?|case count|total|# ?cases")
_MEASURED_COLUMN = _words(r"\btime\b|latency|speed|bandwidth|\b[uμm]s\b|m[ae]re|耗时|时延|加速|吞吐|带宽")
_ARGUMENT_COLUMN = _words(
    r"param\w*|arg\w*|tensor|operand|buffer|setting|input ?/ ?output|参数名?|张量|配置项|输入 ?/ ?输出"
)
_WORDS_COLUMN = _words(
    r"#|no\.?|id|(?:case|test)(?: id| name)?|name|label|pattern|category|group|scenario|desc\w*|notes?|comments?"
    r"|purpose|why|remarks?|elements|numel|序号|(?:用例)?(?:编号|名称|描述)|用例|类别|分类|场景|说明|备注|目的|元素数量?|"
)

_CASE_NAME = _words(r"(?:\w+_)?(?:shapes|cases)(?:_\w+)?|(?-i:[A-Z_\d]+_VALUES(?:_\w+)?|(?:EXTRA|MORE|TEST)_\w*DTYPES)")
_NO_CASES = _words(r"\s*<!--\s*no cases\s*-->")
_DATA_LANGUAGES = _words(r"json\w*|ya?ml|toml|py.*|text|txt|plain.*|")


@dataclass
class Listed:
    line: int
    shapes: list[Shape] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    description: str = ""
    #: By column, the cells that are neither the shape nor a remark.
    more: dict[str, str] = field(default_factory=dict)


@dataclass
class Listing:
    name: str
    line: int
    rows: list[Listed]
    #: Each row has one shape, in a column that says so.
    is_plain: bool = False
    is_code: bool = False


class Grid(NamedTuple):
    line: int
    title: str
    header: list[str]
    body: list[tuple[int, list[str]]]


def listings_of(text: str, scripts: Sequence[Script], needed: set[str]) -> list[Listing]:
    """``needed`` are the names that the call and the reference read."""
    found = {each.line: each for each in _in_code(scripts, needed)} | {each.line: each for each in _in_markdown(text)}
    return [found[line] for line in sorted(found) if not is_left_out(text, line)]


def is_left_out(text: str, line: int) -> bool:
    return any(line in lines for lines in _left_out(text))


@lru_cache(maxsize=1)
def _left_out(text: str) -> list[range]:
    blocks = [(node.map[0] + 1, node.map[1], node) for node in tree_of(text).walk(include_self=False) if node.map]
    return [
        range(first, last + 1)
        for (_, _, node), (first, last, _) in pairwise(blocks)
        if node.type == "html_block" and _NO_CASES.match(node.content)
    ]


def grids_of(text: str) -> Iterator[Grid]:
    heading = ""
    for node in tree_of(text).walk(include_self=False):
        heading = node.children[0].content if node.type == "heading" else heading
        if node.map and (rows := [(line, list(map(_clean, own))) for line, own in _grid(node)]):
            yield Grid(node.map[0] + 1, heading, rows[0][1], rows[1:])


def shapes_in(value: Any) -> Iterator[Shape]:
    """Each run of sizes in a row, however it is nested."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    if sizes := tuple(each for each in items if type(each) is int):
        yield sizes
    for each in items:
        yield from shapes_in(each) if isinstance(each, dict | tuple | list) else ()


def numbers_in(row: Any) -> list[Any]:
    fields = row.values() if isinstance(row, dict) else row if isinstance(row, tuple | list) else [row]
    return [each for each in fields if isinstance(each, Real)]


def _in_markdown(text: str) -> Iterator[Listing]:
    sections: dict[int, str] = {}
    lead = ""
    for node in tree_of(text).walk(include_self=False):
        if node.map is None:
            continue
        line, headings = node.map[0] + 1, tuple(words for level, words in sections.items() if level > 1)
        title = f"{headings[-1] if headings else ''} {lead}"
        is_usage, is_plain = Block(line, "", headings).is_usage, False
        rows: list[Listed] = []
        if node.type == "heading":
            level, lead = int(node.tag[1]), ""
            sections = {depth: words for depth, words in sections.items() if depth < level}
            sections[level] = node.children[0].content
        elif grid := _grid(node):
            rows, is_plain = _of_table(grid, title)
        elif node.type == "paragraph":
            rows = _of_prose(list(enumerate(node.children[0].content.split("\n"), line)))
        elif node.type in ("bullet_list", "ordered_list") and not is_usage:
            items = [(each.map[0] + 1, own[0]) for each in node.children if each.map and (own := cells_of(each))]
            rows = _of_lines(items, title)
        elif node.type in ("fence", "code_block") and not is_usage and _DATA_LANGUAGES.fullmatch(node.info.strip()):
            rows = _of_data(node, line + (node.type == "fence"), title)
        if rows:
            name = (lead or title).strip(" :：*")[:60] or "with no title"
            yield Listing(name, line, rows, is_plain)
        if node.type == "paragraph" and node.parent is not None and node.parent.type != "list_item":
            lead = node.children[0].content.rpartition("\n")[2][:200]
        elif node.type in ("table", "fence", "code_block"):
            lead = ""


def _grid(node: SyntaxTreeNode) -> list[tuple[int, list[str]]]:
    """A pipe table, an HTML table or CSV: each row's line and cells."""
    assert node.map is not None
    first = node.map[0] + 1
    if node.type == "table":
        return [(row.map[0] + 1, cells_of(row)) for row in node.walk() if row.type == "tr" and row.map]
    if node.type == "fence" and node.info.strip().lower() == "csv":
        with suppress(csv.Error):
            return [(line, own) for line, own in enumerate(csv.reader(node.content.splitlines()), first + 1) if own]
    if node.type == "html_block" and not node.content.lstrip().startswith("<!--"):
        rows = (re.split(r"(?i)<t[dh]\b[^>]*>", row)[1:] for row in re.split(r"(?i)<tr\b", node.content)[1:])
        return [(first, [re.sub(r"<[^<>]*>", "", cell) for cell in row]) for row in rows if row]
    return []


def _of_table(grid: list[tuple[int, list[str]]], title: str) -> tuple[list[Listed], bool]:
    header, body = [_clean(cell) for cell in grid[0][1]], [(line, list(map(_clean, own))) for line, own in grid[1:]]
    about = f"{title} {' '.join(header)}"
    is_other = _OF_OTHER_THINGS.search(title) or _ARGUMENT_COLUMN.fullmatch(header[0])
    is_figures = any(_MEASURED_COLUMN.search(name) or COUNT_COLUMN.fullmatch(name) for name in header[1:])
    if is_figures or _MEASURED_COLUMN.search(header[0]) or (is_other and not _OF_CASES.search(f"{title} {header[0]}")):
        return [], False
    rows = [_of_row(line, list(zip(header, cells)), about) for line, cells in body]
    rows = [row for row in rows if row.shapes or row.values]
    columns = [place for place, name in enumerate(header) if _SHAPE_COLUMN.fullmatch(name)]
    is_plain = len(columns) == 1 and len(rows) == len(body)
    if is_plain:
        written = [cells[columns[0]] if columns[0] < len(cells) else "" for _, cells in body]
        bare = [cell for cell in written if "," in cell and cell[0].isdigit()]
        is_plain = (
            all(_BARE_SHAPE.fullmatch(cell) and not re.search(r"\b0\d", cell) for cell in written)
            and not (bare and all(map(_THOUSANDS.fullmatch, bare)))
            and not any(_OF_REFUSALS.search(text) for text in (title, *(row.description for row in rows)))
            and not any(row.dtypes for row in rows)
        )
        for row, (_, cells) in zip(rows, body):
            has_meaning = _OF_BOUNDARIES.search(title)  # there the remarks may say what the input holds
            others = (pair for place, pair in enumerate(zip(header, cells)) if place != columns[0])
            row.more = {name: cell for name, cell in others if has_meaning or not _WORDS_COLUMN.fullmatch(name)}
    return (rows if 2 * len(rows) >= len(body) else []), is_plain


def _of_row(line: int, cells: list[tuple[str, str]], about: str) -> Listed:
    row = Listed(line, dtypes=_DTYPE.findall(" ".join(cell for _, cell in cells)))
    words = [cell for name, cell in cells if _WORDS_COLUMN.fullmatch(name) and not cell.isdigit()]
    row.description = " ".join(filter(None, words))
    for name, cell in cells:
        if _SHAPE_COLUMN.fullmatch(name) and _BARE_SHAPE.fullmatch(cell):
            row.shapes = [_sizes(cell)]
            return row
        if _VALUE_COLUMN.fullmatch(name) and _NUMBER.fullmatch(cell) and _OF_BOUNDARIES.search(about):
            row.values.append(float(cell))
        elif not _OF_AMOUNTS.search(f"{name} {cell}") and (_OF_CASES.search(about) or _SHAPE.fullmatch(cell)):
            row.shapes += map(_sizes, _SHAPE.findall(cell))
    flat = [cell for name, cell in cells if _DIMENSION_COLUMN.fullmatch(name) and re.fullmatch(r"\d{1,18}", cell)]
    row.shapes += [tuple(map(int, flat))] if len(flat) > 1 else []
    return row


def _of_prose(lines: list[tuple[int, str]]) -> list[Listed]:
    """Shapes after a label; and rows that a blank line, or a missing rule, has cut off from their table."""
    rows = []
    for line, text in ((line, _clean(text)) for line, text in lines):
        if text.startswith("|"):
            cells = [cell.strip() for cell in text.split("|")]
            found = [cell for cell in cells if _BARE_SHAPE.fullmatch(cell) and not cell.isdigit()]
        else:
            found = _SHAPE.findall(text) if _SHAPES_IN_PROSE.match(text) and not _OF_AMOUNTS.search(text) else []
        rows += [Listed(line, list(map(_sizes, found)))] if found else []
    return rows


def _of_lines(lines: list[tuple[int, str]], title: str) -> list[Listed]:
    texts = [(line, _clean(text)) for line, text in lines]
    rows = [
        Listed(line, list(map(_sizes, found)), dtypes=_DTYPE.findall(text))
        for line, text in texts
        if _ROW.match(text) and not _OF_AMOUNTS.search(text) and (found := _SHAPE.findall(text))
    ]
    is_cases = _OF_CASES.search(title) or all(_SHAPE.fullmatch(text.rstrip(",")) for _, text in texts)
    return rows if is_cases and 2 * len(rows) >= len(lines) else []


def _of_data(node: SyntaxTreeNode, first: int, title: str) -> list[Listed]:
    """A block that is data, and no program."""
    lines = [(line, text) for line, text in enumerate(node.content.split("\n"), first) if re.match(r"\s*[^\s#]", text)]
    if re.fullmatch(r"json\w*|ya?ml|toml", node.info.strip(), re.I):
        return _of_lines([(line, text) for line, text in lines if _SHAPE.search(text)], f"{title} {node.content}")
    is_program = re.search(r"^\s*(?:[^\s#=][^#=\n]*=|def |import |from )|[a-z]\(", node.content, re.M)
    return [] if is_program else _of_lines([(line, text) for line, text in lines if re.search(r"\w", text)], title)


def _in_code(scripts: Sequence[Script], needed: set[str]) -> Iterator[Listing]:
    statements = [each for script in scripts for each in script.statements]
    used = {*vocabulary.TABLES, *vocabulary.SETTINGS, *needed}
    while more := {name for each in statements if used & (each.binds | each.changes) for name in each.reads} - used:
        used |= more
    rewritten = {name for each in statements if isinstance(each.node, ast.Assign) for name in each.binds & each.reads}
    read = {name for each in statements for name in each.reads}
    for script in scripts:
        for broken in script.broken:
            if _CASE_NAME.fullmatch(broken.name) and not script.block.is_usage:
                yield Listing(broken.name, broken.line, [Listed(broken.line)], is_code=True)
        for each in script.statements:
            if not isinstance(each.node, ast.Assign | ast.AugAssign) or len(each.binds) != 1:
                continue
            (name,), rows = each.binds, []
            is_example = script.block.is_usage and isinstance(each.node, ast.Assign)
            if name in vocabulary.CASE_TABLES:
                # Another definition may have replaced this one.
                rows = [] if is_example or name in rewritten else _literal_rows(each, name == "BOUNDARY_VALUES")
            elif name in used or (is_example and not name.isupper()):
                continue
            elif _CASE_NAME.fullmatch(name):
                rows = _literal_rows(each, name.upper().endswith("VALUES"))
                is_derived = each.reads & {*vocabulary.TABLES} or isinstance(each.node.value, ast.Constant)
                is_count = re.match(r"(?i)(?:total|num|n|min|max)_", name) or each.text.endswith(("[]", "()", "{}"))
                rows = rows or ([] if is_derived or is_count else [Listed(each.line)])
            elif (
                name not in read and not is_example and not re.search(r"(?i)range|bound[s_]|perm|ax[ei]s|pad|til", name)
            ):
                rows = [row for row in _literal_rows(each, False) if any(len(shape) > 1 for shape in row.shapes)]
            if rows:
                yield Listing(name, each.line, rows, is_code=True)


def _literal_rows(statement: Statement, of_values: bool) -> list[Listed]:
    rows, value = [], statement.node.value  # type: ignore[attr-defined]
    parts = [value.left, value.right] if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add) else [value]
    for node in (node for part in parts for node in getattr(part, "elts", None) or getattr(part, "values", ())):
        with suppress(ValueError, TypeError, RecursionError):
            written = ast.literal_eval(node)
            values = numbers_in(written) if of_values else []
            if values or (shapes := list(shapes_in(written))):
                rows.append(Listed(node.lineno, [] if values else shapes, values))
    return rows


def _clean(text: str) -> str:
    return with_ascii_punctuation(text[:2000].replace("`", "").replace("**", "")).strip()


def _sizes(text: str) -> Shape:
    return tuple(map(int, re.findall(r"\d+", text)))
