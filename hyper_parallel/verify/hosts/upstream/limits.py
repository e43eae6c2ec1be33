"""What a checkout's layer cannot express. Each limit would fail every rule, and is no rule's fault.

They are found by trial and not by generation, since forks lift them at their own pace.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...numerics.geometry import Mesh, blocks
from ...results.errors import one_line
from .loading import Checkout

#: The trials run on this mesh.
MESH = Mesh((3, 2))
_ROWS = 7


@dataclass(frozen=True)
class Limits:
    """For each, what the trial showed; or None where the layer has no such limit."""

    uneven: str | None = None
    joint: str | None = None

    def notes(self) -> list[str]:
        found = {"uneven shards": self.uneven, "two mesh axes on one dimension": self.joint}
        return [
            *[
                f"the layer cannot express {what} ({why}), so no rule is tried on them"
                for what, why in found.items()
                if why
            ],
            "the layer gives unlike reductions on two axes no order, so no input has them",
            "the layer gives gradients no layout, so only forward is replayed",
            "the layer hands a plain tensor to the kernel as it is, so none is tried where it would need slicing",
        ]


def measure(checkout: Checkout, mesh: Any) -> tuple[str | None, str | None]:
    """On each rank of ``MESH``: the fields of ``Limits``."""
    return _tried(_uneven, checkout, mesh), _tried(_joint, checkout, mesh)


def _tried(trial: Callable[[Checkout, Any], str | None], checkout: Checkout, mesh: Any) -> str | None:
    try:
        return trial(checkout, mesh)
    except Exception as error:
        return one_line(error).rstrip(".")


def _joint(checkout: Checkout, mesh: Any) -> None:
    checkout.dtensor.DTensor.from_local(torch.zeros(1), mesh, [checkout.placements.Shard(0)] * 2)


def _uneven(checkout: Checkout, mesh: Any) -> str | None:
    placements = [checkout.placements.Shard(0), checkout.placements.Replicate()]
    whole = torch.arange(float(_ROWS))
    x = checkout.dtensor.distribute_tensor(whole, mesh, placements)
    what = f"distribute_tensor of {_ROWS} rows over {MESH.shape[0]} ranks"
    if x.shape[0] != _ROWS:
        return f"{what} gives a tensor of {x.shape[0]} rows, with no error"
    if not torch.equal(x.to_local(), whole[blocks(MESH, ((0,),), (_ROWS,))[mesh.rank]]):
        return f"{what} does not cut them as torch.chunk does, which is the one uneven cut that is replayed"
    if "shape" not in inspect.signature(checkout.dtensor.DTensor.from_local).parameters:
        return "from_local takes no global shape"
    # Several operators, so that one faulty rule cannot pass for a limit.
    known = [name for name in ("clone", "neg", "abs", "relu") if name in checkout.rules]
    if known and all(getattr(torch, name)(x).shape[0] != _ROWS for name in known):
        return "an operator's output takes its global shape from one rank's part"
    return None
