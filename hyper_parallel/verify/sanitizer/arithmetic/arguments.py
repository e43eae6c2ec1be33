"""Scalar arguments of a launch, typed as the compiler types them.

The interpreter leaves a float argument a Python number, which a bf16 operand then rounds to bf16. Compiled, it is
an fp32 value, or of the type that its parameter is annotated with.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelParam

from .formats import rounded


def install() -> None:
    convert, run = interpreter._implicit_cvt, InterpretedFunction.run

    def run_with_annotations(self: Any, *args: Any, **kwargs: Any) -> Any:
        types = _annotated_floats(self.fn)
        if types:
            args = (*map(_typed, args, map(types.get, self.arg_names)), *args[len(self.arg_names) :])
            kwargs = {name: _typed(value, types.get(name)) for name, value in kwargs.items()}
        return run(self, *args, **kwargs)

    interpreter._implicit_cvt = lambda value: _typed(value, tl.float32) if isinstance(value, float) else convert(value)
    InterpretedFunction.run = run_with_annotations


def _typed(value: Any, dtype: Any) -> Any:
    if dtype is None or not isinstance(value, int | float):
        return value
    return tl.tensor(rounded(np.array([value], np.float64), dtype), dtype)


@lru_cache(maxsize=256)
def _annotated_floats(kernel: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(kernel).parameters
    written = {name: KernelParam(0, each, False, False).annotation_type for name, each in parameters.items()}
    return {name: tl.dtype(kind) for name, kind in written.items() if kind in tl.dtype.STANDARD_FP_TYPES}
