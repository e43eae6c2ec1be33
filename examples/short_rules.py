"""Three operators of a transformer, each with its rule and its spec: hp-verify layouts examples/short_rules.py"""

import torch
import torch.nn.functional as F

from hyper_parallel import collectives, distributed_operator, factor_rule
from hyper_parallel.verify import OpSpec, Sample, tensor


@distributed_operator("rotary")
def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotary_golden(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + x.roll(half, -1) * sin * (torch.arange(2 * half) >= half).mul(2).sub(1)


factor_rule("rotary", "... s d^, s d, s d -> ... s d; linear(0); linear(1, 2)")
OpSpec("rotary", rotary_golden, [Sample(tensor("b s 4"), tensor("s 4"), tensor("s 4"))], call=rotary)


@distributed_operator("grouped_attention")
def grouped_attention(q, k, v):
    group = q.shape[1] // max(k.shape[1], 1)
    return (q @ k.repeat_interleave(group, 1).mT).softmax(-1) @ v.repeat_interleave(group, 1)


def attention_golden(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, scale=1, enable_gqa=True)


factor_rule("grouped_attention", "b h s d^, b h t^ d, b h t e -> b h s e; grouped(h); linear(2)")
QKV = Sample(tensor("b g*h s d"), tensor("b h t d"), tensor("b h t e"))
OpSpec("grouped_attention", attention_golden, [QKV], call=grouped_attention)


@distributed_operator("token_loss")
def token_loss(logits, target):
    return logits.logsumexp(-1) - logits.gather(-1, target[:, None])[:, 0]


def on_some_words(site, logits, target):
    """The whole loss from a shard of the vocabulary. Each rank gives its share, and the sum is left pending."""
    parts = logits.logsumexp(-1)[None]
    for group in site.groups(["v"]):
        parts = collectives.all_gather(parts, group)
    is_target = target[:, None] == site.start("v") + torch.arange(logits.shape[1])
    return parts.logsumexp(0) / len(parts) - logits.where(is_target, 0).sum(-1)


factor_rule("token_loss", lambda logits, target: ("n v+, n -> n", on_some_words))
TOKENS = Sample(tensor("n v"), tensor("n", "index", below="v"))
OpSpec("token_loss", lambda x, target: F.cross_entropy(x, target, reduction="none"), [TOKENS], call=token_loss)
