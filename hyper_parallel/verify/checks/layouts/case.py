"""One call to replay: its sizes, its name on a command line, and what makes one smaller than another."""

from functools import lru_cache
from math import lcm, prod
from typing import NamedTuple

from ...numerics.geometry import Layout, Mesh, Shape
from ...results.errors import UsageError
from ...specs import OpSpec, Sample, TensorArg
from ...specs.derived import NUMBERS_AN_ASPECT, Derived

#: How a sharded dimension is sized: equal shards; shards of one; one element over; an empty last shard; under joint
#: sharding, a size that the major axis divides, and if possible each axis, but not all together; and on four ranks,
#: shards of 2, 2, 1, 0, of 3, 3, 3, 2 and of 1, 0, 0, 0.
SIZINGS = ("even", "unit", "uneven", "empty", "nested", "short", "tail", "single")

INTEGER_KINDS = ("integer", "index", "choices", "huge")

_EXTREME = ("large", "enormous", "very negative", "huge", "repeated")

#: Elements of one case, over all ranks. Only large meshes come near it.
MAX_ELEMENTS = 1 << 23


class Combination(NamedTuple):
    sample: int
    group: int | None  # the mesh axis, for an operator that takes a group
    layouts: tuple[Layout | None, ...]  # None is a plain tensor

    def has_sharded_input(self) -> bool:
        return any(layout and any(layout.dims) for layout in self.layouts)


