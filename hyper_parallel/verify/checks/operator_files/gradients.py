"""The gradients of an operator that has a backward of its own. This happens on a rank.

autograd sees nothing of what passes through a collective or through numpy. For such a golden the true gradient is
measured instead: along random directions, by how far the golden moves when the inputs of all ranks do.
"""

import ast
import math
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ... import sanitizer
from ...files.sources import last_name, parsed_or_empty
from ...numerics import trees
from ...numerics.values import Values
from ...ranks.collective_log import RECORDER
from .declarations import InputBundle
from .judge import fingerprint
from .messages import Gradient

_LIBRARIES = ("torch", "torch_npu", "hyper_parallel")
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
#: The error allowed, as a share of the gradient's size. A half type gets four roundings.
_ALLOWED, _ALLOWED_IN_FP32 = 0.01, 0.001
#: Shares of the input's size. The larger ones are for a golden that computes in a narrow type whatever it is given.
_STEPS = (2**-20, 2**-10, 2**-5)
_DIRECTIONS = 3
#: As a share of the largest gradient's norm.
_CANCELLED = 2**-11


@contextmanager
def noting_own_functions(ran: set[str]) -> Iterator[None]:
    """Adds "forward" or "backward" when that half runs, of a user's ``autograd.Function`` that has both.

    A backward that the user's code gives to ``register_autograd`` counts as a forward that ran.
    """

    def noting(name: str, method: Callable[..., Any]) -> Any:
        @wraps(method)
        def noted(*args: Any, **kwargs: Any) -> Any:
            ran.add(name)
            return method(*args, **kwargs)

        return staticmethod(noted)

    def watch(function: Any) -> None:
        if function.__module__.partition(".")[0] not in _LIBRARIES and function.backward is not base.backward:
            for name in ("forward", "backward"):
                patches.enter_context(mock.patch.object(function, name, noting(name, getattr(function, name))))

    base = torch.autograd.Function
    with ExitStack() as patches:
        for function in _subclasses(base):
            watch(function)
        patches.enter_context(mock.patch.object(base, "__init_subclass__", classmethod(watch)))  # for a late import
        yield
    files = (vars(each).get("__file__") for name, each in list(sys.modules.items()) if _may_be_users(name, each))
    if any(map(_registers_autograd, filter(None, files))):
        ran.add("forward")


def _may_be_users(name: str, module: Any) -> bool:
    return isinstance(module, ModuleType) and name.partition(".")[0] not in _LIBRARIES


@cache
def _registers_autograd(file: str) -> bool:
    if file.startswith(_INSTALLED) or not file.endswith(".py"):
        return False
    return any(last_name(node) == "register_autograd" for node in ast.walk(parsed_or_empty(Path(file))))


