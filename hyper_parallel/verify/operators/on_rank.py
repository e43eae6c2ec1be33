"""What the parent asks of a rank: load the file, check a case, time it, and finish."""

import pickle
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from .. import sanitizer
from ..hosts import devices
from ..hosts.shmem import SymmetricHeap, live_heaps
from ..ranks.card_shapes import accept_card_shapes
from ..ranks.collective_log import RECORDER
from ..sources import run_as_module
from ..tolerance import Tolerance
from ..watch import watched
from . import declarations, nested
from .case_run import CaseRun, seed_everything
from .declarations import OperatorCase, RuntimeContext
from .file import OperatorFile
from .judge import Wrong, blind_spot, fingerprint
from .messages import CaseInfo, Checked, FileInfo, Mismatch
from .snapshots import can_be_saved

_MAX_DIAGNOSED = 1 << 22
_PADDING = 1 << 18  # of the heap, for aligning allocations whose sizes add up to all of it
_COPIES = 4  # of the inputs: themselves, their saved values, and two results of about their size


class _Rank:
    file: OperatorFile
    cases: list[OperatorCase]
    runtime: RuntimeContext
    seed: int
    heap: SymmetricHeap | None = None
    run: CaseRun | None = None
    #: The last case's, for its diagnosis.
    wrong: Wrong | None = None
    golden: Any = None


def load(target: Path | str, built_in: dict[str, Any], device: str, seed: int) -> FileInfo:
    """``target`` is a file or a built-in operator's name. ``built_in`` has the options that only kernels take."""
    path, rank = target if isinstance(target, Path) else None, dist.get_rank()
    if device == "cpu":
        sanitizer.install(seed, path)
        accept_card_shapes()
    place, size = torch.device(devices.claim(device, devices.local_rank())), dist.get_world_size()
    _Rank.runtime, _Rank.seed = RuntimeContext(rank, size, devices.local_rank(), place, torch, dist), seed
    sys.modules["operator_api"] = declarations  # ahead of any copy that lies beside the file
    seed_everything(seed)
    exports = {} if path is None else vars(run_as_module(path))
    if path is None or ("IMPLEMENTS" in exports and "make_cases" not in exports):
        from .kernels import as_operator_file  # it loads the operator layer

        file = OperatorFile(as_operator_file(target, exports, **built_in), None)
    else:
        file = OperatorFile(exports, path)
        for name in (name for name, value in built_in.items() if value):
            raise file.mistake("", f"--{name.removesuffix('s')} is for built-in operators and kernel files")
    _Rank.file, _Rank.cases = file, file.cases(_Rank.runtime)
    names = list(_Rank.cases[0].labels)
    described = [
        CaseInfo(
            {name: _label(case.labels[name]) for name in names},
            *map(nested.plain, (case.input_shapes, case.bytes, case.flops)),
        )
        for case in _Rank.cases
    ]
    hardware = getattr(torch, device).get_device_name(place) if device != "cpu" else platform.machine()
    where, dtype = str(file.mistake("make_cases", "")), str(file.dtype).removeprefix("torch.")
    parts, has_heap = list(file.parts), file.shmem is not None
    has_plan = file.build_plan is not None
    return FileInfo(
        file.name, described, where, file.collective, parts, hardware, dtype, file.warnings, has_heap, has_plan
    )


def begin(numbers: list[int]) -> None:
    """Refuse a chosen case that cannot fit, and make the heap."""
    file, runtime = _Rank.file, _Rank.runtime
    for number in numbers if file.input_factory is None and runtime.device.type == "cpu" else ():
        needed = (
            _COPIES * runtime.world_size * file.dtype.itemsize * sum(map(prod, _Rank.cases[number - 1].input_shapes))
        )
        if needed > 1 << 28 and needed > psutil.virtual_memory().available:
            raise file.mistake(
                "make_cases",
                f"case {number} needs about {needed / 2**30:,.0f} GB on {runtime.world_size} ranks, more than this "
                "machine has free; choose smaller cases with --case",
            )
    if file.shmem is not None:
        try:
            _Rank.heap = SymmetricHeap(
                file.shmem.local_mem_size + _PADDING, device=runtime.device, engine=file.shmem.engine.value
            )
        except (ImportError, OSError, ValueError, MemoryError, OverflowError) as error:
            raise file.mistake("SHMEM", f"the symmetric heap cannot be made: {error}") from error


