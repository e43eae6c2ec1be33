"""Sums and lengths of float64 vectors: quick, on the calling thread, and safe at the ends of the range."""

import math

import numpy as np

# Dot products go by short rows. On a long one OpenBLAS wakes its own threads, which costs more than the product.
_BLAS_ROW = 8192
_SAFE_SQUARES = (1e-250, 1e250)


def total(values: np.ndarray) -> float:
    return float(np.einsum("i->", values))  # vectorised, which ndarray.sum is not


def dot(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) <= _BLAS_ROW:
        return float(first.dot(second))
    whole = len(first) - len(first) % _BLAS_ROW
    rows = np.matmul(first[:whole].reshape(-1, 1, _BLAS_ROW), second[:whole].reshape(-1, _BLAS_ROW, 1))
    return float(rows.sum()) + (dot(first[whole:], second[whole:]) if whole < len(first) else 0.0)


def is_safe(squares: float) -> bool:
    """Whether a sum of squares has neither overflowed nor lost its terms."""
    return _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]


def rescaled(values: np.ndarray, squares: float) -> tuple[np.ndarray, float, float]:
    """The values in a unit in which their squares are safe, their length in that unit, and the unit."""
    if is_safe(squares):
        return values, math.sqrt(squares), 1.0
    unit = float(max(values.max(), -values.min()))
    if unit == 0 or unit == math.inf:
        return values, unit, 1.0
    values = values / unit
    return values, math.sqrt(dot(values, values)), unit
