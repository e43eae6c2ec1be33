"""What ``infer`` starts from: the specs of a file that lack a rule, or a spec for one of torch's functions."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...torch_versions import OpOverload, TorchDispatchMode
from ..numerics.trees import tensors
from ..results.errors import UsageError
from ..specs import OpSpec, Sample, built_in_specs, examples
from ..specs.catalog import is_same_operator
from .declarations import names_without_running
from .loader import suggestion
from .rule_files import UserFile
from .rule_targets import operator_name


def specs_without_rule(path: Path) -> list[OpSpec]:
    """The first of each name."""
    if names_without_running(path) is not None:
        raise UsageError(f"{path} is a kernel or an operator file; infer takes a file with an OpSpec")
    file = UserFile(path)
    ruled = list(map(operator_name, file.rule_classes()))
    specs = {spec.name: spec for spec in reversed(file.specs)}
    if not specs:
        raise UsageError(f"{path} declares no OpSpec, and so has no golden to run")
    if not (left := [spec for name, spec in specs.items() if not any(is_same_operator(name, own) for own in ruled)]):
        raise UsageError(f"{path} has a rule for each spec; if one fails, `hp-verify layouts` shows the inferred one")
    return left[::-1]


def spec_of_function(name: str) -> OpSpec:
    """Its samples are from torch's operator database, else from the built-in spec, else from the schema."""
    short = name.removeprefix("torch.")
    try:
        function = attrgetter(short)(torch)
    except AttributeError:
        function = None
    if not callable(function) or isinstance(function, type):
        hint = suggestion(name, (f"torch.{info.name}" for info in examples.op_infos()), "")
        raise UsageError(f"{name!r} is neither a file nor a function of torch, such as torch.roll.{hint}")
    stem = re.sub(r"^Tensor\.|(?<!_)_$", "", short)
    infos = [info for info in examples.op_infos() if stem in (info.name, *(each.name for each in info.aliases or ()))]
    samples = examples.samples_as_given(function, [call for info in infos for call in examples.op_info_calls(info)])
    last = stem.rpartition(".")[2]
    candidates = [sample for spec in built_in_specs() if spec.name == last for sample in spec.samples]
    if not samples:
        packet = getattr(torch.ops.aten, last, None)
        overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
        candidates += [sample for each in overloads for sample in examples.guessed_samples(each)]
        samples = examples.samples_as_given(function, map(examples.example, candidates))
    if not samples:
        raise UsageError(f"no arguments are known on which {name} runs; declare an OpSpec for it in a file")
    seen = _first_call(_Functions, function, samples[0])
    if seen is None:
        raise UsageError(f"{name} only calls other functions, so a rule for it would never be asked")
    in_place = short.endswith("_") and not short.endswith("__")
    return OpSpec(seen.__name__, function, samples, in_place=in_place, family="opinfo")


def spec_of_overload(spec: OpSpec) -> OpSpec | None:
    """PyTorch's rules are for overloads. This is for the one that the spec's first sample comes down to, if any."""
    overload = _first_call(_Overloads, spec.call or spec.golden, spec.samples[0])
    if not isinstance(overload, OpOverload):
        return None
    calls = [examples.calls_of(overload, spec.call or spec.golden, examples.example(each)) for each in spec.samples]
    samples = examples.samples_as_given(overload, [call for own in calls for call in own])
    name = str(overload).removesuffix(".default")
    return OpSpec(name, overload, samples, in_place=spec.in_place, family="opinfo") if samples else None


class _Watching:
    """Notes each call that is given a tensor, and its result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def _note(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors((args, kwargs)) and tensors(result):
            self.calls.append((func, result))
        return result


class _Functions(_Watching, TorchFunctionMode):
    __torch_function__ = _Watching._note


class _Overloads(_Watching, TorchDispatchMode):
    __torch_dispatch__ = _Watching._note


def _first_call(kind: type[_Functions | _Overloads], function: Callable[..., Any], sample: Sample) -> Any:
    """What a DTensor would be asked for, if one call is all that the function makes."""
    args, kwargs = examples.example(sample)
    with kind() as watching, suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function(*args, **kwargs)
    return watching.calls[0][0] if len(watching.calls) == 1 else None
