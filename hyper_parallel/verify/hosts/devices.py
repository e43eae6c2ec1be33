"""The verifier's way to devices."""

import os

from hyper_parallel.platform.cann import is_missing as cann_is_missing
from hyper_parallel.platform.devices import (
    BACKENDS,
    claim,
    cpu_torch_command,
    listen_on_loopback,
    probe,
    share_the_machine,
    sum_deterministically,
)

__all__ = [
    "BACKENDS", "as_reported", "cann_is_missing", "claim", "cpu_torch_command", "listen_on_loopback", "local_rank",
    "probe", "share_the_machine", "sum_deterministically",
]  # fmt: skip


def as_reported(device: str) -> tuple[str, str]:
    """The device and the back end. A card that a stand-in puts on gloo is a CPU, and no gate may take it for more."""
    backend = BACKENDS[device]
    return ("cpu", f"gloo, in place of {device}") if backend == "gloo" and device != "cpu" else (device, backend)


def local_rank() -> int:
    """In a real rank: its place on its machine, which is its card."""
    return int(os.environ["LOCAL_RANK"])
