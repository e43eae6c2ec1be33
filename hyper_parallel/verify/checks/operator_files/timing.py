"""Timed runs, and what they amount to: bandwidth, arithmetic, and the hidden share of the communication."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from ...ranks.pool import GOLDEN, OPERATOR, RankPool
from ...results.operators import Timing
from .declarations import OperatorCase

_BATCH_SECONDS = 0.5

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


def timed_runs(pool: RankPool, path: str, total: int, advance: Callable[[int], None]) -> list[float]:
    """Of the open case. They go in batches, so that the timeout is not spent on many slow runs, and progress shows."""
    samples: list[float] = []
    batch, target = 1, min(_BATCH_SECONDS, pool.timeout.full / 10)
    while len(samples) < total:
        runs, began = min(batch, total - len(samples)), time.monotonic()
        during = GOLDEN if path == "golden" else OPERATOR
        samples += map(max, zip(*pool.run(f"{__package__}.on_rank:time", path, runs, not samples, during=during)))
        batch = max(1, min(8 * runs, int(runs * target / (time.monotonic() - began))))
        advance(runs)
    return samples


def rates(timing: Timing, case: OperatorCase, metadata: Any, collective: str | None, ranks: int) -> dict[str, float]:
    """From the medians. The plan's metadata supplies what the case and the file leave out."""
    extra = metadata if isinstance(metadata, dict) else {}
    size, flops = (
        next((each for each in (getattr(case, name), extra.get(name)) if isinstance(each, int | float)), None)
        for name in ("bytes", "flops")
    )
    collective = collective or str(extra.get("collective"))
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
