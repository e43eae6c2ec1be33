"""The operator layer: distributed tensors, layout rules and dispatch.

Python runs this before any of its parts, so it is where they are joined. None of them imports one above it.
"""

from types import ModuleType

import hyper_parallel.core.shard._op_dispatch  # noqa: F401  (registers the rules, and installs itself as DTensor's hook)
from hyper_parallel.core.dtensor.base import PLUGINS


def _mindspore() -> ModuleType:
    import hyper_parallel.core.mindspore as plugin

    return plugin


PLUGINS["mindspore"] = _mindspore
