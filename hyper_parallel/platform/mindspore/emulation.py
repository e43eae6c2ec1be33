"""Lets MindSpore code that was written for Ascend run on CPU ranks of ``torch.distributed``.

MindSpore's own functions still check their arguments. Beneath them its groups become gloo's, and the primitives that
a CPU lacks are served from ``standins`` and ``cpu_kernels``. They are patched in: under ``MsDispatchMode`` a slice
is a copy, so a collective could not write to one.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import mindspore as ms
import torch.distributed as dist
from mindspore import communication
from mindspore.communication import GlobalComm, _comm_helper
from mindspore.communication.comm_func import CommHandle
from mindspore.ops import functional_overload
from mindspore.ops.auto_generate import gen_ops_prim
from mindspore.ops.operations import comm_ops

from hyper_parallel.platform.mindspore import cpu_kernels
from hyper_parallel.platform.mindspore.cpu_kernels import Change
from hyper_parallel.platform.mindspore.groups import name_of
from hyper_parallel.platform.mindspore.standins import StandIns
from hyper_parallel.platform.mindspore.tensors import is_recording
from hyper_parallel.torch_versions import new_group_of_members_only

#: The modules that have collectives. Each turns a primitive's result into a handle with functions of these names.
_CALLERS = ("mint.distributed.distributed", "communication.comm_func", "ops.function.comm_func")
_HANDLE_MAKERS = ("_deal_comm_outputs", "_deal_dist_comm_outputs")
_FUSED = {"AllGatherMatmul": "_all_gather_matmul_instance", "MatmulReduceScatter": "_matmul_reduce_scatter_instance"}


class Groups:
    """In place of MindSpore's CollectiveManager."""

    def __init__(self) -> None:
        self._by_name = {GlobalComm.WORLD_COMM_GROUP: dist.group.WORLD}

    def name(self, group: dist.ProcessGroup) -> str:
        """Make one of torch's groups known to MindSpore."""
        if group is dist.group.WORLD:
            return GlobalComm.WORLD_COMM_GROUP
        ranks = dist.get_process_group_ranks(group)
        self._by_name[name := name_of(ranks)] = group
        _comm_helper._ExistingGroup.GROUP_RANKS[name] = {rank: position for position, rank in enumerate(ranks)}
        return name

    def __getitem__(self, name: str) -> Any:
        if name not in self._by_name:
            raise RuntimeError(f"this rank is in no group called {name!r}")
        return self._by_name[name]

    def get_instance(self) -> "Groups":
        return self

    def initialized(self) -> bool:
        return True

    def create_group(self, name: str, ranks: list[int], options: Any) -> bool:
        self._by_name[name] = new_group_of_members_only(tuple(sorted(ranks)))
        return True

    def get_rank_id(self, name: str) -> int:
        return self[name].rank()

    def get_group_size(self, name: str) -> int:
        return self[name].size()

    def get_group_ranks(self, name: str) -> list[int]:
        return dist.get_process_group_ranks(self[name])

    def get_world_rank_from_group_rank(self, name: str, position: int) -> int:
        return self.get_group_ranks(name)[position]

    def get_group_rank_from_world_rank(self, rank: int, name: str) -> int:
        return self.get_group_ranks(name).index(rank)

    get_local_rank_id, get_local_group_size = get_rank_id, get_group_size


class _Handle(CommHandle):
    def __init__(self, deliveries: list[Callable[[], None]]) -> None:
        super().__init__()
        self._deliveries = deliveries

    def wait(self) -> None:
        while self._deliveries:
            self._deliveries.pop(0)()


class Unsupported(NotImplementedError):
    """What a card would do, and the emulation cannot."""


