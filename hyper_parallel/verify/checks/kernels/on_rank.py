"""What runs in a rank's process: load the kernel once, make a trial's calls, and send back what they gave."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from math import nan
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ....torch_versions import FP4, fill_new_memory, run_backward
from ... import sanitizer
from ...hosts import devices, mindspore_files
from ...hosts.chips import is_for_inference, limit_behind
from ...hosts.kernels import built_in_kernel
from ...loading.rule_files import UserFile
from ...numerics.comparison import same_bits
from ...numerics.memory import InputBuffer
from ...ranks.card_shapes import accept_card_shapes
from ...ranks.collective_log import RECORDER
from ...results.errors import UsageError
from ...sanitizer.watch import watched
from ...specs import Fusion, OpSpec, kernel_specs
from ...specs.collectives import as_bytes
from ...specs.fusion import Role
from . import code
from .calls import fusion_of
from .declared import Declared, of_built_in, read_declarations
from .messages import Packed, Request, Response, Returned, Value
from .refusals import BACKWARD, FORWARD, LOAD, SECOND_BACKWARD, refusable, set_source

Groups = tuple[tuple[int, ...], ...]

_SPECS = {spec.name: spec for spec in kernel_specs()}


class _Loaded:
    kernel: Callable[..., Any]
    device: str
    declares_backward: bool
    #: The dtypes in which the kernel has shown a backward of its own.
    with_backward: set[torch.dtype]


def load(operator: str, source: Path | None, backend: str, device: str, seed: int, is_ordinary: bool) -> Declared:
    """A file that raises as it loads is bad input. But one that has loaded on ordinary ranks has crashed or refused."""
    set_source(source)
    if device == "cpu":
        sanitizer.install(seed, source)
        # On some CPUs, oneDNN's bf16 matmul turns an infinity at the end of an odd k into NaN. No kernel is at fault.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    # The bound allows fp32 accumulation and nothing coarser.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    is_deterministic = devices.sum_deterministically(device)
    _Loaded.device = devices.claim(device, devices.local_rank())
    try:
        _Loaded.kernel, declared = _kernel_of(_SPECS[operator], source, backend)
    except UsageError as error:
        if is_ordinary or error.__cause__ is None:
            raise
        cause = error.__cause__
    else:
        if device == "cpu" and source is not None:
            accept_card_shapes()
        declared.deterministic &= is_deterministic
        _Loaded.declares_backward, _Loaded.with_backward = bool(declared.backward), set()
        return declared
    raise cause


def _kernel_of(spec: OpSpec, source: Path | None, backend: str) -> tuple[Callable[..., Any], Declared]:
    if source is None:
        declared = of_built_in(spec)
        if backend == "torch_npu" and is_for_inference(spec.name):
            declared.backward, declared.limits = False, "outside the vendor's limits"
        return with_experts(load_built_in(spec.name, backend), fusion_of(spec)), declared
    adapt = mindspore_files.adapter_for(source)
    with refusable(LOAD, dist.group.WORLD):
        namespace = UserFile(source).namespace
    declared = read_declarations(namespace, spec, source)
    code.trace(namespace["custom_op"], source, declared)
    return adapt(with_experts(namespace["custom_op"], fusion_of(spec)), declared.backward), declared


def load_built_in(name: str, backend: str) -> Callable[..., Any]:
    try:
        return built_in_kernel(name, backend)
    except ImportError as error:
        raise UsageError(str(error)) from error


def with_experts(kernel: Callable[..., Any], fusion: Fusion) -> Callable[..., Any]:
    """The same kernel, but it takes the experts' gains in place of the function that applies them."""

    def call(*operands: Any, **options: Any) -> Any:
        roles = (each.role for each in fusion.operands)
        return kernel(
            *(partial(_experts, own) if role is Role.EXPERTS else own for own, role in zip(operands, roles)), **options
        )

    return call if fusion.with_role(Role.EXPERTS) else kernel


