"""The most that a target can import or read, found without running it. What cannot be worked out counts as anything."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

from ..files.imports import IMPORTERS, imports_in
from ..files.record.commands import NATIVE_SUFFIXES
from ..files.sources import last_name, parsed
from ..files.text import read_text
from ..loading.declarations import is_markdown
from ..results.errors import UsageError

#: These open a file only through the functions below. Any other library may read, or be built from, anything.
_PLAIN_MODULES = re.compile(
    "__future__|abc|array|ast|bisect|cmath|collections|contextlib|copy|csv|dataclasses|datetime|decimal|enum|fractions"
    "|functools|gc|hashlib|heapq|importlib|io|itertools|json|logging|math|numbers|operator|os|pathlib|random|re|signal"
    "|statistics|string|struct|sys|textwrap|threading|time|tomllib|types|typing|typing_extensions|warnings|weakref"
    "|einops|hyper_parallel|mindspore|ml_dtypes|numpy|operator_api|safetensors|shmem|torch|torch_npu|triton|triton_dist"
    "|yaml"
)
#: They read the one file that is their first argument, or whose method they are.
_READERS = re.compile(
    "open|FileIO|load|loadtxt|genfromtxt|fromfile|from_file|memmap|open_memmap|load_file|safe_open|load_checkpoint"
    "|read_text|read_bytes|exists|is_file|isfile|is_dir|isdir|stat|getsize|getmtime|access|readlink"
)
_READ_ANYTHING = re.compile(
    r"exec|eval|[ri]?glob|iterdir|listdir|scandir|f?walk|system|popen|exec[lv]\w*|(posix_)?spawn\w*|reload|find_spec"
    r"|spec_from_\w+|\w*FileLoader|machinery|resources|load_library|load_inline|cpp_extension|ctypeslib"
    r"|load_model|hub|package|Custom|CustomOpBuilder|fromregex|extern_libs|PyTorchFileReader"
)
#: Their ``load`` takes a pointer, or a file that is open already.
_NOT_OF_PATHS = re.compile(r"tl|dl|al|language|json|yaml|tomllib|\w*desc\w*")
_PATH_BUILDERS = ("Path", "join", "joinpath", "with_name", "str", "fspath", "abspath", "realpath")


@dataclass
class Dependencies:
    files: list[Path] = field(default_factory=list)
    #: Their strings. A file of which one has the name counts, whatever is done with it.
    text: str = ""
    #: Whether it may read any file at all.
    is_unbounded: bool = False

    def include(self, path: Path) -> bool:
        is_native = path.suffix.lower() in NATIVE_SUFFIXES and any(map(is_markdown, self.files))
        return self.is_unbounded or path in self.files or path.name in self.text or is_native


class Project:
    """``files`` are all that git knows of, those that a change deletes too."""

    def __init__(self, files: Collection[Path]) -> None:
        self._files = set(files)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            self._by_name[file.name].append(file)
        self._folders = {folder.name for file in files if file.suffix == ".py" for folder in file.parents}
        self._step = cache(self._direct_dependencies)

    def dependencies_of(self, targets: Iterable[Path]) -> Dependencies:
        whole = Dependencies(list(dict.fromkeys(targets)))
        code = set(whole.files)
        for file in whole.files:
            own = self._step(file, file in code or file.suffix == ".py")
            whole.files += [each for each in dict.fromkeys(own.files) if each not in whole.files]
            code |= {file.resolve()} if file in code else set()
            whole.text += own.text
            whole.is_unbounded |= own.is_unbounded
        return whole

    def _direct_dependencies(self, file: Path, is_code: bool) -> Dependencies:
        found = Dependencies([file.resolve()], is_unbounded=file not in self._files)
        if not (is_code and file.is_file()):
            return found
        try:
            tree = _as_python(file) if is_markdown(file) else parsed(file)
        except (UsageError, RecursionError):
            return Dependencies(found.files, is_unbounded=True)
        for module, folder in imports_in(file, tree):
            self._add_module(found, list(filter(None, module.split("."))), folder, file.parent)
        nodes = list(ast.walk(tree))
        # A document may call into a module that it never imports.
        for name in {node.id for node in nodes if isinstance(node, ast.Name)} if is_markdown(file) else ():
            if name in self._folders:
                found.is_unbounded = True
            found.files += self._by_name.get(f"{name}.py", ())
        for read in _names_read(nodes):
            named = self._by_name.get(read or "", [])
            found.files += named
            found.is_unbounded |= not named
        remarks = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and id(node) not in remarks]
        found.text = "".join(f"{text}\n" for text in texts if isinstance(text, str))
        # Such an operator comes from a library that is built from somewhere.
        found.is_unbounded |= is_markdown(file) and any(getattr(node, "attr", "") == "ops" for node in nodes)
        return found

    def _add_module(self, found: Dependencies, parts: Sequence[str], start: Path | None, beside: Path) -> None:
        """Any folder may be on the path, so every file whose path ends in the module's name counts."""
        modules: list[Path] = []
        for end in range(1, len(parts) + 1):
            for ending in ((*parts[: end - 1], f"{parts[end - 1]}.py"), (*parts[:end], "__init__.py")):
                alike = [each for each in self._by_name.get(ending[-1], ()) if each.parts[-len(ending) :] == ending]
                modules += alike if start is None else [each for each in alike if each == start.joinpath(*ending)]
        if start is not None:
            modules += {start / "__init__.py"} & self._files
        found.files += modules
        # A compiled or generated module, or a linked folder, may stand where the name leads.
        folders = {start or beside, *(each.parent for each in modules)}
        others = [each for folder in folders for part in parts for each in folder.glob(f"{part.strip('*')}.*")]
        found.is_unbounded |= any(each.suffix in (".so", ".pyd", ".py") and each not in self._files for each in others)
        found.is_unbounded |= any(each.suffix == ".so" for each in others)
        found.is_unbounded |= any(each.is_symlink() for part in parts for each in self._by_name.get(part, ()))
        found.is_unbounded |= "*" in parts and any(each.name == "__init__.py" for each in modules)
        found.is_unbounded |= start is None and not modules and not _PLAIN_MODULES.fullmatch(parts[0])


