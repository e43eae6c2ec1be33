"""Layout replay: enumerate cases, run them on simulated ranks, judge the results, and explain what failed."""

from .check import DEFAULT_MESHES, LayoutOptions, check_rules

__all__ = ["DEFAULT_MESHES", "LayoutOptions", "check_rules"]
