"""Reads coverage.py's data from any job: which of our files each measured path is, and whether it has changed since."""

import io
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import coverage

from ..files.fingerprints import PACKAGE, PACKAGE_NAME, digest, fingerprints, name_of, path_of
from ..files.git import tracked_tests
from ..files.text import read_text
from ..results.errors import UsageError
from .reports import CurrentCode
from .stamps import stamp, stamps_in

_NO_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


class CoverageFile:
    def __init__(self, path: Path, current: CurrentCode) -> None:
        self.path, self.data = path, coverage.CoverageData(str(path))
        with as_usage_error():
            self.data.read()
            self.stamps = stamps_in(self.data)
            found = {name: file for name in self.data.measured_files() if (file := self._place(name)).is_file()}
            #: By measured path, the file here. A test's changed copy may end in the same path, and is left out.
            self.places = {name: file for name, file in found.items() if self._is_of(name, file)}
        # A file outside the project, such as one that a test wrote and then changed, says nothing of the data's age.
        unfit = map(name_of, {*found.values()} - {*self.places.values()})
        misfits = sorted(name for name in unfit if not Path(name).is_absolute())
        edited = [name for own in self.stamps for name in current.changed_since(own.sources)]
        #: The files that have changed since, as far as can be determined.
        self.changed = list(dict.fromkeys([*edited, *misfits]))

    def _is_of(self, name: str, file: Path) -> bool:
        """A stamp tells exactly, so the lines are asked only where there is none."""
        key = PACKAGE_NAME if file.is_relative_to(PACKAGE) else name_of(file)
        return any(key in own.sources for own in self.stamps) or _fits(self.data.lines(name) or [], file)

    def _place(self, name: str) -> Path:
        if not self.stamps:
            return _by_its_end(name)
        return next((file for own in self.stamps if (file := own.place(name))), Path(name))


def stamp_file(path: Path) -> int:
    """Date the data by the files as they are now, and say how many. An earlier stamp stays, and still counts."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file of coverage data")
    with as_usage_error():
        data = coverage.CoverageData(str(path))
        data.read()
        files = [Path(name).resolve() for name in data.measured_files() if Path(name).is_file()]
        ours = {name_of(file): file for file in files if not Path(name_of(file)).is_absolute()}
        if not ours:
            raise UsageError(f"{path} has no file that is here: stamp it in the job that measured, in the same folder")
        # Tests are seldom measured themselves, and yet the data is theirs.
        dated = ours | {name_of(file): file for file in tracked_tests()}
        others = {name: digest(file) or "" for name, file in dated.items() if not file.is_relative_to(PACKAGE)}
        stamp(data, fingerprints() | others)
    return len(ours)


def _by_its_end(name: str) -> Path:
    """Another job's checkout lay elsewhere: take the longest end of its path that is a file of this one."""
    path = Path(name.replace("\\", "/"))
    if path.is_file() and any(path.resolve().is_relative_to(root) for root in (Path.cwd(), PACKAGE)):
        return path.resolve()
    for start in range(path.is_absolute(), len(path.parts)):
        end = Path(*path.parts[start:])
        candidate = path_of(end.as_posix())
        # A bare name could be any library's file, unless the path is gone.
        if candidate.is_file() and (len(end.parts) > 1 or not (path.is_file() or "site-packages" in path.parts)):
            return candidate.resolve()
    return path


def _fits(lines: list[int], file: Path) -> bool:
    """Data in which a comment or a blank line ran is of another version. An empty module runs its line 1."""
    if not lines or file.suffix != ".py":
        return True
    text = dict(enumerate(read_text(file, "a Python file").split("\n"), 1))
    odd = {line for line in lines if line > 1 and text.get(line, "").strip()[:1] in ("", "#")}
    return not odd or odd <= statement_starts(file).keys()  # they may lie inside a string


def statement_starts(file: Path) -> dict[int, int]:
    """For each line of code, the line on which its statement begins. coverage.py counts only those."""
    starts: dict[int, int] = {}
    first = 0
    with suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(io.StringIO(read_text(file, "a Python file")).readline):
            if token.type == tokenize.NEWLINE:
                first = 0
            elif token.type not in _NO_CODE:
                first = first or token.start[0]
                starts |= dict.fromkeys(range(token.start[0], token.end[0] + 1), first)
    return starts


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except coverage.CoverageException as error:
        raise UsageError(f"the coverage data cannot be used: {error}") from error
