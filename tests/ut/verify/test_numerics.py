"""The input values, the comparison and the trees that every check shares."""

from collections import UserDict
from dataclasses import dataclass
from math import inf, nan
from types import SimpleNamespace

import pytest
import torch

from hyper_parallel.verify.numerics import products, trees
from hyper_parallel.verify.numerics.comparison import (
    EXACT,
    SnrFloor,
    Standard,
    Within,
    compare_tensors,
    compare_trees,
    differing_bits,
    proves_nothing,
    same_bits,
)
from hyper_parallel.verify.numerics.memory import MEMORY_LAYOUTS, InputBuffer
from hyper_parallel.verify.numerics.values import EXACT_LIMIT, Values, constant, narrow_range, usual_ranges
from hyper_parallel.verify.standards.tolerance import Tolerance

T = torch.tensor
CRITERIA = [EXACT, Within(0.5), Within(inf), SnrFloor(20), Standard(Tolerance()), Standard(Tolerance("snr"))]


@dataclass(frozen=True)
class Pair:
    first: object
    second: object


def exactly(_, actual, golden):
    return compare_tensors(actual, golden, EXACT)


def test_values_depend_on_the_key_alone():
    state = torch.get_rng_state()
    first, again, other = (Values(-3, "case", torch.float16, key).normal((8,)) for key in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("summed", [1, 8])
def test_identifying_passes_tell_every_element_apart_and_sum_exactly(summed):
    passes = torch.stack(list(Values(0).identifying((4, 30, 50), summed))).flatten(1)
    assert len(passes.unique(dim=1).T) == 6000
    assert passes.all() and passes.abs().max() * summed <= EXACT_LIMIT


@pytest.mark.parametrize(("ranks", "k", "summed"), [(2, 8, False), (8, 3000, True)])
def test_small_integers_use_every_step_and_stay_exact(ranks, k, summed):
    pairs = list(products.small_integers(Values(0), ranks, 4, k, 3, summed))
    assert sum(x2.abs().sum(2) for _, x2 in pairs).all()
    assert all((x1 @ x2).abs().sum(0).max() <= EXACT_LIMIT for x1, x2 in pairs)


@pytest.mark.parametrize("k", [3, 101])
def test_cancelling_operands_end_small(k):
    x1, x2 = products.cancelling_integers(Values(0), 4, 5, k, 6)
    assert (x1 @ x2).abs().sum(0).max() <= EXACT_LIMIT
    x1, x2 = products.cancelling_random(Values(0), 4, 5, k, 6, torch.bfloat16)
    assert (x1 @ x2).abs().max() < 1e-9 < (x1.abs() @ x2.abs()).min()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.uint8, torch.bool])
def test_values_of_any_dtype_keep_to_their_range(dtype):
    assert Values(0).of_dtype((3, 4), dtype).dtype == constant((), dtype, 1).dtype == dtype
    for low, high in usual_ranges(dtype)[:1]:
        drawn = Values(0).in_range((200,), dtype, (low, high))
        numbers = drawn.real.double() if dtype.is_complex else drawn.double()
        assert drawn.dtype == dtype and low <= numbers.min() < numbers.max() <= high


def test_the_ends_of_a_dtype_are_reached_and_not_passed():
    most = torch.finfo(torch.float32).max
    assert Values(0).in_range((99,), torch.float32, (-most, most)).isfinite().all()
    assert min(narrow_range((-8, 8))) > 0
    for dtype, bounds in ((torch.float16, (0, 1e6)), (torch.int8, (200, 300)), (torch.int32, (0.2, 0.8))):
        with pytest.raises(ValueError, match="does not hold"):
            Values(0).in_range((2,), dtype, bounds)
        with pytest.raises(ValueError, match="does not hold"):
            constant((2,), dtype, bounds[1])


def test_choices_differ_in_a_row_and_avoid_zero_odds():
    picks = Values(0).choices(200, 2, T([1.0, 0.0, 9.0, 1.0]))
    assert (picks[:, 0] != picks[:, 1]).all() and picks.unique().tolist() == [0, 2, 3]
    assert picks[:, 0].mode().values == 2


