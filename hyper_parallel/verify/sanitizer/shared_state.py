"""What the ranks of a job share: a few counters each, a mailbox each, and one lock.

It is one anonymous file, which peers open through ``/proc``, so a killed job leaves nothing behind.
"""

import ctypes
import fcntl
import mmap
import os
import uuid

import torch.distributed as dist

from ... import torch_versions

_STORE_KEY = "hp-verify/sanitizer"
_MAILBOX = 1 << 36  # the file is sparse
_ROWS = 9
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class SharedState:
    """Each row has a counter for each rank, and only that rank writes it, but for ``mail`` and ``deadlocks``."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        length = 8 * _ROWS * self.size
        self._file = _shared_file(length) if self.size > 1 else _new_file("sanitizer", length)
        counters = memoryview(mmap.mmap(self._file, length)).cast("q")
        rows = [counters[row * self.size : (row + 1) * self.size] for row in range(_ROWS)]
        #: The latest watch that the rank has entered; has finished; has left without waiting for its peers.
        self.entered, self.finished, self.gone = rows[:3]
        #: The watch that must begin by forgetting, since the rank did something before it that nobody saw.
        self.dirty = rows[3]
        #: Whether the rank has imported Triton.
        self.active = rows[4]
        #: How often the rank has come to a stop, and the sum of that row when it last found that it could not go on.
        self.stops, self.stuck_at = rows[5:7]
        self.mail, self.deadlocks = rows[7:]
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def deliver(self, rank: int, message: bytes) -> None:
        """Append to a rank's mailbox. The caller holds the lock."""
        rest = memoryview(message)
        while rest:
            written = os.pwrite(self._file, rest, (rank + 1) * _MAILBOX + self.mail[rank])
            self.mail[rank] += written
            rest = rest[written:]

    def collect(self) -> bytes:
        """Empty this rank's mailbox."""
        received = b""
        with self:
            while missing := self.mail[self.rank] - len(received):
                received += os.pread(self._file, missing, (self.rank + 1) * _MAILBOX + len(received))
            self.mail[self.rank] = 0
        return received


def _new_file(name: str, length: int) -> int:
    # conda's Pythons are built without os.memfd_create.
    file = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), "no file can be made in memory")
    os.ftruncate(file, length)
    return file


def _shared_file(length: int) -> int:
    """Every rank offers a file, and the first offer stands. No rank waits for another."""
    name = f"hp-verify-{uuid.uuid4().hex}"
    ours = _new_file(name, length)
    offer = f"{name} /proc/{os.getpid()}/fd/{ours}"
    chosen = torch_versions.default_store().compare_set(_STORE_KEY, "", offer).decode()
    if chosen == offer:
        return ours
    os.close(ours)
    name, path = chosen.split()
    if name not in os.readlink(path):
        raise OSError("the ranks are not on one machine")
    return os.open(path, os.O_RDWR)
