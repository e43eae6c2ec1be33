"""Judges one step. What leaves the model decides, and the tensors in between say where an error began."""

from collections.abc import Iterator, Sequence
from math import isclose
from typing import NamedTuple

from ...results.wording import counted, listed
from .comparison import Comparison
from .records import GRADIENT, INPUT, OUTPUT, OUTPUT_GRADIENT, RANDOM, UPDATED, WEIGHT, Key, Place
from .relations import missing_reduction, relation

_SAME_BATCH = "give both runs the same global batch: draw it whole and slice it, or use --reference-args"
_ALIKE = "build the same modules in both runs, or write the one-rank model so and give it as --reference"


class Wrong(NamedTuple):
    title: str
    #: The module or the parameter.
    subject: str
    details: dict[str, str]
    #: All of the step that is wrong. A known finding excuses no other set.
    tensors: Sequence[str]


class NotComparable(NamedTuple):
    reason: str
    fix: str
    detail: str = ""


def judge(both: Comparison, is_first: bool) -> Wrong | NotComparable | None:
    if obstacle := next(_obstacles(both, is_first), None):
        return obstacle
    weights, results, gradients, updated = (
        [key for key in keys if both.layout(key) is None]
        for keys in (both.keys(WEIGHT), both.results, both.keys(GRADIENT), both.keys(UPDATED))
    )
    if both.true.is_last and not updated and _was_trained(both):  # by hand, perhaps from a reduced copy of .grad
        gradients = []
    names = [f"{key.kind} {key.name}" for key in (*weights, *results, *gradients, *updated)]
    if weights:
        return _of_value(both, weights[0], "after the last step", names)
    unreduced = None if both.keys(GRADIENT) else _never_reduced(both, both.results, None)
    if not (results or gradients or updated or unreduced):
        return None
    if results or gradients:
        outputs = both.keys(OUTPUT)
        odd = [key for key in outputs if both.layout(key) is None and both.whole(key).size > 1] if results else []
        first = min(odd or results, key=lambda key: both.record(key).time, default=None)
        if cause := _other_data(both, first, gradients):
            return cause
        unreduced = _never_reduced(both, outputs, first)
        if first and not unreduced:
            details = {**_module(both, first), "true": relation(both, first)}
            return Wrong("no layout explains a module's output", _place(both, first).label, details, names)
    if unreduced and (layout := both.layout(unreduced)):
        details = {**_module(both, unreduced), "true": missing_reduction(layout)}
        return Wrong("a module's output is never summed", _place(both, unreduced).label, details, names)
    return _of_gradient(both, gradients, names) if gradients else _of_value(both, updated[0], "after this step", names)


def _was_trained(both: Comparison) -> bool:
    pairs = ((key, key._replace(kind=UPDATED)) for key in both.keys(WEIGHT))
    return any(both.is_paired(new) and both.whole(new).rms != both.whole(old).rms for old, new in pairs)


def _obstacles(both: Comparison, is_first: bool) -> Iterator[NotComparable]:
    true, ranks = both.true, both.ranks
    called = {frozenset(key.name for key in each.keys(OUTPUT) if not key.is_inference) for each in ranks}
    if len(called) > 1 and any(each.sends_messages for each in ranks):
        yield NotComparable(
            "pipeline stages are not compared", "run it with one stage, and the other kinds of parallelism"
        )
    if any(each.is_last != true.is_last for each in ranks):
        yield NotComparable("the two runs make different numbers of steps", f"{_SAME_BATCH}; or stop with --steps")
    owed = [*true.keys(WEIGHT, GRADIENT), *both.results]
    if lacking := [true.places.get(key.name, Place(key.name)).label for key in owed if not both.is_paired(key)]:
        yield NotComparable("the ranks lack parameters or outputs that one rank has", _ALIKE, listed(lacking, 5))
    if nans := [key for key in owed if both.whole(key).has_nan]:
        is_unset = is_first and nans[0].kind == WEIGHT
        reason = "a weight is NaN, or is never initialised after to_empty" if is_unset else "the one-rank run gives NaN"
        yield NotComparable(reason, "mend that first", _place(both, nans[0]).label)
    if is_first and (drawn := [key for key in both.keys(WEIGHT) if both.layout(key) is None]):
        fix = "seed every rank alike, draw each weight whole and keep a shard of it, or load a checkpoint"
        detail = f"{listed([_place(both, key).label for key in drawn], 5)}. The first: {relation(both, drawn[0])}"
        yield NotComparable("the two runs start from different weights", fix, detail)


def _other_data(both: Comparison, first: Key | None, gradients: Sequence[Key]) -> NotComparable | None:
    before = both.record(first).time if first else float("inf")
    for key in (key for key in both.keys(INPUT, RANDOM) if both.record(key).time < before and not both.layout(key)):
        what = f"an input of {_place(both, key).label}" if key.kind == INPUT else "the random numbers"
        return NotComparable("the two runs get different data", _SAME_BATCH, f"{what}, at {_place(both, key).line}")
    is_multiple = not first and both.fit(gradients[0], scaled=True)
    for key in [first] if first else both.keys(OUTPUT) if is_multiple else ():
        if not both.has_a_fitting_shape(key):
            shapes = [each.shape for each in both.pieces(key) if each]
            detail = f"{_place(both, key).label} gives {both.whole(key).shape} on one rank, and {shapes} on the ranks"
            return NotComparable("the two runs work on different amounts of data", _SAME_BATCH, detail)
    return None


