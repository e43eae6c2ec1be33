"""``torch.npu``, ``Tensor.npu()``, "npu" devices and the "hccl" back end, all on the CPU; and CUDA's likewise."""

import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ... import torch_versions
from ..hosts.devices import cann_is_missing
from ..ranks.card_shapes import keep_the_job
from ..results.errors import UsageError
from .supplied import absent

NAME = "Emulated NPU"
DEVICE = torch.device("cpu")
CORES_VARIABLE = "HP_VERIFY_AI_CORES"
_ASCENDS = ("torch_npu", "shmem", "triton.language.extra.cann")
_NVIDIAS = ("nvshmem", "triton_dist.utils")
#: torch's own code calls the rest of ``torch.cuda``, and must go on finding no card.
_OF_CUDA = "Event current_device current_stream default_stream get_device_name get_device_properties set_device stream"
#: The types of device that mean the CPU.
_redirected: set[str] = set()

on_synchronize: list[Callable[[], None]] = []


def is_meant() -> bool:
    """Whether the user's code has asked for one of Ascend's packages, and so is for its Triton."""
    lacks = sys.modules.keys().isdisjoint
    return not lacks(_ASCENDS) or ("triton_dist" in sys.modules and lacks(_NVIDIAS))


def is_for_gpu() -> bool:
    return "cuda" in _redirected and not is_meant()


def ai_cores() -> int:
    """Few, since each costs time, but enough for kernels that give their cores different roles."""
    text = os.environ.get(CORES_VARIABLE, "4")
    if not text.isdecimal() or not 1 <= int(text) <= 64:
        raise UsageError(f"{CORES_VARIABLE} must be a whole number from 1 to 64, not {text!r}")
    return int(text)


def current_device() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _device_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _synchronize(device: Any = None) -> None:
    """A launch returns when it is over, so only collectives can be outstanding."""
    for callback in on_synchronize:
        callback()


class _Event:
    def __init__(self, enable_timing: bool = False, **options: Any) -> None:
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """What came before the event is over already."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        if self._time is None or end._time is None:
            raise RuntimeError("both events must be recorded first")
        return (end._time - self._time) * 1000


def _properties(device: Any = None) -> SimpleNamespace:
    cores = ai_cores()
    return SimpleNamespace(name=NAME, cube_core_num=cores, vector_core_num=2 * cores, multi_processor_count=cores)


_STREAM = SimpleNamespace(synchronize=_synchronize, query=lambda: True)
RUNTIME = {
    "Event": _Event,
    "current_device": current_device,
    "current_stream": lambda device=None: _STREAM,
    "default_stream": lambda device=None: _STREAM,
    "device": lambda device: nullcontext(),
    "device_count": _device_count,
    "empty_cache": lambda: None,
    "get_device_name": lambda device=None: NAME,
    "get_device_properties": _properties,
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "manual_seed": torch.manual_seed,
    "manual_seed_all": torch.manual_seed,
    "set_device": lambda device: None,
    "stream": lambda stream: nullcontext(),
    "synchronize": _synchronize,
}


class _Runtime(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in RUNTIME:
            raise absent(f"torch.npu.{name}")
        expect_npu()
        return RUNTIME[name]


runtime = _Runtime("torch.npu")


@cache
def _is_absent() -> bool:
    return importlib.util.find_spec("torch_npu") is None or cann_is_missing()


def install() -> None:
    """The parts that cost nothing until they are used."""
    if _is_absent():
        torch.npu = runtime  # type: ignore[attr-defined]
        torch.Tensor.npu = torch.nn.Module.npu = _to_npu  # type: ignore[attr-defined]
        torch.Tensor.is_npu = property(lambda tensor: tensor.is_cpu)  # type: ignore[attr-defined]


def expect_npu() -> None:
    if _is_absent():
        redirect("npu")


@cache
def expect_gpu() -> None:
    def second_stream(*args: Any, **kwargs: Any) -> NoReturn:
        raise absent("a second stream")

    redirect("cuda")
    vars(torch.cuda).update({name: RUNTIME[name] for name in _OF_CUDA.split()}, synchronize=_synchronize)
    torch.cuda.Stream.__new__ = second_stream  # type: ignore[method-assign]
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda value, *args, **kwargs: value  # type: ignore[method-assign, assignment]


def redirect(device_type: str) -> None:
    """From now on, let such devices mean the CPU, and their back end gloo. Each torch call takes microseconds more."""
    is_first = not _redirected
    _redirected.add(device_type)
    if not is_first:
        return
    torch_versions.push_lowest_function_mode(_NpuIsCpu())
    new_group = dist.new_group

    @wraps(new_group)
    def new_group_on_gloo(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 2:
            args = (*args[:2], _gloo(args[2]), *args[3:])
        return new_group(*args, **{key: _gloo(value) if key == "backend" else value for key, value in kwargs.items()})

    dist.new_group, dist.is_hccl_available = new_group_on_gloo, lambda: True  # type: ignore[attr-defined]
    if dist.is_initialized():
        keep_the_job()


def _gloo(backend: Any) -> Any:
    return "gloo" if isinstance(backend, str) and re.search("[hn]ccl", backend.lower()) else backend


def _to_npu(value: Any, *args: Any, **kwargs: Any) -> Any:
    expect_npu()
    return value


def _on_cpu(device: Any) -> Any:
    is_npu = type(device) is int or (isinstance(device, str) and device.partition(":")[0] in _redirected)
    return DEVICE if is_npu else device


class _NpuIsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.device and _on_cpu(args[0] if args else kwargs.get("type")) is DEVICE:
            return DEVICE
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        elif func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        elif func is torch_versions.parse_to and args:
            args = (_on_cpu(args[0]), *args[1:])
        return func(*args, **kwargs)
