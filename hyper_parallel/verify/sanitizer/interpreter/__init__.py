"""Every change that is made to Triton, applied from this one place. The patches hold for the rest of the process."""

import triton
import triton.language as tl

from ...results.errors import UsageError
from ..requirements import HOW_TO_INSTALL, RELEASES, is_supported
from .device import Device


def patch(device: Device) -> None:
    if not is_supported(triton.__version__):
        raise UsageError(
            f"kernels run on a CPU with Triton {RELEASES}, whose interpreter is patched, but {triton.__version__} is "
            f"installed; {HOW_TO_INSTALL}"
        )
    from triton.runtime import interpreter

    if not isinstance(tl.standard.cdiv, interpreter.InterpretedFunction):
        raise UsageError("Triton was imported before the rank was set up to interpret it; set TRITON_INTERPRET=1")
    from .. import arithmetic
    from . import block_pointers, hooks, language, launch, memo, shortcuts

    arithmetic.install()
    language.install(device)
    hooks.install()
    memo.install()
    shortcuts.install()
    block_pointers.install()
    launch.install(device)
    interpreter.InterpreterBuilder.concurrent_programs = True  # the Triton back end of mc2 asks
