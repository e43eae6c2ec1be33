"""``--shard I/N``: one job's part of a run."""

import re
import zlib
from collections.abc import Sequence
from typing import TypeVar

from ..errors import UsageError
from ..results.report import Shard

T = TypeVar("T")


def parse_shard(text: str | None, names: Sequence[str], *about: object) -> Shard | None:
    """``names`` and ``about`` tell this run from others, so that the gate can see whether all its shards came."""
    if text is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"a shard is I/N, with I from 1 to N, as 2/4; not {text!r}")
    digest = zlib.crc32(repr((list(names), about)).encode())
    return Shard(int(found[1]), int(found[2]), f"the run {digest:08x} of {' '.join(names[:3]) or 'all operators'}")
