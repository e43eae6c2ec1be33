"""Parts of small operator files; files that leave their result unwritten; and correct files of every style."""

from collections.abc import Iterator

from .case import COMMUNICATION, COMPUTATION, Case, Form, Kind
from .labels import labelled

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


HEAP = "SHMEM = ShmemConfig(local_mem_size=1 << 16)\n"
ZEROS = body("golden", "return gathered(x) * 0")
ONCE = "calls = []"

UNWRITTEN = {
    "nothing": (GOLDEN, plan(launch="None")),
    "half": (GOLDEN, plan(launch="out[:4].copy_(gathered(x)[:4])")),
    "zeros that are expected": (ZEROS, plan(launch="None")),
    "symmetric": (ZEROS, HEAP, plan("out = context.shmem_tensor(out.shape)", launch="None")),
    "integers": ("DTYPE = torch.int32", ZEROS, plan(launch="None")),
    "through a workspace": (ZEROS, plan("work = context.empty(out.shape)", launch="out.copy_(work)")),
    "a flag that is never reset": (
        GOLDEN,
        plan(
            ONCE,
            "work = context.empty(out.shape)",
            launch="(calls or calls.append(work.copy_(gathered(x))), out.copy_(work))",
        ),
    ),
    "the golden's own buffer": (
        "KEPT = torch.zeros(4 * dist.get_world_size(), 8)",
        body("golden", "return KEPT.copy_(gathered(x))"),
        body("custom_op", "return KEPT"),
    ),
    "torch.empty": (GOLDEN, body("custom_op", "return torch.empty_like(gathered(x))")),
    "only the first launch writes": (GOLDEN, plan(ONCE, launch="calls or calls.append(out.copy_(gathered(x)))")),
}

DOUBLED = body("golden", "return x * 2")
RIGHT = {
    "accumulates": (GOLDEN, plan(launch="out.add_(gathered(x))", extra="before_custom=out.zero_")),
    "accumulates, with no hook": (GOLDEN, plan("out.zero_()", launch="out.add_(gathered(x))")),
    "staged, then in place": (DOUBLED, plan("out = context.empty(x.shape).copy_(x)", launch="out.mul_(2)")),
    "transposes in place": (body("golden", "return x.t().clone()"), body("custom_op", "return x.t_()")),
    "an expanded output": (
        body("golden", "return x.expand(3, 4, 8)"),
        plan("one = context.empty(x.shape)", "out = one.expand(3, 4, 8)", launch="one.copy_(x)"),
    ),
    "in inference mode": (
        GOLDEN,
        "\n@torch.inference_mode()"
        + plan("out = torch.empty_like(out)", launch="torch.inference_mode()(out.copy_)(gathered(x))"),
    ),
    "padded with the poison": (
        "DTYPE = torch.int8",
        body("golden", "return torch.cat([x, x * 0 - 1])"),
        plan("out = out[:8]", "out[4:] = -1", launch="out[:4].copy_(x)"),
    ),
    "a result on one rank only": tuple(
        body(name, "return () if dist.get_rank() else (x + 1,)") for name in ("golden", "custom_op")
    ),
    "a stacked gather": (
        GOLDEN,
        plan(launch="dist.all_gather_into_tensor(out.view(-1, 4, 8), x)"),
    ),
    "a plan in place": (DOUBLED, plan("out = x", launch="x.mul_(2)")),
    "custom_op in place": (DOUBLED, body("custom_op", "return x.mul_(2)")),
    "a golden in place": (body("golden", "return x.mul_(2)"), body("custom_op", "return x * 2")),
    "restores its own input": (
        DOUBLED,
        plan("out = torch.empty_like(x)", launch="out.mul_(2)", extra="before_custom=lambda: out.copy_(x)"),
    ),
    "padding set once": (
        body("golden", "return torch.cat([x, x * 0])"),
        plan("out = out[:8]", "out[4:] = 0", launch="out[:4].copy_(x)"),
    ),
    "outputs filled in by the launch": (
        body("golden", "return {'y': x * 2, 'count': 3, 'none': None}"),
        plan("out = {}", launch="out.update(y=x + x, count=3, none=None)"),
    ),
}


def cases() -> Iterator[Case]:
    for name, parts in UNWRITTEN.items():
        # "half" lacks its peers' rows. The others leave their result unwritten with no peer at all.
        blame = COMMUNICATION if name == "half" else COMPUTATION
        yield labelled(name, Form.OPERATOR, HEAD + ONE_CASE + "".join(parts), blame)
    for name, parts in RIGHT.items():
        yield Case(name, Form.OPERATOR, Kind.OTHER, HEAD + ONE_CASE + "".join(parts))