def _never_reduced(both: Comparison, outputs: Sequence[Key], before: Key | None) -> Key | None:
    """A Partial output is legal. It is the cause if no reduction comes before the error, or before backward."""
    for key in outputs:
        record, layout, step = both.record(key), both.layout(key), both.holder(key)
        later = [each[0] for own, each in step.records.items() if own.kind == OUTPUT_GRADIENT or own == before]
        end = min(later, key=lambda each: each.time, default=None)
        if layout and layout.is_partial and layout.factor == 1 and (end is None or record.time < end.time):
            is_loss = layout.whole.size == 1
            if not is_loss and record.reductions == (step.reductions if end is None else end.reductions):
                return key
    return None


def _of_gradient(both: Comparison, wrong: Sequence[Key], names: Sequence[str]) -> Wrong:
    """The wrong gradient that backward comes to first, and the last place where what flows back was still right."""
    flowing = [key for key in both.keys(OUTPUT_GRADIENT) if both.whole(key).size > 1]

    def end_of(owner: str) -> int:
        """A module's own parameters may be used anywhere among its children."""
        inside = [place for place, each in enumerate(flowing) if each.name == owner or _is_inside(each.name, owner)]
        return inside[-1] if inside else len(flowing)

    key = min(reversed(wrong), key=lambda key: end_of(_owner(key)))
    details = {"parameter": _place(both, key).label, "true": relation(both, key)}
    if (end := end_of(_owner(key))) < len(flowing):
        layouts = [both.fit(each, scaled=True) for each in flowing[: end + 1]]
        scale = layouts[0].factor if layouts[0] else 0  # a mean over fewer rows scales all that flows back
        tolerance = 10 * both.allowance(flowing[0]).relative
        right = [place for place, own in enumerate(layouts) if own and isclose(own.factor, scale, rel_tol=tolerance)]
        if not right:
            details |= {"arises": "in the loss: the gradient of the model's output is wrong already"}
            details["line"] = _place(both, flowing[0]).line
        else:
            # A module and its last child share an output, and the child's hook runs first.
            source = next(
                (each for each in flowing[: right[-1]] if _is_same(both, each, flowing[right[-1]])), flowing[right[-1]]
            )
            is_own = right[-1] == end
            source = next((each for each in flowing if is_own and each.name == _owner(key)), source)
            after = ", or after it, where gradients are reduced, scaled or clipped" * is_own
            where = _module(both, source)
            details |= {"arises": f"in the backward of {where['module']}{after}", "line": where["line"]}
    if len(wrong) > 1 and (factor := _common_factor(both)):
        details["arises"] = (
            f"every gradient is {factor:.7g} times its true value: in the loss's scale, a mean, or clipping"
        )
        details["line"] = both.ranks[0].line
    elif len(wrong) > 1:
        details["follows"] = f"{counted(len(wrong) - 1, 'more gradient')}, of {len(both.keys(GRADIENT))} in all"
    details.setdefault("line", both.ranks[0].line)
    return Wrong("a parameter's gradient is wrong", _place(both, key).label, details, names)


def _common_factor(both: Comparison) -> float | None:
    keys, factors = [key for key in both.keys(GRADIENT) if both.whole(key).rms > both.allowance(key).floor], []
    for key in keys:
        if (layout := both.fit(key, scaled=True)) is None:
            return None
        factors.append(layout.factor)
    is_common = factors and isclose(min(factors), max(factors), rel_tol=10 * both.allowance(keys[0]).relative)
    return factors[0] if is_common else None


def _is_same(both: Comparison, inner: Key, outer: Key) -> bool:
    return _is_inside(inner.name, outer.name) and both.whole(inner).rms == both.whole(outer).rms


def _is_inside(inner: str, outer: str) -> bool:
    return inner.startswith(f"{outer}." if outer else "")


def _of_value(both: Comparison, key: Key, when: str, names: Sequence[str]) -> Wrong:
    details = {"parameter": _place(both, key).label, "true": relation(both, key), "line": both.ranks[0].line}
    details["arises"] = f"{when}: its gradient was right, so look at the optimizer, and at what gathers the weights"
    return Wrong("a parameter's new value is wrong", _place(both, key).label, details, names)


def _owner(key: Key) -> str:
    return key.name.rpartition(".")[0]


def _place(both: Comparison, key: Key) -> Place:
    return both.holder(key).places.get(key.name, Place(key.name))


def _module(both: Comparison, key: Key) -> dict[str, str]:
    place = _place(both, key)
    return {"module": place.label + f" ({place.kind})" * (place.kind != place.label), "line": place.line}
