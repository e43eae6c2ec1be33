"""Findings where only the result can be judged: what a failure is called, and how it is explained.

The layer chose the strategy, so the cause is not a wrong claim, but what the inputs must have for it to go wrong.
"""

from ...numerics.geometry import Layout, local_shapes
from ...specs import OpSpec, moves
from .case import Case
from .causes import CACHE, Cause
from .explain import claim_and_truth
from .verdict import Failure

#: For each outcome: the finding's kind and title.
_TITLES = {
    "result": ("wrong-layout", "the result is wrong"),
    "crash": ("crash", "the call crashes"),
    "hang": ("hang", "ranks wait for each other for ever"),
    "gradient": ("wrong-layout", "a gradient is wrong"),
    "backward": ("crash", "it crashes when gradients are needed"),
    "input": ("input-modified", "the call changes its input"),
    "written": ("wrong-layout", "an input is not left as one device leaves it"),
    "ranks": ("wrong-layout", "some ranks refuse and others do not"),
    "repeat": ("wrong-layout", "the same call gives another answer the second time, through the cache"),
}
_NEEDS = {
    "partial": "a Partial input",
    "empty": "an empty shard",
    "uneven": "uneven shards",
    "strided": "a joint sharding out of mesh order",
    "axes": "several mesh axes",
    "plain": "a plain tensor",
}
_FIXES = {
    "partial": "let a Partial through only where the operator commutes with its reduction, for these arguments",
    "empty": "make the local kernel right for an empty shard, or replicate that dimension first",
    "uneven": "weigh each shard by its size, or offer the strategy only for sizes that the axis divides",
    "repeat": "do not change a spec that propagation returned, or keep state between calls: both are cached",
}
CACHE_FIX = (
    "the cache key must hold every argument that the rule reads, and nothing may change a cached spec. "
    "register_sharding keys only the tensors, the positional arguments from the first int on, and int keywords"
)


def coarse_cause(failure: Failure, truth: Layout | None = None) -> Cause:
    """Coarse on purpose: whether some odd layout happens to fit a wrong result depends on the values."""
    if failure.stage == "repeat":
        return CACHE
    if failure.stage == "gradient":
        return Cause("backward" if failure.symptom == "error" else "gradient")
    if failure.symptom == "hang":
        return Cause("hang")
    return Cause(
        {"output": "result", "claim": "result", "kernel": "crash", "rule": "crash"}.get(failure.stage, failure.stage)
    )


def needs(case: Case, spec: OpSpec) -> tuple[str, ...]:
    """Of a shrunk case, these are the features without which it passes."""
    pairs = [(layout, shape) for layout, shape in zip(case.combination.layouts, case.shapes(spec)) if layout]
    empty = any(0 in piece for own, shape in pairs if all(shape) for piece in local_shapes(case.mesh, own.dims, shape))
    has = {
        "partial": case.has_partial_input(),
        "empty": empty,
        "uneven": case.is_uneven(spec) and not empty,
        "strided": any(list(axes) != sorted(axes) for layout, _ in pairs for axes in layout.dims),
        "plain": None in case.combination.layouts,
    }
    has["axes"] = case.mesh.ndim > 1 and not has["strided"]
    return tuple(name for name in _NEEDS if has[name])


def explain(
    spec: OpSpec, case: Case, failure: Failure, truth: Layout | None, added: tuple[str, ...], features: tuple[str, ...]
) -> tuple[str, str, dict[str, str]]:
    """The finding's kind, title and details."""
    outcome = coarse_cause(failure).stage
    kind, title = _TITLES[outcome]
    if features and outcome != "repeat":
        title += f", with {' and '.join(_NEEDS[name] for name in features)}"
    details = {"case": case.described(spec)}
    if added:
        details["added"] = ", ".join(added)
    details |= claim_and_truth(case, failure, truth)
    if spec.family != moves.FAMILY:
        fixes = [_FIXES[name] for name in (outcome, *features) if name in _FIXES]
        if truth is not None and outcome == "result" and not added:
            fixes.insert(0, f"for these inputs, the strategy's output is {truth.described(case.mesh)}")
        if failure.stage == "rule":
            fixes.insert(0, f"correct {failure.place or 'the rule'}: it raised before any strategy was chosen")
        details["fix"] = fixes[0] if fixes else "drop the strategy that these inputs were given, or correct it"
    return kind, title, details
