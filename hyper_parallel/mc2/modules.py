"""Column- and row-parallel linear layers. Between a row layer and the next column layer, the sequence is sharded."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel.core.dtensor.checkpoint import stored_shape
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.dtensor import DTensor, distribute_tensor
from hyper_parallel.core.dtensor.parameter_gradients import inherit_hooks
from hyper_parallel.core.dtensor.placement_types import Placement, Replicate, Shard
from hyper_parallel.mc2.backends import PORTABLE, check_name, default_for
from hyper_parallel.mc2.operators.all_reduce import matmul_all_reduce
from hyper_parallel.mc2.operators.gather_scatter import all_gather_matmul, matmul_reduce_scatter
from hyper_parallel.mc2.steps import is_autocasting
from hyper_parallel.torch_versions import version_of


class Axis:
    """The mesh axis of tensor parallelism, and how activations lie along it."""

    def __init__(self, mesh: DeviceMesh, name: str | None, sequence_dim: int, reduce_gradients: bool) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"expected a DeviceMesh from init_device_mesh, not {type(mesh).__name__}")
        if type(sequence_dim) is not int:
            raise TypeError(f"sequence_dim must be an integer, not {sequence_dim!r}")
        self._reduce_gradients = reduce_gradients
        self.mesh, self.index, self.sequence_dim = mesh, mesh.axis_index(-1 if name is None else name), sequence_dim
        self.name, self.size = mesh.axis_names[self.index], mesh.size(self.index)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Axis":
        return self

    def placements(self, own: Placement) -> list[Placement]:
        return [own if axis == self.index else Replicate() for axis in range(self.mesh.ndim)]

    def parameter(self, like: Tensor, own: Placement, whole: Tensor | None = None) -> nn.Parameter:
        shard = distribute_tensor(like.detach() if whole is None else whole, self.mesh, self.placements(own))
        parameter: Any = nn.Parameter(shard, requires_grad=like.requires_grad)
        if self._reduce_gradients and parameter.is_floating_point():
            parameter._reduce_each_gradient()
        inherit_hooks(parameter, like)
        return parameter

    def distributed(self, x: Tensor) -> DTensor:
        """A plain tensor is the whole, the same on every rank."""
        return x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, self.placements(Replicate()))

    def place(self, x: DTensor, own: Placement) -> DTensor:
        """The other axes keep their shards, and carry out what they have pending."""
        others = [Replicate() if each.is_partial() else each for each in x.placements]
        return x.redistribute(self.mesh, [*others[: self.index], own, *others[self.index + 1 :]])

    def sequence_shard(self, x: DTensor) -> Shard | None:
        """None if the sequence does not divide evenly, as in decoding: the fused collectives need equal blocks."""
        if x.ndim < 2:
            return None
        if not -x.ndim <= self.sequence_dim < x.ndim:
            raise ValueError(f"sequence_dim is {self.sequence_dim}, and the activation has shape {tuple(x.shape)}")
        dim = range(x.ndim)[self.sequence_dim]
        outer = [axis for axis in x._layout.sharding.dims[dim] if axis != self.index]
        blocks = self.size * torch.Size([self.mesh.size(axis) for axis in outer]).numel()
        innermost = all(axis < self.index for axis in outer)
        return Shard(dim) if innermost and x.shape[dim] % blocks == 0 else None


class Parts(tuple[DTensor, ...]):
    """The output of a layer that packs several, such as q, k and v. Each is sharded by itself.

    It answers the ``split`` or ``chunk`` with which a model takes the packed output apart.
    """

    def split(self, size: Any, dim: int = 0) -> tuple[DTensor, ...]:
        width = self[0].shape[-1]
        if size not in (width, [width] * len(self), (width,) * len(self)) or dim not in (-1, self[0].ndim - 1):
            raise ValueError(f"the layer's output is {len(self)} parts of width {width}, along the last dimension")
        return tuple(self)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[DTensor, ...]:
        return self.split([self[0].shape[-1]] * chunks, dim)


class SharedGather:
    """Within one forward of their parent, column layers such as q, k and v gather a common input once."""

    def __init__(self, parent: nn.Module) -> None:
        self._is_open = False
        self._last: tuple[DTensor, Any, DTensor] | None = None
        parent.register_forward_pre_hook(partial(self._reset, True))
        parent.register_forward_hook(partial(self._reset, False), always_call=True)

    def _reset(self, is_open: bool, *_: Any) -> None:
        self._is_open, self._last = is_open, None

    def serves(self, x: DTensor, backend: str | None) -> bool:
        """Only the portable kernel can add the gathered input's gradient to its own."""
        is_portable = (backend or default_for(x.device.type)) == PORTABLE
        return self._is_open and is_portable and not (torch.compiler.is_compiling() or x.is_inference())

    def keep(self, x: DTensor, gathered: DTensor) -> None:
        self._last = x, self._state(x), gathered

    def gathered(self, x: DTensor) -> DTensor | None:
        return self._last[2] if self._last and self._last[0] is x and self._last[1] == self._state(x) else None

    @staticmethod
    def _state(x: DTensor) -> tuple[Any, ...]:
        device = x.device.type
        casting = is_autocasting(device) and torch.get_autocast_dtype(device)
        return version_of(x._local), x.requires_grad and torch.is_grad_enabled(), casting


