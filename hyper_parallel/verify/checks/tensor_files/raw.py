"""Raw ``.bin`` dumps: little-endian, row-major, and described by the user."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...results.errors import UsageError
from ...standards.formats import numpy_dtype
from ...standards.limits import FORMATS, find_format
from ...standards.operands import Operand, PackedFloat4

_PACKED = "float4_e2m1fn"
_WHOLE_NUMBERS = ("bool", *(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)))


def parse_dtype(given: object) -> str:
    name = find_format(given) or str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    if name == "hifloat32":
        raise UsageError("hifloat32 is stored as float32: use --dtype float32 --format hifloat32")
    choices = [*(each for each in FORMATS if each != "hifloat32"), *_WHOLE_NUMBERS]
    if name not in choices:
        raise UsageError(f"unknown dtype {given!r}; choose from {', '.join(choices)}")
    return name


def parse_shape(given: str | Sequence[int]) -> tuple[int, ...]:
    """From 4x8, 4,8 or (4, 8). One size may be -1, and () is a scalar."""
    text = given if isinstance(given, str) else str([int(size) for size in given])
    sizes = re.split(r"\s*[,xX*\u00d7\uff0c]\s*|\s+", text.strip(" ()[]").removesuffix(","))
    sizes = [] if sizes == [""] and text.strip() else sizes
    if not all(re.fullmatch(r"\d{1,18}|-1", size) for size in sizes) or sizes.count("-1") > 1:
        raise UsageError(f"cannot read the shape {given!r}; write it as 4x8 or 4,8, with at most one -1")
    return tuple(map(int, sizes))


@dataclass
class RawLayout:
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    #: Whether any file needed it. If none did, the report says that the options were not used.
    used: bool = False

    def read(self, path: Path) -> Any:
        self.used = True
        if self.dtype is None or self.shape is None:
            raise UsageError(f"{path} is raw data, so it needs --dtype and --shape (--shape=-1 reads it flat)")
        packed = self.dtype == _PACKED
        storage = np.dtype(np.uint8) if packed else numpy_dtype(self.dtype)
        width, length = 4 if packed else 8 * storage.itemsize, path.stat().st_size
        known = math.prod(size for size in self.shape if size != -1)
        shape = tuple(8 * length // width // max(known, 1) if size == -1 else size for size in self.shape)
        if math.prod(shape) * width != 8 * length:
            needed = f"{'a multiple of ' * (-1 in self.shape)}{math.ceil(known * width / 8):,}"
            raise UsageError(f"{path} has {length:,} bytes, and {self.dtype} of shape {self.shape} takes {needed}")
        if packed:
            if not shape or shape[-1] % 2:
                raise UsageError(f"{path}: FP4 is packed in pairs, so the last size must be even, not {shape}")
            shape = (*shape[:-1], shape[-1] // 2)
        data = np.memmap(path, np.uint8, "r") if length else np.empty(0, np.uint8)
        values = np.asarray(data).view(storage).reshape(shape)
        return PackedFloat4(Operand(values, "uint8")) if packed else values
