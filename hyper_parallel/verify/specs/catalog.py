"""The built-in specs, and how a name that a user typed finds one."""

from collections.abc import Sequence

from . import batched, elementwise, layers, mc2, mc2_experts, products, reductions, table, views
from .spec import OpSpec


def built_in_specs() -> list[OpSpec]:
    families = (mc2, mc2_experts, products, elementwise, reductions, views, layers, batched, table)
    return [spec for family in families for spec in family.SPECS]


def kernel_specs() -> list[OpSpec]:
    """Those that a kernel may implement."""
    return [*mc2.SPECS, *mc2_experts.SPECS, *mc2.PLAIN_COLLECTIVES]


def find_spec(name: str, specs: Sequence[OpSpec]) -> OpSpec | None:
    """``all_gather_matmul`` and ``AllGatherMatmul`` are one operator; ``add`` and ``add_`` are two."""
    exact = [spec for spec in specs if spec.name == name]
    alike = [spec for spec in specs if is_same_operator(spec.name, name)]
    return next(iter(exact + alike), None)


def is_same_operator(one: str, other: str) -> bool:
    return _folded(one) == _folded(other)


def _folded(name: str) -> str:
    inner = name.strip("_")
    return name.replace(inner, inner.replace("_", "").replace("-", "").lower())
