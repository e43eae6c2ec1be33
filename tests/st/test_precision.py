"""Right kernels pass the three layers, and each seeded fault is caught and blamed on the right one."""

import pytest

from hyper_parallel.verify.fusion import Kernel, PrecisionOptions, check_kernels
from hyper_parallel.verify.ranks import ForkServer
from hyper_parallel.verify.targets import resolve
from tests.helpers import ROOT

GATHER = """
import os, signal, subprocess, sys, time
import torch
import torch.distributed as dist
IMPLEMENTS = "all_gather_matmul"
def custom_op(x1, x2, *, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    parts = [torch.empty_like(x1) for _ in range(size)]
    {before}
    dist.all_gather(parts, x1, group=group)
    {between}
    out = (torch.cat(parts).float() @ x2.float()).to(x1.dtype)
    {after}
    return out
"""
RING = """
import torch
import torch.distributed as dist
IMPLEMENTS = "MatmulReduceScatter"
def custom_op(x1, x2, *, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    product = (x1.float() @ x2.float()).to(x1.dtype)
    parts = [torch.empty_like(product) for _ in range(size)]
    dist.all_gather(parts, product, group=group)
    parts = parts[rank:] + parts[:rank]
    {between}
    return sum(parts).chunk(size)[rank]
"""


def check(target, sizes=(2,), dtypes=("bf16",), seed=0, timeout=60):
    (found,) = resolve([target]).targets
    kernel = Kernel(found.spec, found.kernel_file, ["hp-verify", "precision", str(target)])
    options = PrecisionOptions(sizes, dtypes, "cpu", seed, timeout)
    return check_kernels([kernel], options, ForkServer.shared(), lambda share: None)[0]


def kernel_file(write, template, **lines):
    return write(template.format(**{"before": "", "between": "", "after": "", **lines}))


@pytest.mark.parametrize("target", ["AllGatherMatmul", "MatmulReduceScatter", ROOT / "examples" / "plain_kernel.py"])
def test_right_kernels_pass_every_layer(target):
    result = check(target, sizes=(1, 3), dtypes=("fp16", "bf16", "fp32"))
    assert not result.findings and len(result.layers) == 18
    assert all(layer.status == "passed" and layer.calls >= 4 for layer in result.layers)


@pytest.mark.parametrize("seed", range(2))
def test_a_bf16_ring_that_rounds_at_each_of_eight_hops_is_no_false_alarm(write, seed):
    assert not check(kernel_file(write, RING), sizes=(8,), seed=seed).findings


NARROW = "out = sum(torch.cat(parts)[:, i : i + 16] @ x2[i : i + 16] for i in range(0, len(x2), 16))"


@pytest.mark.parametrize(
    ("template", "lines", "kind", "blame"),
    [
        (GATHER, {"between": "parts.reverse()"}, "mismatch", "communication"),
        (GATHER, {"between": "parts[-1] = parts[0]"}, "mismatch", "communication"),
        (GATHER, {"after": "out[-1, -1] += rank == 1"}, "mismatch", "communication"),
        (RING, {"between": "parts = [part / size for part in parts]"}, "mismatch", "communication"),
        (RING, {"between": "parts[-1] = parts[0]"}, "mismatch", "communication"),
        (GATHER, {"between": "x2 = x2.clone(); x2[256:] = 0"}, "mismatch", "computation"),
        (GATHER, {"after": NARROW}, "mismatch", "computation"),
        (GATHER, {"after": "out = out.float()"}, "mismatch", "computation"),
        (GATHER, {"after": "out = out[1:]"}, "mismatch", "computation"),
        (GATHER, {"after": "out = out, out, out"}, "mismatch", "computation"),
        (GATHER, {"after": "out = None"}, "mismatch", "computation"),
        (GATHER, {"after": "out[0, 0] = float('nan')"}, "mismatch", "computation"),
        (GATHER, {"after": "out = out, torch.cat(parts[::-1])"}, "mismatch", "communication"),
        (GATHER, {"between": "parts[1:] = [part.abs() for part in parts[1:]]"}, "mismatch", "fusion"),
        (GATHER, {"before": "assert size > 1", "between": "parts.reverse()"}, "mismatch", None),
        (GATHER, {"after": "x2.zero_()"}, "input-modified", None),
    ],
    ids=lambda value: next(reversed(value.values()))[:40] if isinstance(value, dict) else "",
)
def test_a_seeded_fault_is_rightly_blamed(write, template, lines, kind, blame):
    (finding,) = check(kernel_file(write, template, **lines)).findings
    assert (finding.kind, finding.blame) == (kind, blame)
    assert finding.reproduce.endswith("--num-cards 2 --dtype bf16")


def test_a_kernel_that_needs_peers_has_its_computation_layer_skipped_with_the_reason(write):
    result = check(kernel_file(write, GATHER, before="assert size > 1, 'two or more'"))
    assert [layer.status for layer in result.layers] == ["skipped", "passed", "passed"]
    assert not result.findings and "two or more" in result.layers[0].note


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crash", "rank 1 was killed by SIGSEGV"),
        ("print('last words'); os._exit(0)", "crash", "rank 1 exited with status 0"),
        ("sys.exit(3)", "crash", "rank 1 raised SystemExit: 3"),
        ("raise KeyError('tile')", "crash", "rank 1 raised KeyError: 'tile'"),
        ("time.sleep(600)", "hang", "did not finish in 3 s"),
    ],
)
def test_a_rank_that_dies_or_hangs_is_a_finding(write, statement, kind, words):
    result = check(kernel_file(write, GATHER, before=f"if rank == 1: {statement}"), timeout=3 if kind == "hang" else 60)
    (finding,) = result.findings
    assert finding.kind == kind and words in finding.message
    assert ("last words" if "print" in statement else "custom_op") in finding.picture
    assert [layer.status for layer in result.layers] == ["passed", "failed", "skipped"]


WHOLE_JOB = "if size > 1: group, parts = None, [torch.empty_like(x1) for _ in range(dist.get_world_size())]"


@pytest.mark.parametrize("statement", [WHOLE_JOB, "parts[dist.get_rank()] = x1.clone()"])
def test_a_kernel_that_is_right_only_on_the_whole_job_is_caught(write, statement):
    (finding,) = check(kernel_file(write, GATHER, before=statement), sizes=(4,)).findings
    assert "two groups at once" in finding.message
