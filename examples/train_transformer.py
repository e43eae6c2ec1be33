"""Trains a small transformer on a (dp, tp) mesh, beside the same model on one device.

    torchrun --nproc-per-node 4 examples/train_transformer.py

The vocabulary, the heads and the hidden layer are sharded over tp, and the batch over dp, unevenly.
Every collective is a ``redistribute`` that you can see here, or its backward.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from hyper_parallel import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 11, 8, 4, 6, 5
#: The dimension of each weight that tp shards. The others are replicated.
SHARDED = {"tokens.weight": 0, "query.weight": 0, "key.weight": 0, "value.weight": 0, "merge.weight": 1}
SHARDED |= {"up.weight": 0, "up.bias": 0, "down.weight": 1, "head.weight": 0}


def by_batch(x):
    """Whole on tp: carries out a pending sum, or gathers the vocabulary."""
    return x.redistribute(x.device_mesh, [Shard(0), Replicate()]) if isinstance(x, DTensor) else x


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(16, WIDTH))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.merge, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, targets):
        x = by_batch(self.tokens(tokens)) + self.positions[:LENGTH]
        h = self.first_norm(x)
        q, k, v = (
            part(h).view(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + by_batch(self.merge(attended.transpose(1, 2).flatten(2)))
        x = x + by_batch(self.down(F.gelu(self.up(self.second_norm(x)))))
        return F.cross_entropy(by_batch(self.head(x)).transpose(1, 2), targets)


def distributed_copy(model, mesh):
    model = copy.deepcopy(model)
    for name, whole in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        placements = [Replicate(), Shard(SHARDED[name]) if name in SHARDED else Replicate()]
        setattr(model.get_submodule(owner), attribute, nn.Parameter(distribute_tensor(whole, mesh, placements)))
    return model


def train(steps=5):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    single = Transformer().double()
    model = distributed_copy(single, mesh)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.05) for each in (model, single)]
    tokens, targets = torch.randint(VOCABULARY, (2, BATCH, LENGTH))
    targets[0, 1:] = -100  # padding, which only the first dp rank sees
    batch = [distribute_tensor(whole, mesh, [Shard(0), Replicate()]) for whole in (tokens, targets)]

    losses = []
    for _ in range(steps):
        loss, expected = model(*batch).full_tensor(), single(tokens, targets)
        (loss + expected).backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad.reduce_partial()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(loss, expected)
        losses.append(loss.item())
    for parameter, expected in zip(model.parameters(), single.parameters()):
        torch.testing.assert_close(parameter.full_tensor(), expected)
    return losses


if __name__ == "__main__":
    losses = train()
    if torch.distributed.get_rank() == 0:
        print("The losses equal one device's:", " ".join(f"{loss:.3f}" for loss in losses))
    torch.distributed.destroy_process_group()
