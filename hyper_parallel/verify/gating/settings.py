"""``[tool.hp-verify.gate]`` in pyproject.toml. A misspelt key would switch a check off, so it is an error."""

import difflib
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from ..files.text import read_text
from ..hosts.devices import BACKENDS
from ..results.errors import UsageError
from ..results.precision import LAYERS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")


def _is_percentage(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 100


def _key(wanted: str, is_valid: Callable[[Any], bool], **default: Any) -> Any:
    return field(metadata={"wanted": wanted, "is_valid": is_valid}, **(default or {"default": None}))


def _percentage() -> Any:
    return _key("a number from 0 to 100", _is_percentage)


def _text() -> Any:
    return _key("text", lambda value: isinstance(value, str) and bool(value))


def _list(kind: type = str, among: Collection[str] = ()) -> Any:
    def is_valid(value: Any) -> bool:
        return isinstance(value, list) and all(type(each) is kind and (not among or each in among) for each in value)

    what = f"some of {', '.join(among)}" if among else {str: "text", int: "whole numbers"}[kind]
    return _key(f"a list of {what}", is_valid, default_factory=list)


@dataclass
class OperatorThresholds:
    lines: float | None = _percentage()
    branches: float | None = _percentage()
    kernel_lines: float | None = _percentage()
    kernel_branches: float | None = _percentage()
    layouts: float | None = _percentage()
    mutants: float | None = _percentage()
    gradients: bool = _key("true or false", lambda value: isinstance(value, bool), default=False)
    dtypes: list[str] = _list()
    ranks: list[int] = _list(int)
    layers: list[str] = _list(among=LAYERS)
    devices: list[str] = _list(among=BACKENDS)


@dataclass
class Settings:
    reports: list[str] = _list()
    coverage: list[str] = _list()
    coverage_config: str | None = _text()
    source: list[str] = _list()
    targets: list[str] = _list()
    devices: list[str] = _list(among=BACKENDS)
    lines: float | None = _percentage()
    branches: float | None = _percentage()
    changed_lines: float | None = _percentage()
    compare_branch: str | None = _text()
    #: By a pattern of operator names.
    operators: dict[str, OperatorThresholds] = _key(
        "a table for each pattern of operator names",
        lambda value: isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()),
        default_factory=dict,
    )
    equivalent_mutants: dict[str, str] = _key(
        "a table of mutants, each with its reason",
        lambda value: (
            isinstance(value, dict) and all(isinstance(each, str) and each.strip() for each in value.values())
        ),
        default_factory=dict,
    )


def read_settings(path: Path | None) -> Settings:
    """With no path, those of ./pyproject.toml, if it has any."""
    file = path or Path("pyproject.toml")
    if path is None and not file.exists():
        return Settings()
    try:
        whole = tomllib.loads(read_text(file, "settings"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not TOML: {error}") from error
    tools = _table(whole.get("tool", {}), f"{file}: tool")
    for table in _misplaced(whole):
        raise UsageError(f"{file}: [{table}] is not read; write [tool.hp-verify.gate]")
    ours = _table(tools.get("hp-verify", {}), f"{file}: tool.hp-verify")
    for name in ours.keys() - {"gate"}:
        raise UsageError(f"{file}: [tool.hp-verify] has no key {name!r}; thresholds go under [tool.hp-verify.gate]")
    if path is not None and "gate" not in ours:
        raise UsageError(f"{file} has no [tool.hp-verify.gate]")
    settings = _filled(Settings, ours.get("gate", {}), f"{file}: [tool.hp-verify.gate]")
    settings.operators = {
        pattern: _filled(OperatorThresholds, own, f'{file}: [tool.hp-verify.gate.operators."{pattern}"]')
        for pattern, own in settings.operators.items()
    }
    return settings


def _misplaced(whole: Mapping[str, Any]) -> Iterator[str]:
    """Tables that were meant to be ours. Another tool's may have a name much like it, but has no gate."""
    for above, table in [("", whole), *((f"{name}.", own) for name, own in whole.items() if isinstance(own, dict))]:
        for name, own in table.items() if above.lower() in ("", "tool.", "tools.") else ():
            is_alike = "verify" in name.lower() or difflib.get_close_matches(name.lower(), ["hp-verify"], cutoff=0.7)
            is_ours = re.sub("[-_ ]", "", name.lower()) == "hpverify" or (isinstance(own, dict) and "gate" in own)
            if is_alike and is_ours and above + name != "tool.hp-verify":
                yield above + name


def _table(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table")
    return value


def _filled(kind: type[T], given: Any, where: str) -> T:
    known = {each.name.replace("_", "-"): each for each in fields(kind)}  # type: ignore[arg-type]
    for name, value in _table(given, where).items():
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"Its keys: {', '.join(known)}."
            raise UsageError(f"{where} has an unknown key, {name!r}. {hint}")
        if not known[name].metadata["is_valid"](value):
            raise UsageError(f"{where}: {name} must be {known[name].metadata['wanted']}, not {value!r}")
    return kind(**{known[name].name: value for name, value in given.items()})
