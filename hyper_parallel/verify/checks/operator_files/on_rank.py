"""What a rank does for an operator file: load it, check a case step by step, time it, and finish."""

import gc
import math
import pickle
import platform
import sys
from collections.abc import Collection, Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from ... import sanitizer
from ...files.sources import run_as_module
from ...hosts import devices
from ...hosts.shmem import SymmetricHeap
from ...numerics import trees
from ...numerics.comparison import finite_count, proves_nothing
from ...numerics.values import Values, seed_global_generators
from ...ranks.card_shapes import accept_card_shapes
from ...ranks.pool import GOLDEN, INPUTS, OPERATOR, VERIFIER, Step
from ...sanitizer.watch import Hazard
from ...standards.tolerance import Tolerance
from . import declarations
from .case_run import CaseRun
from .declarations import OperatorCase, RuntimeContext
from .file import OperatorFile
from .gradients import GradientCheck, noting_own_functions
from .judge import WrongOutput, blind_spot, fingerprint, is_below_atol
from .messages import FileInfo, Gradient, RankResult, wrong_ranks
from .resources import can_be_saved

_MAX_DIAGNOSED = 1 << 22
_PADDING = 1 << 18  # of the heap, for aligning allocations whose sizes add up to all of it
#: Five use each of up to four buffers in turn, and one again.
_LAUNCHES = 5
_COPIES = 2 + 3 * _LAUNCHES  # of the inputs: each launch has their saved values, and two goldens of about their size
_MAX_DEPTH, _MAX_ITEMS = 16, 1000  # of metadata

T = TypeVar("T")
Steps = Generator[Step, Any, T]


class _Rank:
    file: OperatorFile
    cases: list[OperatorCase]
    runtime: RuntimeContext
    seed: int
    heap: SymmetricHeap | None = None
    #: The case that is open.
    run: CaseRun


def load(target: Path | str, built_in: dict[str, Any], device: str, seed: int) -> FileInfo:
    """``target`` is a file or a built-in operator's name. ``built_in`` has the options that only kernels take."""
    path, rank = target if isinstance(target, Path) else None, dist.get_rank()
    if device == "cpu":
        sanitizer.install(seed, path)
        accept_card_shapes()
    place, size = torch.device(devices.claim(device, devices.local_rank())), dist.get_world_size()
    _Rank.runtime, _Rank.seed = RuntimeContext(rank, size, devices.local_rank(), place, torch, dist), seed
    sys.modules["operator_api"] = declarations  # ahead of any copy that lies beside the file
    seed_global_generators(device, seed)
    exports = {} if path is None else vars(run_as_module(path))
    if path is None or ("IMPLEMENTS" in exports and "make_cases" not in exports):
        from .kernels import as_operator_file  # it loads the operator layer

        file = OperatorFile(as_operator_file(target, exports, **built_in), None)
    else:
        file = OperatorFile(exports, path)
        for name in (name for name, value in built_in.items() if value):
            raise file.mistake("", f"--{name.removesuffix('s')} is for built-in operators and kernel files")
    _Rank.file, _Rank.cases = file, file.cases(_Rank.runtime)
    return FileInfo(
        file.name,
        [_described(case, _Rank.cases[0]) for case in _Rank.cases],
        where=str(file.mistake("make_cases", "")),
        collective=file.collective,
        parts=list(file.parts),
        hardware=getattr(torch, device).get_device_name(place) if device != "cpu" else platform.machine(),
        dtype=str(file.dtype).removeprefix("torch."),
        warnings=file.warnings,
        has_plan=file.build_plan is not None,
        backward=file.backward,
        is_file=file.path is not None,
    )


def begin(numbers: list[int]) -> None:
    """Refuse a chosen case that cannot fit, and make the heap."""
    file, runtime = _Rank.file, _Rank.runtime
    for number in numbers if file.input_factory is None and runtime.device.type == "cpu" else ():
        elements = sum(map(math.prod, _Rank.cases[number - 1].input_shapes))
        needed = _COPIES * runtime.world_size * file.dtype.itemsize * elements
        if needed > 1 << 28 and needed > psutil.virtual_memory().available:
            raise file.mistake(
                "make_cases",
                f"case {number} needs about {needed / 2**30:,.0f} GB on {runtime.world_size} ranks, more than this "
                "machine has free; choose smaller cases with --case",
            )
    if file.shmem is not None:
        try:
            size = file.shmem.local_mem_size + _PADDING
            _Rank.heap = SymmetricHeap(size, device=runtime.device, engine=file.shmem.engine.value)
        except (ImportError, OSError, ValueError, MemoryError, OverflowError) as error:
            raise file.mistake("SHMEM", f"the symmetric heap cannot be made: {error}") from error


