"""Other ways to write a fused operator's call: those that mean the same, and those that mean nothing."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .... import torch_versions
from ...hosts.host import Rank
from ...hosts.rule_steps import RuleCall
from ...numerics.geometry import Layout, Shape, local_shapes
from ...specs import OpSpec, TensorArg
from .case import Case

#: By option, values that no operator takes. No mesh here has seven ranks, and no tensor seven dimensions.
_INVALID: dict[str, tuple[Any, ...]] = {"world_size": (7,), "sequence_dim": (-1, 7, -7, "0"), "capacity": (None,)}
#: What the base rules refuse themselves. The others leave that to their kernels.
_UNIMPLEMENTED = {"bias": torch.zeros(1), "gather_index": 1, "comm_turn": 1, "trans_input": True, "reduce_op": "avg"}
_DEFAULTS = {"gather_output": True, "trans_x2": False}
#: A length times this fits no block size of any sample.
_STRETCH = 7
_PAIRS = torch_versions.FP4
_ALL = ("rule", "shapes", "upstream")

Changes = dict[str, Any]


class Variation(NamedTuple):
    words: str
    changes: Changes
    #: None if the call means the same. Otherwise it must be refused, in words that match this pattern.
    refusal: str | None = None
    #: Who is asked: the "rule", the "shapes" function that guards rules written for upstream, or the rule given
    #: only "upstream" cache values.
    by: tuple[str, ...] = ("rule", "shapes")


class _Operand(NamedTuple):
    name: str
    arg: TensorArg
    layout: Layout
    shape: Shape
    dtype: torch.dtype

    def axes_of(self, dim: str) -> tuple[int, ...]:
        return self.layout.dims[self.arg.dims.index(dim)]

    def resized(self, dim: str | int, change: Callable[[int], int]) -> "_Operand":
        sizes = zip(self.shape, self.arg.dims)
        return self._replace(shape=tuple(change(size) if own == dim else size for size, own in sizes))

    def last_dims(self, count: int) -> "_Operand":
        start = len(self.shape) - count
        return self._replace(shape=self.shape[start:], layout=Layout(self.layout.dims[start:], self.layout.partial))

    def replicated(self) -> "_Operand":
        return self._replace(layout=Layout(((),) * len(self.shape), self.layout.partial))


class Variations:
    """Of one accepted call."""

    def __init__(self, layer: Rank, spec: OpSpec, case: Case, call: RuleCall, tensors: list[Any]) -> None:
        assert spec.fusion is not None and case.combination.group is not None
        self._layer, self._fusion, self._mesh, self._call = layer, spec.fusion, case.mesh, call
        self._group, self._given = case.combination.group, call.arguments
        self._size = case.mesh.shape[self._group]
        names = {id(value): name for name, value in call.arguments.items()}
        given = zip(tensors, spec.samples[case.combination.sample].tensors, case.combination.layouts)
        self._operands = [
            _Operand(names[id(tensor)], arg, layout, tuple(tensor.shape), tensor.dtype)
            for tensor, arg, layout in given
            if layout
        ]
        self._by_name = {each.name: each for each in self._operands}
        #: The operator only exchanges its operands, each by itself, so they need not agree in size.
        self._only_moves = spec.fusion.collective == "all_to_all" and not any(
            "k" in each.arg.dims for each in self._operands
        )
        #: The axes that shard the first operand along with the group.
        (self._axes,) = [axes for axes in self._operands[0].layout.dims if self._group in axes]

    def __iter__(self) -> Iterator[Variation]:
        yield from self._groups()
        yield from self._options()
        yield from self._ranks_of_tensors()
        yield from self._mismatched_sizes()
        yield from self._mismatched_shards()
        yield from self._uneven_blocks()
        yield from self._of_base_operators() if self._call.follows_upstream else self._plain_tensors()
        if "block_size" in self._given:
            yield from self._packed()
            yield from self._scales()
        if "expert_ids" in self._given:
            yield from self._routings()

    def _groups(self) -> Iterator[Variation]:
        sizes, axes = self._mesh.shape, self._axes
        if self._group == ([axis for axis in axes if sizes[axis] > 1] or axes)[-1]:
            yield Variation("the group left out", {"group": None})
        if self._size > 1 or len(axes) == 1:  # axes of one rank all have the same process group
            yield Variation("the group as a process group", {"group": self._layer.process_group(self._group)})
        yield Variation("a group that is no axis", {"group": "nowhere"}, "group")
        if sum(size > 1 for size in sizes) > 1:
            yield Variation("all ranks as the group", {"group": dist.group.WORLD}, "group")
        for name in (name for axis, name in enumerate(self._mesh.names) if axis not in axes):
            idle = {"group": name, "world_size": None} if "world_size" in self._given else {"group": name}
            yield Variation("a group that shards nothing", idle, "group|sharded", ("rule",))
        whole = self._with(*map(_Operand.replicated, self._operands))
        yield Variation("no group, and nothing sharded", {**whole, "group": None}, "group")
        if self._fusion.reduces:
            yield Variation("nothing sharded", whole, "Shard", ("upstream",))
        if self._fusion.collective in ("reduce_scatter", "all_reduce") and "block_size" not in self._given:
            yield Variation("a replicated x2", self._with(self._by_name["x2"].replicated()), "no axis", ("rule",))

    def _options(self) -> Iterator[Variation]:
        given = self._given
        for name, values in _INVALID.items():
            yield from (Variation(f"{name}={value!r}", {name: value}, name) for value in values if name in given)
        if "world_size" in given:
            yield Variation("world_size left out", {"world_size": None})
        if "sequence_dim" in given:
            ndim = len(self._operands[0].shape)
            for value in (given["sequence_dim"] % ndim, given["sequence_dim"] % ndim - ndim):
                yield Variation(f"sequence_dim={value}", {"sequence_dim": value})
            yield Variation(f"sequence_dim={ndim}", {"sequence_dim": ndim}, "sequence_dim")

    def _ranks_of_tensors(self) -> Iterator[Variation]:
        """x1 may have batches, and a scale one entry. The all-to-alls of heads refuse before their rules are asked."""
        if self._only_moves:
            return
        for each in self._operands:
            if each.name != "x1" or self._call.follows_upstream:
                layout = Layout((*each.layout.dims, ()), each.layout.partial)
                longer = each._replace(shape=(*each.shape, 3), layout=layout)
                yield Variation(f"{each.name} with one more dimension", self._with(longer), "", _ALL)
            for ndim in range(0 if each.name.endswith("_scale") else min(len(each.shape), 2)):
                yield Variation(f"a {ndim}-D {each.name}", self._with(each.last_dims(ndim)), "", _ALL)

    def _mismatched_sizes(self) -> Iterator[Variation]:
        """Only the routing knows how many rows a combine gets."""
        if "weight" in self._by_name:
            empty = [each.resized("e", lambda _: 0) for each in self._operands]
            yield Variation("no experts", self._with(*empty), "experts")
        tied = Counter(dim for each in self._operands for dim in each.arg.dims)
        for each in () if self._only_moves else self._operands:
            for dim in each.arg.dims:
                if tied[dim] > 1 and dim != 1 and (each.name, dim) != ("rows", "t"):
                    longer = each.resized(dim, lambda size: size * _STRETCH)
                    yield Variation(f"{each.name} of shape {longer.shape}", self._with(longer), "")

    def _mismatched_shards(self) -> Iterator[Variation]:
        first = self._operands[0]
        idle = tuple(axis for axis in range(self._mesh.ndim) if axis not in self._axes)
        if idle and "k" in first.arg.dims:
            dims = tuple(idle * (dim == "k") + axes for dim, axes in zip(first.arg.dims, first.layout.dims))
            split = first._replace(layout=Layout(dims, first.layout.partial))
            yield Variation(f"k sharded once more in {first.name} alone", self._with(split), "", ("rule",))

    def _uneven_blocks(self) -> Iterator[Variation]:
        """One more of what must divide among the group, and just enough more for the other axes to divide it."""
        if self._size == 1 or any(each.arg.times for each in self._operands):
            return
        for dim in (self._fusion.rows,) if self._fusion.rows else self._fusion.even:
            having = [each for each in self._operands if dim in each.arg.dims]
            others = tuple(axis for axis in having[0].axes_of(dim) if axis != self._group)
            for more in {1, self._mesh.ranks_along(others)}:
                changes = self._with(*[each.resized(dim, more.__add__) for each in having])
                yield Variation(f"{dim} longer by {more}", changes, f"divide.*{self._mesh.names[self._group]}")

    def _of_base_operators(self) -> Iterator[Variation]:
        x2, is_joint = self._by_name["x2"], len(self._axes) > 1
        for each in self._operands:
            yield Variation(f"a plain {each.name}", {each.name: _blank(each.shape, each.dtype)}, "DTensor")
        yield Variation("x2 in another dtype", self._with(x2._replace(dtype=torch.float32)), "dtype", ("shapes",))
        for name, value in _UNIMPLEMENTED.items():
            if name in self._given:
                yield Variation(f"{name}={value!r}", {name: value}, name, ("rule",))
        defaults = {name: ... for name, value in _DEFAULTS.items() if self._given.get(name) is value}
        yield Variation("options left at their defaults", defaults)
        # Told nothing of the group, a rule takes the innermost axis. A gather cannot tell what is left of the others.
        if self._group == self._axes[-1]:
            refusal = "unknown" if is_joint and not self._fusion.reduces else None
            yield Variation("upstream's cache values alone", {}, refusal, ("upstream",))
        if is_joint and not self._fusion.reduces:
            dims = tuple(self._axes if dim == "n" else () for dim in x2.arg.dims)
            alike = x2._replace(layout=Layout(dims, x2.layout.partial))
            yield Variation("n sharded as the rows are", self._with(alike), "both dimensions", ("rule",))

    def _plain_tensors(self) -> Iterator[Variation]:
        for each in self._operands:
            if not any(each.layout.dims):
                yield Variation(f"a plain {each.name}", {each.name: _blank(each.shape, each.dtype)})

    def _packed(self) -> Iterator[Variation]:
        """One factor in FP4 holds two values of k an element, so every other tensor is twice as long there."""
        for factor in self._operands[:2] if _PAIRS else ():
            packed = factor._replace(dtype=_PAIRS)
            others = [each for each in self._operands if each is not factor]
            doubled = [each.resized("k", lambda size: 2 * size) for each in others]
            yield Variation(f"{factor.name} in FP4", self._with(packed, *doubled))
            yield Variation(f"a 1-D {factor.name} in FP4", self._with(packed.last_dims(1)), "")
            if self._mesh.ranks_along(factor.axes_of("k")) > 1:
                odd = packed.resized("k", lambda size: size + 1)
                yield Variation(f"{factor.name} in FP4, with a pair left over", self._with(odd), "pairs")

    def _scales(self) -> Iterator[Variation]:
        factors, scale = self._operands[:2], self._operands[2]
        single = scale._replace(shape=(1,)).replicated()
        yield Variation(f"{scale.name} of shape (1,)", self._with(single))
        if self._given["block_size"] and "k" not in self._fusion.even:
            short = self._with(*[each.resized("k", lambda size: size - 1) for each in factors])
            is_split = self._mesh.ranks_along(factors[0].axes_of("k")) > 1
            yield Variation("a short last block", short, "whole blocks" if is_split else None)

    def _routings(self) -> Iterator[Variation]:
        experts = self._given["num_experts"]
        choices = self._by_name["expert_ids"].arg.dims[1]
        for count, refusal in ((1, None), (experts, None), *([(0, "K")] if "x" in self._by_name else [])):
            changed = [each.resized(choices, lambda _: count) for each in self._operands]  # noqa: B023
            yield Variation(f"{count} experts for each token", self._with(*changed), refusal)
        if self._size > 1:
            yield Variation("one expert more", {"num_experts": experts + 1}, "experts")
            if rows := self._by_name.get("rows"):
                yield Variation("one row more", self._with(rows.resized("t", lambda size: size + 1)), "divide")

    def _with(self, *operands: _Operand) -> Changes:
        return {
            each.name: self._layer.distribute(
                _blank(local_shapes(self._mesh, each.layout.dims, each.shape)[0], each.dtype), each.layout, each.shape
            )
            for each in operands
        }


def _blank(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((), dtype=dtype).expand(shape)
