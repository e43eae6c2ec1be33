"""The strings that a call's facts suggest. Each is a guess about other calls, which the evidence then judges."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from string import ascii_lowercase

from ....specs import OpSpec
from .facts import Facts, Split

_MOST_INPUTS_TO_VARY = 4
Terms = list[list[str]]


def writing_clause(spec: OpSpec, tensors: int) -> str:
    """The layer knows an in-place operator only by the underscore that ends its name. It takes the flows' place."""
    return "; writes(0)" * (spec.in_place and not spec.name.endswith("_") and tensors > 1)


def exact(facts: Facts, spec: OpSpec) -> str:
    """The most permissive string for this one call, flows included. It is empty if no string describes the call."""
    if not facts.outputs:
        return ""
    splits, flows = facts.splits(), [each for each in facts.flows() if facts.passes(*each)]
    last = writing_clause(spec, len(facts.shapes)) or clauses_of(flows)
    return _written(*_labelled(facts, splits), _reductions(splits) + last)


def suggested(facts: Facts, dim_arguments: Sequence[str]) -> Iterator[str]:
    """``dim_arguments`` may name dimensions. A string has them in braces."""
    splits = facts.splits()
    inputs, outputs = _labelled(facts, splits)
    reductions = _reductions(splits)
    yield _written(inputs, outputs, reductions)
    first = outputs[0]
    for start, end in combinations(range(len(first) + 1), 2):
        if "_" not in (run := first[start:end]):
            for anyway in (False, True):
                terms = [
                    _with_batch(term, run, anyway and place < len(inputs))
                    for place, term in enumerate(inputs + outputs)
                ]
                yield _written(terms[: len(inputs)], terms[len(inputs) :], reductions)
    if not splits:
        return
    others = [["...", " ".join("_" * len(term))][: 1 + (len(inputs) <= _MOST_INPUTS_TO_VARY)] for term in inputs[1:]]
    kinds = ["", *{f"; reduce({each.outputs[0]})" for each in splits if isinstance(each.outputs[0], str)}]
    named = [", ".join(f"{{{name}}}" for name in own) for count in (1, 2) for own in combinations(dim_arguments, count)]
    for rest, dims, kind in product(product(*others), [*named, "None"], kinds):
        for clause, output in (("whole", "..."), ("resizes", "..."), ("drops", "..."), ("drops", "... _")):
            if (kind and clause != "whole") or (not kind and dims != "None"):
                yield f"{', '.join(['...', *rest])} -> {', '.join([output] * len(outputs))}; {clause}({dims}){kind}"


def clauses_of(flows: Sequence[tuple[str, tuple[int, ...]]]) -> str:
    """Of these true flows, the ones that no other implies."""
    chosen: list[tuple[str, tuple[int, ...]]] = []
    for name, members in flows:
        if not any(other in (name, "moves") and set(own) <= set(members) for other, own in chosen):
            chosen.append((name, members))
    return "".join(f"; {name}({', '.join(map(str, members))})" for name, members in chosen)


def _labelled(facts: Facts, splits: Sequence[Split]) -> tuple[Terms, Terms]:
    inputs = [["_"] * len(shape) for shape in facts.shapes]
    outputs = [["_"] * each.ndim for each in facts.outputs or ()]

    def first_place(split: Split) -> tuple[int, int]:
        return next((place, role) for place, role in enumerate(split.inputs) if isinstance(role, int))

    for letter, split in zip(ascii_lowercase, sorted(splits, key=first_place)):
        for term, role in zip(inputs + outputs, (*split.inputs, *split.outputs)):
            if isinstance(role, int):
                term[role] = letter + "+" * isinstance(split.outputs[0], str)
    return inputs, outputs


def _reductions(splits: Sequence[Split]) -> str:
    reducing = next((each for each in splits if isinstance(each.outputs[0], str)), None)
    if reducing is None:
        return ""
    if "sum" in reducing.inputs:
        return f"; added({reducing.inputs.index('sum')})"
    return f"; reduce({reducing.outputs[0]})" * (reducing.outputs[0] != "sum")


def _with_batch(term: list[str], run: list[str], anyway: bool) -> list[str]:
    """With ``anyway``, a tensor that has none of the run is taken to broadcast along it."""
    places = [place for place, label in enumerate(term) if label in run]
    if not places:
        return ["..."] * anyway + term
    return [*term[: places[0]], "...", *term[places[-1] + 1 :]]


def _written(inputs: Terms, outputs: Terms, clauses: str) -> str:
    """With the letters in the order of their first use, so that equal rules are equal strings."""
    used = dict.fromkeys(label for term in inputs for label in term if label[0].isalpha())
    letters = {old: new + old[1:] for old, new in zip(used, ascii_lowercase)}
    sides = (
        ", ".join(" ".join(letters.get(label, label) for label in term) for term in side) for side in (inputs, outputs)
    )
    return " -> ".join(sides).rstrip() + clauses