def finish() -> None:
    if _Rank.heap is not None:
        _Rank.runtime.barrier()
        _Rank.heap.close()


def open_case(number: int) -> Steps[None]:
    yield Step(INPUTS)
    run = _Rank.run = CaseRun(_Rank.file, _Rank.cases[number - 1], _Rank.runtime, _Rank.heap)
    gc.collect()  # pytree leaves the last case's tensors in cycles
    with run.watched():
        run.make_inputs(_seeded(number))
    yield from run.step(OPERATOR, run.prepare)


def check_case(number: int, tolerance: Tolerance) -> Steps[RankResult]:
    """A plan that is right only at first may have captured an input, and then gets another try."""
    result = yield from _check_with(number, tolerance, ())
    mismatches = wrong_ranks((yield Step(VERIFIER, result.mismatch))).values()
    if _Rank.file.build_plan is None or not mismatches or not all(each.launch for each in mismatches):
        return result
    paths = [path for path, own in _Rank.run.draw.leaves.items() if isinstance(own, torch.Tensor)]
    paths, captured = list(dict.fromkeys(path for own in (yield Step(VERIFIER, paths)) for path in own)), []
    for path in paths:  # it changes before the first launch, so only build_plan can have seen the old values
        yield from _draw(number, tolerance, 2, set(paths) - {path})
        follows = yield from _Rank.run.step(OPERATOR, _Rank.run.follows_its_inputs, tolerance, _LAUNCHES)
        captured += [path] * (not all((yield Step(VERIFIER, follows))))
        yield from _Rank.run.step(OPERATOR, _Rank.run.close)
    return (yield from _check_with(number, tolerance, captured)) if captured else result


def _check_with(number: int, tolerance: Tolerance, fixed: Collection[str]) -> Steps[RankResult]:
    yield from _draw(number, tolerance, _LAUNCHES, fixed)
    return (yield from _check_open_case(tolerance))


def _draw(number: int, tolerance: Tolerance, launches: int, fixed: Collection[str]) -> Steps[None]:
    """Every golden comes before any launch, since its collectives would hold the ranks in step."""
    yield from open_case(number)
    run = _Rank.run
    for launch in range(launches):
        if launch:
            yield from run.step(INPUTS, lambda: run.draw_again(_seeded(number, len(run.draws)), fixed))
        yield from run.step(GOLDEN, run.run_golden, tolerance)


def _seeded(number: int, *launch: int) -> Values:
    key = _Rank.seed, number, _Rank.runtime.rank, *launch
    seed_global_generators(_Rank.runtime.device.type, *key)
    return Values(*key)


def time(path: str, runs: int, is_first: bool) -> list[float]:
    with _Rank.run.guarded():
        if is_first:
            _Rank.run.restore_inputs()
        return _Rank.run.time(path, runs)


def check_after_timing(tolerance: Tolerance) -> Steps[RankResult]:
    _Rank.run.hazards.clear()
    yield from _Rank.run.step(OPERATOR, _Rank.runtime.barrier)
    yield from _Rank.run.step(GOLDEN, _Rank.run.run_golden, tolerance)
    return (yield from _check_open_case(tolerance))


def check_gradients(number: int, tolerance: Tolerance) -> Steps[tuple[int, list[Gradient], list[Hazard]]]:
    """How many outputs carry a gradient, the verdict on each input's, and this rank's hazards."""
    yield from open_case(number)
    file, run, outputs = _Rank.file, _Rank.run, 0
    assert file.custom_op is not None
    yield from run.step(GOLDEN, run.run_golden, Tolerance())
    yield Step(OPERATOR)
    with run.watched(), suppress(*() if file.backward else (NotImplementedError,)):
        run.restore_inputs()
        check = GradientCheck(run.draw.inputs, file.golden, tolerance.rtol)
        outputs = check.differentiate(file.custom_op, run.draw.golden, every_output=bool(file.backward))
    outputs = max((yield Step(VERIFIER, outputs)))
    gradients = (yield from run.step(GOLDEN, check.judge)) if outputs else []
    yield from run.step(OPERATOR, run.close)
    return outputs, gradients, run.hazards


