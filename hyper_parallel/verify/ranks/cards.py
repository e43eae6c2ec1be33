"""Gives each job on a machine cards of its own. A lock on a file goes with its process, however that ends."""

import fcntl
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..hosts import devices
from ..results.errors import UsageError

VISIBLE_DEVICES = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}

#: Not under TMPDIR, which Jenkins sets anew for each job.
_FOLDER_VARIABLE, _FOLDER = "HP_VERIFY_LOCKS", "/tmp/hp_verify_cards"
_MAX_WAIT_SECONDS = 3600


class Reservation:
    """Other programs know nothing of these locks."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, str], int] = {}

    def variables(self, device: str, count: int) -> dict[str, str]:
        """The environment in which cards 0 to ``count`` - 1 are this job's: the first free ones of those visible."""
        if device == "cpu":
            return {}
        listed = [card.strip() for card in os.environ.get(VISIBLE_DEVICES[device], "").split(",") if card.strip()]
        visible = listed or list(map(str, range(devices.probe(device).count)))
        if len(visible) < count:
            return {}  # the ranks will say what is wrong
        began = None
        while len(own := self._take(device, visible, count)) < count:
            self.release()  # two jobs that each kept some would wait for each other
            if began is None:
                began = time.monotonic()
                print(f"hp-verify: waiting for {count} free cards; other jobs hold some", file=sys.stderr)
            if time.monotonic() - began > _MAX_WAIT_SECONDS:
                raise UsageError(f"other hp-verify jobs have held the cards for {_MAX_WAIT_SECONDS // 60} minutes")
            time.sleep(0.2 + os.getpid() % 7 / 10)
        return {VISIBLE_DEVICES[device]: ",".join(own)}

    def release(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _take(self, device: str, visible: list[str], count: int) -> list[str]:
        for card in visible:
            if (device, card) not in self._held and sum(kind == device for kind, _ in self._held) < count:
                descriptor = _open_lock(f"{device}-{card.replace('/', '_')}")
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._held[device, card] = descriptor
                except BlockingIOError:
                    os.close(descriptor)
        return [card for card in visible if (device, card) in self._held][:count]


def _open_lock(name: str) -> int:
    """Read-only, so that a file which another user made serves as well."""
    folder = Path(os.environ.get(_FOLDER_VARIABLE) or _FOLDER)
    try:
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o1777)
        with suppress(FileExistsError):
            (folder / name).touch(exist_ok=False)
            (folder / name).chmod(0o644)
        return os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise UsageError(f"cannot lock a card in {folder}: {error.strerror}; set {_FOLDER_VARIABLE}") from error
