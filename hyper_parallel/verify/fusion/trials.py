"""The calls of each layer, with what every rank must return. The kernel is a black box throughout."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..precision import inputs
from ..precision.bound import rounding_bound
from ..specs import Fusion, OpSpec

LAYERS = ("computation", "communication", "fused")

#: One rank's (m, k, n): aligned, then with a tail in each dimension. The vendor's kernels need k of 256 or more.
LOCAL_SIZES = ((16, 256, 32), (5, 259, 7))


@dataclass
class Trial:
    label: str
    inputs: list[tuple[Tensor, Tensor]]  # by rank
    expected: list[list[Tensor]]  # by rank, then output
    #: By rank, the error that rounding explains in the first output. None where the result must be exact.
    bounds: list[Tensor] | None = None
    #: How many groups share the ranks. Rank r is in group r % groups.
    groups: int = 1


def trials(spec: OpSpec, layer: str, ranks: int, dtype: torch.dtype, seed: int) -> Iterator[Trial]:
    assert spec.fusion is not None
    fusion, generator = spec.fusion, torch.Generator().manual_seed(seed)
    for m, k, n in LOCAL_SIZES:
        if layer == "communication":
            yield from _moving_only(spec, fusion, ranks, m, k)
            continue
        # Alone, each rank multiplies what it would in the fused run: all the rows, and its own k and n.
        group = 1 if layer == "computation" else ranks
        whole = (m * ranks, k * group, n) if fusion.reduces else (m * ranks, k, n * group)
        copies = ranks // group
        for x1, x2 in inputs.sparse_integers(*whole, generator):
            yield _trial("small integers", spec, x1, x2, group, copies)
        x1, x2 = (inputs.signed_random(shape, dtype, generator) for shape in (whole[:2], whole[1:]))
        bound = rounding_bound(x1, x2, dtype, group if fusion.reduces else 1)
        trial = _trial("random values", spec, x1, x2, group, copies)
        trial.bounds = _parts(bound, fusion.outputs[0], group) * copies
        yield trial
    if layer == "communication" and ranks >= 4 and ranks % 2 == 0:
        yield _two_groups(spec, fusion, ranks // 2)


def _moving_only(spec: OpSpec, fusion: Fusion, ranks: int, m: int, k: int) -> Iterator[Trial]:
    """With the identity as every rank's weight, the kernel returns what its collective moved."""
    identities = torch.cat([torch.eye(k, dtype=torch.float64)] * ranks, dim=fusion.inputs[1])
    shape = (m * ranks, identities.shape[0])
    yield _trial(
        "values that name their rank", spec, inputs.rank_marks(shape, fusion.inputs[0], ranks), identities, ranks
    )
    for digits in inputs.position_digits(shape):
        yield _trial("values that spell their position", spec, digits, identities, ranks)


def _two_groups(spec: OpSpec, fusion: Fusion, size: int) -> Trial:
    """A kernel that ignores its group, or takes its global rank for its place in it, is right on the whole job."""
    marks, digits, *_ = _moving_only(spec, fusion, size, *LOCAL_SIZES[0][:2])
    ranks = [(trial, index) for index in range(size) for trial in (marks, digits)]
    own_inputs, expected = (
        [trial.inputs[index] for trial, index in ranks],
        [trial.expected[index] for trial, index in ranks],
    )
    return Trial("two groups at once, of the even and the odd ranks", own_inputs, expected, groups=2)


def _trial(label: str, spec: OpSpec, x1: Tensor, x2: Tensor, group: int, copies: int = 1) -> Trial:
    assert spec.fusion is not None
    result = spec.golden(x1, x2)
    outputs = result if isinstance(result, tuple) else (result,)
    local_inputs = zip(_parts(x1, spec.fusion.inputs[0], group), _parts(x2, spec.fusion.inputs[1], group))
    expected = zip(*[_parts(output, dim, group) for output, dim in zip(outputs, spec.fusion.outputs)])
    return Trial(label, list(local_inputs) * copies, [list(own) for own in expected] * copies, groups=copies)


def _parts(whole: Tensor, dim: int | None, ranks: int) -> list[Tensor]:
    return [whole] * ranks if dim is None else list(whole.tensor_split(ranks, dim))
