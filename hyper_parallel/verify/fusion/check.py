"""Runs the three layers for each kernel, group size and dtype, and says whose fault a failure is."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import RankFailure
from ..hosts import devices
from ..hosts.native import KERNEL_BACKEND
from ..ranks import ForkServer, ProcessRanks
from ..results import Finding, LayerResult, PrecisionCheck
from ..specs import OpSpec
from . import on_rank
from .compare import Difference, first_difference
from .trials import LAYERS, trials

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

_TITLES = {
    "computation": "the computation is wrong, even with no other rank",
    "communication": "the communication is wrong: values arrive out of place, or not exactly once",
    "fusion": "computation and communication are each right alone, but not together",
    None: "the result is wrong; the kernel does not run on one rank, so its parts cannot be told apart",
}


@dataclass(frozen=True)
class Kernel:
    spec: OpSpec
    source: Path | None  # a kernel file, or None for the built-in kernel
    command: Sequence[str]  # how a shell would check it again


@dataclass(frozen=True)
class PrecisionOptions:
    sizes: Sequence[int]
    dtypes: Sequence[str]
    device: str
    seed: int
    timeout: float


def check_kernels(
    kernels: Sequence[Kernel], options: PrecisionOptions, server: ForkServer, advance: Callable[[float], None]
) -> list[PrecisionCheck]:
    """A rank that dies or hangs ends its kernel's check. What did not run is listed as skipped."""
    return [_KernelCheck(kernel, options).run(server, advance) for kernel in kernels]


class _KernelCheck:
    def __init__(self, kernel: Kernel, options: PrecisionOptions) -> None:
        self._kernel, self._options, self._name = kernel, options, kernel.spec.name
        label = str(kernel.source or f"built-in ({KERNEL_BACKEND})")
        self._result = PrecisionCheck(self._name, label, options.device, devices.BACKENDS[options.device])
        self._findings: dict[tuple[str, str | None], Finding] = {}
        self._case = ""

    def run(self, server: ForkServer, advance: Callable[[float], None]) -> PrecisionCheck:
        options, not_run = self._options, "an earlier case ended the ranks"
        rows = {
            (size, dtype): [LayerResult(layer, size, dtype, "skipped", note=not_run) for layer in LAYERS]
            for size in options.sizes
            for dtype in options.dtypes
        }
        self._result.layers = [layer for row in rows.values() for layer in row]
        size, dtype = next(iter(rows))
        try:
            for size in options.sizes:
                self._case = f"starting {size} ranks"
                with ProcessRanks(server, size, options.device) as ranks:
                    ranks.run(on_rank.prepare, self._name, self._kernel.source, timeout=max(options.timeout, 60))
                    for dtype in options.dtypes:
                        self._three_layers(ranks, rows[size, dtype])
                        advance(1 / len(rows))
        except RankFailure as failure:
            title = "ranks hang" if failure.kind == "hang" else "a rank crashes"
            self._report(failure.kind, None, title, self._case, failure.summary, size, dtype, failure.detail)
        self._result.findings = list(self._findings.values())
        return self._result

    def _three_layers(self, ranks: ProcessRanks, row: list[LayerResult]) -> None:
        blamed = False
        for layer in row:
            difference = self._layer(ranks, layer)
            if difference is None or (blamed and difference.kind == "mismatch"):
                continue  # a later layer holds the earlier one, and fails with it
            blame: str | None = None
            if difference.kind == "mismatch":
                blamed = True
                if row[0].status != "skipped":
                    blame = "fusion" if layer.layer == "fused" else layer.layer
            title = _TITLES[blame] if difference.kind == "mismatch" else "the kernel changes its input"
            self._report(difference.kind, blame, title, self._case, difference.text, layer.ranks, layer.dtype)

    def _layer(self, ranks: ProcessRanks, layer: LayerResult) -> Difference | None:
        dtype = DTYPES[layer.dtype]
        layer.status, layer.note = "failed", ""  # until every trial has come back right
        for trial in trials(self._kernel.spec, layer.layer, ranks.size, dtype, self._options.seed):
            x1, x2 = trial.inputs[0]
            self._case = (
                f"{layer.layer} layer; {ranks.size} ranks; {layer.dtype}; "
                f"local x1 {tuple(x1.shape)} and x2 {tuple(x2.shape)}; {trial.label}"
            )
            common = (self._name, self._kernel.source, self._options.device, dtype, trial.groups)
            arguments = [(*common, *(tensor.float().numpy() for tensor in own)) for own in trial.inputs]
            returned = ranks.run_each(on_rank.call, arguments, self._options.timeout)
            layer.calls += 1
            declined = next((own.declined for own in returned if own.declined), None)
            if declined:
                layer.status, layer.note = "skipped", f"the kernel does not run on a group of one rank: {declined}"
                return None
            if difference := first_difference(trial, returned, dtype):
                layer.note = difference.text
                return difference
        layer.status = "passed"
        return None

    def _report(
        self, kind: str, blame: str | None, title: str, case: str, text: str, size: int, dtype: str, picture: str = ""
    ) -> None:
        if (kind, blame) in self._findings:
            self._findings[kind, blame].cases += 1
            return
        command = shlex.join([*self._kernel.command, "--num-cards", str(size), "--dtype", dtype])
        details = {"case": case, "true": text}
        self._findings[kind, blame] = Finding.tell(self._name, kind, blame, title, details, command, picture=picture)
