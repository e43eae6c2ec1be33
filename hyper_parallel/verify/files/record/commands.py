"""The files that another program is given. No audit event tells what a compiler goes on to open."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".cce", ".h", ".hh", ".hpp", ".inc", ".inl", ".asc")
SOURCE_SUFFIXES = (".py", *NATIVE_SUFFIXES)

#: These take their commands from a file.
_RECIPES = {"ninja": "build.ninja", "make": "Makefile", "cmake": "CMakeLists.txt"}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_FLAG = re.compile(r"^(-I|-isystem|-iquote|-include|@|--?[\w-]+=)")


def files_given(command: Any, folder: Any = None) -> list[str]:
    """Those among its words, and the headers that they include."""
    words = [os.fsdecode(word) for word in ([command] if isinstance(command, str | bytes | os.PathLike) else command)]
    if len(words) > 2 and words[0].endswith("sh") and words[1] == "-c":
        words = _split(words[2])
    paths = _paths(words, [os.fsdecode(folder or os.curdir)])
    folders = [os.fsdecode(folder or os.curdir), *filter(os.path.isdir, paths)]
    for name in {_RECIPES[program] for program in map(os.path.basename, words) if program in _RECIPES}:
        for recipe in filter(os.path.isfile, _paths([name], folders)):
            paths += [recipe, *_paths(_split(Path(recipe).read_text(errors="replace")), [os.path.dirname(recipe)])]
    paths += _paths(words, folders[1:]) if "cd" in words else ()
    files, folders = list(dict.fromkeys(filter(os.path.isfile, paths))), list(filter(os.path.isdir, paths))
    for file in files:
        files += [header for header in dict.fromkeys(_headers(file, folders)) if header not in files]
    return files


def _split(text: str) -> list[str]:
    """With and without the shell's quoting, which a recipe need not keep to."""
    words = re.findall(r"[^\s;&|<>()\"':=]+", text)
    with suppress(ValueError):
        words += shlex.split(text)
    return words


def _paths(words: Iterable[str], folders: list[str]) -> list[str]:
    names = dict.fromkeys(filter(None, (_FLAG.sub("", word) for word in words)))
    return [os.path.normpath(os.path.join(folder, name)) for folder in folders for name in names]


def _headers(file: str, folders: list[str]) -> Iterator[str]:
    if file.lower().endswith(NATIVE_SUFFIXES) and "site-packages" not in file and not file.startswith("/usr/include/"):
        with suppress(OSError):
            names = map(os.fsdecode, _INCLUDE.findall(Path(file).read_bytes()))
            yield from filter(os.path.isfile, _paths(names, [os.path.dirname(file), *folders]))
