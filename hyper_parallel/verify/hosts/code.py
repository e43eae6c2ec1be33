"""Where the layer keeps each operator's code, and which operators it has."""

import inspect
import sys
from functools import cache
from pathlib import Path

from hyper_parallel import collectives, mc2
from hyper_parallel.core.shard import ops
from hyper_parallel.core.shard.ops import parallel_ops, parallel_ops_register
from hyper_parallel.mc2.calling import OPERATORS

from ..files.imports import with_imports
from .host import Rule

_PROTOCOL = {Path(inspect.getfile(module)).resolve() for module in (parallel_ops, parallel_ops_register)}


def registered_operators() -> dict[str, Path | None]:
    """Each with the file of its rule."""
    return {
        name: _describing_file(rule) or _file_of(rule) for name, rule in parallel_ops_register._DISTRIBUTED_OPS.items()
    }


def has_own_rule(operator: str) -> bool:
    """Whether what is registered for it came with the layer. A program may have put another rule in its place."""
    path = _file_of(parallel_ops_register.get_distributed_op(operator))
    return path is not None and path.resolve().parent == Path(inspect.getfile(ops)).resolve().parent


def rule_files(operator: str, rule: Rule) -> list[Path]:
    """The rule's own file first, then the helpers beside it."""
    registered = None if rule.source else parallel_ops_register.get_distributed_op(operator)
    paths = filter(None, [rule.source, _describing_file(registered), _file_of(registered)])
    return list(dict.fromkeys(file for path in paths for file in _with_helpers(path.resolve())))


def _describing_file(rule: object) -> Path | None:
    """A factor rule is one class for many operators. What it says of each is a function, in its family's file."""
    code = getattr(getattr(rule, "_describe", None), "__code__", None)
    return Path(code.co_filename) if code else None


def _file_of(rule: object) -> Path | None:
    """A rule from a notebook or a prompt has none."""
    name = getattr(sys.modules.get(type(rule).__module__), "__file__", None)
    return Path(name) if name else None


def kernel_files(operator: str, backend: str) -> list[Path]:
    """Of a built-in kernel. The portable and torch_npu ones are in the operator's file, and use a shared one."""
    if operator not in OPERATORS:
        return sorted(Path(inspect.getfile(collectives)).parent.glob("*.py"))
    folder, own = Path(inspect.getfile(mc2)).parent, Path(inspect.getfile(type(OPERATORS[operator].kernel)))
    if shared := {"portable": "steps.py", "torch_npu": "npu_backend.py"}.get(backend):
        return [own, folder / shared]
    return sorted([*folder.glob(f"{backend}.py"), *folder.glob(f"{backend}_backend/*.py")])


@cache
def _with_helpers(path: Path) -> list[Path]:
    return [file for file in with_imports(path, ops.__name__) if file not in _PROTOCOL]
