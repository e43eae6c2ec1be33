"""The interpreter's loads, stores and atomics, routed through the scheduler and the watcher.

A pointer carries its ``origin``, the buffer that it was derived from, so an overrun into a neighbour is still one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorDescHandle, TensorHandle, _get_np_dtype

from .. import memory, npu, signals
from ..arithmetic import atomic_cas, atomic_rmw
from ..buffers import Origin
from ..clocks import READ, WRITE, Clock
from ..flags import PROGRAM, RANK, SYSTEM, UNORDERED
from ..memory import Pointers
from ..scheduler import Program, fence, running, site
from ..signals import Condition, MemoryOrder
from ..spin_loops import PolledValue
from . import undefined

_SCOPES = {ir.MEM_SYNC_SCOPE.CTA: PROGRAM, ir.MEM_SYNC_SCOPE.GPU: RANK, ir.MEM_SYNC_SCOPE.SYSTEM: SYSTEM}
_SEM, _OP = ir.MEM_SEMANTIC, ir.ATOMIC_OP
_NEUTRAL_AT_ZERO = (_OP.ADD, _OP.FADD, _OP.OR, _OP.XOR, _OP.UMAX)
#: On an NPU each is a plain store of one word, which may overtake a block.
_WITHOUT_FENCE = ("notify", "signal_op", "int_p")
#: As a load's ``other``, in any type and shape.
ZEROS = TensorHandle(np.zeros(1, np.int32), tl.int32)
_SLOWER, _MAX_TIMEOUT = 1e4, 10  # than a card, for a poll's timeout; seconds


def install() -> None:
    TensorHandle.origin = TensorHandle.undefined = None
    builder = InterpreterBuilder
    builder.create_masked_load, builder.create_masked_store = _load, _store
    builder.create_atomic_rmw, builder.create_atomic_cas = _rmw, _cas
    builder.create_atomic_load, builder.create_atomic_store = _atomic_load, _atomic_store
    builder.create_atomic_poll = _atomic_poll
    builder.create_int_to_ptr = _int_to_pointer
    for name in ("addptr", "bitcast", "broadcast", "expand_dims", "ptr_to_int", "reshape", "trans", "unsplat"):
        _pass_origin(builder, f"create_{name}", lambda value, *rest: value.origin)
    _pass_origin(builder, "create_splat", lambda kind, value: value.origin)
    _pass_origin(builder, "create_select", lambda _, one, other: one.origin if one.origin == other.origin else None)
    _pass_origin(builder, "create_add", lambda a, b: None if a.origin and b.origin else a.origin or b.origin)
    _pass_origin(builder, "create_sub", lambda a, b: None if b.origin else a.origin)
    materialize = TensorDescHandle.materialize_pointers

    def materialize_with_origin(descriptor: Any, offsets: Any) -> Any:
        pointers, mask = materialize(descriptor, offsets)
        pointers.origin = descriptor.base.origin
        return pointers, mask

    TensorDescHandle.materialize_pointers = materialize_with_origin


def pointers_of(handle: Any, mask: Any = None) -> Pointers:
    addresses = np.atleast_1d(handle.data)
    chosen = np.ones(addresses.shape, bool) if mask is None else np.atleast_1d(mask.data).astype(bool, copy=False)
    return Pointers(addresses, chosen, _element(handle).itemsize, handle.origin)


def signal(handle: Any, op: Any, value: Any, verb: str, blind: bool = True, known: Clock | None = None) -> Any:
    """An atomic that releases to every rank, for the libraries' calls."""
    order = MemoryOrder(UNORDERED if blind else SYSTEM, SYSTEM)
    return _update(handle, None, op, value, order, verb, blind, known)


def wait(handle: Any, comparison: str, value: int, sync_scope: int, verb: str, timeout: float | None = None) -> Any:
    """The handle of the value that ended the wait, or None."""
    program, pointer, kind = running(), pointers_of(handle), _element(handle)
    bits = signals.wait(program, pointer, Condition(comparison, value, kind.kind == "i"), sync_scope, verb, timeout)
    if bits is None:
        return None
    program.since = verb, site()
    return _note(program, pointer, np.array([bits], f"u{kind.itemsize}").view(kind), handle)


def poll(handle: Any, mask: Any, sync_scope: int, verb: str, other: Any = None) -> TensorHandle:
    program, pointers, kind = running(), pointers_of(handle, mask), _element(handle)
    integer = handle.get_element_ty().is_int()
    if program.until is not None and integer and pointers.mask.size == 1 and pointers.mask.all():
        comparison, bound = program.until
        bound = getattr(bound, "value", bound)
        if isinstance(bound, int) or (isinstance(bound, tl.tensor) and bound.dtype.is_int() and not bound.shape):
            return wait(handle, comparison, int(bound.__index__()), sync_scope, "wait")
    data = signals.poll(program, pointers, lambda mask: _read(pointers, mask, kind, other), sync_scope, verb, integer)
    return _note(program, pointers, data, handle)