def _experts(gains: Any, rows: Any, counts: Any) -> Any:
    """For torch's tensors or MindSpore's. The padding comes back as NaN, which a combine that reads it cannot hide."""
    start, parts = 0, []
    for expert, count in enumerate(counts.tolist()):
        parts.append((rows[start : (start := start + count)].float() * gains[expert].float()).to(rows.dtype))
    parts.append((rows.new_zeros((len(rows) - start, rows.shape[1])).float() + nan).to(rows.dtype))
    return torch.cat(parts) if isinstance(rows, Tensor) else mindspore_files.concatenate(parts)


def make_calls(groups: Groups, requests: Sequence[Request]) -> Response:
    group = _own_group(groups)
    # torch cannot fill new FP4 memory, and would fail a right kernel that makes some.
    dtypes = [getattr(value, "dtype", "") for request in requests for value in request.arguments.values()]
    fill_new_memory(FP4 not in dtypes)
    calls: list[_Call] = []
    forwarded: list[_Call] = []

    def go_backward() -> None:
        grad_outputs = requests[0].grad_outputs if requests else None
        if grad_outputs and _owes_gradients([each for call in calls for each in call.outputs], grad_outputs[0].dtype):
            for call in forwarded:
                RECORDER.begin(len(requests) + calls.index(call))
                call.backward(group, len(requests) + calls.index(call))
        forwarded.clear()

    RECORDER.waits_at_once, RECORDER.left_running = bool(requests and requests[0].manner.waits_at_once), []
    with watched(_Loaded.device) as hazards:
        for number, request in enumerate(requests):
            if request.manner.in_place:  # as a training step ends before the optimizer's begins
                go_backward()
            calls.append(_Call(request, calls[-1] if calls else None))
            time.sleep(request.manner.delays.get(request.place, 0))
            RECORDER.begin(number)
            try:
                calls[-1].forward(group, number)
            except ValueError as error:
                if (outside := limit_behind(error)) is None:
                    raise
                RECORDER.pause()
                return Response([], [], RECORDER.entries, 0, [], set(), [], 0, outside)
            forwarded.append(calls[-1])
        go_backward()
        RECORDER.pause()
    with sanitizer.unobserved():
        returned = [call.result(group) for call in calls]
    seen = sanitizer.launches(), sanitizer.advice(), code.RAN, RECORDER.left_running
    return Response(returned, hazards, RECORDER.entries, *seen, sum(call.seconds for call in calls))


