"""What an inferred string claims, read without the layer. A rule for another layer carries this as source."""

import re
from collections.abc import Sequence
from typing import Any


def read_rule(rule: str, shapes: Sequence[Sequence[int]]) -> tuple[list[Any], list[Any]]:
    """The outputs' shapes, with None for any length; and each thing that one mesh axis may do.

    That is a role for each input, one for each output, and the lengths that are split. A role is the dimension that
    is sharded, the name of a pending reduction, or None. Raises ValueError for shapes that the rule refuses.
    """
    head, *rest = rule.split(";")
    left, right = head.replace("+", "").split("->")
    terms, inputs = [term.split() for term in left.split(",")], list[list[Any]]()
    for term, shape in zip(terms, shapes, strict=True):
        spare = len(shape) - len(term) + ("..." in term)
        if spare < 0 or (spare and "..." not in term):
            raise ValueError(f"a tensor of shape {tuple(shape)} does not fit {' '.join(term)!r}")
        inputs.append([label for word in term for label in (range(-spare, 0) if word == "..." else [word])])
    clauses = [(each.split("(")[0].strip(), re.findall(r"-?\w+", each.partition("(")[2])) for each in rest]
    named = dict(clauses)

    def by_number(clause: str) -> set[Any]:
        dims, count = named.get(clause, []), max(len(inputs[0]), 1)
        if "None" in dims or (clause == "whole" and clause in named and not dims):
            return {label for labels in inputs for label in labels} - {"_"}
        if clause in named and not (dims and all(-count <= int(dim) < count for dim in dims)):
            raise ValueError(f"{clause} needs dimensions of the first input")
        return {inputs[0][int(dim)] for dim in dims if inputs[0]} - {"_"}

    whole, resized, dropped = map(by_number, ("whole", "resizes", "drops"))
    reduced = set(re.findall(r"(\w+)\+", head)) | (resized | dropped if "reduce" in named else set())
    lengths: dict[Any, set[int]] = {}
    for labels, shape in zip(inputs, shapes):
        for label, size in zip(labels, shape):
            if label in reduced or label not in ("_", *resized, *dropped):
                lengths.setdefault(label, set()).add(size)
    if any(len(own if "no_broadcast" in named else own - {1}) > 1 for own in lengths.values()):
        raise ValueError(f"the shapes {[tuple(shape) for shape in shapes]} do not match")
    sizes = {label: max(own - {1}, default=1) for label, own in lengths.items()}
    batch = sorted({label for labels in inputs for label in labels if isinstance(label, int)})
    words = [
        [each for word in term.split() for each in (batch if word == "..." else [word])] for term in right.split(",")
    ]
    outputs = [["_" if each in resized else each for each in labels if each not in dropped] for labels in words]

    columns, kind = list[Any](), named.get("reduce", ["sum"])[0]
    for label in (label for label in sizes if label not in whole):
        roles: list[Any] = [
            own.index(label) if label in own and shape[own.index(label)] == sizes[label] else None
            for own, shape in zip(inputs, shapes)
        ]
        if label in reduced:
            roles = ["sum" if str(place) in named.get("added", ()) else role for place, role in enumerate(roles)]
            columns.append((tuple(roles), (kind,) * len(outputs), sizes[label]))
        elif all(label in own for own in outputs):
            columns.append((tuple(roles), tuple(own.index(label) for own in outputs), sizes[label]))
    passing = {"linear": "sum>sum avg>avg", "rising": "max>max min>min", "falling": "max>min min>max"}
    passing["moves"] = f"{passing['linear']} {passing['rising']}"
    for name, places in clauses:
        for before, after in (pair.split(">") for pair in passing.get(name, "").split()):
            roles = [before if str(place) in places else None for place in range(len(inputs))]
            columns.append((tuple(roles), (after,) * len(outputs), None))
    return [[sizes.get(label) for label in own] for own in outputs], columns
