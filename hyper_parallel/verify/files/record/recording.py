"""From the log of a run, over all its processes, to the files on which its verdict rests."""

import json
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import ClassVar, ParamSpec

from ...results import Report
from ..fingerprints import (
    CODE_SUFFIXES,
    PACKAGE,
    PACKAGE_NAME,
    SEVERAL_VERSIONS,
    digest,
    fingerprints,
    name_of,
    path_of,
    project,
)
from ..git import tracked
from .commands import SOURCE_SUFFIXES
from .watch import KEPT, LOADED, READ, WATCH, WROTE, Event

P = ParamSpec("P")

_LOCK, _RESOURCES = threading.Lock(), ExitStack()


class Recording:
    current: ClassVar["Recording | None"] = None

    def __init__(self, log: int) -> None:
        self._log, self._began = log, os.fstat(log).st_ctime_ns
        self._project, self._given = project(), fingerprints()
        self.users = 0
        self._folders: list[Path] = []
        self._whole: list[Path] = []
        self._files: set[Path] = set()

    @classmethod
    def running(cls) -> "Recording":
        assert cls.current is not None, "a command that checks files is to be @recorded"
        return cls.current

    def include(self, files: Iterable[str | os.PathLike[str]]) -> None:
        """These files count whatever the run does. So does what it reads in their folders, even outside the project."""
        paths = [Path(file) for file in files if os.path.isfile(file)]
        for path in paths:
            WATCH.note(path)
        apart = [path for path in paths if not any(map(path.resolve().is_relative_to, (PACKAGE, *self._whole)))]
        self._given |= {name_of(path): own for path in apart if (own := digest(path))}
        self._files |= {path.resolve() for path in paths}
        self._folders += dict.fromkeys(path.resolve().parent for path in paths)

    def include_whole(self, folders: Sequence[Path], beside: Path) -> None:
        """One digest stands for all the code in each of ``folders``. What the run reads under ``beside`` counts too."""
        self._given |= fingerprints(folders)
        self._whole += [folder.resolve() for folder in folders]
        self._folders += [beside, *self._whole]

    @contextmanager
    def helpers_of(self, source: Path | None) -> Iterator[list[Path]]:
        """Afterwards the list has that file, and the Python in its folder or below that the block's ranks loaded."""
        files: list[Path] = []
        start = os.fstat(self._log).st_size
        yield files
        if source is not None:
            read = [
                path for path, own in self._events(start).items() if own[-1].kind == READ and self._counts(path, own)
            ]
            helpers = [path for path in read if path.suffix == ".py" and path.is_relative_to(source.resolve().parent)]
            files += dict.fromkeys(path.resolve() for path in (source, *sorted(helpers)))

    def complete(self, report: Report) -> None:
        """Give the report its sources."""
        self._given |= report.sources  # a checkout's process has made its own
        report.sources = self.sources()
        old = [path for path, own in self._events().items() if any(each.kind == LOADED for each in own)]
        for name in map(name_of, old):
            if name in report.sources and report.sources[name] != digest(path_of(name)):
                report.notes.append(f"{name} has changed since this process imported it, so the report is stale")

    def sources(self) -> dict[str, str]:
        WATCH.note_mapped()
        events = {path: own for path, own in self._events().items() if self._counts(path, own)}
        # No event tells of a file that a compiler or compiled code wrote. It is newer than the run, and not git's.
        new = [path for path, own in events.items() if self._is_new(own) and not self._is_source(path)]
        made = set(new) - tracked(new)
        sources = dict(self._given)
        for path, own in sorted(events.items()):
            reads = [each for each in own if each.kind in (LOADED, READ)] or [own[-1]]
            versions = {each.digest or digest(path) for each in reads} - {None}
            if path not in made and versions and not (name := name_of(path, follow=False)).startswith(PACKAGE_NAME):
                sources[name] = str(versions.pop()) if len(versions) == 1 else SEVERAL_VERSIONS
        return sources

    def _events(self, start: int = 0) -> dict[Path, list[Event]]:
        events = defaultdict(list)
        for line in os.pread(self._log, os.fstat(self._log).st_size, start).splitlines():
            event = Event(*json.loads(line))
            events[self._project / event.path].append(event)
        return events

    def _counts(self, path: Path, events: Sequence[Event]) -> bool:
        if path.suffix in CODE_SUFFIXES and any(map(path.is_relative_to, self._whole)):
            return False
        if path in self._files:
            return True
        kinds = {each.kind for each in events}
        if kinds == {WROTE} or not any(map(path.is_relative_to, (self._project, *self._folders))):
            return False
        if self._is_new(events):
            return WROTE not in kinds and path.exists()
        # Code that was there before is what ran, whoever changes it afterwards.
        is_unchanged = path.exists() and path.stat().st_ctime_ns <= self._began
        return WROTE not in kinds or is_unchanged or self._is_source(path)

    def _is_new(self, events: Sequence[Event]) -> bool:
        """Whether it changed after the run began, and before it was first read."""
        return min((each.changed_at for each in events if each.kind in (LOADED, KEPT, READ)), default=0) > self._began

    def _is_source(self, path: Path) -> bool:
        return path in self._files or path.suffix.lower() in SOURCE_SUFFIXES


@contextmanager
def recording() -> Iterator[Recording]:
    """A process has one at a time. Commands within one another, or in several threads, share it."""
    with _LOCK:
        if Recording.current is None:
            # The log has no name, so a killed run leaves nothing behind.
            log = _RESOURCES.enter_context(tempfile.TemporaryFile("a+b")).fileno()  # noqa: SIM115
            Recording.current = Recording(log)
            _RESOURCES.callback(WATCH.log_to, WATCH.log_to(log))
        record = Recording.current
        record.users += 1
    try:
        yield record
    finally:
        with _LOCK:
            record.users -= 1
            if not record.users:
                Recording.current = None
                _RESOURCES.close()


def recorded(command: Callable[P, Report]) -> Callable[P, Report]:
    """The command's report gets its sources."""
    WATCH.install()  # before the caller imports any more of its own modules

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> Report:
        with recording() as record:
            report = command(*args, **kwargs)
            record.complete(report)
        return report

    return run
