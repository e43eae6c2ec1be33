"""What the parent asks of a rank: load the file, check a case, time it, and finish."""

import pickle
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import isfinite, prod
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ... import sanitizer
from ...files.sources import run_as_module
from ...hosts import devices
from ...hosts.shmem import SymmetricHeap, live_heaps
from ...ranks.card_shapes import accept_card_shapes
from ...ranks.collective_log import RECORDER
from ...sanitizer.watch import Hazard, watched
from ...standards.tolerance import Tolerance
from . import declarations, nested
from .case_run import CaseRun, seed_everything
from .declarations import OperatorCase, RuntimeContext
from .file import OperatorFile
from .gradients import GradientTrial, noting_own_functions
from .judge import Wrong, blind_spot, fingerprint, finite_count, is_all_nan, is_below_atol
from .messages import CaseInfo, Checked, FileInfo, Gradient, Mismatch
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
    gradients: GradientTrial | None = None
    hazards: list[Hazard]
    #: The last case's, for its diagnosis.
    wrong: list[Wrong]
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
    traits = file.shmem is not None, file.build_plan is not None, file.backward, file.registers_autograd
    about = file.collective, list(file.parts), hardware, dtype, file.warnings
    return FileInfo(file.name, described, where, *about, *traits, is_file=file.path is not None)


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


def make_inputs(number: int) -> None:
    _Rank.wrong, _Rank.golden, _Rank.hazards = [], None, []
    seed_everything(_Rank.seed, number, _Rank.runtime.rank)
    _Rank.run = CaseRun(_Rank.file, _Rank.cases[number - 1], _Rank.runtime, _Rank.heap)
    with _step() as run:
        _ = run.inputs


def make_plan() -> None:
    with _step() as run:
        run.prepare()


def run_golden(tolerance: Tolerance) -> None:
    with _step() as run:
        run.run_golden(tolerance)
        _Rank.golden = run.golden


def launch(tolerance: Tolerance, launches: int) -> Checked:
    checked = Checked()
    with _step() as run:
        with noting_own_functions(checked.functions):
            _Rank.wrong = run.check(tolerance, launches)
        with sanitizer.unobserved():
            run.restore_inputs()
            checked.mismatch, checked.has_doubts = _mismatch(), any(each.is_doubt for each in _Rank.wrong)
            _describe(run, tolerance, checked)
    checked.launches, checked.has_heap, checked.advice = sanitizer.launches(), bool(live_heaps()), sanitizer.advice()
    return checked


def weigh_doubts() -> Mismatch | None:
    with _step() as run:
        nudged = run.nudged_goldens()
    kept = [each for each in _Rank.wrong if not (each.is_doubt and each.is_rounding(nudged))]
    _Rank.wrong = [replace(each, is_doubt=False) for each in kept]
    return _mismatch()


def differentiate(tolerance: Tolerance) -> int:
    """How many outputs carry a gradient. None does if the backward says that it is not implemented."""
    file = _Rank.file
    with _step() as run, suppress(*() if file.backward else (NotImplementedError,)):
        assert file.custom_op is not None
        run.restore_inputs()
        _Rank.gradients = GradientTrial(run.inputs, file.golden, tolerance.rtol)
        return _Rank.gradients.differentiate(file.custom_op, run.golden, every_output=bool(file.backward))
    return 0


def judge_gradients() -> list[Gradient]:
    assert _Rank.gradients is not None
    with _step():
        return _Rank.gradients.judge()


def close() -> list[Hazard]:
    """What the sanitizer found in the whole case."""
    with _step() as run:
        run.close()
    _Rank.run = _Rank.gradients = None
    return _Rank.hazards


def time(path: str, runs: int, afresh: bool) -> list[float]:
    with _case_code() as run:
        if afresh:
            run.restore_inputs()
        return run.time(path, runs)


time_golden = time  # by its name the parent knows whose failure it is


def end_timing() -> None:
    _Rank.hazards = []
    with _step():
        _Rank.runtime.barrier()


def golden_at(path: str) -> bytes | None:
    """For a peer's diagnosis."""
    golden = dict(nested.leaves(_Rank.golden)).get(path)
    return pickle.dumps(golden.cpu()) if isinstance(golden, torch.Tensor) and golden.numel() <= _MAX_DIAGNOSED else None


def diagnose(goldens: list[bytes | None] | None) -> Mismatch | None:
    """Given every rank's golden, on the one rank that is asked."""
    if goldens is None or not _Rank.wrong:
        return None
    return _Rank.wrong[0].diagnosed(_Rank.runtime.rank, [each and pickle.loads(each) for each in goldens])


def finish() -> None:
    if _Rank.heap is not None:
        _Rank.runtime.barrier()
        _Rank.heap.close()


def _mismatch() -> Mismatch | None:
    wrong = [each for each in _Rank.wrong if not each.is_doubt]
    _Rank.wrong.sort(key=lambda each: each.is_doubt)  # the first is diagnosed
    return replace(wrong[0].mismatch, way="; ".join(each.way for each in wrong)) if wrong else None


def _describe(run: CaseRun, tolerance: Tolerance, checked: Checked) -> None:
    """What the case's inputs and goldens can show."""
    leaves = {path: leaf for path, leaf in nested.leaves(run.golden) if leaf is not None}
    for path, leaf in leaves.items():
        tensor = leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf if isinstance(leaf, float) else 0)
        if tensor.numel():
            checked.finite[path] = finite_count(tensor)
            checked.all_nan += [path] if not checked.finite[path] and is_all_nan(tensor) else []
    if not any(isinstance(leaf, torch.Tensor | int | float) for leaf in leaves.values()):
        checked.no_golden = str(_Rank.file.mistake("golden", "golden returned no tensor; return the expected result"))
    inputs = [leaf for _, leaf in nested.leaves((run.inputs.args, run.inputs.kwargs))]
    checked.has_empty_input = any(isinstance(each, torch.Tensor) and not each.numel() for each in inputs)
    checked.has_nonfinite_input = any(finite_count(each) < each.numel() for each in run.input_tensors) or any(
        isinstance(each, float) and not isfinite(each) for each in inputs
    )
    goldens = list(filter(can_be_saved, nested.tensors(run.golden)))
    checked.blind_spot = blind_spot(run.input_tensors, goldens, _Rank.runtime.world_size)
    checked.is_below_atol = is_below_atol(goldens, tolerance)
    checked.fingerprint, checked.metadata = fingerprint(run.input_tensors), nested.plain(run.plan.metadata)


@contextmanager
def _step() -> Iterator[CaseRun]:
    with _case_code() as run, watched(_Rank.runtime.device.type) as hazards:
        yield run
    _Rank.hazards += hazards


@contextmanager
def _case_code() -> Iterator[CaseRun]:
    assert _Rank.run is not None
    RECORDER.begin(0)
    try:
        with _Rank.file.naming_mistakes():
            yield _Rank.run
    except BaseException:
        _Rank.run.resources.release_after_failure()
        raise


def _label(value: Any) -> Any:
    simple = nested.plain(value)
    return str(value) if isinstance(simple, list | dict) else simple
