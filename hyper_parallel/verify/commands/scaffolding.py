"""``hp-verify scaffold``: starter files for a new operator, a case document or a Triton file."""

import ast
import builtins
import keyword
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, TypeVar

from ..checks.options import Options, PathLike
from ..files.fingerprints import TEMPLATES
from ..files.sources import last_name, parsed
from ..files.writing import require_writable, write_atomically
from ..loading.declarations import bare_kernels, is_markdown
from ..ranks import ForkServer
from ..results.errors import UsageError

_Paths = TypeVar("_Paths", bound=tuple[Path, ...])
_RULE_TEMPLATES = ("rule.py.tmpl", "test.py.tmpl")
_DOCUMENT_TEMPLATES = ("precision_test.py.tmpl", "precision_report.py.tmpl")


def scaffold(name: str, directory: PathLike = ".") -> tuple[Path, Path]:
    """Write ``<name>_rule.py``, with operator, rule and spec, and ``test_<name>.py``. Nothing is overwritten."""
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", snake) or snake.endswith("_"):
        raise UsageError(f"{name!r} cannot name an operator; use letters, digits and inner underscores, as in my_op")
    templates = _read(_RULE_TEMPLATES)
    # The function is named apart where the plain name would clash with Python's or with the files' own.
    taken = keyword.iskeyword(snake) or hasattr(builtins, snake) or snake in re.findall(r"\w+", "".join(templates))
    fields = {"name": snake, "function": snake + "_op" * taken}
    return _write((Path(directory, f"{snake}_rule.py"), Path(directory, f"test_{snake}.py")), templates, fields)


def scaffold_document(document: PathLike, directory: PathLike | None = None, **options: Any) -> tuple[Path, Path]:
    """Write ``test_<op>_precision.py`` and ``run_<op>_precision_report.py``, by default beside the case document.

    ``options`` are ``check_precision``'s for a document, and both files keep them. A ``document`` that does not end
    in .md is the operator's name, for expressions that have no document. Nothing is overwritten.
    """
    from ..checks.case_documents.check import list_cases

    path = Path(document) if is_markdown(Path(document)) else None
    if path is None:
        options["operator"] = options.get("operator") or os.fspath(document)
    checked = Options(**options)
    with ForkServer.borrowed() as server:
        name, cases = list_cases(path, checked, server)
    folder = Path(directory) if directory is not None else Path() if path is None else path.parent
    path = path or folder / f"{name}-test-cases.md"

    def from_here(own: PathLike) -> str:
        return f"HERE / {os.path.relpath(Path(own).parent.resolve() / Path(own).name, folder.resolve())!r}"

    kept = {key: repr(value) for key, value in checked.changed().items()}
    flags = [*map(repr, checked.flags(*(key for key in kept if key not in ("adapter", "cases"))))]
    if checked.adapter is not None:
        kept["adapter"] = from_here(checked.adapter)
        flags += [repr("--adapter"), kept["adapter"]]
    fields = {
        "name": name,
        "document": from_here(path),
        "options": _literal("{}", (f"{key!r}: {value}" for key, value in kept.items())),
        "flags": _literal("[]", flags),
        "cases": _literal("[]", (repr(case.id) for case in cases)),
    }
    module = re.sub(r"\W", "_", name)  # pytest imports the file by its name
    paths = folder / f"test_{module}_precision.py", folder / f"run_{module}_precision_report.py"
    return _write(paths, _read(_DOCUMENT_TEMPLATES), fields)


def scaffold_wrapper(kernels: PathLike, directory: PathLike | None = None) -> Path:
    """Write ``check_<name>.py``, an operator file for a file of Triton kernels, by default beside it."""
    path = Path(kernels)
    if not (names := bare_kernels(path)):
        raise UsageError(f"{path} has no Triton kernel, or is a target already")
    launchers = [
        node
        for node in parsed(path).body
        if isinstance(node, ast.FunctionDef)
        and any(isinstance(each, ast.Subscript) and last_name(each.value) in names for each in ast.walk(node))
    ]
    positional = [each.arg for each in launchers[0].args.args] if launchers else ["x"]
    required = positional[: len(positional) - (len(launchers[0].args.defaults) if launchers else 0)] or ["x"]
    folder = path.parent if directory is None else Path(directory)
    root, module = path.resolve().parent, path.stem
    while (root / "__init__.py").is_file():  # for its relative imports
        root, module = root.parent, f"{root.name}.{module}"
    fields = {
        "root": repr(os.path.relpath(root, folder.resolve())),
        "module": repr(module),
        "inputs": ", ".join(required),
        "shapes": ", ".join(["(rows, 64)"] * len(required)),
        "callee": launchers[0].name if launchers else f"{names[0]}[(1,)]",
    }
    wrapper = folder / f"check_{re.sub(r'[^0-9A-Za-z]', '_', path.stem)}.py"
    return _write((wrapper,), _read(["wrapper.py.tmpl"]), fields)[0]


def _literal(brackets: str, items: Iterable[str]) -> str:
    lines = "".join(f"    {item},\n" for item in items)
    return f"{brackets[0]}\n{lines}{brackets[1]}" if lines else brackets


def _read(names: Sequence[str]) -> list[str]:
    return [(TEMPLATES / name).read_text(encoding="utf-8") for name in names]


def _write(paths: _Paths, templates: Sequence[str], fields: Mapping[str, str]) -> _Paths:
    for path in paths:
        if os.path.lexists(path):
            raise UsageError(f"{path} exists already; remove it, or choose another name or --dir")
        require_writable(path)
    for path, template in zip(paths, templates):
        write_atomically(path, Template(template).substitute(fields))
    return paths
