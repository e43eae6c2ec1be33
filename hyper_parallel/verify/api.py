"""The functions behind the commands. Each returns the result model, and raises ``UsageError`` for bad input."""

import math
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from .errors import RankFailure, UsageError
from .fusion import Kernel, PrecisionOptions, check_kernels
from .fusion.check import DTYPES
from .geometry import Mesh
from .hosts import NativeHost, devices
from .layouts import DEFAULT_MESHES, LayoutOptions, check_rules
from .layouts.replay import Subject
from .ranks import MAX_PROCESSES, ForkServer, ProcessRanks
from .results import Capability, OperatorInfo, Report
from .specs import OpSpec, built_in_specs
from .targets import Target, resolve

Targets = Sequence[str | os.PathLike[str] | OpSpec]
Meshes = Sequence[str | Sequence[int]]
#: Called with what is being checked, and the share of the run that is done.
Progress = Callable[[str, float], None]

_DEFAULT_CARDS = (2, 4)
_DTYPE_ALIASES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
_MAX_EFFORT = 1000


def run(
    targets: Targets = (),
    *,
    operator: str | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    num_cards: Sequence[int] | int = (),
    dtypes: Sequence[str] = (),
    device: str = "cpu",
    seed: int = 0,
    timeout: float = 60,
    jobs: int = 0,
    progress: Progress | None = None,
) -> Report:
    """Replay the targets' layout rules, then check their fused kernels on real ranks."""
    job = _Job(targets, operator, seed, timeout, progress)
    layout_options = _layout_options(meshes, effort, jobs)
    precision_options = _precision_options(num_cards, dtypes, device, seed, timeout)
    # Made first, so that it imports torch while the layouts are replayed.
    with ForkServer() if job.kernels else nullcontext() as server:
        job.expect(len(job.rules) + len(job.kernels))
        job.check_layouts(layout_options)
        if server is not None:
            job.check_precision(precision_options, server)
    return job.report


def check_layouts(
    targets: Targets = (),
    *,
    operator: str | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    cases: Sequence[str] = (),
    missed: bool = False,
    seed: int = 0,
    timeout: float = 60,
    jobs: int = 0,
    progress: Progress | None = None,
) -> Report:
    """Replay the targets' layout rules on simulated ranks: in this process, or in ``jobs`` forked ones."""
    job = _Job(targets, operator, seed, timeout, progress)
    job.require(lambda target: target.rule is not None, "has no layout rule; check a kernel with `hp-verify precision`")
    job.expect(len(job.rules))
    job.check_layouts(replace(_layout_options(meshes, effort, jobs), cases=cases, missed=missed))
    return job.report


def check_precision(
    targets: Targets = (),
    *,
    operator: str | None = None,
    num_cards: Sequence[int] | int = (),
    dtypes: Sequence[str] = (),
    device: str = "cpu",
    seed: int = 0,
    timeout: float = 60,
    progress: Progress | None = None,
) -> Report:
    """Check the targets' fused kernels on real ranks: computation, communication, and both together."""
    job = _Job(targets, operator, seed, timeout, progress)
    job.require(
        lambda target: target.has_kernel and (target.rule is None or target.rule.source is None),
        "is not a fused kernel; check a rule with `hp-verify layouts`",
    )
    options = _precision_options(num_cards, dtypes, device, seed, timeout)
    job.expect(len(job.kernels))
    with ForkServer() as server:
        job.check_precision(options, server)
    return job.report


def list_operators() -> list[OperatorInfo]:
    return [
        OperatorInfo(spec.name, spec.family, spec.fusion.collective if spec.fusion else None)
        for spec in built_in_specs()
    ]


def doctor() -> list[Capability]:
    """What this machine can run. It starts two real ranks to find out."""
    found = [Capability(name, True, version, True) for name, version in _environment().items()]
    try:
        with ForkServer() as server, ProcessRanks(server, 2) as ranks:
            ranks.run(dist.barrier)
        found.append(Capability("real ranks", True, "2 processes met over gloo on loopback", True))
    except (RankFailure, UsageError) as error:
        found.append(Capability("real ranks", False, str(error).splitlines()[0], True))
    for device, backend in devices.BACKENDS.items():
        availability = devices.probe(device)
        found.append(Capability(f"{device} ({backend})", availability.count > 0, availability.detail, device == "cpu"))
    return found


