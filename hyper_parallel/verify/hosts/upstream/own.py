"""A checkout of this project's own layer, which can do all that the installed one can."""

from contextlib import AbstractContextManager
from typing import Any

from ...numerics.geometry import Mesh
from ...specs import OpSpec
from ..host import Host, Rank
from ..native import NativeHost
from .layer import CheckoutHost


class OwnCheckoutHost(CheckoutHost):
    holds, takes = Host.holds, Host.takes
    has_slow_calls = False

    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> AbstractContextManager[Rank]:  # type: ignore[override]
        return NativeHost().join(mesh, spec, rule)