def _as_python(document: Path) -> ast.Module:
    from ..checks.case_documents.markdown import blocks_of
    from ..checks.case_documents.statements import parse

    scripts = map(parse, blocks_of(read_text(document, "a case document", 1)))
    tree = ast.Module([each.node for script in scripts for each in script.statements], [])
    # A call or a reference may be given as a string.
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.search(r"\w[.(]", node.value):
            try:
                tree.body += ast.parse(node.value.strip()).body
            except (SyntaxError, ValueError):
                continue
    return tree


def _names_read(nodes: Sequence[ast.AST]) -> Iterator[str | None]:
    """The name of each file that the code opens, or None where that cannot be determined."""
    calls = {id(node.func): node for node in nodes if isinstance(node, ast.Call)}
    values = _constants(nodes)
    for node in nodes:
        if isinstance(node, ast.ImportFrom | ast.Import):
            words = ".".join([getattr(node, "module", None) or "", *(each.name for each in node.names)]).split(".")
            renamed = [each.name for each in node.names if each.asname]
            if any(map(_READ_ANYTHING.fullmatch, words)) or any(map(_opens, renamed)):
                yield None
        if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
            continue
        name, call, owner = last_name(node), calls.get(id(node)), getattr(node, "value", None)
        first = call.args[0] if call and call.args else None
        if (_READ_ANYTHING.fullmatch(name) and not (name == "eval" and owner)) or (
            name in IMPORTERS and not (isinstance(first, ast.Constant) and call and len(call.args) == 1)
        ):
            yield None
        elif _READERS.fullmatch(name) and not (name == "load" and owner and _NOT_OF_PATHS.fullmatch(last_name(owner))):
            yield (_file_name(owner, values) or _file_name(first, values)) if call else None


def _opens(name: str) -> bool:
    return name in IMPORTERS or bool(_READERS.fullmatch(name))


def _constants(nodes: Sequence[ast.AST]) -> dict[str, ast.expr]:
    """The names that are bound once in the whole file, by a plain assignment."""
    bound = [node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
    bound += [node.arg for node in nodes if isinstance(node, ast.arg)]
    bound += [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    return {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and bound.count(target.id) == 1
    }


def _file_name(node: ast.expr | None, values: dict[str, ast.expr]) -> str | None:
    """The last part of the path that an expression builds, if that is written out."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return PurePath(node.value).name
    if isinstance(node, ast.Name):
        return _file_name(values.get(node.id), {name: own for name, own in values.items() if name != node.id})
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _file_name(node.right, values)
    if isinstance(node, ast.Call) and last_name(node.func) in _PATH_BUILDERS and node.args:
        return _file_name(node.args[-1], values)
    end = node.values[-1] if isinstance(node, ast.JoinedStr) and node.values else getattr(node, "right", None)
    is_text = isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "op", None), ast.Add)
    return _file_name(end, values) if is_text and "/" in str(getattr(end, "value", "")) else None
