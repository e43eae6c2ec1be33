"""Writes a report so that a reader sees the old file or the new one, never half of either."""

import os
import secrets
from pathlib import Path

from ..results.errors import UsageError


def require_writable(path: Path) -> None:
    """Fail before a long run, not after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    existing = next(folder for folder in path.resolve().parents if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"cannot write {path}: {existing} is not a writable folder")


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _is_stream(path: Path) -> bool:
    """/dev/stdout or a pipe must be written to, not replaced."""
    return path.exists() and not path.is_file()
