"""The table of ``hp-verify limits``."""

from collections.abc import Sequence

from rich.console import Console

from ..results.limits import LimitCheck
from .widgets import new_table, result


def show(console: Console, checks: Sequence[LimitCheck]) -> None:
    table = new_table("chip", "step", "torch_npu operator", "case", "limits")
    for check in checks:
        table.add_row(check.chip, check.step, check.operator or "none", check.case, result(check.findings))
    console.print(table)
