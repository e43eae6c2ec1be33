"""Does a layout describe what the ranks hold? And if not, which does?"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ...numerics.bound import outside
from ...numerics.geometry import Layout, Mesh, Shape, blocks, local_shapes, peers, shardings, with_partials

#: Rounding in fp64, with room for long sums: 2**14 units in the last place.
_FP64_BOUND = 2.0**-38
#: Past this many axes there are too many layouts to try them all.
MAX_SEARCH_AXES = 5

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "all": np.minimum,
    "weighted": np.add,
}


class LocalPart(NamedTuple):
    """One rank's part of a tensor, and what the layer claims about the whole."""

    local: np.ndarray
    layout: Layout | None  # None for a plain tensor, which every rank must hold whole
    shape: Shape
    dtype: torch.dtype
    weight: float | None = None


def weighted_pieces(mesh: Mesh, parts: Sequence[LocalPart]) -> list[np.ndarray]:
    """The local tensors. Those of a weighted mean are scaled by their share, so that they add up to it."""
    pieces, claim = [part.local for part in parts], parts[0].layout
    if claim is not None and "weighted" in claim.partial:
        for ranks in peers(mesh, tuple(axis for axis, kind in enumerate(claim.partial) if kind == "weighted")):
            weights = np.array([parts[rank].weight for rank in ranks], dtype=float)
            with np.errstate(all="ignore"):
                for rank, share in zip(ranks, weights / weights.sum()):
                    pieces[rank] = np.asarray(pieces[rank] * share)
    return pieces


