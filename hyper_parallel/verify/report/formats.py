"""Writes a report in each format that was asked for. All are drawn from its JSON form."""

from collections.abc import Mapping
from pathlib import Path

from ..files.writing import write_atomically
from ..results.report import strict_json
from .html import html_report
from .junit import junit_xml
from .markdown import markdown_summary
from .outline import Json

_RENDERERS = {
    "json": lambda report, folder: strict_json(report),
    "html": html_report,
    "junit": lambda report, folder: junit_xml(report),
    "markdown": lambda report, folder: markdown_summary(report),
}


def write_formats(report: Json, paths: Mapping[str, Path | None]) -> None:
    for name, path in paths.items():
        if path is not None:
            write_atomically(path, _RENDERERS[name](report, path.resolve().parent))
