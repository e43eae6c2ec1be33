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


def _key(text: str, wanted: str, is_valid: Callable[[Any], bool], **default: Any) -> Any:
    """``text`` is its meaning, for the manual."""
    return field(metadata={"help": text, "wanted": wanted, "is_valid": is_valid}, **(default or {"default": None}))


def _percentage(text: str) -> Any:
    return _key(text, "a number from 0 to 100", lambda value: type(value) in (int, float) and 0 <= value <= 100)


def _text(text: str) -> Any:
    return _key(text, "text", lambda value: isinstance(value, str) and bool(value))


def _list(text: str, kind: type = str, among: Collection[str] = ()) -> Any:
    def is_valid(value: Any) -> bool:
        return isinstance(value, list) and all(type(each) is kind and (not among or each in among) for each in value)

    what = f"some of {', '.join(among)}" if among else {str: "text", int: "whole numbers"}[kind]
    return _key(text, f"a list of {what}", is_valid, default_factory=list)


def _mapping(text: str, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
    return _key(
        text, wanted, lambda value: type(value) is dict and all(map(is_valid, value.values())), default_factory=dict
    )


@dataclass
class OperatorThresholds:
    lines: float | None = _percentage("The least line coverage of its rule and helpers, or of its kernel if no rule.")
    branches: float | None = _percentage("The same, for branches.")
    kernel_lines: float | None = _percentage("The least line coverage of its kernel file and helpers, or back end.")
    kernel_branches: float | None = _percentage("The same, for branches.")
    layouts: float | None = _percentage("The least percentage of its combinations judged, in the widest run.")
    mutants: float | None = _percentage("The least percentage of its mutants that are caught.")
    gradients: bool = _key(
        "If true, a gradient must have been checked.", "true or false", lambda value: type(value) is bool, default=False
    )
    dtypes: list[str] = _list('It must have passed in each, as `["fp16", "bf16"]`.')
    ranks: list[int] = _list("It must have passed on each number of ranks, as `[2, 4]`.", int)
    layers: list[str] = _list("It must have passed each of these: computation, communication, fused.", among=LAYERS)
    devices: list[str] = _list('It must have passed on each, as `["npu"]`.', among=BACKENDS)


@dataclass
class Settings:
    reports: list[str] = _list("Files or patterns, each of which must match. Files on the command line replace them.")
    coverage: list[str] = _list("The same, for coverage.py's data.")
    coverage_config: str | None = _text("coverage.py's settings, for its exclusions, if it would not find them itself.")
    source: list[str] = _list("Folders whose files count towards `lines` and `branches`, even if they never ran.")
    targets: list[str] = _list(
        'Files, folders or patterns that some job must have checked. `"built-in"` means every built-in rule and '
        "kernel. Without this key, a new file that no job checks goes unnoticed, and the gate says so."
    )
    devices: list[str] = _list("A kernel must have passed on each; layout replay does not count.", among=BACKENDS)
    lines: float | None = _percentage("The least line coverage in percent, of `source` or else of your measured files.")
    branches: float | None = _percentage("The same, for branches.")
    changed_lines: float | None = _percentage("The least coverage of the lines that differ from `compare-branch`.")
    compare_branch: str | None = _text("Default: `origin/main`. A branch with no `changed-lines` asks for 100.")
    operators: dict[str, OperatorThresholds] = _mapping(
        'A table of thresholds for each pattern of operator names, as `"AllGather*"`, or built-in family, as `mc2`.',
        "a table for each pattern of operator names",
        lambda each: isinstance(each, dict),
    )
    equivalent_mutants: dict[str, str] = _mapping(
        "Surviving mutants that change nothing, each with its reason. One that no longer exists is noted.",
        "a table of mutants, each with its reason",
        lambda each: isinstance(each, str) and bool(each.strip()),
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
