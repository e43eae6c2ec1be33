"""A file's import statements. They serve where nothing runs, as in the gate; a run has its record."""

import ast
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .sources import last_name, parsed_or_empty

IMPORTERS = ("import_module", "__import__")


def imports_in(file: Path, tree: ast.Module | None = None) -> Iterator[tuple[str, Path | None]]:
    """Each module that it names, with the folder from which a relative import starts."""

    def start(level: int) -> Path | None:
        return file.parents[min(level, len(file.parents)) - 1] if level else None

    for node in ast.walk(tree or parsed_or_empty(file)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}.{alias.name}", start(node.level)) for alias in node.names)
        elif isinstance(node, ast.Call) and last_name(node.func) in IMPORTERS and node.args:
            name = node.args[0].value if isinstance(node.args[0], ast.Constant) else None
            if isinstance(name, str) and name.replace(".", "_").isidentifier():
                yield name, start(len(name) - len(name.lstrip(".")))


def with_imports(path: Path, package: str = "", roots: Sequence[Path] = ()) -> list[Path]:
    """A file, and what it imports from its folder or from ``roots``, directly or not. ``package`` names its folder."""
    found = [path.resolve()]
    for file in found:
        for module, folder in imports_in(file):
            name = module.removeprefix(f"{package}." if package else "")
            files = module_files(name, [folder] if folder else [found[0].parent, *roots])
            found += [each for each in files if each not in found]
    return found


def module_files(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing it may run. The layer is left out: it has one digest, as a whole."""
    parts = list(filter(None, module.split(".")))
    for root in dict.fromkeys(roots) if parts[:1] != ["hyper_parallel"] else ():
        for stem in (root.joinpath(*parts[: end + 1]) for end in range(len(parts))):
            yield from filter(os.path.isfile, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))
