"""What runs in a rank's process: load the kernel once, make a trial's calls, and send back what they gave."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import sanitizer
from ....hosts import mindspore_files
from ....ranks.card_shapes import accept_card_shapes
from ....ranks.collective_log import RECORDER
from ....results.errors import UsageError
from ....sanitizer.watch import watched
from ....specs.kernels import KernelSpec
from ..declared import Declared, read_declarations
from ..messages import Outcome, Packed, Returned, Value, value_of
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
from ..operands import Operand, same_bits
from ..refusals import FORWARD, refusable

Groups = tuple[tuple[int, ...], ...]


class Order(NamedTuple):
    """One rank's part in one call."""

    spec: KernelSpec
    inputs: list[Packed]
    layouts: Sequence[str]
    in_place: Sequence[int]
    delay: float
    with_baseline: bool
    gradients: list[Packed] | None
    frozen: Sequence[int]
    gradient_layout: str
    twice: bool


class _Loaded:
    kernel: Callable[..., Any]
    device: str


def prepare(spec: KernelSpec, source: Path | None, backend: str, device: str, seed: int) -> Declared:
    _Loaded.device = set_up(source, device, seed)
    if source is None:
        _Loaded.kernel = load_built_in(spec.name, backend)
        return Declared(backward=True)
    adapt = mindspore_files.adapter_for(source)
    namespace = namespace_of(source)
    wanted = f"custom_op({', '.join(spec.operands)}, *, group)"
    if not callable(namespace.get("custom_op")):
        raise UsageError(f"{source}: a kernel file needs {wanted} beside IMPLEMENTS")
    if error := signature_error(namespace["custom_op"], list(spec.operands), ["group"]):
        raise UsageError(f"{source}: custom_op cannot be called as {wanted}: {error}")
    if device == "cpu":
        accept_card_shapes()
    declared = read_declarations(namespace, spec, source)
    _Loaded.kernel = adapt(namespace["custom_op"], declared.backward)
    return declared


def make_unfused_calls(groups: Groups, orders: Sequence[Order]) -> Outcome:
    """The baseline stands in for the kernel."""
    return make_calls(groups, orders, unfused=True)


def make_calls(groups: Groups, orders: Sequence[Order], unfused: bool = False) -> Outcome:
    group = own_group(groups)
    calls: list[_Call] = []
    with watched(_Loaded.device) as hazards:
        for number, order in enumerate(orders):
            call = _Call(order, calls[-1] if calls else None)
            time.sleep(order.delay)
            RECORDER.begin(number)
            call.forward(order.spec.unfused if unfused else _Loaded.kernel, group, number)
            calls.append(call)
        outputs = [output for call in calls for output in call.outputs]
        if orders and orders[0].gradients is not None and owes_gradients(outputs, orders[0].inputs[0].dtype):
            for number, call in enumerate(calls, len(calls)):
                RECORDER.begin(number)
                call.backward(group, number)
        RECORDER.pause()
    with sanitizer.unobserved():
        returned = [call.result(group) for call in calls]
    return outcome_of(returned, hazards)


class _Call:
    def __init__(self, order: Order, before: "_Call | None") -> None:
        self._order, self._went_backward = order, False
        self.operands: list[Operand] = []
        for place, values in enumerate(map(_tensor, order.inputs)):
            if before is not None and place in order.in_place:
                self.operands.append(before.operands[place].updated(values))
            else:
                self.operands.append(Operand(values, order.layouts[place] if order.layouts else "contiguous"))
                self.operands[-1].tensor.requires_grad_(order.gradients is not None and place not in order.frozen)
        if before is not None and order.gradients is None:
            before.operands = []  # so that the next inputs may come to lie at their addresses

    def forward(self, kernel: Callable[..., Any], group: Any, number: int) -> None:
        with refusable(FORWARD, group, number):
            result = kernel(*(operand.tensor for operand in self.operands), group=group)
        self.outputs = list(result) if isinstance(result, tuple | list) else [result]
        if len(self.outputs) == 2 and self._order.spec.matmul == "after":  # as the vendor's, without gather_output
            gathered = self.outputs[1]
            if gathered is None or (isinstance(gathered, Tensor) and not gathered.numel()):
                self.outputs.pop()
        self._copies = [sanitizer.read_result(each) if isinstance(each, Tensor) else each for each in self.outputs]
        self._modified = self._changed_operands()
        # An output that is a view of an input changes with it, and rightly.
        self._own = [
            (output, copy)
            for output, copy in zip(self.outputs, self._copies)
            if isinstance(output, Tensor) and not any(operand.holds(output) for operand in self.operands)
        ]

    def backward(self, group: Any, number: int) -> None:
        assert self._order.gradients is not None
        self._went_backward = True
        pairs = [
            (output, Operand(_tensor(packed), self._order.gradient_layout).tensor)
            for output, packed in zip(self.outputs, self._order.gradients)
            if isinstance(output, Tensor) and output.requires_grad
        ]
        if pairs and all(output.shape == gradient.shape for output, gradient in pairs):
            kept = [gradient.clone() for _, gradient in pairs]
            run_backward(pairs, [operand.tensor for operand in self.operands], self._order.twice, group, number)
            if not all(same_bits(copy, gradient) for copy, (_, gradient) in zip(kept, pairs)):
                self._modified.append("the incoming gradient")
            self._modified += [name for name in self._changed_operands() if name not in self._modified]

    def result(self, group: Any) -> Returned:
        order = self._order
        overwritten = not all(same_bits(output, copy) for output, copy in self._own)
        returned = Returned([_value(each) for each in self._copies], self._modified, overwritten)
        if order.with_baseline:
            returned.baseline = [_value(each) for each in order.spec.unfused(*map(_tensor, order.inputs), group=group)]
        if self._went_backward:
            returned.gradients = {
                name: _value(operand.tensor.grad) for name, operand in zip(order.spec.operands, self.operands)
            }
        return returned

    def _changed_operands(self) -> list[str]:
        return [name for name, operand in zip(self._order.spec.operands, self.operands) if operand.changed()]


def _tensor(packed: Packed) -> Tensor:
    return packed.tensor(_Loaded.device)


def _value(result: Any) -> Value:
    if isinstance(result, Tensor) and (result.is_complex() or result.device.type != torch.device(_Loaded.device).type):
        return f"{result.dtype} on {result.device}"
    return value_of(result)
