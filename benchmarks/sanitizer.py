"""The same Triton kernels with the sanitizer and without it, on the same two ranks, in alternate rounds.

Times are both ranks' CPU time for one launch. ``ratio`` is the time without over the time with, for the least
favourable kernel. Memory is a rank's own resident set while one watch covers 100 launches.
"""

import gc
import json
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import psutil
import torch
import torch.distributed as dist

from hyper_parallel import mc2
from hyper_parallel.verify import sanitizer
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks

RANKS, ROUNDS, LAUNCHES_A_ROUND, WARM_UP, LONG_RUN = 2, 5, 3, 20, 100

#: An operator, and the shapes of one rank's inputs. Large tiles of an exchange are the sanitizer's worst case.
KERNELS = [
    ("all_gather_matmul", [(37, 139), (139, 67)]),
    ("all_gather_matmul", [(256, 512), (512, 256)]),
    ("matmul_reduce_scatter", [(256, 256), (256, 256)]),
    ("matmul_all_reduce", [(256, 256), (256, 256)]),
    ("reverse_all_to_all", [(1024, 4, 128)]),
    ("qkv_all_to_all", [(128, 4, 128)] * 3),
]


def launcher(name: str, shapes: list[tuple[int, ...]]) -> Callable[[], object]:
    sanitizer.install(0)
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    return lambda: getattr(mc2, name)(*inputs, dist.group.WORLD, backend="triton")


def seconds(launch: Callable[[], object], watched: bool) -> float:
    dist.barrier()
    start = time.process_time()
    with sanitizer.watching() if watched else nullcontext([]) as hazards:
        for _ in range(LAUNCHES_A_ROUND):
            launch()
    assert not hazards
    return (time.process_time() - start) / LAUNCHES_A_ROUND


def rounds(name: str, shapes: list[tuple[int, ...]]) -> list[tuple[float, float]]:
    launch = launcher(name, shapes)
    return [(seconds(launch, False), seconds(launch, True)) for _ in range(ROUNDS + 1)][1:]


def megabytes(name: str, shapes: list[tuple[int, ...]]) -> list[float]:
    """After the warm-up, and then after every tenth launch."""
    launch, sizes = launcher(name, shapes), []
    with sanitizer.watching() as hazards:
        for count in range(1, WARM_UP + LONG_RUN + 1):
            launch()
            if count >= WARM_UP and count % 10 == 0:
                gc.collect()
                memory = psutil.Process().memory_info()
                sizes.append((memory.rss - memory.shared) / 1e6)
    assert not hazards
    return sizes


def main() -> None:
    figures = {}
    with ForkServer() as server:
        server.preload("hyper_parallel.mc2", "hyper_parallel.verify.sanitizer:preload")
        with ProcessRanks(server, RANKS) as ranks:
            sizes = ranks.run(megabytes, *KERNELS[0], timeout=200)[0]
            print(f"{'kernel':<23}{'first input':<17}{'without, ms':>12}{'with, ms':>10}{'slowdown':>10}")
            for name, shapes in KERNELS:
                pairs = torch.tensor(ranks.run(rounds, name, shapes, timeout=200)).sum(0).tolist()
                without, with_it = (statistics.median(each) * 1e3 for each in zip(*pairs))
                print(f"{name:<23}{shapes[0]!s:<17}{without:>12.0f}{with_it:>10.0f}{with_it / without:>10.2f}")
                figures[f"{name} {shapes[0]}"] = round(without / with_it, 2)
    print(f"rank 0's memory over {LONG_RUN} launches, MB:", *(f"{each:.1f}" for each in sizes))
    growth = round(sizes[-1] - sizes[0], 1)
    print(json.dumps({"ratio": min(figures.values()), "memory_growth_mb": growth, "kernels": figures}))


if __name__ == "__main__":
    main()
