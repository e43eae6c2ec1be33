"""A small Llama on its own plan, with padded batches. On four ranks, two of them share each half of the batch.

torchrun --nproc-per-node 4 examples/fine_tune_llama.py
hp-verify program examples/fine_tune_llama.py --num-cards 4
"""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hyper_parallel import Replicate, Shard, distribute_tensor, init_device_mesh
from hyper_parallel.mc2 import moves_of, parallelize

ranks = int(os.environ["WORLD_SIZE"])
dp = 2 if ranks % 4 == 0 else 1
mesh = init_device_mesh("cpu", (dp, ranks // dp), mesh_dim_names=("dp", "tp"))

torch.manual_seed(0)
sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False))
parallelize(model, mesh, {**model.tp_plan, "lm_head": "column"})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _ in range(4):
    ids, mask = torch.randint(101, (4, 8)), torch.arange(8) < torch.randint(2, 9, (4, 1))
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    loss = model(**{name: distribute_tensor(each, mesh, [Shard(0), Replicate()]) for name, each in batch.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

if mesh.rank == 0:
    print(f"loss {loss.item():.4f}", *moves_of(model), sep="\n")
