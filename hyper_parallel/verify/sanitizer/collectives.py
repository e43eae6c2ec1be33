"""The launcher's collectives as ordering. A rank comes after those whose data it needs, once it has waited."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ... import torch_versions
from ..numerics.trees import pytree
from .buffers import bytes_of, is_plain, span_of
from .clocks import READ, WRITE, Site, Thread
from .messages import Stall
from .scheduler import Launch, format_ranks
from .watcher import Watcher

_FROM_ROOT = ("broadcast", "broadcast_", "scatter_")
_TO_ROOT = ("reduce_", "gather_")


class _Pending(NamedTuple):
    name: str
    rendezvous: Hashable
    sources: list[int]
    outputs: list[torch.Tensor]
    site: Site
    #: torch's handle; a functional collective has only its results.
    work: Any
    results: list[torch.Tensor]
    #: The accesses that may be under way, for as long as the launcher has no way to know that they are over.
    unfinished: list[tuple[torch.Tensor, int]]
    group: str
    number: int
    #: The harness's or the heap's own. It orders nothing, but a rank can be stuck in it.
    silent: bool


class Collectives:
    def __init__(self, watcher: Watcher, access: Callable[..., None], caller: Callable[[], Site]) -> None:
        self._watcher, self._link, self._access, self._caller = watcher, watcher.link, access, caller
        self._pending: list[_Pending] = []
        self._numbers = itertools.count()

    def issue(self, name: str, arguments: dict[str, Any], run: Callable[[], Any], silent: bool) -> Any:
        if name == "wait_tensor":
            address = arguments["tensor"].data_ptr()
            self.finish(lambda pending: any(each.data_ptr() == address for each in pending.results))
        group = _group(arguments)
        if group is None or name in ("recv_any_source_", "batch_p2p_ops"):
            return run()
        ranks, me, site = dist.get_process_group_ranks(group), self._link.rank, self._caller()
        other = next((ranks[arguments[key]] for key in ("root_rank", "src", "dst") if key in arguments), me)
        series: tuple[Hashable, ...] = (group.group_name, tuple(ranks), silent)
        inputs, outputs = ([], []) if silent else _tensors(name, arguments)
        sources, targets = ranks, ranks
        if name in ("send", "isend"):
            series, sources, targets, outputs = (*series, me, other, arguments["tag"]), [], [other], []
        elif name in ("recv_", "irecv"):
            series, sources, targets, inputs = (*series, other, me, arguments["tag"]), [other], [], []
        elif name in _FROM_ROOT:
            sources, targets, inputs = [other], ranks if other == me else [], inputs if other == me else []
            outputs = [] if other == me and name != "scatter_" else outputs
        elif name in _TO_ROOT:
            sources, targets = ranks if other == me else [], [other]

        for tensor in inputs:
            self._access(tensor, READ, name.strip("_"), site)
        rendezvous = self._link.rendezvous(*series)
        self._link.post(rendezvous, targets, {} if silent else self._watcher.release(self._watcher.launcher))
        result = run()
        leaves = pytree.tree_leaves(result)
        works = [dist.Work.unbox(each) for each in leaves if isinstance(each, torch.ScriptObject)]
        results = [] if works else [each for each in leaves if isinstance(each, torch.Tensor)]
        uses = [*((each, READ) for each in inputs), *((each, WRITE) for each in outputs)] if works else []
        work = works[0] if works else None
        pending = _Pending(
            name.strip("_"),
            rendezvous,
            sources,
            outputs,
            site,
            work,
            results,
            uses,
            group.group_name,
            next(self._numbers),
            silent,
        )
        if works or results:
            self._pending.append(pending)
        else:
            self._complete(pending)
        return result

    def finish(self, chosen: Callable[[_Pending], bool]) -> None:
        """The launcher is about to wait for some of its collectives."""
        for pending in [each for each in self._pending if (each.silent or self._watcher.observing) and chosen(each)]:
            self._pending = [each for each in self._pending if each is not pending]
            self._complete(pending)

    def assume_finished(self, chosen: Callable[[_Pending], bool]) -> None:
        """The launcher may learn that these are over in a way that is not followed here."""
        for pending in filter(chosen, self._pending):
            pending.unfinished.clear()

    def overlap(self, launch: Launch) -> None:
        """A collective that nobody has waited for runs beside the launch, however soon it really ends."""
        watcher, number = self._watcher, launch.new_thread()
        watcher.now += 1
        thread = Thread(number, "launcher", launch.start | {number: watcher.now})
        for pending in self._pending:
            for tensor, kind in pending.unfinished:
                buffer = watcher.buffers.of(tensor) if is_plain(tensor) and tensor.numel() else None
                if buffer is not None and buffer.live:
                    where, width = bytes_of(tensor, buffer), tensor.element_size()
                    verb = f"{'read' if kind == READ else 'write'} by unawaited {pending.name}"
                    access = watcher.describe(thread, kind, verb, pending.site, "", width, span_of(where, width))
                    watcher.touch(buffer)
                    watcher.record(buffer, access, thread, where)

    def forget(self) -> None:
        self._pending.clear()

    def _complete(self, pending: _Pending) -> None:
        link, launcher = self._link, self._watcher.launcher
        # A card runs a group's collectives in order.
        if not pending.silent:
            self.assume_finished(lambda other: other.group == pending.group and other.number < pending.number)

        def absent() -> list[int]:
            return link.absent(pending.rendezvous, pending.sources)

        def certain() -> bool:
            """A rank that has not imported Triton takes part without sending messages."""
            return any(link.shared.active[rank] for rank in absent())

        def ready() -> bool:
            over = pending.work.is_completed() if pending.work else not certain()
            link.receive()
            return over or not absent()

        def stalls() -> list[Stall]:
            what = f"waits {'' if pending.silent else f'in {pending.name} '}for {format_ranks(absent())}"
            return [Stall(link.rank, "launcher", what, pending.site)]

        link.wait(ready, stalls, certain)
        for clock in link.take(pending.rendezvous).values():
            launcher.acquire(clock)
        for tensor in pending.outputs:
            self._access(tensor, WRITE, pending.name, pending.site)


def _group(arguments: dict[str, Any]) -> Any:
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        return torch_versions.group_named(group)
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def _tensors(name: str, arguments: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """What a collective reads, and what it writes."""
    inputs, outputs = [], []
    for key, value in arguments.items() if "barrier" not in name else ():
        tensors = [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]
        in_place = key.startswith("tensor") or ("group_name" in arguments and name.endswith("_"))
        inputs += [] if key.startswith("out") else tensors
        outputs += tensors if in_place or key.startswith("out") else []
    return inputs, outputs
