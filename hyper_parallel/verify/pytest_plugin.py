"""The pytest plugin. It loads in every pytest run of the environment, so it imports nothing heavy until used.

A test module that defines ``HP_SPECS``, a list of specs, operator names or rule files, gets a test for each of
them on each mesh. The ``hp_ranks`` fixture runs a function on N ranks, and ``hp_device`` runs a test on each device.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from .results.errors import UsageError

#: The marks by which upstream's Jenkins selects system tests.
_PLATFORMS = {"cpu": ["cpu_linux"], "cuda": ["platform_gpu"], "npu": ["platform_ascend", "platform_ascend910b"]}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hp-verify")
    group.addoption("--hp-mesh", action="append", metavar="2x4", help="a mesh for HP_SPECS, in place of the defaults")
    group.addoption("--hp-effort", type=float, default=1.0, metavar="N", help="scale the number of cases")
    group.addoption("--hp-seed", type=int, default=0, metavar="N", help="choose the values and the sampled cases")
    group.addoption("--hp-device", action="append", choices=list(_PLATFORMS), help="only this device for hp_device")


def pytest_configure(config: pytest.Config) -> None:
    marks = {
        **{mark: f"runs on {device}" for device, own in _PLATFORMS.items() for mark in own},
        **{f"level{level}": "how often it runs; level0 is for every merge" for level in range(5)},
        **dict.fromkeys(("onecard", "allcards"), "how many cards it needs"),
        **dict.fromkeys(("essential", "unessential"), "whether a merge waits for it"),
    }
    for mark, meaning in marks.items():
        config.addinivalue_line("markers", f"{mark}: {meaning}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "hp_device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--hp-device") or _PLATFORMS
        each = [pytest.param(name, marks=[getattr(pytest.mark, mark) for mark in _PLATFORMS[name]]) for name in chosen]
        metafunc.parametrize("hp_device", each, indirect=True)


@pytest.fixture
def hp_device(request: pytest.FixtureRequest) -> str:
    """Each of "cpu", "cuda" and "npu" in turn. One that is absent is skipped, unless --hp-device asked for it."""
    from .hosts import devices

    found = devices.probe(request.param)
    if not found.count:
        (pytest.fail if request.config.getoption("--hp-device") else pytest.skip)(f"no {request.param}: {found.detail}")
    return request.param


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
    from .checks.layouts.planning import DEFAULT_MESHES

    option = collector.config.getoption
    meshes = option("--hp-mesh") or [str(mesh) for mesh in DEFAULT_MESHES]
    # The meshes share about twice the effort of one command, since each test starts cold.
    effort = option("--hp-effort") * min(1, 3 / len(meshes))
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
        from .commands.verifying import assert_rule

        assert_rule(self._target, **self._options)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, AssertionError | UsageError):
            from .report.widgets import plain

            return plain(str(excinfo.value)).strip()
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
