"""What a time amounts to: bandwidth, arithmetic, and how much of the communication it hid."""

from collections.abc import Callable
from statistics import median

from ...results.operators import Timing

#: From the algorithm's bandwidth to the bus's, on n ranks, as nccl-tests defines it.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
    "send_recv": lambda n: 1,
}


def rates(
    timing: Timing, size: float | None, flops: float | None, collective: str | None, ranks: int
) -> dict[str, float]:
    """From the medians."""
    found, microseconds = {}, median(timing.custom)
    if size is not None and microseconds:
        found["algorithm_gb_per_s"] = size / microseconds / 1e3
        if collective in BUS_FACTORS:
            found["bus_gb_per_s"] = found["algorithm_gb_per_s"] * BUS_FACTORS[collective](ranks)
    if flops is not None and microseconds:
        found["tflop_per_s"] = flops / microseconds / 1e6
    if timing.parts and (communication := median(timing.parts["communication"])):
        exposed = microseconds - median(timing.parts["computation"])
        found["communication_hidden"] = min(max(1 - exposed / communication, 0.0), 1.0)
    return found
