import re

import pytest
import torch

from hyper_parallel import (
    DistributedOp,
    DTensor,
    Layout,
    NoRuleError,
    RefusalError,
    RuleError,
    SkipDTensorDispatch,
    distribute_tensor,
    distributed_operator,
    get_platform,
)
from hyper_parallel.core.shard import cache
from hyper_parallel.core.shard.cache import LayoutCacheManager
from tests.helpers import S0, S1, P, R, mesh_of, no_communication, numbers, on_mesh


class Rows(DistributedOp):
    """For operators that treat each row alone, written as upstream writes rules."""

    inferred = 0

    def preprocess(self, args, kwargs):
        return (args[0].to_local(), *args[1:]), kwargs, [args[0].layout, *args[1:]]

    def infer_layout(self, cache_values):
        self.inferred += 1
        self._check_partial_inputs(cache_values[:1])
        if cache_values[0].tensor_map[1] != -1:
            raise ValueError("columns must\nbe whole")
        return (cache_values[0],), None


def operator(rule, function, name="custom"):
    return distributed_operator(name)(function), rule(name)


def test_an_operator_without_a_rule_says_what_to_do_on_one_line():
    x = distribute_tensor(numbers(4, 4), mesh_of(2, 2), [S0, R])
    with pytest.raises(NoRuleError) as caught:
        torch.trace(x)
    assert str(caught.value) == (
        "trace has no layout rule, and got args[0] (4, 4) [Shard(0), Replicate()] on mesh (dp=2, tp=2). "
        "Register a DistributedOp for it, or call it on plain tensors: "
        "args[0].redistribute(mesh, [Replicate(), Replicate()]).to_local()"
    )


def test_a_refusal_of_anyones_rule_names_the_smallest_redistribute():
    tile, _ = operator(Rows, lambda x: x.repeat(1, 2))
    with no_communication(), pytest.raises(RefusalError) as caught:
        tile(distribute_tensor(numbers(4, 6), mesh_of(2, 2), [S0, S1]))
    assert str(caught.value) == (
        "custom refuses args[0] (4, 6) [Shard(0), Shard(1)] on mesh (dp=2, tp=2): columns must be whole. "
        "It is valid after args[0].redistribute(mesh, [Shard(0), Replicate()])."
    )


def test_a_rule_for_a_torch_function_takes_effect_when_it_is_made():
    Rows("fliplr")
    flipped = on_mesh((3,), lambda mesh: torch.fliplr(distribute_tensor(numbers(4, 2), mesh, [S0])).full_tensor())
    assert torch.equal(flipped[2], numbers(4, 2).fliplr())


@pytest.mark.parametrize("own_wrapping", [False, True])
def test_uneven_outputs_get_their_global_shape(own_wrapping):
    class OwnWrapping(Rows):
        def wrap_output(self, output, layouts):
            return DTensor.from_local(output, layouts[0].mesh, layouts[0].placements)

    tile, _ = operator(OwnWrapping if own_wrapping else Rows, lambda x, times: x.repeat(1, times))

    def body(mesh):
        for rows, times in [(5, 2), (6, 2), (5, 3), (1, 2)]:
            result = tile(distribute_tensor(numbers(rows, 2), mesh, [S0]), times)
            assert torch.equal(result.full_tensor(), numbers(rows, 2).repeat(1, times))

    on_mesh((2,), body)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x + 0 * get_platform().differentiable_all_reduce(x.sum(), "sum", torch.distributed.group.WORLD),
    ],
)
def test_uneven_inputs_are_refused_where_shapes_cannot_be_traced(function):
    opaque, _ = operator(Rows, function)

    def body(mesh):
        assert opaque(distribute_tensor(numbers(6, 2), mesh, [S0])).shape == (6, 2)
        with pytest.raises(
            RefusalError, match=r"uneven.*valid after args\[0\].redistribute\(mesh, \[Replicate\(\)\]\)"
        ):
            opaque(distribute_tensor(numbers(5, 2), mesh, [S0]))

    on_mesh((2,), body)


def test_a_kernel_that_reads_its_rank_is_taken_as_even():
    class Scatter(Rows):
        def infer_layout(self, cache_values):
            return (cache_values[0]("tp", "None"),), None

    scatter, _ = operator(Scatter, lambda x, group: x.chunk(group.size())[group.rank()])
    results = on_mesh(
        (2,), lambda mesh: scatter(distribute_tensor(numbers(4, 3), mesh, [R]), mesh.get_group()).full_tensor()
    )
    assert torch.equal(results[0], numbers(4, 3))


def test_the_cache_tells_apart_whatever_a_rule_could():
    first, rule = operator(Rows, lambda x, flag: x)
    x = distribute_tensor(numbers(4, 2), mesh_of(2), [S0])
    flags = [1, True, 1.0, "1", (1,), [1], (True,), {"a": 1}, {"b": 1}, slice(1), None]
    for flag in flags * 2:
        first(x, flag)
    assert rule.inferred == len(flags)
    for uncacheable in [torch.ones(1), {1}] * 2:
        first(x, uncacheable)
    assert rule.inferred == len(flags) + 4
    LayoutCacheManager.get_instance().clear_cache()
    first(x, 1)
    assert rule.inferred == len(flags) + 5


def test_changing_one_tensors_layout_touches_no_other_and_not_the_cache():
    double, _ = operator(Rows, lambda x: x * 2)
    x, other = (distribute_tensor(numbers(4, 2), mesh_of(2), [R]) for _ in range(2))
    result = double(x)
    for tensor in (x, result):
        tensor.layout.set_partial_by_dev_axis("tp", "sum")
    assert x.placements == (P,) and other.placements == double(other).placements == (R,)


