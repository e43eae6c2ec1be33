import re

import pytest
import torch
import torch.distributed as dist

import hyper_parallel
from hyper_parallel import RefusalError, StridedShard, distribute_tensor
from hyper_parallel.core.dtensor.dtensor import _build_layout
from hyper_parallel.core.shard.ops.parallel_all_gather_matmul import _normalize_agm_args
from hyper_parallel.core.shard.ops.parallel_matmul_reduce_scatter import _normalize_mrs_args
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op
from hyper_parallel.mc2 import all_gather_matmul, matmul_reduce_scatter
from hyper_parallel.verify import run_on_ranks
from tests import properties
from tests.helpers import S0, S1, P, R, mesh_of, no_communication, numbers, on_mesh


def infer(name, x1, x2, *flags):
    mesh = mesh_of(4) if len(x1) == 1 else mesh_of(2, 4)
    layouts, extra = get_distributed_op(name).infer_layout([_build_layout(mesh, x, 2) for x in (x1, x2)] + list(flags))
    assert extra is None
    return layouts


def test_argument_defaults():
    assert _normalize_agm_args("a", "b", "g", 2) == (("a", "b", "g", 2, None, 0, True, 0, False, False), {})
    assert _normalize_mrs_args("a", "b", "g", 2) == (("a", "b", "g", 2, "sum", None, 0, False, False), {})


@pytest.mark.parametrize(
    ("x1", "x2", "flags", "product", "gathered", "partial"),
    [
        ([R], [R], (False, True), (-1, -1), (-1, -1), False),
        ([S0], [S1], (False, True), (-1, 0), (-1, -1), False),
        ([R], [S0], (True, True), (-1, 0), (-1, -1), False),
        ([S0], [R], (False, False), (-1, -1), (-1,), False),
        ([R, S0], [R, R], (False, True), (-1, -1), (-1, -1), False),
        ([S1], [S0], (False, True), (-1, -1), (-1, 0), True),
    ],
)
def test_without_a_group_the_gather_answers_as_upstream(x1, x2, flags, product, gathered, partial):
    first, second = infer("AllGatherMatmul", x1, x2, *flags)
    assert (first.tensor_map, second.tensor_map, first.is_partial()) == (product, gathered, partial)


@pytest.mark.parametrize(
    ("x1", "x2", "trans_x2", "tensor_map"),
    [
        ([S1], [S0], False, (0, -1)),
        ([S1], [S1], True, (0, -1)),
        ([S0, S1], [R, S0], False, ((1, 0), -1)),
        ([R, S1], [S1, S0], False, (0, 1)),
    ],
)
def test_without_a_group_the_scatter_answers_as_upstream(x1, x2, trans_x2, tensor_map):
    assert infer("MatmulReduceScatter", x1, x2, trans_x2).tensor_map == tensor_map


@pytest.mark.parametrize(
    ("name", "x1", "x2", "cause"),
    [
        ("AllGatherMatmul", [P], [R], "Partial status"),
        ("AllGatherMatmul", [R], [S0], "k-dim.*placement.*must match"),
        ("AllGatherMatmul", [S0, S0], [R, R], "jointly sharded"),
        ("MatmulReduceScatter", [P], [S0], "Partial status"),
        ("MatmulReduceScatter", [R], [R], "x1 k-dim.*must be Shard"),
        ("MatmulReduceScatter", [S1], [R], r"x2 dim.*\(k\) layout must match"),
    ],
)
def test_without_a_group_they_refuse_as_upstream(name, x1, x2, cause):
    with pytest.raises(ValueError, match=cause):
        infer(name, x1, x2, *([False, True] if name == "AllGatherMatmul" else [False]))


@pytest.mark.parametrize(("mesh_shape", "accepted"), [((3,), 3), ((2, 2), 28), ((2, 3), 28)])
def test_every_accepted_call_matches_one_device(mesh_shape, accepted):
    assert set(on_mesh(mesh_shape, properties.fused_matmuls_match_one_device)) == {accepted}


GATHER, SCATTER = all_gather_matmul, matmul_reduce_scatter
REFUSED = [
    (GATHER, [R, P], [R, R], 8, "Partial status"),
    (GATHER, [R, R], [R, R], 8, "must shard x1's rows"),
    (GATHER, [S0, R], [R, S1], 8, "must shard x1's rows"),
    (GATHER, [StridedShard(0, 2), S0], [R, R], 8, "innermost axis"),
    (GATHER, [S1, S0], [R, R], 8, "must match"),
    (GATHER, [S0, S0], [S1, R], 8, r"\(dp\) would shard both dimensions"),
    (GATHER, [S0, S0], [R, R], 6, "6 rows do not divide evenly among the 4 ranks"),
    (SCATTER, [R, S1], [P, S0], 8, "Partial status"),
    (SCATTER, [S1, R], [S0, R], 8, "'tp' must shard k"),
    (SCATTER, [S1, S1], [StridedShard(0, 2), S0], 8, r"by \(dp, tp\) in x1 and by \(tp, dp\) in x2"),
    (SCATTER, [S0, S1], [S1, S0], 8, "would shard both dimensions"),
    (SCATTER, [S0, S1], [R, S0], 6, "do not divide"),
]


