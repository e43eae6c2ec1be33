"""``libshmem_device``: aclshmem's and NVSHMEM's calls inside a kernel. Local addresses name a peer's memory."""

from typing import Any

import triton.language as tl
from triton._C.libtriton import ir

from .. import memory, npu, scheduler
from ..clocks import Clock
from ..flags import SYSTEM
from ..interpreter import hooks
from ..interpreter.shortcuts import scalar
from ..scheduler import complete, running, unsupported
from ..signals import COMPARISONS
from .constants import (
    ACLSHMEMAtomicOp,
    ACLSHMEMCmpOp,
    ACLSHMEMSignalOp,
    ACLSHMEMTeam,
    ACLSHMEMTransport,
    NVSHMEMCmpOp,
    NVSHMEMSignalOp,
)
from .distributed import num_ranks, rank
from .operands import as_element, constant, heap_of, number, on_peer, pointer, send_signal
from .operands import team as _team

_ENUMERATIONS = {
    "CMP": ACLSHMEMCmpOp, "SIGNAL": ACLSHMEMSignalOp, "TEAM": ACLSHMEMTeam, "TRANSPORT": ACLSHMEMTransport,
    "ATOMIC": ACLSHMEMAtomicOp,
}  # fmt: skip
_CONSTANTS: dict[str, Any] = {
    f"ACLSHMEM_{prefix}_{each.name}": each for prefix, members in _ENUMERATIONS.items() for each in members
}
_CONSTANTS |= {f"NVSHMEM_CMP_{each.name}": each for each in NVSHMEMCmpOp}
_CONSTANTS |= {f"NVSHMEM_SIGNAL_{each.name}": each for each in NVSHMEMSignalOp}
_CONSTANTS |= {"NVSHMEM_TEAM_WORLD": ACLSHMEMTeam.WORLD}
globals().update(_CONSTANTS)

__all__ = [
    "ACLSHMEMAtomicOp", "ACLSHMEMCmpOp", "ACLSHMEMSignalOp", "ACLSHMEMTeam", "ACLSHMEMTransport", "atomic_compare_swap",
    "atomic_fetch_op", "atomic_op", "barrier", "barrier_all", "barrier_all_vec", "barrier_vec", "fence", "g", "getmem",
    "getmem_nbi", "getmem_nbi_lowlevel", "int_p", "my_pe", "n_pes", "putmem", "putmem_nbi", "putmem_nbi_lowlevel",
    "putmem_signal", "putmem_signal_nbi", "putmem_signal_nbi_lowlevel", "quiet", "quiet_lowlevel", "remote_ptr",
    "signal_op", "signal_wait_until", "sync", "sync_all", "sync_vec", "sync_vec_all", "team_my_pe", "team_n_pes",
]  # fmt: skip
__all__ += list(_CONSTANTS)

_AUTO, _GETS = ACLSHMEMTransport.AUTO, "NVSHMEM's gets"
_OPERATIONS = {"SET": "XCHG", "SWAP": "XCHG", "INC": "ADD"}


def my_pe() -> Any:
    return rank()


def n_pes() -> Any:
    return num_ranks()


def team_my_pe(team: Any) -> Any:
    _require_world(team)
    return rank()


def team_n_pes(team: Any) -> Any:
    _require_world(team)
    return num_ranks()


def remote_ptr(local_ptr: Any, pe: Any) -> Any:
    return on_peer(local_ptr, pe)


def int_p(dest: Any, value: Any, pe: Any) -> None:
    """One word, which is how ``notify`` signals too."""
    send_signal(dest, value, False, pe, "int_p")


def g(source: Any, pe: Any) -> Any:
    return tl.load(on_peer(source, pe))


def putmem(dest: Any, source: Any, bytes: Any, pe: Any) -> None:
    memory.transfer(running(), *_ends(on_peer(dest, pe), source, bytes), "putmem")


def getmem(dest: Any, source: Any, bytes: Any, pe: Any) -> None:
    memory.transfer(running(), *_ends(dest, on_peer(source, pe), bytes), "getmem")


def putmem_nbi(dest: Any, source: Any, bytes: Any, pe: Any, qp_id: Any = None) -> None:
    putmem_nbi_lowlevel(dest, source, bytes, pe, qp_id, transport=_AUTO)


def getmem_nbi(dest: Any, source: Any, bytes: Any, pe: Any, qp_id: Any = None) -> None:
    getmem_nbi_lowlevel(dest, source, bytes, pe, qp_id, transport=_AUTO)


