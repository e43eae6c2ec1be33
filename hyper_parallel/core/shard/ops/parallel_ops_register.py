"""Rules by operator name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

__all__ = ["get_distributed_op", "register_distributed_op"]

_DISTRIBUTED_OPS: dict[str, Any] = {}

#: For an operator that knows them, a function from its arguments to its outputs' global shapes, or to
#: None. It serves any rule for that operator, and raises ValueError for arguments that no rule could make valid.
SHAPE_FUNCTIONS: dict[str, Callable[..., list[tuple[int, ...] | None] | None]] = {}

_LOGS: list[list[tuple[str, Any]]] = []


def register_distributed_op(op_name: str, op_class: Any) -> None:
    """Make a rule instance the one for this operator, in place of any other."""
    _DISTRIBUTED_OPS[op_name] = op_class
    for log in _LOGS:
        log.append((op_name, op_class))


def get_distributed_op(op_name: str) -> Any:
    """The rule for this operator, or None."""
    return _DISTRIBUTED_OPS.get(op_name)


@contextmanager
def scratch_registry() -> Iterator[list[tuple[str, Any]]]:
    """List the rules that are registered inside the block, and take them out again when it ends."""
    before = dict(_DISTRIBUTED_OPS)
    _LOGS.append([])
    try:
        yield _LOGS[-1]
    finally:
        _LOGS.pop()
        for name in _DISTRIBUTED_OPS.keys() - before.keys():
            del _DISTRIBUTED_OPS[name]
        _DISTRIBUTED_OPS.update(before)
