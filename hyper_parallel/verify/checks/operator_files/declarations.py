"""The classes of ``operator_api``: what an operator file declares, and what it is handed."""

import enum
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from ...results.errors import UsageError


class Mistake(UsageError, ValueError):
    """The file misuses this API. The message says what to write."""


class UnknownLabel(Mistake, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class OperatorCase:
    """One shape for each input. Its labels become columns of the CSV, and ``--case`` selects by them.

    ``bytes`` is the collective's size as nccl-tests counts it, and ``flops`` are one rank's. They give the rates.
    """

    input_shapes: Sequence[Any] = ()
    labels: Mapping[str, Any] = field(default_factory=dict)
    bytes: int | None = None
    flops: int | None = None


@dataclass(frozen=True)
class InputBundle:
    """What ``input_factory`` returns if the golden and the operator take keywords too."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class LaunchPlan:
    """``launch()`` runs the operator once, and leaves its result in ``outputs``.

    ``before_golden`` and ``before_custom`` run before each call, and are not timed. However the case ends, ``cleanup``
    runs first; then the deferred callbacks run and the symmetric tensors are released, in reverse order. ``metadata``
    goes to the JSON report, and may hold ``bytes``, ``flops`` and ``collective``.
    """

    launch: Callable[[], Any]
    outputs: Any
    before_golden: Callable[[], Any] | None = None
    before_custom: Callable[[], Any] | None = None
    cleanup: Callable[[], Any] | None = None
    metadata: Any = field(default_factory=dict)


class _Engines(enum.EnumMeta):
    def __getattr__(cls, name: str) -> Any:
        if name.isupper() and not name.startswith("_") and name not in ("MTE", "UDMA"):
            raise Mistake(f"there is no ShmemEngine.{name}; write ShmemEngine.MTE or ShmemEngine.UDMA")
        if name in vars(cls).get("_member_map_", ()):
            return cls._member_map_[name]
        raise AttributeError(name)


class ShmemEngine(str, enum.Enum, metaclass=_Engines):
    """The engine that moves data through a symmetric heap on an NPU."""

    MTE = "MTE"
    UDMA = "UDMA"


@dataclass(frozen=True)
class ShmemConfig:
    """``SHMEM``: a symmetric heap. ``local_mem_size`` is in bytes, and must hold all that one case allocates."""

    engine: ShmemEngine = ShmemEngine.MTE
    local_mem_size: int = 1 << 30

    def __post_init__(self) -> None:
        name = str(getattr(self.engine, "value", self.engine)).upper()
        if name not in ShmemEngine.__members__:
            raise Mistake(f"engine is {self.engine!r}; write ShmemEngine.MTE or ShmemEngine.UDMA")
        object.__setattr__(self, "engine", ShmemEngine(name))
        size = self.local_mem_size
        if isinstance(size, bool) or not hasattr(size, "__index__") or operator.index(size) <= 0:
            raise Mistake(f"local_mem_size is {size!r}; write a positive whole number of bytes, such as 64 << 20")


@dataclass(frozen=True)
class RuntimeContext:
    """``runtime``: this rank's place in the job, its ``torch.device``, and the modules torch and torch.distributed."""

    rank: int
    world_size: int
    local_rank: int
    device: Any
    torch: ModuleType
    dist: ModuleType

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.dist.barrier(device_ids=None if self.device.type == "cpu" else [self.device.index])

    def synchronize(self) -> None:
        """Wait until this rank's card has finished what it was given."""
        if self.device.type != "cpu":
            getattr(self.torch, self.device.type).synchronize()


class Resources(Protocol):
    def empty(self, shape: Any, dtype: Any, symmetric: bool) -> Any: ...

    def defer(self, callback: Callable[[], Any]) -> None: ...


@dataclass(frozen=True)
class PrepareContext:
    """``context``: what ``build_plan`` gets. Whatever it allocates here is released when the case ends."""

    case: OperatorCase
    inputs: InputBundle
    runtime: RuntimeContext
    _resources: Resources = field(repr=False)

    @property
    def rank(self) -> int:
        return self.runtime.rank

    @property
    def world_size(self) -> int:
        return self.runtime.world_size

    @property
    def local_rank(self) -> int:
        return self.runtime.local_rank

    @property
    def device(self) -> Any:
        return self.runtime.device

    def label(self, name: str) -> Any:
        """The value of one of the case's labels."""
        if name not in self.case.labels:
            known = ", ".join(map(repr, self.case.labels)) or "none"
            raise UnknownLabel(f"the case has no label {name!r}; add it in make_cases. Its labels: {known}")
        return self.case.labels[name]

    def empty(self, shape: Any, dtype: Any = None) -> Any:
        """Uninitialised, poisoned memory on this rank's device. ``dtype`` defaults to the file's DTYPE."""
        return self._resources.empty(shape, dtype, symmetric=False)

    def shmem_tensor(self, shape: Any, dtype: Any = None, device_id: int | None = None) -> Any:
        """Uninitialised symmetric memory. Every rank must ask for the same sizes, in the same order."""
        if device_id not in (None, self.local_rank):
            raise Mistake(f"device_id is {device_id} on the rank that has card {self.local_rank}; leave it out")
        return self._resources.empty(shape, dtype, symmetric=True)

    def defer(self, callback: Callable[[], Any]) -> None:
        """Call it when the case ends, however it ends. The last one registered runs first."""
        if not callable(callback):
            raise Mistake(f"defer was given {callback!r}; pass the function itself, without calling it")
        self._resources.defer(callback)
