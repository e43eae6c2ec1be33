"""Fine-tunes distilgpt2 through the fused operators on a (dp, tp) mesh, beside the same model on one device.

    python examples/train_gpt2.py            # the logits, every gradient and 20 steps must match
    python examples/train_gpt2.py --fault    # the checking mode finds a seeded fault

It needs transformers, downloads the model (350 MB), and starts four local ranks, which take about 6 GB together.
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hyper_parallel import Replicate, Shard, collectives, distribute_tensor, init_device_mesh
from hyper_parallel.mc2 import parallelize, record_backends, register_backend
from hyper_parallel.verify import CheckFailure, checking, run_on_ranks

PLAN = {
    "transformer.drop": "scatter",  # from here on, each tp rank has half of the sequence
    "transformer.h.*.attn.c_attn": ("column", {"parts": 3}),  # it packs q, k and v
    "transformer.h.*.attn.c_proj": "row",
    "transformer.h.*.mlp.c_fc": "column",
    "transformer.h.*.mlp.c_proj": "row",
    "transformer.ln_f": "gather",
}
TEXT = (
    "A wrong layout rule does not crash. It trains a slightly wrong model on a thousand cards, and nobody knows "
    "until the loss curve bends a week later. So we check every operator against one device before we trust it."
)


def distributed(single, tokens, backend=None):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize(copy.deepcopy(single), mesh, PLAN, "tp", backend=backend)
    return model, distribute_tensor(tokens, mesh, [Shard(0), Replicate()])


def difference(ours, expected):
    """The largest, as a share of the largest value."""
    return ((ours.reshape(expected.shape) - expected).abs().max() / expected.abs().max()).item()


def train(single, tokens, steps=20):
    """On every rank. Rank 0 also trains the model on one device, and returns how far apart the two are."""
    model, batch = distributed(single, tokens)
    judges = torch.distributed.get_rank() == 0
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in (model, single)]
    worst, losses = {}, []

    def compare(name, ours, expected):
        whole = ours.detach().full_tensor()
        if judges:
            worst[name] = torch.tensor([worst.get(name, 0), difference(whole, expected())]).max().item()  # NaN stays

    for step in range(steps):
        with record_backends() as ran:
            output = model(batch, labels=batch, use_cache=False)
            output.loss.backward()
        if judges:
            expected = single(tokens, labels=tokens, use_cache=False)
            expected.loss.backward()
            losses.append(expected.loss.item())
        compare("loss", output.loss, lambda: expected.loss)  # noqa: B023
        if step in (0, steps - 1):
            compare("logits", output.logits, lambda: expected.logits)  # noqa: B023
            for name, parameter in model.named_parameters():
                compare("gradients", parameter.grad, lambda: single.get_parameter(name).grad)  # noqa: B023
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, parameter in model.named_parameters():
        compare("weights", parameter, lambda: single.get_parameter(name))  # noqa: B023
    return worst, losses, len(ran)


class StaleTail:
    """A back end with the seeded fault: for the MLP's long k only, its reduce-scatter leaves out the last column."""

    @staticmethod
    def all_gather_matmul(x1, x2, group):
        gathered = collectives.all_gather(x1, group)
        return gathered @ x2, gathered

    @staticmethod
    def matmul_reduce_scatter(x1, x2, group, addend):
        k = len(x2) - (len(x2) > x2.shape[1])
        return collectives.reduce_scatter(x1[:, :k] @ x2[:k] + (0 if addend is None else addend), group)


def find_fault(single, tokens):
    register_backend("faulty", StaleTail)
    model, batch = distributed(single, tokens, backend="faulty")
    try:
        with checking(gradients=False):
            model(batch, use_cache=False)
    except CheckFailure as failure:
        return failure
    return None


def on_rank(name, fault):
    single = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # no dropout: the two must match
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0, :32].view(2, 16)
    return find_fault(single, tokens) if fault else train(single, tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or a folder")
    parser.add_argument("--fault", action="store_true", help="seed a fault, and let the checking mode find it")
    options = parser.parse_args()
    result = run_on_ranks(on_rank, 4, options.model, options.fault, real=True, timeout=1800)[0]
    if options.fault:
        print(result)
        raise SystemExit(result is None)
    worst, losses, kernels = result
    print(
        f"{len(losses)} steps of {kernels} fused kernels each; the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    print("Largest relative difference from one device:", ", ".join(f"{name} {worst[name]:.1e}" for name in worst))
    raise SystemExit(not all(value < 1e-3 for value in worst.values()))


if __name__ == "__main__":
    main()