class Case(NamedTuple):
    mesh: Mesh
    combination: Combination
    sizing: str = "even"

    @property
    def passes_process_group(self) -> bool:
        """Programs name a group by its axis or pass the object. One sizing does the second."""
        return self.sizing == "unit"

    def sizes(self, spec: OpSpec) -> Shape:
        """A size for each of the sample's dimension names."""
        index, group, layouts = self.combination
        sample = spec.calls[index]
        splits: dict[str, Shape] = dict.fromkeys(sample.symbols, ())  # the sizes of the axes that split each
        fusion = spec.fusion
        rows, even = (fusion.rows, fusion.even) if fusion else (None, ())
        for arg, layout in zip(sample.tensors, layouts):
            for dim, axes in zip(arg.dims, layout.dims if layout else ()):
                if (dim == rows or dim in even) and group is not None and group not in axes:
                    axes = (*axes, group)
                if axes and isinstance(dim, str):
                    known, own = splits[dim], tuple([self.mesh.shape[axis] for axis in axes])
                    splits[dim] = own if prod(own) % prod(known) == 0 else (lcm(prod(own), prod(known)),)
        sizings = ["even" if (dim == rows or dim in even) and self.sizing != "unit" else self.sizing for dim in splits]
        if even and self.sizing == "nested":  # one sizing asks for a refusal, of each such dimension by turns
            turn = (index + (group or 0) + self.mesh.size) % len(even)
            sizings[sample.symbols.index(even[turn])] = "uneven"
        sizes = _sizes(tuple(splits.values()), tuple(sizings))
        if not (fusion and fusion.blocks) or group is None:
            return sizes
        splitting = {*(layouts[0].dims[sample.tensors[0].dims.index(fusion.blocks)] if layouts[0] else ()), group}
        return (*sizes, self.mesh.ranks_along(tuple(splitting)), self.mesh.shape[group])

    def shapes(self, spec: OpSpec) -> list[Shape]:
        return spec.calls[self.combination.sample].shapes(self.sizes(spec))

    def is_uneven(self, spec: OpSpec) -> bool:
        return any(
            size % self.mesh.ranks_along(axes)
            for shape, layout in zip(self.shapes(spec), self.combination.layouts)
            for size, axes in zip(shape, layout.dims if layout else ())
        )

    def has_partial_input(self) -> bool:
        return any(layout and any(layout.partial) for layout in self.combination.layouts)

    def has_rare_reduction(self) -> bool:
        """Programs hold pieces of sums all the time, and of the other reductions seldom."""
        return any(
            kind not in (None, "sum") for layout in self.combination.layouts if layout for kind in layout.partial
        )

    def resembles(self, other: "Case") -> bool:
        """Whether it has the other's unusual sizes, and each of its axes treats the inputs alike here."""
        return other.sizing in ("even", self.sizing) and other._columns() <= self._columns()

    def _columns(self) -> set[tuple[object, ...]]:
        layouts = self.combination.layouts
        columns = {tuple(layout and layout.role(axis) for layout in layouts) for axis in range(self.mesh.ndim)}
        found: set[tuple[object, ...]] = {own for own in columns if any(role is not None for role in own)}
        found |= {("plain", place) for place, layout in enumerate(layouts) if layout is None}
        return (found or {("replicated",)}) | {
            ("ranks", each) for each in (*self.mesh.shape, self.mesh.placement) if each not in (2, "")
        }

    def is_too_large(self, sizes: Shape, shapes: list[Shape]) -> bool:
        """No output is larger than the product of all sizes, but that bound is only near on a large mesh."""
        largest = max(map(prod, shapes)) if self.mesh.size < 64 else max(prod(sizes), *map(prod, shapes))
        return largest * self.mesh.size > MAX_ELEMENTS * (1 if self.mesh.size < 64 else 8)

    def complexity(self) -> tuple[int, ...]:
        """The one definition of "smaller". In order: a plainer call, a plain mesh, fewer mesh axes, fewer ranks, fewer
        placements other than Replicate, fewer plain tensors, a plainer sizing, an earlier sample, fewer and plainer
        reductions, and joint shardings in mesh order."""
        layouts = [layout for layout in self.combination.layouts if layout]
        return (
            self.combination.sample // NUMBERS_AN_ASPECT,
            bool(self.mesh.placement),
            self.mesh.ndim,
            self.mesh.size,
            sum(layout.role(axis) is not None for layout in layouts for axis in range(self.mesh.ndim)),
            len(self.combination.layouts) - len(layouts),
            SIZINGS.index(self.sizing),
            self.combination.sample,
            sum((kind is not None) + (kind not in (None, "sum")) for layout in layouts for kind in layout.partial),
            sum(list(axes) != sorted(axes) for layout in layouts for axes in layout.dims),
        )

    def described(self, spec: OpSpec) -> str:
        index, group, layouts = self.combination
        sample = spec.calls[index]
        is_as_given = not isinstance(sample, Derived) or (sample.keeps_operands and sample.change.count("tensor(") == 0)
        names = [spec.operand_name(place) if is_as_given else f"input {place}" for place in range(len(layouts))]
        parts = [
            f"{name} {shape}{_unusual_values(arg)} {layout.described(self.mesh) if layout else 'as a plain tensor'}"
            for name, arg, shape, layout in zip(names, sample.tensors, self.shapes(spec), layouts)
        ]
        if group is not None:
            parts.append(f"group {self.mesh.names[group]!r}" + ", as a process group" * self.passes_process_group)
        args, kwargs = sample.bind(list(map(Identifier, names)), Identifier("group"))
        if kwargs or not all(isinstance(arg, Identifier) for arg in args):
            written = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
            parts.append(f"called as {spec.name}({', '.join(written)})")
        return "; ".join([f"mesh {self.mesh.described()}", *parts])

    def encoded(self) -> str:
        """``MESH/SAMPLE/SIZING/GROUP/LAYOUT/...``; a layout is ``dp+tp,_`` for its dimensions, then ``,sum@cp``."""
        names = self.mesh.names
        index, group, layouts = self.combination
        fields = [str(self.mesh), str(index), self.sizing, "_" if group is None else names[group]]
        for layout in layouts:
            words = ["+".join(names[axis] for axis in axes) or "_" for axes in layout.dims] if layout else ["plain"]
            words += [f"{kind}@{name}" for kind, name in zip(layout.partial if layout else (), names) if kind]
            fields.append(",".join(words) or "scalar")
        return "/".join(fields)

    @staticmethod
    def decoded(text: str, spec: OpSpec) -> "Case":
        try:
            mesh_text, index, sizing, group, *fields = text.split("/")
            mesh, sample = Mesh.parse(mesh_text), spec.calls[abs(int(index))]
            layouts = tuple(_decoded_layout(*pair, mesh) for pair in zip(fields, sample.tensors, strict=True))
            axis = mesh.names.index(group) if sample.has_group else None
            case = Case(mesh, Combination(int(index), axis, layouts), SIZINGS[SIZINGS.index(sizing)])
            if case.encoded() != text or not any(layouts) or int(index) < 0:
                raise ValueError(text)
        except (ValueError, LookupError) as error:
            raise UsageError(f"{text!r} is not a case of {spec.name}; copy it from a finding's command") from error
        return case


