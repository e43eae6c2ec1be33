"""How many operators of torch's own database get an inferred rule, and how many of those rules fail on held-out calls.

A rule is inferred from every other sample of an operator. It is then replayed on the remaining samples, on the calls
derived from those, and on new sizes, with another seed and on 5 ranks, which the inference never used. Before that, it
must pass the replay that ``hp-verify infer`` makes of its own samples, here on 2 and 3 ranks at a tenth of the effort.

Each sharding that is found is also put to PyTorch's DTensor, which lacks it if it communicates or raises. ``ratio`` is
the number of operators with a rule here over the number for which PyTorch takes one of those shardings as it is.
With no arguments it takes every eighth operator. ``--all`` takes all, names take those, and ``--rules`` prints them.
"""

import argparse
import gc
import json
import multiprocessing
import os
import signal
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from operator import attrgetter
from typing import Any

import torch
import torch._dynamo  # PyTorch's DTensor would import it in each process
import torch.distributed as dist
import torch.distributed.tensor as theirs
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyper_parallel import factor_rule
from hyper_parallel.verify import OpSpec, UsageError, check_layouts
from hyper_parallel.verify.checks.layouts.goldens import GoldenRunner
from hyper_parallel.verify.checks.layouts.inference import writing
from hyper_parallel.verify.checks.layouts.inference.search import Inferred, Search, splits_of
from hyper_parallel.verify.numerics.trees import tensors
from hyper_parallel.verify.specs import examples

SECONDS = 120


def name_of(info: Any) -> str:
    return ".".join(filter(None, (info.name, info.variant_test_name)))


def takes_a_tensor(info: Any) -> bool:
    """One that has no sample on a CPU counts, and gets no rule."""
    calls = examples.op_info_calls(info)
    return not calls or any(map(tensors, calls))


def in_pytorch(rule: Inferred) -> list[bool]:
    """For each sharding of each case's first call: whether PyTorch runs it with no communication."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh, found = theirs.init_device_mesh("cpu", (2,)), []
    for case in rule.cases:
        trial = case.trials[0]
        for split in (each for each in splits_of(case.text, trial) if each.length > 1):
            placements = [theirs.Shard(role) if isinstance(role, int) else theirs.Replicate() for role in split.inputs]
            given = [
                theirs.distribute_tensor(whole, mesh, [own], src_data_rank=None)
                for whole, own in zip(tensors(examples.example(trial.call)), placements)
            ]
            args, kwargs = trial.call.bind(given)
            found.append(False)
            with suppress(Exception), CommDebugMode() as collectives:
                rule.spec.golden(*args, **kwargs)
                found[-1] = not collectives.get_total_counts()
    return found


def function_of(info: Any) -> Any:
    """The database wraps a random function in one that seeds it, which would hide that it is random."""
    is_seeded = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
    with suppress(AttributeError):
        return attrgetter(info.name)(torch) if is_seeded else info.op
    return info.op


def verified(rules: Iterator[Inferred]) -> Inferred | None:
    """It is registered too."""
    tried = set()
    for rule in rules:
        if (source := writing.short_form(rule)) not in tried:
            tried.add(source)
            exec(source, {"__name__": "inferred", "factor_rule": factor_rule, "torch": torch})
            own = replace(rule.spec, samples=[each for case in rule.cases for each in writing.samples_of(case)])
            if not writing.shards_anything(rule) or check_layouts([own], meshes=["2", "3"], effort=0.1).passed:
                return rule
    return None


def measure(info: Any, cautious: bool = False) -> dict[str, Any]:
    function = function_of(info)
    samples = examples.samples_as_given(function, examples.op_info_calls(info))
    if not samples:
        return {"outcome": "no usable sample"}
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    spec = OpSpec(
        name,
        function,
        samples[1::2] or samples,
        in_place=name.endswith("_") and not name.endswith("__"),
        family="opinfo",
    )
    try:
        rule = verified(Search(spec, (), 2, GoldenRunner(), cautious).rules())
    except UsageError:
        return {"outcome": "refused"}
    if rule is None:
        return {"outcome": "withheld by replay"}
    if not writing.shards_anything(rule):
        return {"outcome": "no sharding"}
    source = writing.short_form(rule)
    resized = [writing.samples_of(case)[0] for case in rule.cases]
    held_out = OpSpec(name, function, [*resized, *samples[::2][:4]], in_place=spec.in_place, family="opinfo")
    report = check_layouts([held_out], meshes=["5"], effort=0.05, seed=3)
    (check,), failures = report.layouts, [each.message for each in report.findings if each.kind != "not-checked"]
    counts = {"replayed": check.total("replays"), "pytorch": in_pytorch(rule)}
    return {"outcome": "fails" if failures else "rule", "rule": source, "failures": failures, **counts}


def in_processes(infos: list[Any], cautious: bool = False) -> dict[str, dict[str, Any]]:
    """Some of torch's kernels end their process on arguments that they do not check."""
    context, waiting, running, results = multiprocessing.get_context("fork"), infos[::-1], {}, {}

    def work(info: Any, channel: Any) -> None:
        signal.alarm(SECONDS)
        channel.send(measure(info, cautious))

    gc.freeze()
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            (ours, other), info = context.Pipe(), waiting.pop()
            running[ours] = name_of(info), context.Process(target=work, args=(info, other))
            running[ours][1].start()
            other.close()
        for channel in wait(list(running)):
            name, process = running.pop(channel)
            results[name] = {"outcome": "crashed"}
            with suppress(EOFError):
                results[name] = channel.recv()
            process.join()
    crashed = [info for info in infos if results[name_of(info)]["outcome"] == "crashed"]
    return dict(sorted((results | (in_processes(crashed, True) if crashed and not cautious else {})).items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--rules", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    infos = [info for info in examples.op_infos() if not options.names or name_of(info) in options.names]
    results = in_processes(list(filter(takes_a_tensor, infos[:: 1 if options.all or options.names else 8])))
    for name, own in results.items():
        if options.rules and "rule" in own:
            print(f"# {name}\n{own['rule']}\n")
        for failure in own.get("failures", ()):
            print(f"{name} fails: {failure}\n")
    outcomes = Counter(own["outcome"] for own in results.values())
    for outcome in outcomes.keys() - {"rule"}:
        print(f"{outcome}: {' '.join(name for name, own in results.items() if own['outcome'] == outcome)}\n")
    ruled = {name: own["pytorch"] for name, own in results.items() if own["outcome"] == "rule"}
    lacking = [name for name, own in ruled.items() if not any(own)]
    print(f"PyTorch lacks every sharding found for: {' '.join(lacking)}\n")
    print(f"It lacks some for: {' '.join(name for name, own in ruled.items() if any(own) and not all(own))}\n")
    for outcome, count in outcomes.most_common():
        print(f"{outcome:<20}{count:>5}{count / len(results):>8.1%}")
    summary = {
        "ratio": round(len(ruled) / max(len(ruled) - len(lacking), 1), 2),
        "operators": len(results),
        "share": round(len(ruled) / len(results), 3),
        "held_out_failures": outcomes["fails"],
        "held_out_replays": sum(own.get("replayed", 0) for own in results.values()),
        "lacking_in_pytorch": len(lacking),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
