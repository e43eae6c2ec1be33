"""Explains one failing case: what was claimed, what is true, who holds what, and the likely fix."""

from math import prod
from typing import Any

import numpy as np
import torch

from ...numerics.geometry import Block, Layout, blocks, coordinates, local_shapes
from ...specs import OpSpec
from .case import Case
from .causes import UNCOMPUTABLE, Cause
from .judge import ShardedResult
from .problems import Problem, as_array, flatten
from .verdict import Failure

_PICTURE_RANKS, _FIGURE_RANKS = 8, 64

#: For each cause: the finding's kind, its title, and the likely fix.
_EXPLANATIONS = {
    Cause("output", "order"): (
        "wrong-layout",
        "the joint sharding is in the wrong order",
        "list the axes major first: an axis that splits what a rank already holds is the minor one",
    ),
    Cause("output", "partial"): ("wrong-layout", "the output's Partial status is wrong", ""),
    Cause("output", "shard"): ("wrong-layout", "the output's sharding is wrong", ""),
    Cause("output", "plain"): ("wrong-layout", "a plain tensor is returned where ranks differ", ""),
    Cause("output", "ndim"): (
        "wrong-layout",
        "an output's layout has the wrong number of dimensions",
        "give tensor_map one entry for each dimension of that output",
    ),
    Cause("output", "shape"): (
        "wrong-layout",
        "the output's global shape is wrong",
        "state the global shape with Layout.set_tensor_meta, or refuse uneven shards",
    ),
    Cause("output", "dtype"): ("wrong-layout", "the output's dtype is wrong", "keep the dtype in the local kernel"),
    Cause("output", "draws"): (
        "wrong-layout",
        "the random operator's result does not fit its layout",
        "draw the same numbers on replicas, on the pieces of a Partial, and on shards that share a draw on one device, "
        "whatever seed each rank gave torch",
    ),
    Cause("output", "count"): ("wrong-layout", "the number of outputs is wrong", "return every output"),
    Cause("output", "ranks"): (
        "wrong-layout",
        "the ranks claim different layouts",
        "decide the layout from the input layouts and global shapes, never from the rank or a local shape",
    ),
    UNCOMPUTABLE: ("wrong-layout", "the rule accepts inputs for which no output layout is right", ""),
    Cause("claim"): (
        "wrong-layout",
        "the rule returns something that is no layout",
        "refuse these inputs with a ValueError, or use each mesh axis at most once",
    ),
    Cause("repeat"): (
        "wrong-layout",
        "the same call gives another answer the second time",
        "do not change the layouts that infer_layout returned, or keep state between calls: they are cached",
    ),
    Cause("gradient"): (
        "wrong-layout",
        "a gradient is wrong",
        "check that the local kernel passes on every argument that affects backward, detaches nothing, "
        "and communicates only through hyper_parallel.collectives",
    ),
    Cause("input"): ("input-modified", "the call changes its input", "copy a layout or a tensor before changing it"),
    Cause("written"): (
        "wrong-layout",
        "an input is not left as one device leaves it",
        "refuse inputs on which a rank's write is not its part of the whole's; in a rule's string, add writes(N)",
    ),
    Cause("ranks"): (
        "wrong-layout",
        "some ranks refuse and others do not",
        "decide from the layouts and global shapes, which every rank shares, never from a local shape",
    ),
    Cause("hang"): ("hang", "ranks wait for each other for ever", "make every rank take the same branch"),
    Cause("rule"): ("crash", "the rule crashes", "handle these inputs, or refuse them with a ValueError"),
}


def explain(
    spec: OpSpec, case: Case, problem: Problem, failure: Failure, cause: Cause, truth: Layout | None
) -> tuple[str, str, dict[str, str]]:
    """The finding's kind, title and details."""
    kind, title, fix = _EXPLANATIONS.get(cause) or _EXPLANATIONS[Cause(cause.stage)]
    details = {"case": case.described(spec), **claim_and_truth(case, failure, truth)}
    if truth is not None:
        if cause.stage == "output":
            fix = f"return {truth.described(case.mesh)}, which is {_as_code(truth, case)}" + (f"; {fix}" if fix else "")
    elif cause == UNCOMPUTABLE:
        if failure.stage == "kernel":
            kind, title = "crash", "the rule accepts inputs on which the local kernel fails"
        else:
            details["true"] += ", and no layout describes what the ranks hold"
        fix = _fix_without_layout(spec, case, problem, failure)
    if spec.in_place and cause.stage in ("output", "gradient") and _writes_to_a_replica(case):
        fix = "refuse a target that is plain, or whole where an input is split; in a rule's string, add writes(0)"
    details["fix"] = fix
    return "hang" if failure.symptom == "hang" else kind, title, details


