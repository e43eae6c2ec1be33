"""One call on trial: its outputs, and then its gradients. Every rank of the mesh takes part, and one judges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hosts.live import LiveCall, is_distributed, observe
from ...numerics.geometry import Layout, blocks
from ...results.errors import one_line
from ..layouts.judge import ShardedResult
from .meaning import UNINITIALISED, Meaning, NoGolden, tensors_in, with_tensors
from .pieces import Piece, Spread, announced, collected, is_number, widened
from .rounding import Reference, replicas_agree

#: Backward is several operators deep, each of which rounds.
_GRADIENT_SLACK = 2


class Fault(NamedTuple):
    kind: str
    blame: str | None
    title: str
    details: dict[str, str]


#: Reasons for which a call is not judged, and need not be: there is nothing to hold it to. Any other leaves a hole.
RANDOM, REFUSED = "the gradient of a random operator", "a gradient that the operator refuses"
NO_GRADIENT, OPAQUE = "a gradient that one device does not have either", "the vendor's order of rows is opaque"
#: A hole only if no call of the operator gives anything else.
ALL_NAN = "its result is NaN throughout, as one device's is"
NOT_OWED = (RANDOM, REFUSED, NO_GRADIENT, OPAQUE, ALL_NAN)

#: A fault; or why the call could not be judged; or None for a pass.
Verdict = Fault | str | None


class Trial:
    def __init__(self, call: LiveCall, meaning: Meaning, slack: float) -> None:
        self._call, self._meaning, self._slack = call, meaning, slack
        self._operands = tensors_in((call.args, call.kwargs))
        self._before = [Piece.of(each) for each in self._operands]
        self._inputs: list[Spread] = []  # on the rank that judges
        # torch's half-precision CPU matmul is very slow.
        halves = any(each.dtype in (torch.float16, torch.bfloat16) for each in self._before)
        self._autocast = torch.is_autocast_enabled(self._operands[0].device.type)
        self._native = not (meaning.is_quantised or (halves and meaning.is_product))

    def forward(self, result: Any) -> Verdict:
        changed = [Piece.of(each).data != before.data for each, before in zip(self._operands, self._before)]
        own = self._call.name, self._before, changed, [Piece.of(each) for each in tensors_in(result)]
        return self._judged(own, self._judge_forward)

    def has_gradient(self, result: Any) -> bool:
        """By its inputs: an output that has lost its history is a fault too."""
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in self._operands)
        return tracked and any(map(_takes_gradient, tensors_in(result)))

    def backward(self) -> Verdict:
        """The call is made again, on leaves of its own: the program's graph and gradients stay as they are."""
        if announced(self._call, self._meaning.drew) or (
            self._call.name == "dropout" and self._call.kwargs.get("training", True)
        ):
            return RANDOM
        # Activation checkpointing must not count what these extra calls save.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self._differentiate()

    def _differentiate(self) -> Verdict:
        wanted = [place for place, each in enumerate(self._operands) if each.requires_grad]
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in self._operands]
        outputs = tensors_in(self._call.run(*with_tensors((self._call.args, self._call.kwargs), leaves)))
        seeds = {place: self._seed(each, place) for place, each in enumerate(outputs) if _takes_gradient(each)}
        roots = [(outputs[place], seed) for place, seed in seeds.items() if outputs[place].requires_grad]
        found, refused, crash = [], False, None
        try:
            found = _gradients(roots, [leaves[at] for at in wanted])
        except NotImplementedError:  # the program may never ask for it, and is told if it does
            refused = True
        except (Exception, SystemExit) as error:
            crash = one_line(error)
        own = [Piece.of(each) for each in seeds.values()], [Piece.of(each) for each in found], refused, crash
        return self._judged(own, partial(self._judge_backward, wanted, list(seeds)))

    def _judged(self, own: Any, judge: Callable[..., Verdict]) -> Verdict:
        everyone, verdict = collected(self._call, own), None
        if everyone is not None:
            try:
                with torch.no_grad(), torch.device("cpu"):
                    verdict = judge(*zip(*everyone))
            except NoGolden as why:
                verdict = str(why)
        return announced(self._call, verdict)

    def _spreads(self, by_rank: Sequence[Sequence[Piece]]) -> list[Spread]:
        return [Spread(self._call.mesh, pieces) for pieces in zip(*by_rank)]

    def _judge_forward(self, names: Sequence[str], before: Any, changed: Any, after: Any) -> Verdict:
        if len(set(names)) > 1:
            return Fault("mismatch", None, "the ranks call different operators", {"calls": ", ".join(names)})
        self._inputs, outputs = self._spreads(before), self._spreads(after)
        for position, spread in enumerate(self._inputs):
            name = self._meaning.operand_name(position)
            unread = position == 0 and self._meaning.ignores_first
            if why := spread.misfit() or (None if unread else self._disagreement(spread)):
                fix = "make it alike on those ranks, or give it the placements that it has"
                return self._fault("wrong-layout", f"{name} is not what its placements say", spread, why, fix=fix)
            if any(own[position] for own in changed) and not self._call.in_place:
                return self._fault("input-modified", f"it changes {name}", spread, "the operator is not in-place")
        if self._autocast and len({each.dtype for each in (*self._inputs, *outputs) if is_number(each.dtype)}) > 1:
            self._native = False  # it may have chosen dtypes that the golden would not
        own_result = outputs[0].whole() if self._call.name == "dropout" and not outputs[0].misfit() else None
        golden = partial(self._meaning.outputs, result=own_result)
        reference = Reference(
            golden, self._inputs, self._slack, self._native, self._inputs[self._meaning.narrow_operands]
        )
        if len(reference.outputs) != len(outputs):
            counts = f"{len(outputs)} tensors, and on one device {len(reference.outputs)}"
            return Fault("mismatch", None, "it returns the wrong number of outputs", {"returns": counts})
        labels = ["the output"] if len(outputs) == 1 else [f"output {place}" for place in range(len(outputs))]
        if self._meaning.fusion:
            dtypes = self._meaning.fusion.output_dtypes([each.dtype for each in self._inputs], self._call.kwargs)
            for spread, dtype, label in zip(outputs, dtypes, labels):
                if spread.dtype != dtype and all(spread.shape):
                    why = f"on one device its dtype is {dtype}"
                    return self._fault("mismatch", f"{label} differs from one device's", spread, why)
        is_designed = self._meaning.ignores_first or names[0] in UNINITIALISED
        return self._compare(reference, outputs, labels) or (None if is_designed else nothing_but_nan(reference))

    def _judge_backward(
        self, wanted: list[int], seeded: list[int], seeds: Any, found: Any, refused: Any, crashes: Any
    ) -> Verdict:
        if any(refused) and not any(crashes):
            return REFUSED
        count = len(self._inputs)

        def golden(tensors: Sequence[Tensor]) -> list[Tensor]:
            leaves = [tensors[at].requires_grad_() for at in wanted]
            with torch.enable_grad():
                outputs = self._meaning.outputs(tensors[:count])
                pairs = [(outputs[at], seed) for at, seed in zip(seeded, tensors[count:]) if outputs[at].requires_grad]
            try:
                return _gradients(pairs, leaves)
            except RuntimeError as error:
                raise NoGolden(NO_GRADIENT if any(crashes) else "a gradient that the golden refuses") from error

        inputs = [*self._inputs, *self._spreads(seeds)]
        via = inputs[count:] + inputs[self._meaning.narrow_operands]
        reference = Reference(golden, inputs, self._slack * _GRADIENT_SLACK, self._native, via)
        # Where one device has no gradient either, asking for it raises NoGolden.
        if (crash := next(filter(None, crashes), None)) and reference.outputs:
            why = f"on rank {crashes.index(crash)} of the mesh, {crash}"
            return self._fault("crash", "its backward crashes, and one device's does not", inputs[count], why)
        labels = [f"the gradient of {self._meaning.operand_name(at)}" for at in wanted]
        return self._compare(reference, self._spreads(found), labels)

    def _compare(self, reference: Reference, actual: Sequence[Spread], labels: Sequence[str]) -> Verdict:
        for position, (spread, wanted, label) in enumerate(zip(actual, reference.outputs, labels)):
            why = spread.misfit()
            if why is None and spread.shape != tuple(wanted.shape):
                why = f"on one device its shape is {tuple(wanted.shape)}"
            if why is None and self._native and spread.dtype != wanted.dtype:
                why = f"on one device its dtype is {wanted.dtype}"
            if why is None and self._call.name not in UNINITIALISED:
                why = self._disagreement(spread) or (
                    None if self._meaning.drew else reference.mismatch(position, spread)
                )
            if why is None:
                continue
            if (true := _true_layout(spread, wanted)) is not None:
                true_layout = self._placements(true)
                return self._fault("wrong-layout", f"{label} has the wrong layout", spread, why, true=true_layout)
            return self._fault("mismatch", f"{label} differs from one device's", spread, why)
        return None

    def _disagreement(self, spread: Spread) -> str | None:
        for pair in spread.unequal_replicas():
            first, other = (torch.from_numpy(spread.arrays[place]) for place in pair)
            if not replicas_agree(first, other, spread.dtype, self._slack):
                return f"ranks {pair[0]} and {pair[1]} of the mesh are claimed to be replicas, but they differ"
        return None

    def _seed(self, output: Tensor, place: int) -> Tensor:
        held = observe(output)
        assert held.layout is not None
        whole = torch.randn(held.shape, generator=torch.Generator().manual_seed(place), device="cpu")
        local = whole[blocks(self._call.mesh, held.layout.dims, held.shape)[self._call.place]]
        layout = Layout(held.layout.dims, (None,) * self._call.mesh.ndim)
        return self._call.distribute(local.to(held.local).contiguous(), layout, held.shape)

    def _fault(self, kind: str, title: str, spread: Spread, why: str, **more: str) -> Fault:
        mesh = ", ".join(f"{name}={size}" for name, size in zip(self._call.axis_names, self._call.mesh.shape))
        operands = ", ".join(
            f"{self._meaning.operand_name(place)} {self._described(each)}" for place, each in enumerate(self._inputs)
        )
        details = {"call": f"{operands} on mesh ({mesh})", "claimed": self._described(spread), "found": why, **more}
        return Fault(kind, "layout" if kind == "wrong-layout" else None, title, details)

    def _described(self, spread: Spread) -> str:
        placements = "plain" if spread.pieces[0].layout is None else self._placements(spread.layout)
        return f"{spread.shape} {str(spread.dtype).removeprefix('torch.')} {placements}"

    def _placements(self, layout: Layout) -> str:
        return layout.described(self._call.mesh).partition(" with ")[0]  # the rest uses the verifier's axis names


def nothing_but_nan(reference: Reference) -> str | None:
    sized = [widened(each) for each in reference.outputs if each.numel()]
    return ALL_NAN if sized and all(each.isnan().all() for each in sized) else None


def _takes_gradient(output: Tensor) -> bool:
    return is_distributed(output) and is_number(output.dtype)


def _gradients(roots: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]) -> list[Tensor]:
    """From outputs and their seeds. A leaf that they do not reach gets zeros."""
    outputs, seeds = [output for output, _ in roots], [seed for _, seed in roots]
    found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if roots else [None] * len(leaves)
    return [torch.zeros_like(leaf) if each is None else each for leaf, each in zip(leaves, found)]


def _true_layout(spread: Spread, wanted: Tensor) -> Layout | None:
    """Another layout under which the ranks do hold one device's result."""
    if any(len(each.local_shape) != wanted.ndim for each in spread.pieces):
        return None
    evidence = ShardedResult(spread.mesh, spread.arrays, widened(wanted).numpy(), spread.dtype, exact=False)
    if spread.dtype.is_floating_point and not is_number(spread.dtype):
        return None
    found = next(evidence.true_layouts(), None)
    return None if found == spread.layout or (not spread.misfit() and not evidence.against(spread.layout)) else found
