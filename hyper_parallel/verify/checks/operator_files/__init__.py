"""Operator files: every case checked on every rank, and then timed. The parent steers, and needs no torch."""

from .launcher import OperatorOptions, check_operator_file

__all__ = ["OperatorOptions", "check_operator_file"]
