"""The experts of a MoE block, spread over a mesh axis. Tokens go to them and back through the fused grouped matmuls."""

from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.dtensor import DTensor
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placement_types import Partial, Shard
from hyper_parallel.core.dtensor.sharding import Sharding
from hyper_parallel.core.shard.moves import moved
from hyper_parallel.mc2.backends import check_name
from hyper_parallel.mc2.modules import Axis
from hyper_parallel.mc2.operators.grouped import all_to_all_v_grouped_matmul, grouped_matmul_all_to_all_v
from hyper_parallel.mc2.routing import counts_to_receive

#: How transformers says that its experts have the usual form.
_USUAL = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
}


class ParallelExperts(nn.Module):
    """transformers' experts, each on one rank of ``axis``, the mesh's last by default.

    ``experts`` has ``gate_up_proj`` (E, 2I, H), ``down_proj`` (E, H, I) and ``act_fn``. It is called with tokens
    (T, H), and for each the indices and the weights (T, K) of its experts.
    """

    def __init__(
        self,
        experts: Any,
        mesh: DeviceMesh,
        axis: str | None = None,
        *,
        reduce_gradients: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        if backend is not None:
            check_name(backend)
        self.axis, self.backend = Axis(mesh, axis, 0, reduce_gradients), backend
        gating = getattr(getattr(experts, "_apply_gate", None), "__name__", "_default_apply_gate")
        if (
            {name for name, _ in experts.named_parameters()} != {"gate_up_proj", "down_proj"}
            or any(getattr(experts, name, usual) != usual for name, usual in _USUAL.items())
            or not (hasattr(experts, "act_fn") and gating == "_default_apply_gate")
        ):
            raise TypeError(
                "expected experts with gate_up_proj, down_proj and act_fn, and the usual gate, "
                f"not {type(experts).__name__}"
            )
        self.num_experts, self.act_fn = len(experts.gate_up_proj), experts.act_fn
        if self.num_experts % self.axis.size:
            raise ValueError(f"{self.num_experts} experts do not divide among {self.axis.size} ranks")
        self.gate_up_proj = self.axis.parameter(experts.gate_up_proj, Shard(0))
        self.down_proj = self.axis.parameter(experts.down_proj, Shard(0))
        self.train(experts.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> DTensor:
        axis, tokens = self.axis, self.axis.distributed(hidden_states)
        rows = tuple(dict.fromkeys((*tokens._layout.sharding.dims[0], axis.index)))
        sharding = Sharding((rows, ()), (None,) * axis.mesh.ndim)
        x, ids, weights = (
            moved("experts", axis.distributed(each), sharding).to_local()
            for each in (tokens, top_k_index, top_k_weights)
        )
        # Copies of an expert that see other tokens each get a piece of its gradient.
        pieces = [
            Partial() if at in rows and at != axis.index else own for at, own in enumerate(axis.placements(Shard(0)))
        ]
        up, down = (each.to_local(grad_placements=pieces) for each in (self.gate_up_proj, self.down_proj))  # type: ignore[attr-defined]

        group, order = axis.mesh.get_group(axis.index), ids.flatten().argsort(stable=True)
        send = torch.bincount(ids.flatten(), minlength=self.num_experts)
        receive = counts_to_receive(send, group)
        options: dict[str, Any] = {"trans_weight": True, "backend": self.backend}
        gate, value = all_to_all_v_grouped_matmul(x[order // ids.shape[1]], up, send, receive, group, **options)[
            0
        ].chunk(2, -1)
        answers = grouped_matmul_all_to_all_v(self.act_fn(gate) * value, down, receive, send, group, **options)
        result = (answers[order.argsort()].view(*ids.shape, x.shape[1]) * weights.unsqueeze(2)).sum(1).to(x.dtype)
        return DTensor.from_local_with_layout(result, Layout.from_sharding(axis.mesh, sharding), shape=tokens.shape)
