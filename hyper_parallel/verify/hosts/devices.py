"""The verifier's way to devices."""

import os

from hyper_parallel.platform.cann import is_missing as cann_is_missing
from hyper_parallel.platform.devices import BACKENDS, claim, listen_on_loopback, probe

__all__ = ["BACKENDS", "cann_is_missing", "claim", "listen_on_loopback", "local_rank", "probe"]


def local_rank() -> int:
    """In a real rank: its place on its machine, which is its card."""
    return int(os.environ["LOCAL_RANK"])
