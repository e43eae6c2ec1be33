"""`hp-verify layouts` beside PyTorch's rule validator, each as the whole command that a user types, imports included.

Both check the rules of 20 operators on one mesh axis, in one process, with their own samples and defaults, so the
cases differ: the table has how many each counts. The validator also looks for missed rules, so ours gets --missed.
``ratio`` is PyTorch's wall time over ours. With OPERATOR arguments, those are timed in place of the 20.
"""

import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

VALIDATOR = "torch.distributed.tensor._ops.strategy_validation"
RANKS, ROUNDS = 2, 1
OPERATORS = "mm bmm dot add sub mul maximum minimum neg abs exp sin cos tanh sigmoid sqrt log cumsum amax tril"


class Timed(NamedTuple):
    seconds: float
    cpu_seconds: float
    output: str


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(module: str, *words: object) -> Timed:
    start, cpu_start = time.perf_counter(), children_cpu_seconds()
    done = subprocess.run([sys.executable, "-m", module, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{module} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return Timed(time.perf_counter() - start, children_cpu_seconds() - cpu_start, done.stdout)


def measure(operators: list[str], ranks: int, report: Path) -> dict[str, Any]:
    """The two take turns, so that a busy moment slows both alike."""
    runs: dict[str, list[Timed]] = {"torch": [], "ours": []}
    for _ in range(ROUNDS):
        runs["torch"].append(timed(VALIDATOR, "--op", ",".join(operators), "--device", "cpu", "--world-size", ranks))
        runs["ours"].append(
            timed("hyper_parallel.verify", "layouts", *operators, "--mesh", ranks, "--missed", "--json", report)
        )
    counted = re.findall(r"Combinations: (\d+)", runs["torch"][-1].output)
    if not counted:  # it exits with 0 even so
        sys.exit(f"PyTorch's validator checked nothing:\n{runs['torch'][-1].output}")
    meshes = [mesh for check in json.loads(report.read_bytes())["layouts"] for mesh in check["meshes"]]
    row: dict[str, Any] = {"operators": len(operators), "ranks": ranks, "torch_combinations": sum(map(int, counted))}
    row["ours_replays"] = sum(mesh["replays"] for mesh in meshes)
    for name, own in runs.items():
        row[f"{name}_s"] = round(statistics.median(run.seconds for run in own), 1)
        row[f"{name}_cpu_s"] = round(statistics.median(run.cpu_seconds for run in own), 1)
    return {**row, "ratio": round(row["torch_s"] / row["ours_s"], 1)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        rows = [measure(sys.argv[1:] or OPERATORS.split(), RANKS, report)]
    for cells in (rows[0], *(row.values() for row in rows)):
        print("".join(f"{cell!s:>{len(name) + 4}}" for name, cell in zip(rows[0], cells)))
    print(json.dumps({"ratio": rows[0]["ratio"], "rows": rows}))


if __name__ == "__main__":
    main()
