import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import DeviceMesh, Layout, distribute_tensor, init_device_mesh
from hyper_parallel.verify import RankFailure, run_on_ranks
from tests.helpers import S0, mesh_of, numbers, on_mesh


def test_a_mesh_needs_no_process_group_until_it_communicates():
    mesh = init_device_mesh("npu", (2, 4), mesh_dim_names=("dp", "tp"))
    assert (mesh.rank, mesh.ndim, mesh.size(), mesh.size("tp"), mesh.shape) == (0, 2, 8, 4, (2, 4))
    assert (mesh.axis_id("tp"), mesh.axis_id("dp"), mesh.axis_id("None"), mesh.axis_index("tp")) == (0, 1, -1, 1)
    assert mesh.get_devices_for_axis("dp", 6) == [2, 6]
    assert mesh.get_global_shape((3, 5), ((1, 0), -1)) == (24, 5)
    assert mesh.mesh.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(RuntimeError, match="without a process group"):
        mesh.get_group("tp")


def test_the_same_arguments_give_the_same_mesh_and_copies_share_it():
    mesh = mesh_of(2, 2)
    assert mesh is mesh_of(2, 2) is copy.deepcopy(mesh) is pickle.loads(pickle.dumps(mesh))


def test_each_rank_has_its_own_mesh():
    assert on_mesh((2, 3), lambda mesh: mesh.get_coordinate()) == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]


def test_sub_meshes_and_flattened_meshes_have_working_groups():
    def ranks_in(mesh):
        seen = [None] * mesh.size()
        dist.all_gather_object(seen, dist.get_rank(), group=mesh.get_group())
        assert seen == list(mesh.rank_list)
        return seen

    def body(mesh):
        flat = mesh["dp", "tp"].flatten()
        assert mesh["dp_tp"] is flat and flat.root_mesh is mesh and flat in mesh.sub_mesh
        assert mesh.get_group("dp_tp") is flat.get_group() and mesh["tp"].get_group() is mesh.get_group("tp")
        return ranks_in(mesh["cp"]), ranks_in(flat), ranks_in(mesh["dp", "cp"]["dp"]), ranks_in(mesh.flatten("all"))

    assert on_mesh((2, 2, 2), body)[6] == ([4, 6], [2, 3, 6, 7], [2, 6], list(range(8)))


def test_a_small_mesh_takes_the_block_of_ranks_around_this_one():
    def body():
        mesh = mesh_of(2)
        whole = numbers(3, seed=dist.get_rank() // 2)
        assert torch.equal(distribute_tensor(whole, mesh, [S0]).full_tensor(), whole)
        return mesh.rank_list

    assert run_on_ranks(body, 4) == [(0, 1), (0, 1), (2, 3), (2, 3)]


def test_shards_follow_the_order_of_rank_list():
    def body():
        mesh = init_device_mesh("cpu", (3,), rank_list=(2, 0, 1))
        x = distribute_tensor(torch.arange(3), mesh, [S0])
        return x.to_local().item(), x.full_tensor().tolist()

    assert run_on_ranks(body, 3) == [(1, [0, 1, 2]), (2, [0, 1, 2]), (0, [0, 1, 2])]


def test_a_mesh_from_existing_groups():
    def body(mesh):
        groups = [mesh.get_group("dp"), mesh.get_group("tp")]
        assert DeviceMesh.from_group(groups, "cpu", mesh.mesh, ("dp", "tp")).get_group("dp") is groups[0]
        with pytest.raises(ValueError, match="not the axes"):
            DeviceMesh.from_group(groups[::-1], "cpu", mesh.mesh)
        return DeviceMesh.from_group(groups[0], "cpu").rank_list

    assert on_mesh((2, 2), body)[1] == (1, 3)


def test_a_mesh_larger_than_the_job_is_refused():
    with pytest.raises(RankFailure, match="needs rank 3, but the job has 2 ranks"):
        run_on_ranks(lambda: mesh_of(4), 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: init_device_mesh("tpu", (2,)), "device_type"),
        (lambda: init_device_mesh("cpu", 2), "mesh_shape"),
        (lambda: init_device_mesh("cpu", (2, 0)), "mesh_shape"),
        (lambda: init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "a")), "distinct names"),
        (lambda: init_device_mesh("cpu", (2, 2), mesh_dim_names="ab"), "distinct names"),
        (lambda: init_device_mesh("cpu", (2,), rank_list=(0, 1, 2)), "needs 2 ranks"),
        (lambda: DeviceMesh("cpu", [0, 0]), "distinct, non-negative"),
        (lambda: DeviceMesh("cpu", [1, 2]).get_local_rank(), "rank 0 is not in mesh"),
        (lambda: mesh_of(2, 2).get_local_rank(), "None is no axis"),
        (lambda: mesh_of(2, 2)["ep"], "names no axis"),
        (lambda: mesh_of(2, 2)["tp", "dp"], "in the order"),
        (lambda: mesh_of(2, 2).flatten("tp"), "already taken"),
    ],
)
def test_bad_arguments_name_their_cause(make, cause):
    with pytest.raises((ValueError, KeyError), match=cause):
        make()


def test_parts_of_a_mesh_need_no_process_group_either():
    mesh = init_device_mesh("npu", (2, 3), mesh_dim_names=("outer", "inner"))
    assert (mesh["outer"].rank_list, mesh.flatten().rank_list) == ((0, 3), tuple(range(6)))
    assert mesh["outer", "inner"] is mesh and mesh["inner"].flatten() is mesh["inner"]
    assert Layout((5, 7), ("a", "b"), init_backend=False).mesh.rank_list == tuple(range(35))