def _writes_to_a_replica(case: Case) -> bool:
    axes = range(case.mesh.ndim)
    target, *others = [
        {axis for axis in axes if own and own.role(axis) is not None} for own in case.combination.layouts
    ]
    return case.combination.layouts[0] is None or any(each - target for each in others)


def claim_and_truth(case: Case, failure: Failure, truth: Layout | None) -> dict[str, str]:
    true = failure.text + (f" ({failure.place})" if failure.place else "")
    if (claim := failure.claim) is None:
        return {"true": f"{failure.subject}: {true}" if failure.subject else true}
    if truth is not None and failure.symptom == "values":
        true = f"it is {truth.described(case.mesh)}; {true}"
    claimed = claim.layout.described(case.mesh) if claim.layout else "a plain tensor"
    details = {"claimed": f"{failure.subject} is {claimed}, of global shape {claim.shape}", "true": true}
    if failure.sharded is not None and failure.symptom == "values":
        details["error"] = _largest_error(failure.sharded, claim.layout)
    return details


def _largest_error(sharded: ShardedResult, claim: Layout | None) -> str:
    layout = claim or Layout.whole(sharded.expected.ndim, sharded.mesh)
    if (found := sharded.largest_error(layout)) is None:
        wanted = local_shapes(sharded.mesh, layout.dims, sharded.expected.shape)
        got, due = next((pair for pair in zip(sharded.shapes, wanted) if pair[0] != pair[1]), ((), ()))
        return f"got a part of shape {got}, expected {due}"
    place, got, due = found
    text = f"got {got!r}, expected {due!r}" + f" at {list(place)}" * bool(place)
    text += f"; the largest error is {abs(got - due):.3g}"
    # Much that is wrong is within the rounding of bf16, so that is suggested only of a kernel that narrows.
    dtypes = (torch.float32, torch.bfloat16)[: 1 + (sharded.lowest_precision != torch.float64)]
    dtype = next((each for each in dtypes if sharded.is_rounding(layout, each)), None)
    return text + f", which rounding to {str(dtype).removeprefix('torch.')} would explain" * bool(dtype)


def figure_of(failure: Failure, truth: Layout | None) -> dict[str, Any] | None:
    """Who holds what."""
    claim, sharded = failure.claim, failure.sharded
    if not (sharded and claim and failure.symptom == "values"):
        return None
    mesh = sharded.mesh
    claimed = claim.layout or Layout.whole(sharded.expected.ndim, mesh)
    ranks = [
        {
            "rank": rank,
            "coordinates": list(map(int, coordinate)),
            "claimed": _part(sharded, claimed, rank),
            "holds": _part(sharded, truth, rank) if truth else _located(sharded, rank),
        }
        for rank, coordinate in enumerate(coordinates(mesh)[:_FIGURE_RANKS])
    ]
    return {"type": "mesh", "axes": list(mesh.names), "shape": list(mesh.shape), "ranks": ranks}


def _as_code(layout: Layout, case: Case) -> str:
    numbers = [[case.mesh.ndim - 1 - axis for axis in axes] or [-1] for axes in layout.dims]
    tensor_map = tuple(entry[0] if len(entry) == 1 else tuple(entry) for entry in numbers)
    return f"tensor_map {tensor_map} and partial {list(layout.partial)}"


