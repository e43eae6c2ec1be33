"""``import triton_dist.language as dl``."""

from typing import Any

import triton.language as tl

from .. import messages, npu
from ..flags import SYSTEM, UNORDERED
from ..interpreter import hooks
from ..interpreter.shortcuts import scalar
from ..scheduler import running, site
from .operands import constant, number, on_peer, pointer, send_signal, team

__all__ = ["consume_token", "notify", "num_ranks", "rank", "symm_at", "wait"]

_SLOT = 64  # bytes from one of a wait's words to the next, on an NPU


def rank(axis: Any = -1) -> Any:
    return scalar(team().index(running().launch.rank), tl.int32)


def num_ranks(axis: Any = -1) -> Any:
    return scalar(len(team()), tl.int32)


def symm_at(ptr: Any, rank: Any) -> Any:
    return on_peer(ptr, rank)


def notify(ptr: Any, rank: Any, signal: Any = 1, sig_op: Any = "set", comm_scope: Any = "inter_node") -> None:
    _choice("comm_scope", comm_scope, "gpu", "intra_node", "inter_node")
    send_signal(ptr, signal, _choice("sig_op", sig_op, "set", "add") == "add", rank, "notify")


def wait(barrierPtrs: Any, numBarriers: Any, scope: Any, semantic: Any, waitValue: Any = 1) -> Any:
    """The scope means nothing on an NPU, where kernels wait for other ranks with "gpu"."""
    _choice("scope", scope, "cta", "gpu", "sys")
    acquires = _choice("semantic", semantic, "acquire", "acq_rel", "relaxed", "release").startswith("acq")
    _require_use()
    step = _SLOT * 8 // pointer(barrierPtrs).dtype.element_ty.primitive_bitwidth if npu.is_meant() else 1
    for slot in range(number(numBarriers)):
        hooks.wait(
            (barrierPtrs + slot * step).handle, "==", number(waitValue), SYSTEM if acquires else UNORDERED, "wait"
        )
    return scalar(0, tl.int32)


def consume_token(value: Any, token: Any) -> Any:
    number(token)
    _require_use()
    return value


def _require_use() -> None:
    """To the compiler a wait only reads memory, and nothing but its token ties later accesses to it."""
    if running().blind:
        running().launch.watcher.report(("token", site()), 0, messages.unconsumed, site())


def _choice(name: str, value: Any, *allowed: str) -> str:
    if constant(value) not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {constant(value)!r}")
    return constant(value)
