"""Small operator files to vary, and a log that their ranks can write to."""

import json
import textwrap

from hyper_parallel.verify import bench

HEAD = """\
import json, os, signal, sys, time
import torch
import torch.distributed as dist
from operator_api import *

def log(*what):
    with open(f"{__file__}.{dist.get_rank()}.log", "a") as file:
        print(json.dumps(what, default=str), file=file)

def gathered(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)
"""
CASES = """
def make_cases(runtime):
    return [OperatorCase(input_shapes=((rows, 8),), labels={"ROWS": rows}) for rows in (4, 6, 9)]
"""
ONE_CASE = CASES.replace("(4, 6, 9)", "(4,)")
GOLDEN = "\ndef golden(x):\n    return gathered(x)\n"
CUSTOM = "\ndef custom_op(x):\n    return gathered(x)\n"
QUICK = {"warmup": 1, "repeats": 5}


def body(name, *lines, parameters="x"):
    return f"\ndef {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


def plan(*lines, launch="out.copy_(gathered(x))", extra=""):
    return body(
        "build_plan",
        "(x,) = context.inputs.args",
        "out = context.empty((context.world_size * len(x), 8), dtype=x.dtype)",
        *lines,
        f"return LaunchPlan(launch=lambda: {launch}, outputs=out, {extra})",
        parameters="context",
    )


class Operator:
    """Later parts replace what earlier ones define."""

    def __init__(self, folder, *parts, name="operator_file.py"):
        self.path, self.csv = folder / name, folder / "times.csv"
        self.path.write_text(HEAD + "".join(map(textwrap.dedent, parts)), encoding="utf-8")

    def run(self, **options):
        self.report = bench(self.path, output=self.csv, **options)
        return self.report.operators[0]

    def check(self, **options):
        return self.run(correctness_only=True, **options)

    def log(self, rank=0):
        path = self.path.with_name(f"{self.path.name}.{rank}.log")
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [entry[0] if len(entry) == 1 else entry for entry in entries]

    def line_of(self, text):
        return next(number for number, line in enumerate(self.path.read_text().splitlines(), 1) if text in line)
