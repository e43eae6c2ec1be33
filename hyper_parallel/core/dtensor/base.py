"""What a distributed tensor is in any framework: a local tensor, a layout and a global shape.

The dispatcher and the rules see only this class. Each framework subclasses it together with its own tensor.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placement_types import Placement
from hyper_parallel.core.dtensor.sharding import ANY_LENGTH, Shape, Sharding, TensorMap, to_placements

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

SKIP_DISPATCH: ContextVar[bool] = ContextVar("skip_dispatch", default=False)
#: While a rule runs, DTensors are twins whose local tensors carry the graph, and so are those that it makes.
INSIDE_RULE: ContextVar[bool] = ContextVar("inside_rule", default=False)
#: For each framework other than torch, by its module's name: a function that imports the package for its tensors.
PLUGINS: dict[str, Callable[[], Any]] = {}


class Epoch:
    """The number of in-place writes that have been recorded for backward."""

    now = 0


class GradientRefusal(NotImplementedError):
    """A gradient that cannot be had without communication that the program did not ask for."""


class NotLocal(Exception):
    """Why an operator that has no rule cannot simply run on each rank's replicas."""


@dataclass(frozen=True)
class GradientHints:
    """What a rule knows about its backward beyond the layouts. The defaults are right for every rule.

    differentiable: False if no output depends on the inputs' values, as for ``detach``.
    redundant_axes: axes on which every rank repeats the same computation once any gather is done, so that
        a replicated input's gradient stays Replicate there if the outputs are.
    fresh: each gradient of the local backward is a new tensor, which a leaf may keep without a copy.
    reduced_axes: axes over which the kernel sums, and whose backward takes the sum's whole gradient on every rank.
    whole_gradient: the local backward is right when each piece of a Partial max, min or prod output is
        given the whole gradient. Otherwise that backward is refused.
    same_graph: every rank's kernel uses the same inputs, so one that gets no gradient here gets none anywhere.
    writes: the kernel may write to an input, if only for some values.
    """

    differentiable: bool = True
    redundant_axes: tuple[int, ...] = ()
    whole_gradient: bool = False
    same_graph: bool = False
    reduced_axes: tuple[int, ...] = ()
    fresh: bool = False
    writes: bool = False


class Backward(NamedTuple):
    """How a repeated call's gradients lie, by the mesh axes on which a replica's is a piece of a sum."""

    summed: frozenset[int]
    #: Every tensor is a replica on these, so the operands' gradients are pieces if the result's is.
    following: frozenset[int]
    #: Whether all are summed, in which case the next such call can go on from torch's own history.
    chains: bool
    fresh: bool


@dataclass(eq=False)
class Signature:
    """All that a rule can know of a tensor. Equal ones are one object, so that keys hash and compare by identity."""

    mesh: DeviceMesh
    tensor_map: TensorMap | None
    partial: tuple[str | None, ...]
    shape: Shape
    dtype: Any
    #: Those of its gradients, as they are found.
    gradients: dict[Any, "Signature"] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(layout: Layout, shape: Shape, dtype: Any) -> "Signature":
        fields = layout._tensor_map, tuple(layout._partial), shape, dtype
        return layout.mesh.signatures.setdefault(fields, Signature(layout.mesh, *fields))

    def layout(self) -> Layout:
        layout = Layout.from_device_mesh(self.mesh)
        layout._tensor_map, layout._partial = self.tensor_map, list(self.partial)
        return layout


class ForeignPart(NamedTuple):
    """What an unpickled tensor has in place of a layout, if its part is another rank's. See ``ownership``."""

    layout: Layout
    owner: tuple[int, int] | None
    refusal: str


