"""Writes each finding's standalone script into a folder."""

from collections import Counter
from pathlib import Path

from ..files.writing import write_atomically
from ..results import Report
from ..results.identity import slug


def write_scripts(report: Report, folder: Path) -> None:
    """A script is named for its finding's identity, so a later run replaces it."""
    written: Counter[str] = Counter()
    for identified in report.identified():
        for identity, finding in identified:
            if finding.script:
                stem = slug(identity.partition("/")[2]).replace("-", "_")[:200]
                written[stem] += 1
                path = folder / f"{stem}{f'_{written[stem]}' * (written[stem] > 1)}.py"
                write_atomically(path, finding.script)
                finding.script_file = str(path)
