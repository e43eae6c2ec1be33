"""What runs in a rank's process: load a kernel, make a case's calls, and send back what they gave."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import sanitizer
from ....ranks.card_shapes import accept_card_shapes
from ....ranks.collective_log import RECORDER
from ....results.errors import UsageError
from ....sanitizer.watch import watched
from ....specs.family import FamilySpec
from ....specs.kernels import KERNEL_SPECS
from ..declared import read_declarations
from ..messages import Outcome, Packed, Returned, copyable, value_of
from ..on_rank import (
    load_built_in,
    namespace_of,
    outcome_of,
    owes_gradients,
    own_group,
    run_backward,
    set_up,
    signature_error,
)
from ..operands import Operand
from ..refusals import FORWARD, refusable
from .cases import Abilities
from .formats import FORMATS, SCALES

_OPTIONAL = ("bias", "epsilon", "block_size", "quantise")
#: A weight stays one tensor through a case's calls, and gets its new values in place, as from an optimizer.
_Weights = dict[tuple[Any, ...], tuple[Operand, Tensor]]


class Order(NamedTuple):
    """One rank's part in one call."""

    arguments: dict[str, Any]
    seeds: Sequence[Packed] | None
    delay: float
    layout: str
    frozen: Sequence[str]
    twice: bool


class _Loaded:
    spec: FamilySpec
    kernel: Callable[..., Any]
    device: str


def prepare(spec: FamilySpec, source: Path | None, backend: str, device: str, seed: int) -> Abilities:
    _Loaded.spec, _Loaded.device = spec, set_up(source, device, seed)
    if source is None:
        _Loaded.kernel = load_built_in(spec.name, backend)
        abilities = Abilities(backward=True, keywords=_OPTIONAL)
    else:
        abilities = _load(spec, source)
        if device == "cpu":
            accept_card_shapes()
    return abilities


def _load(spec: FamilySpec, source: Path) -> Abilities:
    namespace, required = namespace_of(source), ("group", *spec.keywords)
    kernel = namespace.get("custom_op")
    if not callable(kernel) or signature_error(kernel, spec.operands, required):
        wanted = f"custom_op({', '.join(spec.operands)}, *, {', '.join(required)})"
        raise UsageError(f"{source}: a kernel file for {spec.name} needs {wanted}, with defaults for any other keyword")
    _Loaded.kernel = kernel
    return Abilities(
        **vars(read_declarations(namespace, KERNEL_SPECS[0], source)),
        keywords=[name for name in _OPTIONAL if not signature_error(kernel, spec.operands, (*required, name))],
        formats=_some_of(tuple(FORMATS), "FORMATS", namespace, source),
        scales=_some_of(SCALES, "SCALES", namespace, source),
    )


def _some_of(known: tuple[str, ...], name: str, namespace: Mapping[str, Any], source: Path) -> tuple[str, ...]:
    given = namespace.get(name, known) if _Loaded.spec.quantised else known
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple | set) or not listed or not all(each in known for each in listed):
        raise UsageError(f"{source}: {name} must list some of {', '.join(known)}, not {given!r}")
    return tuple(each for each in known if each in listed)


def make_calls(groups: tuple[tuple[int, ...], ...], orders: Sequence[Order]) -> Outcome:
    group = own_group(groups)
    # torch cannot fill new FP4 memory, and would fail a right kernel that makes some.
    dtypes = [getattr(value, "dtype", None) for order in orders for value in order.arguments.values()]
    torch._C._set_deterministic_fill_uninitialized_memory(torch.float4_e2m1fn_x2 not in dtypes)
    with watched(_Loaded.device) as hazards:
        weights: _Weights = {}
        calls = [_Call(order, group, weights, number) for number, order in enumerate(orders)]
        seeds, outputs = orders[0].seeds if orders else None, [output for call in calls for output in call.outputs]
        if seeds is not None and owes_gradients(outputs, seeds[0].dtype):
            for number, call in enumerate(calls, len(calls)):  # as in a model, what a forward saves outlives the next
                call.backward(group, number)
        RECORDER.pause()
    with sanitizer.unobserved():
        return outcome_of([call.result() for call in calls], hazards)


