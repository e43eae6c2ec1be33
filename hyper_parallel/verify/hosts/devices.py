"""The verifier's way to devices."""

from hyper_parallel import __version__
from hyper_parallel.platform.devices import BACKENDS, claim, listen_on_loopback, probe

__all__ = ["BACKENDS", "__version__", "claim", "listen_on_loopback", "probe"]
