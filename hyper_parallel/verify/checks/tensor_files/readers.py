"""Reads the tensors of one file. Files are data: none is unpickled in full, and none is executed."""

import io
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import psutil

from ...results.errors import UsageError, one_line
from ...standards.formats import numpy_dtype
from .raw import RawLayout

#: By name, a function that reads the tensor, or None for an entry that is no tensor. A lone tensor's name is "".
Contents = dict[str, Callable[[], Any] | None]

MOST_ENTRIES = 100_000


def read(path: Path, raw: RawLayout) -> Contents:
    if path.suffix.lower() not in READERS:
        raise UsageError(f"{path}: unknown kind of file; tensors are read from {', '.join(READERS)}")
    with reading(path):
        if not path.is_file():
            raise UsageError(f"{path} is not a regular file")
        return READERS[path.suffix.lower()](path, raw)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except PermissionError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # on a damaged file, the libraries raise almost anything
        cause = one_line(error).split(". ")[0][:200]
        raise UsageError(f"cannot read {path}: it is truncated, damaged or of another kind ({cause})") from error


def _require_room(path: Path, size: int) -> None:
    free = psutil.virtual_memory().available
    if size > free // 3:  # the golden and a reference are in memory too
        raise UsageError(f"{path} expands to {size:,} bytes, over a third of the {free:,} that are free")


def _npy(path: Path, raw: RawLayout) -> Contents:
    def load() -> np.ndarray:
        with path.open("rb") as stream:
            shape, order, dtype = _header(path, stream, path.stat().st_size)
            data = np.memmap(path, np.uint8, "r")[stream.tell() :]
        return _typed(path, np.ndarray(shape, dtype, data, order=order), raw)

    return {"": load}


def _npz(path: Path, raw: RawLayout) -> Contents:
    def load(member: zipfile.ZipInfo) -> np.ndarray:
        _require_room(path, member.file_size)
        with archive.open(member) as stream:
            shape, order, dtype = _header(path, stream, member.file_size)
            data = bytearray()
            while piece := stream.read(1 << 24):
                data += piece
        return _typed(path, np.ndarray(shape, dtype, data, order=order), raw)

    archive = zipfile.ZipFile(path)  # closed with the last function that reads from it
    members = (member for member in archive.infolist() if not member.is_dir())
    return _named(
        path,
        ((m.filename.removesuffix(".npy"), partial(load, m) if m.filename.endswith(".npy") else None) for m in members),
    )


def _header(path: Path, stream: IO[bytes], length: int) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype]:
    """Before anything is allocated, the header must describe exactly the bytes that follow it."""
    npy = np.lib.format
    start = stream.read(1 << 16)
    # numpy saves E5M2 as a one-byte float, and cannot read that back.
    head = io.BytesIO(start.replace(b"'<f1'", b"'|V1'", 1))
    shape, fortran, dtype = (
        npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    )(head)
    stream.seek(head.tell())
    if dtype.hasobject:
        raise UsageError(f"{path} holds pickled Python objects, which are never loaded")
    found, needed = length - stream.tell(), math.prod(shape) * dtype.itemsize
    if found != needed:
        fault = "is truncated" if found < needed else "has data after its array"
        raise UsageError(f"{path} {fault}: {dtype} of shape {shape} takes {needed:,} bytes, and it has {found:,}")
    return shape, "F" if fortran else "C", numpy_dtype("float8_e5m2") if b"'<f1'" in start[: head.tell()] else dtype


def _typed(path: Path, array: np.ndarray, raw: RawLayout) -> np.ndarray:
    """numpy saves bfloat16 and FP8 as bare bytes. Of two bytes there is only the one such type."""
    if array.dtype.type is not np.void or array.dtype.names:
        return array
    if array.itemsize == 2:
        raw.used |= raw.dtype == "bfloat16"
        return array.view(numpy_dtype("bfloat16"))
    if raw.dtype is None or numpy_dtype(raw.dtype).itemsize != array.itemsize:
        raise UsageError(f"{path} does not record the type of its {array.itemsize}-byte elements; name it with --dtype")
    raw.used = True
    return array.view(numpy_dtype(raw.dtype))


def _torch(path: Path, _: RawLayout) -> Contents:
    import torch

    def load(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() * tensor.itemsize > path.stat().st_size:  # sparse, or expanded
            _require_room(path, tensor.numel() * tensor.itemsize)
        return tensor

    def entries(name: str, value: Any) -> Iterator[tuple[str, Callable[[], Any] | None]]:
        """Lazily, and so not by pytree: a small file can hold a list that contains itself, or 2**40 leaves."""
        numbers = value if isinstance(value, list | tuple) else [value]
        if isinstance(value, torch.Tensor):
            yield name, partial(load, value)
        elif numbers and all(isinstance(number, int | float | complex) for number in numbers):
            yield name, partial(np.asarray, value)
        elif isinstance(value, Mapping | list | tuple) and value:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from entries(f"{name}.{key}" if name else str(key), item)
        else:
            yield name, None

    mappable = zipfile.is_zipfile(path)
    if mappable:
        with zipfile.ZipFile(path) as archive:
            compressed = [member.file_size for member in archive.infolist() if member.compress_type]
        _require_room(path, sum(compressed))
        mappable = not compressed
    try:
        with warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants():
            warnings.simplefilter("ignore")
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = f"it holds {found[1]}" if found else "it is damaged, or holds other objects"
        raise UsageError(f"cannot read {path}: {cause}; only tensors and plain containers are loaded") from error
    return _named(path, entries("", saved))


def _safetensors(path: Path, _: RawLayout) -> Contents:
    from safetensors import safe_open

    opened = safe_open(path, framework="pt")
    names = opened.keys()
    return _named(path, ((name, partial(opened.get_tensor, name)) for name in names))


def _named(path: Path, entries: Iterator[tuple[str, Callable[[], Any] | None]]) -> Contents:
    contents: Contents = {}
    for name, load in islice(entries, MOST_ENTRIES + 1):
        if name in contents:
            raise UsageError(f"{path} has two entries named {name!r}")
        contents[name] = load
    if len(contents) > MOST_ENTRIES:
        raise UsageError(f"{path} has over {MOST_ENTRIES:,} entries")
    return contents


READERS: dict[str, Callable[[Path, RawLayout], Contents]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".pt": _torch,
    ".pth": _torch,
    ".safetensors": _safetensors,
    ".bin": lambda path, raw: {"": partial(raw.read, path)},
}
