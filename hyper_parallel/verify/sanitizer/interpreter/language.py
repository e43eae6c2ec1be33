"""The language as Ascend's Triton has it, and the driver of an emulated card."""

import dataclasses
import importlib
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from .. import npu
from ..arithmetic import library_function
from ..scheduler import unsupported
from ..supplied import absent
from .device import Device

#: What Ascend's Triton adds to the language. Unlike a misspelt name, it is no fault of the kernel.
_ASCEND_ONLY = ("compile_hint", "extract_slice", "get_element", "insert_slice", "multibuffer", "parallel", "sync_block")
#: Triton tunes anew for each dtype, so one run can try three configurations.
_TUNING_TURNS = {torch.float16: 1, torch.bfloat16: 2}


def install(device: Device) -> None:
    # The interpreter does this anew for each launch and each call of a device function, and it takes milliseconds.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    # It has made this print itself, whose signature Gluon asks for and Python 3.10 cannot give.
    tl.static_print = tl.core.static_print = lambda *values, **options: print(*values, **options)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it asserts only when debugging

    tl.core.validate_block_shape = _any_lengths
    TritonSemantic.arange = _arange
    for name, function in inspect.getmembers(libdevice, inspect.isfunction):
        setattr(libdevice, name, library_function(name) or _refuse(f"libdevice.{function.__name__}"))
    tl.__getattr__ = _missing
    for name in ("extract_slice", "get_element", "insert_slice"):
        setattr(tl.tensor, name, lambda *args, name=name, **kwargs: _missing(name)(*args, **kwargs))
    interpreter.InterpreterBuilder.create_inline_asm = _refuse("inline assembly")
    interpreter.InterpreterBuilder.create_extern_elementwise = _refuse("a call of an external library")

    def one_by_seed(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[int]:
        """Any configuration may win on a card, but all ranks must agree, and trial launches would wait for ever."""
        place = tuner.configs.index(config) if config in tuner.configs else 0
        code, dtypes = tuner.base_fn.__code__, (getattr(each, "dtype", None) for each in (*args, *kwargs.values()))
        device.watcher.advice[((code.co_filename, code.co_firstlineno),)] = (
            f"{code.co_name} has {len(tuner.configs)} autotuned configurations, and each dtype runs one of them. "
            "Other values of --seed pick the others."
        )
        turn = next((_TUNING_TURNS[dtype] for dtype in dtypes if dtype in _TUNING_TURNS), 0)
        return [(place - device.seed - turn) % len(tuner.configs)] * 3

    Autotuner._bench = one_by_seed
    triton.runtime.driver.set_active(_Driver())


def _any_lengths(shape: Any) -> int:
    if not all(isinstance(length, int) and length > 0 for length in shape):
        raise TypeError(f"a block's lengths must be positive constexpr integers, not {list(shape)}")
    if math.prod(shape) > tl.TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"a block of shape {list(shape)} has more than {tl.TRITON_MAX_TENSOR_NUMEL} elements")
    return math.prod(shape)


def _arange(semantic: Any, start: Any, end: Any, *, ret_ty: Any = None) -> Any:
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= 2**31):
        raise ValueError(f"tl.arange needs constexpr integers with 0 <= start < end, not {start} and {end}")
    kind = ret_ty or tl.block_type(tl.int32, [end - start])
    return tl.tensor(semantic.builder.create_make_range(kind, start, end), kind)


def _missing(name: str) -> Any:
    if name.startswith(_ASCEND_ONLY):
        return getattr(importlib.import_module("triton.language.extra.cann.extension"), name)
    raise AttributeError(f"module 'triton.language' has no attribute {name!r}")


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(what)

    return refuse


class _Utils:
    def get_aicore_num(self) -> int:
        return npu.ai_cores()

    def get_aivector_core_num(self) -> int:
        return 2 * npu.ai_cores()

    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        cores = npu.ai_cores()
        return {"num_aicore": cores, "num_vectorcore": 2 * cores, "multiprocessor_count": cores}

    def __getattr__(self, name: str) -> NoReturn:
        raise absent(f"driver.active.utils.{name}")


class _Driver:
    utils = _Utils()

    def get_current_device(self) -> int:
        return npu.current_device()

    def get_active_torch_device(self) -> Any:
        return npu.DEVICE

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", npu.NAME, 0)

    def __getattr__(self, name: str) -> NoReturn:
        raise absent(f"driver.active.{name}")
