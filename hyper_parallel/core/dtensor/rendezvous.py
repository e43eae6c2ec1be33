"""A call that every rank must make. If some do not, the others get an error that says so, and do not hang."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from hyper_parallel import torch_versions
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.platform.devices import BACKENDS
from hyper_parallel.platform.rank_local import RankLocalDict

_TIMEOUT, _DEFAULT_SECONDS = "HYPER_PARALLEL_CALL_TIMEOUT", 15
#: The first rank is the one that programs keep busy with logging, and the one that they let call alone.
_PATIENCE_WITH_THE_FIRST = 4
_MET = RankLocalDict("rendezvous")


@contextmanager
def every_rank(mesh: DeviceMesh, call: str) -> Iterator[None]:
    """The ranks meet in the job's store, since a collective that is given up would be paired with the next one."""
    advice = f"every rank of mesh {mesh} must call {call}, since each holds a part of the tensors"
    if mesh.size() > 1 and any(name in dist.get_backend() for name in BACKENDS.values()):
        _meet(mesh, call, advice)
    try:
        yield
    except RuntimeError as error:
        if type(error).__name__ != "Deadlock":  # simulated ranks see for themselves that nobody is coming
            raise
        raise RuntimeError(advice) from error


def _meet(mesh: DeviceMesh, call: str, advice: str) -> None:
    store, size, turn = torch_versions.default_store(), mesh.size(), _MET.get((mesh, call), 0)
    key = f"hyper_parallel/{call}/{hash(mesh.rank_list)}/{turn}"
    seconds = float(os.environ.get(_TIMEOUT, _DEFAULT_SECONDS))
    seconds *= 1 if mesh.rank == mesh.rank_list[0] else _PATIENCE_WITH_THE_FIRST
    try:
        arrived, deadline = store.add(key, 1), time.monotonic() + seconds
        while arrived < size and time.monotonic() < deadline:
            time.sleep(0.005)
            arrived = store.add(key, 0)
        if arrived < size and (arrived := store.add(key, -1) + 1) == size:  # the last came as this one was leaving
            store.add(key, 1)
    except RuntimeError as error:
        raise RuntimeError(f"{advice}; the rank that keeps the job's store has ended") from error
    if arrived < size:
        raise RuntimeError(
            f"{advice}; {arrived} of {size} had after {seconds:g} s. If the others are slow, raise {_TIMEOUT}"
        )
    _MET[mesh, call] = turn + 1
