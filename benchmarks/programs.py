"""The time of ``hp-verify program`` on distilgpt2 with 4 ranks, beside the two plain runs together.

With --train, this file is the script: FSDP2 and AdamW on the published weights, which are downloaded once.
"""

import sys

from commands import row, show, timed

MODEL, RANKS, STEPS, BATCH = "distilbert/distilgpt2", 4, 3, (8, 64)


def train() -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True).train()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    optimizer, data = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        ids = torch.randint(model.config.vocab_size, BATCH, generator=data).chunk(mesh.size())[dist.get_rank()]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


def main() -> None:
    timed("-c", f"from transformers import AutoModelForCausalLM as M; M.from_pretrained({MODEL!r})")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    plain = sum(timed(*torchrun, f"--nproc-per-node={size}", __file__, "--train")[0] for size in (1, RANKS))
    ours, _ = timed("-m", "hyper_parallel.verify", "program", __file__, f"--num-cards={RANKS}", "--", "--train")
    show([row(f"{STEPS} steps of distilgpt2, on 1 rank and on {RANKS}", "torchrun", plain, ours)])


if __name__ == "__main__":
    train() if "--train" in sys.argv else main()
