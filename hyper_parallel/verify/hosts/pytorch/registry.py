"""PyTorch keeps its rules in tables of the process. This takes a file's entries out of them, and lends them back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.tensor import DTensor

_HANDLERS = "_custom_op_handlers"
#: Where an operator has an entry in several, the first decides.
RULE_TABLES = (_HANDLERS, "op_single_dim_strategy_funcs", "op_strategy_funcs", "op_to_rules")
_TABLES = (*RULE_TABLES, "op_to_schema_info", "op_to_schema_info_for_single_dim_strategy")

Entries = dict[tuple[str, Any], Any]  # by table and operator overload


@dataclass
class Registrations:
    #: None removes an entry.
    entries: Entries = field(default_factory=dict)
    #: What a standalone script runs, to have the same.
    source: str = ""

    @property
    def operators(self) -> list[Any]:
        return list(dict.fromkeys(op for (table, op), own in self.entries.items() if table in RULE_TABLES and own))

    def only(self, operators: list[Any]) -> "Registrations":
        return Registrations({key: own for key, own in self.entries.items() if key[1] in operators}, self.source)

    def overruled(self) -> list[tuple[str, Any]]:
        """PyTorch's own entries that it would use in place of these."""
        first = {op: table for table in reversed(RULE_TABLES) for op in self.operators if (table, op) in self.entries}
        return [
            (table, op)
            for op, own in first.items()
            for table in RULE_TABLES[: RULE_TABLES.index(own)]
            if op in _table(table)
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = {(table, op): _table(table).get(op) for table, op in self.entries}
        _put(self.entries)
        try:
            yield
        finally:
            _put(before)


@contextmanager
def captured() -> Iterator[Registrations]:
    """What is registered inside the block is afterwards in the result, and no longer in PyTorch."""
    before, found = _entries(), Registrations()
    try:
        yield found
    finally:
        found.entries = {key: own for key, own in _entries().items() if before.get(key) is not own}
        _put({key: before.get(key) for key in found.entries})


def holder_of(table: str) -> str:
    """The table, as source."""
    return f"DTensor._op_dispatcher{'' if table == _HANDLERS else '.sharding_propagator'}.{table}"


def _table(name: str) -> dict[Any, Any]:
    dispatcher = DTensor._op_dispatcher
    return getattr(dispatcher if name == _HANDLERS else dispatcher.sharding_propagator, name)


def _entries() -> Entries:
    return {(table, op): own for table in _TABLES for op, own in _table(table).items()}


def _put(entries: Entries) -> None:
    for (table, op), own in entries.items():
        if own is None:
            _table(table).pop(op, None)
        else:
            _table(table)[op] = own


def name_of_overload(overload: Any) -> str:
    return str(overload).removesuffix(".default")
