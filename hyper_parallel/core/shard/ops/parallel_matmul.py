"""Products. A sharded contraction leaves a Partial sum, and a bias then counts once."""

from collections.abc import Hashable, Mapping
from typing import Any

from hyper_parallel.core.shard.ops.factors import Factors, Labels, New, Operand, factor_rule, linear
from hyper_parallel.core.shard.ops.factors.expand import label_sizes


def _product(factors: Mapping[Operand, Labels], output: Labels, addend: Operand | None = None) -> Factors:
    summed = {label for labels in factors.values() for label in labels if label not in output}
    inputs = {**factors, addend: output[max(len(output) - addend.ndim, 0) :]} if addend else factors
    return Factors(inputs, [output], summed, addend=addend, flows=[linear(factor, addend) for factor in factors])


def _matrices(left: Operand, left_labels: Labels, right: Operand, right_labels: Labels) -> dict[Operand, Labels]:
    """Unlike the batch, k does not broadcast."""
    sizes = [
        dict(zip(labels, operand.shape)).get("k") for operand, labels in ((left, left_labels), (right, right_labels))
    ]
    if sizes[0] != sizes[1] or None in sizes:
        raise ValueError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
    return {left: left_labels, right: right_labels}


@factor_rule("mm")
def _mm(input: Operand, mat2: Operand) -> Factors:
    return _product(_matrices(input, "mk", mat2, "kn"), "mn")


@factor_rule("addmm")
def _addmm(input: Operand, mat1: Operand, mat2: Operand, *, beta: Any = 1, alpha: Any = 1) -> Factors:
    return _product(_matrices(mat1, "mk", mat2, "kn"), "mn", input)


@factor_rule("bmm")
def _bmm(input: Operand, mat2: Operand) -> Factors:
    return _baddbmm(None, input, mat2)


@factor_rule("baddbmm")
def _baddbmm(input: Operand | None, batch1: Operand, batch2: Operand, *, beta: Any = 1, alpha: Any = 1) -> Factors:
    if batch1.shape[:1] != batch2.shape[:1]:
        raise ValueError(f"shapes {batch1.shape} and {batch2.shape} differ in their batch")
    return _product(_matrices(batch1, "bmk", batch2, "bkn"), "bmn", input)


@factor_rule("matmul dot mv")
def _matmul(input: Operand, other: Operand) -> Factors:
    rows, columns = ("m",)[: input.ndim > 1], ("n",)[: other.ndim > 1]
    left, right = input.labels[:-2], other.labels[:-2]
    operands = _matrices(input, (*left, *rows, "k"), other, (*right, "k", *columns))
    return _product(operands, (*max(left, right, key=len), *rows, *columns))


@factor_rule("__rmatmul__")
def _reflected_matmul(input: Operand, other: Operand) -> Factors:
    if not isinstance(other, Operand):
        raise ValueError("both factors must be tensors")
    return _matmul(other, input)


@factor_rule("outer")
def _outer(input: Operand, vec2: Operand) -> Factors:
    return _product({input: "m", vec2: "n"}, "mn")


@factor_rule("linear")
def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Factors:
    batch, columns = input.labels[:-1], ("n",)[: weight.ndim > 1]
    return _product(_matrices(input, (*batch, "k"), weight, (*columns, "k")), (*batch, *columns), bias)


@factor_rule("einsum")
def _einsum(equation: str, *given: Any) -> Factors:
    operands = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ValueError(f"{equation!r} names {len(terms)} operands, and {len(operands)} were given")
    inputs = {op: _subscripts(term, op.ndim - len(term.replace("...", ""))) for op, term in zip(operands, terms)}
    spanned = max(sum(isinstance(label, int) for label in labels) for labels in inputs.values())
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _subscripts(right, spanned)
    if any(all(label not in labels for labels in inputs.values()) for label in output):
        raise ValueError(f"the output of {equation!r} has a subscript that no operand has")
    factors = _product(inputs, output)
    # A subscript that repeats within one operand takes its diagonal, which no block of a split holds.
    diagonal = {label for labels in inputs.values() for label in labels if labels.count(label) > 1}
    sizes = label_sizes(factors)
    factors.reduced = set(factors.reduced) - diagonal
    factors.outputs = [[New(sizes[label]) if label in diagonal else label for label in output]]
    return factors


def _subscripts(term: str, spanned: int) -> tuple[Hashable, ...]:
    before, dots, after = term.partition("...")
    return (*before, *(range(-spanned, 0) if dots else ()), *after)
