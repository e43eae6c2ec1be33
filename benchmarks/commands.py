"""Times whole commands, imports included, and this tree's beside those of the last release."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "b384a05"


def timed(*words: object, tree: Path = ROOT) -> tuple[float, str]:
    """Wall seconds and output of ``python WORDS``, with the package taken from ``tree``."""
    start, environment = time.perf_counter(), {**os.environ, "PYTHONPATH": str(tree)}
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, cwd=tree, env=environment)
    if done.returncode:
        sys.exit(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout


@contextmanager
def released_tree() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        timed("-m", "compileall", "-q", "hyper_parallel", tree=Path(folder))
        yield Path(folder)


def beside_release(release: Path, *words: str) -> dict[str, Any]:
    theirs, ours = (timed("-m", "hyper_parallel.verify", *words, tree=tree)[0] for tree in (release, ROOT))
    return row(f"hp-verify {' '.join(words)}", RELEASE, theirs, ours)


def row(work: str, peer: str, theirs: float, ours: float) -> dict[str, Any]:
    times = {"peer_s": round(theirs, 1), "ours_s": round(ours, 1), "ratio": round(theirs / ours, 2)}
    return {"work": work, "peer": peer, **times}


def show(rows: Sequence[dict[str, Any]]) -> None:
    """The ratio is the first row's."""
    for cells in (rows[0], *(each.values() for each in rows)):
        print("{:<64}{:>10}{:>9}{:>9}{:>8}".format(*cells))
    print(json.dumps({"ratio": rows[0]["ratio"], "rows": rows}))
