"""Kernel files that are written in MindSpore. To the rest of the verifier they look like torch's."""

import ast
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..files.sources import imported_modules, parsed, top_level_names
from ..results.errors import INSTALL_MINDSPORE, UsageError

Kernel = Callable[..., Any]

_FOR_THE_RANKS_LIFE = ExitStack()


def framework_of(source: Path | None) -> str | None:
    """What FRAMEWORK says, or else the one of the two that the file imports. None if it imports both."""
    if source is None:
        return "torch"
    tree = parsed(source)
    statement = top_level_names(tree).get("FRAMEWORK")
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        declared = getattr(statement.value, "value", None)
        if not (isinstance(declared, str) and declared.lower() in ("torch", "pytorch", "mindspore")):
            raise UsageError(f'{source}: FRAMEWORK must be "torch" or "mindspore", written out')
        return declared.lower().removeprefix("py")
    packages = {name.partition(".")[0] for name in imported_modules(tree)}
    return "torch" if "mindspore" not in packages else None if "torch" in packages else "mindspore"


def modules_to_preload(source: Path | None, device: str) -> list[str]:
    """It refuses here, before any rank starts, what cannot run."""
    if framework_of(source) != "mindspore":
        return []
    if find_spec("mindspore") is None:
        raise UsageError(f"{source} is written in MindSpore, which is not installed: {INSTALL_MINDSPORE}")
    if device != "cpu":
        raise UsageError(f"{source} is written in MindSpore, and such a kernel is checked with --device cpu only")
    return [f"{__name__}:preload"]


def preload() -> None:
    """MindSpore would import Triton, and as a compiler, which would spoil the server for a later Triton kernel."""
    hidden = sys.modules.setdefault("triton", None) is None  # type: ignore[arg-type]
    try:
        import hyper_parallel.platform.mindspore.kernel_bridge  # noqa: F401
    finally:
        if hidden:
            del sys.modules["triton"]


def adapter_for(source: Path) -> Callable[[Kernel, bool | None], Kernel]:
    """Call it in a rank before the file loads. What it returns takes ``custom_op`` and BACKWARD."""
    framework = framework_of(source)
    if framework != "mindspore":
        return lambda kernel, backward: kernel if framework else partial(_presumed_torch, source, kernel)
    from hyper_parallel.platform.mindspore import emulation, kernel_bridge

    def refuse(why: str) -> UsageError:
        return UsageError(f"{source} needs something that MindSpore lacks on a CPU: {why}")

    emulation.run_in_one_thread()
    emulator = _FOR_THE_RANKS_LIFE.enter_context(emulation.ascend_over_gloo())
    return lambda kernel, backward: kernel_bridge.Bridged(kernel, emulator, backward, refuse)


def concatenate(tensors: list[Any]) -> Any:
    from hyper_parallel.platform.mindspore.tensors import mint

    return mint.cat(tensors)


def _presumed_torch(source: Path, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    try:
        return kernel(*args, **kwargs)
    except (TypeError, AttributeError) as error:
        raise UsageError(
            f"{source} imports both torch and MindSpore, and failed on torch's tensors ({error}). "
            'Say which it takes: FRAMEWORK = "mindspore" or "torch"'
        ) from error
