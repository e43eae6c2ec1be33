"""Takes a built-in rule through the steps of dispatch one at a time, with no kernel and no cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hyper_parallel.core.shard._op_dispatch import Overrides, overriding
from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS, SHAPE_FUNCTIONS

from .host import Claims, layout_of

#: What this project's base rules add to upstream's cache values: the group's axis, world_size and the rows.
_GROUP_VALUES = 3


class Verdict(NamedTuple):
    claims: Claims
    #: What the kernel gets as its group.
    group: Any


@dataclass(frozen=True)
class RuleCall:
    """A fused operator's call as its rule gets it, with every argument by name."""

    name: str
    arguments: dict[str, Any]
    positional: tuple[str, ...]

    @staticmethod
    def of(call: Callable[[], Any]) -> "RuleCall":
        def stop(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            raise _Dispatched(operator.__name__, args, kwargs)

        try:
            with overriding(Overrides(around=stop)):
                call()
        except _Dispatched as dispatched:
            name, args, kwargs = dispatched.args
            positional = (*_DISTRIBUTED_OPS[name].operand_names, "group", "world_size")[: len(args)]
            return RuleCall(name, {**dict(zip(positional, args)), **kwargs}, positional)
        raise RuntimeError("the call returned without dispatching")

    @property
    def follows_upstream(self) -> bool:
        """Its rule may be replaced by one that knows neither the group nor any size."""
        return self.name in SHAPE_FUNCTIONS

    def ask_rule(self, changes: dict[str, Any]) -> Verdict:
        local_args, _, values = self._prepared(changes)
        return Verdict(self._claims(values), local_args[self.positional.index("group")])

    def ask_as_upstream(self, changes: dict[str, Any]) -> Claims:
        """With upstream's cache values alone. Of the changes, only the operands' layouts count."""
        layouts = [changes.get(name, self.arguments[name]).layout for name in self.positional[:2]]
        return self._claims([*layouts, *self._prepared({})[2][2:-_GROUP_VALUES]])

    def ask_shapes(self, changes: dict[str, Any]) -> Any:
        args, kwargs = self._with(changes)
        return SHAPE_FUNCTIONS[self.name](*args, **kwargs)

    def _prepared(self, changes: dict[str, Any]) -> Any:
        return _DISTRIBUTED_OPS[self.name].preprocess(*self._with(changes))

    def _claims(self, values: Any) -> Claims:
        answer = _DISTRIBUTED_OPS[self.name].infer_layout(values)[0]
        layouts = answer if isinstance(answer, tuple) else (answer,)
        return tuple(each and layout_of(each.tensor_map, tuple(each.partial)) for each in layouts)

    def _with(self, changes: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An argument changed to ``...`` is left out."""
        named = {name: value for name, value in {**self.arguments, **changes}.items() if value is not ...}
        return tuple(named.pop(name) for name in self.positional), named


class _Dispatched(BaseException):
    pass
