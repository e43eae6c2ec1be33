"""What runs in a rank's process: load the kernel once, make a trial's calls, and send back what they gave."""

import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward

from .. import sanitizer
from ..errors import UsageError
from ..hosts import devices, mindspore_files
from ..hosts.kernels import built_in_kernel
from ..hosts.user_files import UserFile
from ..ranks.card_shapes import accept_card_shapes
from ..ranks.collective_log import RECORDER, Entry
from ..specs.kernels import KernelSpec
from ..watch import Hazard, watched
from .declared import Declared, read_declarations
from .operands import Operand, same_bits

#: A tensor's dtype and values; for anything that is not a tensor, its type and None.
Value = tuple[str, np.ndarray | None]


class Order(NamedTuple):
    """One rank's part in one call."""

    spec: KernelSpec
    dtype: torch.dtype
    inputs: list[np.ndarray]
    layouts: Sequence[str] = ()
    in_place: Sequence[int] = ()
    delay: float = 0
    with_baseline: bool = False
    gradients: list[np.ndarray] | None = None
    frozen: Sequence[int] = ()
    gradient_layout: str = "contiguous"


@dataclass
class Returned:
    outputs: list[Value] = field(default_factory=list)
    #: The operands that the kernel changed.
    modified: list[str] = field(default_factory=list)
    #: Whether a later call changed what this one returned.
    overwritten: bool = False
    baseline: list[Value] = field(default_factory=list)
    gradients: list[Value] = field(default_factory=list)


@dataclass
class Outcome:
    returned: list[Returned]
    hazards: list[Hazard]
    collectives: list[Entry]
    launches: int
    advice: list[str]


class _Loaded:
    kernel: Callable[..., Any]
    device: str


def set_up(source: Path | None, device: str, seed: int) -> str:
    """Returns this rank's device."""
    if device == "cpu":
        sanitizer.install(seed, source)
    # The bound allows fp32 accumulation and nothing coarser.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return devices.claim(device, dist.get_rank())


def prepare(spec: KernelSpec, source: Path | None, backend: str, device: str, seed: int) -> Declared:
    _Loaded.device = set_up(source, device, seed)
    if source is None:
        try:
            _Loaded.kernel = built_in_kernel(spec.name, backend)
        except ImportError as error:
            raise UsageError(str(error)) from error
        return Declared(backward=True)
    adapt = mindspore_files.adapter_for(source)
    namespace = UserFile(source).namespace
    if not callable(namespace.get("custom_op")):
        raise UsageError(
            f"{source}: a kernel file needs custom_op({', '.join(spec.operands)}, *, group) beside IMPLEMENTS"
        )
    if device == "cpu":
        accept_card_shapes()
    _require_signature(namespace["custom_op"], spec, source)
    declared = read_declarations(namespace, spec, source)
    _Loaded.kernel = adapt(namespace["custom_op"], declared.backward)
    return declared


def _require_signature(kernel: Callable[..., Any], spec: KernelSpec, source: Path) -> None:
    try:
        inspect.signature(kernel).bind(*spec.operands, group=None)
    except TypeError as error:
        wanted = f"custom_op({', '.join(spec.operands)}, *, group)"
        raise UsageError(f"{source}: custom_op cannot be called as {wanted}: {error}") from None
    except ValueError:  # a compiled function may have no signature to read
        pass


def make_calls(groups: tuple[tuple[int, ...], ...], orders: Sequence[Order], unfused: bool) -> Outcome:
    """With ``unfused``, the baseline stands in for the kernel."""
    group = own_group(groups)
    calls: list[_Call] = []
    with watched(_Loaded.device) as hazards:
        for number, order in enumerate(orders):
            call = _Call(order, calls[-1] if calls else None)
            time.sleep(order.delay)
            RECORDER.begin(number)
            call.forward(order.spec.unfused if unfused else _Loaded.kernel, group)
            calls.append(call)
        for number, call in enumerate(calls, len(calls)):
            RECORDER.begin(number)
            call.backward()
        RECORDER.pause()
    with sanitizer.unobserved():
        returned = [call.result(group) for call in calls]
    return Outcome(returned, hazards, RECORDER.entries, sanitizer.launches(), sanitizer.advice())


