"""Random operators. Shards draw different numbers and replicas the same, whatever seed each rank gave torch."""

from typing import Any

from hyper_parallel.core.shard.ops.factors import Factors, Operand, Site, factor_rule, linear, moves
from hyper_parallel.core.shard.ops.parallel_copy import like
from hyper_parallel.core.shard.ops.parallel_elementwise import pointwise


def _drawing(factors: Factors, input: Operand) -> Factors:
    def draw(site: Site, x: Any) -> Any:
        # Draws follow memory order, which replicas need not share.
        with site.seeded(input.labels, x):
            if x.is_contiguous():
                return site.call(x)
            result = site.call(x.contiguous())
        return x.copy_(result) if factors.in_place else result

    factors.kernel = draw
    return factors


@factor_rule("dropout")
def _dropout(
    input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False, *, train: bool = True
) -> Factors:
    if not (training and train and p):
        return pointwise([input], [moves(input)], inplace)
    return _drawing(pointwise([input], [linear(input)], inplace), input)


@factor_rule("rand_like randn_like")
def _random_like(input: Operand, **options: Any) -> Factors:
    if options.get("generator") is not None:
        raise ValueError("generator= is not supported; seed with hyper_parallel.manual_seed")
    return _drawing(like(input, options), input)


@factor_rule("normal_ uniform_", numbers=True)
def _random_fill(input: Operand, *bounds: Any, generator: None = None, **options: Any) -> Factors:
    if generator is not None:
        raise ValueError("generator= is not supported; seed with hyper_parallel.manual_seed")
    return _drawing(pointwise([input], inplace=True), input)
