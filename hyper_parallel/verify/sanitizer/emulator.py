"""One rank's emulated device: the scheduler and the watcher, behind Triton and torch."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ... import torch_versions
from ..hosts.shmem import SymmetricHeap, live_heaps
from . import interpreter, npu
from .buffers import is_plain
from .clocks import READ
from .hazards import Hazard
from .link import Link
from .scheduler import Index, Launch
from .shared_state import SharedState
from .torch_mode import TorchAccessMode
from .watcher import Watcher


class Emulator:
    def __init__(self, shared: SharedState, seed: int) -> None:
        self.seed = seed
        self.link = Link(shared)
        self.watcher = Watcher(self.link)
        self._torch_mode = TorchAccessMode(self.watcher)
        self._launches_before_watch = 0
        self._patch_torch()
        interpreter.patch(self)
        shared.active[shared.rank] = 1

    def begin(self, on_time: bool) -> None:
        """Start a watch; late, if Triton was imported in the middle of it."""
        forget = on_time and self.link.enter()
        self.link.inside = True
        self._launches_before_watch = self.watcher.launches
        self.watcher.begin(forget)
        if forget:
            self._torch_mode.collectives.forget()
        self._torch_mode.attach()

    def observe(self, observing: bool) -> None:
        self.watcher.observing = observing

    def wait_for_peers(self) -> None:
        self.link.leave()

    def end(self) -> list[Hazard]:
        self.watcher.observing = False
        self._torch_mode.detach()
        self.link.flush()
        self.link.receive()
        self.link.inside = False
        return self.watcher.end()

    def read_result(self, tensor: torch.Tensor) -> None:
        if self.watcher.observing:
            self._torch_mode.access(tensor, READ, "the caller", line=())

    def launch(
        self, body: Callable[[], None], grid: Index, lanes: int, mixed: bool, heap: SymmetricHeap | None,
        on_switch: Callable[[Index], None],
    ) -> None:  # fmt: skip
        shared = self.link.shared
        if not self.watcher.observing:
            shared.dirty[shared.rank] = self.link.watch + 1
        else:
            self._torch_mode.attach()  # torch restores its modes after a backward pass, in which Triton may have come
        self.watcher.launches += 1
        order = random.Random(f"{self.seed} {shared.rank} {self.watcher.launches - self._launches_before_watch}")
        launch = Launch(self.watcher, grid, lanes, mixed, heap or next(reversed(live_heaps()), None))
        with torch_versions.DisableTorchDispatch(), torch_versions.DisableTorchFunction(), np.errstate(all="ignore"):
            if launch.watched:
                self._torch_mode.collectives.overlap(launch)
            launch.run(body, order, on_switch)

    def _patch_torch(self) -> None:
        collectives, watcher = self._torch_mode.collectives, self.watcher
        wait, data_ptr = dist.Work.wait, torch.Tensor.data_ptr

        def wait_and_acquire(work: Any, *args: Any, **kwargs: Any) -> Any:
            if watcher.link.inside:
                collectives.finish(lambda pending: pending.work is work)
            return wait(work, *args, **kwargs)

        def assuming_finished(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def ask(work: Any) -> Any:
                collectives.assume_finished(lambda pending: pending.work is work)
                return usual(work)

            return ask

        def remembered_data_ptr(tensor: torch.Tensor) -> int:
            """A kernel may get the address as a number, in a table of pointers."""
            if is_plain(tensor):
                with suppress(RuntimeError):
                    watcher.buffers.of(tensor)
            return data_ptr(tensor)

        dist.Work.wait = wait_and_acquire  # type: ignore[method-assign, assignment]
        for name in ("is_completed", "get_future"):
            setattr(dist.Work, name, assuming_finished(getattr(dist.Work, name)))
        torch.Tensor.data_ptr = remembered_data_ptr  # type: ignore[method-assign, assignment]
        npu.on_synchronize.append(lambda: collectives.finish(lambda pending: watcher.link.inside))
