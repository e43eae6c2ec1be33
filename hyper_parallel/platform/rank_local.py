"""State that belongs to one rank and ends with its default process group.

A module global would do for real processes, but simulated ranks share their modules.
"""

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any


class _Process:
    """Holds the state of a real rank, whose process group takes no attributes."""

    world: Any = None
    state: dict[str, dict[Any, Any]]


_PROCESS = _Process()
_PROCESS.state = {}


def default_group() -> Any:
    """The default process group, or None. There can be none while torch is not imported."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None else None


class RankLocalDict(MutableMapping[Any, Any]):
    """A dictionary of which each rank sees its own copy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _contents(self) -> dict[Any, Any]:
        world = default_group()
        if hasattr(world, "__dict__"):
            state = world.__dict__.setdefault("_rank_local_state", {})
        else:
            if _PROCESS.world is not world:
                _PROCESS.world, _PROCESS.state = world, {}
            state = _PROCESS.state
        return state.setdefault(self._name, {})

    def __getitem__(self, key: Any) -> Any:
        return self._contents()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._contents()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._contents()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._contents())

    def __len__(self) -> int:
        return len(self._contents())
