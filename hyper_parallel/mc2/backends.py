"""Which back end runs a kernel: the one named, or the device's, or else the portable one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from hyper_parallel.mc2 import kernels, ring
from hyper_parallel.mc2.kernels import RANKS_ALIKE, Declined, Group
from hyper_parallel.platform import npu
from hyper_parallel.platform.rank_local import RankLocalDict

PORTABLE = "portable"


def _triton() -> Any:
    # Not imported yet: whether Triton interprets or compiles is fixed by its first import.
    if find_spec("triton") is None:
        raise ImportError("backend='triton' needs Triton: pip install 'hyper-parallel-verify[triton]'", name="triton")
    from hyper_parallel.mc2.triton_backend import launch

    return launch


def _torch_npu() -> Any:
    npu.require()
    return kernels.torch_npu


#: Each gives an object with a function for some of ``kernels.KERNELS``, or raises ImportError.
LOADERS: dict[str, Callable[[], Any]] = {
    PORTABLE: lambda: kernels.portable,
    "ring": lambda: ring,
    "triton": _triton,
    "torch_npu": _torch_npu,
}
_BUILT_IN = tuple(LOADERS)
#: The back end of a call that names none, by device type.
DEVICE_DEFAULTS: dict[str, str] = {"npu": "torch_npu"}


class BackendFallbackWarning(UserWarning):
    """A call was outside a back end's limits, and the portable one ran it."""


class KernelRun(NamedTuple):
    kernel: str
    backend: str
    #: Why the back end that was tried first did not run it.
    fallback: str | None = None


_LOGS: ContextVar[tuple[list[KernelRun], ...]] = ContextVar("kernel_logs", default=())
_WARNED = RankLocalDict("fallbacks")


@contextmanager
def record_backends() -> Iterator[list[KernelRun]]:
    """List each kernel that runs for the fused calls made inside the block, forward and backward, and its back end."""
    log: list[KernelRun] = []
    token = _LOGS.set((*_LOGS.get(), log))
    try:
        yield log
    finally:
        _LOGS.reset(token)


def register_backend(name: str, kernels: Any) -> None:
    """Make kernels of your own a ``backend`` that calls and layers can name.

    ``kernels`` has a function for each operator that it implements, with that name and [its
    arguments](../fused-operators.md#back-ends). Backward runs on the portable back end where it lacks one.
    """
    if not isinstance(name, str) or name in _BUILT_IN:
        raise ValueError(f"a back end's name must be a string other than {', '.join(map(repr, _BUILT_IN))}")
    LOADERS[name] = lambda: kernels


def check_name(name: str) -> None:
    if not isinstance(name, str) or name not in LOADERS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, LOADERS))}, not {name!r}")


def default_for(device_type: str) -> str:
    return DEVICE_DEFAULTS.get(device_type, PORTABLE)


def load(name: str) -> Any:
    check_name(name)
    return LOADERS[name]()


@dataclass(frozen=True)
class Route:
    """Chooses and runs one call's kernels. Backward keeps it, since it may run in another thread."""

    backend: str
    #: Whether a kernel that declines is an error.
    strict: bool
    logs: tuple[list[KernelRun], ...] = ()
    #: Why the back end cannot be tried at all.
    unsupported: str | None = None
    #: What kernels read as ``RANKS_ALIKE``.
    ranks_alike: bool = False
    #: The portable gather and scatter can take this many sequences as they lie, with no reordering of rows.
    batches: int = 1

    @staticmethod
    def choose(name: str | None, device_type: str, group: Group, uneven: bool = False) -> "Route":
        if name is not None:
            return Route(name, True, _LOGS.get())
        alone = group is None or group.size() == 1
        unsupported = "the shards are uneven, so the ranks might not all be within its limits" if uneven else None
        return Route(PORTABLE if alone else default_for(device_type), False, _LOGS.get(), unsupported)

    def lenient(self) -> "Route":
        """For backward, whose shapes the caller did not choose."""
        return replace(self, strict=False)

    def portable(self) -> "Route":
        """For a step that is no fused kernel."""
        return replace(self, backend=PORTABLE)

    def run(self, kernel: str, *args: Any) -> Any:
        return self.run_and_name_backend(kernel, *args)[0]

    def run_and_name_backend(self, kernel: str, *args: Any) -> tuple[Any, str]:
        """The result, and the back end that gave it."""
        ran, token = KernelRun(kernel, self.backend), RANKS_ALIKE.set(self.ranks_alike)
        try:
            result = self._kernel(kernel)(*args, *[self.batches] * (self.batches > 1))
        except Declined as why:
            reason = f"backend={self.backend!r} cannot run {kernel}: {why}"
            if self.strict:
                raise ValueError(reason) from why
            if (self.backend, kernel) not in _WARNED:
                _WARNED[self.backend, kernel] = True
                warnings.warn(f"{reason}. The portable back end runs instead.", BackendFallbackWarning, stacklevel=2)
            ran = KernelRun(kernel, PORTABLE, reason)
            result = getattr(load(PORTABLE), kernel)(*args)
        finally:
            RANKS_ALIKE.reset(token)
        for log in self.logs:
            log.append(ran)
        return result, ran.backend

    def _kernel(self, name: str) -> Callable[..., Any]:
        if self.unsupported and self.backend != PORTABLE:
            raise Declined(self.unsupported)
        try:
            found = getattr(load(self.backend), name, None)
        except ImportError as error:
            if self.strict:
                raise
            raise Declined(error) from error
        if found is None:
            raise Declined("it has no such kernel")
        return found
