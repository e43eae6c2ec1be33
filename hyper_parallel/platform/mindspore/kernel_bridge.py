"""A function of MindSpore tensors and a group's name, as one of torch tensors and a process group.

The tensors share their memory, so that a write to an input, or a result that a later call overwrites, shows in torch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mindspore import Tensor, ops
from mindspore._c_expression import run_backward
from mindspore.common._grad_function import _Function
from mindspore.graph.api import _pynative_executor
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel.platform.mindspore.emulation import Emulator, Unsupported
from hyper_parallel.platform.mindspore.tensors import from_torch, memory_of

#: How MindSpore says that a CPU has no kernel for a primitive, or none for a dtype.
_NO_KERNEL = (
    "unregistered",
    "Create kernelmod for op",
    "Select CPU operator",
    "Unsupported op",
    "only supports Ascend",
)


class Bridged:
    """``backward`` is None to differentiate only a graph that has a node for which someone wrote a backward.

    ``refuse`` makes the exception for a call that fails for want of a card, and so through no fault of its own.
    """

    def __init__(
        self, kernel: Callable[..., Any], emulator: Emulator, backward: bool | None, refuse: Callable[[str], Exception]
    ) -> None:
        self._kernel, self._emulator, self._backward, self._refuse = kernel, emulator, backward, refuse
        self._known = WeakIdKeyDictionary()  # the same tensor again is the same tensor to the kernel too

    def __call__(self, *operands: Any, group: Any, **options: Any) -> Any:
        name, args = self._emulator.groups.name(group), [self._crossed(operand) for operand in operands]
        kwargs = {key: self._crossed(value) for key, value in options.items()}
        leaves = [each for each in (*operands, *options.values()) if getattr(each, "requires_grad", False)]
        wanted = [self._known[each] for each in leaves]
        self._emulator.unrecorded = None
        with self.running():
            result = _recorded(lambda: self._kernel(*args, group=name, **kwargs), wanted)
            outputs = list(result) if isinstance(result, tuple | list) else [result]
            if wanted and all(isinstance(each, Tensor) for each in outputs) and (self._backward or _is_custom(outputs)):
                if self._emulator.unrecorded:
                    raise Unsupported(
                        f"the gradient through {self._emulator.unrecorded} is not emulated; "
                        "call it inside your custom function, or set BACKWARD = False"
                    )
                return _Crossing.apply(self, outputs, wanted, *leaves)
        return [memory_of(each) if isinstance(each, Tensor) else each for each in outputs]

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
            _pynative_executor.sync()  # errors and writes come from a queue
        except Exception as error:
            if isinstance(error, Unsupported) or any(sign in str(error) for sign in _NO_KERNEL):
                raise self._refuse(str(error).strip().splitlines()[0]) from error
            raise

    def _crossed(self, operand: Any) -> Any:
        if isinstance(operand, torch.dtype):
            return from_torch(torch.zeros(1, dtype=operand)).dtype
        if not isinstance(operand, torch.Tensor):
            return operand
        if operand.is_floating_point() and operand.itemsize == 1:
            raise self._refuse(f'tensors of {operand.dtype}; declare FORMATS = ["int8"]')
        if operand not in self._known:
            self._known[operand] = from_torch(operand) if operand.is_contiguous() else _with_strides(operand.detach())
        return self._known[operand]


class _Crossing(torch.autograd.Function):
    """MindSpore's graph of one call, as a node of torch's."""

    @staticmethod
    def forward(
        ctx: Any, bridged: Bridged, outputs: list[Tensor], inputs: list[Tensor], *operands: torch.Tensor
    ) -> Any:
        ctx.call = bridged, outputs, inputs
        ctx.set_materialize_grads(False)
        return tuple(map(memory_of, outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        bridged, outputs, inputs = ctx.call
        pairs = [(y, from_torch(of_y)) for y, of_y in zip(outputs, gradients) if of_y is not None and y._requires_grad]
        found = [None] * len(inputs)
        with bridged.running():
            if pairs:  # the graph is kept for a second backward
                found = run_backward(*zip(*pairs), True, False, tuple(inputs), True, accumulate_grad=False)
        return None, None, None, *[None if each is None else memory_of(each).clone() for each in found]


def _recorded(function: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
    """``mindspore.vjp`` forgets a graph at the next forward, and the verifier makes several before it goes backward."""
    if not inputs:
        return function()
    _pynative_executor.set_grad_flag(True)
    _pynative_executor.new_graph(function, *inputs)
    result = function()
    _pynative_executor.end_graph(function, result, *inputs)
    _pynative_executor.set_grad_flag(False)
    return result


def _is_custom(outputs: Sequence[Tensor]) -> bool:
    pending, seen = [output._grad_node for output in outputs], []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if isinstance(node, _Function) or node.name() == "CellCustomBackward":
                return True
            seen.append(node)
            pending += [following for following, _ in node.next_functions]
    return False


def _with_strides(operand: torch.Tensor) -> Tensor:
    memory = operand.as_strided((operand.untyped_storage().nbytes() // operand.element_size(),), (1,), 0)
    view = ops.auto_generate.as_strided(
        from_torch(memory), tuple(operand.shape), operand.stride(), operand.storage_offset()
    )
    return view.data
