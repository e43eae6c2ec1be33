"""The distributed MindSpore tensor."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar, NoReturn

from hyper_parallel.core.dtensor.base import (
    SKIP_DISPATCH,
    Args,
    DTensorBase,
    Kwargs,
    Signature,
    assumed_shape,
    map_dtensors,
)
from hyper_parallel.core.dtensor.building import Placements, _build_layout, target_layout, whole_shape
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.ownership import Owner, check_owner, owner_of
from hyper_parallel.core.dtensor.placement_types import REDUCE_OPS, Shard
from hyper_parallel.core.dtensor.sharding import Shape, Sharding
from hyper_parallel.core.mindspore import calls, gradients, kernels
from hyper_parallel.core.mindspore.gradients import Slot
from hyper_parallel.core.shard.errors import NoRuleError
from hyper_parallel.platform.mindspore.tensors import Parameter, Tensor, copied, dataless, is_recording, mint


def _of_local(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._local, name)(*args, **kwargs)


def _of_whole(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._whole_values(), name)(*args, **kwargs)


def _reflected(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """MindSpore seeks the hook on a method's own tensor only. Python tries a subclass's reflected method first."""
    return lambda self, other: (
        function(other, self) if isinstance(other, Tensor) else getattr(Tensor, name)(self, other)
    )


_ON_A_COPY = "do it to whole = x.full_tensor(), which is a copy, and bring the result back with x.copy_(whole)"
_ON_THE_PART = "call it on to_local(), and wrap the result with DTensor.from_local"


def _refused(name: str, advice: str = _ON_A_COPY) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NoRuleError(f"{name} has no layout rule; {advice}")

    return refuse


class DTensor(DTensorBase, Tensor):
    """A MindSpore tensor spread over a mesh. Its shape, and the meaning of every operator on it, are the whole's.

    To MindSpore itself it is a tensor with no data, which stands for it in the gradient's graph. So the few operators
    that never ask ``__fallback__`` fail, where on a shard they would give a wrong answer.
    """

    _local: Tensor
    _shape: Shape = ()  # hides Tensor's attribute of this name, from which its shape and ndim come

    def __new__(cls, local_tensor: Tensor, device_mesh: Any = None, placements: Any = None) -> "DTensor":
        if issubclass(cls, Parameter):  # Parameter(dtensor) comes here with a class that derives from both
            own = Parameter(copied(local_tensor._local))
            made = Tensor._make_subclass(cls, dataless(own.shape, own.dtype))
            made.__dict__.update(_local=own, _layout=local_tensor._layout.bare_copy(), _shape=local_tensor._shape)
            return made
        return cls.from_local(local_tensor, device_mesh, placements)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """``__new__`` has done the work."""

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh,
        placements: Placements,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> "DTensor":
        """Wrap this rank's part, sharing its memory. Without ``shape``, every rank's part must be this size."""
        _require_plain(local_tensor, "from_local")
        layout = _build_layout(device_mesh, placements, local_tensor.ndim)
        if run_check:
            _check_agreement(shape or assumed_shape(local_tensor.shape, layout), device_mesh)
        return DTensor.from_local_with_layout(local_tensor, layout, shape=shape)

    @staticmethod
    def from_local_with_layout(local: Tensor, layout: Layout, *, shape: Sequence[int] | None = None) -> "DTensor":
        whole = whole_shape(local.shape, layout, shape)
        _refuse_empty_shards(whole, layout)
        return gradients.from_local(DTensor, local.init_data() if local.has_init else local, layout.bare_copy(), whole)

    def to_local(self, *, grad_placements: Placements | None = None) -> Tensor:
        """This rank's part, sharing its memory.

        A gradient that comes back is taken to be the same on all replicas. If ranks compute different
        things from a replicated part, pass ``grad_placements`` with ``Partial()`` on that axis.
        """
        if not gradients.is_tracked(self):
            return self._local
        declared = None if grad_placements is None else _build_layout(self.device_mesh, grad_placements, self.ndim)
        return gradients.to_local(self, None if declared is None else declared.sharding)

    def wrap_grad(self, gradient: Tensor) -> "DTensor":
        """What ``mindspore.grad`` gave for this tensor, which is plain and this rank's part, as a DTensor."""
        _require_plain(gradient, "wrap_grad")
        layout = Layout.from_sharding(self.device_mesh, self._layout.sharding.reduced())
        return DTensor.from_local_with_layout(gradient, layout, shape=self._shape)

    def redistribute(self, device_mesh: DeviceMesh | None = None, placements: Placements | None = None) -> "DTensor":
        """The same tensor under other placements, on this mesh or another arrangement of its ranks."""
        layout = target_layout(self, device_mesh, placements)
        return self._redistribute(layout.mesh, layout.sharding)

    def _redistribute(self, mesh: DeviceMesh, sharding: Sharding) -> "DTensor":
        same = mesh == self.device_mesh and sharding == self._layout.sharding
        return self if same else self._copy_under(mesh, sharding)

    def reduce_partial(self) -> "DTensor":
        """Carry out the pending reductions, and keep the shards."""
        return (
            self._copy_under(self.device_mesh, self._layout.sharding.reduced()) if self._layout.is_partial() else self
        )

    def full_tensor(self, *, grad_placements: Placements | None = None) -> Tensor:
        """The whole tensor, on every rank. A loss computed from it counts once, however many ranks compute it."""
        whole = self._copy_under(self.device_mesh, Sharding.replicated(self.ndim, self.device_mesh.ndim))
        return whole.to_local(grad_placements=grad_placements)

    def _copy_under(self, mesh: DeviceMesh, sharding: Sharding) -> "DTensor":
        if not set(sharding.partial) <= {None, *REDUCE_OPS}:
            raise ValueError(f"only an operator can leave {list(filter(None, sharding.partial))} pending")
        layout = Layout.from_sharding(mesh, sharding)
        _refuse_empty_shards(self._shape, layout)
        local = Slot.of(self, mesh).move(self._local.data, Slot(mesh, sharding, self._shape))
        return gradients.moved(self, copied(local), layout)

    def set_data(self, data: Any, slice_shape: bool = False) -> "DTensor":
        self.copy_(data)
        return self

    # Tensor's own members that neither reach __fallback__ nor are right for a tensor with no data

    @property
    def _size(self) -> int:
        return prod(self._shape)

    @property
    def _nbytes(self) -> int:
        return self._size * self.itemsize

    @property
    def device(self) -> str:
        return self._local.device

    @property
    def data(self) -> "DTensor":
        return self._holding(self._local.data, self._layout.bare_copy())

    @property
    def __ms_mutable__(self) -> NoReturn:
        """The compiler asks this of every argument."""
        raise NotImplementedError("layout rules do not run under mindspore.jit or in graph mode; pass full_tensor()")

    asnumpy, tolist, _item, get_bytes = map(_of_whole, ("asnumpy", "tolist", "_item", "get_bytes"))
    __float__, __int__, __index__ = map(_of_whole, ("__float__", "__int__", "__index__"))
    is_contiguous, _need_contiguous, data_ptr = map(_of_local, ("is_contiguous", "_need_contiguous", "data_ptr"))
    __setitem__, assign_value, set_ = map(_refused, ("__setitem__", "assign_value", "set_"))
    move_to = _refused("move_to", _ON_THE_PART)

    __radd__, __rsub__ = _reflected("__radd__", mint.add), _reflected("__rsub__", mint.sub)
    __rmul__, __rtruediv__ = _reflected("__rmul__", mint.mul), _reflected("__rtruediv__", mint.div)
    __rpow__, __rmod__ = _reflected("__rpow__", mint.pow), _reflected("__rmod__", mint.remainder)
    __rand__, __ror__ = _reflected("__and__", mint.bitwise_and), _reflected("__or__", mint.bitwise_or)

    def _whole_values(self) -> Tensor:
        mesh = self.device_mesh
        if self._is_split() and not SKIP_DISPATCH.get():
            raise ValueError(
                f"reading values needs the whole tensor, but it has shape {self._shape} and placements "
                f"{list(self.placements)} on mesh {mesh}; call full_tensor() first"
            )
        return self._local

    def __getitem__(self, index: Any) -> "DTensor":
        return calls.index(self, index)

    def __repr__(self) -> str:
        placements = list(self.placements)
        return f"DTensor(shape={self._shape}, placements={placements}, mesh={self.device_mesh}, local={self._local})"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if isinstance(self, Parameter):
            return Parameter, (self.data, self.name, self.requires_grad)
        return _restore, (copied(self._local), self.layout.bare_copy(), self._shape, owner_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DTensor":
        restore, arguments = self.__reduce_ex__(None)
        return memo.setdefault(id(self), restore(*arguments))

    def __fallback__(self, func: Any, args: Sequence[Any] = (), kwargs: Kwargs | None = None) -> Any:
        return calls.dispatch(func, tuple(args), kwargs or {})

    # What the dispatcher asks of a framework

    @staticmethod
    def _standing_on(handle: Tensor, local: Tensor, layout: Layout, shape: Shape) -> "DTensor":
        """``handle`` has no data, and may have a history."""
        made = Tensor._make_subclass(DTensor, handle)
        made.__dict__.update(_local=local, _layout=layout, _shape=shape)
        return made

    @classmethod
    def _wrap(cls, local: Tensor, layout: Layout, shape: Shape) -> "DTensor":
        return cls._standing_on(dataless(local.shape, local.dtype), local, layout, shape)

    @classmethod
    def _wrap_signed(cls, local: Tensor, signature: Signature) -> "DTensor":
        made = Tensor._make_subclass(DTensor, dataless(local.shape, local.dtype))
        made.__dict__.update(_local=local, _signature=signature, _shape=signature.shape)
        return made

    def _placeholder(self, sharding: Sharding) -> "DTensor":
        mesh = self.device_mesh
        layout = Layout.from_sharding(mesh, sharding)
        local = dataless(sharding.local_shape(self._shape, mesh.mesh_shape, mesh.coordinate), self.dtype)
        return DTensor._wrap(local, layout, self._shape)

    @staticmethod
    def _needs_history(args: Args, kwargs: Kwargs) -> bool:
        tracked: list[bool] = []
        if is_recording():
            map_dtensors(lambda tensor: tracked.append(gradients.is_tracked(tensor)), (args, kwargs), Tensor)
        return any(tracked)

    @staticmethod
    def _trace_shapes(operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        """A primitive that fails on trial leaves its error for the next one to raise, so none is tried."""

    _record = staticmethod(gradients.record)
    _kernels: ClassVar[Any] = kernels


DTensorBase._wrappers[Tensor] = DTensor


def distribute_tensor(tensor: Tensor, device_mesh: DeviceMesh, placements: Placements) -> DTensor:
    """Copy this rank's part of a tensor that every rank holds. Nothing is communicated."""
    _require_plain(tensor, "distribute_tensor")
    target = _build_layout(device_mesh, placements, tensor.ndim).sharding
    everywhere = Layout.from_sharding(device_mesh, Sharding.replicated(tensor.ndim, device_mesh.ndim))
    return DTensor.from_local_with_layout(tensor, everywhere)._copy_under(device_mesh, target)


def _restore(local: Tensor, layout: Layout, shape: Shape, owner: Owner | None) -> DTensor:
    """Stored files call it by this name."""
    restored = DTensor._wrap(local, layout, shape)
    check_owner(restored, owner)
    return restored


def _require_plain(tensor: Any, caller: str) -> None:
    if isinstance(tensor, DTensorBase):
        raise TypeError(f"{caller} takes a plain tensor; to change a DTensor's placements, call redistribute")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{caller} takes a mindspore.Tensor, not {type(tensor).__module__}.{type(tensor).__name__}")


def _refuse_empty_shards(shape: Shape, layout: Layout) -> None:
    """MindSpore's CPU matmul over a k of 0 returns uninitialised memory."""
    last = tuple(size - 1 for size in layout.mesh_shape)
    if all(shape) and not all(layout.sharding.local_shape(shape, layout.mesh_shape, last)):
        raise ValueError(
            f"a tensor of shape {shape} is too small for these placements on mesh {layout.mesh}: "
            "some rank would hold nothing, and MindSpore's operators are not reliable on empty tensors"
        )


def _check_agreement(shape: Sequence[int], mesh: DeviceMesh) -> None:
    stacked = DTensor.from_local(Tensor([[len(shape), *shape]]), mesh, [Shard(0)] * mesh.ndim)
    shapes = {tuple(row[1:]) for row in stacked.full_tensor().tolist()}
    if len(shapes) > 1:
        raise ValueError(f"the ranks disagree on the global shape, {sorted(shapes)}; for uneven shards pass shape=")
