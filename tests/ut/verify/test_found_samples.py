"""Samples for an operator that has no spec: from the calls that were seen, or from its schema."""

import torch

from hyper_parallel.verify.specs import examples

aten = torch.ops.aten


def outlines(samples):
    return [[(arg.dims, arg.values) for arg in sample.tensors] for sample in samples]


def test_an_operator_that_only_backward_calls_is_seen_there():
    x = torch.tensor([[-1.0, 2.0, 3.0]])
    [((gradient, output), options)] = examples.calls_of(aten.tanh_backward.default, torch.tanh, ((x,), {}))
    assert torch.equal(output, x.tanh()) and gradient.shape == x.shape and not options


def test_values_are_drawn_where_the_function_is_finite_and_a_random_one_has_no_sample():
    call = (torch.ones(2, 3),), {}
    assert outlines(examples.samples_from(torch.log, [call])) == [[(("d2", "d3"), "positive")]]
    assert examples.samples_from(torch.rand_like, [call]) == []


def test_indices_keep_the_sizes_that_they_were_made_for_and_masks_need_not():
    x = torch.ones(2, 3)
    (taken,) = examples.samples_from(torch.index_select, [((x, 1, torch.tensor([2, 0])), {})])
    assert outlines([taken]) == [[((2, 3), "real"), ((2,), "index")]] and taken.tensors[1].below == 3
    masked = examples.samples_from(torch.where, [((x > 0, -x.long(), 1), {})])
    assert outlines(masked) == [[(("d2", "d3"), "bool"), (("d2", "d3"), "integer")]]


def test_a_schema_gives_lists_of_tensors_and_no_sample_without_a_tensor():
    joined = examples.guessed_samples(aten.cat.default)
    assert {sample.kwargs["dim"] for sample in joined} == {0, 1, -1}
    assert all(len(sample.args[0]) == 2 for sample in joined)
    assert examples.guessed_samples(aten.ones.default) == []