def _load(builder: Any, handle: Any, mask: Any, other: Any, *hints: Any, **named: Any) -> TensorHandle:
    if named.get(
        "is_volatile", hints and hints[-1]
    ):  # volatile; those before it, about caches, differ between versions
        return poll(handle, mask, UNORDERED, "volatile load", other)
    program, pointers = running(), pointers_of(handle, mask)
    if not program.launch.watched:
        return _note(program, pointers, _read(pointers, pointers.mask, _element(handle), other), handle)
    _check_defined(program, handle, mask, "load")
    allowed = pointers._replace(mask=memory.plain(program, pointers, READ, "load"))
    loaded = _note(program, allowed, _read(allowed, allowed.mask, _element(handle), other), handle)
    if other is None and mask is not None and not (program.cares_for_padding and npu.is_meant()):
        if not pointers.mask.all():
            undefined.mark(loaded, pointers.mask)
    elif other is not None and other.undefined is not None:
        loaded.undefined = other.undefined * ~pointers.mask
    return loaded


def _check_defined(program: Program, handle: Any, mask: Any, verb: str) -> None:
    if handle.undefined is not None or (mask is not None and mask.undefined is not None):
        undefined.check_address(program, handle, mask, verb)


def _as_stored(program: Program, handle: Any, value: Any, mask: Any) -> Any:
    _check_defined(program, handle, mask, "store")
    return value if value.undefined is None else undefined.poisoned(program, value, pointers_of(handle, mask).mask)


def _store(builder: Any, handle: Any, value: Any, mask: Any, *hints: Any, **named: Any) -> None:
    program, pointers = running(), pointers_of(handle, mask)
    program.moves += 1
    allowed = memory.plain(program, pointers, WRITE, "store") if program.launch.watched else pointers.mask
    native.store(pointers.addresses, _as_stored(program, handle, value, mask).data, allowed)


def _rmw(builder: Any, op: Any, handle: Any, value: Any, mask: Any, sem: Any, scope: Any) -> TensorHandle:
    order, blind, value = _order(sem, scope), running().blind, _as_stored(running(), handle, value, mask)
    changes_nothing = op in _NEUTRAL_AT_ZERO and (value.data.size == 1 or op != _OP.FADD) and not value.data.any()
    if changes_nothing and (order.acquire or not blind):
        return poll(handle, mask, order.acquire, "atomic read")
    return _update(handle, mask, op, value, order, f"atomic_{op.name.lower().removeprefix('f')}", blind)


def _cas(builder: Any, handle: Any, expected: Any, value: Any, sem: Any, scope: Any) -> TensorHandle:
    order = _order(sem, scope)
    if not running().blind and (expected.data == value.data).all():
        return poll(handle, None, order.acquire, "atomic read")

    def swap(mask: np.ndarray) -> np.ndarray:
        addresses = handle.data
        if not mask.all():  # there is no mask to give, so the elements outside go to scratch memory
            scratch = np.zeros(1, np.uint64)
            addresses = np.where(mask, addresses, np.uint64(scratch.ctypes.data))
        return atomic_cas(TensorHandle(addresses, handle.dtype), expected, value, _SEM.ACQUIRE_RELEASE).data

    return _write(handle, None, swap, order, "atomic_cas", overwrites=True, blind=False)


def _atomic_load(builder: Any, handle: Any, mask: Any, sem: Any, scope: Any) -> TensorHandle:
    return poll(handle, mask, _order(sem, scope).acquire, "atomic_load")


def _atomic_store(builder: Any, handle: Any, value: Any, mask: Any, sem: Any, scope: Any) -> None:
    pointers = pointers_of(handle, mask)

    def store(allowed: np.ndarray) -> np.ndarray:
        old = _read(pointers, allowed, _element(handle), None)
        native.store(pointers.addresses, value.data, allowed)
        return old

    _write(handle, mask, store, _order(sem, scope), "atomic_store", overwrites=True, blind=True)


def _atomic_poll(builder: Any, handle: Any, expected: Any, timeout_ns: Any, sem: Any, scope: Any) -> TensorHandle:
    timeout = (
        min(timeout_ns.data.item() * 1e-9 * _SLOWER, _MAX_TIMEOUT) if isinstance(timeout_ns, TensorHandle) else None
    )
    matched = []
    for address, value in zip(handle.data.ravel(), expected.data.ravel().tolist()):
        element = TensorHandle(np.array([address]), handle.dtype)
        element.origin = handle.origin
        matched.append(wait(element, "==", value, _order(sem, scope).acquire, "atomic_poll", timeout) is not None)
        if not matched[-1]:
            timeout = 0
            _load(builder, element, None, None, None, True)  # for a loop around this to know what it spins on
    return TensorHandle(np.array(matched).reshape(handle.data.shape), tl.int1)