def _fix_without_layout(spec: OpSpec, case: Case, problem: Problem, failure: Failure) -> str:
    refuse = "refuse these inputs with a ValueError"
    _, group, layouts = case.combination
    sharded, claim = failure.sharded, failure.claim and failure.claim.layout
    actual = sharded.assembled(claim) if sharded and claim else None
    if sharded and claim and actual is not None and sharded.dtype.is_floating_point:
        if _repeats_a_term(case, problem, sharded, claim, actual):
            return (
                "a replicated term is added on every rank of a Partial axis, and so counts once for each: "
                f"add it on one rank only in get_expand_impl, or {refuse}"
            )
        with np.errstate(all="ignore"):
            ratios = (actual / sharded.expected)[sharded.expected != 0]
        if ratios.size > 1 and np.allclose(ratios, ratios[0]) and not np.isclose(ratios[0], 1):
            return f"every value is {ratios[0]:.4g} times the true one: check which sums are taken, or {refuse}"
    for position, layout in enumerate(layouts):
        fixed = spec.calls[case.combination.sample].tensors[position].dims
        if layout and any(dim == 1 and axes for dim, axes in zip(fixed, layout.dims)):
            return f"{spec.operand_name(position)} shards a dimension of length 1, which only one rank has: {refuse}"
    if case.is_uneven(spec):
        return f"the shards are uneven: use the global shape, as in weighting each shard by its size, or {refuse}"
    if case.has_partial_input():
        return f"the operator does not commute with the inputs' pending reduction: {refuse}"
    if group is not None and spec.fusion and spec.fusion.inputs:
        dim, name = spec.fusion.inputs[0], spec.samples[0].tensors[0].dims[spec.fusion.inputs[0]]
        axes = layouts[0].dims[dim] if layouts[0] else ()
        if group not in axes or (not spec.fusion.reduces and axes[-1] != group):
            which = "an axis" if spec.fusion.reduces else "the innermost axis"
            return f"the group {case.mesh.names[group]!r} is not {which} that shards {name}: {refuse}"
    joint = {axes for layout in layouts if layout for axes in layout.dims if len(axes) > 1}
    if len(joint) > len({frozenset(axes) for axes in joint}):
        return f"the inputs are jointly sharded in different orders: compare the orders too, and {refuse}"
    if sharded and sharded.dtype == torch.int64:
        return f"an index into a rank's shard is not an index into the whole tensor: {refuse}"
    return f"{refuse}, or give the rule a local kernel that is right for them"


def _repeats_a_term(case: Case, problem: Problem, sharded: ShardedResult, claim: Layout, actual: np.ndarray) -> bool:
    """With the split inputs at zero, the golden gives the replicated term. Is the error a multiple of it?"""
    summed = tuple(axis for axis, kind in enumerate(claim.partial) if kind == "sum")
    tensors = [
        torch.tensor(whole.array) * (layout is None or all(layout.role(axis) is None for axis in summed))
        for whole, layout in zip(problem.inputs, case.combination.layouts)
    ]
    try:
        args, kwargs = problem.sample.bind(tensors)
        term = as_array(flatten(problem.spec.golden(*args, **kwargs))[0])
    except Exception:  # zeros are outside its domain, so it is not affine either
        return False
    extra = case.mesh.ranks_along(summed) - 1
    return bool(
        extra and term.shape == actual.shape and term.any() and np.allclose(actual - sharded.expected, extra * term)
    )


def picture_of(figure: dict[str, Any] | None) -> str:
    """The figure as lines of text."""
    if figure is None:
        return ""
    rows = [("rank", f"({', '.join(figure['axes'])})", "is claimed to hold", "holds")]
    for own in figure["ranks"][:_PICTURE_RANKS]:
        rows.append((str(own["rank"]), f"({', '.join(map(str, own['coordinates']))})", own["claimed"], own["holds"]))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    others = prod(figure["shape"]) - _PICTURE_RANKS
    return "\n".join(lines + [f"... and {others} more"] * (others > 0))


def _part(sharded: ShardedResult, layout: Layout, rank: int) -> str:
    block = _written(blocks(sharded.mesh, layout.dims, sharded.expected.shape)[rank])
    kinds = " then ".join(dict.fromkeys(kind for kind in layout.partial if kind))
    return f"a piece of the {kinds} for {block}" if kinds else block


def _written(block: Block) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in block) + "]" if block else "the value"


def _located(sharded: ShardedResult, rank: int) -> str:
    """Where a rank's rows come from, if they are whole rows of the true result."""
    piece, expected = sharded.pieces[rank], sharded.expected
    if piece.ndim == 0 == expected.ndim:
        return f"{piece.item():.6g}, where the value is {expected.item():.6g}"
    if piece.shape[1:] == expected.shape[1:] and piece.ndim == expected.ndim and piece.size > 0 and len(piece) <= 16:
        sources = [[n for n, row in enumerate(expected) if sharded.equal(own, row)] for own in piece]
        if all(len(found) == 1 for found in sources):
            return "rows " + ", ".join(str(found[0]) for found in sources)
    return f"other values, of shape {piece.shape}"
