"""Which of a document's code is the operator under test, and which is its reference."""

import ast
import builtins
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...results.errors import UsageError
from . import vocabulary
from .markdown import Block, expression
from .statements import Broken, Script, Statement, names_read
from .vocabulary import CALL, REFERENCE

_REFERENCE_WORDS = {"ref", "reference", "golden", "baseline", "expected", "oracle"}
_FILLER_WORDS = _REFERENCE_WORDS | {"cpu", "torch", "pytorch", "impl", "op", "fn", "func", ""}
_UTILITY = re.compile(r"(?:test|check|make|gen|generate|compare|verify|validate|create|assert|main|demo)(?:_|$)")
_REPORTING = re.compile(r"print\(|[\w.]*(?:assert\w*|allclose|synchronize|manual_seed|load_library)\(")


@dataclass
class Source:
    """An expression that gives the result, or gives a function of the inputs."""

    result: ast.expr
    #: Where its names are looked up.
    script: Script
    origin: str
    #: Statements that lead up to it. Those that depend on the inputs run for each case.
    before: Sequence[Statement] = ()
    is_script: bool = False
    #: Other functions that might have been meant.
    rivals: list[str] = field(default_factory=list)

    @property
    def is_option(self) -> bool:
        return self.origin.startswith("--")

    @property
    def text(self) -> str:
        return ast.unparse(self.result)


def from_option(text: str, flag: str) -> Source:
    tree = expression(vocabulary.with_ascii_punctuation(text))
    try:
        if tree is not None:
            names_read(tree)
            return Source(tree, Script(Block(1 << 30, "", ())), flag)
    except SyntaxError:
        pass
    raise UsageError(f"{flag} must be a Python expression in x and dtype, such as 'torch.exp(x)', not {text!r}")


def find(role: str, scripts: Sequence[Script], operator: str) -> Source | Broken | None:
    """A ``Broken`` is the statement that should have been the answer."""
    for script in scripts:
        for broken in script.broken:
            if broken.name.upper() == role:
                return broken
    labelled = [(script, each) for script in scripts for each in script.statements if _label(each) == role]
    named = next((source for source in map(_labelled_source, labelled) if source is not None), None)
    defined = {name for script in scripts for each in script.statements if each.is_definition for name in each.binds}
    # "PyTorch reference: `torch.prelu`" may only introduce the block below it.
    if named is not None and (named.script.block.fenced or names_read(named.result) & {"x", *defined}):
        return named
    for script in sorted(scripts, key=lambda script: script.block.is_usage):
        own = [each for each in script.statements if not _label(each) and _role(each, script) == role]
        if role == REFERENCE and (script.block.is_benchmark or own):
            for broken in script.broken:
                if broken.is_function:
                    return broken
        found = _among(own, script, operator)
        if found is not None and (_takes_inputs(found) if found.is_script else not _is_helper(found, role, scripts)):
            return found
        named = named or found
    return named


def _label(statement: Statement) -> str | None:
    return next((name.upper() for name in statement.binds if name.upper() in (CALL, REFERENCE)), None)


def _labelled_source(labelled: tuple[Script, Statement]) -> Source | None:
    script, statement = labelled
    node, origin = statement.node, f"line {statement.line}"
    if isinstance(node, ast.FunctionDef):
        return Source(ast.Name(node.name, ast.Load()), script, origin)
    if not isinstance(node, ast.Assign):
        return None
    value: ast.expr | None = node.value
    if isinstance(value, ast.Constant):
        value = expression(value.value) if isinstance(value.value, str) else None
        value = value and ast.increment_lineno(value, statement.line - 1)
    before = [each for each in script.statements if each.line < statement.line and not _label(each)]
    return Source(value, script, origin, before) if value else None


def _role(statement: Statement, script: Script) -> str | None:
    says_reference = any(_words(name) & _REFERENCE_WORDS for name in statement.binds)
    if statement.is_import or statement.binds & {*vocabulary.TABLES, *vocabulary.SETTINGS}:
        return None
    if statement.is_definition and any(_UTILITY.match(name) for name in statement.binds) and not says_reference:
        return None
    if script.block.is_usage and statement.role is None:
        return None
    if says_reference and (script.block.is_benchmark or statement.is_definition):
        return REFERENCE
    if vocabulary.DEVICE_CODE.search(statement.text):
        return CALL
    return statement.role or (REFERENCE if script.block.is_benchmark else None)


def _among(statements: list[Statement], script: Script, operator: str) -> Source | None:
    functions = {each.node.name: each for each in statements if isinstance(each.node, ast.FunctionDef)}
    results = [each for each in statements if _is_result(each)]
    if functions:
        name, rivals = _main_function(functions, operator)
        # A helper with a line that applies it to x is a script. A function with an example of its use is not.
        is_helper = not _words(name) & _REFERENCE_WORDS and not _is_named_after(name, operator)
        takes_x = any("x" in each.reads for each in results) and not any("x" in each.binds for each in results)
        if not (is_helper and takes_x):
            return Source(ast.Name(name, ast.Load()), script, f"line {functions[name].line}", rivals=rivals)
    results = [each for each in results if each.reads]
    if not results:
        return None
    last = results[-1].node
    assert isinstance(last, ast.Assign | ast.Expr)
    before = [each for each in script.statements if each.line < last.lineno and not _label(each)]
    return Source(last.value, script, f"line {last.lineno}", before, is_script=True)


def _is_result(statement: Statement) -> bool:
    node = statement.node
    return isinstance(node, ast.Assign | ast.Expr) and not _REPORTING.match(ast.unparse(node.value))


def _main_function(functions: dict[str, Statement], operator: str) -> tuple[str, list[str]]:
    """Helpers come before it and are called by it. A second function may follow, and may call it too."""
    called = {name for name in functions for other, each in functions.items() if other != name and name in each.reads}
    candidates = [name for name in functions if name not in called or _is_named_after(name, operator)] or [*functions]

    def likelihood(name: str) -> tuple[bool, bool, bool]:
        return not name.startswith("_"), _is_named_after(name, operator), bool(_words(name) & _REFERENCE_WORDS)

    chosen = max(candidates, key=likelihood)
    doubted = [name for name in functions if name != chosen and likelihood(name) >= likelihood(chosen)]
    return chosen, doubted


def _takes_inputs(found: Source) -> bool:
    """Whether lines of code are more than constants."""
    reads = names_read(found.result).union(*(each.reads for each in found.before if not each.is_definition))
    bound = {name for each in found.script.statements for name in each.binds} - {"x"}
    return bool(reads - bound - (set(dir(builtins)) - {"input"}) - set(vocabulary.USUAL_MODULES))


def _is_helper(found: Source, role: str, scripts: Sequence[Script]) -> bool:
    """Whether a function in a later block is built on this one."""
    name = found.text
    return not _words(name) & _REFERENCE_WORDS and any(
        name in each.reads and each.is_definition and _role(each, later) == role
        for later in scripts
        if later.block.line > found.script.block.line
        for each in later.statements
    )


def _words(name: str) -> set[str]:
    return set(vocabulary.snake_case(name).split("_"))


def _is_named_after(name: str, operator: str) -> bool:
    """``rms_norm_ref`` for RMSNorm, or plain ``reference``."""

    def core(words: str) -> str:
        return "".join(word for word in vocabulary.snake_case(words).split("_") if word not in _FILLER_WORDS)

    return core(name) == core(operator) or (not core(name) and bool(_words(name) & _REFERENCE_WORDS))
