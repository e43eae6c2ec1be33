"""Triton kernels that signal over symmetric memory, as operator files."""

from collections.abc import Iterator

from tests.helpers import ROOT

from .case import COMMUNICATION, COMPUTATION, Case, Form, Kind, edited

_SCENARIO = """
import torch, torch.distributed as dist, triton
from hyper_parallel.shmem import SymmetricHeap
from operator_api import OperatorCase
from tests.st.scenarios import {module}

def make_cases(runtime):
    return [OperatorCase(((1,),), {{"N": 1}})]

def golden(x):
    rank, size = dist.get_rank(), dist.get_world_size()
    return torch.tensor({expected}, dtype=torch.float32)

def custom_op(x):
    with SymmetricHeap(1 << 16) as heap:
        return torch.tensor({module}.{call}, dtype=torch.float32)
"""
_EXPECTED = {
    "plain.ring": "[(rank - 1) % size]",
    "plain.calls": "[3 + peer for peer in range(size)]",
    "plain.total": "[5] * 8",
    "plain.last_one_sums": "28",
    "ascend.send": "[(rank - 1) % size + 1]",
    "ascend.fetch": "111 * ((rank + 1) % size)",
    "ascend.stream": "[0, 1, 2]",
    "ascend.reduce": "[24 * size]",
}


def _each(kind: Kind, blame: str | None, scenario: str, *arguments: object) -> list[Case]:
    """One case for each argument, or tuple of arguments, of a scenario of the sanitizer's tests."""
    module, function = scenario.split(".")
    made = []
    for given in arguments:
        words = ", ".join(map(repr, given if isinstance(given, tuple) else [given]))
        call = f"{function}(heap, {words})" + "[0]" * (function == "send")
        source = _SCENARIO.format(module=module, call=call, expected=_EXPECTED[scenario])
        made.append(Case(f"{function}({words})", Form.TRITON, kind, source, blame))
    return made


SCENARIOS = [
    *_each(
        Kind.SIGNAL,
        None,
        "plain.ring",
        *((None, spin) for spin in ("direct", "variable", "counting", "block", "then acquire")),
    ),
    *_each(
        Kind.SIGNAL,
        COMMUNICATION,
        "plain.ring",
        "no wait",
        "signal first",
        "waits for too few",
        "relaxed signal",
        "narrow signal",
        "relaxed wait",
        "narrow wait",
        "no last signal",
        (None, "plain load"),
    ),
    *_each(
        Kind.SIGNAL,
        None,
        "ascend.send",
        "store",
        "putmem",
        "putmem_signal",
        "putmem_signal_nbi",
        "quiet",
        "quiet for the peer",
        "barrier_all",
    ),
    *_each(
        Kind.SIGNAL,
        COMMUNICATION,
        "ascend.send",
        "no quiet",
        "quiet for another",
        "quiet for MTE",
        "sync_all",
        "signal covers half",
        "unfenced store",
    ),
    *_each(Kind.SIGNAL, None, "ascend.fetch", True),
    *_each(Kind.SIGNAL, COMMUNICATION, "ascend.fetch", False),
    *_each(Kind.SIGNAL, None, "plain.total", "atomic", "lock"),
    *_each(Kind.SIGNAL, COMPUTATION, "plain.total", "relaxed unlock"),
    *_each(Kind.SIGNAL, None, "plain.last_one_sums", "acq_rel"),
    *_each(Kind.SIGNAL, COMPUTATION, "plain.last_one_sums", "relaxed"),
    *_each(Kind.SIGNAL, COMMUNICATION, "ascend.stream", "never freed"),
    *_each(Kind.SIGNAL, COMMUNICATION, "ascend.reduce", (2, "no barrier")),
    *_each(
        Kind.WRITE_AFTER_READ,
        None,
        "plain.calls",
        (2, "nothing"),
        *((1, between) for between in ("barrier", "all_reduce", "objects", "awaited", "functional", "pairwise")),
    ),
    *_each(Kind.WRITE_AFTER_READ, COMMUNICATION, "plain.calls", (1, "nothing"), (1, "not awaited"), (1, "broadcast")),
    *_each(Kind.WRITE_AFTER_READ, COMMUNICATION, "ascend.send", "source reused"),
    *_each(Kind.WRITE_AFTER_READ, None, "ascend.stream", None),
    *_each(Kind.WRITE_AFTER_READ, COMMUNICATION, "ascend.stream", "freed early"),
    *_each(Kind.WRITE_AFTER_READ, None, "ascend.reduce", 2),
    *_each(Kind.WRITE_AFTER_READ, COMMUNICATION, "ascend.reduce", 1),
    *_each(Kind.BRANCHES, COMMUNICATION, "ascend.reduce", (2, "one core skips")),
    *_each(Kind.TAIL, COMMUNICATION, "ascend.send", "too many bytes"),
]

