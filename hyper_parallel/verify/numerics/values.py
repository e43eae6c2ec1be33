"""The one source of input values.

No one input answers every question. Random values hide a wrong element beneath the rounding, exact ones cannot show
poor rounding, and neither reaches the ends of a dtype's range. So each kind here is for one question.
"""

import math
import random
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

Shape = Sequence[int]
Range = tuple[float, float]

#: bf16 holds every integer up to this. A result that must be exact, and each of its partial sums, stays within it.
EXACT_LIMIT = 256
_SMALLEST = 2.0**-12  # normal in fp16, so a card that flushes subnormals sees the same values
_FLOAT_RANGES = ((-8.0, 8.0), (0.01, 10.0), (1.0, 11.0), (-0.99, 0.99), (0.01, 0.99), (0.99, 1.01))
_INTEGER_RANGES = ((-100.0, 100.0), (1.0, 100.0), (1.0, 4.0))


class Values:
    """Random CPU tensors that depend on ``key`` alone, so that a case can be replayed by itself, on any device.

    They are fp64 unless a method says otherwise. No global random state is read or changed.
    """

    def __init__(self, *key: object) -> None:
        words = [each if isinstance(each, int) and each >= 0 else zlib.crc32(repr(each).encode()) for each in key]
        self.rng = np.random.default_rng(words)

    # Exact: any order of adding gives the same result.

    def integers(self, shape: Shape, low: int, high: int) -> Tensor:
        """From ``low`` to ``high``, both included."""
        return _tensor(self.rng.integers(low, high, tuple(shape), endpoint=True)).double()

    def nonzero_integers(self, shape: Shape, largest: int) -> Tensor:
        drawn = self.rng.integers(-largest, largest, tuple(shape), np.int16)
        return _tensor(drawn + (drawn >= 0)).double()

    def thinned(self, values: Tensor, density: float) -> Tensor:
        """About this share of the values is kept, and the rest become zero."""
        return values * (self.uniform(values.shape) < density)

    def identifying(self, shape: Shape, summed: int = 1) -> Iterator[Tensor]:
        """Passes of non-zero integers that together give each element a number of its own.

        Any ``summed`` of them add up to no more than ``EXACT_LIMIT``.
        """
        half = EXACT_LIMIT // summed
        numbers = self.permutation(math.prod(shape)).reshape(tuple(shape))
        # Every pass must look random by itself, so the higher digits are mixed with the lowest.
        digits = lowest = (numbers + int(self.rng.integers(2 * half))) % (2 * half)
        while True:
            yield (digits - half + (digits >= half)).double()
            numbers = numbers // (2 * half)
            if not numbers.any():
                return
            digits = (numbers + lowest) % (2 * half)

    def distinct(self, shape: Shape, signed: bool = True) -> Tensor:
        """int64 with distinct magnitudes, from 2 to twice their number plus 7. If signed, half are negative."""
        count = math.prod(shape)
        flat = self.rng.permutation(2 * count + 6)[:count] + 2
        return _tensor((flat * (1 - 2 * self._halves(count)) if signed else flat).reshape(shape))

    # Random: the result is rounded.

    def uniform(self, shape: Shape, low: float = 0, high: float = 1) -> Tensor:
        return _tensor(self.rng.uniform(low, high, tuple(shape)))

    def normal(self, shape: Shape) -> Tensor:
        return _tensor(self.rng.standard_normal(tuple(shape)))

    def signed(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Normally distributed values that ``dtype`` holds exactly. None is subnormal."""
        drawn = _tensor(self.rng.standard_normal(tuple(shape), np.float32))
        return drawn.abs().clamp(min=_SMALLEST).copysign(drawn).to(dtype).double()

    def positive(self, shape: Shape, dtype: torch.dtype, terms: int = 1) -> Tensor:
        """Values that ``dtype`` holds exactly. Nothing cancels, and a sum of ``terms`` products of them is near 1."""
        return (self.uniform(shape, 0.5, 1.5) / math.sqrt(terms)).to(dtype).double()

    def uneven(self, shape: Shape) -> Tensor:
        """Rows and columns differ in magnitude, so that a quantised operand is wrong with another's scale."""
        rows, columns = self.uniform((*shape[:-1], 1), -1, 1).exp2(), self.uniform(shape[-1:], 0.5, 1.5)
        return self.normal(shape) * rows * columns

    def perturbed(self, tensor: Tensor, eps: float) -> Tensor:
        """Each element is moved by up to ``eps`` of itself."""
        return tensor.cpu().double() * (1 + self.uniform(tensor.shape, -eps, eps))

    # In a dtype of the caller's, for an operator of which nothing else is known.

    def of_dtype(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Normally distributed floats, or small integers."""
        if dtype.is_complex:
            return torch.complex(self.normal(shape), self.normal(shape)).to(dtype)
        if dtype.is_floating_point:
            return _tensor(self.rng.standard_normal(tuple(shape), _drawn_as(dtype))).to(dtype)
        return self.in_range(shape, dtype, (-8, 8) if dtype.is_signed else (0, 16))

    def in_range(self, shape: Shape, dtype: torch.dtype, bounds: Range) -> Tensor:
        """Uniform. A range of integers is cut to the dtype's. Raises ``ValueError`` if the dtype cannot hold it."""
        (low, high), (least, most) = bounds, _span(dtype)
        if dtype.is_complex:
            part = torch.float64 if dtype == torch.complex128 else torch.float32
            return torch.complex(*(self.in_range(shape, part, bounds) for _ in range(2))).to(dtype)
        if dtype.is_floating_point and least <= low <= high <= most:
            shares = _tensor(self.rng.random(tuple(shape), _drawn_as(dtype)))
            # In halves, since the width itself may overflow.
            return shares.mul_(high / 2 - low / 2).add_(low / 2).mul_(2).clamp_(low, high).to(dtype)
        low, high = max(low, least), min(high, most, 2**63 - 1)
        if not dtype.is_floating_point and low <= high and math.ceil(low) <= math.floor(high):
            return _tensor(self.rng.integers(math.ceil(low), math.floor(high), tuple(shape), endpoint=True)).to(dtype)
        raise ValueError(f"{dtype} does not hold the range from {bounds[0]} to {bounds[1]}")

    # Masks, indices and routing.

    def booleans(self, shape: Shape) -> Tensor:
        """Half are true."""
        return _tensor(self._halves(math.prod(shape)).reshape(shape) == 0)

    def permutation(self, count: int) -> Tensor:
        return _tensor(self.rng.permutation(count))

    def indices(self, shape: Shape, below: int) -> Tensor:
        """int64, with as many different values as can be while one still repeats."""
        count = math.prod(shape)
        order = self.rng.permutation(below)
        return _tensor(order[self.rng.permutation(count) % max(min(below, count - 1), 1)].reshape(shape))

    def choices(self, rows: int, picks: int, odds: Tensor) -> Tensor:
        """For each row, ``picks`` different int64 indices into ``odds``, as a router chooses experts."""
        with np.errstate(divide="ignore"):
            waits = self.rng.exponential(size=(rows, len(odds))) / odds.numpy()
        return _tensor(waits.argsort(1)[:, :picks].copy())

    def with_non_finite(self, values: Tensor) -> Tensor:
        """A sixth each become NaN, infinity and minus infinity."""
        kinds = self.rng.permutation(values.numel()).reshape(values.shape) % 6
        return _tensor(np.choose(kinds, [np.nan, np.inf, -np.inf, *[values.numpy()] * 3]))

    def _halves(self, count: int) -> np.ndarray:
        return (self.rng.permutation(count) + self.rng.integers(2)) % 2


def seed_global_generators(device: str, *key: object) -> None:
    """For a user's code, which draws from those."""
    seed = zlib.crc32(repr(key).encode())
    random.seed(seed)
    np.random.seed(seed)
    (torch.default_generator if device == "cpu" else torch).manual_seed(seed)  # seeding absent cards is slow


def constant(shape: Shape, dtype: torch.dtype, value: float) -> Tensor:
    """Raises ``ValueError`` if the dtype cannot hold the value."""
    least, most = _span(dtype)
    is_float = dtype.is_floating_point or dtype.is_complex
    if is_float and (value != value or abs(value) == math.inf or abs(value) <= most * (1 + 2**-12)):
        return torch.full(tuple(shape), float(value), dtype=torch.float64, device="cpu").to(dtype)
    if least <= value <= most and value == int(value):
        return torch.full(tuple(shape), int(value), dtype=dtype, device="cpu")
    raise ValueError(f"{dtype} does not hold {value}")


def usual_ranges(dtype: torch.dtype) -> list[Range]:
    """Ranges to try, the widest first, until one lies in an operator's domain."""
    if dtype.is_floating_point or dtype.is_complex:
        return list(_FLOAT_RANGES)
    least, most = _span(dtype)
    return list(dict.fromkeys((max(low, least), min(high, most)) for low, high in _INTEGER_RANGES))


def narrow_range(bounds: Range) -> Range:
    """A narrow part of one sign, in which sums do not cancel."""
    low, high = bounds
    return round(low + 0.53 * (high - low), 4), round(low + 0.58 * (high - low), 4)


def extreme_exponents(dtype: torch.dtype) -> dict[str, int]:
    """A power of two changes no digit, so a result stays exact unless some step has a narrower range."""
    return {"large": 7, "tiny": -14} if dtype == torch.float16 else {"large": 40, "tiny": -40}


def _span(dtype: torch.dtype) -> Range:
    if dtype == torch.bool:
        return 0, 1
    limits = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return limits.min, limits.max


def _drawn_as(dtype: torch.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == torch.float64 else np.float32)


def _tensor(array: np.ndarray | np.generic) -> Tensor:
    return torch.from_numpy(np.asarray(array))
