"""Layout replay beside PyTorch's rule validator, and beside the last release. Each is a whole process.

The validator and `check_layouts` get the same questions: the first samples of 20 operators in PyTorch's database, and
every placement of their inputs on 2 ranks, with a search for missed rules. Ours tries more kinds of placement.
With --verify, `make verify` is timed too, which takes three minutes more.
"""

import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from commands import beside_release, released_tree, row, show, timed

from hyper_parallel.verify.numerics.trees import map_tensors
from hyper_parallel.verify.specs import Sample, tensor
from hyper_parallel.verify.specs.examples import op_info_calls, op_infos

VALIDATOR = "torch.distributed.tensor._ops.strategy_validation"
OPERATORS = "mm bmm dot add sub mul maximum minimum neg abs exp sin cos tanh sigmoid sqrt log cumsum amax tril"
#: With all of them, the validator alone takes more than seven minutes.
SAMPLES = 6
RULE_FILE = "hyper_parallel/core/shard/ops/parallel_all_gather_matmul.py"


def samples_of(name: str) -> list[Sample]:
    values = "positive" if name in ("sqrt", "log") else "real"
    calls = [call for info in op_infos() if info.name == name for call in op_info_calls(info)[:SAMPLES]]
    described = [map_tensors(lambda each: tensor(each.shape, values), call) for call in calls]
    samples = [Sample(*args, **kwargs) for args, kwargs in described]
    return [each for each in samples if not any(0 in arg.dims for arg in each.tensors)]  # as the validator does


def check(samples: Path) -> None:
    from hyper_parallel.verify import check_layouts
    from hyper_parallel.verify.specs import built_in_specs

    given = pickle.loads(samples.read_bytes())
    specs = [replace(spec, samples=given[spec.name]) for spec in built_in_specs() if spec.name in given]
    report = check_layouts(specs, meshes=[[2]], missed=True, effort=0.001)
    if not report.passed or [each.complete_axes for each in report.layouts] != [1] * len(given):
        sys.exit(f"not every question was answered, or not rightly: {report.findings}")


def beside_validator() -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        samples = Path(folder, "samples")
        samples.write_bytes(pickle.dumps({name: samples_of(name) for name in OPERATORS.split()}))
        ours, _ = timed(__file__, "--check", samples)
    theirs, output = timed(
        "-m", VALIDATOR, "--op", OPERATORS.replace(" ", ","), "--device", "cpu", "--max-samples", SAMPLES
    )
    if not re.search(r"Combinations: [1-9]", output):  # it exits with 0 even so
        sys.exit(f"PyTorch's validator checked nothing:\n{output}")
    return row(f"{len(OPERATORS.split())} operators on one axis", "PyTorch", theirs, ours)


def main() -> None:
    if "--check" in sys.argv:
        return check(Path(sys.argv[-1]))
    rows = [beside_validator()]
    with released_tree() as release:
        rows.append(beside_release(release, "layouts", RULE_FILE))
        if "--verify" in sys.argv:
            rows.append(beside_release(release, "run"))
    show(rows)


if __name__ == "__main__":
    main()