def putmem_nbi_lowlevel(dest: Any, source: Any, bytes: Any, pe: Any, qp_id: Any = None, *, transport: Any) -> None:
    route = _route(dest, pe, transport, qp_id)
    memory.transfer_later(running(), *_ends(on_peer(dest, pe), source, bytes), "putmem", route)


def getmem_nbi_lowlevel(dest: Any, source: Any, bytes: Any, pe: Any, qp_id: Any = None, *, transport: Any) -> None:
    route = (number(pe), _GETS, None) if npu.is_for_gpu() else _route(source, pe, transport, qp_id)
    memory.transfer_later(running(), *_ends(dest, on_peer(source, pe), bytes), "getmem", route)


def putmem_signal(dest: Any, source: Any, nbytes: Any, sig_addr: Any, signal: Any, sig_op: Any, pe: Any) -> None:
    _require_word("putmem_signal", sig_addr, sig_op)
    putmem(dest, source, nbytes, pe)
    _signal_after_put(sig_addr, signal, sig_op, pe, None)


def putmem_signal_nbi(dest: Any, source: Any, nbytes: Any, sig_addr: Any, signal: Any, sig_op: Any, pe: Any) -> None:
    _require_word("putmem_signal_nbi", sig_addr, sig_op)
    _put_then_signal(dest, source, nbytes, sig_addr, signal, sig_op, pe, _route(dest, pe, _AUTO, None))


def putmem_signal_nbi_lowlevel(
    dest: Any, source: Any, nbytes: Any, sig_addr: Any, signal: Any, sig_op: Any, pe: Any, qp_id: Any = None, *,
    transport: Any = ACLSHMEMTransport.UDMA,
) -> None:  # fmt: skip
    route = _route(dest, pe, transport, qp_id)
    if route[1] != "UDMA" or pointer(sig_addr).dtype.element_ty != tl.uint64 or _adds(sig_op):
        raise TypeError("putmem_signal_nbi_lowlevel compiles only for UDMA, a uint64 signal and ACLSHMEM_SIGNAL_SET")
    _put_then_signal(dest, source, nbytes, sig_addr, signal, sig_op, pe, route)


def _put_then_signal(
    dest: Any, source: Any, nbytes: Any, sig_addr: Any, signal: Any, sig_op: Any, pe: Any, route: Any
) -> None:
    """The signal follows its own data, and no other unfinished transfer."""
    ends = _ends(on_peer(dest, pe), source, nbytes)
    delivered = memory.transfer_later(running(), *ends, "putmem_signal", route, alone=True)
    _signal_after_put(sig_addr, signal, sig_op, pe, delivered)


def signal_op(sig_addr: Any, signal: Any, sig_op: Any, pe: Any) -> None:
    _require_word("signal_op", sig_addr, sig_op)
    send_signal(sig_addr, signal, _adds(sig_op), pe, "signal_op")


def signal_wait_until(sig_addr: Any, cmp_: Any, cmp_val: Any) -> Any:
    _require_word("signal_wait_until", sig_addr, cmp_)
    name = (NVSHMEMCmpOp if _is_nvidias(cmp_) else ACLSHMEMCmpOp)(number(cmp_)).name
    comparison = list(COMPARISONS)[ACLSHMEMCmpOp[name]]
    value = hooks.wait(pointer(sig_addr).handle, comparison, number(cmp_val), SYSTEM, "wait")
    return scalar(value.data.item(), sig_addr.dtype.element_ty)


def atomic_op(dest: Any, value: Any, pe: Any, op: Any, transport: Any = _AUTO) -> Any:
    return _atomic(dest, value, pe, op, blind=number(op) != ACLSHMEMAtomicOp.SWAP)


def atomic_fetch_op(dest: Any, value: Any, pe: Any, op: Any, transport: Any = _AUTO) -> Any:
    if number(op) == ACLSHMEMAtomicOp.NONE:
        target = on_peer(dest, pe)
        return tl.tensor(hooks.poll(target.handle, None, SYSTEM, "atomic_load"), target.dtype.element_ty)
    return _atomic(dest, value, pe, op, blind=running().blind)


def atomic_compare_swap(dest: Any, cond: Any, value: Any, pe: Any, transport: Any = _AUTO) -> Any:
    expected, new = (tl.tensor(as_element(each, dest), dest.dtype.element_ty) for each in (cond, value))
    return tl.atomic_cas(on_peer(dest, pe), expected, new, scope="sys")


def quiet() -> None:
    complete(running())


def fence() -> None:
    """NVSHMEM's orders puts, and does not wait for gets."""
    complete(running(), lambda each: each.queue is None and each.transport != _GETS)