class Emulator:
    def __init__(self) -> None:
        self.groups = Groups()
        self._standins = StandIns(self.groups)
        #: The communicating primitives that were called, by name.
        self.served: Counter[str] = Counter()
        #: The last call that MindSpore would have recorded for backward, and did not see.
        self.unrecorded: str | None = None

    def changes(self) -> Iterator[Change]:
        for name, kind in vars(gen_ops_prim).items():
            if name.startswith(("DistComm", "InnerComm")) and isinstance(kind, type) and not name.endswith("Prim_"):
                yield kind, "__call__", self._serving(name, kind.__call__)
        for name, kind in vars(comm_ops).items():
            if isinstance(kind, type) and issubclass(kind, ms.ops.Primitive) and kind.__module__ == comm_ops.__name__:
                yield kind, "__call__", self._serving(name, None)
        for name, instance in _FUSED.items():
            call = getattr(gen_ops_prim, name).__call__
            yield getattr(gen_ops_prim, name), "__call__", self._serving(name, call)
            yield (
                functional_overload,
                instance,
                self._unless_distributed(getattr(functional_overload, instance), name, call),
            )
        yield from cpu_kernels.changes(self._note)

    def _serving(self, name: str, call: Any) -> Callable[..., Any]:
        """With no ``call``, it is an older primitive, whose options are its attributes."""

        def serve(primitive: Any, *args: Any, **kwargs: Any) -> Any:
            if not hasattr(self._standins, name):
                raise Unsupported(f"{name} is not emulated")
            self.served[name] += 1
            self._note(name, *args, *kwargs.values())
            if call is None:
                args = (primitive, *args)
            else:
                bound = inspect.signature(call).bind(primitive, *args, **kwargs)
                bound.apply_defaults()
                args = bound.args[1:]
            with ms._no_grad():
                return getattr(self._standins, name)(*args)

        return serve

    def _unless_distributed(self, real: Any, name: str, call: Any) -> Callable[..., Any]:
        def operator(*args: Any, **kwargs: Any) -> Any:
            distributed = any(hasattr(each, "__fallback__") for each in args)
            return real(*args, **kwargs) if distributed else self._serving(name, call)(None, *args, **kwargs)

        return operator

    def _note(self, name: str, *args: Any) -> None:
        if is_recording() and any(isinstance(each, ms.Tensor) and each._requires_grad for each in args):
            self.unrecorded = name

    def result_and_handle(self, output: Any, async_op: bool, exec_sync: bool = False) -> tuple[Any, _Handle | None]:
        """What a collective receives is delivered when it is waited for, so that a missing wait shows."""
        handle = _Handle(self._standins.take_deliveries())
        if not async_op:
            handle.wait()
        return output[0] if isinstance(output, tuple) else output, handle if async_op else None


@contextmanager
def ascend_over_gloo() -> Iterator[Emulator]:
    """Needs torch's default process group."""
    emulator = Emulator()
    changes: list[Change] = [
        *emulator.changes(),
        (GlobalComm, "INITED", True),
        (GlobalComm, "BACKEND", _comm_helper.Backend.HCCL),
        (_comm_helper, "CollectiveManager", emulator.groups),
        (_comm_helper._ExistingGroup, "ITEMS", {}),
        (ms, "set_device", _done_already),
        (ms, "set_context", _done_already),
        (ms.context, "set_context", _done_already),
        (ms, "jit", _uncompiled),
        # To ignore streams would pass a kernel that does not wait for one.
        *[(ms.runtime, name, _without_streams) for name in ("Stream", "Event", "current_stream")],
        (communication, "init", _done_already),
        (communication.management, "init", _done_already),
        (ms.mint.distributed, "init_process_group", _done_already),
    ]
    for module in (import_module(f"mindspore.{name}") for name in _CALLERS):
        changes += [(module, name, emulator.result_and_handle) for name in _HANDLE_MAKERS if hasattr(module, name)]
        changes += [(module, "CollectiveManager", emulator.groups)] * hasattr(module, "CollectiveManager")
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield emulator


@cache
def run_in_one_thread() -> None:
    """MindSpore's queues spin while they wait, which costs ranks that share cores several times their own work."""
    ms.runtime.launch_blocking()
    ms.device_context.cpu.op_tuning.threads_num(1)


def _done_already(*args: Any, **kwargs: Any) -> None:
    pass


def _uncompiled(function: Any = None, **options: Any) -> Any:
    """A compiled graph would not reach the stand-ins."""
    return _uncompiled if function is None else function


def _without_streams(*args: Any, **kwargs: Any) -> None:
    raise Unsupported("streams and events are not emulated")
