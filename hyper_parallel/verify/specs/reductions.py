"""Reductions, scans and sorts."""

from functools import partial
from math import inf

import torch

from .spec import Sample, tensor
from .torch_calls import INTEGERS, MASK, SCALAR, TIES, X3, X, specs

_reduce = partial(specs, "reduction")

_ONE_DIM = Sample(X, 0), Sample(X, 1), Sample(X, -1, keepdim=True), Sample(X, 0, keepdim=True), Sample(X3, -2)
_ANY_DIMS = *_ONE_DIM, Sample(X3, (0, 2)), Sample(X3, dim=(-1, 1), keepdim=True), Sample(X, None, keepdim=True)
_WITH_TIES = Sample(TIES), Sample(TIES, 0), Sample(TIES, -1)
#: With ``Sample(X3, -2)``, it finds a cache key that drops the sign.
_OTHER_SIGN = Sample(X3, 2)

SPECS = [
    *_reduce(
        "sum",
        Sample(X),
        *_ANY_DIMS,
        Sample(SCALAR),
        Sample(MASK, 0),
        Sample(X, dtype=torch.float32),
        Sample(X, dtype=torch.int64),
        _OTHER_SIGN,
        exact=True,
    ),
    *_reduce("mean", Sample(X), *_ANY_DIMS, Sample(SCALAR), _OTHER_SIGN),
    *_reduce("amax amin", Sample(X), *_ANY_DIMS, *_WITH_TIES, Sample(INTEGERS, 0)),
    *_reduce("max min", Sample(X), *_ONE_DIM, *_WITH_TIES, Sample(X, tensor("b")), Sample(MASK), _OTHER_SIGN),
    *_reduce("argmax argmin", Sample(X), Sample(tensor("a")), *_ONE_DIM, *_WITH_TIES, Sample(X, keepdim=True)),
    *_reduce("prod", Sample(tensor("a")), Sample(X, 0), Sample(TIES, -1, keepdim=True)),
    *_reduce("all any", Sample(MASK), Sample(MASK, 0), Sample(TIES, -1, keepdim=True)),
    *_reduce("logsumexp", Sample(X, 0), Sample(X3, (-1, 1), keepdim=True)),
    *_reduce("var std", Sample(X), *_ANY_DIMS, Sample(X, False), Sample(X, 1, correction=0)),
    *_reduce(
        "norm",
        Sample(X),
        *[Sample(X, p, -1) for p in (2, 1, 3, inf, -inf, 0, -1)],
        Sample(TIES, inf),
        Sample(X3, dim=(0, 2), keepdim=True),
        Sample(X3, "nuc", (1, 2)),
    ),
    *_reduce("linalg_vector_norm", Sample(X), Sample(X, 1, 0), Sample(X3, 1.5, (0, -1), True)),
    *_reduce("linalg_norm", Sample(X), Sample(X, 1), Sample(X, 1, 0), Sample(X3, "fro", (0, 2))),
    *_reduce("cumsum", Sample(X, 0), Sample(X, -1), Sample(X3, 1), Sample(MASK, 0), Sample(X3, -1), exact=True),
    *_reduce(
        "sort", Sample(X), Sample(X, 0, True), Sample(X3, -2), Sample(TIES, dim=0, stable=True), _OTHER_SIGN, exact=True
    ),
    *_reduce("argsort", Sample(X), Sample(TIES, dim=0, stable=True)),
    *_reduce("topk", Sample(X, 1), Sample(X, 1, 0, False), Sample(tensor("a 5 c"), 3, -2), exact=True),
]
