"""A launch: arguments become pointers that remember their buffers, and the grid goes to the scheduler.

Tensors are neither copied in nor written back, since peers may be writing them.
"""

import inspect
import operator
from functools import cache
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import TensorWrapper, _normalize_ty
from triton.tools.tensor_descriptor import TensorDescriptor

from ...results.errors import UsageError
from ..buffers import Origin
from ..scheduler import Index, Launch, running
from ..supplied import with_all_missing
from .device import Device
from .lanes import cores_used
from .names import in_place_of, not_emulated
from .rewrite import rewritten


def install(device: Device) -> None:
    builder = interpreter.interpreter_builder

    def switch(index: Index) -> None:
        builder.grid_idx = index

    def launch(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
        if Launch.running is not None:
            raise UsageError(f"{kernel.__name__} is launched from inside a kernel")
        kernel = own if isinstance(own := in_place_of(kernel), type(kernel)) else kernel
        signature, constants = _parameters(kernel.fn)
        kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}  # less the options
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        sizes = [operator.index(each) for each in (grid(dict(bound.arguments)) if callable(grid) else grid)]
        if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
            raise ValueError(f"a grid has one to three lengths, none of them negative, not {sizes}")
        x, y, z = (*sizes, 1, 1)[:3]
        origins: list[Origin] = []
        arguments = {
            name: value if name in constants else _convert(device, name, value, origins)
            for name, value in bound.arguments.items()
        }
        heap = next((origin.buffer.heap for origin in origins if origin.buffer.heap), None)
        body = rewritten(kernel.fn)
        builder.set_grid_dim(x, y, z)
        try:
            device.launch(lambda: body(**arguments), (x, y, z), *cores_used(kernel.fn), heap, switch)
        except UsageError as error:
            if names := list(not_emulated(kernel.fn)):
                raise with_all_missing(error, names) from None
            raise

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        running()
        function = in_place_of(function)
        return (rewritten(function.fn) if hasattr(function, "fn") else function)(*args, **kwargs)

    # Whatever wraps ``run`` stays in place.
    interpreter.GridExecutor = lambda kernel, names, grid, hooks: (
        lambda *args, **kwargs: launch(kernel, *args, grid=grid, **kwargs)
    )
    interpreter.InterpretedFunction.rewrite = lambda kernel: kernel
    interpreter.InterpretedFunction.__call__ = call


@cache
def _parameters(function: Any) -> tuple[inspect.Signature, set[str]]:
    annotations = inspect.get_annotations(function)
    return inspect.signature(function), {
        name for name, kind in annotations.items() if "constexpr" in _normalize_ty(kind)
    }


def _convert(device: Device, name: str, value: Any, origins: list[Origin]) -> Any:
    if isinstance(value, tuple):
        items = [_convert(device, f"{name}[{place}]", each, origins) for place, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    converted = interpreter._implicit_cvt(value)
    tensor = value.base if isinstance(value, TensorWrapper | TensorDescriptor) else value
    if isinstance(tensor, torch.Tensor):
        if not tensor.is_cpu:
            raise UsageError(f"the argument {name} is on {tensor.device}, but these ranks run kernels on the cpu")
        buffer = device.watcher.buffers.of(tensor)
        assert buffer is not None
        origins.append(Origin(buffer, name))
        (converted.handle if isinstance(converted, tl.tensor) else converted.handle.base).origin = origins[-1]
    return converted
