"""What a JSON report says beside its findings. None of it decides the verdict, and every format shows it."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from ..results.wording import counted, listed
from .outline import Json, checks_of, name_of

WARNING, TOLERANCE, UPGRADE, NOTE = "Warning", "Tolerance", "Upgrade", "Note"
NOT_RUN, NOT_REPLAYED, STALE, NOT_OWED = "Not run", "Not replayed", "Stale", "Not owed"

_FEW = 3
#: Cases are named if that takes no more characters than this.
_SHORT = 40


class Remarks(NamedTuple):
    label: str
    texts: list[str]
    #: Stands for the texts where there are too many. Those that have none are always shown.
    in_short: str = ""


def remarks(report: Json, most_named: int | None = _FEW) -> list[Remarks]:
    """What several checks say alike is said once, with ``most_named`` of their names."""
    checks = list(checks_of(report))
    warnings = _merged((warning, name_of(check)) for check in checks for warning in check.get("warnings", ()))
    reasons = _merged((_tolerance(check), name_of(check)) for check in checks if check.get("reason"))
    outdated, left_out = report.get("outdated_known", {}), report.get("not_replayed", {})
    stale = list(dict.fromkeys(entry["id"] for entry in report.get("stale", ())))
    every = [
        Remarks(WARNING, [f"{listed(names, most_named)}: {text}" for text, names in warnings.items()]),
        Remarks(TOLERANCE, [f"of {listed(names, most_named)} {text}" for text, names in reasons.items()]),
        Remarks(
            UPGRADE, [f"{file}, whose version 1 entries excuse too much: `{how}`" for file, how in outdated.items()]
        ),
        Remarks(NOTE, list(dict.fromkeys(report.get("notes", ())))),
        # What has no finding of its own was left out after a failure.
        _left_out(NOT_RUN, checks, "not_checked", most_named, {each.get("title") for each in report["findings"]}),
        Remarks(
            NOT_REPLAYED,
            [f"{listed(names, most_named)}: {why}" for why, names in _merged(zip(left_out.values(), left_out)).items()],
            f"{counted(len(left_out), 'rule')}: {listed(left_out, _FEW)}",
        ),
        Remarks(
            STALE,
            [f"{each} did not fail in this run; if it is fixed, remove it from the known findings" for each in stale],
            f"{counted(len(stale), 'known finding')} did not fail in this run",
        ),
        _left_out(NOT_OWED, checks, "not_owed", most_named),
    ]
    return [each for each in every if each.texts]


def _tolerance(check: Json) -> str:
    return f"is not the default{f' ({standard})' if (standard := check.get('standard')) else ''}: {check['reason']}"


def _left_out(
    label: str, checks: list[Json], field: str, most_named: int | None, titles: Container[str] = ()
) -> Remarks:
    """The user's own files come first, since a screen may not hold all."""
    in_order = sorted(checks, key=lambda check: (check.get("rule") or check.get("kernel") or "").startswith("built-in"))
    groups: dict[str, list[tuple[str, Json]]] = {}
    for check in in_order:
        for group in check.get("account", {}).get(field, ()):
            if group["reason"] not in titles:
                groups.setdefault(group["reason"], []).append((name_of(check), group))
    is_about_one = len(set(map(name_of, checks))) == 1
    texts, total = [], 0
    for reason, own in groups.items():
        total += (count := sum(group["count"] for _, group in own))
        names = list(dict.fromkeys(name for name, _ in own))
        is_few = most_named is None or len(names) <= 2
        whose = "" if is_about_one else f"{listed(names, None) if is_few else counted(len(names), 'operator')}: "
        named = dict.fromkeys(case for _, group in own for case in group["cases"])
        is_short = len(named) == 1 or (len(named) == count and len(listed(named)) <= _SHORT)
        which = listed(named) if is_short else counted(count, "case")
        texts.append(whose + reason + f" ({which})" * (which not in reason))
    return Remarks(label, texts, f"{counted(total, 'case')}, for {counted(len(groups), 'reason')}")


def _merged(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    merged: dict[str, list[str]] = {}
    for text, name in pairs:
        merged.setdefault(text, []).append(name)
    return merged
