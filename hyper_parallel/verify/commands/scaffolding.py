"""``scaffold`` for a case document."""

import os
from pathlib import Path
from typing import Any

from ..checks.options import Options
from . import starter


def scaffold_document(
    document: str | os.PathLike[str], directory: str | os.PathLike[str] | None = None, **options: Any
) -> tuple[Path, Path]:
    """Write a case document's pytest file and report script. ``options`` are ``check_precision``'s for a document.

    A name that does not end in .md is the operator's, for expressions that have no document.
    """
    path = Path(document) if os.fspath(document).lower().endswith((".md", ".markdown")) else None
    if path is None:
        options["operator"] = options.get("operator") or os.fspath(document)
    return starter.scaffold_document(path, Options(**options), directory)
