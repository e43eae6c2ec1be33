"""This project's layer under ``auto_redistribute``. It chooses its own moves, so only results are judged.

Nothing watches its calls, so a repeated one takes the shortcuts that a program's would, in backward too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hyper_parallel import Replicate, distribute_tensor
from hyper_parallel.core.dtensor.base import GradientRefusal, find_dtensors, replace_dtensors
from hyper_parallel.core.shard._op_dispatch import Overrides, overriding
from hyper_parallel.core.shard.errors import RefusalError
from hyper_parallel.core.shard.moves import auto_redistribute

from ..numerics.geometry import Mesh
from ..specs import OpSpec
from .host import Rank
from .native import NativeHost, NativeRank


class AutomaticHost(NativeHost):
    name, title = "auto", "this project's layer, under auto_redistribute"
    redistributes = True
    default_meshes = ((2,), (3,), (2, 2), (2, 3), (2, 2, 2))

    @contextmanager
    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> Iterator[Rank]:
        with (
            overriding(Overrides({} if rule is None else {spec.name: rule}, advise=False)),
            auto_redistribute() as moves,
        ):
            yield _AutomaticRank(mesh, spec, rule, moves)


class _AutomaticRank(NativeRank):
    def __init__(self, mesh: Mesh, spec: OpSpec, rule: Any, moves: list[Any]) -> None:
        super().__init__(mesh, spec, rule)
        self._moves, self._in_place = moves, spec.in_place
        self._may_refuse = spec.in_place or spec.fusion is not None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._moves.clear()
        before = self.observe(args[0]).layout if self._in_place else None
        self.planned = True
        try:
            result = self._operator(*args, **kwargs)
        except RefusalError as error:
            if not self._may_refuse and self._only_reads_replicas(args, kwargs):
                raise AssertionError(f"it is refused, though it runs on replicas: {error}") from None
            raise
        if before is not None and (after := self.observe(args[0]).layout) != before:
            raise AssertionError(f"the target of an in-place call went from {before} to {after}")
        return result

    def _only_reads_replicas(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given: list[Any] = find_dtensors(args, kwargs)
        whole = [each.full_tensor().detach() for each in given]
        copies = [distribute_tensor(each, self._mesh, [Replicate()] * self._mesh.ndim) for each in whole]
        args, kwargs = replace_dtensors((args, kwargs), copies)
        try:
            self._operator(*args, **kwargs)
        except RefusalError:
            return False
        return all(np.array_equal(copy.tolist(), each.tolist(), equal_nan=True) for copy, each in zip(copies, whole))

    def classify(self, error: BaseException) -> str:
        if isinstance(error, GradientRefusal) and not self._may_refuse:
            return "crashed"
        return "refused" if isinstance(error, RefusalError) else super().classify(error)
