"""On the ranks: the path that a job on Ascend takes, through MindSpore's real functions, with gloo beneath them."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, communication, ops
from mindspore.mint import distributed as dist

from hyper_parallel import DTensor, Partial, init_device_mesh, mc2
from hyper_parallel.platform.mindspore import fused
from hyper_parallel.platform.mindspore.emulation import ascend_over_gloo
from hyper_parallel.platform.mindspore.platform import PLATFORM
from hyper_parallel.platform.rank_local import RankLocalDict

from . import operators, programs


@contextmanager
def on_ascend(like):
    RankLocalDict("mindspore groups").clear()
    with programs.mindspore_platform(), ascend_over_gloo() as emulator:
        yield init_device_mesh("npu", like.shape, mesh_dim_names=like.mesh_dim_names), emulator
    RankLocalDict("mindspore groups").clear()
    fused._FIRST.clear()


def fused_primitives(like, dtype, trans_x2, sizes):
    """How often each fused primitive ran, and the warnings."""
    with on_ascend(like) as (mesh, emulator), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        programs.mlp(mesh, dtype, trans_x2, not trans_x2, sizes, mesh.get_group("tp"))
    served = [emulator.served[name] for name in ("AllGatherMatmul", "MatmulReduceScatter")]
    return served, sorted({str(each.message) for each in caught if "MindSpore's" in str(each.message)})


def two_groups(like):
    with on_ascend(like) as (mesh, emulator):
        x, w = ops.ones((2, 256), ms.float16), ops.ones((256, 2), ms.float16)
        fused.all_gather_matmul(x, w, fused.Peers(mesh.get_group(0)), False, False)
        with pytest.warns(UserWarning, match="another came first"):
            fused.all_gather_matmul(x, w, fused.Peers(mesh.get_group(1)), False, False)
    return emulator.served["AllGatherMatmul"]


def collectives(like):
    with on_ascend(like) as (mesh, emulator):
        operators.redistribute_between_layouts(mesh, 16)
        flags = DTensor.from_local(Tensor([True, mesh.rank != 1]), mesh, [Partial("all")] * 2)
        assert flags.full_tensor().tolist() == [True, False]
        with pytest.raises(ValueError, match="rising order"):
            init_device_mesh("npu", (4,), rank_list=[3, 2, 1, 0])
    return sorted({name for name in emulator.served if "Comm" in name})


def launchers(like):
    with (
        mock.patch.dict(os.environ, MS_WORKER_NUM="2"),
        mock.patch.object(PLATFORM, "has_process_group", return_value=False),
        mock.patch.object(communication, "init", autospec=True) as init,
    ):
        PLATFORM.join_launcher("npu")
        init.assert_called_once_with("hccl")
        with pytest.raises(RuntimeError, match="torchrun, not msrun"):
            PLATFORM.join_launcher("cpu")


def groups_and_norms(like):
    rank, x = like.rank, ops.ones((2, 2), ms.float16)
    with on_ascend(like) as (mesh, _):
        communication.create_group("mine", [0, 1])
        assert mc2.matmul_reduce_scatter(x, x, "mine").tolist() == [[4, 4]]
        with pytest.raises(ValueError, match="no MindSpore group called 'theirs'"):
            mc2.matmul_reduce_scatter(x, x, "theirs")
        assert (PLATFORM.split_group([(0,)]) is None) == (rank == 1)
        norm = PLATFORM.differentiable_all_reduce(Tensor([3.0 + rank]), "norm2", mesh.get_group())
        assert norm.tolist() == pytest.approx([5])


def emulated_primitives(like):
    """What a card would do with each call: deliver it, or fail."""
    rank, x, world = like.rank, ops.ones((2, 2), ms.float16), "hccl_world_group"
    with on_ascend(like):
        sent, received = Tensor([10.0 + rank]), Tensor([0.0])
        pair = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        assert received.tolist() == [11 - rank]
        work = dist.all_gather_into_tensor(Tensor([0.0, 0.0]), sent, async_op=True)
        sent.zero_()
        with pytest.raises(RuntimeError, match="written to while a collective was sending it"):
            work.wait()
        for error, cause, arguments, options in [
            (RuntimeError, "no group called 'theirs'", ("theirs", 2), {}),
            (ValueError, "world_size is 4, but group", (world, 4), {}),
            (ValueError, "only the defaults", (world, 2), {"comm_turn": 1}),
        ]:
            with pytest.raises(error, match=cause):
                ops.all_gather_matmul(x, x, *arguments, **options)


def _gather_shapes(x1, x2, size, keep, trans_x2):
    product, gathered = ops.all_gather_matmul(x1, x2, "hccl_world_group", size, gather_output=keep, trans_x2=trans_x2)
    return product.shape, gathered.shape


def _scatter_shapes(x1, x2, size, keep, trans_x2):
    return (ops.matmul_reduce_scatter(x1, x2, "hccl_world_group", size, trans_x2=trans_x2).shape,)


def shape_inference(like):
    """Each call of a primitive in forward and backward, with its results' shapes and those that the compiler infers."""
    calls = []

    def watch(name, infer):
        real = getattr(ops, name)

        def watched(x1, x2, group, size, **options):
            result = real(x1, x2, group, size, **options)
            if not hasattr(x1, "placements"):
                flags = size, options.get("gather_output", True), options["trans_x2"]
                calls.append((infer, x1.shape, x2.shape, flags, tuple(each.shape for each in operators.listed(result))))
            return result

        return mock.patch.object(ops, name, watched)

    with watch("all_gather_matmul", _gather_shapes), watch("matmul_reduce_scatter", _scatter_shapes):
        fused_primitives(like, "float16", True, (4, 256, 520))
    return [
        (returned, ms.jit(infer)(*(Tensor(np.zeros(shape, np.float16)) for shape in shapes), *flags))
        for infer, *shapes, flags, returned in calls
    ]