class Identifier(str):
    """Its repr has no quotes."""

    __repr__ = str.__str__


def _unusual_values(arg: TensorArg) -> str:
    if arg.dtype is not None:
        return f" in {str(arg.dtype).removeprefix('torch.')}"
    return " with ties" if arg.values == "ties" else f" of {arg.values} values" * (arg.values in _EXTREME)


def reductions(arg: TensorArg) -> tuple[str, ...]:
    """The Partial kinds whose pieces can hold this argument's values exactly."""
    if arg.values == "bool":
        return ("all",)
    if arg.values in ("huge", "pending", "repeated"):
        return ("norm2", "weighted") if arg.values == "pending" else ()
    return ("sum", "max", "min") if arg.values in INTEGER_KINDS else ("sum", "avg", "max", "min", "prod")


def distinct_sizings(spec: OpSpec, mesh: Mesh, combination: Combination) -> list[str]:
    """Sizings that give the same sizes give the same case, as when nothing is sharded."""
    first: dict[Shape, str] = {}
    for sizing in SIZINGS:
        first.setdefault(Case(mesh, combination, sizing).sizes(spec), sizing)
    return list(first.values())


def allows_plain(sample: Sample) -> bool:
    return len(sample.tensors) > 1 and not sample.has_group


@lru_cache(maxsize=1 << 12)
def _sizes(splits: tuple[Shape, ...], sizings: tuple[str, ...]) -> Shape:
    """Where the sizing leaves a choice, sizes differ both globally and locally, so that no mix-up fits by luck."""
    sizes: list[int] = []
    local = 1
    for axes, sizing in zip(splits, sizings):
        count = prod(axes)
        if count > 1 and sizing in ("unit", "empty", "short", "single"):
            sizes.append({"unit": count, "empty": count - 1, "short": count + 1, "single": 1}[sizing])
            continue
        extra = 0 if count == 1 else {"uneven": 1, "tail": count - 1}.get(sizing, 0)
        if sizing == "nested" and count > 1:
            extra = (lcm(*axes) % count or axes[0]) % count
        local += 1
        while count * local + extra in sizes:
            local += 1
        sizes.append(count * local + extra)
    return tuple(sizes)


def _decoded_layout(text: str, arg: TensorArg, mesh: Mesh) -> Layout | None:
    if text == "plain":
        return None
    words = [] if text == "scalar" else text.split(",")
    shards = [word for word in words if "@" not in word]
    dims = tuple(tuple(mesh.names.index(name) for name in word.split("+") if word != "_") for word in shards)
    pending = {mesh.names.index(name): kind for kind, _, name in (word.partition("@") for word in words) if name}
    used = [*sum(dims, ()), *pending]
    if len(dims) != len(arg.dims) or len(set(used)) != len(used) or not set(pending.values()) <= set(reductions(arg)):
        raise ValueError(text)
    return Layout(dims, tuple(pending.get(axis) for axis in range(mesh.ndim)))