@pytest.mark.parametrize(
    ("suffix", "call", "layouts", "extra"),
    [
        ("", lambda f, x: f(x, 2, None, key=x), [True, False, False, True], [2]),
        ("WithShape", lambda f, x: f(x, 2), [True, False], [2, [(4, 2), None]]),
        ("WithTupleExpand", lambda f, x: f([x, x], 2), [True, True, False], [2]),
    ],
)
def test_the_older_protocol(suffix, call, layouts, extra):
    class Older(DistributedOp):
        infer_layout_suffix = suffix

        def infer_layout(self, layouts, extra_args):
            self.seen = [isinstance(layout, Layout) for layout in layouts], extra_args
            return layouts[0]

        def get_expand_impl(self, func, output_layout, layouts, extra_args):
            return lambda *args, **kwargs: -func(*args, **kwargs)

    first, rule = operator(Older, lambda x, *_, **__: x[0] if isinstance(x, list) else x)
    x = distribute_tensor(numbers(4, 2), mesh_of(2), [S0])
    result = call(first, x)
    assert rule.seen == (layouts, extra)
    assert result.placements == (S0,) and torch.equal(result.to_local(), -x.to_local())


def test_the_older_protocol_may_rewrite_a_shape():
    class Reshape(DistributedOp):
        infer_layout_suffix = "Reshape"

        def infer_layout(self, layouts, extra_args):
            (rows,), _ = extra_args
            return layouts[0]("tp"), (rows // 2,)

    flat, _ = operator(Reshape, lambda x, *shape: x.reshape(*shape))
    result = flat(distribute_tensor(numbers(4, 2), mesh_of(2), [S0]), 8)
    assert (result.shape, result.local_shape) == ((8,), (4,))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda layout: layout, "must return (layouts, extra)"),
        (lambda layout: ((layout, layout), None), "2 layouts for 1 outputs"),
        (lambda layout: ((Layout.from_device_mesh(layout.mesh),), None), "no tensor_map"),
        (lambda layout: ((Layout((3,), ("x",))("x", "None"),), None), "is on mesh (x=3)"),
        (lambda layout: (((0, -1),), None), "is not a Layout"),
    ],
)
def test_an_impossible_answer_is_the_rules_error_and_no_refusal(answer, cause):
    class Broken(Rows):
        def infer_layout(self, cache_values):
            return answer(cache_values[0])

    double, _ = operator(Broken, lambda x: x * 2)
    with pytest.raises(RuleError, match=re.escape(cause)):
        double(distribute_tensor(numbers(4, 2), mesh_of(2), [S0]))


def test_operands_on_different_meshes_are_refused():
    add, _ = operator(DistributedOp, torch.add)
    with pytest.raises(RefusalError, match="the meshes differ"):
        add(distribute_tensor(numbers(4), mesh_of(2), [R]), distribute_tensor(numbers(4), mesh_of(4), [R]))


def test_skipping_dispatch_runs_on_the_local_tensors():
    x = distribute_tensor(numbers(4, 2), mesh_of(2), [S0])
    with SkipDTensorDispatch():
        result = torch.trace(x)
    assert type(result) is torch.Tensor and result == numbers(4, 2)[:2].trace()


def test_a_dtensor_inside_a_container_that_is_not_searched_is_an_error():
    def first(tensors):
        return torch.overrides.handle_torch_function(first, tensors, tensors)

    with pytest.raises(NoRuleError, match="inside a container other than a list or a tuple"):
        first({distribute_tensor(numbers(4), mesh_of(2), [S0])})


def test_a_function_that_is_called_grad_is_not_taken_for_autograds():
    def grad(x):
        return torch.overrides.handle_torch_function(grad, (x,), x)

    with pytest.raises(NoRuleError, match="grad has no layout rule"):
        grad(distribute_tensor(numbers(4), mesh_of(2), [S0]))


def test_a_full_cache_starts_again(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    LayoutCacheManager.get_instance().clear_cache()
    scale, rule = operator(Rows, torch.mul)
    x = distribute_tensor(numbers(4, 2), mesh_of(2), [R])
    for factor in (1, 2, 1, 3, 1):
        assert torch.equal(scale(x, factor).to_local(), numbers(4, 2) * factor)
    assert rule.inferred == 4


@pytest.mark.parametrize("copy", [torch.clone, lambda x: torch.from_numpy(x.numpy())], ids=["traced", "opaque"])
def test_outputs_that_are_empty_or_no_tensors_pass_through(copy):
    class Thrice(Rows):
        def infer_layout(self, cache_values):
            return (cache_values[0],) * 3, None

    call, _ = operator(Thrice, lambda x: (copy(x), x.new_empty(0), "note"))
    rows, empty, note = call(distribute_tensor(numbers(4, 2), mesh_of(2), [S0]))
    assert (rows.shape, empty.shape, note) == ((4, 2), (0,), "note")


def test_more_outputs_on_a_shard_than_on_the_whole_is_the_rules_error():
    call, _ = operator(Rows, lambda x: x if len(x) == 4 else (x, x))
    with pytest.raises(RuleError, match="1 layouts for 2 outputs"):
        call(distribute_tensor(numbers(4, 2), mesh_of(2), [S0]))


def test_a_shape_that_wrap_output_states_wins_over_the_traced_one():
    class States(Rows):
        def wrap_output(self, output, layouts):
            return DTensor.from_local(output, layouts[0].mesh, layouts[0].placements, shape=(3, 2))

    drop_a_row_each, _ = operator(States, lambda x: x[1:])
    found = on_mesh((2,), lambda mesh: drop_a_row_each(distribute_tensor(numbers(5, 2), mesh, [S0])).full_tensor())
    torch.testing.assert_close(found, [numbers(5, 2)[[1, 2, 4]]] * 2)
