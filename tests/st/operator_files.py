"""Writes and runs an operator file, and reads the log that its ranks write."""

import json
import textwrap

from hyper_parallel.verify import bench
from tests.corpus.operator_files import HEAD

QUICK = {"warmup": 1, "repeats": 5}
#: A timeout for a test of hangs. It is for one step of a case, which takes milliseconds.
HANG_SECONDS = 1.5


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
