"""What a table's row means. Only forms with one meaning are read; any other needs the adapter's ``make_inputs``."""

import builtins
import re
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from . import vocabulary
from .phrases import CannotRun
from .tables import Entry

Shape = tuple[int, ...]

_CATEGORY_KEYS = {"category", "group", "类别", "分类"}
_NAME_KEYS = {"name", "id", "desc", "description", "label", "note", "名称", "描述", "说明"}
_SHAPE_KEYS, _VALUE_KEYS = {"shape", "input_shape", "形状"}, {"value", "x", "值"}


@dataclass
class Row:
    table: str
    #: What ``make_inputs`` gets.
    written: Any
    category: str = ""
    description: str = ""
    line: int | None = None
    origin: str = "document"
    shape: Shape | None = None
    #: The input is filled with this; with None it is random.
    value: float | None = None
    #: Why no input can be made without ``make_inputs``.
    unclear: CannotRun | None = None
    #: Set when not even ``make_inputs`` can have the row.
    unreadable: CannotRun | None = None
    #: The call must raise this.
    expects: type[BaseException] | None = None
    #: Or an error that has this name or code, which is no class of Python's.
    expects_named: str | None = None
    #: By the name of each list of modes, this case's. ``make_inputs`` gets them.
    modes: dict[str, Any] = field(default_factory=dict)
    #: Where the shape or the value is our choice: what to try next if the reference does not take it.
    alternatives: list["Row"] = field(default_factory=list)
    #: Try the alternatives also if the call refuses, since the document never claimed this shape.
    call_may_refuse: bool = False


def read_row(table: str, entry: Entry) -> Row:
    row = Row(table, entry.value, description=entry.text, line=entry.line)
    if entry.error is not None:
        row.unreadable = CannotRun("row-error", error=entry.error)
        return row
    is_boundary = table == "BOUNDARY_VALUES"
    if isinstance(entry.value, dict):
        words, data = _from_dict(entry.value, row)
    else:
        words, data = _from_fields(entry.value, row, is_boundary)
    if row.expects is Exception and (named := vocabulary.ERROR_CODE.search(repr(entry.value))):
        row.expects_named = named[0]
    if words:
        row.category, row.description = (words[0], " ".join(words[1:])) if len(words) > 1 else ("", words[0])
    if is_boundary and row.category:
        row.category, row.description = "", ": ".join(words)
    if not is_boundary and len(data) == 1 and _is_size(data[0]):  # 128, or (128) without its comma
        data = [(data[0],)]
    shapes = [shape for shape in map(_shape, data) if shape is not None]
    row.shape = shapes[0] if shapes else None
    if not is_boundary and len(data) == len(shapes) == 1:
        return row
    # After two strings, the first tends to name a parameter that is not x.
    takes_value = len(words) < 2 or isinstance(entry.value, dict)
    if is_boundary and takes_value and len(data) == 1 and _number(data[0]) is not None:
        row.value = _number(data[0])
    elif isinstance(entry.value, dict) and len(data) == 2 and len(shapes) == 1 and _has_value(entry.value):
        row.value = next(number for number in map(_number, data) if number is not None)
    else:
        row.unclear = CannotRun("row-in-words" if not data else "row-with-more" if shapes else "row-of-parameters")
    return row


def _from_fields(written: Any, row: Row, is_boundary: bool) -> tuple[list[str], list[Any]]:
    """The leading words, and the fields after them."""
    if not is_boundary and _shape(written) is not None:
        return [], [written]
    fields = list(written) if isinstance(written, tuple | list) else [written]
    words: list[str] = []
    while fields and isinstance(fields[0], str) and not (is_boundary and words and _number(fields[0]) is not None):
        words.append(fields.pop(0))
    for each in (*words, *fields):
        row.expects = row.expects or _expected_error(each, is_boundary or each not in words[:2])
    return words, [each for each in fields if not _says_only_error(each)]


def _from_dict(written: dict[Any, Any], row: Row) -> tuple[list[str], list[Any]]:
    row.expects = _expected_error(written, True)
    lowered = {str(key).lower(): value for key, value in written.items()}
    words = [str(value) for keys in (_CATEGORY_KEYS, _NAME_KEYS) for key, value in lowered.items() if key in keys]
    data = [
        value if key in _SHAPE_KEYS | _VALUE_KEYS else {key: value}
        for key, value in lowered.items()
        if key not in _CATEGORY_KEYS | _NAME_KEYS
        and not (_says_only_error({key: value}) or (vocabulary.ERROR_KEY.fullmatch(key) and not value))
    ]
    return words, data


def _has_value(written: dict[Any, Any]) -> bool:
    return any(str(key).lower() in _VALUE_KEYS and _number(value) is not None for key, value in written.items())


def _expected_error(field: Any, may_be_a_name: bool) -> type[BaseException] | None:
    if isinstance(field, type) and issubclass(field, BaseException):
        return field
    if isinstance(field, str) and vocabulary.names_an_error(field) and (may_be_a_name or " " in field.strip()):
        named = getattr(builtins, field.split()[-1], None)
        return named if isinstance(named, type) and issubclass(named, Exception) else Exception
    for key, value in field.items() if isinstance(field, dict) else ():
        is_error_key = vocabulary.ERROR_KEY.fullmatch(str(key)) and isinstance(value, bool | str | type) and value
        may_tell = is_error_key or re.match("expect|result|desc|预期|期望", str(key), re.I)
        if may_tell and (found := _expected_error(value, True) or (Exception if is_error_key else None)):
            return found
    return None


def _says_only_error(field: Any) -> bool:
    return _expected_error(field, True) is not None and not (isinstance(field, dict) and len(field) > 1)


def _is_size(field: Any) -> bool:
    return isinstance(field, Integral) and not isinstance(field, bool) and int(field) >= 0


def _shape(field: Any) -> Shape | None:
    return tuple(map(int, field)) if isinstance(field, tuple | list) and all(map(_is_size, field)) else None


def _number(field: Any) -> Any:
    if isinstance(field, str) and re.fullmatch(r"[-+]?(?:inf(?:inity)?|nan)", field.strip(), re.I):
        return float(field)
    return field if isinstance(field, Real) else None
