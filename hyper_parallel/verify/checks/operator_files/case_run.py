"""One case on one rank: its inputs and plan, the checked launches, and the timed ones."""

import gc
import time
import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import sanitizer
from ...hosts.shmem import SymmetricHeap
from ...numerics import trees
from ...numerics.comparison import same_bits
from ...numerics.values import Values
from ...ranks.collective_log import RECORDER
from ...ranks.pool import Step
from ...sanitizer.watch import Hazard, watched
from ...standards.limits import DUAL
from ...standards.tolerance import Tolerance
from .declarations import InputBundle, LaunchPlan, OperatorCase, PrepareContext, RuntimeContext
from .default_tolerance import DefaultTolerance
from .file import OperatorFile
from .judge import WrongOutput, judge
from .reads import Reads
from .resources import CaseResources, Snapshot, can_be_saved

_PERTURBATIONS = 3
_INDICES = (torch.int32, torch.int64, torch.bool)

T = TypeVar("T")


@dataclass
class Draw:
    """The inputs of one launch, and what it must give."""

    inputs: InputBundle = field(default_factory=InputBundle)
    #: Draws may share their tensors, and each keeps its own values here.
    saved: list[Snapshot] = field(default_factory=list)
    golden: Any = None
    precise: Any = None
    #: Held to the end, so that the operator is not handed this memory, with the right values in it.
    original: Any = None

    @property
    def leaves(self) -> dict[str, Any]:
        return trees.named_leaves(self.inputs.args, "args") | trees.named_leaves(self.inputs.kwargs, "kwargs")

    @property
    def tensors(self) -> list[Tensor]:
        return list(filter(can_be_saved, trees.tensors((self.inputs.args, self.inputs.kwargs))))

    def remember(self) -> None:
        with sanitizer.unobserved():
            self.saved = list(map(Snapshot, self.tensors))


