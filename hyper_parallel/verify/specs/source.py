"""Writes a spec's functions out as Python source, for a script that must run without the verifier."""

import ast
import inspect
import linecache
import operator
from collections.abc import Collection, Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from ... import torch_versions

_LITERALS = (
    bool,
    int,
    float,
    complex,
    str,
    range,
    type(None),
    type(...),
    torch.dtype,
    torch.memory_format,
    torch.layout,
)


class Unwritable(Exception):
    """A value that has no source."""


class SourceWriter:
    """Gives an expression for each value, and gathers the statements that those expressions need first."""

    def __init__(self, taken: Collection[str] = ()) -> None:
        """``taken`` are the names that the rest of the script uses."""
        self._taken = taken
        self.imports: dict[str, None] = {}
        self._bound: dict[str, Any] = {}
        self.definitions: list[str] = []

    def expression(self, value: Any) -> str:
        if isinstance(value, float) and value - value != 0:
            return f"float('{value}')"
        if isinstance(value, _LITERALS):
            return repr(value)
        if isinstance(value, torch.device):
            return repr(str(value))
        if isinstance(value, slice):
            return f"slice({', '.join(map(self.expression, (value.start, value.stop, value.step)))})"
        if isinstance(value, list):
            return f"[{', '.join(map(self.expression, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.expression, value))}{',' * (len(value) == 1)})"
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        overload = getattr(value, "_opoverload", value)  # of a torch.library.custom_op
        if isinstance(overload, torch_versions.OpOverload | torch_versions.OpOverloadPacket):
            return f"torch.ops.{overload}"
        if (name := _public_names().get(id(value))) is not None:
            if name.startswith("operator."):
                self.imports["import operator"] = None
            return name
        if isinstance(value, FunctionType):
            return self._function(value)
        raise Unwritable(f"{value!r} cannot be written as source")

    def tensor(self, value: torch.Tensor) -> str:
        if not value.numel():
            return f"torch.empty({tuple(value.shape)}, dtype={value.dtype})"
        return f"torch.tensor({self.expression(value.tolist())}, dtype={value.dtype})"

    def _function(self, function: FunctionType) -> str:
        node = _node_of(function)
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        node.args.defaults = [self._parsed(default) for default in function.__defaults__ or ()]
        defaults = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            self._parsed(defaults[own.arg]) if own.arg in defaults else None for own in node.args.kwonlyargs
        ]
        cells = dict(zip(function.__code__.co_freevars, (cell.cell_contents for cell in function.__closure__ or ())))
        outer = {**function.__globals__, **cells}
        own = {name for code in _codes(function.__code__) for name in (*code.co_varnames, *code.co_cellvars)}
        if isinstance(node, ast.FunctionDef):
            node.name, node.returns, node.decorator_list = self._free(node.name), None, []
            if not self._claim(node.name, function):
                return node.name
        for use in ast.walk(node):
            if isinstance(use, ast.Name) and use.id in outer and use.id not in own:
                use.id, value = self._free(use.id), outer[use.id]
                self._bind(use.id, value)
        if isinstance(node, ast.Lambda):
            return f"({ast.unparse(node)})"
        self.definitions.append(ast.unparse(node))
        return node.name

    def _free(self, name: str) -> str:
        return f"{name}_" if name in self._taken else name

    def _bind(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            if (name, value) != ("torch", torch):
                self.imports[f"import {value.__name__}" + f" as {name}" * (name != value.__name__)] = None
        elif (written := self.expression(value)) != name and self._claim(name, value):
            self.definitions.append(f"{name} = {written}")

    def _claim(self, name: str, value: Any) -> bool:
        """Whether the name is still to be defined."""
        if name in self._bound and self._bound[name] is not value:
            raise Unwritable(f"two values are both called {name}")
        is_new = name not in self._bound
        self._bound[name] = value
        return is_new

    def _parsed(self, value: Any) -> ast.expr:
        return ast.parse(self.expression(value), mode="eval").body


@cache
def _public_names() -> dict[int, str]:
    namespaces = {"operator": operator, "torch.Tensor": torch.Tensor, "torch.nn.functional": F}
    namespaces |= {f"torch.{name}": getattr(torch, name) for name in ("linalg", "special", "fft")} | {"torch": torch}
    names = {}
    for prefix, namespace in namespaces.items():  # a later namespace, and then a name without underscores, is preferred
        members = (
            {name: getattr(namespace, name) for name in dir(namespace)}
            if namespace is torch.Tensor
            else vars(namespace)
        )
        for name, value in sorted(members.items(), key=lambda member: not member[0].startswith("_")):
            if inspect.isroutine(value) or value is torch.Tensor:
                names[id(value)] = f"{prefix}.{name}"
                _kept_alive.append(value)
    return names


#: An id stands for its object only while that lives.
_kept_alive: list[Any] = []


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _node_of(function: FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError as error:
        raise Unwritable(f"{code.co_filename} has changed") from error
    found: list[ast.FunctionDef | ast.Lambda] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) > 1:  # several lambdas on one line
        found = [node for node in found if _outline(_compiled(node, code.co_freevars)) == _outline(code)]
    if len({ast.dump(node) for node in found}) != 1:
        raise Unwritable(f"the source of {function.__qualname__} cannot be found")
    return found[0]


def _compiled(node: ast.AST, enclosed: tuple[str, ...]) -> CodeType:
    return list(_codes(compile(f"lambda {', '.join(enclosed)}: {ast.unparse(node)}", "", "eval")))[2]


def _outline(code: CodeType) -> tuple[Any, ...]:
    constants = [_outline(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return code.co_varnames, code.co_names, code.co_freevars, code.co_code, constants
