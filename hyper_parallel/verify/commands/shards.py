"""``--shard I/N``: one job's part of a run."""

import re
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..files.fingerprints import names_of
from ..results.errors import UsageError
from ..results.report import Shard

if TYPE_CHECKING:
    from ..checks.layouts import LayoutOptions


def parse_shard(text: str | None, names: Sequence[str], *about: object) -> Shard | None:
    """``names`` and ``about`` tell this run from others, so that the gate can see whether all its shards came."""
    if text is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"a shard is I/N, with I from 1 to N, as 2/4; not {text!r}")
    names = [(names_of([name]) or [name])[0] for name in names]  # each job may have a checkout of its own
    digest = zlib.crc32(repr((names, about)).encode())
    return Shard(int(found[1]), int(found[2]), f"the run {digest:08x} of {' '.join(names[:3]) or 'all operators'}")


def shard_on_host(text: str | None, names: Sequence[str], host: object, options: "LayoutOptions") -> Shard | None:
    """``host`` tells it from other hosts, wherever each job keeps it."""
    return parse_shard(text, names, host, [mesh.shape for mesh in options.meshes], options.effort, list(options.cases))
