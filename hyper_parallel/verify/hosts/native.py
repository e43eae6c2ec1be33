"""This project's own operator layer, as a host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor import device_mesh, gradients
from hyper_parallel.core.dtensor import layout as layouts
from hyper_parallel.core.dtensor.device_mesh import init_device_mesh
from hyper_parallel.core.dtensor.dtensor import DTensor, SkipDTensorDispatch, distribute_tensor
from hyper_parallel.core.shard._op_dispatch import Overrides, distributed_operator, overriding
from hyper_parallel.core.shard.errors import RefusalError, RuleError
from hyper_parallel.core.shard.ops.factors import FactorRule
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op
from hyper_parallel.platform import PlatformType
from hyper_parallel.torch_versions import run_backward

from ..numerics.geometry import Layout, Mesh, Shape, weight_at
from ..results.errors import UsageError
from ..specs import OpSpec
from .code import rule_files
from .fused_calls import fused_call
from .host import Claims, Held, Host, OfPlainKernel, Rank, Rule, is_deliberate, layout_of


class NativeHost(Host):
    @contextmanager
    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> Iterator[Rank]:
        if device_mesh.platform.platform_type is PlatformType.MINDSPORE:
            raise UsageError("rules are replayed on torch tensors: unset HYPER_PARALLEL_PLATFORM, or use hp-verify")
        rank = NativeRank(mesh, spec, rule or get_distributed_op(spec.name))
        rules = {} if rule is None else {spec.name: rule}
        with overriding(Overrides(rules, advise=False, on_plan=rank.on_plan)):
            yield rank

    def is_data(self, layer: Rank, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        assert isinstance(layer, NativeRank)
        return layer.is_data(args, kwargs)

    def rule_files(self, operator: str, rule: Rule) -> dict[str, list[Path]]:
        return {operator: rule_files(operator, rule)}


class _Answered(BaseException):
    """Ends a probe. Not an Exception, so that no handler in the operator under test can swallow it."""


class NativeRank:
    def __init__(self, mesh: Mesh, spec: OpSpec, rule: Any) -> None:
        # Most rules never communicate, and then a thousand ranks need not each make sixty groups.
        ranks = mesh.members if mesh.placement else None
        self._mesh = init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.names, rank_list=ranks, init_backend=False)
        self._name, self._rule = spec.name, rule
        self._operator = spec.call or fused_call(spec) or distributed_operator(spec.name)(spec.golden)
        # Any other kernel may communicate, or read its rank.
        self._is_the_golden = spec.fusion is None and not spec.random and (spec.family != "user" or spec.call is None)
        self._layouts: dict[Layout, layouts.Layout] = {}
        self._probing = False
        self.planned = False

    def on_plan(self, name: str, answer: Sequence[Any], local: Any) -> None:
        if name == self._name:
            self.planned = True
            if self._probing:
                claims = [layout and layout_of(layout.tensor_map, tuple(layout.partial)) for layout in answer]
                raise _Answered(claims, local)

    def distribute(self, local: Tensor, layout: Layout, shape: Shape) -> Any:
        theirs = self._layouts.get(layout)
        if theirs is None:
            theirs = self._layouts[layout] = layouts.Layout.from_device_mesh(self._mesh)
            theirs.set_tensor_map(_tensor_map(layout))
            theirs.partial[:] = layout.partial
        made = DTensor._wrap(local, theirs.bare_copy(), shape)
        if "weighted" in layout.partial:
            place = self._mesh.coordinate[layout.partial.index("weighted")]
            made._weight = torch.tensor(weight_at(place), dtype=torch.float64)
        return made

    def process_group(self, axis: int) -> Any:
        return self._mesh.get_group(axis)

    def observe(self, tensor: Any) -> Held:
        if not isinstance(tensor, DTensor):
            plain = torch.as_tensor(tensor)
            return Held(plain, None, tuple(plain.shape))
        # Only tensor_map and partial are trusted: upstream's other fields can be stale.
        claim = layout_of(tensor.layout.tensor_map, tuple(tensor.layout.partial))
        return Held(
            tensor._local, claim, tuple(tensor._shape), None if tensor._weight is None else float(tensor._weight)
        )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.planned = False
        return self._operator(*args, **kwargs)

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        return tensor.redistribute(self._mesh, self.distribute(tensor._local, layout, tensor.shape).placements)

    def distribute_tensor(self, whole: Tensor, layout: Layout) -> Any:
        return distribute_tensor(whole, self._mesh, self.distribute(whole, layout, tuple(whole.shape)).placements)

    def probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Claims | None:
        self._probing = True
        try:
            self.call(args, kwargs)
        except _Answered as answer:
            claims, local = answer.args
            is_plain = local is not None and self._is_the_golden and _are_parts_of(local, (args, kwargs))
            return OfPlainKernel(claims) if is_plain else tuple(claims)
        finally:
            self._probing = False
        return None

    def is_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def around(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Answered(operator.__name__ == self._name and self._rule.is_data(args, kwargs))

        try:
            if self._is_the_golden and isinstance(self._rule, FactorRule):
                with overriding(Overrides(around=around)):
                    self.call(args, kwargs)
        except _Answered as answer:
            return bool(answer.args[0])
        return False

    def call_without_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with SkipDTensorDispatch():
            return self._operator(*args, **kwargs)

    def writable(self, leaf: Any) -> Any:
        return gradients.redistribute(leaf, leaf.device_mesh, leaf.layout.sharding)

    def gradients(self, outputs: Sequence[Any], seeds: Sequence[Any], leaves: Sequence[Any]) -> Sequence[Any]:
        # What torch.autograd.grad calls, less the half second that it takes to import sympy on first use.
        return run_backward(tuple(outputs), tuple(seeds), True, False, tuple(leaves), True, accumulate_grad=False)

    def classify(self, error: BaseException) -> str:
        if isinstance(error, RuleError):
            return "impossible"
        if isinstance(error, gradients.GradientRefusal):
            return "refused"
        return "refused" if isinstance(error, RefusalError) and is_deliberate(error.__cause__) else "crashed"

    def clear_cache(self) -> None:
        self._mesh.dispatch_cache.clear()


def _are_parts_of(local: Any, given: Any) -> bool:
    if isinstance(given, DTensor):
        return local is given._local
    if isinstance(given, dict):
        return given.keys() == local.keys() and all(_are_parts_of(local[name], given[name]) for name in given)
    if isinstance(given, list | tuple):
        return isinstance(local, list | tuple) and len(local) == len(given) and all(map(_are_parts_of, local, given))
    return local is given


@lru_cache(maxsize=1 << 14)
def _tensor_map(layout: Layout) -> tuple[Any, ...]:
    entries = [[len(layout.partial) - 1 - axis for axis in axes] or [-1] for axes in layout.dims]
    return tuple(entry[0] if len(entry) == 1 else tuple(entry) for entry in entries)
