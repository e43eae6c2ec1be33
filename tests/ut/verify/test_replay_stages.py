"""Faults that show only in a second call, in backward or among other calls; and cases that cannot be replayed."""

import psutil
import pytest
import torch

from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec, Sample, UsageError, check_layouts, tensor
from hyper_parallel.verify.checks.layouts.shrink import shortest_history

SHARDED = "2/0/even/_/tp,_/tp,_"


def double_of_first(kernel=lambda x, y: x * 2):
    class Rule(DistributedOp):
        def preprocess(self, args, kwargs):
            return [each.to_local() for each in args], kwargs, [each.layout for each in args]

        def infer_layout(self, layouts):
            self._check_partial_inputs(layouts)
            if layouts[0].tensor_map != layouts[1].tensor_map:
                raise ValueError("shard both alike")
            return (layouts[0],), None

        def get_expand_impl(self, *_):
            return kernel

    Rule("double_of_first")
    return OpSpec("double_of_first", lambda x, y: x * 2, [Sample(tensor("a b"), tensor("a b"))])


def test_right_cases_pass_one_after_another():
    report = check_layouts([double_of_first()], cases=[SHARDED, "2/0/even/_/_,tp/_,tp"])
    assert report.passed and report.layouts[0].total("gradients") == 2


@pytest.mark.parametrize(
    ("kernel", "told"),
    [
        (lambda x, y: x.detach() * 2, "the gradient of input 0: rank 0 gets none, though one device does"),
        (lambda x, y: x * 2 + (y - y.detach()), "the gradient of input 1 is"),
    ],
    ids=["lost", "invented"],
)
def test_a_gradient_that_one_side_lacks_is_a_fault(kernel, told):
    (finding,) = check_layouts([double_of_first(kernel)], cases=[SHARDED]).findings
    assert finding.title == "a gradient is wrong" and told in finding.message


@pytest.mark.parametrize(("error", "told"), [("ValueError", "it is refused"), ("KeyError", "raised KeyError")])
def test_a_call_that_works_only_once_is_a_fault(write, error, told):
    rule = write(f"""
        from hyper_parallel import DistributedOp

        class Once(DistributedOp):
            def preprocess(self, args, kwargs):
                if vars(self).setdefault("first", args[0]) is not args[0]:
                    raise {error}("used up")
                return (args[0].to_local(),), kwargs, [args[0].layout]

            def infer_layout(self, layouts):
                return (layouts[0],), None

        Once("neg")
    """)
    (finding,) = check_layouts([rule], cases=["2/0/even/_/tp,_"]).findings
    assert finding.title == "the same call gives another answer the second time" and told in finding.details["true"]


def test_a_failure_that_never_comes_again_is_still_a_finding():
    errors = iter([1])
    spec = double_of_first(lambda x, y: x * 2 + next(errors, 0))
    (finding,) = check_layouts([spec], cases=[SHARDED]).findings
    assert finding.details["true"] == "it fails only among other calls"


def test_a_history_is_halved_only_while_one_half_is_enough():
    assert shortest_history("abcdefgh", lambda calls: "b" in calls and "c" in calls) == "abcd"


def test_a_case_that_is_too_large_is_counted_and_is_no_pass():
    report = check_layouts(["mm"], cases=["256/0/even/_/tp,_/_,tp"])
    assert not report.passed
    assert report.layouts[0].meshes[0].skipped == {"its tensors would be too large on this mesh": 1}


def test_bad_usage_in_one_worker_ends_the_others():
    DistributedOp("mine")
    children = psutil.Process().children()
    with pytest.raises(UsageError, match="without dispatching mine"):
        check_layouts([OpSpec("mine", torch.sin, [(2,)], call=torch.sin)], jobs=2)
    assert psutil.Process().children() == children


def test_the_seed_alone_decides_what_a_random_operator_draws():
    """Ranks that draw apart agree by luck on a few elements, and luck must not be blamed on the cache."""
    draws = []

    class DrawsApart(DistributedOp):
        def infer_layout(self, layouts, extra_args):
            self._check_partial_inputs(layouts[:1])
            return layouts[0]

        def get_expand_impl(self, func, *_):
            return lambda *args, **kwargs: (draws.append(torch.rand(()).item()), func(*args, **kwargs))[1]

    DrawsApart("dropout")

    def drawn(callers_seed, cases, seed=0):
        draws.clear()
        torch.manual_seed(callers_seed)
        assert check_layouts(["dropout"], cases=cases, seed=seed).layouts
        return set(draws)

    first, second = "2/0/even/_/tp,_", "2/0/even/_/_,tp"
    alone = drawn(1, [second])
    assert len(alone) > 2 and alone == drawn(2, [second]) and alone < drawn(3, [first, second])
    assert not alone & drawn(1, [second], seed=1)
