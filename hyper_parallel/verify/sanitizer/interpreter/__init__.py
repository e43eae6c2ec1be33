"""Every change that is made to Triton, applied from this one place. The patches hold for the rest of the process."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ...errors import UsageError

if TYPE_CHECKING:
    from ..emulator import Emulator

SUPPORTED = "3.9"


def patch(emulator: "Emulator") -> None:
    if not triton.__version__.startswith(f"{SUPPORTED}."):
        raise UsageError(
            f"kernels run on a CPU with Triton {SUPPORTED}, whose interpreter is patched, but {triton.__version__} is "
            "installed; run `pip install '.[triton]'` in the project's checkout"
        )
    from triton.runtime import interpreter

    if not isinstance(tl.standard.cdiv, interpreter.InterpretedFunction):
        raise UsageError("Triton was imported before the rank was set up to interpret it; set TRITON_INTERPRET=1")
    from .. import arithmetic
    from . import hooks, language, launch, shortcuts

    arithmetic.install()
    language.install(emulator)
    hooks.install()
    shortcuts.install()
    launch.install(emulator)
    interpreter.InterpreterBuilder.concurrent_programs = True  # the Triton back end of mc2 asks
