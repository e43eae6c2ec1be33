"""What runs in a rank's process: load a kernel, make a case's calls, and send back what they gave."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import sanitizer
from ...errors import UsageError, one_line
from ...hosts.kernels import built_in_kernel
from ...hosts.mindspore_files import framework_of
from ...hosts.user_files import UserFile
from ...ranks.card_shapes import accept_card_shapes
from ...specs.family import FamilySpec
from ...specs.kernels import KERNEL_SPECS
from ...watch import Hazard, watched
from ..declared import Declared, read_declarations
from ..on_rank import has_own_backward, own_group, set_up
from ..operands import Operand
from .cases import Abilities
from .formats import FORMATS, SCALES

_OPTIONAL = ("bias", "epsilon", "block_size", "quantise")


class ForwardOnly(Exception):
    """The kernel takes no inputs that require grad, and never said that it does."""


class Packed(NamedTuple):
    """A tensor between processes. torch's own pickling is slow, and knows few of the quantised types."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytes

    @staticmethod
    def of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        flat = _copyable(value.detach()).cpu().flatten().clone(memory_format=torch.contiguous_format)
        return Packed(value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"")

    def tensor(self) -> Tensor:
        if not self.content:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(bytearray(self.content), dtype=torch.uint8).clone().view(self.dtype).view(self.shape)


class Order(NamedTuple):
    """One rank's part in one call."""

    arguments: dict[str, Any]
    seeds: Sequence[Packed] | None
    delay: float
    transposed: bool


@dataclass
class Returned:
    #: For anything that is not a tensor, its type's name.
    outputs: list[Packed | str]
    modified: list[str]
    overwritten: bool = False
    #: None if the kernel has no backward of its own.
    gradients: dict[str, Packed | None] | None = None


@dataclass
class Outcome:
    returned: list[Returned] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    launches: int = 0


class _Loaded:
    spec: FamilySpec
    kernel: Callable[..., Any]
    device: str
    demands_backward: bool


def prepare(spec: FamilySpec, source: Path | None, backend: str, device: str, seed: int) -> Abilities:
    _Loaded.spec, _Loaded.device = spec, set_up(source, device, seed)
    if source is None:
        try:
            _Loaded.kernel = built_in_kernel(spec.name, backend)
        except ImportError as error:
            raise UsageError(str(error)) from error
        abilities = Abilities(Declared(backward=True), _OPTIONAL)
    else:
        abilities = _load(spec, source)
        if device == "cpu":
            accept_card_shapes()
    _Loaded.demands_backward = bool(abilities.declared.backward)
    return abilities


def _load(spec: FamilySpec, source: Path) -> Abilities:
    if framework_of(source) == "mindspore":
        raise UsageError(f"{source} is written in MindSpore, and a kernel file for {spec.name} must be in torch")
    namespace, required = UserFile(source).namespace, ("group", *spec.keywords)
    kernel = namespace.get("custom_op")
    if not callable(kernel) or not _takes(kernel, spec, required):
        wanted = f"custom_op({', '.join(spec.operands)}, *, {', '.join(required)})"
        raise UsageError(f"{source}: a kernel file for {spec.name} needs {wanted}, with defaults for any other keyword")
    _Loaded.kernel = kernel
    return Abilities(
        read_declarations(namespace, KERNEL_SPECS[0], source),
        [name for name in _OPTIONAL if _takes(kernel, spec, (*required, name))],
        _some_of(tuple(FORMATS), "FORMATS", namespace, source),
        _some_of(SCALES, "SCALES", namespace, source),
    )


def _takes(kernel: Callable[..., Any], spec: FamilySpec, keywords: Sequence[str]) -> bool:
    try:
        inspect.signature(kernel).bind(*spec.operands, **dict.fromkeys(keywords))
    except TypeError:
        return False
    except ValueError:  # a compiled function may have no signature to read
        pass
    return True


