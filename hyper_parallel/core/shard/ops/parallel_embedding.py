"""Embedding. With a sharded vocabulary each rank looks up the rows that it has, and the result is a Partial sum."""

from typing import Any

from hyper_parallel.core.shard.ops.factors import Factors, Operand, Site, factor_rule, linear, moves


@factor_rule("embedding")
def _embedding(
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Factors:
    if input.is_float:
        raise ValueError("the indices come first: call torch.nn.functional.embedding, not torch.embedding")
    if max_norm is not None or sparse:
        raise ValueError("max_norm and sparse are not supported")
    if scale_grad_by_freq and input.is_split:
        raise ValueError("scale_grad_by_freq counts each index over the whole input, which is sharded")
    if padding_idx is not None and not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise ValueError(f"padding_idx {padding_idx} is outside the vocabulary")

    def kernel(site: Site, indices: Any, rows: Any) -> Any:
        if not site.is_split("vocabulary"):
            return site.call(indices, rows)
        padding = None if padding_idx is None else padding_idx % weight.shape[0]
        return site.kernels.embedding_of_some_rows(indices, rows, site.start("vocabulary"), weight.shape[0], padding)

    return Factors(
        {input: input.labels, weight: ("vocabulary", "width")},
        [(*input.labels, "width")],
        reduced=() if scale_grad_by_freq else ["vocabulary"],
        flows=[linear(weight), moves(weight)],
        kernel=kernel,
    )
