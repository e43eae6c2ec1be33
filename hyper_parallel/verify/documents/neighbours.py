"""The files beside a document on which its verdict rests: the modules that its code uses, and the operator's C++."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError
from ..fingerprints import module_files, project_roots
from .host_code import code_beside, register_of
from .markdown import read_text
from .options import DocumentOptions

_IMPORT = re.compile(r"(?:\bfrom +([\w.]+) +)?\bimport +(\([^()]*|[^\n;#`]*)")
#: A document may call into a module that it never imports.
_CALL = re.compile(r"(?<![\w.])(\w[\w.]*)\.(?!py\b)\w+(?:\(|`|\s*$)", re.MULTILINE)


def neighbours(path: Path | None, options: DocumentOptions) -> list[Path]:
    texts, roots, native = [options.call or "", options.reference or ""], project_roots(), []
    if path is not None:
        with suppress(UsageError):  # the check itself says what is wrong with it
            texts.append(read_text(path))
        roots.append(path.resolve().parent)
        native = [*filter(None, [register_of(path)]), *code_beside(path, "op_host"), *code_beside(path, "op_kernel")]
    return [
        *(file for module in sorted(set(_modules("\n".join(texts)))) for file in module_files(module, roots)),
        *native,
    ]


def _modules(text: str) -> Iterator[str]:
    for package, names in _IMPORT.findall(text):
        yield from (f"{package}.{name}" for name in ["", *re.findall(r"[\w.]+", names)])
    yield from _CALL.findall(text)