def _check_open_case(tolerance: Tolerance) -> Steps[RankResult]:
    run, result = _Rank.run, RankResult()
    yield Step(OPERATOR)
    with run.watched():
        with noting_own_functions(result.functions):
            wrong = sorted(run.check(tolerance, run.draws), key=lambda each: each.is_within_atol)
        with sanitizer.unobserved():
            run.use(run.draws[0])
            _describe(run, tolerance, result)
    result.launches, result.advice, result.fixed = sanitizer.launches(), sanitizer.advice(), run.fixed
    doubts = yield Step(VERIFIER, {each.mismatch.launch for each in wrong if each.is_within_atol})
    moved: dict[str, float] = {}
    for launch in sorted(set().union(*doubts)):
        perturbed = yield from run.step(GOLDEN, run.perturbed_goldens, run.draws[launch])
        for each in (each for each in wrong if each.is_within_atol and each.mismatch.launch == launch):
            moved[_path(each)] = max(moved.get(_path(each), 0), each.moved(perturbed))
    noise = {_path(each) for each in wrong if each.is_within_atol and each.is_noise(moved[_path(each)])}
    wrong = [
        each
        for each in wrong
        if not (each.is_within_atol and (_path(each) in noise or each.is_rounding(moved[_path(each)])))
    ]
    firsts = [next(group) for _, group in groupby(sorted(wrong, key=_path), _path)]
    if wrong:
        result.mismatch = replace(wrong[0].mismatch, way="; ".join(each.way for each in firsts))
    mismatches = wrong_ranks((yield Step(OPERATOR, result.mismatch)))
    with run.watched():
        run.close()
    result.hazards = run.hazards
    for rank, shown in list(mismatches.items())[:1]:
        *earlier, golden = (trees.named_leaves(each.golden).get(shown.path) for each in run.draws[: shown.launch + 1])
        fits = isinstance(golden, torch.Tensor) and golden.numel() <= _MAX_DIAGNOSED
        if goldens := (yield Step(VERIFIER, pickle.dumps(golden.cpu() if golden is not None and fits else None), rank)):
            result.diagnosed = wrong[0].diagnosed(rank, list(map(pickle.loads, goldens)), *earlier[-1:])
    return result


def _path(wrong: WrongOutput) -> str:
    return wrong.mismatch.path


def _describe(run: CaseRun, tolerance: Tolerance, result: RankResult) -> None:
    """What the case's inputs and goldens can show."""
    leaves = {path: leaf for path, leaf in trees.named_leaves(run.draw.golden).items() if leaf is not None}
    for path, leaf in leaves.items():
        tensor = leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf if isinstance(leaf, float) else 0)
        if tensor.numel():
            result.finite[path] = finite_count(tensor)
            result.all_nan += [path] if not result.finite[path] and proves_nothing([tensor]) == "NaN" else []
    if not any(isinstance(leaf, torch.Tensor | int | float) for leaf in leaves.values()):
        result.no_golden = str(_Rank.file.mistake("golden", "golden returned no tensor; return the expected result"))
    inputs = trees.leaves((run.draw.inputs.args, run.draw.inputs.kwargs))
    result.has_empty_input = any(isinstance(each, torch.Tensor) and not each.numel() for each in inputs)
    result.has_nonfinite_input = any(finite_count(each) < each.numel() for each in run.draw.tensors) or any(
        isinstance(each, float) and not math.isfinite(each) for each in inputs
    )
    goldens = list(filter(can_be_saved, trees.tensors(run.draw.golden)))
    result.blind_spot = blind_spot(run.draw.tensors, goldens, _Rank.runtime.world_size)
    result.is_below_atol = is_below_atol(goldens, tolerance)
    result.fingerprint, result.metadata = fingerprint(run.draw.tensors), _as_json(run.plan.metadata)


def _described(case: OperatorCase, first: OperatorCase) -> OperatorCase:
    """Its labels come in the order of the first case's, and each is a number or a text."""
    labels = {name: _as_json(case.labels[name]) for name in first.labels}
    labels |= {name: str(case.labels[name]) for name, value in labels.items() if isinstance(value, list | dict)}
    return OperatorCase(_as_json(case.input_shapes), labels, _as_json(case.bytes), _as_json(case.flops))


def _as_json(value: Any, depth: int = 0) -> Any:
    """What strict JSON cannot hold becomes its text."""
    if isinstance(value, torch.Tensor):
        return _as_json(value.item()) if value.ndim == 0 else f"tensor {tuple(value.shape)} of {value.dtype}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, Mapping | tuple | list) and (depth >= _MAX_DEPTH or len(value) > _MAX_ITEMS):
        return f"{type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return {str(key): _as_json(inner, depth + 1) for key, inner in value.items()}
    return [_as_json(inner, depth + 1) for inner in value] if isinstance(value, tuple | list) else str(value)
