"""Forward and backward of a tensor-parallel MLP on gloo, ours beside PyTorch's DTensor tensor parallelism.

Both take the same module and the same input, sharded along the sequence, on two real ranks, and must give the same
output and gradients. Steps alternate, and a step's time is the slower rank's. Memory is the most that a step holds at
once beyond the parameters and the input, by the allocator's own record, on the worse rank. ``ratio`` is PyTorch's
median time over ours, in the dtype where that is lower. The small rows show the cost of dispatch.
"""

import copy
import json
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor as theirs
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as ours
from hyper_parallel.mc2 import parallelize
from hyper_parallel.verify import run_on_ranks

RANKS = 2
#: Batch, sequence, width and hidden width.
SIZES = {"usual": (2, 512, 512, 2048), "small": (2, 32, 64, 256)}
#: The steps of each side: at most so many, and at least three even if they take longer than the seconds.
STEPS, SECONDS = 60, 12

Step = Callable[[], list[Any]]


def steps(sizes: tuple[int, ...], dtype: torch.dtype) -> dict[str, Step]:
    batch, length, width, hidden = sizes
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).to(dtype)
    x, seed = (torch.randn(batch, length, width).to(dtype).chunk(RANKS, 1)[dist.get_rank()].contiguous() for _ in "xs")

    def step_of(layer: Any, spread: Callable[[nn.Module, Any], nn.Module]) -> Step:
        mesh = layer.init_device_mesh("cpu", (RANKS,))
        model = spread(copy.deepcopy(mlp), mesh)
        given, of_output = (layer.DTensor.from_local(local, mesh, [layer.Shard(1)]) for local in (x, seed))
        leaves = [given.requires_grad_(), *model.parameters()]

        def step() -> list[Any]:
            output = model(given)
            output.backward(of_output)
            results = [output.detach(), *(leaf.grad for leaf in leaves)]
            for leaf in leaves:
                leaf.grad = None
            return results

        return step

    plan: Any = {
        "0": ColwiseParallel(input_layouts=theirs.Shard(1), use_local_output=False),
        "2": RowwiseParallel(output_layouts=theirs.Shard(1), use_local_output=False),
    }
    return {
        "torch": step_of(theirs, lambda model, mesh: parallelize_module(model, mesh, plan)),
        "ours": step_of(ours, lambda model, mesh: parallelize(model, mesh, {"0": "column", "2": "row"})),
    }


def on_worse_rank(value: float) -> float:
    worst = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def seconds(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    for result in step():
        local = result.to_local() if hasattr(result, "to_local") else result
        local.view(-1)[0].item()  # waits for any collective that is still under way
    return on_worse_rank(time.perf_counter() - start)


def alternating(sides: dict[str, Step]) -> dict[str, float]:
    rounds: list[dict[str, float]] = []
    while len(rounds) < 3 or (len(rounds) < STEPS and sum(sum(each.values()) for each in rounds) < SECONDS):
        rounds.append({name: seconds(sides[name]) for name in sorted(sides, reverse=len(rounds) % 2 == 0)})
    figures = {f"{name}_ms": statistics.median(each[name] for each in rounds) * 1e3 for name in sides}
    return figures | {"ratio": figures["torch_ms"] / figures["ours_ms"]}


def peak_megabytes(step: Step) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return on_worse_rank(max(accumulate(changes)) / 2**20)


def measure(sizes: tuple[int, ...], dtype: torch.dtype) -> dict[str, float]:
    sides = steps(sizes, dtype)
    for expected, got in zip(sides["torch"](), sides["ours"]()):
        expected, got = expected.full_tensor(), got.full_tensor()
        torch.testing.assert_close(
            got, expected, rtol=0, atol=max(1e-5, 4 * torch.finfo(dtype).eps) * expected.abs().max()
        )
    figures = alternating(sides)
    # The record misses a tensor that gloo's own thread happens to free, so the least of three is the truest.
    figures |= {f"{name}_mb": min(peak_megabytes(step) for _ in range(3)) for name, step in sides.items()}
    return {name: round(value, 3) for name, value in figures.items()}


def on_rank() -> dict[str, dict[str, float]]:
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    return {f"{size} {name}": measure(SIZES[size], dtype) for size in SIZES for name, dtype in dtypes.items()}


def main() -> None:
    rows = run_on_ranks(on_rank, RANKS, real=True, timeout=280)[0]
    print(f"{'case':<12}{'PyTorch, ms':>13}{'ours, ms':>10}{'ratio':>8}{'PyTorch, MB':>13}{'ours, MB':>10}")
    for name, row in rows.items():
        print(
            f"{name:<12}{row['torch_ms']:>13.1f}{row['ours_ms']:>10.1f}{row['ratio']:>8.2f}"
            f"{row['torch_mb']:>13.2f}{row['ours_mb']:>10.2f}"
        )
    usual = [row for name, row in rows.items() if name.startswith("usual")]
    memory = min(row["torch_mb"] / row["ours_mb"] for row in usual)
    print(json.dumps({"ratio": min(row["ratio"] for row in usual), "memory_ratio": round(memory, 3), "cases": rows}))


if __name__ == "__main__":
    main()