def _subclasses(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


class GradientCheck:
    """Every rank makes every step, so each decision rests on what all ranks saw."""

    def __init__(self, inputs: InputBundle, golden: Callable[..., Any], rtol: float | None) -> None:
        self._bundle, self._golden, self._rtol = (tuple(inputs.args), dict(inputs.kwargs)), golden, rtol or 0
        floats = [each for each in trees.leaves(self._bundle) if _is_float(each)]
        marked = [each for each in floats if each.requires_grad]
        self._inputs, self._is_marked = list({id(each): each for each in marked or floats}.values()), bool(marked)
        #: By output: its gradient, and whether all ranks hold the same output.
        self._grad_outputs: dict[str, Tensor] = {}
        self._replicated: set[str] = set()
        self._found: Sequence[Tensor | None] = ()

    def differentiate(self, operator: Callable[..., Any], goldens: Any, every_output: bool) -> int:
        """Run the operator forward and backward. Returns how many of its outputs carry a gradient."""
        leaves = [each.detach().requires_grad_() for each in self._inputs]
        with torch.enable_grad():
            outputs = self._call(operator, leaves)
        expected = {path: each for path, each in trees.named_leaves(goldens).items() if _is_float(each)}
        outputs = {
            path: each
            for path, each in outputs.items()
            if each.requires_grad and path in expected and each.shape == expected[path].shape
        }
        # A backward often ignores the gradient of a later output, such as attention's log-sum-exp.
        paths = list(outputs)[: None if every_output else 1]
        prints = _from_all({path: fingerprint([expected[path]]) for path in paths})
        for number, path in enumerate(paths):
            is_alike = all(own.get(path) == prints[0].get(path) for own in prints)
            self._replicated |= {path} if is_alike else set()
            self._grad_outputs[path] = _random(outputs[path], number, is_alike).to(outputs[path].dtype)
        self._found = self._gradients(outputs, leaves) if paths else [None] * len(leaves)
        return len(outputs)

    def judge(self) -> list[Gradient]:
        """One for each input. All ranks return the same."""
        if len(set(_from_all(len(self._inputs)))) > 1:
            return [Gradient("the inputs", "unknown", "the ranks have different numbers of inputs")]
        traced = self._traced()
        norms = [_rms(each) * each.numel() ** 0.5 for each in self._found if each is not None]
        largest = max(_from_all(max(norms, default=0.0)))
        return [self._judge(place, traced, largest) for place in range(len(self._inputs))]

    def _judge(self, place: int, traced: Sequence[Tensor | None] | None, largest: float) -> Gradient:
        tensor, found = self._inputs[place], self._found[place]
        named = [pair for part in self._bundle for pair in trees.named_leaves(part, "input").items()]
        name = next((path for path, each in named if each is tensor), f"input {place}")
        if all(_from_all(found is None)) and not (self._is_marked and any(_from_all(bool(self._grad_outputs)))):
            return Gradient(name, "absent")
        ours = torch.zeros_like(tensor).double() if found is None else found.detach().double()
        unit = torch.finfo(tensor.dtype).eps
        sizes = _finite(ours).abs()
        is_wide = all(each.itemsize >= 4 for each in trees.leaves(self._bundle) if _is_float(each))
        allowed = max(_ALLOWED_IN_FP32 if is_wide else _ALLOWED, 4 * unit, self._rtol) * (sizes + _rms(ours))
        # A gradient that cancels to nothing is left with the rounding of the others' size.
        may_cancel = all(_from_all(bool(ours.norm() <= 4 * unit * largest)))
        zero = max(_CANCELLED, unit / 2) * largest * may_cancel
        is_summed = dist.get_world_size() > 1 and len(set(_from_all(fingerprint([ours])))) == 1
        if traced is not None:
            theirs = torch.zeros_like(ours) if (own := traced[place]) is None else own.double()
            peak = 2 * unit * sizes.max() if sizes.numel() else 0  # terms of that size may cancel in any element
            off = ~((ours - theirs).abs() <= allowed + peak) & theirs.isfinite()
            differences = _from_all(_difference(ours, theirs, off))
            if not any(differences) or all(_from_all(bool(theirs.norm() < zero))):
                return Gradient(name, "right")
            if not is_summed:
                rank, (text, way) = next((rank, own) for rank, own in enumerate(differences) if own)
                return Gradient(name, "wrong", f"on rank {rank} {text}", way)
        return self._measured(name, place, ours, allowed, is_summed, zero)

    def _measured(self, name: str, place: int, ours: Tensor, allowed: Tensor, is_summed: bool, zero: float) -> Gradient:
        """``is_summed`` says that all ranks have the same gradient. A true one below ``zero`` has cancelled."""
        ranks, tensor = dist.get_world_size(), self._inputs[place]
        directions = [_random(tensor, 100 + draw, is_summed) for draw in range(_DIRECTIONS)]
        claimed = _summed([(ours * each).sum() for each in directions])
        limit = 2 * float(_summed([allowed.square().sum()]).sqrt()) * (ranks**0.5 if is_summed else 1)
        size = max(_from_all(_rms(tensor))) or 1.0
        is_replicated = len(set(_from_all(fingerprint([tensor])))) == 1
        here = self._loss(place, torch.zeros_like(ours))
        for step in (size * each for each in _STEPS):
            ahead, behind = (
                torch.stack([(self._loss(place, signed * each) - here) / signed for each in directions])
                for signed in (step, -step)
            )
            own, shared = ((ahead + behind) / 2).unbind(1)
            # An output that all ranks hold counts on each of them, or once. Both conventions are in use.
            truths = [own + shared, own + shared / ranks]
            if any(((claimed - true).abs() <= limit).all() for true in truths):
                return Gradient(name, "right")
            if truths[0].abs().max() < zero and (ahead.any() or step == size * _STEPS[-1]):
                return Gradient(name, "right")
            if is_summed and any(((claimed - ranks * true).abs() <= limit).all() for true in truths):
                why = "it is summed over the ranks, as a replicated input's is, and the input differs between them"
                return Gradient(name, "right") if is_replicated else Gradient(name, "unknown", why)
            true = truths[0]
            if true.any() and ((ahead - behind).sum(1).abs() <= max(limit, _ALLOWED * float(true.norm())) / 2).all():
                slopes = (", ".join(f"{value:.4g}" for value in each.tolist()) for each in (claimed, true))
                text = "along random directions it gives the slopes {}, and the golden moves by {}".format(*slopes)
                return Gradient(name, "wrong", text, _way(claimed, true))
        return Gradient(name, "unknown", "autograd cannot follow the golden, and it is too coarse to be measured")

    def _traced(self) -> Sequence[Tensor | None] | None:
        """By autograd, where that sees the whole golden."""
        before, found = len(RECORDER.entries), None
        self._call(self._golden, self._inputs)
        if any(_from_all(len(RECORDER.entries) > before or RECORDER.is_full)):
            return None
        leaves = [each.detach().requires_grad_() for each in self._inputs]
        with suppress(RuntimeError, TypeError), torch.enable_grad():  # numpy, or a call with out=
            found = self._gradients(self._call(self._golden, leaves), leaves)
        return None if any(_from_all(found is None)) else found

    def _gradients(self, outputs: dict[str, Tensor], leaves: list[Tensor]) -> Sequence[Tensor | None]:
        # Given grad_outputs, torch would first have each rank import sympy.
        with torch.enable_grad():
            losses = [(outputs[path] * weights).sum() for path, weights in self._grad_outputs.items()]
        return torch.autograd.grad(losses, leaves, allow_unused=True)

    def _loss(self, place: int, change: Tensor) -> Tensor:
        """Over all ranks, in float64: from the outputs that are each rank's own, and from those that all hold."""
        inputs = [each.detach().double() + (change if at == place else 0) for at, each in enumerate(self._inputs)]
        with torch.no_grad():
            outputs = self._call(self._golden, inputs, widen=True)
        parts = [0.0, 0.0]
        for path, weights in self._grad_outputs.items():
            parts[path in self._replicated] += float((_finite(outputs[path].double()) * weights.double()).sum())
        return _summed(parts)

    def _call(self, function: Callable[..., Any], inputs: Sequence[Tensor], widen: bool = False) -> dict[str, Tensor]:
        """On copies, since it may work in place."""
        replaced = {id(old): new for old, new in zip(self._inputs, inputs)}

        def copy(value: Tensor) -> Tensor:
            own = replaced.get(id(value), value)
            return own.double().clone() if widen and _is_float(own) else own.clone()

        args, kwargs = trees.map_tensors(copy, self._bundle)
        return {path: each for path, each in trees.named_leaves(function(*args, **kwargs)).items() if _is_float(each)}


def _difference(ours: Tensor, theirs: Tensor, off: Tensor) -> tuple[str, str] | None:
    if not off.any():
        return None
    index = tuple(off.nonzero()[0].tolist())
    first = f"at {list(index)} it is {float(ours[index]):.6g}, and the golden's {float(theirs[index]):.6g}"
    return f"{int(off.sum())} of {off.numel()} elements differ; {first}", _way(ours[off], theirs[off])


def _way(ours: Tensor, theirs: Tensor) -> str:
    if not ours.isfinite().all():
        return "not finite"
    factor = float((ours * theirs).sum() / theirs.square().sum())
    is_scaled = math.isfinite(factor) and (ours - factor * theirs).norm() <= 0.05 * ours.norm()
    return "zero" if not ours.any() else f"{factor:.1g} times the golden's" if is_scaled else "other values"


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _rms(tensor: Tensor) -> float:
    return float(_finite(tensor.detach().double()).square().mean().sqrt()) if tensor.numel() else 0.0


def _random(like: Tensor, draw: int, is_alike: bool) -> Tensor:
    return Values(0 if is_alike else dist.get_rank() + 1, draw).normal(like.shape).to(like.device)


def _from_all(own: Any) -> list[Any]:
    everyone = [None] * dist.get_world_size()
    with sanitizer.unobserved():
        dist.all_gather_object(everyone, own)
    return everyone


def _summed(terms: Sequence[Any]) -> Tensor:
    return torch.tensor(_from_all([float(each) for each in terms]), dtype=torch.float64).sum(0)
