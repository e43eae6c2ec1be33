"""Puts one case to every judge, in a worker process that keeps its fork server from case to case."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import psutil

from tests.corpus.case import Case

from .score import Verdict

JUDGES = ("verifier", "allclose", "validator")


def verdicts(case: Case, judges: Sequence[str], every_dtype: bool) -> dict[str, Verdict]:
    import torch

    from hyper_parallel.verify.ranks import ForkServer

    torch.set_num_threads(1)
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's
    ForkServer.shared().preload()  # waits for its imports, which are no judge's time
    declared = f"\nDTYPES = [{case.dtype!r}]\n" if case.dtype and not every_dtype else ""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.py")
        path.write_text(case.source + declared)
        return {name: _timed(import_module(f"{__package__}.{name}").judge, case, path) for name in judges}


def _timed(judge: Callable[[Case, Path], Verdict], case: Case, path: Path) -> Verdict:
    began = _cpu_seconds()
    try:
        verdict = judge(case, path)
    except Exception as error:
        verdict = Verdict(error=f"{type(error).__name__}: {error}")
    return replace(verdict, cpu_seconds=_cpu_seconds() - began)


def _cpu_seconds() -> float:
    """Ranks that have ended count as the fork server's children."""
    return time.process_time() + sum(sum(server.cpu_times()[:4]) for server in psutil.Process().children())
