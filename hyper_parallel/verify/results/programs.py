"""A script on several ranks, compared with itself on one."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .account import Check


@dataclass
class ModulePlan:
    """The layouts that explain a module's tensors, and the collectives that it enters."""

    name: str
    kind: str
    outputs: list[str] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    collectives: list[str] = field(default_factory=list)


@dataclass
class ProgramCheck(Check):
    op: str
    script: str
    reference: str
    ranks: int
    device: str
    backend: str
    #: Whether the work was done in fp64. Otherwise the allowance for rounding was measured.
    is_widened: bool
    #: Those that passed.
    steps: int = 0
    tensors: int = 0
    gradients: bool = False
    plan: list[ModulePlan] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in vars(Check())}
        ran_on = f"real processes, {self.device}, {self.backend}"
        return {**own, **super().to_dict(), "ran_on": ran_on, "plan": list(map(asdict, self.plan))}
