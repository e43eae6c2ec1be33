"""An import-linter contract: no module imports itself, by any path.

The built-in ``acyclic_siblings`` compares the children of each package. This one adds what that leaves out: a circle
through a package's ``__init__``, and ``import_module`` with a literal name.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from importlinter import Contract, ContractCheck, output


def imported_by_name(module):
    path = Path(*module.split("."))
    source, package = (path / "__init__.py", module) if path.is_dir() else (Path(f"{path}.py"), parents(module)[-1])
    for node in ast.walk(ast.parse(source.read_text())):
        match node:
            case ast.Call(func, [ast.Constant(str(name)), *_]) if ast.unparse(func).endswith("import_module"):
                yield resolve_name(name, package)


def parents(module):
    return [module[:end] for end, letter in enumerate(module) if letter == "."]


class NoCircles(Contract):
    def check(self, graph, verbose):
        (root,) = self.session_options["root_packages"]
        modules, imports = {root, *graph.find_descendants(root)}, {}
        for module in sorted(modules):
            direct = {*graph.find_modules_directly_imported_by(module), *imported_by_name(module)}
            # An import also runs the __init__ of each package that it enters.
            entered = {package for each in direct for package in parents(each)}.difference(parents(module))
            imports[module] = sorted((direct | entered) & modules - {module})
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" ->\n".join(check.metadata["circle"]))