def _some_of(known: tuple[str, ...], name: str, namespace: Mapping[str, Any], source: Path) -> tuple[str, ...]:
    given = namespace.get(name, known) if _Loaded.spec.quantised else known
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple | set) or not listed or not all(each in known for each in listed):
        raise UsageError(f"{source}: {name} must list some of {', '.join(known)}, not {given!r}")
    return tuple(each for each in known if each in listed)


def make_calls(groups: tuple[tuple[int, ...], ...], orders: Sequence[Order]) -> Outcome:
    group, outcome = own_group(groups), Outcome()
    # torch cannot fill new FP4 memory, and would fail a right kernel that makes some.
    dtypes = [getattr(value, "dtype", None) for order in orders for value in order.arguments.values()]
    torch._C._set_deterministic_fill_uninitialized_memory(torch.float4_e2m1fn_x2 not in dtypes)
    with watched(_Loaded.device) as outcome.hazards:
        made = [_call(order, group) for order in orders]
    with sanitizer.unobserved():
        for returned, outputs in made:
            returned.overwritten = list(map(_value, outputs)) != returned.outputs and not returned.modified
            outcome.returned.append(returned)
    outcome.launches = sanitizer.launches()
    return outcome


def _call(order: Order, group: Any) -> tuple[Returned, list[Any]]:
    arguments, operands = dict(order.arguments), {}
    for name, value in order.arguments.items():
        if isinstance(value, Packed):
            layout = "transposed" if order.transposed and len(value.shape) > 1 else "contiguous"
            operands[name] = Operand(_copyable(value.tensor()).to(_Loaded.device), layout)
            arguments[name] = operands[name].tensor.view(value.dtype)
            arguments[name].requires_grad_(order.seeds is not None and value.dtype.is_floating_point)
    leaves = {name: arguments[name] for name in operands if arguments[name].requires_grad}
    lists = {name: list(value) for name, value in arguments.items() if isinstance(value, list)}
    arguments.update(lists)
    if "experts" in arguments:
        arguments["experts"] = _experts(arguments["experts"])
    positional = [arguments.pop(name) for name in _Loaded.spec.operands]
    time.sleep(order.delay)
    try:
        result = _Loaded.kernel(*positional, group=group, **arguments)
    except Exception as error:
        if order.seeds is None or _Loaded.demands_backward:
            raise
        raise ForwardOnly(one_line(error)) from error

    # What follows a dispatch's scales is opaque.
    outputs = list(result[: 3 if "quantise" in arguments else 2]) if isinstance(result, tuple | list) else [result]
    returned = Returned([_value(sanitizer.read_result(x) if isinstance(x, Tensor) else x) for x in outputs], [])
    if order.seeds is not None and (_Loaded.demands_backward or has_own_backward(outputs)):
        returned.gradients = _backward(outputs, order.seeds, leaves)
    returned.modified += [name for name, operand in operands.items() if operand.changed()]
    returned.modified += [name for name, value in lists.items() if value != order.arguments[name]]
    return returned, outputs


def _backward(outputs: list[Any], seeds: Sequence[Packed], leaves: dict[str, Tensor]) -> dict[str, Any] | None:
    pairs = [
        (output, seed.tensor().to(_Loaded.device))
        for output, seed in zip(outputs, seeds)
        if isinstance(output, Tensor) and output.requires_grad and output.shape == seed.shape
    ]
    try:
        if pairs:
            torch.autograd.backward([output for output, _ in pairs], [seed for _, seed in pairs])
    except NotImplementedError:
        if _Loaded.demands_backward:
            raise
        return None
    return {name: Packed.of(leaf.grad) for name, leaf in leaves.items()}


def _experts(gains: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    def experts(rows: Tensor, counts: Tensor) -> Tensor:
        owners = torch.arange(len(gains), device=gains.device).repeat_interleave(counts.to(gains.device))
        # The padding comes back as NaN, which a combine that reads it cannot hide.
        return torch.cat([rows[: len(owners)] * gains[owners], torch.full_like(rows[len(owners) :], torch.nan)])

    return experts


def _value(value: Any) -> Packed | str:
    return Packed.of(value) if isinstance(value, Tensor) else type(value).__name__


def _copyable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
