"""The arguments of the device libraries' calls."""

import operator
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir

from ...hosts.shmem import SymmetricHeap
from ..clocks import Clock
from ..interpreter import hooks, shortcuts
from ..scheduler import running


def constant(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def number(value: Any) -> int:
    value = constant(value)
    if isinstance(value, tl.tensor) and (value.shape or not value.dtype.is_int()):
        raise TypeError(f"a scalar integer is needed here, not {value.type}")
    return operator.index(value)


def pointer(value: Any) -> Any:
    if not isinstance(value, tl.tensor) or not value.type.is_ptr():
        raise TypeError(f"a scalar pointer is needed here, not {getattr(value, 'type', type(value).__name__)}")
    return value


def team() -> tuple[int, ...]:
    """The global ranks that share the launch's heap."""
    launch = running().launch
    return launch.heap.ranks if launch.heap else tuple(range(launch.link.shared.size))


def heap_of(local: Any) -> SymmetricHeap:
    handle = pointer(local).handle
    address = int(handle.data.item())
    heap = running().launch.watcher.buffers.heap_at(address)
    if heap is not None and not 0 <= address - heap.bases[heap.rank] < heap.size:
        raise ValueError("this pointer is into a peer's memory already; give the local symmetric address")
    heap = (handle.origin and handle.origin.buffer.heap) or heap
    if heap is None:
        raise ValueError(f"{handle.origin.name if handle.origin else 'this pointer'} is not in symmetric memory")
    return heap


def on_peer(local: Any, peer: Any) -> Any:
    heap, rank = heap_of(local), number(peer)
    if not 0 <= rank < len(heap.ranks):
        raise ValueError(f"there is no rank {rank}: the symmetric heap has {len(heap.ranks)}")
    address = (int(local.handle.data.item()) + heap.bases[rank] - heap.bases[heap.rank]) % 2**64
    return shortcuts.tensor(np.array([address], np.uint64), local.dtype, False, local.handle.origin)


def as_element(value: Any, target: Any) -> Any:
    """The handle of a value of the type that ``target`` points to."""
    value = constant(value)
    return (value if isinstance(value, tl.tensor) else tl.to_tensor(value)).to(target.dtype.element_ty).handle


def send_signal(local: Any, value: Any, add: bool, peer: Any, verb: str, known: Clock | None = None) -> None:
    target = on_peer(local, peer)
    if not target.dtype.element_ty.is_int() or target.dtype.element_ty.primitive_bitwidth < 32:
        raise TypeError(f"{verb} needs a pointer to 32- or 64-bit integers, not {target.dtype}")
    hooks.signal(
        target.handle, ir.ATOMIC_OP.ADD if add else ir.ATOMIC_OP.XCHG, as_element(value, target), verb, known=known
    )