class _ParallelLinear(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, linear: Any, axis: Axis, backend: str | None) -> None:
        super().__init__()
        if backend is not None:
            check_name(backend)
        # transformers' Conv1D is a linear layer that keeps its weight as (in, out).
        is_conv1d = type(linear).__name__ == "Conv1D" and hasattr(linear, "nf")
        if not (is_conv1d or type(linear).forward is nn.Linear.forward):
            raise TypeError(f"expected an nn.Linear or transformers' Conv1D, not {type(linear).__name__}")
        if isinstance(linear.weight, DTensor):
            raise TypeError("the layer's weight is a DTensor already; pass a layer that holds the whole weight")
        if not isinstance(linear.weight, nn.Parameter):
            raise TypeError("the layer computes its weight, as under a parametrization, and that would be lost")
        self.axis, self.backend, self._out_dim = axis, backend, int(is_conv1d)
        self.in_features, self.out_features = linear.weight.shape[1 - is_conv1d], linear.weight.shape[is_conv1d]
        self.train(linear.training)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, axis={self.axis.name!r}"

    def _options(self, bias: Tensor | None) -> dict[str, Any]:
        return {"bias": bias, "trans_x2": not self._out_dim, "backend": self.backend}


class ColumnParallelLinear(_ParallelLinear):
    """``linear`` with its output features sharded over ``axis``, the mesh's last by default.

    An input whose sequence is sharded is gathered by ``all_gather_matmul``; a replicated one needs no communication.
    With ``parts``, the output packs that many equal tensors, and the parameters gain a dimension for them.
    """

    _shared: SharedGather | None = None

    def __init__(
        self,
        linear: nn.Module,
        mesh: DeviceMesh,
        axis: str | None = None,
        *,
        parts: int = 1,
        gather_output: bool = False,
        sequence_dim: int = -2,
        reduce_gradients: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__(linear, Axis(mesh, axis, sequence_dim, reduce_gradients), backend)
        self.parts, self.gather_output = parts, gather_output
        if type(parts) is not int or parts < 1 or (parts > 1 and self.out_features % (parts * self.axis.size)):
            raise ValueError(
                f"{self.out_features} output features do not make {parts!r} parts that divide among "
                f"{self.axis.size} ranks"
            )
        for name, dim in (("weight", self._out_dim), ("bias", 0)):
            whole: Any = getattr(linear, name)
            if whole is not None and parts > 1:
                whole = self.axis.parameter(whole, Shard(dim + 1), whole.detach().unflatten(dim, (parts, -1)))
                whole._packed = dim
            elif whole is not None:
                whole = self.axis.parameter(whole, Shard(dim))
            self.register_parameter(name, whole)

    def forward(self, input: Tensor) -> Any:
        axis, x = self.axis, self.axis.distributed(input)
        weight = self._by_rank(self.weight, self._out_dim)
        bias = None if self.bias is None else self._by_rank(self.bias, 0)
        shared = self._shared if self._shared and self._shared.serves(x, self.backend) else None
        if shared and (gathered := shared.gathered(x)) is not None:
            x = gathered
        shard = None if x.placements[axis.index].is_replicate() else axis.sequence_shard(x)
        if shard is None:
            y = F.linear(axis.place(x, Replicate()), weight.t() if self._out_dim else weight, bias)
        else:
            options: dict[str, Any] = self._options(bias) | {"sequence_dim": shard.dim, "gather_output": bool(shared)}
            y, gathered = all_gather_matmul(axis.place(x, shard), weight, axis.name, **options)
            if shared:
                shared.keep(x, gathered)
        outputs: Any = [y]
        if self.parts > 1:
            outputs = [part.flatten(-2) for part in y.unflatten(-1, (axis.size, self.parts, -1)).unbind(-2)]
        if self.gather_output:
            outputs = [axis.place(each, Replicate()) for each in outputs]
            return torch.cat(outputs, -1) if self.parts > 1 else outputs[0]
        return Parts(outputs) if self.parts > 1 else y

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Packed parameters also load from the one-device layer's. torch passes a copy of the caller's dictionary."""
        packed = {"weight": self._out_dim, "bias": 0} if self.parts > 1 else {}
        for name, dim in packed.items():
            given, own = state_dict.get(prefix + name), getattr(self, name)
            if isinstance(given, Tensor) and isinstance(own, DTensor) and given.shape == stored_shape(own):
                state_dict[prefix + name] = given.unflatten(dim, (self.parts, -1))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for name, dim in packed.items():
            if isinstance(own := getattr(self, name), DTensor):
                own._packed = dim  # assign=True has put another parameter there

    def _by_rank(self, parameter: Tensor, dim: int) -> Tensor:
        """(parts, features) as one dimension, in which a rank's share of every part lies together. Nothing moves."""
        if self.parts == 1:
            return parameter
        return parameter.unflatten(dim + 1, (self.axis.size, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)


class RowParallelLinear(_ParallelLinear):
    """``linear`` with its input features sharded over ``axis``, the mesh's last by default.

    With ``sequence_parallel``, ``matmul_reduce_scatter`` leaves the sequence sharded. Without it, or if the sequence
    does not divide evenly, ``matmul_all_reduce`` leaves the output replicated.
    """

    def __init__(
        self,
        linear: nn.Module,
        mesh: DeviceMesh,
        axis: str | None = None,
        *,
        sequence_parallel: bool = True,
        sequence_dim: int = -2,
        reduce_gradients: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__(linear, Axis(mesh, axis, sequence_dim, reduce_gradients), backend)
        self.sequence_parallel = sequence_parallel
        source: Any = linear
        self.weight = self.axis.parameter(source.weight, Shard(1 - self._out_dim))
        self.register_parameter("bias", None if source.bias is None else self.axis.parameter(source.bias, Replicate()))

    def forward(self, input: Tensor) -> Any:
        axis, options = self.axis, self._options(self.bias)
        x = axis.place(axis.distributed(input), Shard(input.ndim - 1))
        if x.ndim == 1:
            return matmul_all_reduce(x.unsqueeze(0), self.weight, axis.name, **options).squeeze(0)
        shard = axis.sequence_shard(x) if self.sequence_parallel else None
        if shard is None:
            return matmul_all_reduce(x, self.weight, axis.name, **options)
        return matmul_reduce_scatter(x, self.weight, axis.name, sequence_dim=shard.dim, **options)
