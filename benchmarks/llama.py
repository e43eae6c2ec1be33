"""A training step of a small Llama on two gloo ranks: ``parallelize`` beside PyTorch's ``parallelize_module``.

Both shard the seven linear layers of each block as the model's own plan says, and each is otherwise at its defaults. A
step is forward, backward and AdamW, and both must give the same losses. Steps alternate, and a step's time is the
slower rank's. ``ratio`` is PyTorch's median time over ours, at the size where that is lower. Our default shards the
sequence between layers, which PyTorch's plan does not, so ``sequence_parallel=False`` is timed too.
"""

import copy
import json
from typing import Any

import torch
import torch.distributed.tensor as theirs
from mc2 import RANKS, Step, alternating
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import hyper_parallel as ours
from hyper_parallel.mc2 import parallelize
from hyper_parallel.verify import run_on_ranks

#: Batch, sequence, width and layers.
SIZES = {"small": (4, 128, 256, 4), "tiny": (2, 32, 64, 2)}


def measure(batch: int, length: int, width: int, layers: int) -> dict[str, float]:
    torch.manual_seed(0)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = LlamaConfig(
        vocab_size=1000, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers, **heads
    )
    single, tokens = LlamaForCausalLM(config), torch.randint(1000, (batch, length))
    plan = {f"model.{name}": style for name, style in config.base_model_tp_plan.items() if "layers" in name}
    styles = {name: ColwiseParallel() if style == "colwise" else RowwiseParallel() for name, style in plan.items()}

    def step_of(model: Any) -> Step:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

        def step() -> list[Any]:
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return [loss.detach()]

        return step

    sides = {
        "torch": step_of(parallelize_module(copy.deepcopy(single), theirs.init_device_mesh("cpu", (RANKS,)), styles)),
        "ours": step_of(parallelize(copy.deepcopy(single), ours.init_device_mesh("cpu", (RANKS,)), plan)),
        "plain": step_of(
            parallelize(copy.deepcopy(single), ours.init_device_mesh("cpu", (RANKS,)), plan, sequence_parallel=False)
        ),
    }
    for _ in range(3):
        expected, *losses = (step()[0].item() for step in sides.values())
        torch.testing.assert_close(losses, [expected] * 2, rtol=1e-4, atol=0)
    return {name: round(value, 3) for name, value in alternating(sides).items()}


def on_rank() -> dict[str, dict[str, float]]:
    return {name: measure(*sizes) for name, sizes in SIZES.items()}


def main() -> None:
    rows = run_on_ranks(on_rank, RANKS, real=True, timeout=280)[0]
    print(f"{'size':<8}{'PyTorch, ms':>13}{'ours, ms':>10}{'ratio':>8}{'whole sequences, ms':>21}")
    for name, row in rows.items():
        print(f"{name:<8}{row['torch_ms']:>13.1f}{row['ours_ms']:>10.1f}{row['ratio']:>8.2f}{row['plain_ms']:>21.1f}")
    print(json.dumps({"ratio": min(row["ratio"] for row in rows.values()), "cases": rows}))


if __name__ == "__main__":
    main()
