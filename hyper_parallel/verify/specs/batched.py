"""Operators that scatter, shift or convolve along some dimensions."""

from functools import partial

from .spec import Sample, tensor
from .torch_calls import INTEGERS, TIES, X3, X, specs

_along = partial(specs, "indexing", exact=True)
_COLUMNS, _ROWS = tensor("a j", "index", below="b"), tensor("j b", "index", below="a")
_SCATTERS = Sample(X, 1, _COLUMNS, tensor("a j")), Sample(X, 0, _ROWS, tensor("j b"))
_LIKELY = tensor("a b", "positive")

SPECS = [
    # One index along the dimension: with two that are equal, torch does not say which write wins.
    *_along(
        "scatter",
        Sample(X, 1, tensor("a 1", "index", below="b"), tensor("a 1")),
        Sample(X, -2, tensor("n b", "index", below="a"), 6.0),
    ),
    *_along("scatter_add", *_SCATTERS),
    *_along(
        "index_add",
        Sample(X, 0, tensor("n", "index", below="a"), tensor("n b")),
        Sample(X, 1, tensor("j", "index", below="b"), tensor("a j"), alpha=2),
    ),
    *_along("take_along_dim", Sample(X, _COLUMNS, 1), Sample(X, _ROWS, dim=0)),
    *_along("one_hot", Sample(tensor("a b", "index", below=3), 3), differentiable=False),
    *_along("roll", Sample(X, 1, 1), Sample(X3, (1, -2), (0, 2)), Sample(X, 3)),
    *_along("diff", Sample(X), Sample(X3, 2, 0), Sample(X, prepend=tensor("a 1"))),
    *_along(
        "isin",
        Sample(TIES, tensor("2", "ties")),
        Sample(INTEGERS, tensor("c", "integer")),
        Sample(INTEGERS, 1, invert=True),
        differentiable=False,
    ),
    *_along("view_as_complex", Sample(tensor("a b 2"))),
    *_along(
        "conv1d",
        Sample(tensor("n 2 5"), tensor("3 2 2"), tensor("3")),
        Sample(tensor("n 2 5"), tensor("2 1 3"), None, 2, 1, 1, 2),
    ),
    *_along(
        "conv2d",
        Sample(tensor("n 2 3 4"), tensor("3 2 2 2")),
        Sample(tensor("n 1 4 4"), tensor("2 1 3 3"), padding="same"),
    ),
    *_along("conv3d conv_transpose3d", Sample(tensor("n 2 2 3 2"), tensor("2 2 1 2 2"))),
    *_along("conv_transpose1d", Sample(tensor("n 2 3"), tensor("2 3 2"), tensor("3"), 2)),
    *_along("conv_transpose2d", Sample(tensor("n 2 3 2"), tensor("2 1 2 2"), groups=2)),
    *specs("indexing", "kl_div", *(Sample(X, _LIKELY, reduction=each) for each in ("batchmean", "sum", "none"))),
]
