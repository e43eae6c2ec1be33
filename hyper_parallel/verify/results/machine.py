"""What a run ran on, and what ``list`` and ``doctor`` return."""

import platform
from dataclasses import dataclass
from importlib import metadata

from ... import __version__


@dataclass
class OperatorInfo:
    name: str
    family: str
    collective: str | None
    has_rule: bool = True


@dataclass
class CallInfo:
    #: As a case names it.
    number: int
    call: str
    #: How it differs from a sample. Empty for a sample.
    change: str


@dataclass
class Capability:
    name: str
    available: bool
    detail: str
    #: Whether the default ``hp-verify run`` needs it.
    required: bool = False


def environment() -> dict[str, str]:
    """Read without importing torch, which a command that only coordinates ranks never needs."""
    return {
        "hyper-parallel-verify": __version__,
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
    }
