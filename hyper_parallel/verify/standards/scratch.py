"""One thread's buffers, and the quickest route into them from each dtype."""

import sys
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np

_TORCH_GRAIN = 1 << 15  # on more elements than this, torch starts threads beside ours


class Scratch:
    def __init__(self, capacity: int) -> None:
        self.wide, self.flags = np.empty((3, capacity)), np.empty(capacity, bool)
        self.halves, self.singles = np.zeros(capacity, np.float16), np.empty(capacity, np.float32)

    def widen(self, piece: np.ndarray, row: int) -> np.ndarray:
        """``piece``, flat and in float64, at the start of a row of ``wide``."""
        out, singles = self.wide[row, : piece.size], self.singles[: piece.size]
        if piece.dtype == np.float16 and piece.size > _TORCH_GRAIN and "torch" in sys.modules:
            # numpy converts these one at a time, and torch eight at a time.
            np.copyto(self.halves[: piece.size].reshape(piece.shape), piece)
            for source, target in self._torch_views[: -(-piece.size // _TORCH_GRAIN)]:
                target.copy_(source)
            np.copyto(out, singles)
        elif piece.dtype == ml_dtypes.bfloat16:
            np.copyto(singles.reshape(piece.shape), piece)
            np.copyto(out, singles)
        elif piece.itemsize == 1 and piece.dtype.kind not in "biu":
            _every_value(piece.dtype).take(piece.view(np.uint8), out=out.reshape(piece.shape), mode="clip")
        else:
            np.copyto(out.reshape(piece.shape), piece, casting="unsafe")
        return out

    @cached_property
    def _torch_views(self) -> list[tuple[Any, Any]]:
        view = sys.modules["torch"].from_numpy
        return list(zip(view(self.halves).split(_TORCH_GRAIN), view(self.singles).split(_TORCH_GRAIN)))


@cache
def _every_value(dtype: np.dtype) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).astype(np.float64)
