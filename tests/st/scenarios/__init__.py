"""Kernels, right and wrong, for the sanitizer's tests. Only ranks import the modules here, since they import Triton.

A scenario is a function of a symmetric heap. It returns whatever its test should compare.
"""

import importlib
from contextlib import nullcontext
from typing import NamedTuple

import torch.distributed as dist

from hyper_parallel.shmem import SymmetricHeap
from hyper_parallel.verify import sanitizer


class Outcome(NamedTuple):
    results: list
    hazards: list

    @property
    def kinds(self):
        return {hazard.kind for hazard in self.hazards}

    @property
    def text(self):
        return "\n".join(map(str, self.hazards))


def play(ranks, name, *args, seed=0, watched=True):
    """Run ``module.function`` on every rank, and merge what they find."""
    results, found = zip(*ranks.run(_on_rank, name, args, seed, watched, timeout=240))
    return Outcome(list(results), list({hazard.key: hazard for hazards in found[::-1] for hazard in hazards}.values()))


def clean(outcome):
    assert not outcome.hazards, outcome.text
    return outcome.results


def zeros(heap, shape, dtype):
    tensor = heap.empty(shape, dtype).zero_()
    dist.barrier(heap.group)
    return tensor


def _on_rank(name, args, seed, watched):
    sanitizer.install(seed)
    module, function = name.split(".")
    scenario = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    with SymmetricHeap(1 << 22) as heap:
        try:
            with sanitizer.watching() if watched else nullcontext([]) as hazards:
                result = scenario(heap, *args)
        except sanitizer.Deadlock as deadlock:
            return None, [*hazards, deadlock.hazard]
        return result, hazards
