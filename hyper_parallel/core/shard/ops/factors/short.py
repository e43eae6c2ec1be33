"""``factor_rule`` for users. Each rule gets a class of the caller's module, as if it had been written out."""

import sys
from collections.abc import Callable
from typing import Any

from hyper_parallel.core.shard.ops.factors.patterns import operands_in, parse
from hyper_parallel.core.shard.ops.factors.rule import FactorRule


def factor_rule(name: str, rule: str | Callable[..., Any] | None = None) -> Any:
    """Register the layout rule of the operator ``name``: a string such as ``"... m k, k n -> ... m n"``.

    With no ``rule`` it decorates a function of the operator's arguments that returns the string, or the string and a
    kernel. Of each tensor it gets the ``shape``, ``ndim`` and ``dtype``. A ValueError refuses the call.
    """
    if not isinstance(name, str) or "->" in name:
        raise TypeError('factor_rule takes the operator\'s name first, as in factor_rule("my_op", "m n -> m n")')
    module = sys._getframe(1).f_globals["__name__"]

    def register(describe: Callable[..., Any]) -> Callable[..., Any]:
        members = {"__module__": module, "_own": (describe, False)}
        type(f"{name.title().replace('_', '')}Rule", (FactorRule,), members)(name)
        return describe

    if rule is None:
        return register
    register(described_by(rule))
    return None


def described_by(rule: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(rule):
        return rule
    count = len(parse(rule).inputs)  # a mistake shows now, and not at the first call

    def constant(*args: Any, **kwargs: Any) -> Any:
        if len(list(operands_in(kwargs))) > 1:
            raise ValueError(
                "a string gives the tensors no names; pass them by position, or write the rule as a function"
            )
        has_number = any(type(each) in (int, float) and each for each in (*args, *kwargs.values()))
        if has_number and len(list(operands_in((args, kwargs)))) < count:
            raise ValueError("a number may stand for a tensor here; pass a tensor, or write the rule as a function")
        return rule

    return constant
