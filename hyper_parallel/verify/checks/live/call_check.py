"""Checks one call on DTensors: its outputs, then its gradients. Every rank takes part, and one judges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hosts.live import LiveCall, is_distributed, observe
from ...numerics import trees
from ...numerics.geometry import Layout, blocks
from ...numerics.values import Values
from ...results.errors import one_line
from ..layouts.judge import ShardedResult
from .golden import UNINITIALISED, Golden, NoGolden
from .pieces import Gathered, Piece, broadcast_from_judge, gather_to_judge, is_number, widened
from .rounding import Reference, replicas_agree

#: Backward runs several operators, each of which rounds.
_GRADIENT_SLACK = 2


class Fault(NamedTuple):
    kind: str
    blame: str | None
    title: str
    details: dict[str, str]


#: Reasons for which a call is not judged, and need not be: it has no golden. Any other makes it not checked.
RANDOM, REFUSED = "the gradient of a random operator", "a gradient that the operator refuses"
NO_GRADIENT, VENDOR_ORDER = "a gradient that one device does not have either", "the vendor's order of rows is opaque"
#: Not checked only if no call of the operator gives anything else.
ALL_NAN = "its result is NaN throughout, as one device's is"
NOT_OWED = (RANDOM, REFUSED, NO_GRADIENT, VENDOR_ORDER, ALL_NAN)

#: A fault; or why the call could not be judged; or None for a pass.
Verdict = Fault | str | None


class CallCheck:
    def __init__(self, call: LiveCall, golden: Golden, slack: float) -> None:
        self._call, self._golden, self._slack = call, golden, slack
        self._operands = trees.operands((call.args, call.kwargs))
        self._before = [Piece.of(each) for each in self._operands]
        self._inputs: list[Gathered] = []  # on the rank that judges
        # torch's half-precision CPU matmul is very slow.
        halves = any(each.dtype in (torch.float16, torch.bfloat16) for each in self._before)
        self._autocast = torch.is_autocast_enabled(self._operands[0].device.type)
        self._in_own_dtypes = not (golden.is_quantised or (halves and golden.is_product))

    def forward(self, result: Any) -> Verdict:
        changed = [Piece.of(each).data != before.data for each, before in zip(self._operands, self._before)]
        own = self._call.name, self._before, changed, [Piece.of(each) for each in trees.operands(result)]
        return self._judged(own, self._judge_forward)

    def has_gradient(self, result: Any) -> bool:
        """By its inputs: an output that has lost its history is a fault too."""
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in self._operands)
        return tracked and any(map(_takes_gradient, trees.operands(result)))

    def backward(self) -> Verdict:
        """The call is made again, on leaves of its own: the program's graph and gradients stay as they are."""
        if broadcast_from_judge(self._call, self._golden.is_random) or (
            self._call.name == "dropout" and self._call.kwargs.get("training", True)
        ):
            return RANDOM
        # Activation checkpointing must not count what these extra calls save.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self._differentiate()

    def _differentiate(self) -> Verdict:
        wanted = [place for place, each in enumerate(self._operands) if each.requires_grad]
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in self._operands]
        outputs = trees.operands(self._call.run(*trees.with_operands((self._call.args, self._call.kwargs), leaves)))
        grad_outputs = {
            place: self._grad_output(each, place) for place, each in enumerate(outputs) if _takes_gradient(each)
        }
        roots = [(outputs[place], grad) for place, grad in grad_outputs.items() if outputs[place].requires_grad]
        found, refused, crash = [], False, None
        try:
            found = _gradients(roots, [leaves[at] for at in wanted])
        except NotImplementedError:  # the program may never ask for it, and is told if it does
            refused = True
        except (Exception, SystemExit) as error:
            crash = one_line(error)
        own = [Piece.of(each) for each in grad_outputs.values()], [Piece.of(each) for each in found], refused, crash
        return self._judged(own, partial(self._judge_backward, wanted, list(grad_outputs)))

    def _judged(self, own: Any, judge: Callable[..., Verdict]) -> Verdict:
        everyone, verdict = gather_to_judge(self._call, own), None
        if everyone is not None:
            try:
                with torch.no_grad(), torch.device("cpu"):
                    verdict = judge(*zip(*everyone))
            except NoGolden as why:
                verdict = str(why)
        return broadcast_from_judge(self._call, verdict)

    def _gathered(self, by_rank: Sequence[Sequence[Piece]]) -> list[Gathered]:
        return [Gathered(self._call.mesh, pieces) for pieces in zip(*by_rank)]

    def _judge_forward(self, names: Sequence[str], before: Any, changed: Any, after: Any) -> Verdict:
        if fault := different_operators(names):
            return fault
        self._inputs, outputs = self._gathered(before), self._gathered(after)
        for position, tensor in enumerate(self._inputs):
            name = self._golden.operand_name(position)
            unread = position == 0 and self._golden.ignores_first
            if why := tensor.inconsistency() or (None if unread else self._disagreement(tensor)):
                fix = "make it alike on those ranks, or give it the placements that it has"
                return self._fault("wrong-layout", f"{name} is not what its placements say", tensor, why, fix=fix)
            if any(own[position] for own in changed) and not self._call.in_place:
                return self._fault("input-modified", f"it changes {name}", tensor, "the operator is not in-place")
        if self._autocast and len({each.dtype for each in (*self._inputs, *outputs) if is_number(each.dtype)}) > 1:
            self._in_own_dtypes = False  # it may have chosen dtypes that the golden would not
        own_result = outputs[0].whole() if self._call.name == "dropout" and not outputs[0].inconsistency() else None
        narrow = self._inputs[self._golden.narrow_operands]
        function = partial(self._golden.outputs, result=own_result)
        reference = Reference(function, self._inputs, self._slack, self._in_own_dtypes, narrow)
        if fault := wrong_count(len(outputs), reference):
            return fault
        labels = ["the output"] if len(outputs) == 1 else [f"output {place}" for place in range(len(outputs))]
        fusion, input_dtypes = self._golden.fusion, [each.dtype for each in self._inputs]
        dtypes = fusion.output_dtypes(input_dtypes, self._call.kwargs) if fusion else ()
        may_be_nan = self._golden.ignores_first or names[0] in UNINITIALISED
        verdict = self._compare(reference, outputs, labels, dtypes)
        return verdict or (ALL_NAN if reference.is_all_nan and not may_be_nan else None)

    def _judge_backward(
        self, wanted: list[int], differentiated: list[int], grad_outputs: Any, found: Any, refused: Any, crashes: Any
    ) -> Verdict:
        if any(refused) and not any(crashes):
            return REFUSED
        count = len(self._inputs)

        def golden(tensors: Sequence[Tensor]) -> list[Tensor]:
            leaves = [tensors[at].requires_grad_() for at in wanted]
            with torch.enable_grad():
                outputs = self._golden.outputs(tensors[:count])
                pairs = [
                    (outputs[at], grad)
                    for at, grad in zip(differentiated, tensors[count:])
                    if outputs[at].requires_grad
                ]
            try:
                return _gradients(pairs, leaves)
            except RuntimeError as error:
                raise NoGolden(NO_GRADIENT if any(crashes) else "a gradient that the golden refuses") from error

        inputs = [*self._inputs, *self._gathered(grad_outputs)]
        intermediates = inputs[count:] + inputs[self._golden.narrow_operands]
        reference = Reference(golden, inputs, self._slack * _GRADIENT_SLACK, self._in_own_dtypes, intermediates)
        # Where one device has no gradient either, asking for it raises NoGolden.
        if (crash := next(filter(None, crashes), None)) and reference.outputs:
            why = f"on rank {crashes.index(crash)} of the mesh, {crash}"
            return self._fault("crash", "its backward crashes, and one device's does not", inputs[count], why)
        labels = [f"the gradient of {self._golden.operand_name(at)}" for at in wanted]
        return self._compare(reference, self._gathered(found), labels)

    def _compare(
        self,
        reference: Reference,
        actual: Sequence[Gathered],
        labels: Sequence[str],
        dtypes: Sequence[torch.dtype] = (),
    ) -> Verdict:
        for position, (tensor, wanted, label) in enumerate(zip(actual, reference.outputs, labels)):
            dtype = dtypes[position] if position < len(dtypes) else None
            why = tensor.inconsistency() or reference.wrong_form(position, tensor, dtype)
            if why is None and self._call.name not in UNINITIALISED:
                why = self._disagreement(tensor)
                why = why or (None if self._golden.is_random else reference.wrong_values(position, tensor))
            if why is None:
                continue
            if (true := _true_layout(tensor, wanted)) is not None:
                true_layout = self._placements(true)
                return self._fault("wrong-layout", f"{label} has the wrong layout", tensor, why, true=true_layout)
            return self._fault("mismatch", f"{label} differs from one device's", tensor, why)
        return None

    def _disagreement(self, tensor: Gathered) -> str | None:
        for pair in tensor.unequal_replicas():
            first, other = (torch.from_numpy(tensor.arrays[place]) for place in pair)
            if not replicas_agree(first, other, tensor.dtype, self._slack):
                return f"ranks {pair[0]} and {pair[1]} of the mesh are claimed to be replicas, but they differ"
        return None

    def _grad_output(self, output: Tensor, place: int) -> Tensor:
        held = observe(output)
        assert held.layout is not None
        whole = Values(place).of_dtype(held.shape, torch.float32)
        local = whole[blocks(self._call.mesh, held.layout.dims, held.shape)[self._call.place]]
        layout = Layout(held.layout.dims, (None,) * self._call.mesh.ndim)
        return self._call.distribute(local.to(held.local).contiguous(), layout, held.shape)

    def _fault(self, kind: str, title: str, tensor: Gathered, why: str, **more: str) -> Fault:
        mesh = ", ".join(f"{name}={size}" for name, size in zip(self._call.axis_names, self._call.mesh.shape))
        operands = ", ".join(
            f"{self._golden.operand_name(place)} {self._described(each)}" for place, each in enumerate(self._inputs)
        )
        details = {"call": f"{operands} on mesh ({mesh})", "claimed": self._described(tensor), "found": why, **more}
        return Fault(kind, "layout" if kind == "wrong-layout" else None, title, details)

    def _described(self, tensor: Gathered) -> str:
        placements = "plain" if tensor.pieces[0].layout is None else self._placements(tensor.layout)
        return f"{tensor.shape} {str(tensor.dtype).removeprefix('torch.')} {placements}"

    def _placements(self, layout: Layout) -> str:
        return layout.described(self._call.mesh).partition(" with ")[0]  # the rest uses the verifier's axis names


