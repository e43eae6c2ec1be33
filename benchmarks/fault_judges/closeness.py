"""The comparison of the usual test. ``assert_close``'s own tolerances would fail correct half-precision sums."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-4, torch.float64: 1e-7}
#: A kernel's gradients are computed from rounded results.
GRADIENT_SLACK = 3


class TestFailed(Exception):
    """Raised by the code under test or by a comparison, and not by what sets them up."""


@contextmanager
def under_test() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TestFailed(f"{type(error).__name__}: {' '.join(str(error).split())}") from error


def assert_near(actual: Tensor, golden: Tensor, dtype: torch.dtype, slack: float = 1) -> None:
    """``dtype`` is the one computed in. The absolute tolerance is scaled to the golden, as if it were about 1."""
    tolerance = TOLERANCES.get(dtype, 0) * slack
    scale = float(golden.detach().double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
    torch.testing.assert_close(actual.double(), golden.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True)
