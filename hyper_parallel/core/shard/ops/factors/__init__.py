"""Rules stated as data about dimensions, and the shared code that expands them over any mesh.

A rule is a function with the operator's signature. It gets an ``Operand`` for each tensor, and labels the
dimensions::

    @factor_rule("mm")
    def mm(input, mat2):
        return Factors({input: "mk", mat2: "kn"}, ["mn"], reduced="k", flows=[linear(input), linear(mat2)])
"""

from hyper_parallel.core.shard.ops.factors.model import (
    Factors,
    Flow,
    Labels,
    New,
    falling,
    keeps,
    linear,
    moves,
    rising,
)
from hyper_parallel.core.shard.ops.factors.operands import Operand
from hyper_parallel.core.shard.ops.factors.rule import FactorRule, factor_rule
from hyper_parallel.core.shard.ops.factors.site import Site

__all__ = [
    "FactorRule",
    "Factors",
    "Flow",
    "Labels",
    "New",
    "Operand",
    "Site",
    "factor_rule",
    "falling",
    "keeps",
    "linear",
    "moves",
    "rising",
]
