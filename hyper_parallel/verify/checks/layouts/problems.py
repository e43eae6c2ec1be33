"""A sample's inputs, each rank's pieces of them, and the golden's answers."""

import warnings
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....torch_versions import QuickDispatchMode, version_of
from ...numerics import trees
from ...numerics.geometry import Layout, Mesh, Shape, blocks, coordinates, weight_at
from ...numerics.values import Values
from ...specs import OpSpec, Sample, TensorArg
from ...specs.derived import Derived
from ...specs.fusion import Blocks
from .case import Case
from .columns import combination_of
from .goldens import GoldenFailure, GoldenRunner, means_no_backward

ONE_RANK = Mesh((1,))
_MAX_CACHED_BYTES = 64 << 20
#: A factor and an offset for values of about ±2, so that they saturate, or their exponentials leave the range of fp64.
_AT_THE_EDGE = {"large": (512, 0), "enormous": (1 << 18, 0), "very negative": (32, -1000)}
#: bf16 holds integers up to this, and also their pieces on two ranks.
_NARROW_REACH = 63
_NUMPY_DTYPES = {torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.bool}


def as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype not in _NUMPY_DTYPES and tensor.is_floating_point():
        tensor = tensor.detach().double()
    return tensor.numpy(force=True)


def flatten(result: Any) -> list[Any]:
    """An operator's outputs, in order."""
    return [leaf for leaf in trees.leaves(result) if leaf is not None]


class GlobalTensor:
    """A whole tensor, and its pieces under any layout."""

    def __init__(
        self, array: np.ndarray, unit: float, mesh: Mesh, values: Values, dtype: torch.dtype | None = None
    ) -> None:
        """``dtype`` is a narrower one than the array's, which holds its values and their pieces exactly."""
        self.array, self._unit, self._mesh, self.dtype = array, unit, mesh, dtype
        #: How many times larger than the values the pieces of a sum are.
        self.spread = 1
        self._noise_seed = int(values.rng.integers(1 << 62))
        self._pieces: dict[tuple[Layout, int], np.ndarray] = {}
        self._stacks: dict[tuple[str | None, ...], np.ndarray] = {}

    def tensor(self, layout: Layout | None = None, rank: int = 0) -> Tensor:
        """A copy of the whole, or of one rank's piece."""
        made = torch.from_numpy((self.array if layout is None else self.piece(layout, rank)).copy())
        return made if self.dtype is None else made.to(self.dtype)

    def holds(self, tensor: Tensor, layout: Layout | None = None, rank: int = 0) -> bool:
        """Whether a copy is still as it was made."""
        if self.dtype is not None:
            return torch.equal(tensor.nan_to_num(), self.tensor(layout, rank).nan_to_num())
        return tensor.numpy(force=True).tobytes() == (self.piece(layout, rank) if layout else self.array).tobytes()

    def piece(self, layout: Layout, rank: int) -> np.ndarray:
        """A view, which the caller must copy before anything may write to it."""
        piece = self._pieces.get((layout, rank))
        if piece is None:
            piece = self._pieces[layout, rank] = self._cut(layout, rank)
        return piece

    def _cut(self, layout: Layout, rank: int) -> np.ndarray:
        block = blocks(self._mesh, layout.dims, self.array.shape)[rank]
        if not any(layout.partial):
            return np.asarray(self.array[block])
        if layout.partial not in self._stacks:
            self._stacks[layout.partial] = self._stack(layout.partial)
        place = [index for index, kind in zip(coordinates(self._mesh)[rank], layout.partial) if kind]
        return np.asarray(self._stacks[layout.partial][(*place, *block)])

    def _stack(self, partial: tuple[str | None, ...]) -> np.ndarray:
        """Pieces, indexed by the Partial axes. The first axis is combined first, so it is split last."""
        rng = Values(self._noise_seed).rng
        stack, spread = self.array, self.spread
        for kind, count in reversed(list(zip(partial, self._mesh.shape))):
            if kind:
                stack, spread = _split(stack, kind, count, self._unit, spread, rng), 1
        return stack


