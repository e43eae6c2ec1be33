"""Tile sizes. Those of rows and columns depend on nothing but their own length, so the ranks agree on them."""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    resident: int  # about how many programs run at once

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-columns // self.columns)


def choose(device: torch.device, dtype: torch.dtype, m: int, k: int, n: int) -> Tiling:
    return interpreted(m, k, n) if device.type == "cpu" else compiled(dtype, m, n)


def compiled(dtype: torch.dtype, m: int, n: int) -> Tiling:
    """Not tuned. They fit the 64 KiB of shared memory of gfx942."""
    side, depth = (128, 64) if dtype.itemsize <= 2 else (64, 32)
    return Tiling(_power_of_two(m, side), _power_of_two(n, side), depth, resident=256)


def interpreted(m: int, k: int, n: int) -> Tiling:
    """The interpreter's time goes on operations, not on elements: as few tiles as still make several."""
    return Tiling(_power_of_two(m // 2, 256), _power_of_two(n // 2, 256), _power_of_two(k // 3, 512), resident=0)


def _power_of_two(length: int, most: int) -> int:
    return min(max(1 << (length - 1).bit_length(), 16), most)
