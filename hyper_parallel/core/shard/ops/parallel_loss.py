"""Losses. The classes must be whole; over a sharded batch, a sum or a mean is left pending.

A mean over class indices divides by the number of targets that are not ignored, which no rank knows while the
targets are sharded. Each rank then keeps its own mean and that count, as ``Partial("weighted")``.
"""

from math import prod
from typing import Any, NamedTuple

from hyper_parallel.core.shard.ops.factors import FactorRule, Factors, Operand, Site, factor_rule


class _Weighted(NamedTuple):
    mean: Any
    weight: Any


class _LossRule(FactorRule):
    def wrap_output(self, py_output: Any, output_layouts: Any) -> Any:
        if not isinstance(py_output, _Weighted):
            return super().wrap_output(py_output, output_layouts)
        loss = super().wrap_output(py_output.mean, output_layouts)
        loss._weight = py_output.weight
        return loss


def _check_reduction(reduction: str, *deprecated: Any) -> None:
    if reduction not in ("none", "sum", "mean") or any(value is not None for value in deprecated):
        raise ValueError("say reduction='none', 'sum' or 'mean'; size_average, reduce and the like are not supported")


@factor_rule("cross_entropy nll_loss", kind=_LossRule)
def _class_loss(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    **smoothing: Any,
) -> Factors:
    _check_reduction(reduction, size_average, reduce)
    batch = (*input.labels[:1], *input.labels[2:]) if input.ndim > 1 else ()
    scores = (*batch[:1], "class", *batch[1:])
    if target.shape != (input.shape if target.is_float else tuple(input.shape[label] for label in batch)):
        raise ValueError(f"a target of shape {target.shape} does not fit scores of shape {input.shape}")
    inputs = {input: scores, target: scores if target.is_float else batch, weight: ["class"]}
    if reduction != "mean":
        return Factors(inputs, [batch if reduction == "none" else ()], batch if reduction == "sum" else ())
    weighted = target.is_split and not target.is_float

    def mean(site: Site, *local: Any) -> Any:
        if not site.is_split(*batch):
            return site.call(*local)
        total = site.apply(*local, ignore_index=ignore_index, reduction="sum", **smoothing)
        if target.is_float:
            return total / prod(input.shape[label] for label in batch)
        count = site.kernels.target_weight(local[1] if weighted else site.given[1], ignore_index, total, *local[2:])
        if not weighted:
            return (total / count).to(total.dtype)
        return _Weighted(site.kernels.own_mean(total, count, lambda: site.groups(batch)), count)

    return Factors(inputs, [()], batch, "weighted" if weighted else "sum", kernel=mean)


@factor_rule("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits kl_div")
def _pointwise_loss(input: Operand, target: Operand, *, reduction: str = "mean", **options: Any) -> Factors:
    """torch.nn.functional passes every setting by name."""
    counts = {"none": 1, "sum": 1, "mean": prod(input.shape), "batchmean": prod(input.shape[:1])}
    _check_reduction(reduction.removeprefix("batch"), *map(options.get, ("size_average", "reduce", "weight")))
    if input.shape != target.shape:
        raise ValueError(f"the input {input.shape} and the target {target.shape} differ in shape")

    def mean(site: Site, *local: Any) -> Any:
        own = prod(local[0].shape[: 1 if reduction == "batchmean" else None]) * bool(prod(local[0].shape))
        if own:
            return site.call(*local) * (own / counts[reduction])
        return site.apply(*local, reduction="sum", **options) / counts[reduction]

    inputs = {input: input.labels, target: input.labels}
    if reduction == "none":
        return Factors(inputs, [input.labels])
    return Factors(inputs, [()], input.labels, kernel=None if reduction == "sum" else mean)
