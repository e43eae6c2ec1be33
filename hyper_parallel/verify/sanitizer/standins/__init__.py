"""Import hooks: Triton is set up when it is first imported, and stand-ins appear for the cards' absent packages."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ...hosts.devices import cann_is_missing
from ...results.errors import UsageError
from .. import npu
from ..npu import expect_gpu, expect_npu
from ..requirements import HOW_TO_INSTALL, prefer_own
from ..supplied import absent, noted, supplied

__all__ = ["HOW_TO_INSTALL", "TritonMissing", "expect_gpu", "expect_npu", "install"]

#: By the name that users import: the module here whose public names it has. Each may have submodules.
_STAND_INS = {
    "cuda": None,
    "nvshmem": None,
    "nvshmem.core": "nvshmem",
    "shmem": "aclshmem",
    "torch_npu": None,
    "torch_npu.npu": None,
    "triton.language.extra.cann": None,
    "triton.language.extra.cann.extension": "extension",
    "triton_dist": None,
    "triton_dist.kernels": None,
    "triton_dist.kernels.nvidia": None,
    "triton_dist.kernels.nvidia.common_ops": "block_calls",
    "triton_dist.language": "distributed",
    "triton_dist.language.distributed_ops": "distributed",
    "triton_dist.language.extra": None,
    "triton_dist.language.extra.ascend": None,
    "triton_dist.language.extra.ascend.aclshmem_constants": "constants",
    "triton_dist.language.extra.ascend.algorithm": "swizzles",
    "triton_dist.language.extra.ascend.libaclshmem_device": "device_library",
    "triton_dist.language.extra.libshmem_device": "device_library",
    "triton_dist.language.extra.language_extra": "block_calls",
    "triton_dist.utils": "nvshmem",
}
_ROOTS = ("cuda", "nvshmem", "shmem", "torch_npu", "triton_dist", "triton.language.extra.cann")
_SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"


class TritonMissing(UsageError, ModuleNotFoundError):
    """Code that can do without Triton catches it as an ImportError."""


def install(start: Callable[[], None]) -> None:
    """``start`` is called once Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    prefer_own()
    npu.install()
    # Last, so that a real package wins, unless there is no CANN for Ascend's packages to load.
    sys.meta_path.insert(0 if cann_is_missing() else len(sys.meta_path), _StandIns())
    for name, then in (("triton", start), (_SYMMETRIC_MEMORY, _replace_symmetric_memory)):
        if sys.modules.get(name) is not None:
            then()
        else:
            sys.meta_path.insert(0, _AfterImport(name, then))


def _replace_symmetric_memory() -> None:
    from . import symmetric_memory

    vars(sys.modules[_SYMMETRIC_MEMORY]).update(
        {name: getattr(symmetric_memory, name) for name in symmetric_memory.__all__}
    )


def _is_imported_by_user() -> bool:
    """torch and Triton try CUDA's packages to learn whether there is a card."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    importer = next((name for name in names if "importlib" not in name and name != __name__), "")
    return importer.partition(".")[0] not in ("torch", "triton")


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, start: Callable[[], None]) -> None:
        self._name, self._start = name, start

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _ThenStart(spec.loader, self._start)
            return spec
        if name != "triton" or sys._getframe(2).f_code.co_name == "find_spec":  # somebody only asks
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
        if name == "cuda" and (PathFinder.find_spec(name) or not _is_imported_by_user()):
            return None
        return ModuleSpec(name, self, origin="emulated", is_package=True) if inside or name in _ROOTS else None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name in _STAND_INS else noted(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in _STAND_INS:
            return
        expect_gpu() if name in ("cuda", "nvshmem", "triton_dist.utils") else expect_npu()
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
            if (own := supplied(f"{name}.{attribute}")) is None:
                raise absent(f"{name}.{attribute}")
            return own

        module.__getattr__ = look_up  # type: ignore[method-assign]
