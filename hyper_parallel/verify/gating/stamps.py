"""Which code a file of coverage data was measured on. coverage.py does not record that, so we add a stamp.

A stamp is the name of a context, and so survives ``coverage combine``.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from ..files.fingerprints import PACKAGE

if TYPE_CHECKING:
    from coverage import CoverageData

_PREFIX = "hp-verify stamp "


class Stamp(NamedTuple):
    #: Where the job ran, and where it had this package.
    folder: str
    package: str
    #: As a report's.
    sources: dict[str, str]

    def place(self, measured: str) -> Path | None:
        """Where a file of that job is in this one."""
        path = PurePosixPath(measured)
        if path.is_relative_to(self.package):
            return PACKAGE / path.relative_to(self.package)
        name = os.path.relpath(path, self.folder) if path.is_absolute() else measured
        return Path(name).resolve() if name in self.sources or not name.startswith("../") else None


def stamp(data: "CoverageData", sources: Mapping[str, str]) -> None:
    data.set_context(_PREFIX + json.dumps([str(Path.cwd()), str(PACKAGE), sources]))
    # A context is stored with the first data that comes under it, even if that is none.
    (data.add_arcs if data.has_arcs() else data.add_lines)({min(data.measured_files(), default=__file__): ()})


def stamps_in(data: "CoverageData") -> list[Stamp]:
    texts = sorted(name.removeprefix(_PREFIX) for name in data.measured_contexts() if name.startswith(_PREFIX))
    return [Stamp(*json.loads(text)) for text in texts]
