"""Holds a document against the operator's C++: the names in ``register.cpp`` and the dtypes that ``op_host`` checks.

The C++ is only searched, not parsed, so a disagreement is a warning.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...files.text import read_text
from ...results.documents import Phrasebook
from ...results.errors import UsageError
from .document import Document
from .roles import Source
from .vocabulary import CALL

_DTYPES = {
    **{"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16", "char": "int8"},
    **{"byte": "uint8", "short": "int16", "int": "int32", "long": "int64"},
}
_DTYPE = r"(?:(?:at|torch|c10)::(?:k|ScalarType::)|(?:ge::)?\bDT_)(\w+)"
_KNOWN = re.compile(r"b?float\d+(?:_\w+)?|u?int\d+|bool")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.S)
_LEVELS = 5  # csrc/register.cpp is three above csrc/ops/<op>/test


def disagreements(document: Document, dtypes: Sequence[str], say: Phrasebook) -> Iterator[str]:
    if document.path is None:
        return
    register, files = register_of(document.path), code_beside(document.path, "op_host")
    if register is not None:
        yield from _of_names(document, _code(register), say)
    if files:
        code = "\n".join(map(_code, files))
        if _plain(document.operator) not in _plain(code + " ".join(path.stem for path in files)):
            yield say("op-host-name", op=document.operator, files=", ".join(path.name for path in files[:4]))
        yield from _of_dtypes(set(dtypes), code, say)


def register_of(document: Path) -> Path | None:
    folders = document.resolve().parents[:_LEVELS]
    return next((path for folder in folders if (path := folder / "register.cpp").is_file()), None)


def code_beside(document: Path, name: str) -> list[Path]:
    """The C++ in the operator's folder of this name."""
    folders = [path for folder in document.resolve().parents[:2] if (path := folder / name).is_dir()]
    return sorted(
        path for own in folders[:1] for path in own.rglob("*") if path.suffix in (".cpp", ".cc", ".h", ".hpp")
    )


def _of_names(document: Document, code: str, say: Phrasebook) -> Iterator[str]:
    registered, namespace = [], ""
    for match in re.finditer(r'TORCH_LIBRARY(?:_FRAGMENT)?\s*\(\s*(\w+)|\.def\s*\([\w\s(]*"\s*(?:\w+::)?(\w+)', code):
        namespace = match[1] or namespace
        registered += [(namespace, match[2])] if match[2] else []
    listed = ", ".join(".".join(filter(None, pair)) for pair in registered[:12])
    if registered and _plain(document.operator) not in {_plain(name) for _, name in registered}:
        yield say("register-name", name=document.operator, registered=listed)
    source = document.sources[CALL]
    if registered and isinstance(source, Source):
        text = "\n".join([source.text, *(each.text for each in source.script.statements if source.text in each.binds)])
        for space, name in dict.fromkeys(re.findall(r"torch\.ops\.(?!aten\.)(\w+)\.(\w+)", text)):
            if not {(space, name), ("", name)} & set(registered):
                yield say("register-name", name=f"torch.ops.{space}.{name}", registered=listed)


def _of_dtypes(declared: set[str], code: str, say: Phrasebook) -> Iterator[str]:
    """Each tensor has its own list. The document's dtypes are those of the tensor whose list is most like them."""
    lists: dict[str, set[str]] = {}
    for check in re.findall(r"TORCH_CHECK\s*\([^;]*", code):
        for subject, name in re.findall(rf"(\w+)(?:(?:\.|->)\w+\(\))*\s*==\s*{_DTYPE}", check):
            lists.setdefault(subject, set()).add(name)
    for position, names in enumerate(re.findall(r"\.DataType\s*\(\s*\{([^}]*)", code)):
        lists[str(position)] = set(re.findall(_DTYPE, names))
    spelt = [{_DTYPES.get(name.lower(), name.lower()) for name in names} for names in lists.values()]
    known = [own for names in spelt if (own := {name for name in names if _KNOWN.fullmatch(name)})]
    if known and declared and declared not in known:
        nearest = max(known, key=lambda names: len(names & declared) / len(names | declared))
        if declared - nearest:
            yield say(
                "op-host-refuses", dtypes=", ".join(sorted(declared - nearest)), accepted=", ".join(sorted(nearest))
            )
        if nearest - declared:
            yield say("op-host-accepts", dtypes=", ".join(sorted(nearest - declared)))


def _code(path: Path) -> str:
    with suppress(UsageError):
        return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", read_text(path, "C++ source", 1))
    return ""


def _plain(name: str) -> str:
    return re.sub(r"[_-]", "", name.lower())
