"""Reshapes, views, slices and joins. They move values, so all are exact."""

import operator
from functools import partial
from typing import Any

from .spec import Sample, tensor
from .torch_calls import MASK, SCALAR, X3, X, specs

_view = partial(specs, "view", exact=True)
_ALL = slice(None)
_ROWS = tensor("n", "index", below="a")
_COLUMNS = tensor("n", "index", below="b")


def _assigned(x: Any, index: Any, value: Any) -> Any:
    x[index] = value
    return x


# A target shape holds sizes, so these are fixed: some that meshes divide, and some that they do not.
_RESHAPES = (
    Sample(X, (-1,)),
    Sample(tensor("12 6"), (72,)),
    Sample(tensor("24 2"), (12, 2, 2)),
    Sample(tensor("4 6"), (6, 4)),
    Sample(tensor("2 6 5"), (12, 5)),
    Sample(tensor("5 12"), (5, 2, -1)),
    Sample(tensor("3 4"), (2, 6)),
    Sample(tensor("1 6"), (6, 1)),
    Sample(tensor("6 1 4"), (1, 6, 4, 1)),
    Sample(tensor("1 1"), ()),
    Sample(SCALAR, (1,)),
)

SPECS = [
    *_view("reshape view", *_RESHAPES),
    *_view("view_as reshape_as", Sample(tensor("12 2"), tensor("6 4"))),
    *_view("flatten", Sample(X), Sample(X3, 1), Sample(X3, 0, -2), Sample(X, 1, 1), Sample(SCALAR)),
    *_view("unflatten", Sample(tensor("a 12"), -1, (6, 2)), Sample(tensor("12 b"), 0, (2, -1))),
    *_view("transpose", Sample(X, 0, 1), Sample(X3, -1, 0), Sample(X3, 1, 2), Sample(X, 1, -1), Sample(MASK, -1, -2)),
    *_view("swapaxes", Sample(X3, -1, 0)),
    *_view("movedim", Sample(X3, 0, -1), Sample(X3, (2, 0), (0, 1))),
    *_view("ravel", Sample(X)),
    *_view("repeat", Sample(X, 1, 2), Sample(X, (2, 3, 1))),
    *_view("repeat_interleave", Sample(X, 2, 0), Sample(X3, 3, dim=-2)),
    *_view("pad", Sample(X, (1, 2)), Sample(X3, (0, 0, 1, -1), value=6.0)),
    *_view("t", Sample(X), Sample(tensor("a"))),
    *_view("permute", Sample(X, (1, 0)), Sample(X3, (2, 0, 1)), Sample(X3, (1, -1, 0)), Sample(X3, (0, 2, 1))),
    *_view(
        "squeeze",
        Sample(tensor("a 1 b")),
        Sample(X),
        Sample(X, 0),
        Sample(tensor("1 a 1"), -1),
        Sample(tensor("1 a 1"), (0, 1)),
    ),
    *_view("unsqueeze", *[Sample(X, dim) for dim in (0, 1, 2, -1, -2, -3)], Sample(SCALAR, 0)),
    *_view(
        "expand",
        Sample(tensor("a 1"), (-1, 3)),
        Sample(tensor("6 1"), (6, 4)),
        Sample(X, (2, -1, -1)),
        Sample(tensor("1 5"), 1, 5),
        Sample(SCALAR, (3,)),
    ),
    *_view("broadcast_to", Sample(tensor("6 1"), (2, 6, 4))),
    *_view("expand_as", Sample(tensor("a 1"), X)),
    *_view(
        "__getitem__",
        Sample(X, (_ALL, slice(1, None))),
        Sample(X, 0),
        Sample(X, (..., -1)),
        Sample(X3, (None, _ALL, slice(None, None, 2))),
        Sample(tensor("6 b"), slice(0, 6)),
        Sample(tensor("6 b"), slice(-4, -1)),
        Sample(X, ([0, 0, -1],)),
        Sample(X3, (_ALL, [[0], [-1]], range(1))),
        Sample(X, _ROWS),
        Sample(X3, (_ROWS, _ALL, tensor("n", "index", below="c"))),
        Sample(X3, (0, _ALL, tensor("m n", "index", below="c"))),
        call=operator.getitem,
    ),
    *_view(
        "__setitem__",
        Sample(X, (_ALL, 0), 3.0),
        Sample(X, -1, tensor("b")),
        Sample(X, ..., X),
        Sample(tensor("6 b"), slice(1, None, 2), tensor("3 b")),
        Sample(X3, (None, 0, ..., -1), tensor("1 b")),
        Sample(X, MASK, SCALAR),
        Sample(X, tensor("a", "bool"), tensor("b")),
        Sample(X, (_ALL, _COLUMNS), tensor("a 1")),
        Sample(tensor("6 b 4"), ([4, 0, -1], _ALL, [1, 1, 3]), tensor("3 b")),
        call=_assigned,
        in_place=True,
    ),
    *_view("select", Sample(X, 0, -1), Sample(X3, -2, 0)),
    *_view("narrow", Sample(tensor("a 6"), -1, 1, 3), Sample(tensor("a 6"), 1, 0, 6)),
    *_view("unbind", Sample(tensor("3 b")), Sample(tensor("a 2 c"), -2)),
    *_view("flip", Sample(X, (0,)), Sample(X3, (-1, 1))),
    *_view("split", Sample(tensor("6 b"), 4), Sample(tensor("a 6"), [1, 5], -1), Sample(tensor("a 6"), 8, 1)),
    *_view("split_with_sizes", Sample(tensor("a 6"), [2, 0, 4], 1)),
    *_view("chunk", Sample(tensor("6 b"), 2), Sample(tensor("a 6"), 4, -1), Sample(X3, 2, 1), Sample(X, 1)),
    *_view(
        "cat",
        Sample([X, tensor("c b")]),
        Sample((X, tensor("a c")), -1),
        Sample([X, X, X], dim=1),
        Sample([X]),
        Sample([tensor("0"), X], -2),
    ),
    *_view("concat concatenate", Sample([X, tensor("c b")]), Sample((X, X), 1)),
    *_view("stack", Sample([X, X]), Sample((X, X), 1), Sample([X, X, X], dim=-1), Sample([SCALAR, SCALAR])),
    *_view("index_select", Sample(X, 0, _ROWS), Sample(X, -1, tensor("", "index", below="b"))),
    *_view(
        "gather",
        Sample(X, -1, tensor("a n", "index", below="b")),
        Sample(tensor("6 b"), 1, tensor("4 n", "index", below="b")),
    ),
]
