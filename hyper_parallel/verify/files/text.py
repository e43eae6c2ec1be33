"""Reads a user's text file, whichever editor saved it."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from ..results.errors import UsageError

_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]


def read_text(path: Path, what: str, max_megabytes: int = 4) -> str:
    """The text, with Unix line ends. ``what`` names the kind of file, for the message about its size."""
    try:
        if not path.is_file():
            raise UsageError(f"{path} is not a file" if path.exists() else f"{path}: no such file")
        if path.stat().st_size > max_megabytes << 20:
            raise UsageError(f"{path} is larger than {max_megabytes} MB, the limit for {what}")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
    # The library's scores are for prose, and mislead on code and on short files. With no sample to score, it takes
    # the byte order mark, else UTF-8 if that is valid, else GBK before cp1252. A "coding" that the text names is
    # ignored, since editors do not update it.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or GBK")
    return re.sub("\r\n?", "\n", str(match))