def quiet_lowlevel(pe: Any = None, *, transport: Any, qp_id: Any = None) -> None:
    name = ACLSHMEMTransport(number(transport)).name
    if (name == "MTE") != (constant(pe) is None) or name == "AUTO":
        raise ValueError("quiet_lowlevel takes MTE and no pe, or UDMA or ROCE and a pe")
    peer, queue = _optional(pe), _optional(qp_id)
    complete(
        running(),
        lambda each: each.transport == name and peer in (None, each.peer) and (queue or 0) == (each.queue or 0),
    )


def barrier_all() -> None:
    _meet("barrier_all", completes=True)


def barrier_all_vec() -> None:
    """On an NPU it waits for stores, and for no transfer."""
    scheduler.fence(running())
    _meet("barrier_all_vec", completes=False)


def barrier(team: Any) -> None:
    _meet("barrier", completes=True, team=team)


def barrier_vec(team: Any) -> None:
    scheduler.fence(running())
    _meet("barrier_vec", completes=False, team=team)


def sync_all(*, transport: Any = _AUTO) -> None:
    _meet("sync_all", completes=False)


def sync_vec_all() -> None:
    _meet("sync_vec_all", completes=False)


def sync(team: Any, *, transport: Any = _AUTO) -> None:
    _meet("sync", completes=False, team=team)


def sync_vec(team: Any) -> None:
    _meet("sync_vec", completes=False, team=team)


for _call in (barrier_all, barrier, sync_all, sync):
    vars(_call)["takes_whole_cores"] = True


# Whether a thread, a warp or a block makes a call on a GPU changes only its speed.
for _name in (
    "putmem",
    "getmem",
    "putmem_nbi",
    "getmem_nbi",
    "putmem_signal",
    "putmem_signal_nbi",
    "barrier",
    "barrier_all",
    "sync_all",
):
    for _alias in (f"{_name}_block", f"{_name}_warp"):
        globals()[_alias] = globals()[_name]
        __all__ += [_alias]


def _is_nvidias(operation: Any) -> bool:
    given = constant(operation)
    is_named = isinstance(given, ACLSHMEMCmpOp | ACLSHMEMSignalOp)
    return isinstance(given, NVSHMEMCmpOp | NVSHMEMSignalOp) or not (is_named or npu.is_meant())


def _require_word(call: str, sig_addr: Any, operation: Any) -> None:
    kind = pointer(sig_addr).dtype.element_ty
    if not _is_nvidias(operation) and kind != tl.int32:
        raise TypeError(f"{call} compiles for an NPU only with a pointer to int32, not to {kind}")


def _meet(name: str, completes: bool, team: Any = 0) -> None:
    _require_world(team)
    running().launch.barrier(running(), _team(), name, completes)


def _require_world(team: Any) -> None:
    if number(team) != ACLSHMEMTeam.WORLD:
        raise unsupported("a team other than the world")


def _optional(value: Any) -> int | None:
    return None if constant(value) is None else number(value)


def _route(remote: Any, pe: Any, transport: Any, qp_id: Any) -> tuple[int, str, int | None]:
    chosen = ACLSHMEMTransport(number(transport))
    return number(pe), heap_of(remote).engine if chosen == _AUTO else chosen.name, _optional(qp_id)


def _ends(target: Any, source: Any, size: Any) -> tuple[memory.Pointers, memory.Pointers, int]:
    if pointer(target).dtype != pointer(source).dtype:
        raise TypeError(f"a transfer needs two pointers of one type, not {target.dtype} and {source.dtype}")
    return hooks.pointers_of(target.handle), hooks.pointers_of(source.handle), number(size) % 2**32


def _adds(sig_op: Any) -> bool:
    return (NVSHMEMSignalOp if _is_nvidias(sig_op) else ACLSHMEMSignalOp)(number(sig_op)).name == "ADD"


def _signal_after_put(sig_addr: Any, signal: Any, sig_op: Any, pe: Any, delivered: Clock | None) -> None:
    send_signal(sig_addr, signal, _adds(sig_op), pe, "putmem_signal", delivered)


def _atomic(dest: Any, value: Any, pe: Any, op: Any, blind: bool) -> Any:
    name, target = ACLSHMEMAtomicOp(number(op)).name, on_peer(dest, pe)
    operation = _OPERATIONS.get(name, name)
    if operation == "ADD" and target.dtype.element_ty.is_floating():
        operation = "FADD"
    operand = as_element(1 if name == "INC" else value, target)
    old = hooks.signal(target.handle, getattr(ir.ATOMIC_OP, operation), operand, f"atomic {name.lower()}", blind)
    return tl.tensor(old, target.dtype.element_ty)
