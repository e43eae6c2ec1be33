"""The golden of one call: what one device computes from the whole tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...hosts.live import LiveCall
from ...numerics import trees
from ...specs import OpSpec

#: Their results hold whatever the memory held.
UNINITIALISED = {"empty_like", "new_empty"}
#: They do not read the values of their first argument, which may be such a result.
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_"}


class NoGolden(Exception):
    """The call cannot be judged. The message says why."""


class Golden:
    """A torch function is its own golden, and so is a user's operator that has no spec."""

    def __init__(self, call: LiveCall, spec: OpSpec | None) -> None:
        self._call, self._spec = call, spec
        self._from_spec = spec is not None and spec.family in ("mc2", "user")
        self.ignores_first = call.name in _OVERWRITING or call.name.endswith("_like") or call.name.startswith("new_")
        self.is_quantised = spec is not None and spec.family == "mc2" and "output_dtype" in call.kwargs
        self.fusion = spec.fusion if spec else None
        self.narrow_operands = self.fusion.narrow_operands if self.fusion else slice(0)
        #: Set by a run that drew random numbers. Its values then cannot be compared.
        self.is_random = False

    @property
    def is_product(self) -> bool:
        return self._spec is not None and self._spec.family in ("mc2", "matmul")

    def operand_name(self, position: int) -> str:
        """Tensors given by keyword come last, and go by that."""
        named = [name for name, value in self._call.kwargs.items() for _ in trees.operands(value)]
        if position >= (count := len(trees.operands(self._call.args))):
            return named[position - count]
        return self._spec.operand_name(position) if self._spec else f"input {position}"

    def outputs(self, tensors: Sequence[Tensor], result: Tensor | None = None) -> list[Tensor]:
        """``result`` is the call's own, which shows a random operator's draws."""
        args, kwargs = trees.with_operands((self._call.args, self._call.kwargs), tensors)
        golden = self._call.operator
        if self._spec is not None and (self._from_spec or (self._call.name == "dropout" and kwargs.get("p") != 1)):
            golden = self._spec.golden
            args, kwargs = _accepted_arguments(golden, args, kwargs | ({"result": result} if self._spec.random else {}))
        before = torch.get_rng_state()
        try:
            with _NoCollectives(), torch.autocast("cpu", enabled=False):
                return trees.operands(golden(*args, **kwargs))
        except NoGolden:
            raise
        except (Exception, SystemExit) as error:
            raise NoGolden(f"its golden raised {type(error).__name__}: {error}") from error
        finally:
            self.is_random |= not torch.equal(before, torch.get_rng_state())
            torch.set_rng_state(before)


def _accepted_arguments(
    golden: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Without the arguments that only say how to communicate, which a golden does not take."""
    try:
        parameters = inspect.signature(golden).parameters.values()
    except ValueError:  # a built-in function
        return args, kwargs
    kinds = [each.kind for each in parameters]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        args = args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {each.name: kwargs[each.name] for each in parameters if each.name in kwargs}
    return args, kwargs


class _NoCollectives(TorchFunctionMode):
    """One rank runs the golden, and would wait for ever in a collective."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise NoGolden("it communicates, and has no spec; pass one as specs=[...]")
        return func(*args, **(kwargs or {}))
