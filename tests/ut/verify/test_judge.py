"""The judge and its inputs, held to torch.chunk and to plain numpy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.verify.checks.layouts.case import Case
from hyper_parallel.verify.checks.layouts.columns import count_combinations
from hyper_parallel.verify.checks.layouts.judge import ShardedResult
from hyper_parallel.verify.checks.layouts.problems import Problem
from hyper_parallel.verify.numerics.geometry import Layout, Mesh, all_layouts, blocks
from hyper_parallel.verify.results import Report
from hyper_parallel.verify.specs import OpSpec, Sample, built_in_specs, tensor
from tests.helpers import chunked, combinations, on_mesh

KINDS = ("sum", "avg", "max", "min", "prod")
IDENTITY = OpSpec("identity", lambda x: x, [Sample(tensor("a b"))], exact=True)


def evidence(pieces, expected, exact=False):
    arrays = [np.array(piece, dtype=float) for piece in pieces]
    return ShardedResult(Mesh((len(pieces),)), arrays, np.array(expected, dtype=float), torch.float64, exact)


@pytest.mark.parametrize("length", [1, 5, 12, 13])
def test_blocks_are_those_of_torch_chunk(length):
    for axes in [(0,), (1,), (0, 1), (1, 0)]:
        held = on_mesh((2, 3), lambda mesh, axes=axes: chunked(torch.arange(length), [axes], mesh).tolist())
        assert held == [list(range(length))[block[0]] for block in blocks(Mesh((2, 3)), (axes,), (length,))]


@given(st.sampled_from(all_layouts(2, Mesh((2, 3)), KINDS)))
def test_pieces_fit_their_own_layout_and_reveal_it(layout):
    mesh = Mesh((2, 3))
    (whole,) = Problem(IDENTITY, 0, (12, 7), mesh, 0).inputs
    pieces = [whole.piece(layout, rank) for rank in range(6)]
    fitting = list(ShardedResult(mesh, pieces, whole.array, torch.float64, True).true_layouts())
    assert layout in fitting and len(set(np.abs(whole.array).flat)) == 84
    if all(layout.role(axis) is not None for axis in (0, 1)):
        assert fitting == [layout]


def test_on_integers_the_tolerance_is_zero():
    whole = Layout(((),), (None,))
    assert evidence([[0.0, 2.0**45]], [-0.0, 2.0**45], exact=True).against(whole) is None
    assert evidence([[0.0, 2.0**45 + 1]], [0.0, 2.0**45], exact=True).against(whole)


def test_rounding_passes_and_nothing_larger_does():
    whole, summed, largest = (Layout(((),), (kind,)) for kind in (None, "sum", "max"))
    assert evidence([[0.1], [0.2]], [0.3]).against(summed) is None
    assert evidence([[np.nan, np.inf]], [np.nan, np.inf]).against(whole) is None
    for pieces, expected in [([[1 + 1e-9]], [1]), ([[1e-9]], [2e-9]), ([[np.nan]], [1]), ([[1e300]], [np.inf])]:
        assert evidence(pieces, expected).against(whole)
    assert evidence([[-1e308], [1.5]], [1.0]).against(largest)


@pytest.mark.parametrize(
    "spec",
    [spec for spec in built_in_specs() if not (spec.fusion and spec.fusion.splits)][:8],
    ids=lambda spec: spec.name,
)
def test_the_size_of_the_space_is_that_of_its_enumeration_and_every_case_has_a_name(spec):
    mesh = Mesh((2,))
    every = combinations(spec, mesh)
    assert len(every) == len(set(every)) == sum(count_combinations(sample, mesh) for sample in spec.samples)
    assert all(Case.decoded(case.encoded(), spec) == case for case in (Case(mesh, each, "empty") for each in every))
    assert count_combinations(IDENTITY.samples[0], Mesh((2, 2, 2))) == len(all_layouts(2, Mesh((2, 2, 2)), KINDS))


def test_a_run_that_checked_nothing_has_not_passed():
    assert not Report(0, {}).passed
