"""Loads the verifier's plugin. Where it cannot, other tests still run, and ours fail with the cause."""

import pytest

from .clash import obstacle

_CAUSE = obstacle()
pytest_plugins = [] if _CAUSE else ["hyper_parallel.verify.pytest_plugin"]


def pytest_report_header() -> list[str]:
    return [f"hp-verify is off: {_CAUSE}"] if _CAUSE else []


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> None:
    if _CAUSE and name == "HP_SPECS":
        raise collector.CollectError(f"HP_SPECS cannot be checked: {_CAUSE}")
