"""Rows of our own: all of them where there is no document, and enough to reach the minimum where it has too few."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle, islice

from .rows import Row, Shape

MIN_CASES = 30
BOUNDARY_SHAPE = (1024,)

_SMALL = 200_000  # elements
#: One element, sizes that are not aligned, and usual ones, in one to five dimensions.
_SHAPES: tuple[Shape, ...] = (
    *((1,), (7,), (128,), (1025,), (8192,), (1, 512), (33, 67), (128, 1024), (3, 5, 129), (4, 128, 256)),
    *((2, 16, 31, 32), (2, 3, 4, 5, 6)),
)
#: Each boundary value, then its stand-ins for an operator that is not defined there. All are exact in bfloat16.
_VALUES = ((0, 2, 0.5), (1, 4, 0.25), (-1, 1 + 2**-7, 0.375, 3), (100, 10, 0.75), (2**-10, 1000, 0.125, 64))


def extra_rows(
    rows: Sequence[Row], wanted: int, origin: str, bounds: tuple[float, float] | None, adapted: bool
) -> list[Row]:
    """About ``wanted`` more. ``adapted`` says that ``make_inputs`` reads the rows, in a way that only it knows."""
    models = [row for row in rows if row.table != "BOUNDARY_VALUES" and not (row.unreadable or row.expects)]
    if adapted and rows:
        models = models or [row for row in rows if not (row.unreadable or row.expects)]
        return [_again(row) for row in islice(cycle(_small(models)), max(wanted, 0))]
    plain = [row for row in models if not row.unclear]
    if wanted <= 0 or (models and not plain) or (rows and all(row.unclear or row.unreadable for row in rows)):
        return []
    has_values = adapted or any(row.table == "BOUNDARY_VALUES" for row in rows)
    values = [] if has_values else _value_rows(origin, bounds, [row.shape or () for row in plain])
    if plain:
        return [*islice(_varied(_small(plain)), max(wanted - len(values), 0)), *values]
    return [*islice(_designed(origin), max(wanted - len(values), 0 if rows else len(_SHAPES))), *values]


def place_value(row: Row, shapes: Sequence[Shape], stated: Shape | None) -> Row:
    """Give a boundary value its shape. An operator that takes no vector gets the document's smallest shape."""
    if row.value is None or row.shape is not None:
        return row
    others = [min(shapes, key=lambda shape: math.prod(shape) or math.inf)] if shapes else _reshaped(BOUNDARY_SHAPE)
    if row.expects and shapes:  # it must be refused for its value, not for a shape of ours
        return replace(row, shape=others[0] if stated is None else stated)
    return replace(
        row,
        shape=BOUNDARY_SHAPE if stated is None else stated,
        alternatives=[replace(row, shape=shape) for shape in others if stated is None],
        call_may_refuse=bool(shapes) and all(len(shape) != 1 for shape in shapes),
    )


def _small(rows: Sequence[Row]) -> list[Row]:
    by_size = sorted(rows, key=lambda row: math.prod(row.shape or ()))
    return [row for row in rows if math.prod(row.shape or ()) <= _SMALL] or by_size[:1]


def _again(row: Row) -> Row:
    return replace(row, origin="added")


def _varied(models: Sequence[Row]) -> Iterator[Row]:
    """The document's shapes with a longer first dimension, which leaves a tail."""
    for longer in count(1, 2):
        for model in models:
            first, *rest = model.shape or (0,)
            row = _shape_row((first + longer, *rest), "added", model.category)
            yield replace(row, alternatives=[_again(model)], call_may_refuse=True)


def _designed(origin: str) -> Iterator[Row]:
    for longer in count():
        for first, *rest in _SHAPES:
            shape = (first + longer, *rest)
            others = [_shape_row(other, origin) for other in _reshaped(shape)]
            yield replace(_shape_row(shape, origin), alternatives=others, call_may_refuse=origin == "added")


def _shape_row(shape: Shape, origin: str, category: str = "") -> Row:
    category, description = category or f"{len(shape)}D", "x".join(map(str, shape))
    return Row("TEST_SHAPES", (category, description, shape), category, description, origin=origin, shape=shape)


def _reshaped(shape: Shape) -> list[Shape]:
    """About as many elements, for an operator that needs another number of dimensions, or an even square."""
    size = math.prod(shape)
    side = max(math.isqrt(size) // 2 * 2, 2)
    return [(side, side), (2, side, side), (2, 2, side, side), (2, 2, 2, side, side), (size,)]


def _value_rows(origin: str, bounds: tuple[float, float] | None, shapes: Sequence[Shape]) -> list[Row]:
    choices: Sequence[Sequence[float]] = [(*values, 1) for values in _VALUES]
    if bounds is not None:
        low, high = bounds
        middle = (low + high) / 2
        inside = [values[:1] for values in _VALUES if low < values[0] < high]
        choices = [(*values, middle, math.ceil(low), 1) for values in ((low,), (high,), *inside)]
    rows = []
    for values in choices:
        plain = [Row("BOUNDARY_VALUES", (f"x={v:g}", v), "", f"x={v:g}", origin=origin, value=v) for v in values]
        placed = [place_value(row, shapes, None) for row in plain]
        first, *others = (each for row in placed for each in (row, *row.alternatives))
        rows.append(replace(first, alternatives=others))
    return rows
