"""Findings that a code base has accepted for now, and what was known of their checks when it did."""

from dataclasses import dataclass, field

#: A check's scope, and the user's file that it checked, if any.
Place = tuple[str, str]


@dataclass(frozen=True)
class KnownFinding:
    id: str
    reason: str
    #: For the reader of the file. It takes no part in matching.
    title: str = ""
    #: How many findings of one check may have this identity, as two races at different lines do.
    count: int = 1
    file: str = ""
    #: Each case that failed, and how. An entry of version 1 has None, and accepts its cause in any case and file.
    failing: frozenset[tuple[str, str]] | None = field(default=None, repr=False)

    @property
    def cases(self) -> set[str]:
        return {case for case, _ in self.failing or ()}

    def to_dict(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "failing"}


@dataclass
class KnownFindings:
    entries: list[KnownFinding] = field(default_factory=list)
    #: The cases that passed beside the entries' own. Any other had not run.
    passed: dict[Place, set[str]] = field(default_factory=dict)
    #: Where cases depend on their order: the arguments of the run that recorded them, as JSON.
    plans: dict[Place, str] = field(default_factory=dict)
