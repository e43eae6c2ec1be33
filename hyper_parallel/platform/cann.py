"""torch_npu on a machine without CANN. torch imports it by itself, and then fails to import at all."""

import ctypes
import os
from importlib.machinery import PathFinder

_LIBRARY = "libhccl.so"


def is_missing() -> bool:
    """Whether torch_npu is installed and cannot load. Neither it nor torch is imported to find out."""
    found = PathFinder.find_spec("torch_npu")
    if found is None or not found.submodule_search_locations:
        return False
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if any(os.path.exists(os.path.join(folder, _LIBRARY)) for folder in folders):
        return False
    try:
        ctypes.CDLL(_LIBRARY)  # the loader has other places to look
    except OSError:
        return True
    return False


def keep_torch_importable() -> None:
    if is_missing():
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
