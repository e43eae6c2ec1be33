"""Samples for an operator that has no spec: from calls seen in PyTorch's OpInfo tests, or guessed from its schema."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from ...torch_versions import TorchDispatchMode
from ..numerics.trees import leaves, map_tensors
from ..numerics.values import Values
from .source import SourceWriter, Unwritable
from .spec import Sample, TensorArg, tensor

Call = tuple[tuple[Any, ...], dict[str, Any]]

MAX_SAMPLES = 12
_MAX_CALLS = 200
_MAX_ELEMENTS, _MAX_GIVEN_ELEMENTS = 2000, 8000
_MAX_DIMS = 4
_TRIAL_SIZES = (6, 4, 5, 7, 3, 2, 8, 9)

_SHAPES = (
    ("a b", "a b"),
    ("m k", "k n", "n"),
    ("m k", "n k", "n"),
    ("a b", "b"),
    ("a b c", "a b c"),
    ("b m k", "b k n", "n"),
    ("a", "a"),
)
_VALUES: dict[str, tuple[Any, ...]] = {
    "int": (0, 1, -1),
    "bool": (False, True),
    "float": (0.5, -2.0),
    "number": (2, -0.5),
    "List[int]": ([0], [1]),
}


class _CallRecorder(TorchDispatchMode):
    def __init__(self, overload: Any) -> None:
        super().__init__()
        self._overload, self.calls = overload, list[Call]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._overload:
            self.calls.append(map_tensors(lambda own: own.detach().clone(), (args, kwargs or {})))
        return func(*args, **(kwargs or {}))


def calls_of(overload: Any, function: Callable[..., Any], call: Call) -> list[Call]:
    """The calls of an overload that a function makes, forward and backward, where DTensor would see them."""
    args, kwargs = map_tensors(lambda own: own.detach().clone(), call)
    with _CallRecorder(overload) as recorder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with suppress(Exception):
            function(*args, **kwargs)
        if not recorder.calls:
            with suppress(Exception):
                args, kwargs = map_tensors(lambda own: own.detach().requires_grad_(own.is_floating_point()), call)
                outputs = [own for own in leaves(function(*args, **kwargs)) if getattr(own, "requires_grad", False)]
                torch.autograd.backward(outputs, [torch.randn_like(own) for own in outputs])
    return recorder.calls


def example(sample: Sample) -> Call:
    """Plain arguments for a sample."""
    sizes = [_TRIAL_SIZES[n % len(_TRIAL_SIZES)] for n in range(len(sample.symbols))]
    named, random = dict(zip(sample.symbols, sizes)), Values(0)

    def values(arg: TensorArg, shape: tuple[int, ...]) -> Tensor:
        if arg.values in ("index", "integer", "bool"):
            below = named[arg.below] if isinstance(arg.below, str) else arg.below or 2
            whole = (torch.arange(torch.Size(shape).numel()).reshape(shape) + below - 1) % below
            return whole.bool() if arg.values == "bool" else whole - 3 * (arg.values == "integer")
        real = random.normal(shape) * 2
        return real.abs() if arg.values == "positive" else real

    return sample.bind([values(arg, shape) for arg, shape in zip(sample.tensors, sample.shapes(sizes))])


def samples_from(function: Callable[..., Any], calls: Iterable[Call]) -> list[Sample]:
    """A sample like each call, with the verifier's values; and with its sizes, where the function takes them."""
    found: dict[str, Sample] = {}
    for call in islice(calls, _MAX_CALLS):
        tensors = [own for own in leaves(call) if isinstance(own, Tensor)]
        if not tensors or not all(map(_is_usable, tensors)) or not _is_writable(call):
            continue
        for resized, values in product((True, False), ("real", "positive")):
            args, kwargs = map_tensors(lambda own: _described(own, resized, values), call)  # noqa: B023
            with suppress(Exception):  # its tensors are in no place that a sample can have
                sample = Sample(*args, **kwargs)
                if len(sample.tensors) == len(tensors) and _works(function, sample):
                    found.setdefault(_outline(sample), sample)
                    break
    # Those with more dimensions have more layouts. Beyond the limit, an even spread of the rest is kept.
    ordered = sorted(found.values(), key=lambda sample: (not sample.symbols, len(sample.tensors[0].dims) not in (2, 3)))
    return ordered[: MAX_SAMPLES // 2] + _spread(ordered[MAX_SAMPLES // 2 :], MAX_SAMPLES // 2)


def samples_as_given(function: Callable[..., Any], calls: Iterable[Call]) -> list[Sample]:
    """An even spread of the calls, at their own sizes. A result may be NaN in places, or random."""
    found: dict[str, Sample] = {}
    for call in calls:
        tensors = [own for own in leaves(call) if isinstance(own, Tensor)]
        is_usable = all(0 < own.numel() <= _MAX_GIVEN_ELEMENTS and own.layout == torch.strided for own in tensors)
        if not (tensors and is_usable and _is_writable(call)) or any(own.is_complex() for own in tensors):
            continue
        if any(not own.is_floating_point() and own.max() > _MAX_GIVEN_ELEMENTS for own in tensors):
            continue
        for values in ("real", "positive"):
            args, kwargs = map_tensors(lambda own: _described(own, False, values), call)  # noqa: B023
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                sample = Sample(*args, **kwargs)
                args, kwargs = example(sample)
                function(*args, **kwargs)
                found.setdefault(_outline(sample), sample)
                break
    ordered = sorted(found.values(), key=lambda sample: sum(size > 1 for size in sample.shapes(())[0]) < 2)
    return _spread(ordered, 3 * MAX_SAMPLES)


def guessed_samples(overload: Any) -> list[Sample]:
    """Common shapes and small numbers, as far as the kernel takes them."""
    varied = ("Optional[Tensor]", *_VALUES)
    arguments = [own for own in overload._schema.arguments if str(own.type) in varied or not own.has_default_value()]
    found = []
    for shapes in _SHAPES:
        supply = iter([*shapes, *[shapes[-1]] * 2 * len(arguments)])
        choices = [_choices(own, supply) for own in arguments]
        for chosen in islice(product(*choices), _MAX_CALLS):
            args = [
                value for own, value in zip(arguments, chosen) if not own.has_default_value() and not own.kwarg_only
            ]
            kwargs = {
                own.name: value for own, value in zip(arguments, chosen) if own.has_default_value() or own.kwarg_only
            }
            if any(isinstance(own, TensorArg) for own in leaves(chosen, keep=TensorArg)):
                found.append(Sample(*args, **kwargs))
    working = {_outline(sample): sample for sample in found if _works(overload, sample)}
    return list(working.values())[: 2 * MAX_SAMPLES]


def never_varied(overload: Any, samples: Sequence[Sample]) -> list[str]:
    """As ``name=value``, each argument that is no tensor and has one value in all the samples."""
    found = []
    for position, own in enumerate(overload._schema.arguments):
        values = [
            sample.args[position] if position < len(sample.args) else sample.kwargs.get(own.name, own.default_value)
            for sample in samples
        ]
        if len(set(map(repr, values))) == 1 and not any(
            isinstance(leaf, TensorArg) for leaf in leaves(values, keep=TensorArg)
        ):
            found.append(f"{own.name}={values[0]!r}")
    return found


@cache
def op_infos() -> Sequence[Any]:
    # The import seeds torch and freezes its flags, which must not outlast it.
    with torch.random.fork_rng(devices=[]), torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def op_info_calls(info: Any) -> list[Call]:
    dtype = next((own for own in (torch.float64, torch.int64, torch.bool) if own in info.supported_dtypes("cpu")), None)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = list(islice(info.sample_inputs("cpu", dtype), _MAX_CALLS)) if dtype else []
    return [((own.input, *own.args), dict(own.kwargs)) for own in inputs]


def _choices(argument: Any, shapes: Iterator[str]) -> Sequence[Any]:
    kind = str(argument.type)
    if kind == "List[Tensor]":
        return [[tensor(next(shapes))] * 2]
    if kind in ("Tensor", "Optional[Tensor]"):
        return [tensor(next(shapes))] + [None] * (kind != "Tensor")
    return _VALUES.get(kind) or [None] * kind.startswith("Optional")


def _is_usable(own: Tensor) -> bool:
    fits = 0 < own.numel() <= _MAX_ELEMENTS and own.ndim <= _MAX_DIMS
    return fits and own.layout == torch.strided and not own.is_complex()


def _is_writable(call: Call) -> bool:
    try:
        SourceWriter().expression([own for own in leaves(call) if not isinstance(own, Tensor)])
    except Unwritable:
        return False
    return True


def _described(own: Tensor, resized: bool, values: str) -> TensorArg:
    dims = [f"d{size}" if resized and size > 1 else size for size in own.shape]
    if own.is_floating_point():
        return tensor(dims, values)
    if own.dtype == torch.bool:
        return tensor(dims, "bool")
    return tensor(dims, "index", below=int(own.max()) + 1) if own.min() >= 0 else tensor(dims, "integer")


def _works(function: Callable[..., Any], sample: Sample) -> bool:
    """It gives finite tensors, and draws no random numbers. Indices keep the sizes that they were made for."""
    if sample.symbols and any(arg.values == "index" for arg in sample.tensors):
        return False
    results = []
    for _ in range(2):
        (args, kwargs), state = example(sample), torch.get_rng_state()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results.append([torch.as_tensor(own) for own in leaves(function(*args, **kwargs)) if own is not None])
        except Exception:
            return False
        if not torch.equal(state, torch.get_rng_state()):
            return False
    return bool(results[0]) and all(own.isfinite().all() and torch.equal(own, again) for own, again in zip(*results))


def _outline(sample: Sample) -> str:
    """Alike for samples that differ only in the names of their sizes."""
    renamed = [
        tuple(sample.symbols.index(dim) if isinstance(dim, str) else -dim for dim in arg.dims) for arg in sample.tensors
    ]
    return repr(sample.bind([(dims, arg.values) for dims, arg in zip(renamed, sample.tensors)]))


def _spread(samples: list[Sample], count: int) -> list[Sample]:
    return samples if len(samples) <= count else [samples[n * len(samples) // count] for n in range(count)]
