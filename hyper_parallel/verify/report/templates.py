"""Renders the HTML and SVG templates, with everything that is put into them escaped."""

import re
from functools import cache
from pathlib import Path
from typing import Any

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render(name: str, **values: Any) -> str:
    return xml_safe(_environment().get_template(name).render(**values)) + "\n"


def xml_safe(text: str) -> str:
    """XML has no way to write most control characters, even escaped."""
    return _NOT_XML.sub("\ufffd", text)


@cache
def _environment() -> Any:
    from jinja2 import Environment, FileSystemLoader  # few runs need it, and a run should start quickly

    loader = FileSystemLoader(Path(__file__).parent.parent / "templates")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