def has_backward(groups: tuple[tuple[int, ...], ...], order: Order) -> bool:
    """Whether the kernel's graph has a node that someone wrote a backward for.

    torch's own nodes alone mean a forward-only kernel: they know nothing of its communication.
    """
    with watched(_Loaded.device):
        call = _Call(order, None)
        call.forward(_Loaded.kernel, own_group(groups))
    return has_own_backward(call.outputs)


def has_own_backward(outputs: Sequence[Any]) -> bool:
    pending = [getattr(output, "grad_fn", None) for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if isinstance(node, BackwardCFunction) or node.name().startswith("torch::autograd::CppNode"):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


class _Call:
    def __init__(self, order: Order, before: "_Call | None") -> None:
        self._order = order
        self.operands: list[Operand] = []
        for place, array in enumerate(order.inputs):
            values = _tensor(array, order.dtype)
            if before is not None and place in order.in_place:
                self.operands.append(before.operands[place].updated(values))
            else:
                self.operands.append(Operand(values, order.layouts[place] if order.layouts else "contiguous"))
                self.operands[-1].tensor.requires_grad_(order.gradients is not None and place not in order.frozen)
        if before is not None and order.gradients is None:
            before.operands = []  # so that the next inputs may come to lie at their addresses

    def forward(self, kernel: Callable[..., Any], group: Any) -> None:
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

    def backward(self) -> None:
        if self._order.gradients is None:
            return
        pairs = [
            (output, Operand(_tensor(array, self._order.dtype), self._order.gradient_layout).tensor)
            for output, array in zip(self.outputs, self._order.gradients)
            if isinstance(output, Tensor) and output.requires_grad
        ]
        if pairs and all(output.shape == gradient.shape for output, gradient in pairs):
            kept = [gradient.clone() for _, gradient in pairs]
            # torch.autograd.backward would first import sympy, which takes each rank a second.
            _engine_run_backward(*zip(*pairs), False, False, (), allow_unreachable=True, accumulate_grad=True)
            if not all(same_bits(copy, gradient) for copy, (_, gradient) in zip(kept, pairs)):
                self._modified.append("the incoming gradient")
            self._modified += [name for name in self._changed_operands() if name not in self._modified]

    def result(self, group: Any) -> Returned:
        order = self._order
        overwritten = not all(same_bits(output, copy) for output, copy in self._own)
        returned = Returned([_value(each) for each in self._copies], self._modified, overwritten)
        if order.with_baseline:
            inputs = [_tensor(array, order.dtype) for array in order.inputs]
            returned.baseline = [_value(each) for each in order.spec.unfused(*inputs, group=group)]
        if order.gradients is not None:
            returned.gradients = [_value(operand.tensor.grad) for operand in self.operands]
        return returned

    def _changed_operands(self) -> list[str]:
        return [name for name, operand in zip(self._order.spec.operands, self.operands) if operand.changed()]


def _tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).to(_Loaded.device, dtype, copy=True)


def _value(value: Any) -> Value:
    if not isinstance(value, Tensor):
        return type(value).__name__, None
    if value.is_complex() or value.device.type != torch.device(_Loaded.device).type:
        return f"{value.dtype} on {value.device}", None
    return str(value.dtype), value.detach().cpu().float().numpy()


@cache
def own_group(groups: tuple[tuple[int, ...], ...]) -> Any:
    """Every rank makes every group, its own or not."""
    if groups == (tuple(range(dist.get_world_size())),):
        return dist.group.WORLD
    with sanitizer.unobserved():
        made = {members: dist.new_group(list(members)) for members in groups}
    return next((group for members, group in made.items() if dist.get_rank() in members), None)