class _Call:
    """Making one runs its forward."""

    def __init__(self, order: Order, group: Any, weights: _Weights, number: int) -> None:
        self._order, self._arguments = order, dict(order.arguments)
        self._operands: dict[str, Operand] = {}
        for name, value in order.arguments.items():
            if isinstance(value, Packed):
                self._operands[name], self._arguments[name] = self._laid_out(name, value, weights)
            elif isinstance(value, list):
                self._arguments[name] = list(value)
        self.outputs = self._forward(dict(self._arguments), group, number)
        copies = [sanitizer.read_result(each) if isinstance(each, Tensor) else each for each in self.outputs]
        self._returned = Returned(list(map(value_of, copies)), self._changed())
        if order.seeds is None:  # so that the next inputs may come to lie at their addresses
            self._operands, self._arguments = {}, {}

    def _laid_out(self, name: str, value: Packed, weights: _Weights) -> tuple[Operand, Tensor]:
        order, values = self._order, copyable(value.tensor(_Loaded.device))
        key = (name, value.dtype, value.shape, order.layout)
        if key in weights:
            weights[key][0].updated(values)
            return weights[key]
        operand = Operand(values, order.layout)
        tensor = operand.tensor.view(value.dtype)
        if order.seeds is not None:
            tensor.requires_grad_(value.dtype.is_floating_point and name not in order.frozen)
        elif name in ("x2", "weight"):
            weights[key] = operand, tensor
        return operand, tensor

    def _forward(self, arguments: dict[str, Any], group: Any, number: int) -> list[Any]:
        if "experts" in arguments:
            arguments["experts"] = _experts(arguments["experts"])
        positional = [arguments.pop(name) for name in _Loaded.spec.operands]
        time.sleep(self._order.delay)
        RECORDER.begin(number)
        with refusable(FORWARD, group, number):
            result = _Loaded.kernel(*positional, group=group, **arguments)
        # What follows a dispatch's scales is opaque.
        return list(result[: 3 if "quantise" in arguments else 2]) if isinstance(result, tuple | list) else [result]

    def backward(self, group: Any, number: int) -> None:
        order = self._order
        assert order.seeds is not None
        RECORDER.begin(number)
        leaves = {name: self._arguments[name] for name in self._operands if self._arguments[name].requires_grad}
        seeds = [Operand(seed.tensor(_Loaded.device), order.layout) for seed in order.seeds]
        pairs = [
            (output, seed.tensor)
            for output, seed in zip(self.outputs, seeds)
            if isinstance(output, Tensor) and output.requires_grad and output.shape == seed.tensor.shape
        ]
        if pairs:
            run_backward(pairs, leaves.values(), order.twice, group, number)
        self._returned.gradients = {name: value_of(leaf.grad) for name, leaf in leaves.items()}
        self._returned.modified = self._changed() + ["the incoming gradient"] * any(each.changed() for each in seeds)

    def result(self) -> Returned:
        returned = self._returned
        returned.overwritten = list(map(value_of, self.outputs)) != returned.outputs and not returned.modified
        return returned

    def _changed(self) -> list[str]:
        lists = {name: value for name, value in self._order.arguments.items() if isinstance(value, list)}
        return [
            *(name for name, operand in self._operands.items() if operand.changed()),
            *(name for name, value in lists.items() if value != self._arguments[name]),
        ]


def _experts(gains: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    def experts(rows: Tensor, counts: Tensor) -> Tensor:
        owners = torch.arange(len(gains), device=gains.device).repeat_interleave(counts.to(gains.device))
        # The padding comes back as NaN, which a combine that reads it cannot hide.
        return torch.cat([rows[: len(owners)] * gains[owners], torch.full_like(rows[len(owners) :], torch.nan)])

    return experts
