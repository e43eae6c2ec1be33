"""The framework and the device. Importing this package imports no framework."""

from hyper_parallel.platform.platform import PlatformType, get_platform

__all__ = ["PlatformType", "get_platform"]
