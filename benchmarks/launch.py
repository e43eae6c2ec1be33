"""From the shell to the verdict: 20 cases on 8 ranks, by ``hp-verify bench`` and by a plain script under torchrun.

Both run the golden and the operator of ``examples/all_gather_operator.py`` and compare them on every rank. Memory is
the peak of all processes' proportional set size together, sampled in a run of its own, since sampling takes time.
``ratio`` is torchrun's time over ours.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

RANKS, CASES, MANY_CASES, ROUNDS = 8, 20, 200, 3
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"

OPERATOR = """
import os, sys
sys.path.append({examples!r})
from all_gather_operator import DTYPE, OperatorCase, custom_op, golden

def make_cases(runtime):
    return [OperatorCase([(16 + 8 * (case % 20), 256)], {{"case": case}}) for case in range({cases})]
"""
SCRIPT = """
import os, sys, torch, torch.distributed as dist
from operator_file import DTYPE, custom_op, golden, make_cases

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=size)
failures = torch.zeros(1)
for case in make_cases(None):
    x = torch.randn(case.input_shapes[0], dtype=DTYPE)
    try:
        torch.testing.assert_close(custom_op(x), golden(x), rtol=1e-3, atol=1e-3)
    except AssertionError:
        failures += 1
dist.all_reduce(failures)
dist.destroy_process_group()
sys.exit(bool(failures))
"""
# By default torchrun starts a store that listens on every interface. Here it meets through a file.
ENVIRONMENT = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def command(subject: str, folder: Path) -> list[str]:
    if subject == "torchrun":
        return [
            *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'agent'}"),
            *("script.py", str(folder / "ranks")),
        ]
    return ["-m", "hyper_parallel.verify", "bench", "operator_file.py", f"--num-cards={RANKS}", "--correctness-only"]


def measure(subject: str, cases: int = CASES, memory: bool = False) -> float:
    """Seconds, or megabytes."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        (folder / "operator_file.py").write_text(OPERATOR.format(examples=str(EXAMPLES), cases=cases))
        (folder / "script.py").write_text(SCRIPT)
        began, peak = time.perf_counter(), 0
        words = [sys.executable, *command(subject, folder)]
        with subprocess.Popen(words, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log) as process:
            while memory and process.poll() is None:
                peak = max(peak, resident(process.pid))
                time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{subject} failed:\n{log.read()}")
        return peak / 1e6 if memory else time.perf_counter() - began


def resident(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main() -> None:
    subjects = ("torchrun", "ours")
    rounds = [[measure(subject) for subject in subjects] for _ in range(ROUNDS)]
    seconds = dict(zip(subjects, (round(statistics.median(own), 2) for own in zip(*rounds))))
    megabytes = {subject: round(measure(subject, memory=True)) for subject in subjects}
    many = round(measure("ours", MANY_CASES, memory=True))
    print(f"{CASES} cases on {RANKS} ranks, median of {ROUNDS}\n{'':<10}{'seconds':>9}{'MB':>7}")
    for subject in subjects:
        print(f"{subject:<10}{seconds[subject]:>9.2f}{megabytes[subject]:>7}")
    print(f"Ours with {MANY_CASES} cases: {many} MB")
    ratio, memory_ratio = (round(each["torchrun"] / each["ours"], 2) for each in (seconds, megabytes))
    figures = {"seconds": seconds, "megabytes": megabytes, "megabytes_with_many_cases": many}
    print(json.dumps({"ratio": ratio, "memory_ratio": memory_ratio, **figures}))


if __name__ == "__main__":
    main()
