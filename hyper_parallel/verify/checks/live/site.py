"""Where in the user's program a call was made."""

import linecache
import sys
import traceback
from typing import NamedTuple

from torch import nn

from ...hosts.live import users_line


class Site(NamedTuple):
    """``module`` is named as ``named_modules`` of the outermost running module names it; "" outside any."""

    module: str
    file: str
    line: int

    def described(self) -> dict[str, str]:
        source = linecache.getline(self.file, self.line).strip()
        place = {"line": f"{self.file}:{self.line}" + (f": {source}" if source else "")}
        return {"module": self.module, **place} if self.module else place


def current_site() -> Site:
    frames = list(traceback.walk_stack(sys._getframe()))
    selves = [frame.f_locals.get("self") for frame, _ in frames if frame.f_code.co_name in ("forward", "_call_impl")]
    modules = [each for each in selves if isinstance(each, nn.Module)]
    return Site(_name(modules[0], modules[-1]) if modules else "", *users_line())


def _name(inner: nn.Module, outer: nn.Module) -> str:
    path = next((name for name, module in outer.named_modules() if module is inner), "")
    return f"{path} ({type(inner).__name__})" if path else type(inner).__name__