class CaseRun:
    def __init__(
        self, file: OperatorFile, case: OperatorCase, runtime: RuntimeContext, heap: SymmetricHeap | None
    ) -> None:
        self._file, self._case, self._runtime = file, case, runtime
        self.resources = CaseResources(runtime, file.dtype, heap, file.shmem)
        self.draws = [Draw()]
        self.draw = self.draws[0]
        #: The inputs that keep their first values, and why.
        self.fixed: dict[str, str] = {}
        self._reads = Reads()
        #: What the sanitizer has found in the whole case.
        self.hazards: list[Hazard] = []

    def step(self, owner: str, work: Callable[..., T], *args: Any) -> Generator[Step, Any, T]:
        yield Step(owner)
        with self.watched():
            return work(*args)

    @contextmanager
    def watched(self) -> Iterator[None]:
        with self.guarded(), watched(self._runtime.device.type) as hazards:
            yield
        self.hazards += hazards

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around the file's code. Its cleanups run even if it fails."""
        RECORDER.begin(0)
        try:
            with self._file.naming_mistakes():
                yield
        except BaseException:
            self.resources.release_after_failure()
            raise

    def make_inputs(self, values: Values) -> None:
        self.draw.inputs = self._drawn(values)

    def draw_again(self, values: Values, fixed: Collection[str]) -> None:
        """Into the same tensors where they fit, as a model's buffers are reused, and as a plan needs."""
        first, fresh, has_plan = self.draws[0], Draw(self._drawn(values)), self._file.build_plan is not None
        self.use(first)
        ours, theirs = first.leaves, fresh.leaves
        fitting = [path for path, own in ours.items() if _fits(own, theirs.get(path, ...))]
        if has_plan or len(fitting) == len(ours) == len(theirs):
            tensors = {path: own for path, own in ours.items() if isinstance(own, Tensor) and can_be_saved(own)}
            for path, own in tensors.items() if has_plan else ():
                # Other indices than a plan has counted on could make it crash or hang, so they are not even tried.
                if path in fixed or (own.dtype in _INDICES and own in self._reads):
                    self.fixed[path] = "the plan captured it when it was built"
                elif path not in fitting or (own.dtype in _INDICES and len(fitting) < len(ours)):
                    self.fixed[path] = "the inputs' shapes or numbers differ between draws, and a plan has the first"
            with sanitizer.unobserved():
                changing = {path: own for path, own in tensors.items() if path not in self.fixed}
                is_same = all(same_bits(own, theirs[path]) for path, own in changing.items())
                for path, own in changing.items():
                    Snapshot(own).write(_halved(own, len(self.draws)) if is_same else theirs[path])
            fresh = Draw(first.inputs)
        fresh.remember()
        self.draws.append(fresh)
        self.draw = fresh

    def use(self, draw: Draw) -> None:
        self.draw = draw
        self.restore_inputs()

    def _drawn(self, values: Values) -> InputBundle:
        file = self._file
        if file.input_factory is None:
            made = [values.of_dtype(shape, file.dtype).to(self._runtime.device) for shape in self._case.input_shapes]
        else:
            with file.naming_mistakes(NameError, ImportError):
                made = file.input_factory(self._case, self._runtime)
        bundle = made if isinstance(made, InputBundle) else InputBundle(made)
        if not isinstance(bundle.args, tuple | list) or not hasattr(bundle.kwargs, "items"):
            what = type(bundle.kwargs if isinstance(bundle.args, tuple | list) else bundle.args).__name__
            raise file.mistake(
                "input_factory",
                f"input_factory gave a {what}; return a tuple, as (tensor,), or InputBundle(args=..., kwargs=...)",
            )
        return InputBundle(tuple(bundle.args), dict(bundle.kwargs))

    def prepare(self) -> None:
        file, inputs = self._file, self.draw.inputs
        file.require_callable_with("golden", file.golden, *inputs.args, **inputs.kwargs)
        if file.build_plan is not None:
            has_indices = any(each.dtype in _INDICES for each in self.draw.tensors)
            with self._reads if has_indices else nullcontext():
                plan = file.build_plan(PrepareContext(self._case, inputs, self._runtime, self.resources))
            self.plan = self._checked(plan)
        else:
            file.require_callable_with("custom_op", file.custom_op, *inputs.args, **inputs.kwargs)
            self.plan = LaunchPlan(self._on_inputs(file.custom_op), None)
        self.draw.remember()
        with sanitizer.unobserved():
            # What the plan has put in its outputs is where every launch starts. The rest is poisoned anew.
            outputs = filter(can_be_saved, trees.tensors(self.plan.outputs))
            self._buffers = [
                Snapshot(each, unwritten=True, only_unwritten=True) for each in self.resources.workspaces()
            ]
            self._buffers += [Snapshot(each, self.resources.may_hold_poison(each)) for each in outputs]

    def run_golden(self, tolerance: Tolerance) -> None:
        self.restore_inputs()
        if self.plan.before_golden is not None:
            self.plan.before_golden()
            self.draw.remember()
        with self._file.naming_mistakes(NameError, ImportError):
            self.draw.original = self._on_inputs(self._file.golden)()
        self.draw.golden = _copied(self.draw.original)
        self.draw.precise = self._precise_golden() if tolerance.standard in DUAL else None

    def perturbed_goldens(self, draw: Draw) -> list[Any]:
        """Of inputs that are moved by one rounding, alike on every rank."""
        goldens, values = [], Values(0)
        for _ in range(_PERTURBATIONS):
            self.use(draw)
            if self.plan.before_golden is not None:
                self.plan.before_golden()
            with sanitizer.unobserved():
                for snapshot in self.draw.saved:
                    snapshot.perturb(values)
            goldens.append(_copied(self._on_inputs(self._file.golden)()))
        self.restore_inputs()
        return goldens

    def check(self, tolerance: Tolerance, draws: Sequence[Draw]) -> list[WrongOutput]:
        """Each wrong output, at its first wrong launch. Every rank makes every launch, so that all stay in step."""
        found: dict[tuple[str, int | None], WrongOutput] = {}
        shared: list[Snapshot] = []
        narrowest = min((each.itemsize for each in self.draw.tensors if each.is_floating_point()), default=4)
        default = DefaultTolerance(self._runtime.world_size, narrowest)
        for launch, self.draw in enumerate(draws):
            returned = self._launch(launch, shared)
            result = trees.map_tensors(sanitizer.read_result, returned)
            with sanitizer.unobserved():
                for wrong in judge(result, self.draw.golden, self.draw.precise, tolerance, default, launch):
                    # One that may yet be excused must not hide a later one.
                    found.setdefault((wrong.mismatch.path, launch if wrong.is_within_atol else None), wrong)
                shared = shared or self._shared(returned, self.draw.original)
        with sanitizer.unobserved():
            for snapshot in shared if found else ():
                snapshot.restore()
        return list(found.values())

    def time(self, path: str, runs: int) -> list[float]:
        """Microseconds for each run of ``path``: golden, custom, or one of the file's parts."""
        plan, runtime = self.plan, self._runtime
        if path == "custom":
            hook, call = plan.before_custom, plan.launch
        else:
            hook, call = plan.before_golden, self._on_inputs(self._file.parts.get(path, self._file.golden))
        measure = _by_clock if runtime.device.type == "cpu" else _by_events(runtime)
        samples, collecting = [], gc.isenabled()
        RECORDER.pause()
        for _ in range(runs):
            if hook is not None:
                hook()
            runtime.synchronize()
            runtime.barrier()
            runtime.synchronize()
            gc.disable()
            try:
                samples.append(measure(call))
            finally:
                if collecting:
                    gc.enable()
            if self.resources.shares_memory and hook is not None:
                runtime.barrier()  # the next hook may reset what a slower peer is still reading
        return samples

    def follows_its_inputs(self, tolerance: Tolerance, launches: int) -> bool:
        """Whether launches that all have the last draw's values come to give its golden."""
        self.check(tolerance, [self.draw] * (launches - 1))
        return not self.check(tolerance, [self.draw])

    def close(self) -> None:
        self._meet_if_sharing()  # a peer may still be using this rank's buffers
        self.resources.release()

    def restore_inputs(self) -> None:
        """A golden or an operator may work in place."""
        with sanitizer.unobserved():
            for snapshot in self.draw.saved:
                snapshot.restore()

    def _shared(self, returned: Any, golden: Any) -> list[Snapshot]:
        """Buffers that custom_op returns and the golden has filled."""
        theirs, inputs = (
            {each.data_ptr() for each in trees.tensors(own) if can_be_saved(each)}
            for own in (golden, self.draw.tensors)
        )
        ours = filter(can_be_saved, trees.tensors(returned) if self._file.build_plan is None else ())
        return [Snapshot(each) for each in ours if each.data_ptr() in theirs - inputs]

    def _launch(self, launch: int, shared: list[Snapshot]) -> Any:
        plan, runtime = self.plan, self._runtime
        with sanitizer.unobserved():
            self._meet_if_sharing()
            for snapshot in self._buffers:
                snapshot.restore(launch)
            for snapshot in shared:
                snapshot.fill_with_poison(launch)
            self.restore_inputs()
            self._meet_if_sharing()
        RECORDER.begin(launch + 1)
        if plan.before_custom is not None:
            plan.before_custom()
        # A plan may count on the timer's barrier after its set-up and after its hook, and on no other.
        if launch == 0 or plan.before_custom is not None:
            runtime.synchronize()
            runtime.barrier()
        returned = plan.launch()
        runtime.synchronize()
        return returned if self._file.build_plan is None else plan.outputs

    def _meet_if_sharing(self) -> None:
        if self.resources.shares_memory:
            self._runtime.synchronize()
            self._runtime.barrier()

    def _precise_golden(self) -> Any:
        """The file's golden is the same-precision reference; on wider inputs it is the high-precision one."""

        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.is_floating_point():
                return value.to(torch.float32 if value.itemsize < 4 else torch.float64)
            return value

        self.restore_inputs()
        kwargs = {name: widened(value) for name, value in self.draw.inputs.kwargs.items()}
        precise = self._file.golden(*map(widened, self.draw.inputs.args), **kwargs)
        pairs = zip(trees.tensors(precise), trees.tensors(self.draw.golden))
        if any(wide.is_floating_point() and wide.itemsize <= own.itemsize for wide, own in pairs):
            raise self._file.mistake("golden", "l0 to l2 need a golden that returns a wider type for wider inputs")
        return precise

    def _on_inputs(self, function: Any) -> Callable[[], Any]:
        run = weakref.proxy(self)  # a cycle would keep the case's tensors after it
        return lambda: function(*run.draw.inputs.args, **run.draw.inputs.kwargs)

    def _checked(self, plan: Any) -> LaunchPlan:
        mistake = partial(self._file.mistake, "build_plan")
        if not isinstance(plan, LaunchPlan):
            raise mistake(f"build_plan returned {type(plan).__name__}; return LaunchPlan(launch=..., outputs=...)")
        if callable(plan.cleanup):
            self.resources.defer(plan.cleanup)
        for name in ("launch", "before_golden", "before_custom", "cleanup"):
            function = getattr(plan, name)
            if function is None and name != "launch":
                continue
            if not callable(function):
                raise mistake(f"the plan's {name} is {type(function).__name__}; pass a function, without calling it")
            self._file.require_callable_with(f"the plan's {name}", function)
        if plan.outputs is None or callable(plan.outputs):
            raise mistake(f"the plan's outputs is {type(plan.outputs).__name__}; pass the tensors that launch writes")
        return plan


def _fits(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return can_be_saved(theirs) == can_be_saved(ours) and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return ours is theirs or (isinstance(ours, int | float | str | torch.dtype) and ours == theirs)


def _halved(tensor: Tensor, times: int) -> Tensor:
    """For a file that makes the same values each time. Signs, zeros, order and exact sums stay, and so do masks."""
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor
    is_mask = bool(((tensor == tensor.max()) | (tensor == tensor.min())).all())
    return tensor if is_mask else tensor.detach() * 2.0**-times


def _copied(result: Any) -> Any:
    with sanitizer.unobserved():
        return trees.map_tensors(lambda tensor: tensor.detach().clone(), trees.plain(result))


def _by_clock(call: Callable[[], Any]) -> float:
    began = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - began) / 1000


def _by_events(runtime: RuntimeContext) -> Callable[[Callable[[], Any]], float]:
    start, end = (getattr(runtime.torch, runtime.device.type).Event(enable_timing=True) for _ in range(2))

    def measure(call: Callable[[], Any]) -> float:
        start.record()
        call()
        end.record()
        runtime.synchronize()
        return start.elapsed_time(end) * 1000

    return measure