class DTensorBase:
    _local: Any
    _signature: Signature | None = None
    #: Someone else has its ``Layout``, and may change that at any time.
    _shares_layout = False
    _shape: Shape
    #: Under Partial("weighted"), the weight of this rank's piece.
    _weight: Any = None
    _foreign: ForeignPart | None = None
    #: Its local tensor with the framework's own history. See ``chaining``.
    _live: Any = None
    #: The first of two dimensions that a checkpoint stores as one. Results of the same shape inherit it.
    _packed: int | None = None
    #: One device would have given a view of a tensor, and this is a view of a moved copy: that tensor's part, and its
    #: version then.
    _copy_of: tuple[Any, Any] | None = None

    #: A module of the framework's local computations, for rules' kernels.
    _kernels: ClassVar[Any]
    #: Installed by the dispatcher: ``(operator, args, kwargs) -> result``.
    _dispatch: ClassVar[Callable[[Any, Args, Kwargs], Any]]
    #: Likewise: ``(operator's name, tensor, sharding)`` to the moved tensor, or to None if nobody has asked for moves.
    _moved_if_asked: ClassVar[Callable[[str, Any, Sharding], Any]]
    #: Likewise: from a function such as ``_dispatch``, and the names that it must see, to a ``__torch_function__``.
    _shortcut_before: ClassVar[Callable[..., Any]]
    #: By operator, a function that does without a large move. See ``by_parts``.
    _by_parts: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    #: Each framework's tensor class, and the distributed tensor that wraps it.
    _wrappers: ClassVar[dict[type, type["DTensorBase"]]] = {}

    @cached_property
    def _layout(self) -> Layout:
        """Set when the tensor is made, except by ``_wrap_signed``."""
        self._require_own()
        assert self._signature is not None
        return self._signature.layout()

    def _set_layout(self, layout: Layout) -> None:
        self._layout, self._signature = layout, None

    def _sign(self) -> Any:
        """Its signature, or None if a rule could know more of it."""
        if self._copy_of is not None or self._weight is not None:
            return None
        signature = Signature.of(self._layout, self._shape, self._local.dtype)
        if not self._shares_layout:
            self._signature = signature
        return signature

    def _read_layout(self) -> Layout:
        return self._layout if self._foreign is None else self._foreign.layout

    @property
    def layout(self) -> Layout:
        layout = self._read_layout()
        self._shares_layout, self._signature = True, None
        return layout

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._signature.mesh if self._signature else self._read_layout().mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        layout = self._read_layout()
        return to_placements(layout.sharding, layout.mesh.mesh_shape)

    @property
    def local_shape(self) -> Shape:
        return self._local.shape

    def _is_split(self) -> bool:
        """Whether no rank holds all of its values."""
        sharding, sizes = self._layout.sharding, self._layout.mesh.mesh_shape
        return any(size > 1 and not sharding.is_replicated_on(axis) for axis, size in enumerate(sizes))

    def _require_own(self) -> None:
        if self._foreign is not None:
            raise RuntimeError(self._foreign.refusal)

    @classmethod
    @abstractmethod
    def _wrap(cls, local: Any, layout: Layout, shape: Shape) -> "DTensorBase":
        """Make one with no checks and no history. It takes ownership of ``layout``."""

    @classmethod
    @abstractmethod
    def _wrap_signed(cls, local: Any, signature: Signature) -> "DTensorBase":
        """The same, from a signature."""

    def _holding(self, local: Any, layout: Layout) -> Any:
        """The same tensor over another local object."""
        made = self._wrap(local, layout, self._shape)
        if self._weight is not None:
            made._weight = self._weight
        return made

    def _note_if_view_of(self, copy: "DTensorBase", original: "DTensorBase", is_named_a_view: bool) -> None:
        """``copy`` stands for ``original``. A framework that cannot tell views apart goes by the operator's name."""
        if is_named_a_view:
            self._layout  # noqa: B018  (made from the signature)
            self._copy_of, self._signature = original._copy_of or (original._local, None), None

    def _write_count(self) -> int | None:
        """Of its memory. None where none is kept."""
        return None

    def _count_writes(self) -> None:
        """From now on, if the framework can. Only for a tensor whose memory is its own."""

    def _require_current(self) -> None:
        """Raises if the tensor that ``_copy_of`` names has been written to since."""

    @staticmethod
    def _may_need_history(*tensors: Any) -> bool:
        """At a glance."""
        return True

    @staticmethod
    def _parts_to_call(tensors: Sequence[Any], backward: Backward | None, wrap: Any) -> tuple[list[Any], Any] | None:
        """For a shortcut: what the kernel gets and what wraps its result, or None if it must take the full path."""
        return None if tensors[0]._needs_history(tuple(tensors), {}) else ([each._local for each in tensors], wrap)

    @staticmethod
    def _has_no_history(plain: Any) -> bool:
        """False where that cannot be told at a glance."""
        return False

    @staticmethod
    def _run_on_replicas(operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Any, GradientHints]:
        raise NotLocal("")

    @abstractmethod
    def _placeholder(self, sharding: Sharding) -> "DTensorBase":
        """A tensor like this one under another sharding, with no data."""

    @staticmethod
    @abstractmethod
    def _needs_history(args: Args, kwargs: Kwargs) -> bool:
        """Whether a call with these arguments must be recorded for backward."""

    @staticmethod
    @abstractmethod
    def _record(name: str, run: Callable[[Args, Kwargs], tuple[Any, GradientHints]], args: Args, kwargs: Kwargs) -> Any:
        """Call ``run``, and give its outputs a history that leads to the inputs."""

    @staticmethod
    @abstractmethod
    def _trace_shapes(operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> list[Shape | None] | None:
        """The shapes that an operator returns for the whole tensors, or None if that takes their values."""


def framework_of(local: Any) -> type[DTensorBase] | None:
    """The class that wraps a plain tensor of this kind, or None for anything else."""
    wrappers = DTensorBase._wrappers
    return next((wrappers[plain] for plain in wrappers if isinstance(local, plain)), None)


def plugin_for(value: Any) -> Any:
    """The package that distributes another framework's tensor, or None. It never loads that framework."""
    for framework, load in PLUGINS.items():
        if isinstance(value, getattr(sys.modules.get(framework), "Tensor", ())):
            return load()
    return None


def wrap_local(local: Any, layout: Layout) -> Any:
    """An operator's local output as a distributed tensor. Values that are not tensors pass through."""
    wrapper = DTensorBase._wrappers.get(type(local))
    if wrapper is None:
        wrapper = framework_of(local)
        if wrapper is None or isinstance(local, DTensorBase):
            return local
    shape = layout.tensor_shape
    if shape is None:
        shape = assumed_shape(local.shape, layout)
    elif ANY_LENGTH in shape:
        shape = filled_in(shape, local.shape)
    return wrapper._wrap(local, layout.bare_copy(), shape)


def filled_in(shape: Sequence[int], local_shape: Shape) -> Shape:
    """A dimension of ``ANY_LENGTH`` is whole, so the local tensor has its length."""
    return tuple([own if size == ANY_LENGTH else size for size, own in zip(shape, local_shape)])


def assumed_shape(local_shape: Shape, layout: Layout) -> Shape:
    """The global shape if shards are even. Some upstream rules give an empty output a layout of any rank."""
    sharding = layout.sharding
    if len(sharding.dims) != len(local_shape):
        return tuple(local_shape)
    return sharding.even_shape(local_shape, layout.mesh.mesh_shape)


_WRITING_METHODS = {f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")} | {"__setitem__"}


def writes_in_place(name: str, kwargs: Kwargs) -> bool:
    if name[-1] != "_":
        return bool(kwargs.get("inplace"))
    return not name.endswith("__") or name in _WRITING_METHODS


def find_dtensors(values: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[DTensorBase]:
    """The distributed tensors among arguments, in order, looking into lists and tuples."""
    found = []
    for value in (*values, *kwargs.values()) if kwargs else values:
        if isinstance(value, DTensorBase):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += find_dtensors(value)
    return found


def map_dtensors(convert: Callable[[Any], Any], value: Any, kind: type = DTensorBase) -> Any:
    """``value`` with ``convert`` applied to each tensor in it, through lists, tuples and dictionaries."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, (list, tuple)):
        return rebuild(value, [map_dtensors(convert, item, kind) for item in value])
    if type(value) is dict:
        return {key: map_dtensors(convert, item, kind) for key, item in value.items()}
    return value


def replace_dtensors(value: Any, replacements: Iterable[Any]) -> Any:
    """``value`` with these in the places of its distributed tensors, in order."""
    supply = iter(replacements)
    return map_dtensors(lambda _: next(supply), value)


def rebuild(original: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """``items`` in the type of ``original``, so that fields such as ``.values`` and ``.indices`` survive."""
    make = getattr(original, "_make", type(original))
    return make(items)


class SkipDTensorDispatch:
    """Inside this context, operators run on the local tensors and return plain tensors."""

    def __enter__(self) -> None:
        self._token = SKIP_DISPATCH.set(True)

    def __exit__(self, *exception: object) -> None:
        SKIP_DISPATCH.reset(self._token)
