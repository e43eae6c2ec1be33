"""A document as read, with the command line's expressions in place of its own. Nothing has run yet."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...files.text import read_text
from ...results.documents import DocumentCase
from ...results.errors import UsageError, failed_to_load
from ..options import Options
from . import roles, vocabulary
from .listings import Listing, listings_of
from .markdown import blocks_of
from .roles import Source
from .statements import Broken, Script, names_read, parse
from .totals import Modes, Total, modes_of, total_of

_SUFFIX = re.compile(r"[-_ ]?test[-_ ]?cases?$", re.I)
_MAX_NAME = 100


@dataclass
class Document:
    operator: str
    #: None when there is no file, and the cases are self-designed.
    path: Path | None
    folder: Path
    scripts: list[Script]
    #: By role. The adapter's functions, which are known only once it has run, replace the document's.
    sources: dict[str, Source | Broken | None]
    adapter_text: str = ""
    listings: list[Listing] = field(default_factory=list)
    modes: list[Modes] = field(default_factory=list)
    total: Total | None = None

    @property
    def filename(self) -> str:
        return str(self.path or "<expression>")


@dataclass
class Planned:
    """What a rank makes of the tables."""

    cases: list[DocumentCase]
    limits: dict[str, dict[str, float]]
    #: The document's, whichever were asked for.
    dtypes: list[str]
    has_range: bool
    warnings: list[str]
    unread: list[Listing]
    #: The lists of modes that no adapter takes, and how many cases the document's own rows make.
    uncrossed: list[Modes]
    own_cases: int


@dataclass
class Loaded:
    """What a rank makes of the call and the reference."""

    #: By role: what runs, in words.
    descriptions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    #: Why no case can run.
    obstacle: str | None = None


def read(path: Path | None, options: Options) -> Document:
    folder = Path() if path is None else path.parent
    exists = path is not None and path.exists()
    if not exists and options.adapter is None and None in (options.call, options.reference):
        missing = f"{path}: no such file. " if path else ""
        raise UsageError(f"{missing}Without a case document, give both --call and --reference, or an --adapter")
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder")
    content = read_text(path, "a case document", 1) if path is not None and exists else ""
    scripts = [parse(block) for block in blocks_of(content)]
    operator = operator_name(path, options)
    given = (vocabulary.CALL, "--call", options.call), (vocabulary.REFERENCE, "--reference", options.reference)
    sources = {
        role: roles.find(role, scripts, operator) if text is None else roles.from_option(text, flag)
        for role, flag, text in given
    }
    needed = {name for each in sources.values() if isinstance(each, Source) for name in names_read(each.result)}
    listings = listings_of(content, scripts, needed)
    if exists:
        _require_cases(scripts, listings, str(path))
    rest = _adapter_text(options), listings, modes_of(content, scripts, needed), total_of(content)
    return Document(operator, path if exists else None, folder, scripts, sources, *rest)


def _require_cases(scripts: list[Script], listings: list[Listing], filename: str) -> None:
    """A table that cannot be read must not quietly become fewer cases."""
    names = (*vocabulary.TABLES, *vocabulary.SETTINGS)
    for script in scripts:
        for broken in script.broken:
            if broken.name in names:
                raise UsageError(f"{filename}, line {broken.line}: {broken.name} is not valid Python: {broken.message}")
    has_table = any(each.binds & {*vocabulary.CASE_TABLES} for script in scripts for each in script.statements)
    if not (has_table or any(each.is_plain for each in listings)):
        raise UsageError(
            f"{filename} has no TEST_SHAPES, GENERAL_SHAPES or BOUNDARY_VALUES. Add one in a fenced block, "
            "or leave the file out and give --call and --reference, for self-designed cases"
        )


def _adapter_text(options: Options) -> str:
    if options.adapter is None:
        return ""
    path = Path(options.adapter)
    text = read_text(path, "an adapter", 1)
    try:
        compile(text, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise failed_to_load(path, error) from error
    return text


def operator_name(path: Path | None, options: Options) -> str:
    """It becomes part of file names."""
    if options.operator is not None:
        if not re.fullmatch(rf"\w[\w.-]{{0,{_MAX_NAME}}}", options.operator):
            raise UsageError(f"{options.operator!r} cannot name an operator; use letters, digits and underscores")
        return options.operator
    if path is not None:
        name = _SUFFIX.sub("", path.stem) or next(
            (folder.name for folder in path.resolve().parents if folder.name not in ("test", "tests")), ""
        )
    elif options.call is not None:
        name = _called_name(roles.from_option(options.call, "--call").result)
    else:
        name = re.sub(r"_?adapter_?", "", Path(options.adapter or "").stem)
    return re.sub(r"[^\w.-]+", "_", name)[:_MAX_NAME] or "op"


def _called_name(node: ast.expr) -> str:
    """``acosh`` for ``torch.acosh(x.float()).to(dtype)``."""
    conversions = {"to", "cpu", "npu", "cuda", "float", "half", "double", "bfloat16", "type", "contiguous"}
    while isinstance(node, ast.Call | ast.Attribute):
        if isinstance(node, ast.Attribute) and node.attr not in conversions:
            return node.attr
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) and node.id != "x" else ""
