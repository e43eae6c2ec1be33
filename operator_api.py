"""What an operator file imports. docs/operator-files.md describes each name."""

from hyper_parallel.verify.checks.operator_files.declarations import (
    InputBundle,
    LaunchPlan,
    OperatorCase,
    PrepareContext,
    RuntimeContext,
    ShmemConfig,
    ShmemEngine,
)

__all__ = [
    "InputBundle",
    "LaunchPlan",
    "OperatorCase",
    "PrepareContext",
    "RuntimeContext",
    "ShmemConfig",
    "ShmemEngine",
]
