"""One process's reads and writes, from Python's audit events and from what is mapped into it.

Each goes to a log at once, so a crash or a kill loses nothing. A forked process writes to its parent's log.
"""

import json
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from ..fingerprints import PACKAGE, digest, library_folders, project
from .commands import SOURCE_SUFFIXES, files_given
from .loaded import differs_from_its_file

#: A module that was imported before the run, what such a module read then, and what the run read and wrote.
LOADED, KEPT, READ, WROTE = "loaded", "kept", "read", "wrote"
#: In place of a digest, where the process holds a version of the file that is no longer on disk.
REPLACED = "replaced since it was loaded"

_VERIFIER = str(PACKAGE / "verify")
_NEVER = frozenset(("site-packages", "dist-packages", "__pycache__", ".git"))
#: Outside the project a file seldom counts, so a large one is digested only once it turns out to.
_LARGE = 4 << 20
_SECONDS_BETWEEN_SCANS = 0.5


class Event(NamedTuple):
    kind: str
    #: From the project's root if it lies there, since another node may keep that elsewhere.
    path: str
    digest: str | None = None
    #: The file's ctime.
    changed_at: int = 0


class Watch:
    def __init__(self) -> None:
        self._log: int | None = None
        self._root, self._libraries = "", tuple[str, ...]()
        self._logged: set[tuple[Any, ...]] = set()
        #: By module file: its digest when it was imported, and those of the files that its code has read.
        self._modules: dict[str, dict[str, str | None]] = {}
        #: By path and ctime, those of mapped files.
        self._digests: dict[tuple[str, int], str | None] = {}
        self._has_loaded, self._scanned_at = False, 0.0
        self._thread = threading.local()
        self._handlers: dict[str, Callable[..., object]] = {
            "open": self._opened,
            "exec": self._executed,
            "import": lambda name, file, *_: self._linked(file) if file else None,
            "ctypes.dlopen": self._linked,
            "sqlite3.connect": lambda file: self._opened(file, None, os.O_RDWR),
            "os.rename": lambda old, new, *_: self._note(WROTE, new),
            "subprocess.Popen": lambda program, words, folder, _: self._started(words, folder),
            "os.posix_spawn": lambda program, words, _: self._started(words),
            "os.exec": lambda program, words, _: self._started(words),
            "os.system": lambda line: self._started(["sh", "-c", line]),
        }

    def install(self) -> None:
        """From now on it knows which version of a module is imported. Python cannot remove an audit hook."""
        if self._libraries:
            return
        self._libraries, handlers = library_folders(), self._handlers

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers or self._has_loaded:
                self._on_event(event, arguments)

        sys.addaudithook(hook)

    def log_to(self, descriptor: int | None) -> int | None:
        """Returns the log that it had. The new one begins with the modules that are imported already."""
        self.install()
        before, self._log, self._root, self._logged = self._log, descriptor, os.path.join(project(), ""), set()
        if descriptor is not None:
            with self.paused():
                for name, module in list(sys.modules.items()):
                    # The verifier runs a user's file anew each time, under a new name.
                    if issubclass(type(module), ModuleType) and not name.startswith("_user_folder_"):
                        self._note_loaded(module)
        return before

    def note(self, path: str | os.PathLike[str]) -> None:
        """As if it were read now."""
        with self.paused():
            self._note(READ, path)

    def note_mapped(self, if_due: bool = False) -> None:
        """The libraries that others brought in, and files that compiled code has mapped."""
        if self._log is None or (if_due and time.monotonic() < self._scanned_at + _SECONDS_BETWEEN_SCANS):
            return
        self._has_loaded, self._scanned_at = False, time.monotonic()
        with self.paused(), suppress(OSError):
            for name in self._mapped():
                path = name.removesuffix(" (deleted)")
                self._note(READ, path, None if path == name else REPLACED)

    def digest_mapped(self) -> None:
        """In a fork server, so that each rank need not digest the system's libraries again."""
        with self.paused(), suppress(OSError):
            for path in self._mapped():
                if (names := self._names(path)) and os.path.isfile(path) and (own := os.stat(path)).st_size < _LARGE:
                    self._digests[names[0], own.st_ctime_ns] = digest(Path(path))

    def _mapped(self) -> list[str]:
        with open("/proc/self/maps", "rb") as maps:
            names = {line[line.find(b"/") : -1] for line in maps if b"/" in line}
        return [name for name in map(os.fsdecode, names) if not name.startswith(self._libraries)]

    def add(self, lines: bytes | None) -> None:
        """Another process's log."""
        if self._log is not None and lines:
            os.write(self._log, lines[: lines.rfind(b"\n") + 1])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What this thread reads meanwhile is no part of the run."""
        before, self._thread.busy = getattr(self._thread, "busy", False), True
        try:
            yield
        finally:
            self._thread.busy = before

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if getattr(self._thread, "busy", False):
            return
        with self.paused():
            self._thread.caller = sys._getframe().f_back.f_back  # type: ignore[union-attr]
            try:
                if self._has_loaded:
                    self.note_mapped()
                if event in self._handlers:
                    self._handlers[event](*arguments)
            except _OldBytecode:
                raise
            except (OSError, TypeError, ValueError):  # the call itself will say what is wrong with its arguments
                pass
            finally:
                self._thread.caller = None

    def _opened(self, file: Any, mode: object, flags: int) -> None:
        if isinstance(file, int) or (path := os.fsdecode(file)).startswith(self._libraries):
            return
        if path.endswith(".pyc") and self._log is not None and _is_importing(self._thread.caller):
            with suppress(ValueError):  # it has no source
                source = source_from_cache(path)
                if self._names(source) and os.stat(source).st_ctime_ns >= os.stat(path).st_mtime_ns:
                    raise _OldBytecode
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._note(WROTE, path)
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            self._read(path)

    def _executed(self, code: object) -> None:
        """This tells of a module even if it came from its bytecode."""
        if isinstance(code, CodeType) and self._names(path := code.co_filename) and os.path.isfile(path):
            if _is_importing(self._thread.caller):
                self._modules[path] = {path: digest(Path(path))}
            self._note(READ, path)

    def _linked(self, library: Any) -> None:
        if library is not None and os.sep in os.fsdecode(library):  # or it is searched for, and the maps will tell
            self._read(os.fsdecode(library))
        self._has_loaded = self._log is not None

    def _started(self, words: Any, folder: Any = None) -> None:
        for path in files_given(words, folder) if self._log is not None else ():
            self._read(path)
            if not path.lower().endswith(SOURCE_SUFFIXES):  # it may be the output
                self._note(WROTE, path)

    def _read(self, path: str) -> None:
        """A module may keep what it reads, and so carry it into a later run."""
        if not (self._names(path) and os.path.isfile(path)):
            return
        found, frame = self._note(READ, path), self._thread.caller
        while frame is not None and not frame.f_code.co_filename.startswith(_VERIFIER) and not _is_importing(frame):
            own = self._modules.get(frame.f_code.co_filename)
            is_loading = frame.f_code.co_name == "<module>"
            if own is not None and path != frame.f_code.co_filename and (found or (is_loading and self._log is None)):
                own[os.path.abspath(path)] = found = found or digest(Path(path))
            frame = frame.f_back

    def _note_loaded(self, module: ModuleType) -> None:
        path = object.__getattribute__(module, "__dict__").get("__file__")  # a lazy module is not to load for this
        if isinstance(path, str) and not path.startswith(self._libraries) and self._names(path):
            if path not in self._modules:
                self._modules[path] = {path: REPLACED if differs_from_its_file(module) else digest(Path(path))}
            for file, own in self._modules[path].items():
                self._note(LOADED if file == path else KEPT, file, own)

    def _names(self, file: str) -> list[str]:
        """None for a library's. A file that is reached through a link has two, since the link may change as well."""
        path = os.path.abspath(file)
        if path.startswith(self._libraries) or _is_never_a_source(path):
            return []
        real = os.path.realpath(file)
        if real.startswith(self._libraries) or _is_never_a_source(real):
            return []
        return [real, path] if path != real == os.path.realpath(path) else [real]

    def _note(self, kind: str, file: Any, known: str | None = None) -> str | None:
        """Returns the digest, if this is news."""
        if self._log is None or not (names := self._names(os.fsdecode(file))):
            return None
        changed_at = 0
        if kind != WROTE:
            try:
                status = os.stat(file)
            except OSError:
                return None
            if not stat.S_ISREG(status.st_mode):
                return None
            changed_at = status.st_ctime_ns
        if (key := (kind, *names, changed_at, known)) in self._logged:
            return None
        self._logged.add(key)
        if kind != WROTE and (status.st_size < _LARGE or any(name.startswith(self._root) for name in names)):
            known = known or self._digests.get((names[0], changed_at)) or digest(Path(names[0]))
        events = [Event(kind, name.removeprefix(self._root), known, changed_at) for name in names]
        os.write(self._log, "".join(f"{json.dumps(event)}\n" for event in events).encode())
        return known


class _OldBytecode(OSError):
    """Python then compiles the source. By itself it misses an edit that keeps the size and the second."""


def _is_importing(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.startswith("<frozen importlib")


def _is_never_a_source(path: str) -> bool:
    return not _NEVER.isdisjoint(path.split(os.sep)) or ".egg-info/" in path


WATCH = Watch()