GATHER = """
import itertools
import torch, torch.distributed as dist, triton, triton.language as tl, triton_dist.language as dl
from triton_dist.language.extra import libshmem_device as shmem
from operator_api import LaunchPlan, OperatorCase, ShmemConfig

DTYPE, SHMEM = torch.float32, ShmemConfig(local_mem_size=1 << 20)

@triton.jit
def all_gather(x, out, inbox, flags, call, n):
    peer, rank, at = tl.program_id(0), dl.rank(), tl.arange(0, 64)
    tl.store(dl.symm_at(inbox, peer) + rank * n + at, tl.load(x + at, at < n), at < n)
    shmem.fence()
    dl.notify(flags + rank * 16, peer, call)
    inbox = dl.consume_token(inbox, dl.wait(flags + peer * 16, 1, "gpu", "acquire", waitValue=call))
    tl.store(out + peer * n + at, tl.load(inbox + peer * n + at, at < n), at < n)

def make_cases(runtime):
    return [OperatorCase(((37,),), {"N": 37})]

def golden(x):
    gathered = x.new_empty(dist.get_world_size() * len(x))
    dist.all_gather_into_tensor(gathered, x)
    return gathered

def build_plan(context):
    (x,), size, calls = context.inputs.args, context.world_size, itertools.count(1)
    out, inboxes = context.empty(size * len(x)), context.shmem_tensor((3, size * len(x)))
    flags = context.shmem_tensor((3, size * 16), dtype=torch.int32).zero_()
    def launch():
        call = next(calls)
        all_gather[(size,)](x, out, inboxes[call % 2], flags[call % 2], call, len(x))
    return LaunchPlan(launch=launch, outputs=out)
"""
_WAIT = '    inbox = dl.consume_token(inbox, dl.wait(flags + peer * 16, 1, "gpu", "acquire", waitValue=call))\n'
_READ = "tl.load(inbox + peer * n + at, at < n), at < n)\n"
_SEND = "    tl.store(dl.symm_at(inbox, peer) + rank * n + at, tl.load(x + at, at < n), at < n)\n"
_SIGNAL = "    shmem.fence()\n    dl.notify(flags + rank * 16, peer, call)\n"
_AT_LEAST = "    shmem.signal_wait_until(flags + peer * 16, shmem.ACLSHMEM_CMP_GE, call)\n"
_ACKNOWLEDGE = "    dl.notify(flags + rank * 16 + 8, peer, call)\n"
_AWAIT_ACKNOWLEDGEMENT = "    shmem.signal_wait_until(flags + peer * 16 + 8, shmem.ACLSHMEM_CMP_GE, call - 1)\n"
_TURNS = "inboxes[call % 2], flags[call % 2], call,"
_RESET = edited(GATHER, _READ, _READ + "    tl.store(flags + peer * 16, 0)\n")
_PULL = edited(
    edited(GATHER, "dl.symm_at(inbox, peer) + rank * n", "inbox + peer * n"),
    "tl.load(inbox + peer * n",
    "tl.load(dl.symm_at(inbox, peer) + rank * n",
)

