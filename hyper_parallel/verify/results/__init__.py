"""The one result model: what ran, and what was found. Every report is a view of it."""

from .account import Account, Unchecked
from .findings import Finding
from .known import KnownFinding
from .layouts import LayoutCheck, MeshCounts
from .machine import CallInfo, Capability, OperatorInfo, environment
from .precision import Accuracy, LayerResult, PrecisionCheck
from .report import SCHEMA, Report

__all__ = [
    "SCHEMA",
    "Account",
    "Accuracy",
    "CallInfo",
    "Capability",
    "Finding",
    "KnownFinding",
    "LayerResult",
    "LayoutCheck",
    "MeshCounts",
    "OperatorInfo",
    "PrecisionCheck",
    "Report",
    "Unchecked",
    "environment",
]
