"""One call, held against one chip's documented limits. Nothing ran."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .findings import Finding


@dataclass
class LimitCheck:
    op: str
    chip: str
    step: str  # forward or backward
    case: str
    #: The torch_npu operator that is nearest to the case, if there is one.
    operator: str | None
    breaches: list[str]
    findings: list[Finding] = field(default_factory=list)
    checked = True

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in asdict(self).items() if name != "findings"},
            "passed": not self.breaches,
        }
