"""A file or a folder as a set of named tensors, and names that agree between sets."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from ...results.errors import UsageError
from ...standards.operands import Operand, operand
from .raw import RawLayout
from .readers import READERS, Contents, read, reading


class Entry(NamedTuple):
    file: Path
    member: str


@dataclass
class TensorSet:
    path: Path
    raw: RawLayout
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Files and entries that are no tensors.
    ignored: list[str] = field(default_factory=list)
    #: The files of an unknown kind, by their paths in the folder.
    other_files: list[str] = field(default_factory=list)
    # One file is open at a time, so a folder may hold more than the memory or the descriptors would.
    _open: tuple[Path, Contents] | None = None

    def contents(self, file: Path) -> Contents:
        if self._open is None or self._open[0] != file:
            self._open = file, read(file, self.raw)
        return self._open[1]

    def load(self, name: str) -> Operand:
        file, member = self.entries[name]
        with reading(file):
            load = self.contents(file)[member]
            assert load is not None
            return operand(load(), f"{member} in {file}" if member else str(file))


def open_sets(paths: Sequence[tuple[Path, RawLayout]]) -> list[TensorSet]:
    """A tensor's name is its file's path in the folder, less the suffix, and then its name in that file."""
    sets = [TensorSet(path, raw) for path, raw in paths]
    found = [list(_files(each)) for each in sets]
    # Where x.npy lies beside x.pt, the suffix is part of the name.
    repeated = {stem for files in found for stem, count in Counter(stem for stem, _ in files).items() if count > 1}
    listed = [
        [(stem + file.suffix * (stem in repeated), file, _members(each, file)) for stem, file in files]
        for each, files in zip(sets, found)
    ]
    # A file's only tensor needs no name of its own to match a file that has none, such as a .npy.
    nameless = {stem for files in listed for stem, _, members in files if members == [""]}
    for each, files in zip(sets, listed):
        for stem, file, members in files:
            for member in members:
                name = stem if stem in nameless and len(members) == 1 else "/".join(filter(None, (stem, member)))
                if each.entries.setdefault(name, Entry(file, member)) != (file, member):
                    raise UsageError(f"{each.path} has two tensors named {name!r}")
        if not each.entries:
            raise UsageError(f"{each.path} holds no tensor, so there is nothing to compare")
    return sets


def in_natural_order(names: set[str]) -> list[str]:
    """rank2 before rank10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def _members(tensors: TensorSet, file: Path) -> list[str]:
    contents = tensors.contents(file)
    tensors.ignored += [f"{name} in {file}" if name else str(file) for name, load in contents.items() if load is None]
    return [name for name, load in contents.items() if load is not None]


def _files(tensors: TensorSet) -> Iterator[tuple[str, Path]]:
    def unreadable(error: OSError) -> NoReturn:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error

    root = tensors.path
    try:
        root.stat()
    except OSError as error:
        unreadable(error)
    if not root.is_dir():
        yield "", root
        return
    for folder, folders, names in os.walk(root, onerror=unreadable, followlinks=True):
        here = Path(folder)
        above = {each.resolve() for each in (here, *here.parents)}
        folders[:] = sorted(name for name in folders if not _hidden(name) and (here / name).resolve() not in above)
        for file in sorted(here / name for name in names if not _hidden(name)):
            if file.suffix.lower() in READERS:
                yield file.relative_to(root).with_suffix("").as_posix(), file
            else:
                tensors.ignored.append(str(file))
                tensors.other_files.append(file.relative_to(root).as_posix())


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")
