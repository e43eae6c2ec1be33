"""Writes a report in each format that was asked for. All are drawn from its JSON form."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ..files.writing import write_atomically
from ..results import Report
from ..results.identity import slug
from ..results.report import strict_json
from ..results.stored import StoredReport
from .html import html_report
from .junit import junit_xml
from .markdown import markdown_summary

RENDERERS = {
    "json": lambda report, folder: strict_json(report),
    "html": html_report,
    "junit": lambda report, folder: junit_xml(report),
    "markdown": lambda report, folder: markdown_summary(report),
}


def write_formats(report: Report | StoredReport, paths: Mapping[str, Path]) -> None:
    content = report.to_dict() if paths else {}
    for name, path in paths.items():
        write_atomically(path, RENDERERS[name](content, path.resolve().parent))


def write_scripts(report: Report, folder: Path) -> None:
    """Each finding's standalone script is named for the finding's identity, so a later run replaces it."""
    written: Counter[str] = Counter()
    for identified in report.identified():
        for identity, finding in identified:
            if finding.script:
                stem = slug(identity.partition("/")[2]).replace("-", "_")[:200]
                written[stem] += 1
                path = folder / f"{stem}{f'_{written[stem]}' * (written[stem] > 1)}.py"
                write_atomically(path, finding.script)
                finding.script_file = str(path)