def different_operators(names: Sequence[str]) -> Fault | None:
    if len(set(names)) == 1:
        return None
    return Fault("mismatch", None, "the ranks call different operators", {"calls": ", ".join(names)})


def wrong_count(count: int, reference: Reference) -> Fault | None:
    if count == len(reference.outputs):
        return None
    counts = f"{count} tensors, and on one device {len(reference.outputs)}"
    return Fault("mismatch", None, "it returns the wrong number of outputs", {"returns": counts})


def _takes_gradient(output: Tensor) -> bool:
    return is_distributed(output) and is_number(output.dtype)


def _gradients(roots: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]) -> list[Tensor]:
    """From outputs and their gradients. A leaf that they do not reach gets zeros."""
    outputs, grad_outputs = [output for output, _ in roots], [grad for _, grad in roots]
    found = torch.autograd.grad(outputs, leaves, grad_outputs, allow_unused=True) if roots else [None] * len(leaves)
    return [torch.zeros_like(leaf) if each is None else each for leaf, each in zip(leaves, found)]


def _true_layout(tensor: Gathered, wanted: Tensor) -> Layout | None:
    """Another layout under which the ranks do hold one device's result."""
    if any(len(each.local_shape) != wanted.ndim for each in tensor.pieces):
        return None
    if tensor.dtype.is_floating_point and not is_number(tensor.dtype):
        return None
    sharded = ShardedResult(tensor.mesh, tensor.arrays, widened(wanted).numpy(), tensor.dtype, exact=False)
    if not tensor.inconsistency() and not sharded.against(tensor.layout):
        return None
    found = next(sharded.true_layouts(), None)
    return None if found == tensor.layout else found