@pytest.mark.parametrize(("operator", "x1", "x2", "rows", "cause"), REFUSED)
def test_invalid_calls_are_refused_before_any_communication_with_advice_that_works(operator, x1, x2, rows, cause):
    def operands(mesh):
        return {"x1": distribute_tensor(numbers(rows, 4), mesh, x1), "x2": distribute_tensor(numbers(4, 6), mesh, x2)}

    def refusal(mesh):
        with pytest.raises(RefusalError, match=cause) as caught:
            operator(*operands(mesh).values(), "tp")
        return str(caught.value)

    with no_communication():
        (message,) = set(on_mesh((2, 2), refusal))
    assert "\n" not in message and f"x1 ({rows}, 4) {x1}, x2 (4, 6) {x2} on mesh (dp=2, tp=2)" in message

    def follow_the_advice(mesh):
        tensors = operands(mesh)
        for name, placements in re.findall(r"(x\d)\.redistribute\(mesh, (\[.*?\])\)", message):
            names = {name: getattr(hyper_parallel, name) for name in ("Shard", "StridedShard", "Replicate")}
            tensors[name] = tensors[name].redistribute(mesh, eval(placements, names))
        result = operator(*tensors.values(), "tp")
        return (result[0] if operator is GATHER else result).full_tensor()

    assert torch.equal(on_mesh((2, 2), follow_the_advice)[3], numbers(rows, 4) @ numbers(4, 6))


@pytest.mark.parametrize(("operator", "x1", "x2"), [(GATHER, [S0, S0], [R, S1]), (SCATTER, [S0, S1], [R, S0])])
class TestArguments:
    def call(self, mesh, operator, x1, x2, *args, **kwargs):
        tensors = distribute_tensor(numbers(8, 4), mesh, x1), distribute_tensor(numbers(4, 6), mesh, x2)
        result = operator(*tensors, *args, **kwargs)
        return result[0] if operator is GATHER else result

    def test_the_group_is_a_name_a_process_group_or_inferred(self, operator, x1, x2):
        def body(mesh):
            for group in (["tp"], ["tp", 2], [mesh.get_group("tp")], [dist.new_group([0, 1]), 2], []):
                if group[:1] != [dist.GroupMember.NON_GROUP_MEMBER]:
                    assert self.call(mesh, operator, x1, x2, *group).shape == (8, 6)
            return self.call(mesh, operator, x1, x2).full_tensor()

        assert torch.equal(on_mesh((2, 2), body)[1], numbers(8, 4) @ numbers(4, 6))

    def test_what_is_no_axis_or_not_supported_is_refused(self, operator, x1, x2):
        def body(mesh):
            for args, kwargs, cause in [
                (["ep"], {}, "'ep' is no axis"),
                ([dist.group.WORLD], {}, "process group is no axis"),
                ([7], {}, "not a process group"),
                (["tp", 4], {}, "world_size is 4, but axis 'tp' has 2 ranks"),
                (["tp"], {"bias": torch.ones(5)}, r"bias must have shape \(6,\)"),
                (["tp"], {"trans_input": True}, "trans_input must be False"),
                (["tp"], {"trans_x2": True}, "differ in k"),
            ]:
                with pytest.raises(RefusalError, match=cause):
                    self.call(mesh, operator, x1, x2, *args, **kwargs)
            with pytest.raises(RefusalError, match="both be DTensors"):
                operator(distribute_tensor(numbers(8, 4), mesh, x1), numbers(4, 6), "tp")

        with no_communication():
            on_mesh((2, 2), body)


def test_no_group_can_be_inferred_from_replicated_inputs():
    x = distribute_tensor(numbers(4, 4), mesh_of(2), [R])
    with pytest.raises(RefusalError, match=r"no group was given.*valid after x1.redistribute\(mesh, \[Shard\(0\)\]\)"):
        all_gather_matmul(x, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_plain_tensors_are_each_ranks_own_part(dtype):
    def body():
        rank = dist.get_rank()
        x, w = (numbers(4, 4) % 3).to(dtype), (numbers(4, 4, seed=1) % 3).to(dtype)
        product, gathered = all_gather_matmul(x.chunk(2)[rank], w.T, trans_x2=True, gather_output=False)
        assert torch.equal(product, x @ w) and gathered.shape == (0,)
        part = matmul_reduce_scatter(x.chunk(2, 1)[rank], w.chunk(2)[rank], dist.group.WORLD, 2)
        assert torch.equal(part, (x @ w).chunk(2)[rank])
        for call, cause in [
            (lambda: all_gather_matmul(x, w, "tp"), "plain tensors have no mesh"),
            (lambda: all_gather_matmul(x, w, None, 4), "world_size is 4"),
            (lambda: all_gather_matmul(x, w.double()), "same dtype"),
            (lambda: matmul_reduce_scatter(x[:3], w), "does not divide"),
            (lambda: matmul_reduce_scatter(x, w, reduce_op="max"), "reduce_op must be 'sum'"),
        ]:
            with pytest.raises(ValueError, match=cause):
                call()

    run_on_ranks(body, 2)
