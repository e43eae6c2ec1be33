"""Each rank's record of the collectives that it entered, and what the records say about a hang or a crash.

A rank writes a line before each call, so the record is there even when the rank is stuck or dead.
"""

import json
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

#: ProcessGroup's methods, by the names that users know. Those with uneven parts have no size to agree on.
_EVEN = {
    "allgather": "all_gather",
    "all_gather_single": "all_gather",
    "_allgather_base": "all_gather",
    "allreduce": "all_reduce",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter",
    "broadcast": "broadcast",
    "reduce": "reduce",
}
_UNEVEN = {
    "all_to_all_single": "all_to_all",
    "alltoall_base": "all_to_all",
    "alltoall": "all_to_all",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
}
_MESSAGES = {"send": "send", "recv": "recv"}
_MAX_ENTRIES = 20_000


class Entry(NamedTuple):
    call: int  # which call of the operator
    name: str
    ranks: tuple[int, ...]  # the group; for a message, its sender and its receiver
    payload: str = ""

    def __str__(self) -> str:
        return f"{self.name} of {self.payload}" if self.payload else self.name


class Recorder:
    """One rank's. It records from ``begin`` until ``pause``."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.entries: list[Entry] = []
        #: To learn whether a wait is missing: each asynchronous collective is then waited for at once.
        self.waits_at_once = False
        #: Where those were begun.
        self.left_running: list[str] = []
        self._file: int | None = None
        self._call: int | None = None

    def begin(self, call: int) -> None:
        if self._file is None and self._open():
            self._wrap_process_groups()
        self._call = call

    def note(self, entry: Entry) -> None:
        if (self._file is not None or self._open()) and not self.is_full:
            assert self._file is not None
            self.entries.append(entry)
            os.write(self._file, json.dumps(entry).encode() + b"\n")

    def _open(self) -> bool:
        self._file = None if self.path is None else os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return self._file is not None

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= _MAX_ENTRIES

    def pause(self) -> None:
        self._call = None

    def _wrap_process_groups(self) -> None:
        from torch.distributed import ProcessGroup

        for method, name in {**_EVEN, **_UNEVEN, **_MESSAGES}.items():
            if hasattr(ProcessGroup, method):  # some have another name in each torch
                setattr(ProcessGroup, method, self._recording(getattr(ProcessGroup, method), name, method in _EVEN))

    def _recording(self, method: Callable[..., Any], name: str, even: bool) -> Callable[..., Any]:
        def recorded(group: Any, *args: Any, **kwargs: Any) -> Any:
            if self._call is not None and self._file is not None and not self.is_full:
                with suppress(LookupError, TypeError, ValueError, AttributeError):  # the real call will complain
                    self.note(Entry(self._call, name, *_described(name, even, group, args)))
            work = method(group, *args, **kwargs)
            if self.waits_at_once and self._call is not None and work is not None and name not in _MESSAGES:
                self._wait(work, name)
            return work

        return recorded

    def _wait(self, work: Any, name: str) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        if any(frame.f_locals.get("async_op") for frame in frames if _is_torchs(frame)):
            work.wait()
            caller = next(frame for frame in frames if not _is_torchs(frame) and frame.f_code.co_filename != __file__)
            self.left_running.append(f"{name} of {Path(caller.f_code.co_filename).name}, line {caller.f_lineno}")


RECORDER = Recorder()


def entry_of_operator(operator: Any, args: Sequence[Any]) -> Entry | None:
    """For a dispatch mode, which also sees the collectives of DTensor and DDP. None if it is no collective."""
    if "c10d" not in operator.namespace:
        return None
    import torch

    from ...torch_versions import group_named

    plain, names = operator.__name__.replace("_", ""), {**_EVEN, **_UNEVEN, **_MESSAGES}.values()
    name = max((each for each in names if plain.startswith(each.replace("_", ""))), key=len, default=None)
    if name is None or "anysource" in plain:
        return None
    boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
    if boxed is not None:
        group = torch.distributed.ProcessGroup.unbox(boxed)
    else:
        group = args[-1] if isinstance(args[-1], torch.distributed.ProcessGroup) else group_named(args[-1])
    return Entry(0, name, *_described(name, name in _EVEN.values(), group, (args[0], *args[2:3])))


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.")


def _described(name: str, even: bool, group: Any, args: tuple[Any, ...]) -> tuple[tuple[int, ...], str]:
    import torch.distributed as dist

    ranks = tuple(dist.get_process_group_ranks(group))
    if name in _MESSAGES:
        ends = dist.get_rank(), ranks[args[1]]
        return (ends if name == "send" else ends[::-1]), _payload(args[0])
    if not even:
        return ranks, ""
    operation = getattr(getattr(args[-1], "reduceOp", None), "op", None)
    how = "" if operation is None or operation.name == "SUM" else f" by {operation.name}"
    return ranks, _payload(args[0]) + how


def _payload(tensors: Any) -> str:
    flat = [tensors]
    while flat and isinstance(flat[0], list):
        flat = [item for inner in flat for item in inner]
    return f"{sum(tensor.numel() for tensor in flat)} {str(flat[0].dtype).removeprefix('torch.')} elements"


def read(path: Path) -> list[Entry]:
    entries = []
    with suppress(OSError, ValueError):  # a killed rank may leave half a line
        for line in path.read_text().splitlines():
            call, name, ranks, payload = json.loads(line)
            entries.append(Entry(call, name, tuple(ranks), payload))
    return entries


def mismatch(logs: Sequence[Sequence[Entry]]) -> str | None:
    """The first place at which ranks entered different collectives."""
    for place in _places(logs):
        callers: dict[str, list[int]] = {}
        for rank, entry in place.items():
            if entry is not None:
                callers.setdefault(str(entry), []).append(rank)
        if len(callers) > 1:
            return "mismatched collectives: " + ", but ".join(
                f"{name_ranks(ranks)} entered {what}" for what, ranks in callers.items()
            )
    for (sender, receiver), sent, received in _messages(logs):
        for one, other in zip(sent, received):
            if sorted(each.payload for each in sent) != sorted(each.payload for each in received[: len(sent)]) and (
                one.payload != other.payload
            ):
                return (
                    f"mismatched messages: rank {sender} sent {one.payload}, "
                    f"but rank {receiver} expected {other.payload}"
                )
    return None


def absence(logs: Sequence[Sequence[Entry]]) -> str | None:
    """The first collective or message that some rank entered and another did not."""
    for place in _places(logs):
        absent = [rank for rank, entry in place.items() if entry is None]
        if absent:
            present = [rank for rank in place if rank not in absent]
            entry = place[present[0]]
            assert entry is not None
            text = f"{name_ranks(absent)} did not arrive at the {entry.name} that {name_ranks(present)} entered"
            elsewhere = next(
                (own for own in logs[absent[0]] if own.call == entry.call and own.ranks != entry.ranks), None
            )
            return (
                f"{text}; rank {absent[0]} entered {elsewhere} over {name_ranks(elsewhere.ranks)}"
                if elsewhere
                else text
            )
    unmatched = [
        f"rank {sender} did not send what rank {receiver} waits for"
        if len(sent) < len(received)
        else f"rank {receiver} did not receive what rank {sender} sent"
        for (sender, receiver), sent, received in _messages(logs)
        if len(sent) != len(received)
    ]
    return "; ".join(unmatched[:4]) or None


def skipped(logs: Sequence[Sequence[Entry]]) -> str | None:
    """A collective that a rank left out on its way to a later call. Unlike an absence, no crash explains that."""
    for place in _places(logs):
        entry = next(filter(None, place.values()))
        gone = [rank for rank, own in place.items() if not own and any(each.call > entry.call for each in logs[rank])]
        if gone:
            return f"{name_ranks(gone)} skipped the {entry.name} that the others entered, and went on to the next call"
    return None


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _places(logs: Sequence[Sequence[Entry]]) -> Iterable[dict[int, Entry | None]]:
    """For each call and group, what each member entered first, second and so on."""
    queues: dict[tuple[int, tuple[int, ...]], dict[int, list[Entry]]] = {}
    for rank, log in enumerate(logs):
        for entry in log:
            if entry.name not in _MESSAGES:
                queues.setdefault((entry.call, entry.ranks), {each: [] for each in entry.ranks})[rank].append(entry)
    for _, queue in sorted(queues.items()):
        for position in range(max(map(len, queue.values()))):
            yield {rank: own[position] if position < len(own) else None for rank, own in queue.items()}


def _messages(logs: Sequence[Sequence[Entry]]) -> Iterable[tuple[tuple[int, ...], list[Entry], list[Entry]]]:
    pairs: dict[tuple[int, ...], tuple[list[Entry], list[Entry]]] = {}
    for entry in (entry for log in logs for entry in log if entry.name in _MESSAGES):
        pairs.setdefault(entry.ranks, ([], []))[entry.name == "recv"].append(entry)
    return [(ends, sent, received) for ends, (sent, received) in sorted(pairs.items())]
