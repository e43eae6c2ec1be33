"""Scaled dot-product attention. The batch, the heads, the queries and the values' width may be sharded."""

from contextlib import nullcontext
from typing import Any

from hyper_parallel.core.shard.ops.factors import Factors, Operand, Site, factor_rule, linear


@factor_rule("scaled_dot_product_attention")
def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Factors:
    if is_causal and attn_mask is not None:
        raise ValueError("give attn_mask or is_causal, not both")
    batch = max((operand.labels[:-2] for operand in (query, key, value)), key=len)
    scores = (*batch, "queries", "keys")
    inputs: dict[Any, Any] = {
        query: (*query.labels[:-2], "queries", "depth"),
        key: (*key.labels[:-2], "keys", "depth"),
        value: (*value.labels[:-2], "keys", "width"),
        attn_mask: scores[len(scores) - attn_mask.ndim :] if attn_mask else (),
    }
    grouped = enable_gqa and any(operand.shape[-3:-2] not in ((1,), query.shape[-3:-2]) for operand in (key, value))
    # With fewer of their heads than ranks, keys and values are whole, and each rank picks the heads that it needs.
    picks = (
        grouped and _splits_heads(query) and min(key.ndim, value.ndim) > 2 and not any(map(_splits_heads, (key, value)))
    )
    for operand in (key, value) if picks else ():
        if not operand.shape[-3] or query.shape[-3] % operand.shape[-3]:
            raise ValueError(f"the {operand.shape[-3]} heads of {operand} do not divide the query's")
        inputs[operand] = (*inputs[operand][:-3], (operand, "heads"), *inputs[operand][-2:])

    def kernel(site: Site, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        if picks:
            k, v = (site.kernels.heads_for(each, site.start(-3), q.shape[-3], query.shape[-3]) for each in (k, v))
        causal = is_causal and not site.is_split("queries")
        if is_causal and not causal:
            mask = site.kernels.causal_mask(q, k, site.start("queries"))
        with site.seeded(scores[:-1], q) if dropout_p else nullcontext():
            return site.kernels.attention(q, k, v, mask, dropout_p, causal, scale, enable_gqa, site.local_shape())

    output = (*batch, "queries", "width")
    return Factors(
        inputs, [output], flows=[linear(value)], kernel=kernel, grouped=[-3] if grouped and not picks else ()
    )


def _splits_heads(operand: Operand) -> bool:
    return operand.sharding is not None and operand.ndim > 2 and bool(operand.sharding.dims[-3])
