"""Run one function on N ``torch.distributed`` ranks: simulated in this process, or real local processes."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..results.errors import UsageError
from .fork_server import ForkServer
from .pool import AdaptiveTimeout, RankPool
from .processes import ProcessRanks, joined_ranks, most_ranks

__all__ = ["AdaptiveTimeout", "ForkServer", "ProcessRanks", "RankPool", "joined_ranks", "most_ranks", "run_on_ranks"]

T = TypeVar("T")


def run_on_ranks(
    function: Callable[..., T], size: int, *args: Any, real: bool = False, device: str = "cpu", timeout: float = 60
) -> list[T]:
    """Call ``function(*args)`` on each of ``size`` ranks, inside a default process group, and list the results.

    Ranks are simulated unless ``real`` is set. A rank that raises, dies or hangs gives a ``RankFailure``.
    """
    if not real:
        if device != "cpu":
            raise UsageError(f"simulated ranks run on the cpu; pass real=True for {device}")
        from .simulated import SimulatedRanks  # it needs torch, which real ranks' parent does not

        return SimulatedRanks(size).run(function, *args, timeout=timeout)
    with ProcessRanks(ForkServer.shared(), size, device) as ranks:
        return ranks.run(function, *args, timeout=timeout)
