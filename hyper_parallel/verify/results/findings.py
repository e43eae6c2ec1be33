"""What every check reports: one fault, with its smallest case and a command that reproduces it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class Finding:
    """One fault, however many cases show it."""

    op: str
    kind: str  # docs/reference/report.md lists the kinds
    blame: str | None  # layout, communication, computation, fusion, or None where it cannot be determined
    message: str  # the title and the details, as one paragraph
    reproduce: str  # a shell command
    title: str = ""
    #: In reading order: the case, what was claimed, what is true, the likely fix.
    details: dict[str, str] = field(default_factory=dict)
    #: Preformatted lines: who holds what, or a rank's output.
    picture: str = ""
    cases: int = 1
    #: Names the fault among those of its check, alike for every seed. By default the kind and the title do.
    fault: str = ""
    #: The reason for which a list of known findings accepts it.
    known: str | None = None
    #: On another host: a program that needs only that host, and shows the fault on real ranks. And where it was saved.
    script: str = ""
    script_file: str | None = None
    #: For a page to draw: the mesh with who holds what, or each rank's map of errors. The schema has both forms.
    figure: dict[str, Any] | None = None
    #: By its name in the account, how each of its cases fails: the same words on every machine, and other words for
    #: another fault. Known findings store them, and reports do not.
    failing: dict[str, str] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "failing"}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Finding":
        return Finding(**{each.name: stored[each.name] for each in fields(Finding) if each.name in stored})

    def with_error_maps(self, by_rank: Mapping[int, dict[str, Any] | None]) -> "Finding":
        ranks = [{"rank": rank, **own} for rank, own in sorted(by_rank.items()) if own is not None]
        self.figure = {"type": "error-map", "ranks": ranks} if ranks else None
        return self

    @staticmethod
    def tell(
        op: str, kind: str, blame: str | None, title: str, details: dict[str, str], reproduce: str, **rest: Any
    ) -> "Finding":
        message = " ".join([f"{op}: {title}.", *(f"{name.capitalize()}: {text}." for name, text in details.items())])
        return Finding(op, kind, blame, message, reproduce, title, details, **rest)
