"""The pytest plugin. It loads in every pytest run of the environment, so it imports nothing heavy until used.

A test module that defines ``HP_SPECS``, a list of specs, operator names or rule files, gets a test for each of
them on each mesh. The ``hp_ranks`` fixture runs a function on N ranks.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from .errors import UsageError


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hp-verify")
    group.addoption("--hp-mesh", action="append", metavar="2x4", help="a mesh for HP_SPECS, in place of the defaults")
    group.addoption("--hp-effort", type=float, default=1.0, metavar="N", help="scale the number of cases")
    group.addoption("--hp-seed", type=int, default=0, metavar="N", help="choose the values and the sampled cases")


@pytest.fixture
def hp_ranks() -> Callable[..., list[Any]]:
    """``hp_ranks(function, size, *args, real=False)`` lists each rank's result, and raises if a rank fails."""
    from .ranks import run_on_ranks

    return run_on_ranks


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> list[pytest.Item] | None:
    if name != "HP_SPECS":
        return None
    if not isinstance(obj, list | tuple) or not obj:
        raise collector.CollectError("HP_SPECS must be a list of specs, operator names or rule files, and not empty")
    return list(_items(collector, obj))


def _items(collector: pytest.Collector, targets: list[Any] | tuple[Any, ...]) -> Iterator[pytest.Item]:
    from .layouts import DEFAULT_MESHES

    option = collector.config.getoption
    meshes = option("--hp-mesh") or [str(mesh) for mesh in DEFAULT_MESHES]
    # The meshes share about twice the effort of one command, since each test starts cold.
    effort = option("--hp-effort") * min(1, 2 / len(meshes))
    for target in targets:
        is_text = isinstance(target, str | os.PathLike)
        label = Path(target).stem if is_text else getattr(target, "name", None)
        if label is None:
            raise collector.CollectError(f"HP_SPECS holds {target!r}, which is no spec, operator name or rule file")
        beside = collector.path.parent / target if is_text else None
        for mesh in meshes:
            options = {"meshes": [mesh], "effort": effort, "seed": option("--hp-seed")}
            chosen = beside if beside is not None and beside.is_file() else target
            yield RuleItem.from_parent(collector, name=f"test_layouts[{label}-{mesh}]", target=chosen, options=options)


class RuleItem(pytest.Item):
    def __init__(self, *, target: Any, options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._target, self._options = target, options

    def runtest(self) -> None:
        from .testing import assert_rule

        assert_rule(self._target, **self._options)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, AssertionError | UsageError):
            return str(excinfo.value).strip()
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