GATHERS = [
    ("two inboxes in turn", Kind.WRITE_AFTER_READ, GATHER, None),
    ("three inboxes in turn", Kind.STATE, GATHER.replace("call % 2", "call % 3"), None),
    ("blocks pulled from two outboxes", Kind.WRITE_AFTER_READ, _PULL, None),
    (
        "one inbox and a barrier",
        Kind.WRITE_AFTER_READ,
        edited(edited(GATHER, _READ, _READ + "    shmem.barrier_all()\n"), "inboxes[call % 2]", "inboxes[0]"),
        None,
    ),
    (
        "flags reset, two sets in turn",
        Kind.SIGNAL,
        edited(_RESET, _TURNS, "inboxes[call % 2], flags[call % 2], 1,"),
        None,
    ),
    (
        "a tail sent by its length in bytes",
        Kind.TAIL,
        edited(GATHER, _SEND, "    shmem.putmem(inbox + rank * n, x, n * 4, peer)\n"),
        None,
    ),
    (
        "a block and its signal in one call",
        Kind.SIGNAL,
        edited(
            GATHER,
            _SEND + _SIGNAL,
            "    shmem.putmem_signal(inbox + rank * n, x, n * 4, flags + rank * 16, call, shmem.ACLSHMEM_SIGNAL_SET, peer)\n",
        ),
        None,
    ),
    (
        "a put that the fence completes",
        Kind.SIGNAL,
        edited(GATHER, _SEND, "    shmem.putmem_nbi(inbox + rank * n, x, n * 4, peer)\n"),
        None,
    ),
    (
        "one set of growing flags",
        Kind.SIGNAL,
        edited(edited(GATHER, _WAIT, _AT_LEAST), "flags[call % 2]", "flags[0]"),
        None,
    ),
    (
        "a counter for each sender",
        Kind.SIGNAL,
        edited(
            edited(edited(GATHER, _WAIT, _AT_LEAST), "flags[call % 2]", "flags[0]"), "peer, call)", 'peer, 1, "add")'
        ),
        None,
    ),
    (
        "four inboxes and two sets of flags",
        Kind.STATE,
        edited(edited(GATHER, "(3, size * len(x))", "(4, size * len(x))"), "inboxes[call % 2]", "inboxes[call % 4]"),
        None,
    ),
    (
        "peers taken from its own rank on",
        Kind.MISPLACED,
        edited(GATHER, "tl.program_id(0)", "(tl.program_id(0) + dl.rank()) % dl.num_ranks()"),
        None,
    ),
    (
        "a tail in a tile of twice the size",
        Kind.TAIL,
        edited(GATHER, "tl.arange(0, 64)", "127 - tl.arange(0, 128)"),
        None,
    ),
    (
        "every program waits for all",
        Kind.SIGNAL,
        edited(GATHER, "flags + peer * 16, 1,", "flags, dl.num_ranks(),"),
        None,
    ),
    (
        "a rank does not wait for itself",
        Kind.BRANCHES,
        edited(GATHER, _WAIT, "    if rank != peer:\n    " + _WAIT),
        None,
    ),
    ("barriers in place of signals", Kind.SIGNAL, edited(GATHER, _SIGNAL + _WAIT, "    shmem.barrier_all()\n"), None),
    (
        "one inbox, and a barrier on the host",
        Kind.WRITE_AFTER_READ,
        edited(
            edited(GATHER, "inboxes[call % 2]", "inboxes[0]"), "next(calls)\n", "next(calls)\n        dist.barrier()\n"
        ),
        None,
    ),
    (
        "one inbox, acknowledged",
        Kind.WRITE_AFTER_READ,
        edited(
            edited(edited(GATHER, _READ, _READ + _ACKNOWLEDGE), _TURNS, "inboxes[0], flags[0], call,"),
            _SEND,
            _AWAIT_ACKNOWLEDGEMENT + _SEND,
        ),
        None,
    ),
    (
        "lanes past the tail read the last element",
        Kind.TAIL,
        edited(GATHER, "tl.load(x + at, at < n)", "tl.load(x + tl.minimum(at, n - 1))"),
        None,
    ),
    (
        "a barrier before and none after",
        Kind.WRITE_AFTER_READ,
        (ROOT / "examples" / "triton_racy_all_gather.py").read_text(),
        COMMUNICATION,
    ),
    (
        "blocks pulled from one outbox",
        Kind.WRITE_AFTER_READ,
        edited(_PULL, "inboxes[call % 2]", "inboxes[0]"),
        COMMUNICATION,
    ),
    (
        "the inbox stops turning at the fourth call",
        Kind.STATE,
        edited(GATHER, "inboxes[call % 2]", "inboxes[min(call, 3) % 2]"),
        COMMUNICATION,
    ),
    (
        "flags that are never reset",
        Kind.STATE,
        edited(GATHER, _TURNS, "inboxes[call % 2], flags[call % 2], 1,"),
        COMMUNICATION,
    ),
    (
        "a late reset of one set of flags",
        Kind.SIGNAL,
        edited(_RESET, _TURNS, "inboxes[call % 2], flags[0], 1,"),
        COMMUNICATION,
    ),
    (
        "one rank does not wait for one peer",
        Kind.SIGNAL,
        edited(GATHER, _WAIT, "    if rank != 3 or peer != 2:\n    " + _WAIT),
        COMMUNICATION,
    ),
    ("quiet in place of the fence", Kind.SIGNAL, edited(GATHER, "shmem.fence()", "shmem.quiet()"), None),
    (
        "a tail sent without its mask",
        Kind.TAIL,
        edited(GATHER, "tl.load(x + at, at < n), at < n)", "tl.load(x + at, at < n))"),
        COMMUNICATION,
    ),
]


def cases() -> Iterator[Case]:
    yield from SCENARIOS
    for name, kind, source, blame in GATHERS:
        yield Case(name, Form.TRITON, kind, source, blame)