def _combiner(kind: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    if not kind.startswith("norm"):
        return _COMBINE[kind]
    power = float(kind.removeprefix("norm"))
    return lambda first, second: (np.abs(first) ** power + np.abs(second) ** power) ** (1 / power)


class Mismatch(NamedTuple):
    symptom: str
    text: str


class ShardedResult:
    """The ranks' local tensors beside the single-device answer."""

    def __init__(
        self,
        mesh: Mesh,
        pieces: Sequence[np.ndarray],
        expected: np.ndarray,
        dtype: torch.dtype,
        exact: bool,
        lowest_precision: torch.dtype | None = None,
        own_error: float = 0,
    ) -> None:
        """``lowest_precision`` is the least precise dtype that the values passed through, if not their own.
        ``own_error`` is that of ``expected``."""
        self.lowest_precision, self._own_error = lowest_precision or dtype, own_error
        self.mesh, self.pieces, self.expected, self.dtype, self._exact = mesh, pieces, expected, dtype, exact
        self.shapes = tuple([piece.shape for piece in pieces])

    def against_claims(self, parts: Sequence[LocalPart]) -> Mismatch | None:
        first = parts[0]
        for rank, other in enumerate(parts):
            if other.layout != first.layout:
                claims = [
                    part.layout.described(self.mesh) if part.layout else "a plain tensor" for part in (first, other)
                ]
                return Mismatch("ranks", f"rank 0 claims {claims[0]}, and rank {rank} claims {claims[1]}")
            if other.dtype != self.dtype:
                return Mismatch("dtype", f"its dtype on rank {rank} is {other.dtype}, and on one device {self.dtype}")
        layout = first.layout or Layout.whole(self.expected.ndim, self.mesh)
        if len(layout.dims) != self.expected.ndim:
            return Mismatch("ndim", f"it is {self.expected.ndim}-D, and its tensor_map is for {len(layout.dims)}-D")
        mismatch = self.against(layout)
        for rank, other in enumerate(parts):
            if mismatch is None and other.shape != self.expected.shape:
                return Mismatch(
                    "shape", f"its global shape is {self.expected.shape}, but rank {rank} says {other.shape}"
                )
        return mismatch

    def against(self, layout: Layout) -> Mismatch | None:
        mesh, pieces, expected = self.mesh, self.pieces, self.expected
        wanted = local_shapes(mesh, layout.dims, expected.shape)
        if wanted != self.shapes:
            rank = next(rank for rank, shape in enumerate(wanted) if shape != self.shapes[rank])
            return Mismatch("values", f"rank {rank} holds {self.shapes[rank]}, where the claim gives it {wanted[rank]}")
        replicas, sets = _structure(mesh, layout)
        for first, other in replicas:
            if not self.equal(pieces[other], pieces[first]):
                return Mismatch("values", f"ranks {first} and {other} are claimed to be replicas, but they differ")
        held = blocks(mesh, layout.dims, expected.shape)
        for ranks in sets:
            if not self.equal(self._combined(layout, ranks), np.asarray(expected[held[ranks[0]]])):
                who = f"rank {ranks[0]} does not hold" if len(ranks) == 1 else f"ranks {list(ranks)} do not combine to"
                return Mismatch("values", f"{who} the values that one device computes there")
        return None

    def true_layouts(self) -> Iterator[Layout]:
        """Every layout that describes the pieces, replicas before reductions."""
        if self.mesh.ndim > MAX_SEARCH_AXES:
            return
        kinds: tuple[str, ...] = ("all", "max") if self.dtype == torch.bool else ("sum", "max", "min")
        if self.dtype.is_floating_point:
            kinds = ("sum", "avg", "max", "min", "prod")
        for dims in _shardings_by_shapes(self.mesh, self.expected.shape).get(self.shapes, ()):
            yield from (layout for layout in with_partials(dims, self.mesh, kinds) if self.against(layout) is None)

    def assembled(self, layout: Layout) -> np.ndarray | None:
        """The whole tensor that the pieces make under a layout, if they fit it."""
        if len(layout.dims) != self.expected.ndim:
            return None
        if local_shapes(self.mesh, layout.dims, self.expected.shape) != self.shapes:
            return None
        whole = np.empty_like(self.expected)
        for ranks in _structure(self.mesh, layout)[1]:
            whole[blocks(self.mesh, layout.dims, whole.shape)[ranks[0]]] = self._combined(layout, ranks)
        return whole

    def largest_error(self, layout: Layout) -> tuple[Shape, Any, Any] | None:
        """Under a layout that the pieces fit: where in the whole it is, what the ranks make there, and what is due."""
        if self.assembled(layout) is None:
            return None
        held, found = blocks(self.mesh, layout.dims, self.expected.shape), []
        for ranks in peers(self.mesh, tuple(axis for axis, kind in enumerate(layout.partial) if kind)):
            got, due = np.asarray(self._combined(layout, ranks)), np.asarray(self.expected[held[ranks[0]]])
            if got.size:
                with np.errstate(all="ignore"):
                    gap = np.abs(np.subtract(got, due, dtype=got.dtype if got.dtype.kind in "ic" else float))
                gaps = np.where((got == due) | ((got != got) & (due != due)), 0, np.nan_to_num(gap, nan=np.inf))
                at = np.unravel_index(gaps.argmax(), gaps.shape)
                place = tuple(int(index + part.start) for index, part in zip(at, held[ranks[0]]))
                found.append((gaps[at], place, got[at].item(), due[at].item()))
        return max(found, key=lambda each: each[0])[1:] if found else None

    def is_rounding(self, layout: Layout | None, dtype: torch.dtype) -> bool:
        """Whether a kernel that computes in this dtype could be that far off."""
        looser = ShardedResult(self.mesh, self.pieces, self.expected, self.dtype, self._exact, dtype)
        layout = layout or Layout.whole(self.expected.ndim, self.mesh)
        return self.dtype.is_floating_point and looser.against(layout) is None

    def _combined(self, layout: Layout, ranks: tuple[int, ...]) -> np.ndarray:
        parts = [self.pieces[rank] for rank in ranks]
        if len(parts) > 1:
            with np.errstate(all="ignore"):
                for kind, count in zip(layout.partial, self.mesh.shape):
                    if kind:
                        stride, combine = len(parts) // count, _combiner(kind)
                        totals = parts[:stride]
                        for start in range(stride, len(parts), stride):
                            totals = list(map(combine, totals, parts[start : start + stride]))
                        parts = [total / count for total in totals] if kind == "avg" else totals
        return parts[0]

    def equal(self, actual: np.ndarray, wanted: np.ndarray) -> bool:
        """-0 equals +0, and NaN equals NaN."""
        if actual.dtype == wanted.dtype and actual.tobytes() == wanted.tobytes():
            return True
        if not self.dtype.is_floating_point and not self.dtype.is_complex:
            return bool((actual == wanted).all())
        if actual.size and abs(actual.item(0) - wanted.item(0)) > 1 + abs(wanted.item(0)) and not self._loose:
            return False  # most wrong layouts end here, before any array arithmetic
        relative, absolute = self._tolerance
        with np.errstate(all="ignore"):
            return not outside(actual, wanted, absolute + relative * np.abs(wanted)).any()

    @property
    def _loose(self) -> bool:
        return self.lowest_precision != torch.float64 or (self._exact and self.mesh.size >= 64)

    @cached_property
    def _tolerance(self) -> tuple[float, float]:
        """Zero wherever the arithmetic was on integers that fp64 holds; otherwise a bound on rounding alone."""
        magnitudes = np.abs(np.concatenate([part.ravel() for part in (self.expected, *self.pieces)])).astype(float)
        # A sentinel such as -1e308 in one piece must not loosen the bound on the other elements.
        magnitudes = magnitudes[magnitudes < (2.0**62 if self._exact else 2.0**20)]
        scale = float(magnitudes.max(initial=2.0**-4))
        if self.lowest_precision not in (torch.float64, torch.complex128):
            relative = torch.finfo(self.lowest_precision).eps * (64 if self.lowest_precision == torch.float32 else 4)
        elif self._exact and scale < 2.0**46 and not (magnitudes % 1).any():
            return 0.0, 0.0
        else:
            relative = _FP64_BOUND
        return relative, relative * scale + 4 * self._own_error


@lru_cache(maxsize=1 << 12)
def _structure(mesh: Mesh, layout: Layout) -> tuple[list[tuple[int, int]], list[tuple[int, ...]]]:
    """The pairs of ranks that must agree; and, for one replica of each block, the ranks whose pieces make it."""
    axes = range(mesh.ndim)
    copies = peers(mesh, tuple(axis for axis in axes if layout.role(axis) is None))
    firsts = {ranks[0] for ranks in copies}
    sets = peers(mesh, tuple(axis for axis in axes if layout.partial[axis]))
    return [(ranks[0], other) for ranks in copies for other in ranks[1:]], [
        ranks for ranks in sets if ranks[0] in firsts
    ]


@lru_cache(maxsize=256)
def _shardings_by_shapes(mesh: Mesh, shape: Shape) -> dict[tuple[Shape, ...], list[tuple[tuple[int, ...], ...]]]:
    found: dict[tuple[Shape, ...], list[tuple[tuple[int, ...], ...]]] = {}
    for dims in shardings(len(shape), tuple(range(mesh.ndim))):
        found.setdefault(local_shapes(mesh, dims, shape), []).append(dims)
    return found
