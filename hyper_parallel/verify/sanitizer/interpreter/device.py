"""What the patched interpreter needs of the emulated device."""

from collections.abc import Callable
from typing import Protocol

from ...hosts.shmem import SymmetricHeap
from ..scheduler import Index
from ..watcher import Watcher


class Device(Protocol):
    seed: int
    watcher: Watcher

    def launch(
        self, body: Callable[[], None], grid: Index, lanes: int, mixed: bool, heap: SymmetricHeap | None,
        on_switch: Callable[[Index], None],
    ) -> None: ...  # fmt: skip