def _split(total: np.ndarray, kind: str, count: int, unit: float, spread: int, rng: np.random.Generator) -> np.ndarray:
    """Lopsided, signed pieces that differ on every rank and combine to ``total`` with no rounding."""
    shape = (count, *total.shape)
    # Each element has one rank that makes it come out right, and the ranks take turns in a random order.
    turns = (rng.permutation(total.size) + rng.integers(count)).reshape(total.shape) % count
    decides = turns == np.arange(count).reshape(count, *[1] * total.ndim)
    if kind == "all":
        return total | (~decides & (rng.random(shape) < 0.7))
    if kind == "norm2":
        shares = rng.random(shape) + 0.25
        return total * shares / np.sqrt((shares**2).sum(axis=0))
    if kind == "weighted":
        weights = np.reshape([weight_at(place) for place in range(count)], (count, *[1] * total.ndim))
        return _split(total, "sum", count, unit, spread, rng) * weights.sum() / weights
    signs = rng.integers(0, 2, shape) * 2 - 1
    if kind == "prod":
        # At most two ranks hold other than 1 or -1, so that a long axis cannot overflow.
        factors = signs * np.where(np.roll(decides, 1, axis=0), 2.0 ** rng.integers(1, 3, shape), 1.0)
        factors = np.where(decides, 1.0, factors)
        return np.where(decides, total / factors.prod(axis=0), factors)
    reach = max(int(np.abs(total).max(initial=0, where=np.isfinite(total)) / unit), 2)
    noise = (rng.integers(1, 2 * reach + 1, shape) * unit).astype(total.dtype)
    if kind in ("max", "min"):
        return np.where(decides, total, total - noise if kind == "max" else total + noise)
    noise = np.where(decides, 0, noise * signs * spread)
    return np.where(decides, (total * count if kind == "avg" else total) - noise.sum(axis=0), noise)