def _update(
    handle: Any, mask: Any, op: Any, value: Any, order: MemoryOrder, verb: str, blind: bool, known: Clock | None = None
) -> TensorHandle:
    def perform(allowed: np.ndarray) -> np.ndarray:
        return atomic_rmw(op, handle, value, TensorHandle(allowed, tl.int1), _SEM.ACQUIRE_RELEASE).data

    overwrites, adds = op == _OP.XCHG, op == _OP.ADD
    return _write(handle, mask, perform, order, verb, overwrites=overwrites, adds=adds, blind=blind, known=known)


def _write(handle: Any, mask: Any, perform: Any, order: MemoryOrder, verb: str, **how: Any) -> TensorHandle:
    program, pointers = running(), pointers_of(handle, mask)
    used = [pointers.mask]
    if order.release != UNORDERED and (verb not in _WITHOUT_FENCE or (verb == "notify" and not npu.is_meant())):
        fence(program)

    def perform_and_remember(allowed: np.ndarray) -> np.ndarray:
        used[0], old = allowed, perform(allowed)
        if program.reads is not None and not np.array_equal(old[allowed], _read(pointers, allowed, old.dtype)[allowed]):
            program.moves += 1
        return old

    old = signals.write(
        program, pointers, perform_and_remember, order, verb, integer=handle.get_element_ty().is_int(), **how
    )
    return _note(program, pointers._replace(mask=used[0]), old, handle)


def _note(program: Program, pointers: Pointers, data: np.ndarray, handle: Any) -> TensorHandle:
    """A polling loop must know what it has read, to sleep until some of it changes."""
    if program.reads is not None:
        mask = memory.check_bounds(program, pointers, READ, "load")[0] if program.launch.watched else pointers.mask
        held = data[mask]

        def describe() -> str:
            word = signals.describe_word(program, int(pointers.addresses[mask][0]), pointers.width, pointers.name)
            return f"{word}, which stays {held[0]}" + (f" (and on {len(held) - 1} more)" if len(held) > 1 else "")

        if len(held):
            changed = lambda: _read(pointers, mask, data.dtype)[mask].tobytes() != held.tobytes()  # noqa: E731
            program.reads.append(PolledValue(changed, describe))
    return TensorHandle(data, handle.get_element_ty())


def _read(pointers: Pointers, mask: np.ndarray, kind: np.dtype, other: Any = None) -> np.ndarray:
    return native.load(
        pointers.addresses, mask, np.zeros(mask.shape, kind) if other is None or other is ZEROS else other.data, kind
    )


def _element(handle: Any, known: dict[str, np.dtype] = {}) -> np.dtype:  # noqa: B006
    name = handle.dtype.name
    if name not in known:
        known[name] = _get_np_dtype(handle.get_element_ty())
    return known[name]


def _order(sem: Any, scope: Any) -> MemoryOrder:
    acquires, releases = (sem in (kind, _SEM.ACQUIRE_RELEASE) for kind in (_SEM.ACQUIRE, _SEM.RELEASE))
    return MemoryOrder(_SCOPES[scope] if acquires else UNORDERED, _SCOPES[scope] if releases else UNORDERED)


def _int_to_pointer(builder: Any, number: Any, kind: Any) -> TensorHandle:
    """A number made from a pointer into a heap keeps to that allocation. Any other points where it points."""
    result = TensorHandle(number.data.view(np.uint64), kind.scalar)
    launch, origin, address = running().launch, number.origin, int(number.data.flat[0])
    if launch.watched:
        buffers = launch.watcher.buffers
        heap = buffers.heap_at(address)
        if not (origin and (origin.buffer.holds(address, address + 1) or (heap and heap is origin.buffer.heap))):
            at_a_base = heap is not None and address in heap.bases  # offsets from there go all over the heap
            buffer = buffers.at(address) if number.data.size == 1 and not at_a_base else None
            origin = Origin(buffer, "") if buffer else None
    result.origin = origin
    return result


def _pass_origin(builder: Any, name: str, choose: Callable[..., Origin | None]) -> None:
    usual = getattr(builder, name)

    def method(self: Any, *args: Any) -> TensorHandle:
        result = usual(self, *args)
        result.origin = choose(*args)
        return result

    setattr(builder, name, method)
