"""The time that a DTensor adds to a small matmul, ours beside PyTorch's, with a warm cache and a cold one.

Both run as rank 0 of a fake process group of 8, on layouts that need no communication. A cold call has a
shape that neither has seen. The "grad" rows are the cached call on leaves that require grad, such as weights. The
"chained" rows multiply two results of that call element by element, as most calls in a training step take activations.

Rules in the short form take a shortcut past ``preprocess`` once a call is cached, and a user's ``DistributedOp`` does
not, so the calls are timed with each. PyTorch has one path for both. ``ratio`` is PyTorch's added time over ours when
cached, with the built-in rule, and ``user_rule_ratio`` the same with a user's class; each on the less favourable mesh.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count, islice
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor as theirs
from torch.testing._internal.distributed.fake_pg import FakeStore

import hyper_parallel as ours
from hyper_parallel.core.shard.ops.parallel_ops_register import scratch_registry

#: For each mesh, the dimension of each operand that each axis shards.
LAYOUTS = {(8,): ([0], [None]), (2, 2, 2): ([0, None, 1], [None, 1, 0])}
BATCH, ROUNDS, COLD_CALLS = 2000, 25, 15


class UsersMm(ours.DistributedOp):
    """As short as a right rule for mm can be."""

    def preprocess(self, args: Any, kwargs: Any) -> Any:
        first, second = args
        return (first.to_local(), second.to_local()), kwargs, [first.layout, second.layout]

    def infer_layout(self, layouts: Any) -> Any:
        self._check_partial_inputs(layouts)
        (m, k), (other_k, n) = (layout.alias_tensor_map for layout in layouts)
        if k != other_k:
            raise ValueError("k must be sharded alike")
        output = layouts[0](m, n)
        for axis in () if k == "None" else k if isinstance(k, tuple) else (k,):
            output.set_partial_by_dev_axis(axis, "sum")
        return (output,), None


def operands(layer: ModuleType, mesh_shape: tuple[int, ...], rows: int = 4) -> list[Any]:
    mesh = layer.init_device_mesh("cpu", mesh_shape, mesh_dim_names=("dp", "cp", "tp")[-len(mesh_shape) :])
    placements = [
        [layer.Replicate() if dim is None else layer.Shard(dim) for dim in own] for own in LAYOUTS[mesh_shape]
    ]
    locals_ = torch.ones(rows, 4), torch.ones(4, 4)
    return [layer.DTensor.from_local(local, mesh, own) for local, own in zip(locals_, placements)]


def microseconds(call: Callable[..., Any], arguments: list[Any], calls: int) -> float:
    first, second = arguments
    start = time.perf_counter()
    for _ in range(calls):
        call(first, second)
    return (time.perf_counter() - start) / calls * 1e6


def added_time(subjects: dict[str, list[Any]], label: str, call: Any = torch.mm) -> dict[str, float]:
    """Interleaved, so that a busy moment slows all three alike."""
    rounds = [{name: microseconds(call, pair, BATCH) for name, pair in subjects.items()} for _ in range(ROUNDS)]
    return {f"{name}_{label}_us": statistics.median(r[name] - r["plain"] for r in rounds) for name in ("torch", "ours")}


def measure(mesh_shape: tuple[int, ...], new_rows: Iterator[int]) -> dict[str, float]:
    subjects = {"plain": [torch.ones(4, 4), torch.ones(4, 4)]}
    subjects |= {"torch": operands(theirs, mesh_shape), "ours": operands(ours, mesh_shape)}
    results = [torch.mm(*subjects[name]) for name in ("torch", "ours")]
    assert results[0].shape == results[1].shape and torch.equal(results[0].to_local(), results[1].to_local())

    figures = added_time(subjects, "cached")
    leaves = {name: [x.detach().requires_grad_() for x in pair] for name, pair in subjects.items()}
    figures |= added_time(leaves, "grad")
    products = {name: [torch.mm(*pair), torch.mm(*pair)] for name, pair in leaves.items()}
    if not any(each.is_partial() for each in results[1].placements):
        figures |= added_time(products, "chained", torch.mul)
    for name, layer in (("torch", theirs), ("ours", ours)):
        fresh = [operands(layer, mesh_shape, rows) for rows in islice(new_rows, COLD_CALLS)]
        figures[f"{name}_miss_us"] = statistics.median(microseconds(torch.mm, pair, 1) for pair in fresh)
    return figures


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    new_rows, figures = count(5), {}
    with scratch_registry():
        # Each replaces the rule before it.
        rules = {
            "built-in": lambda: None,
            "string": lambda: ours.factor_rule("mm", "m k, k n -> m n"),
            "user's": lambda: UsersMm("mm"),
        }
        for rule, register in rules.items():
            register()
            figures[rule] = {"x".join(map(str, shape)): measure(shape, new_rows) for shape in LAYOUTS}
    print(f"{'rule':<10}{'mesh':<7}{'cache':<8}{'PyTorch, us':>13}{'ours, us':>10}{'ratio':>8}")
    ratios: dict[tuple[str, str], list[float]] = {}
    for rule, meshes in figures.items():
        for mesh, own in meshes.items():
            for cache in (each for each in ("cached", "grad", "chained", "miss") if f"ours_{each}_us" in own):
                peer, mine = own[f"torch_{cache}_us"], own[f"ours_{cache}_us"]
                ratios.setdefault((rule, cache), []).append(round(peer / mine, 2))
                print(f"{rule:<10}{mesh:<7}{cache:<8}{peer:>13.1f}{mine:>10.1f}{peer / mine:>8.2f}")
    summary = {
        "ratio": min(ratios["built-in", "cached"]),
        "user_rule_ratio": min(ratios["user's", "cached"]),
        "grad_ratio": min(ratios["built-in", "grad"]),
        "chained_ratio": min(ratios["built-in", "chained"]),
        "miss_ratio": min(ratios["built-in", "miss"]),
    }
    print(json.dumps({**summary, "rules": figures}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