class FloatTypes(QuickDispatchMode):
    """Sees the dtype of every result, also beneath a distributed tensor and in backward."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = {torch.float64}

    @property
    def narrowest(self) -> torch.dtype:
        return max(self.seen, key=lambda dtype: torch.finfo(dtype).eps)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and result.is_floating_point():
            self.seen.add(result.dtype)
        return result


class Problem:
    """One sample at one set of sizes: the whole inputs, and what a single device makes of them."""

    def __init__(
        self,
        spec: OpSpec,
        index: int,
        sizes: Shape,
        mesh: Mesh,
        seed: int,
        variation: int = 0,
        runner: GoldenRunner | None = None,
        by_kernel: bool = False,
    ) -> None:
        """Odd variations use fractions for an exact operator, and otherwise large Partial pieces that cancel."""
        self.spec, self.number, self.sample, self._mesh = spec, index, spec.calls[index], mesh
        self._function = spec.call if by_kernel and spec.call else spec.golden
        self._is_ill_conditioned = variation % 2 == 1
        self._runner = runner or GoldenRunner()
        self.shapes = self.sample.shapes(sizes)
        self._values = Values(seed, variation, (index, sizes))
        named = dict(zip(self.sample.symbols, sizes))
        self._blocks = Blocks(*sizes[len(named) :]) if len(sizes) > len(named) else None
        self.inputs = [self._draw(arg, shape, named) for arg, shape in zip(self.sample.tensors, self.shapes)]
        #: Why the operator is not defined for these arguments, if it is not.
        self.undefined: GoldenFailure | None = None
        #: Once ``gradients`` has been asked for and is None: the error, if there was one.
        self.no_gradients: GoldenFailure | None = None
        copies = self._copies()
        try:
            self.outputs = self._runner.run(self._key, lambda: self._golden(copies))
        except GoldenFailure as error:
            self.undefined, self.outputs = error, []
        self.expected = [as_array(output) for output in self.outputs]
        #: By position, the further inputs that one device writes to, such as a cache, as it leaves them.
        self.written = {
            place: copies[place]
            for place in range(spec.in_place, len(copies))
            if version_of(copies[place]) or not self.inputs[place].holds(copies[place])
        }
        if self._is_ill_conditioned and not spec.exact and self.lowest_precision == torch.float64:
            for arg, whole in zip(self.sample.tensors, self.inputs):
                whole.spread = 64 if arg.values in ("real", "positive") else 1

    @property
    def _key(self) -> object:
        """A golden that hangs on one change to a sample is not waited for again with the others."""
        return self.sample.change if isinstance(self.sample, Derived) else self.sample

    def is_written(self, position: int) -> bool:
        return position < self.spec.in_place or position in self.written

    def _copies(self) -> list[Tensor]:
        return [whole.tensor() for whole in self.inputs]

    @cached_property
    def lowest_precision(self) -> torch.dtype:
        """The least precise floating type that the golden computes in, as a norm does that casts to fp32 and back."""
        float_types = FloatTypes()
        float_types.seen.update(output.dtype for output in self.outputs if output.is_floating_point())
        float_types.seen.update(whole.dtype for whole in self.inputs if whole.dtype)
        if any(arg.values in _AT_THE_EDGE for arg in self.sample.tensors):  # they ask about overflow alone
            float_types.seen.add(torch.bfloat16)

        def call() -> None:
            copies = self._copies()
            with float_types:
                self._golden(copies)

        if self.spec.family == "user":
            with suppress(GoldenFailure):
                self._runner.run(self._key, call)
        return float_types.narrowest

    @cached_property
    def own_errors(self) -> list[float]:
        """For each output, how far the golden's rounding in a narrow dtype has taken it. A rule may round otherwise."""
        errors = [0.0] * len(self.outputs)
        if any(whole.dtype for whole in self.inputs):
            with suppress(ValueError), np.errstate(all="ignore"):
                gaps = [np.abs(one - other) for one, other in zip(self.in_fp64(), self.expected, strict=True)]
                errors = [float(np.nan_to_num(gap, posinf=0).max(initial=0)) for gap in gaps]
        return errors

    def in_fp64(self) -> list[np.ndarray]:
        """The outputs, if narrow and huge inputs are given in fp64. There are none if the golden does not take that."""
        pairs = zip(self.sample.tensors, self.inputs)
        wide = [
            whole.tensor().double() if arg.dtype or arg.values == "huge" else whole.tensor() for arg, whole in pairs
        ]
        try:
            return [as_array(each).astype(float) for each in self._runner.run(self._key, partial(self._golden, wide))]
        except GoldenFailure:
            return []

    def breaks_ties_by_place(self, sign: int) -> bool:
        """Whether the results stay as they are when repeated values are made to rise, or fall, with their place."""

        def tilted(x: Tensor, arg: TensorArg) -> Tensor:
            return (
                x + sign * 1e-9 * torch.arange(x.numel(), dtype=x.dtype).view(x.shape)
                if arg.values == "repeated"
                else x
            )

        with suppress(GoldenFailure, ValueError):
            inputs = list(map(tilted, self._copies(), self.sample.tensors))
            found = map(as_array, self._runner.run(self._key, partial(self._golden, inputs)))
            return all(np.allclose(*pair, 1e-4, 1e-4) for pair in zip(found, self.expected, strict=True))
        return False

    def in_fp32(self) -> "Problem":
        """For a kernel that computes in fp32 and casts back."""
        narrowed = copy(self)
        narrowed.lowest_precision = torch.float32
        return narrowed

    @cached_property
    def grad_outputs(self) -> list[GlobalTensor | None]:
        """The gradient that backward starts from, for each floating-point output."""
        return [
            self._draw(TensorArg(()), tuple(output.shape), {}) if output.is_floating_point() else None
            for output in self.outputs
        ]

    def with_draws(self, result: np.ndarray) -> "Problem":
        """For a random operator: this problem, with the draws that its result shows."""
        drawn = Problem.__new__(Problem)
        drawn.__dict__.update(self.__dict__, _result=torch.from_numpy(np.array(result)).to(self.outputs[0].dtype))
        drawn.__dict__.pop("gradients", None)
        copies = self._copies()
        drawn.outputs = self._runner.run(self._key, partial(drawn._golden, copies))
        drawn.written = {position: copies[position] for position in self.written}
        drawn.expected = [as_array(output) for output in drawn.outputs]
        return drawn

    @cached_property
    def gradients(self) -> list[np.ndarray | None] | None:
        """Each input's gradient, or None if the golden gives none."""
        try:
            return self._runner.run((self._key, "backward"), self._gradients)
        except GoldenFailure as failure:
            # For one of torch's operators, the golden is the operator, and its error says that it has no backward.
            failure.is_broken = self.spec.family == "user" and not means_no_backward(str(failure))
            self.no_gradients = failure
            return None

    def _gradients(self) -> list[np.ndarray | None] | None:
        leaves = [leaf.requires_grad_(leaf.is_floating_point()) for leaf in self._copies()]
        with torch.enable_grad():
            outputs = self._golden([leaf.clone() for leaf in leaves])
            pairs = [(out, grad) for out, grad in zip(outputs, self.grad_outputs) if grad and out.requires_grad]
            if not pairs:
                return None
            terms = [(out * torch.from_numpy(grad.array).to(out.dtype)).sum().double() for out, grad in pairs]
            torch.stack(terms).sum().backward()
        return [None if leaf.grad is None else as_array(leaf.grad) for leaf in leaves]

    def _golden(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.sample.bind(tensors, self._blocks)
        if self.spec.random:
            kwargs["result"] = self.__dict__.get("_result")
        with warnings.catch_warnings(record=True) as warned:  # about the odd sizes that it is given on purpose
            warnings.simplefilter("always")
            outputs = flatten(self._function(*args, **kwargs))
        self.is_deprecated = any("deprecated" in str(each.message) for each in warned)
        return [torch.as_tensor(output) for output in ([*outputs, tensors[0]] if self.spec.in_place else outputs)]

    def _draw(self, arg: TensorArg, shape: Shape, sizes: dict[str, int]) -> GlobalTensor:
        values, unit = self._values, 1.0
        if arg.values == "bool":
            drawn = values.booleans(shape)
        elif arg.values == "index":
            below = sizes[arg.below] if isinstance(arg.below, str) else int(arg.below or 1)
            drawn = values.indices(shape, below * arg.below_times)
        elif arg.values == "choices":  # some experts are far more popular than others
            assert self._blocks is not None
            odds = values.uniform((int(arg.below or 1) * self._blocks.ranks,)) ** 2 + 0.01
            drawn = values.choices(shape[0], shape[1], odds)
        elif arg.values == "ties":
            drawn = values.integers(shape, -1, 1)
        elif arg.values == "repeated":
            drawn = values.integers(shape, -1, 1) + 0.25
        elif arg.values == "integer":
            drawn = values.distinct(shape)
        elif arg.values == "huge":
            drawn = 2 * values.distinct(shape) + 1
            drawn += drawn.sign() << 53
        else:
            drawn, count = (
                values.distinct(shape, signed=arg.values not in ("positive", "pending")).double(),
                prod(shape),
            )
            if arg.dtype is not None:
                drawn, count = drawn.sign() * ((drawn.abs() - 1) % _NARROW_REACH + 1), min(count, _NARROW_REACH // 2)
            if self.spec.exact:  # multiples of the mesh size, since a right rule may divide a term by an axis
                unit = self._mesh.size * (43 / 64 if self._is_ill_conditioned else 1) if arg.dtype is None else 2
            else:  # halfway between steps, and so off the round numbers where derivatives have poles
                unit, drawn = 2.0 ** (2 - (2 * count + 8).bit_length()), drawn + 0.5 * (arg.dtype is None)
            factor, offset = _AT_THE_EDGE.get(arg.values, (1, 0))
            unit *= factor
            drawn = values.with_non_finite(drawn * unit) if arg.values == "non-finite" else drawn * unit + offset
        return GlobalTensor(drawn.numpy(), unit, self._mesh, values, arg.dtype)


def sizes_on_one_rank(spec: OpSpec, number: int) -> Shape:
    call = spec.calls[number]
    return Case(ONE_RANK, combination_of(number, call, [(None,) * len(call.tensors)])).sizes(spec)


def is_judged_by_kernel(spec: OpSpec, call: Sample, runner: GoldenRunner) -> bool:
    """A user's golden and kernel may name, promote or broadcast otherwise in a call that no sample promises.

    Neither is wrong then, and the rule owes what the kernel gives on one device.
    """
    if spec.family != "user" or spec.call in (None, spec.golden) or spec.random:
        return False
    if not isinstance(call, Derived) or call.aspect not in ("dtype", "dimensions", "spelling"):
        return False
    if call.by_kernel is None:
        sizes = sizes_on_one_rank(spec, call.number)
        golden, kernel = (Problem(spec, call.number, sizes, ONE_RANK, 0, 0, runner, own) for own in (False, True))
        forms = [[(each.shape, each.dtype) for each in own.outputs] for own in (golden, kernel)]
        pairs = zip(golden.expected, kernel.expected)
        is_same = forms[0] == forms[1] and all(np.allclose(*pair, 0.1, 0.1, equal_nan=True) for pair in pairs)
        # One dtype in and the same out needs no promise.
        is_plain = (
            call.aspect == "dtype" and len({e.dtype for e in golden.inputs} | {e.dtype for e in golden.outputs}) == 1
        )
        call.by_kernel = not (is_same or is_plain or golden.undefined or kernel.undefined)  # as when it communicates
    return call.by_kernel


class Problems:
    """Cases of different layouts share problems, so the golden runs once for each set of sizes."""

    def __init__(self, spec: OpSpec, mesh: Mesh, seed: int, runner: GoldenRunner) -> None:
        self._spec, self._mesh, self._seed, self._runner = spec, mesh, seed, runner
        self._known: dict[tuple[int, Shape, int], Problem] = {}
        self._bytes = 0

    def get(self, sample: int, sizes: Shape, variation: int) -> Problem:
        key = sample, sizes, variation
        if key not in self._known:
            if self._bytes > _MAX_CACHED_BYTES:
                self._known, self._bytes = {}, 0
            by_kernel = is_judged_by_kernel(self._spec, self._spec.calls[sample], self._runner)
            problem = self._known[key] = Problem(
                self._spec, sample, sizes, self._mesh, self._seed, variation, self._runner, by_kernel
            )
            self._bytes += sum(whole.array.nbytes for whole in problem.inputs) * 4 * self._mesh.size
        return self._known[key]