@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
def test_a_buffer_holds_its_values_and_sees_a_write(layout):
    values = Values(0).normal((3, 4))
    buffer = InputBuffer(values.clone(), layout)
    assert torch.equal(buffer.tensor, values) and buffer.holds(buffer.tensor[1]) and not buffer.changed()
    assert buffer.tensor.is_contiguous() == (layout in ("contiguous", "offset"))
    buffer.tensor[1, 1] = 7
    assert buffer.changed() and not buffer.updated(values).changed()


@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
def test_every_criterion_fails_at_the_first_wrong_stage(criterion):
    golden = T([1.0, nan, inf, -0.0])
    for actual, stage in [
        (T([1.0, nan, inf, 0.0]), None),
        (None, "structure"),
        (golden[None], "shape"),
        (golden.half(), "dtype"),
        (T([1.0, 2.0, inf, 0.0]), "non-finite"),
        (T([1.0, nan, -inf, 0.0]), "non-finite"),
        (T([nan, nan, inf, 0.0]), "non-finite"),
        (T([2.0, nan, inf, 0.0]), None if criterion == Within(inf) else "values"),
    ]:
        assert compare_tensors(actual, golden, criterion).failure == stage, actual


@pytest.mark.parametrize("criterion", [EXACT, Within(0.01), SnrFloor(40), Standard(Tolerance("cann"))], ids=repr)
def test_a_failure_has_its_pattern_and_its_map(criterion):
    golden = Values(0).positive((16, 16), torch.float16)
    actual = golden.half()
    actual[:, -2:] = 0
    result = compare_tensors(actual, golden, criterion, torch.float16)
    assert "is zero" in result.pattern() and "the last 2 columns" in result.pattern()
    assert result.error_map()["wrong"] == 32


def test_integers_are_compared_as_integers_and_quantised_values_as_values():
    assert not compare_tensors(T([2**60]), T([2**60 + 1]), EXACT).passed
    for golden, passed in ((T([1, 2]), True), (T([1.0, 2.5]), False), (T([1, 2 + 2**32]), False)):
        assert compare_tensors(T([1, 2]).int(), golden, Standard(Tolerance()), torch.int32).passed == passed
    stored = T([1.0, 2.0]).to(torch.float8_e4m3fn)
    assert compare_tensors(stored, T([1.0, 2.0]), EXACT, stored.dtype).passed
    assert "only the element at [1]" in compare_tensors(stored, T([1.0, 3.0]), EXACT, stored.dtype).pattern()


def test_a_pass_on_no_finite_value_proves_nothing():
    for golden, why in ((T([]), "empty"), (T([nan]), "NaN"), (T([nan, inf]), "non-finite"), (T([nan, 0]), None)):
        assert compare_tensors(golden, golden, EXACT).proves_nothing == why
    assert proves_nothing([T([nan]), T([1])]) is None


def test_bits_tell_the_zeros_apart_but_not_the_nans():
    assert differing_bits(T([0.0, nan, 1.0]), T([-0.0, -nan, 1.0])) == 1
    assert same_bits(T([]), T([])) and not same_bits(T([1]), T([[1]]))


def test_trees_are_compared_by_path():
    golden = {"kv": (T(1), T(2)), "loss": 0.5, "name": "a", "rest": None}
    actual = SimpleNamespace(rest=None, name="b", loss=0.5, kv=[T(1), T(3)])
    results = compare_trees(actual, golden, exactly)
    assert [path for path, each in results.items() if not each.passed] == ["output['kv'][1]", "output['name']"]
    ((path, result),) = compare_trees({**golden, "kv": [T(1)]}, golden, exactly).items()
    assert (path, result.text) == ("output['kv']", "is a sequence of 1, and the golden is a sequence of 2")


def test_trees_open_what_pytree_does_not():
    tree = (Pair(T(1), UserDict(b=T(2), a=T(3))), torch.Size([4]), T([[4.0]]).max(0))
    assert [each.item() for each in trees.tensors(trees.plain(tree, sort_keys=True))] == [1, 3, 2, 4, 0]
    pair, size, largest = trees.with_tensors(tree, range(5))
    assert pair == Pair(0, {"b": 1, "a": 2}) and size == (4,) and largest.indices == 4
