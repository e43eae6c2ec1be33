"""What torch does in the launcher during a watch: reads and writes of buffers, ``empty``, and collectives."""

import sys
from collections.abc import Iterator
from functools import cache
from math import prod
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from ...torch_versions import QuickDispatchMode, dispatch_modes, set_dispatch_modes
from ..hosts.shmem import in_bookkeeping
from .buffers import bytes_of, is_plain, span_of
from .clocks import READ, WRITE, Site
from .collectives import Collectives
from .watcher import Watcher

_POISON = 0xFF  # NaN in every float type
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
#: In-place operators that do not read what they overwrite.
_OVERWRITE = {
    "_foreach_copy_", "_foreach_zero_", "_index_put_impl_", "bernoulli_", "cauchy_", "copy_", "exponential_", "fill_",
    "geometric_", "index_copy_", "index_fill_", "index_put_", "log_normal_", "masked_fill_", "masked_scatter_",
    "normal_", "put_", "random_", "scatter_", "uniform_", "zero_",
}  # fmt: skip
#: Operators that use some elements of their first argument, chosen by the others.
_SELECTIVE = {
    "_index_put_impl_", "embedding", "gather", "index", "index_add_", "index_copy_", "index_fill_", "index_put_",
    "index_select", "masked_fill_", "masked_select", "scatter_", "take",
}  # fmt: skip
_COLLECTIVES = ("c10d", "_c10d_functional")
_NOT_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "shmem"))


class TorchAccessMode(QuickDispatchMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self.collectives = Collectives(watcher, self.access, caller)

    def attach(self) -> None:
        """Go below any other mode: Triton may be imported inside one, which then expects to be on top when it ends."""
        modes = dispatch_modes()
        if self not in modes:
            set_dispatch_modes([self, *modes])

    def detach(self) -> None:
        set_dispatch_modes([mode for mode in dispatch_modes() if mode is not self])

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        silent, collective = not self._watcher.observing or in_bookkeeping(), func.namespace in _COLLECTIVES
        if silent and not collective:
            return func(*args, **kwargs)
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass comes back with plain tensors
        name, parameters, uses = _plan(func)
        if collective:
            arguments = dict(zip(parameters, args)) | kwargs
            return self.collectives.issue(name, arguments, lambda: func(*args, **kwargs), silent)
        for position, kinds in uses:
            value = args[position] if position < len(args) else kwargs.get(parameters[position])
            for tensor in tensors_in(value) if position or name not in _SELECTIVE else ():
                for kind in kinds:
                    self.access(tensor, kind, name)
        if name in _SELECTIVE:
            self._selective(func, name, parameters, args, kwargs)
        result = func(*args, **kwargs)
        if name in _EMPTY and is_plain(result) and result.numel():
            result.untyped_storage().fill_(_POISON)
            self._watcher.mark(result, "", np.full((1, result.element_size()), _POISON, np.uint8))
        return result

    def access(self, tensor: Any, kind: int, name: str, line: Site | None = None, chosen: Any = None) -> None:
        """``chosen`` picks elements, in the order of a flattened tensor."""
        watcher = self._watcher
        buffer = watcher.buffers.of(tensor, create=False) if is_plain(tensor) and tensor.numel() else None
        if buffer is None or not buffer.live or (buffer.key is None and buffer.shadow is None):
            return
        width, where = tensor.element_size(), bytes_of(tensor, buffer)
        if chosen is not None:
            where = (np.arange(where.start, where.stop, width) if isinstance(where, range) else where)[chosen]
        if not len(where):
            return
        if buffer.key is None and (kind == WRITE or not buffer.marked):
            if kind == WRITE:  # the launcher's own tensors are ordered anyway
                buffer.shadowed().declare(where, width, unwritten=False)
            return
        if buffer.key is None:
            buffer.notice_unseen_writes()
        span = span_of(where, width)
        verb = f"{'read' if kind == READ else 'write'} by {name}"
        access = watcher.describe(watcher.launcher, kind, verb, caller() if line is None else line, "", width, span)
        watcher.link.receive()
        watcher.record(buffer, access, watcher.launcher, where)

    def _selective(self, func: Any, name: str, parameters: list[str], args: tuple[Any, ...], kwargs: Any) -> None:
        """Find the elements in question by doing the same to a stand-in."""
        tensor = args[0]
        buffer = self._watcher.buffers.of(tensor, create=False) if is_plain(tensor) else None
        if buffer is None or (buffer.key is None and buffer.shadow is None):
            return
        stored = [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride())]  # less expansions
        if name.endswith("_"):
            ones = [
                _one(each) if key in ("values", "value", "src", "source") else each
                for key, each in zip(parameters, args)
            ]
            touched = func(torch.zeros(tensor.shape), *ones[1:], **kwargs).abs().sum_to_size(stored)
            self.access(tensor, WRITE, name, chosen=touched.flatten().nonzero().flatten().numpy())
        else:
            options = {key: value for key, value in kwargs.items() if key != "out"}
            places = torch.arange(prod(stored)).view(stored).expand(tensor.shape)
            numbers = func.overloadpacket(places, *args[1:], **options)
            self.access(tensor, READ, name, chosen=numbers.flatten().numpy())


def caller() -> Site:
    """The user's line on whose behalf torch is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_OURS):
        frame = frame.f_back
    return (
        ()
        if frame is None or frame.f_code.co_filename.startswith("<")
        else ((frame.f_code.co_filename, frame.f_lineno),)
    )


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def _one(value: Any) -> Any:
    return torch.ones(value.shape) if isinstance(value, torch.Tensor) else 1


@cache
def _plan(func: Any) -> tuple[str, list[str], list[tuple[int, tuple[int, ...]]]]:
    """An operator's name, its parameters, and the accesses that it makes to each."""
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    uses: list[tuple[int, tuple[int, ...]]] = []
    only_the_shape = (
        name.endswith("_like") or name.startswith(("new_", "is_", "sym_")) or torch.Tag.inplace_view in func.tags
    )
    for position, argument in enumerate(arguments):
        if "Tensor" not in str(argument.type) or only_the_shape:
            continue
        if argument.alias_info is None:
            uses.append((position, (READ,)))
        elif argument.alias_info.is_write:
            uses.append((position, (WRITE,) if name in _OVERWRITE or argument.is_out else (READ, WRITE)))
    uses.sort(key=lambda use: WRITE in use[1])
    return name, [argument.name for argument in arguments], uses
