"""Chooses the object that upstream's rules get from ``get_platform()``. Upstream has these names at this path."""

import os

from hyper_parallel.platform.torch_platform import EXISTING_COMM_GROUPS, TORCH, PlatformType, TorchPlatform

__all__ = ["EXISTING_COMM_GROUPS", "PlatformType", "get_platform"]


def get_platform() -> TorchPlatform:
    """By HYPER_PARALLEL_PLATFORM, as upstream chooses. Unset, it is torch, whatever else is installed."""
    name = os.environ.get("HYPER_PARALLEL_PLATFORM", "").strip().lower()
    if name == "mindspore":
        from hyper_parallel.platform.mindspore.platform import PLATFORM

        return PLATFORM
    if name not in ("", "torch"):
        raise ValueError(f"HYPER_PARALLEL_PLATFORM must be torch or mindspore, not {name!r}")
    return TORCH
