"""One call, compared with one chip's documented limits. Nothing ran."""

from dataclasses import dataclass
from typing import Any

from .account import Check


@dataclass
class LimitCheck(Check):
    op: str
    chip: str
    step: str  # forward or backward
    case: str
    #: The torch_npu operator that is nearest to the case, if there is one.
    operator: str | None
    breaches: list[str]

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("op", "chip", "step", "case", "operator", "breaches")}
        return own | super().to_dict()
