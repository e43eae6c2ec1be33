"""Renders the HTML and SVG templates, with everything that is put into them escaped."""

from functools import cache
from pathlib import Path
from typing import Any

from .widgets import plain


def render(name: str, **values: Any) -> str:
    return plain(_environment().get_template(name).render(**values)) + "\n"


@cache
def _environment() -> Any:
    from jinja2 import Environment, FileSystemLoader  # few runs need it, and a run should start quickly

    loader = FileSystemLoader(Path(__file__).parent.parent / "templates")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
