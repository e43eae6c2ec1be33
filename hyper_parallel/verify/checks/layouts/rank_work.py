"""What one rank does with a case: build its inputs, make the real call, and note what comes back."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...hosts.host import Claims, Rank, is_deliberate
from ...numerics.geometry import Layout, Mesh, Shape, local_shapes
from ...ranks.simulated_group import Deadlock
from ...results.errors import one_line
from ...specs import OpSpec, TensorArg, moves
from ...specs.derived import is_unusual
from .case import INTEGER_KINDS, Case
from .judge import LocalPart
from .problems import GlobalTensor, Problem, as_array, flatten

_DTYPES = {"bool": torch.bool, **dict.fromkeys(INTEGER_KINDS, torch.int64)}


#: The rule's claims; or "refused", "unsupported", "impossible" or "crashed"; or None if the call never reached it.
Answer = Claims | str | None


def is_slip(error: str) -> bool:
    """No call, however unusual, explains such an error."""
    return error.startswith(("NameError", "UnboundLocalError", "SystemExit"))


class Raised(NamedTuple):
    kind: str  # refused, impossible, unavailable, deadlock or crashed
    text: str = ""
    #: The line in the user's file, if the error passed through it.
    place: str = ""
    after_rule: bool = False
    #: Whether a ``raise`` or an ``assert`` in the user's file, or a refusal of the layer, is its origin.
    is_deliberate: bool = False


@dataclass
class Trace:
    """One call on one rank."""

    raised: Raised | None = None
    outputs: list[LocalPart] = field(default_factory=list)
    modified: str | None = None
    #: By position, the inputs that the golden writes to, after the call.
    written: dict[int, LocalPart] = field(default_factory=dict)
    #: For each backward pass, each input's gradient; or what it raised.
    gradients: list[list[LocalPart | None] | Raised] = field(default_factory=list)
    #: For each backward pass, by output, the layout of the gradient that it started from.
    grad_outputs: list[dict[int, Layout | None]] = field(default_factory=list)
    #: The collectives that the call entered.
    collectives: tuple[str, ...] = ()


class RankWork:
    def __init__(
        self,
        layer: Rank,
        rank: int,
        mesh: Mesh,
        spec: OpSpec,
        source: Path | None,
        entered: Callable[[], list[str]] = list,
    ) -> None:
        self._entered = entered
        self._layer, self._rank, self._mesh, self._spec, self._source = layer, rank, mesh, spec, source
        self._blanks: dict[tuple[Shape, torch.dtype], torch.Tensor] = {}

    def probe(self, case: Case, shapes: list[Shape]) -> Answer:
        """The rule's answer, or how it failed to give one."""
        sample = self._spec.calls[case.combination.sample]
        tensors = self.blanks(case, shapes)
        try:
            return self._layer.probe(*sample.bind(tensors, self._group(case)))
        except (Exception, SystemExit) as error:
            kind = self._layer.classify(error)
            return "unsupported" if kind != "refused" and is_unusual(sample) and not is_slip(one_line(error)) else kind

    def blanks(self, case: Case, shapes: list[Shape]) -> list[Any]:
        """The case's tensors, as expanded zeros."""
        sample = self._spec.calls[case.combination.sample]
        tensors = []
        for arg, shape, layout in zip(sample.tensors, shapes, case.combination.layouts):
            if layout is None:
                tensors.append(self._blank(arg, shape))
            else:
                local = self._blank(arg, local_shapes(self._mesh, layout.dims, shape)[self._rank])
                tensors.append(self._layer.distribute(local, layout, shape))
        return tensors

    def forward(self, case: Case, problem: Problem, with_rule: bool = True) -> Trace:
        tensors = self._inputs(case, problem)
        trace = Trace()
        if self._call(case, problem, tensors, trace, with_rule) is not None:
            trace.modified = self._modified(case, problem, tensors)
        return trace

    def forward_and_backward(self, case: Case, problem: Problem) -> Trace:
        tensors, layouts = self._inputs(case, problem), case.combination.layouts
        wanted = [n for n, whole in enumerate(problem.inputs) if layouts[n] and whole.array.dtype == np.float64]
        leaves = [tensors[position].requires_grad_() for position in wanted]
        for position in filter(problem.is_written, wanted):
            tensors[position] = self._layer.writable(tensors[position])
        trace = Trace()
        outputs = self._call(case, problem, tensors, trace)
        if outputs is None or len(outputs) != len(problem.grad_outputs):
            return trace
        roots = [n for n, out in enumerate(outputs) if problem.grad_outputs[n] and getattr(out, "requires_grad", False)]
        claims = [trace.outputs[n].layout for n in roots]
        # A replicated output may be handed a Partial gradient too, by a sharded operator after it.
        replicated = any(claim and claim.role(axis) is None for claim in claims for axis in range(self._mesh.ndim))
        for partial in (False, True) if replicated and self._mesh.ndim == 1 else (case.sizing != "even",):
            starts = {n: self._grad_output_layout(trace.outputs[n].layout, partial) for n in roots}
            trace.grad_outputs.append(starts)
            try:
                grad_outputs = [
                    self._grad_output(problem.grad_outputs[n], trace.outputs[n], layout) for n, layout in starts.items()
                ]
                found = self._layer.gradients([outputs[n] for n in roots], grad_outputs, leaves) if roots else ()
                parts = {position: self._local_part(grad) for position, grad in zip(wanted, found) if grad is not None}
                trace.gradients.append([parts.get(position) for position in range(len(tensors))])
            except (Exception, SystemExit) as error:
                trace.gradients.append(self._raised(error))
        return trace

    def _call(
        self, case: Case, problem: Problem, tensors: list[Any], trace: Trace, with_rule: bool = True
    ) -> list[Any] | None:
        call = self._layer.call if with_rule else self._layer.call_without_rule
        before = len(self._entered())
        try:
            if self._spec.family == moves.FAMILY:
                outputs = [self._move(case, problem, tensors[0])]
            else:
                outputs = flatten(call(*problem.sample.bind(tensors, self._group(case))))
            trace.collectives = tuple(self._entered()[before:])
            if self._spec.in_place:
                outputs.append(tensors[0])
            trace.outputs = [self._local_part(output) for output in outputs]
            trace.written = {position: self._local_part(tensors[position]) for position in problem.written}
        except (Exception, SystemExit) as error:
            trace.raised = self._raised(error)
            return None
        return outputs

    def _move(self, case: Case, problem: Problem, tensor: Any) -> Any:
        source, target = moves.ends(self._spec, case.combination.layouts)
        if target is None:
            return tensor.full_tensor()
        if source is None:
            return self._layer.distribute_tensor(self._part(problem.inputs[0], None), target)
        return self._layer.redistribute(tensor, target)

    def _inputs(self, case: Case, problem: Problem) -> list[Any]:
        return [self._part(whole, layout) for whole, layout in zip(problem.inputs, case.combination.layouts)]

    def _part(self, whole: GlobalTensor, layout: Layout | None, dtype: torch.dtype | None = None) -> Any:
        local = whole.tensor(layout, self._rank)
        local = local if dtype is None else local.to(dtype)
        return local if layout is None else self._layer.distribute(local, layout, whole.array.shape)

    def _grad_output(self, whole: GlobalTensor | None, output: LocalPart, layout: Layout | None) -> Any:
        assert whole is not None
        if layout is not None and (len(layout.dims) != whole.array.ndim or output.shape != whole.array.shape):
            raise ValueError("the output is wrong already")
        return self._part(whole, layout, output.dtype)

    def _grad_output_layout(self, claim: Layout | None, partial: bool) -> Layout | None:
        if claim is None:
            return None
        kinds = ["sum" if partial and claim.role(axis) is None else None for axis in range(self._mesh.ndim)]
        return Layout(claim.dims, tuple(kinds))

    def _local_part(self, tensor: Any) -> LocalPart:
        local, layout, shape, weight = self._layer.observe(tensor)
        return LocalPart(as_array(local), layout, shape, local.dtype, weight)

    def _modified(self, case: Case, problem: Problem, tensors: list[Any]) -> str | None:
        for position in filterfalse(problem.is_written, range(len(tensors))):
            whole, layout = problem.inputs[position], case.combination.layouts[position]
            local, claim, shape, _ = self._layer.observe(tensors[position])
            name = self._spec.operand_name(position)
            if claim != layout or shape != whole.array.shape:
                return f"the layout of {name} is {claim.described(self._mesh) if claim else None} after the call"
            if not whole.holds(local, layout, self._rank):
                return f"the values of {name} on rank {self._rank} are different after the call"
        return None

    def _group(self, case: Case) -> Any:
        axis = case.combination.group
        if axis is None:
            return None
        return self._layer.process_group(axis) if case.passes_process_group else self._mesh.names[axis]

    def _blank(self, arg: TensorArg, shape: Shape) -> torch.Tensor:
        key = shape, arg.dtype or _DTYPES.get(arg.values, torch.float64)
        if key not in self._blanks:
            self._blanks[key] = torch.zeros((), dtype=key[1]).expand(shape)
        return self._blanks[key]

    def _raised(self, error: BaseException) -> Raised:
        kind = "deadlock" if isinstance(error, Deadlock) else self._layer.classify(error)
        if kind == "refused":
            return Raised(kind, str(error), is_deliberate=True)
        # An accidental ValueError arrives wrapped as a refusal.
        cause = error.__cause__ if isinstance(error, ValueError) and error.__cause__ else error
        source = str(self._source)
        lines = [line for frame, line in traceback.walk_tb(cause.__traceback__) if frame.f_code.co_filename == source]
        place = f"{source}, line {lines[-1]}" if lines else ""
        innermost = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(cause.__traceback__)][-1:]
        is_own = isinstance(cause, Exception) and is_deliberate(cause) and innermost == [source]
        return Raised(kind, one_line(cause), place, self._layer.planned, is_own)
