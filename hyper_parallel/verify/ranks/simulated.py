"""All ranks in this process, each with its own process groups, random state and grad mode."""

import random
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch._C._distributed_c10d import _register_process_group, _set_thread_isolation_mode  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d as c10d

from ..numerics.geometry import MAX_RANKS
from ..results.errors import RankFailure, UsageError, one_line
from .scheduler import Scheduler
from .simulated_group import BACKEND, Deadlock, Exchange, SimulatedGroup

T = TypeVar("T")

_ONE_AT_A_TIME = threading.Lock()  # a run borrows torch.distributed's module state
_in_rank = threading.local()


class _RandomState:
    """The global generators of torch, Python and numpy. numpy's state is slow to copy, so its generator is swapped."""

    def __init__(self, numpy_generator: np.random.BitGenerator) -> None:
        self._numpy = numpy_generator
        self.save()

    def save(self) -> None:
        self._torch, self._python = torch.get_rng_state(), random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        set_bit_generator(self._numpy)


@cache
def _numpy_generator(rank: int) -> np.random.BitGenerator:
    return np.random.MT19937(rank)  # slow to make, and a new process starts from an arbitrary state too


class SimulatedRanks:
    """Ranks keep their groups and meshes from one ``run`` to the next."""

    def __init__(self, size: int, on_turn: Callable[[], None] | None = None) -> None:
        """``on_turn`` is called on each rank as it takes over, to exchange whatever else a process has one of."""
        if not 1 <= size <= MAX_RANKS:
            raise UsageError(f"simulated ranks number from 1 to {MAX_RANKS}, not {size}")
        self.size, self._on_turn = size, on_turn
        self._exchange = Exchange()
        numbering = {rank: rank for rank in range(size)}
        self._worlds = [_world(SimulatedGroup(self._exchange, "0", range(size), rank), numbering) for rank in numbering]
        self._random = [_RandomState(_numpy_generator(rank)) for rank in range(size)]

    def begin_step(self, step: int) -> None:
        """On a rank: start an independent piece of work. Steps must rise, and each gets the whole timeout."""
        self._exchange.scheduler.begin_step(step)
        self.entered().clear()

    def entered(self) -> list[str]:
        """On a rank: the collectives that it has entered in this step, by name."""
        return self._exchange.entered[self._exchange.scheduler.current]

    def run(self, function: Callable[..., T], *args: Any, timeout: float = 60, first: int | None = None) -> list[T]:
        """Each rank's result. With ``first``, only that many ranks run, and the others never answer."""
        if getattr(_in_rank, "active", False):
            raise UsageError("a simulated rank cannot start simulated ranks")
        results: list[Any] = [None] * (first or self.size)
        errors: list[tuple[int, BaseException]] = []

        def body(rank: int) -> None:
            _in_rank.active = True
            try:
                for group in self._worlds[rank].pg_map:
                    _register_process_group(group.group_name, group)
                results[rank] = function(*args)
            except BaseException as error:  # pytest's own outcomes are not Exceptions
                errors.append((rank, error))

        scheduler = Scheduler(len(results), self._enter, self._leave)
        with _borrowed_module_state():
            self._exchange.reset(scheduler)
            scheduler.run(body, timeout)
        if errors:
            # A deadlock among the others only follows from one rank's error.
            rank, error = min(errors, key=lambda failed: isinstance(failed[1], Deadlock))
            kind = "hang" if isinstance(error, Deadlock) else "crash"
            detail = "".join(traceback.format_exception(error))
            raise RankFailure(kind, f"rank {rank} raised {one_line(error)}", detail, scheduler.steps[rank]) from error
        return results

    def _enter(self, rank: int) -> None:
        c10d._world = self._worlds[rank]
        self._random[rank].restore()
        if self._on_turn is not None:
            self._on_turn()

    def _leave(self, rank: int) -> None:
        self._random[rank].save()


def _world(group: SimulatedGroup, numbering: dict[int, int]) -> Any:
    """What ``torch.distributed`` knows in one process after ``init_process_group``."""
    return SimpleNamespace(
        default_pg=group,
        pg_map={group: (BACKEND, dist.HashStore())},
        pg_names={group: "0"},
        pg_group_ranks={group: numbering},
        pg_backend_config={group: f"cpu:{BACKEND}"},
        group_count=1,
        tags_to_pg=defaultdict(list, {"": [group], "ptd:0": [group]}),
        pg_to_tag={group: "ptd:0"},
        pg_coalesce_state={},
        comms=[],
    )


def _subgroup(size: int, place: int | None, ranks: list[int], backend: Any, store: Any, name: Any, **_: Any) -> Any:
    """In place of the function with which torch makes and enters every group."""
    world: Any = c10d._world
    if place is None:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    group = world.default_pg.subgroup(ranks)
    world.pg_map[group], world.pg_names[group] = (BACKEND, store), name
    world.pg_backend_config[group], world.pg_to_tag[group] = f"cpu:{BACKEND}", f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg[tag].append(group)
    _register_process_group(group.group_name, group)
    return group, store


@contextmanager
def _borrowed_module_state() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        world, make_group = c10d._world, c10d._new_process_group_helper
        caller_random = _RandomState(get_bit_generator())
        # Functional collectives find a group by its name, in a C++ registry. Each rank needs one of its own.
        _set_thread_isolation_mode(True)
        c10d._new_process_group_helper = _subgroup  # type: ignore[assignment]
        try:
            yield
        finally:
            _set_thread_isolation_mode(False)
            c10d._world, c10d._new_process_group_helper = world, make_group
            caller_random.restore()