class _Job:
    def __init__(
        self, given: Targets, operator: str | None, seed: int, timeout: float, progress: Progress | None
    ) -> None:
        if not 0 <= seed < 1 << 32:
            raise UsageError(f"the seed must be from 0 to {(1 << 32) - 1}, not {seed}")
        if not (timeout > 0 and math.isfinite(timeout)):
            raise UsageError(f"the timeout must be a positive number of seconds, not {timeout}")
        self._named = bool(given)
        resolved = resolve([given] if isinstance(given, str | os.PathLike | OpSpec) else given, operator)
        self._targets = resolved.targets
        self._seed, self._timeout, self._progress = seed, timeout, progress
        self._done, self._total = 0.0, 1
        self.report = Report(seed, _environment(), notes=resolved.notes)
        self.rules = [target for target in self._targets if target.rule is not None]
        self.kernels = list({(t.spec.name, t.kernel_file): t for t in self._targets if t.has_kernel}.values())

    def require(self, suits: Callable[[Target], bool], complaint: str) -> None:
        """A target that this command cannot check must not pass unnoticed beside others."""
        suitable = {target.words[0] for target in self._targets if suits(target)}
        for target in self._targets if self._named else ():
            if target.words[0] not in suitable:
                raise UsageError(f"{target.words[0]} {complaint}")

    def expect(self, units: int) -> None:
        self._total = max(units, 1)

    def check_layouts(self, options: LayoutOptions) -> None:
        rules = [
            (
                Subject(target.spec, target.rule, NativeHost(), self._seed, self._timeout),
                self._command("layouts", target.words),
            )
            for target in self.rules
            if target.rule is not None
        ]
        if options.effort is None and self._named:
            options = replace(options, effort=1)
        self.report.layouts = check_rules(rules, options, lambda name, share: self._advance(f"layouts: {name}", share))

    def check_precision(self, options: PrecisionOptions, server: ForkServer) -> None:
        kernels = []
        for target in self.kernels:
            words = target.words if target.kernel_file else (target.spec.name,)
            device = () if options.device == "cpu" else ("--device", options.device)
            kernels.append(Kernel(target.spec, target.kernel_file, self._command("precision", (*words, *device))))
        self._advance("precision", 0)
        self.report.precision = check_kernels(kernels, options, server, lambda share: self._advance("precision", share))

    def _command(self, name: str, words: Sequence[str]) -> list[str]:
        seed = ["--seed", str(self._seed)] if self._seed else []
        timeout = ["--timeout", f"{self._timeout:g}"] if self._timeout != 60 else []
        return ["hp-verify", name, *words, *seed, *timeout]

    def _advance(self, what: str, share: float) -> None:
        self._done += share
        if self._progress is not None:
            self._progress(what, self._done / self._total)


def _layout_options(meshes: Meshes, effort: float | None, jobs: int) -> LayoutOptions:
    if effort is not None and not 0 < effort <= _MAX_EFFORT:
        raise UsageError(f"the effort must be above 0 and at most {_MAX_EFFORT}, not {effort}")
    chosen = [Mesh.parse(mesh) if isinstance(mesh, str) else Mesh.of(tuple(mesh)) for mesh in meshes]
    return LayoutOptions(list(dict.fromkeys(chosen)) or DEFAULT_MESHES, effort, jobs=jobs)


def _precision_options(
    num_cards: Sequence[int] | int, dtypes: Sequence[str], device: str, seed: int, timeout: float
) -> PrecisionOptions:
    sizes = [num_cards] if isinstance(num_cards, int) else list(dict.fromkeys(num_cards))
    for size in sizes:
        if not 1 <= size <= MAX_PROCESSES:
            raise UsageError(f"the number of cards must be from 1 to {MAX_PROCESSES}, not {size}")
    names = [_DTYPE_ALIASES.get(name, name) for name in (dtype.lower().removeprefix("torch.") for dtype in dtypes)]
    for name in names:
        if name not in DTYPES:
            raise UsageError(f"the dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    if device not in devices.BACKENDS:
        raise UsageError(f"the device must be one of {', '.join(devices.BACKENDS)}, not {device!r}")
    if device != "cpu":
        visible = devices.probe(device)
        sizes = sizes or [size for size in _DEFAULT_CARDS if size <= visible.count] or [min(_DEFAULT_CARDS)]
        if max(sizes) > visible.count:
            raise UsageError(f"--device {device} needs {max(sizes)} cards: {visible.detail}")
    return PrecisionOptions(sizes or _DEFAULT_CARDS, list(dict.fromkeys(names or DTYPES)), device, seed, timeout)


def _environment() -> dict[str, str]:
    return {
        "hyper-parallel-verify": devices.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
