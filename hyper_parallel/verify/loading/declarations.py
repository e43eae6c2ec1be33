"""What kind of target a file is, and what it declares, read from its text without running it."""

import ast
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..files.fingerprints import project
from ..files.imports import with_imports
from ..files.sources import imported_modules, last_name, parsed, parsed_or_empty, top_level_names
from ..results.errors import UsageError

PYTHON_SUFFIXES = (".py", ".pyw")

_SUFFIX, _SHORT_FORM = "DistributedOp", "factor_rule"
_REGISTERS_WITH_TORCH = re.compile(r"register_(sharding|op_strategy|prop_rule|single_dim_strategy)|_custom_op_handlers")


class Registration(NamedTuple):
    #: None where the name is computed.
    operator: str | None
    rule: str
    is_own_class: bool


class Declarations(NamedTuple):
    is_kernel: bool
    #: The rules that it instantiates, and so registers.
    registrations: list[Registration]
    #: Those of its own classes that only its functions instantiate.
    deferred: list[Registration]
    #: The operators for which its classes are named. Upstream registers such a class from YAML.
    named_for: list[str]
    #: The name of each OpSpec that it, or a file that it imports, declares. None where it is computed.
    specs: list[str | None]
    #: Whether it registers a rule with PyTorch's DTensor.
    has_torch_rule: bool


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() in (".md", ".markdown")


def names_without_running(path: Path) -> dict[str, object] | None:
    """The names that mark a kernel or an operator file. Those run only in ranks, since they may need a card to load.

    None if the file has to be run to tell what it is, as one with rules has.
    """
    tree = parsed(path)
    names = top_level_names(tree)
    if re.search(f"{_SUFFIX}|{_SHORT_FORM}", ast.dump(tree)):
        return None
    if "IMPLEMENTS" not in names:
        is_operator = {"make_cases", "build_plan"} & names.keys() or "operator_api" in imported_modules(tree)
        return {"make_cases": None} if is_operator else None
    value = getattr(names["IMPLEMENTS"], "value", None)
    is_kernel = "custom_op" in names and isinstance(value, ast.Constant)
    return {"IMPLEMENTS": getattr(value, "value", None), "custom_op": None} if is_kernel else None


def bare_kernels(path: Path) -> list[str]:
    """The Triton functions of a file that has nothing for the verifier."""
    tree = parsed(path)
    names, modules = top_level_names(tree), imported_modules(tree)
    if {"IMPLEMENTS", "custom_op", "make_cases", "build_plan", "*"} & names.keys() or any(
        each.startswith("hyper_parallel") for each in modules
    ):
        return []
    return [
        node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and any(last_name(getattr(each, "func", each)) == "jit" for each in node.decorator_list)
        and any(each.startswith("triton") for each in modules)
    ]


def refuse_bare_kernels(path: Path) -> None:
    if kernels := bare_kernels(path):
        raise UsageError(
            f"{path} has Triton kernels ({', '.join(kernels[:3])}), and nothing that says how to call them or what "
            f"is right. Write a wrapper with: {shlex.join(['hp-verify', 'scaffold', str(path)])}"
        )


def with_helpers(path: Path) -> list[Path]:
    """A file, and what its import statements name beside it or from the project's root."""
    return with_imports(path, roots=[Path.cwd(), project()])


def operator_of(path: Path) -> str:
    """Of an operator file."""
    name = getattr(getattr(top_level_names(parsed_or_empty(path)).get("OPERATOR_NAME"), "value", None), "value", None)
    return name if isinstance(name, str) else path.stem


def declarations_of(path: Path) -> Declarations:
    trees = (
        list(map(parsed_or_empty, with_helpers(path)))
        if path.suffix.lower() in PYTHON_SUFFIXES
        else [ast.Module([], [])]
    )
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names, rules = top_level_names(trees[0]), _rule_classes(nodes)
    own = [name for name, node in names.items() if isinstance(node, ast.ClassDef) and name in rules]

    def registrations(nodes: Iterable[ast.AST]) -> list[Registration]:
        calls = (node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) in (*rules, _SHORT_FORM))
        return [
            Registration(_first_text(call), last_name(call.func), last_name(call.func) in (*own, _SHORT_FORM))
            for call in calls
        ]

    bound = set(_globals_of(trees[0]))
    used = (last_name(node) for node in ast.walk(trees[0]) if isinstance(node, ast.Name | ast.Attribute))
    made = registrations(_calls_on_import(trees[0]))
    return Declarations(
        bool({"IMPLEMENTS", "make_cases"} & bound and {"custom_op", "build_plan", "*"} & bound),
        made,
        [each for each in registrations(ast.walk(trees[0])) if each.is_own_class and each not in made],
        [name.removesuffix(_SUFFIX) for name in own if name.endswith(_SUFFIX)],
        [_first_text(node) for node in nodes if isinstance(node, ast.Call) and last_name(node.func) == "OpSpec"],
        any(map(_REGISTERS_WITH_TORCH.fullmatch, used)),
    )


def _globals_of(scope: ast.AST) -> Iterator[str]:
    """Also those that are bound under ``if`` or ``try``."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _globals_of(node)


def _rule_classes(nodes: list[ast.AST]) -> set[str]:
    """The layer's own, under whichever name they are imported, and all that derive from those."""
    rules = {_SUFFIX} | {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.name.endswith(_SUFFIX)
    }
    bases = {node.name: {*map(last_name, node.bases)} for node in nodes if isinstance(node, ast.ClassDef)}
    rules |= {name for own in bases.values() for name in own if name.endswith((_SUFFIX, "Rule")) and name not in bases}
    while heirs := {name for name, own in bases.items() if own & rules} - rules:
        rules |= heirs
    return rules


def _calls_on_import(node: ast.AST) -> Iterator[ast.Call]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from [child] if isinstance(child, ast.Call) else ()
            yield from _calls_on_import(child)
        else:
            yield from (each for each in getattr(child, "decorator_list", ()) if isinstance(each, ast.Call))


def _first_text(call: ast.Call) -> str | None:
    keywords = sorted(call.keywords, key=lambda each: each.arg not in ("name", "op_name"))
    first = next(iter([*call.args, *(each.value for each in keywords)]), None)
    return first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else None
