"""Findings that a code base has accepted for now."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownFinding:
    id: str
    reason: str
    #: For the reader of the file. It takes no part in matching.
    title: str = ""
    #: How many findings of one check may have this identity, as two races at different lines do.
    count: int = 1
