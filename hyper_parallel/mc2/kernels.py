"""What a back end implements: forward kernels on one rank's plain tensors. ``operators`` declares them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.shard.ops.fused_shapes import packing
from hyper_parallel.mc2.limits import Case, Forms

#: None is a mesh axis of one rank, which needs no process group.
Group = ProcessGroup | None
Counts = Sequence[int]
Pair = tuple[Tensor, Tensor]

#: While a kernel runs: all ranks' operands have one shape,
#: as their layouts show or a caller who names a back end promises.
RANKS_ALIKE: ContextVar[bool] = ContextVar("ranks_alike", default=False)


class Declined(Exception):
    """Raised by a kernel, before it communicates, for a call outside its limits. All ranks must decide alike."""


class OutsideLimits(Declined):
    """The reason is a limit that the vendor documents for ``chip``."""

    def __init__(self, reason: str, chip: str = "") -> None:
        super().__init__(reason)
        self.chip = chip


class Quantised(NamedTuple):
    """``values * scale``. Along each dimension the scale has one entry, one an element, or one a block.

    FP4 values are packed in pairs along k, low half first. With no scale, the values stand for themselves.
    """

    values: Tensor
    scale: Tensor | None
    block_size: int | None


KERNELS: dict[str, "Kernel"] = {}
#: The two back ends that are written beside each operator. Like any other, each has a function for each of its kernels.
portable, torch_npu = SimpleNamespace(), SimpleNamespace()


class Kernel:
    """One rank's forward computation, which a back end may replace. A subclass that has a ``name`` is registered.

    Its method ``portable`` runs on any device, and defines the arguments for every back end. It may also have a method
    ``torch_npu``, with ``forms``. Matrices are 2-D, with any strides; arguments are checked; results are new tensors.
    Bias, batches, autocast and gradients are added around a kernel. W is the group's size.
    """

    name: ClassVar[str]
    portable: Callable[..., Any]
    #: The calls that the vendor documents.
    forms: ClassVar[Forms] = {}
    #: The sizes that describe a call, as ``Case`` names them, and those that must divide among the ranks.
    sizes: ClassVar[tuple[str, ...]] = ("m", "k", "n")
    divided: ClassVar[tuple[str, ...]] = ()
    quantised: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            kernel = KERNELS[cls.name] = cls()
            setattr(portable, cls.name, kernel.portable)
            if hasattr(kernel, "torch_npu"):
                setattr(torch_npu, cls.name, kernel.torch_npu)

    def backward_cases(self, case: Case) -> list[Case] | None:
        """The fused calls that the backward of a call makes, or None if torch_npu runs it for inference only."""
        return None


def unpacked_shape(tensor: Tensor, k_dim: int) -> tuple[int, ...]:
    """With one entry along k for each value, where an element holds two."""
    shape = list(tensor.shape)
    if len(shape) > 1:
        shape[k_dim] *= packing(tensor)
    return tuple(shape)