class _Call:
    def __init__(self, request: Request, before: "_Call | None") -> None:
        self._request, self._fusion, manner = request, fusion_of(_SPECS[request.operator]), request.manner
        self._arguments = {name: list(own) if type(own) is list else own for name, own in request.arguments.items()}
        self._buffers: dict[str, InputBuffer] = {}
        self._gradients: dict[str, Value] | None = None
        self.seconds = 0.0
        layouts = {} if manner.alternates and request.place % 2 else manner.layouts
        for name, packed in ((name, own) for name, own in request.arguments.items() if isinstance(own, Packed)):
            values = as_bytes(packed.tensor(_Loaded.device))
            if manner.in_place and before and before._buffers[name].tensor.shape == values.shape:
                self._buffers[name] = before._buffers[name].updated(values)
                self._arguments[name] = before._arguments[name]
                continue
            tensor = self._buffers.setdefault(name, InputBuffer(values, layouts.get(name, "contiguous"))).tensor
            self._arguments[name] = tensor.view(packed.dtype) if tensor.itemsize == 1 else tensor
            if request.grad_outputs and packed.dtype.is_floating_point and name not in manner.frozen:
                tensor.requires_grad_()
        if before and not request.grad_outputs:  # so that the next inputs may come to lie at their addresses
            before._buffers, before._arguments = {}, {}

    def forward(self, group: Any, number: int) -> None:
        options = dict(self._arguments)
        with refusable(FORWARD, group, number), self._timed():
            if self._request.manner.only_baseline:
                result = self._fusion.unfused(options, group)
            else:
                result = _Loaded.kernel(
                    *[options.pop(name) for name in self._fusion.positional], group=group, **options
                )
        self.outputs = list(result[: self._request.outputs]) if isinstance(result, tuple | list) else [result]
        self._copies = [sanitizer.read_result(each) if isinstance(each, Tensor) else each for each in self.outputs]
        self._modified = self._changed_operands()
        # An output that is a view of an input changes with it, and rightly.
        self._own = [
            (output, copy)
            for output, copy in zip(self.outputs, self._copies)
            if isinstance(output, Tensor) and not any(buffer.holds(output) for buffer in self._buffers.values())
        ]

    def backward(self, group: Any, number: int) -> None:
        manner = self._request.manner
        leaves = {name: own.tensor for name, own in self._buffers.items() if own.tensor.requires_grad}
        pairs = [
            (output, InputBuffer(packed.tensor(_Loaded.device).to(output.dtype), manner.gradient_layout))
            for output, packed in zip(self.outputs, self._request.grad_outputs or ())
            if isinstance(output, Tensor) and output.requires_grad and output.shape == packed.shape
        ]
        ends = tuple(output for output, _ in pairs), tuple(gradient.tensor for _, gradient in pairs)
        steps = [BACKWARD, SECOND_BACKWARD][: 1 + manner.twice] if pairs else []
        for step in steps:
            for leaf in leaves.values():
                leaf.grad = None
            with refusable(step, group, number), self._timed():
                # torch.autograd.backward would first have each rank import sympy.
                run_backward(*ends, step != steps[-1], False, (), allow_unreachable=True, accumulate_grad=True)
        self._gradients = {name: _value(leaf.grad) for name, leaf in leaves.items()}
        spoiled = ["the incoming gradient"] * any(gradient.changed() for _, gradient in pairs)
        self._modified = list(dict.fromkeys([*self._modified, *spoiled, *self._changed_operands()]))

    def result(self, group: Any) -> Returned:
        overwritten = not all(same_bits(output, copy) for output, copy in self._own)
        returned = Returned(list(map(_value, self._copies)), self._modified, overwritten, gradients=self._gradients)
        if self._request.manner.with_baseline:
            given = self._request.arguments.items()
            own = {name: each.tensor(_Loaded.device) if isinstance(each, Packed) else each for name, each in given}
            returned.baseline = list(map(Packed.of, self._fusion.unfused(own, group)))
        return returned

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds += time.thread_time() - began

    def _changed_operands(self) -> list[str]:
        lists = [name for name, own in self._request.arguments.items() if type(own) is list]
        return [
            *(name for name, buffer in self._buffers.items() if buffer.changed()),
            *(name for name in lists if self._arguments[name] != self._request.arguments[name]),
        ]


def _value(result: Any) -> Value:
    if not isinstance(result, Tensor):
        return "missing" if result is None else type(result).__name__
    if result.is_complex() or result.device.type != torch.device(_Loaded.device).type:
        return f"{result.dtype} on {result.device}"
    return Packed.of(result)


@cache
def _own_group(groups: Groups) -> Any:
    """Every rank makes every group, its own or not."""
    if groups == (tuple(range(dist.get_world_size())),):
        return dist.group.WORLD
    with sanitizer.unobserved():
        made = {members: dist.new_group(list(members)) for members in groups}
    return next((group for members, group in made.items() if dist.get_rank() in members), None)


def _owes_gradients(outputs: Sequence[Any], dtype: torch.dtype) -> bool:
    """Of all a trial's calls. A kernel that has a backward for some calls owes it for all."""
    if _Loaded.declares_backward or _has_own_backward(outputs):
        _Loaded.with_backward.add(dtype)
    return dtype in _Loaded.with_backward


def _has_own_backward(outputs: Sequence[Any]) -> bool:
    """Whether the graph has a node that someone wrote a backward for.

    torch's own nodes alone mean a forward-only kernel: they know nothing of its communication.
    """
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
