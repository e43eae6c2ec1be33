"""The same questions through PyTorch's rule validator and through ours, with the verdicts compared.

A question is: for these input placements of an 8x8 mm or add, is this output placement right? Both answer all
336 (48 pairs of inputs, 7 outputs). Ours starts new ranks with empty caches in each run, and in the same time
also puts all 48 pairs to the real rule, and replays those that it accepts. ``ratio`` is the lowest of the four.
"""

import itertools
import json
import statistics
import sys
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor._ops import strategy_validation as validator
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyper_parallel.core.shard.ops.factors.rule import solve
from hyper_parallel.verify.checks.layouts.case import Case, Combination
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.hosts.host import Rule
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.numerics.geometry import Layout, Mesh, all_layouts
from hyper_parallel.verify.specs import Sample, built_in_specs, find_spec, tensor

OPERATORS = {"mm": torch.ops.aten.mm.default, "add": torch.ops.aten.add.Tensor}
KINDS = ("sum", "avg", "max", "min")
ROUNDS, OUR_RUNS = 2, 7

Verdicts = dict[tuple[str, str, str], bool]


def their_verdicts(name: str, ranks: int) -> tuple[float, Verdicts]:
    asked: Verdicts = {}
    real = validator.validate_aten_combination

    def recording(*args: Any, **kwargs: Any) -> Any:
        answer = real(*args, **kwargs)
        combination = next(value for value in args if isinstance(value, tuple) and isinstance(value[0], tuple))
        asked[tuple(map(str, (*combination[0], *combination[1])))] = answer[0] is True
        return answer

    torch.manual_seed(0)
    operator, inputs = OPERATORS[name], (torch.randn(8, 8), torch.randn(8, 8))
    with mock.patch.object(validator, "validate_aten_combination", recording):
        start = time.process_time()
        stats = validator.ComparisonStats()
        validator._validate_aten_op_for_sample(
            operator, inputs, {}, operator(*inputs), ranks, False, False, 0, "", stats
        )
        return time.process_time() - start, asked


def our_verdicts(name: str, ranks: int) -> tuple[float, Verdicts]:
    spec = replace(find_spec(name, built_in_specs()), samples=[Sample(tensor("8 8"), tensor("8 8"))])
    mesh = Mesh((ranks,))
    layouts = all_layouts(2, mesh, KINDS)
    cases = [Case(mesh, Combination(0, None, pair)) for pair in itertools.product(layouts, layouts)][1:]
    solve.cache_clear()
    start = time.process_time()
    replayer = Replayer(Subject(spec, Rule(), NativeHost()), mesh)
    valid = replayer.valid_layouts(cases)
    answers, _ = replayer.screen(cases, both_orders=False)
    outcomes = list(replayer.replay([(case, False) for case, answer in zip(cases, answers) if answer != "refused"]))
    elapsed = time.process_time() - start
    assert {outcome.verdict for outcome in outcomes} == {"sound"}
    return elapsed, {
        (*map(written, case.combination.layouts), written(output)): found is not None and output in found[0]
        for case, found in zip(cases, valid)
        for output in layouts
    }


def written(layout: Layout) -> str:
    role = layout.role(0)
    return "R" if role is None else f"S({role})" if isinstance(role, int) else f"P({role})"


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for ranks in (2, 4):
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        for name in OPERATORS:
            peer_times, our_times = [], []
            for _ in range(ROUNDS):
                elapsed, theirs = their_verdicts(name, ranks)
                peer_times.append(elapsed)
                runs = [our_verdicts(name, ranks) for _ in range(OUR_RUNS)]
                our_times += [elapsed for elapsed, _ in runs]
            ours = runs[-1][1]
            if ours.keys() != theirs.keys():
                sys.exit(f"the two were not asked the same questions: {sorted(ours.keys() ^ theirs.keys())[:5]}")
            # Their better run, against our median one.
            peer, mine = min(peer_times), statistics.median(our_times)
            rows.append(
                {
                    "op": name,
                    "ranks": ranks,
                    "questions": len(ours),
                    "torch_per_s": round(len(ours) / peer),
                    "ours_per_s": round(len(ours) / mine),
                    "ratio": round(peer / mine),
                    "valid": sum(ours.values()),
                    "disagreements": [
                        f"{question}: ours {ours[question]}" for question in ours if ours[question] != theirs[question]
                    ],
                }
            )
        dist.destroy_process_group()

    print(
        f"{'op':<5}{'ranks':>6}{'questions':>11}{'valid':>7}{'disagree':>10}{'PyTorch/s':>11}{'ours/s':>9}{'ratio':>7}"
    )
    for row in rows:
        print(
            f"{row['op']:<5}{row['ranks']:>6}{row['questions']:>11}{row['valid']:>7}{len(row['disagreements']):>10}"
            f"{row['torch_per_s']:>11}{row['ours_per_s']:>9}{row['ratio']:>7}"
        )
    print(json.dumps({"ratio": min(row["ratio"] for row in rows), "rows": rows}))


if __name__ == "__main__":
    main()
