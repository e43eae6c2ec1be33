"""The distributed torch tensor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from hyper_parallel import torch_versions
from hyper_parallel.core.dtensor import (
    by_parts,
    chaining,
    checkpoint,
    checkpoint_patches,
    gradients,
    parameter_gradients,
    recording,
    replicas,
    torch_kernels,
    torch_protocol,
)
from hyper_parallel.core.dtensor.base import (
    Args,
    DTensorBase,
    Epoch,
    Kwargs,
    SkipDTensorDispatch,
    assumed_shape,
    find_dtensors,
    plugin_for,
)
from hyper_parallel.core.dtensor.building import _LAYOUT_CACHE as _LAYOUT_CACHE  # upstream's tests clear it here
from hyper_parallel.core.dtensor.building import Placements, _build_layout, target_layout, whole_shape
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.ownership import Owner, check_owner, owner_of
from hyper_parallel.core.dtensor.placement_types import Shard
from hyper_parallel.core.dtensor.sharding import Shape, Sharding
from hyper_parallel.core.dtensor.untraced import untraced

__all__ = ["DTensor", "SkipDTensorDispatch", "distribute_tensor"]

_make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
_any_requires_grad = torch_versions.any_requires_grad
_STRIDED = torch.strided
_NOT_STORED = (
    "_local", "_epoch", "_wrote_after", "_signature", "_foreign", "_copy_of", "_live", "_live_version", "_is_bypassed",
    "_retained", "_shares_layout",
)  # fmt: skip


class DTensor(DTensorBase, Tensor):  # type: ignore[misc]  # layout is ours, as upstream's is
    """A tensor spread over a mesh. Its shape, and the meaning of every operator on it, are the whole tensor's.

    Operators never communicate unless they say so: ``redistribute``, ``reduce_partial``, ``full_tensor`` and
    the fused operators do. Gradients are DTensors; ``gradients`` explains their layouts.
    """

    _epoch: float = 0
    _is_bypassed = False
    _reduces_gradient = False

    def __new__(cls, local_tensor: Tensor, device_mesh: DeviceMesh, placements: Placements) -> "DTensor":
        return cls.from_local(local_tensor, device_mesh, placements)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """``__new__`` has done the work."""

    @cached_property
    def _local(self) -> Tensor:
        """Set when the tensor is made, except by a call that torch records by itself."""
        assert self._live is not None
        return self._live.detach()

    @staticmethod
    @untraced
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh,
        placements: Placements,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> "DTensor":
        """Wrap this rank's part, sharing its memory. Without ``shape``, every rank's part must be this size.

        ``run_check`` communicates to confirm that the ranks agree on the global shape. ``stride`` is
        accepted as upstream accepts it, and has no effect.
        """
        if plugin := plugin_for(local_tensor):
            return plugin.DTensor.from_local(local_tensor, device_mesh, placements, run_check=run_check, shape=shape)
        _require_plain(local_tensor, "from_local")
        layout = _build_layout(device_mesh, placements, local_tensor.ndim)
        if run_check:
            _check_agreement(shape or assumed_shape(local_tensor.shape, layout), device_mesh, local_tensor.device)
        return DTensor.from_local_with_layout(local_tensor, layout, shape=shape)

    @staticmethod
    @untraced
    def from_local_with_layout(local: Tensor, layout: Layout, *, shape: Sequence[int] | None = None) -> "DTensor":
        if plugin := plugin_for(local):
            return plugin.DTensor.from_local_with_layout(local, layout, shape=shape)
        whole = whole_shape(local.shape, layout, shape)
        return gradients.from_local(DTensor, local, layout.bare_copy(), whole)

    @untraced
    def to_local(self, *, grad_placements: Placements | None = None) -> Tensor:
        """This rank's part, sharing its memory.

        A gradient that comes back is taken to be the same on all replicas. If ranks compute different
        things from a replicated part, pass ``grad_placements`` with ``Partial()`` on that axis.
        """
        self._require_current()
        if not gradients.is_tracked(self) or self._foreign is not None:
            return self._local
        declared = None if grad_placements is None else _build_layout(self.device_mesh, grad_placements, self.ndim)
        return gradients.to_local(self, None if declared is None else declared.sharding)

    @untraced
    def redistribute(self, device_mesh: DeviceMesh | None = None, placements: Placements | None = None) -> "DTensor":
        """The same tensor under other placements, on this mesh or another arrangement of its ranks."""
        layout = target_layout(self, device_mesh, placements)
        return self._redistribute(layout.mesh, layout.sharding)

    @untraced
    def reduce_partial(self) -> "DTensor":
        """Carry out the pending reductions, and keep the shards."""
        return self._redistribute(self.device_mesh, self._layout.sharding.reduced())

    @untraced
    def full_tensor(self, *, grad_placements: Placements | None = None) -> Tensor:
        """The whole tensor, on every rank. A loss computed from it counts once, however many ranks compute it."""
        whole = self._redistribute(self.device_mesh, Sharding.replicated(self.ndim, self.device_mesh.ndim))
        local = whole.to_local(grad_placements=grad_placements)
        return local.clone() if whole is self or local.requires_grad else local

    def _reduce_each_gradient(self) -> None:
        """For a parameter, and its copies: every backward ends by carrying out the gradient's pending sums."""
        trains, self._reduces_gradient = self.requires_grad, True  # a frozen one may be thawed later
        self.requires_grad_().register_post_accumulate_grad_hook(parameter_gradients.reduce_gradient)
        self.requires_grad_(trains)

    def _redistribute(self, mesh: DeviceMesh, sharding: Sharding) -> "DTensor":
        self._require_current()
        if mesh == self.device_mesh and sharding == self._layout.sharding:
            return self
        return gradients.redistribute(self, mesh, sharding)

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "DTensor":  # type: ignore[override]
        return self._to_card("cuda", device, non_blocking)

    def npu(self, device: Any = None, non_blocking: bool = False) -> "DTensor":
        return self._to_card("npu", device, non_blocking)

    def _to_card(self, kind: str, device: Any, non_blocking: bool) -> Any:
        return self.to(
            torch.device(kind, device) if isinstance(device, int) else device or kind, non_blocking=non_blocking
        )

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._local.dtype

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        placements = list(self.placements)
        return f"DTensor(shape={self._shape}, placements={placements}, mesh={self.device_mesh}, local={self._local})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__dict__.items() if name not in _NOT_STORED}
        state["_layout"] = self._read_layout()
        return _restore, (self._local.detach(), state, self.requires_grad, owner_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DTensor":
        restore, (local, *rest) = self.__reduce_ex__(None)
        return memo.setdefault(id(self), restore(local.clone(), *rest))

    __create_write_items__ = checkpoint.write_items
    __create_chunk_list__ = checkpoint.chunks_to_load
    __get_tensor_shard__ = checkpoint.box_at

    __torch_function__: Any = classmethod(
        untraced(DTensorBase._shortcut_before(torch_protocol.torch_function, torch_protocol.HANDLERS))
    )
    __torch_dispatch__: Any = classmethod(torch_protocol.torch_dispatch)

    # What the dispatcher asks of a framework

    @classmethod
    def _wrap(cls, local: Tensor, layout: Layout, shape: Shape) -> "DTensor":
        made = _make_wrapper(cls, shape, None, None, None, local.dtype, _STRIDED, local.device)
        made.__dict__ = {"_local": local, "_layout": layout, "_shape": shape, "_epoch": Epoch.now}
        return made

    def _note_if_view_of(self, copy: DTensorBase, original: DTensorBase, is_named_a_view: bool) -> None:
        if torch_versions.is_alias_of(self._local, copy._local):
            super()._note_if_view_of(copy, original, True)
            self._copy_of = original._copy_of or (original._local, original._write_count())

    def _write_count(self) -> int | None:
        return torch_versions.version_of(self._local)

    def _count_writes(self) -> None:
        if self._local.is_inference():
            with torch.inference_mode(False):
                self._local = self._local.clone()

    def _require_current(self) -> None:
        if self._copy_of is not None and torch_versions.version_of(self._copy_of[0]) != self._copy_of[1]:
            raise RuntimeError(
                "this DTensor is a view of a moved copy, whose original has since been written to; take the view again"
            )

    def _placeholder(self, sharding: Sharding) -> "DTensor":
        mesh = self.device_mesh
        local_shape = sharding.local_shape(self._shape, mesh.mesh_shape, mesh.coordinate)
        local = torch.empty(local_shape, dtype=self.dtype, device="meta")
        return self._wrap(local, Layout.from_sharding(mesh, sharding), self._shape)

    @staticmethod
    def _needs_history(args: Args, kwargs: Kwargs) -> bool:
        if Epoch.now and torch.is_grad_enabled():
            for tensor in find_dtensors(args, kwargs):
                gradients.Writes.check(tensor)
        return _any_requires_grad(*args, **kwargs) and torch.is_grad_enabled()

    @staticmethod
    def _has_no_history(plain: Tensor) -> bool:
        return not plain.requires_grad

    _record = staticmethod(recording.record)
    _may_need_history: Any = staticmethod(_any_requires_grad)
    _parts_to_call = staticmethod(chaining.parts_to_call)
    _wrap_signed: Any = classmethod(chaining.wrap_signed)
    _run_on_replicas = staticmethod(replicas.run_on_replicas)
    _by_parts: ClassVar[Any] = by_parts.BY_PARTS
    _kernels: ClassVar[Any] = torch_kernels
    _trace_shapes = staticmethod(torch_protocol.trace_shapes)


DTensorBase._wrappers[Tensor] = DTensor
checkpoint_patches.install()


@untraced
def distribute_tensor(tensor: Tensor, device_mesh: DeviceMesh, placements: Placements) -> DTensor:
    """Copy this rank's part of a tensor that every rank holds. Nothing is communicated.

    The result always stands for ``tensor``: under ``Partial()``, the first rank holds it and the others
    zeros. A leaf gives a new leaf, with the same ``requires_grad``.
    """
    if plugin := plugin_for(tensor):
        return plugin.distribute_tensor(tensor, device_mesh, placements)
    _require_plain(tensor, "distribute_tensor")
    target = _build_layout(device_mesh, placements, tensor.ndim).sharding
    source = tensor.detach() if tensor.is_leaf else tensor
    if tensor.device.type not in (device_mesh.device_type, "meta") and hasattr(torch, device_mesh.device_type):
        source = source.to(device_mesh.device_type)
    everywhere = Layout.from_sharding(device_mesh, Sharding.replicated(tensor.ndim, device_mesh.ndim))
    result = gradients.redistribute(DTensor.from_local_with_layout(source, everywhere), device_mesh, target)
    if tensor.is_leaf:
        result.requires_grad_(tensor.requires_grad)
    return result


def _restore(local: Tensor, state: dict[str, Any], requires_grad: bool, owner: Owner | None = None) -> DTensor:
    """Stored files call it by this name."""
    restored = DTensor._wrap(local, state["_layout"].bare_copy(), state["_shape"])
    restored.__dict__.update(state, _layout=restored._layout)
    restored.requires_grad_(requires_grad)
    if restored._reduces_gradient:  # torch copies no hooks
        restored._reduce_each_gradient()
    check_owner(restored, owner)
    return restored


def _require_plain(tensor: Tensor, caller: str) -> None:
    if isinstance(tensor, DTensor):
        raise TypeError(f"{caller} takes a plain tensor; to change a DTensor's placements, call redistribute")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{caller} takes a torch.Tensor, not {type(tensor).__name__}")


def _check_agreement(shape: Sequence[int], mesh: DeviceMesh, device: torch.device) -> None:
    mine = torch.tensor([list(shape)], dtype=torch.int64, device=device)
    stacked = DTensor.from_local(mine, mesh, [Shard(0)] * mesh.ndim)
    shapes = {tuple(row) for row in stacked.full_tensor().tolist()}
    if len(shapes) > 1:
        raise ValueError(f"the ranks disagree on the global shape, {sorted(shapes)}; for uneven shards pass shape=")
