"""Pairs of samples that differ only in the sign of a dimension, so that a cache key which drops it is found.

They are 3-D, since 1 and -1 are the same dimension of a matrix.
"""

from collections.abc import Callable
from dataclasses import replace

from .spec import OpSpec, Sample, tensor
from .torch_calls import X3

_SIXES, _SQUARES = tensor("a 6 6"), tensor("a b b")
_PICKS, _PICKED = tensor("n", "index", below="b"), tensor("a b b", "index", below="b")


def both_signs(make: Callable[[int], Sample]) -> tuple[Sample, Sample]:
    return make(1), make(-1)


_CALLS: dict[str, Callable[[int], Sample]] = {
    "softmax log_softmax sum mean amax amin max min argmax argmin prod logsumexp var std cumsum sort argsort flatten": (
        lambda dim: Sample(X3, dim)
    ),
    "all any": lambda dim: Sample(tensor("a b c", "bool"), dim),
    "norm linalg_vector_norm linalg_norm topk": lambda dim: Sample(X3, 1, dim),
    "repeat_interleave": lambda dim: Sample(X3, 2, dim),
    "transpose swapaxes movedim": lambda dim: Sample(X3, 0, dim),
    "split chunk": lambda dim: Sample(_SIXES, 2, dim),
    "split_with_sizes": lambda dim: Sample(_SIXES, [2, 4], dim),
    "glu unbind": lambda dim: Sample(_SIXES, dim),
    "unflatten": lambda dim: Sample(_SIXES, dim, (2, 3)),
    "narrow": lambda dim: Sample(_SIXES, dim, 1, 3),
    "squeeze": lambda dim: Sample(tensor("a 1 c"), dim),
    "select": lambda dim: Sample(X3, dim, 0),
    "flip": lambda dim: Sample(X3, (dim,)),
    "cat concat concatenate stack": lambda dim: Sample([X3, X3], dim),
    "index_select": lambda dim: Sample(_SQUARES, dim, _PICKS),
    "gather": lambda dim: Sample(_SQUARES, dim, _PICKED),
    "scatter": lambda dim: Sample(_SQUARES, dim, _PICKED, 6.0),
    "index_add": lambda dim: Sample(_SQUARES, dim, tensor("b", "index", below="b"), _SQUARES),
}
_BY_NAME = {name: make for names, make in _CALLS.items() for name in names.split()}


def with_both_signs(spec: OpSpec) -> OpSpec:
    """For a checkout, whose dispatcher makes the keys. Our own survey can afford only a few of the pairs."""
    if spec.name not in _BY_NAME:
        return spec
    known = [(sample.args, sample.kwargs) for sample in spec.samples]
    added = [sample for sample in both_signs(_BY_NAME[spec.name]) if (sample.args, sample.kwargs) not in known]
    return replace(spec, samples=[*spec.samples, *added])
