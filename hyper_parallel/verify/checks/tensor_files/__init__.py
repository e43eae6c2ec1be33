"""Saved tensors: reading files and folders of them, pairing them by name, and comparing each pair."""

from .check import compare_files

__all__ = ["compare_files"]
