"""A checkout's own dispatcher, rules and caches, driven as a program on each rank would drive them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...numerics.geometry import Layout, Mesh, Shape
from ...specs import OpSpec, Sample
from ..host import Claims, Dialect, Held, Host, Rank, Rule, layout_of
from . import calls, errors
from .dialect import dialect_of, is_uneven, placements_of
from .limits import Limits, measure
from .loading import Checkout
from .tree import PACKAGE


class CheckoutHost(Host):
    name = PACKAGE
    has_slow_calls = True

    def __init__(self, checkout: Checkout) -> None:
        self.checkout, self.limits = checkout, Limits()

    def on_turn(self) -> None:
        self.checkout.states.switch_to(_rank_local("changes", dict))

    @contextmanager
    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> Iterator[Rank]:
        if rule is not None:
            calls.install(spec.name, rule)
        yield _CheckoutRank(self.checkout, self._device_mesh(mesh), mesh, spec)

    def measure(self, mesh: Mesh) -> tuple[str | None, str | None]:
        return measure(self.checkout, self._device_mesh(mesh))

    def holds(self, layout: Layout | None, mesh: Mesh, shape: Shape) -> bool:
        # Upstream does not say in which order unlike reductions apply. Sums and averages commute.
        if layout and len({"sum" if kind == "avg" else kind for kind in layout.partial if kind}) > 1:
            return False
        for axes, size in zip(layout.dims if layout else (), shape):
            if (self.limits.joint and len(axes) > 1) or (self.limits.uneven and size % mesh.ranks_along(axes)):
                return False
            # Placements state an order through the axes' sizes, so they cannot state that of an axis of one rank.
            if list(axes) != sorted(axes) and any(mesh.shape[axis] == 1 for axis in axes):
                return False
        return True

    def takes(self, sample: Sample, layouts: Sequence[Layout | None], mesh: Mesh, shapes: Sequence[Shape]) -> bool:
        pairs = list(zip(sample.tensors, layouts))
        split = {dim for arg, layout in pairs if layout for dim, axes in zip(arg.dims, layout.dims) if axes}
        needs_slicing = any(layout is None and split.intersection(arg.dims) for arg, layout in pairs)
        return not needs_slicing and super().takes(sample, layouts, mesh, shapes)

    def describe_rule(self, operator: str, rule: Rule) -> str | None:
        return self.checkout.described(operator) if rule.source and rule.make is None else None

    def dialect(self, spec: OpSpec, rule: Rule) -> Dialect:
        return dialect_of(self.checkout.tree, spec, rule, hasattr(self.checkout.placements, "StridedShard"))

    def _device_mesh(self, mesh: Mesh) -> Any:
        def make() -> Any:
            made = self.checkout.meshes.init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.names)
            # Rules deep-copy layouts all the time, and nine tenths of that would go to copies of the mesh.
            getattr(made, "__dict__", {})["__deepcopy__"] = lambda memo: made
            return made

        return _rank_local("mesh", make)


def _rank_local(name: str, make: Callable[[], Any]) -> Any:
    """Something that lives as long as this simulated rank."""
    kept = vars(dist.group.WORLD)
    if f"checkout_{name}" not in kept:
        kept[f"checkout_{name}"] = make()
    return kept[f"checkout_{name}"]


class _CheckoutRank:
    def __init__(self, checkout: Checkout, mesh: Any, geometry: Mesh, spec: OpSpec) -> None:
        self._checkout, self._mesh, self._geometry = checkout, mesh, geometry
        self._dtensor, self._communicates = checkout.dtensor.DTensor, spec.fusion is not None
        self._operator = spec.call or calls.named(spec.name, calls.FUSED_KERNELS.get(spec.name, spec.golden))
        if spec.name in calls.FUSED_KERNELS:
            self._operator = calls.fused(self._operator, mesh)
        self.planned = False

    def distribute(self, local: Tensor, layout: Layout, shape: Shape) -> Any:
        stated = {"shape": shape} if is_uneven(layout, self._geometry, shape) else {}
        return self._dtensor.from_local(local.contiguous(), self._mesh, self._placements(layout), **stated)

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        self.planned = False
        return tensor.redistribute(self._mesh, self._placements(layout))

    def distribute_tensor(self, whole: Tensor, layout: Layout) -> Any:
        return self._checkout.dtensor.distribute_tensor(whole, self._mesh, self._placements(layout))

    def _placements(self, layout: Layout) -> tuple[Any, ...]:
        return _built(self._checkout.placements, layout, self._geometry)

    def process_group(self, axis: int) -> Any:
        return self._mesh.get_group(axis)

    def observe(self, tensor: Any) -> Held:
        if not isinstance(tensor, self._dtensor):
            plain = torch.as_tensor(tensor)
            return Held(plain, None, tuple(plain.shape))
        local, claim = tensor.to_local(), layout_of(tuple(tensor.layout.tensor_map), tuple(tensor.layout.partial))
        return Held(local, claim, tuple(tensor.shape if len(claim.dims) == local.ndim else local.shape))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.planned = True
        try:
            return self._operator(*args, **kwargs)
        except Exception as error:
            self.planned = errors.came_after_rule(error)
            raise

    def probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Claims | None:
        """Its dispatcher cannot be stopped halfway, and some rules refuse only from their kernel. So that runs too."""
        try:
            result = self.call(tuple(map(_writable, args)), kwargs)
        except RuntimeError:
            if self._communicates and self.planned:  # no other rank takes part in a probe
                return ()
            raise
        outputs = result if isinstance(result, tuple | list) else [result]
        return tuple(self.observe(each).layout if isinstance(each, self._dtensor) else None for each in outputs)

    def call_without_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._checkout.dtensor.SkipDTensorDispatch():
            return self._operator(*args, **kwargs)

    def writable(self, leaf: Any) -> Any:
        raise NotImplementedError("upstream gives gradients no layout")

    def gradients(self, outputs: Sequence[Any], seeds: Sequence[Any], leaves: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError("upstream gives gradients no layout")

    def classify(self, error: BaseException) -> str:
        return errors.classify(error)

    def clear_cache(self) -> None:
        self._checkout.cache.clear_cache()


def _writable(value: Any) -> Any:
    """A probe's plain tensors are one zero, expanded."""
    return value.contiguous() if type(value) is Tensor else value


@lru_cache(maxsize=1 << 14)
def _built(module: Any, layout: Layout, mesh: Mesh) -> tuple[Any, ...]:
    return tuple(getattr(module, name)(*arguments) for name, arguments in placements_of(layout, mesh))
