"""The time to compare two large tensors, ours beside ``torch.testing.assert_close``, and the memory that it takes.

The actual is the golden with rounding noise in most elements, so no shortcut for equal tensors applies. "one wrong"
spoils one element and "all wrong" every one. Both sides get the same tolerances and all cores, and must give the same
verdict. ``ratio`` is torch's time over ours on the least favourable row. Memory is the peak resident size beyond the
inputs, in a process of its own, on 100 million float32 elements.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from hyper_parallel.verify.standards import assert_meets

ELEMENTS, MEMORY_ELEMENTS, ROW, ROUNDS = 30_000_000, 100_000_000, 5000, 5
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
CASES = ("passing", "one wrong", "all wrong")


def tensors(elements: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Filled a slice at a time, so that making them leaves no peak of memory behind."""
    actual, golden = torch.empty(2, elements // ROW, ROW, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for ours, theirs in zip(actual.split(100), golden.split(100)):
        theirs.normal_(generator=generator)
        noise = torch.empty(ours.shape).uniform_(-0.45, 0.45, generator=generator)
        ours.copy_(theirs + noise * TOLERANCES[dtype] * (1 + theirs.abs()))
    return actual, golden


def spoil(actual: torch.Tensor, case: str) -> None:
    if case == "one wrong":
        actual[-1, -1] += 1
    elif case == "all wrong":
        actual += 1


def peer(actual: torch.Tensor, golden: torch.Tensor) -> None:
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual, golden, rtol=tolerance, atol=tolerance, equal_nan=True)


SUBJECTS: dict[str, Callable[..., object]] = {"torch": peer, "ours": assert_meets}


def seconds(subject: str, actual: torch.Tensor, golden: torch.Tensor, case: str) -> tuple[float, float]:
    """Wall and CPU time."""
    start, cpu_start, passed = time.perf_counter(), time.process_time(), True
    try:
        SUBJECTS[subject](actual, golden)
    except AssertionError:
        passed = False
    taken = time.perf_counter() - start, time.process_time() - cpu_start
    assert passed == (case == "passing"), f"{subject} gave the wrong verdict on the {case} tensor"
    return taken


def extra_megabytes(subject: str) -> float:
    actual, golden = tensors(MEMORY_ELEMENTS, torch.float32)
    spoil(actual, "one wrong")
    before = psutil.Process().memory_info().rss
    seconds(subject, actual, golden, "one wrong")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return round((peak - before) / 1e6, 1)


def main() -> None:
    memory = {}
    for subject in SUBJECTS:  # first, since a child starts with its parent's peak
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            memory[subject] = process.submit(extra_megabytes, subject).result()

    print(f"{ELEMENTS:,} elements, {torch.get_num_threads()} threads, median of {ROUNDS}")
    print(f"{'dtype':<10}{'case':<11}{'torch, ms':>10}{'ours, ms':>10}{'ratio':>7}{'CPU time ratio':>16}")
    ratios = {}
    for dtype in TOLERANCES:
        name = str(dtype).removeprefix("torch.")
        actual, golden = tensors(ELEMENTS, dtype)
        for case in CASES:
            spoil(actual, case)
            # Interleaved, so that a busy moment slows both alike.
            rounds = [[seconds(subject, actual, golden, case) for subject in SUBJECTS] for _ in range(ROUNDS)]
            (theirs, their_cpu), (ours, our_cpu) = (map(statistics.median, zip(*side)) for side in zip(*rounds))
            ratios[f"{name} {case}"] = round(theirs / ours, 2)
            times = f"{theirs * 1e3:>10.0f}{ours * 1e3:>10.0f}"
            print(f"{name:<10}{case:<11}{times}{theirs / ours:>7.2f}{their_cpu / our_cpu:>16.2f}", flush=True)
    print(f"Beyond the inputs, on {MEMORY_ELEMENTS:,} elements: torch {memory['torch']} MB, ours {memory['ours']} MB")
    print(json.dumps({"ratio": min(ratios.values()), "ratios": ratios, "extra_megabytes": memory}))


if __name__ == "__main__":
    main()
