"""The back ends of the fused operators, by name. Each is loaded when it is first asked for."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Protocol

from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.mc2 import portable


class Backend(Protocol):
    """The operators on one rank's plain tensors, differentiable. The arguments have been checked.

    ``group`` is None for a mesh axis of one rank. ``gradients.WithGradients`` makes one out of forward kernels.
    """

    def all_gather_matmul(self, x1: Tensor, x2: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor]: ...

    def matmul_reduce_scatter(self, x1: Tensor, x2: Tensor, group: ProcessGroup | None) -> Tensor: ...

    def matmul_all_reduce(self, x1: Tensor, x2: Tensor, group: ProcessGroup) -> Tensor: ...

    def all_to_all(self, tensors: tuple[Tensor, ...], group: ProcessGroup, split_dim: int) -> tuple[Tensor, ...]:
        """Split 3-D tensors among the ranks along dimension 0 or 1, and join what arrives along the other."""


def _triton() -> Backend:
    # Not imported yet: whether Triton interprets or compiles is fixed by its first import.
    if find_spec("triton") is None:
        raise ImportError("backend='triton' needs Triton: pip install 'hyper-parallel-verify[triton]'", name="triton")
    from hyper_parallel.mc2.gradients import WithGradients
    from hyper_parallel.mc2.triton_backend import launch

    return WithGradients(launch)


LOADERS: dict[str, Callable[[], Backend]] = {portable.BACKEND: lambda: portable, "triton": _triton}


def load(name: str | None) -> Backend:
    """With no name, the portable one: it alone runs on every device."""
    if name is None:
        return portable
    if not isinstance(name, str) or name not in LOADERS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, LOADERS))}, not {name!r}")
    return LOADERS[name]()
