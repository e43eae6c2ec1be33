"""Import hooks: Triton is set up when it is first imported, and stand-ins appear where Ascend's packages are absent."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ...hosts.devices import cann_is_missing
from ...results.errors import UsageError
from .. import npu
from ..npu import expect_npu
from ..requirements import HOW_TO_INSTALL, prefer_own

__all__ = ["HOW_TO_INSTALL", "TritonMissing", "expect_npu", "install"]

#: By the name that users import: the module here whose public names it has. Each may have submodules.
_STAND_INS = {
    "shmem": "aclshmem",
    "torch_npu": None,
    "torch_npu.npu": None,
    "triton.language.extra.cann": None,
    "triton.language.extra.cann.extension": "extension",
    "triton_dist": None,
    "triton_dist.language": "distributed",
    "triton_dist.language.distributed_ops": "distributed",
    "triton_dist.language.extra": None,
    "triton_dist.language.extra.ascend": None,
    "triton_dist.language.extra.ascend.aclshmem_constants": "constants",
    "triton_dist.language.extra.ascend.algorithm": "swizzles",
    "triton_dist.language.extra.ascend.libaclshmem_device": "device_library",
    "triton_dist.language.extra.libshmem_device": "device_library",
}


class TritonMissing(UsageError, ModuleNotFoundError):
    """Code that can do without Triton catches it as an ImportError."""


class NotEmulated(UsageError, ModuleNotFoundError):
    pass


def install(start: Callable[[], None]) -> None:
    """``start`` is called once Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    prefer_own()
    npu.install()
    # Last, so that a real package wins, unless there is no CANN for Ascend's packages to load.
    sys.meta_path.insert(0 if cann_is_missing() else len(sys.meta_path), _StandIns())
    if sys.modules.get("triton") is not None:
        start()
    else:
        sys.meta_path.insert(0, _TritonHook(start))


class _TritonHook(MetaPathFinder):
    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "triton":
            return None
        spec = PathFinder.find_spec(name)
        if spec is not None and spec.origin is not None:
            spec.loader = _ThenStart(spec.loader, self._start)
            return spec
        if sys._getframe(2).f_code.co_name == "find_spec":  # somebody only asks
            return None
        raise TritonMissing(f"this kernel needs Triton: {HOW_TO_INSTALL}")


class _ThenStart(Loader):
    def __init__(self, loader: Any, start: Callable[[], None]) -> None:
        self._loader, self._start = loader, start

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent = sys.modules.get(name.rpartition(".")[0])
        inside = getattr(parent, "__loader__", None) is self
        if name in _STAND_INS and (
            inside or name in ("shmem", "torch_npu", "triton_dist", "triton.language.extra.cann")
        ):
            return ModuleSpec(name, self, origin="emulated", is_package=True)
        if inside:
            raise NotEmulated(f"{name} is not supported on emulated ranks")
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        expect_npu()
        if name.startswith("triton"):
            triton = importlib.import_module("triton")
            vars(module).update({"jit": triton.jit} if name == "triton_dist" else {})
        if name == "torch_npu.npu":
            sys.modules[name] = npu.runtime
        if source := _STAND_INS[name]:
            ours = importlib.import_module(f".{source}", __name__)
            vars(module).update({each: getattr(ours, each) for each in ours.__all__}, __all__=ours.__all__)

        def look_up(attribute: str) -> Any:
            if f"{name}.{attribute}" in _STAND_INS:
                return importlib.import_module(f"{name}.{attribute}")
            raise npu.absent(f"{name}.{attribute}")

        module.__getattr__ = look_up  # type: ignore[method-assign]
