"""``triton_dist.language.extra.ascend.algorithm``: the orders in which tiles are visited."""

from typing import Any

import triton.language as tl

from ..interpreter.shortcuts import scalar
from .operands import number

__all__ = ["dist_swizzle2d_Nz", "gemm_swizzle2d_Nz"]


def gemm_swizzle2d_Nz(
    iter_id: Any, data_row_shape: Any, data_col_shape: Any, tile_row_shape: Any, tile_col_shape: Any,
    swizzle_offset: Any = 7,
) -> tuple[Any, ...]:  # fmt: skip
    """A tile's row and column: down one band of columns, and up the next."""
    rows, columns = _tiles(data_row_shape, tile_row_shape), _tiles(data_col_shape, tile_col_shape)
    band, row, column = _in_bands(number(iter_id), rows, columns, number(swizzle_offset))
    return _results(iter_id, rows - 1 - row if band % 2 else row, column)


def dist_swizzle2d_Nz(
    iter_id: Any, rank_size: Any, data_row_shape: Any, data_col_shape: Any, tile_row_shape: Any, tile_col_shape: Any,
    comm_npu_split: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    """A tile's row and column, its peer, and its rows and columns that lie within the data."""
    columns, ranks, split = _tiles(data_col_shape, tile_col_shape), number(rank_size), number(comm_npu_split)
    _, tile, turn = _in_bands(number(iter_id), _tiles(data_row_shape, tile_row_shape) * columns, ranks, split)
    row, column = divmod(tile, columns)
    height, width = number(tile_row_shape), number(tile_col_shape)
    valid = min(number(data_row_shape) - row * height, height), min(number(data_col_shape) - column * width, width)
    return _results(iter_id, row, column, (turn * (ranks // split) // ranks + tile) % ranks, *valid)


def _in_bands(step: int, rows: int, columns: int, width: int) -> tuple[int, int, int]:
    """The band, row and column of a step through a grid that is cut into bands of columns, each taken row by row."""
    band, within = divmod(step, width * rows)
    is_last = band == (columns - 1) // width
    row, column = divmod(within, columns - band * width if is_last else width)
    return band, row, band * width + column


def _tiles(length: Any, tile: Any) -> int:
    return -(-number(length) // number(tile))


def _results(like: Any, *values: int) -> tuple[Any, ...]:
    return tuple(scalar(value, getattr(like, "dtype", tl.int32)) for value in values)
