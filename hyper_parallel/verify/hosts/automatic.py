"""This project's layer under ``auto_redistribute``. It chooses its own moves, so only results are judged.

Nothing watches its calls, so a repeated one takes the shortcuts that a program's would, in backward too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._moves.clear()
        before = self.observe(args[0]).layout if self._in_place else None
        self.planned = True
        result = self._operator(*args, **kwargs)
        if before is not None and (after := self.observe(args[0]).layout) != before:
            raise AssertionError(f"the target of an in-place call went from {before} to {after}")
        return result

    def classify(self, error: BaseException) -> str:
        return "refused" if isinstance(error, RefusalError) else super().classify(error)