def check(number: int, tolerance: Tolerance, launches: int) -> Checked:
    with _case_code(), watched(_Rank.runtime.device.type) as hazards:
        run = _open(number)
        checked = _check(run, tolerance, launches)
        with sanitizer.unobserved():
            run.restore_inputs()
            goldens = list(filter(can_be_saved, nested.tensors(run.golden)))
            checked.blind_spot = blind_spot(run.input_tensors, goldens, _Rank.runtime.world_size, tolerance)
            checked.fingerprint = fingerprint(run.input_tensors)
        _close()
    checked.hazards, checked.advice = hazards, sanitizer.advice()
    return checked


def open_for_timing(number: int) -> None:
    with _case_code(), watched(_Rank.runtime.device.type):
        _open(number)


def time(path: str, runs: int, afresh: bool) -> list[float]:
    assert _Rank.run is not None
    with _case_code():
        if afresh:
            _Rank.run.restore_inputs()
        return _Rank.run.time(path, runs)


def check_after_timing(tolerance: Tolerance) -> Checked:
    assert _Rank.run is not None
    with _case_code(), watched(_Rank.runtime.device.type) as hazards:
        _Rank.runtime.barrier()
        checked = _check(_Rank.run, tolerance, 1)
        _close()
    checked.hazards = hazards
    return checked


def golden_at(path: str) -> bytes | None:
    """For a peer's diagnosis."""
    golden = dict(nested.leaves(_Rank.golden)).get(path)
    return pickle.dumps(golden.cpu()) if isinstance(golden, torch.Tensor) and golden.numel() <= _MAX_DIAGNOSED else None


def diagnose(goldens: list[bytes | None] | None) -> Mismatch | None:
    """Given every rank's golden, on the one rank that is asked."""
    if goldens is None or _Rank.wrong is None:
        return None
    return _Rank.wrong.diagnosed(_Rank.runtime.rank, [each and pickle.loads(each) for each in goldens])


def finish() -> None:
    if _Rank.heap is not None:
        _Rank.runtime.barrier()
        _Rank.heap.close()


def _open(number: int) -> CaseRun:
    _Rank.wrong = _Rank.golden = None
    seed_everything(_Rank.seed, number, _Rank.runtime.rank)
    run = _Rank.run = CaseRun(_Rank.file, _Rank.cases[number - 1], _Rank.runtime, _Rank.heap)
    run.prepare()
    return run


def _check(run: CaseRun, tolerance: Tolerance, launches: int) -> Checked:
    _Rank.wrong, _Rank.golden = run.check(tolerance, launches), run.golden
    elements = sum(
        leaf.numel() if isinstance(leaf, torch.Tensor) else 1
        for _, leaf in nested.leaves(run.golden)
        if leaf is not None
    )
    mismatch = _Rank.wrong.mismatch if _Rank.wrong else None
    checked = Checked(mismatch, elements=elements, metadata=nested.plain(run.plan.metadata))
    checked.launches, checked.has_heap = sanitizer.launches(), bool(live_heaps())
    if not any(isinstance(leaf, torch.Tensor | int | float) for _, leaf in nested.leaves(run.golden)):
        checked.no_golden = str(_Rank.file.mistake("golden", "golden returned no tensor; return the expected result"))
    return checked


def _close() -> None:
    assert _Rank.run is not None
    _Rank.run.close()
    _Rank.run = None


@contextmanager
def _case_code() -> Iterator[None]:
    RECORDER.begin(0)
    try:
        with _Rank.file.naming_mistakes():
            yield
    except BaseException:
        if _Rank.run is not None:
            _Rank.run.resources.release_after_failure()
        raise


def _label(value: Any) -> Any:
    simple = nested.plain(value)
    return str(value) if isinstance(simple, list | dict) else simple
