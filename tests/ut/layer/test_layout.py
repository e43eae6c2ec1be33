import copy
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel import Layout, Partial, Replicate, Shard, StridedShard
from hyper_parallel.core.dtensor.dtensor import _build_layout
from tests.helpers import S0, S1, P, R, mesh_of, on_mesh, placements_of, random_layout


def test_placements_compare_by_type_and_value():
    assert len({Shard(0), Shard(0), StridedShard(0, 1), Shard(1), Partial(), Partial("SUM"), Partial("max"), R}) == 6
    assert [str(p) for p in (S0, StridedShard(0, 2), Replicate(), P)] == ["S(0)", "SS(0, 2)", "R", "P"]
    assert StridedShard(1, 2).is_shard(1) and not S0.is_shard(1) and not R.is_shard()
    assert P.is_partial("sum") and not P.is_partial("max") and not S0.is_partial() and not P.is_replicate()


@pytest.mark.parametrize(
    ("aliases", "tensor_map", "placements"),
    [
        (("dp", "None"), (1, -1), (S0, R)),
        (("tp", "dp"), (0, 1), (S1, S0)),
        ((("dp", "tp"), "None"), ((1, 0), -1), (S0, S0)),
        ((("tp", "dp"), "None"), ((0, 1), -1), (StridedShard(0, 4), S0)),
        ((), (), (R, R)),
    ],
)
def test_the_three_spellings_agree(aliases, tensor_map, placements):
    layout = Layout((2, 4), ("dp", "tp"))(*aliases)
    assert (layout.tensor_map, layout.placements, layout.alias_tensor_map) == (tensor_map, placements, aliases)
    recorded = layout(placements)
    assert recorded.tensor_map is None
    recorded.placement_to_tensor_map(len(aliases))
    assert recorded == layout


@given(st.randoms(use_true_random=False))
def test_placements_survive_a_round_trip(rng):
    mesh = mesh_of(2, 3, 4)
    dims, partial = random_layout(rng, 3, 3)
    layout = _build_layout(mesh, placements_of(dims, partial, mesh.shape), 3)
    assert layout.sharding == (tuple(map(tuple, dims)), tuple(partial))
    assert layout.tensor_map_to_placement() == placements_of(dims, partial, mesh.shape)


def test_derived_fields_never_go_stale_and_copies_are_independent():
    layout = _build_layout(mesh_of(2, 4), (S0, R), 2)
    before = copy.deepcopy(layout)
    layout.set_tensor_map((-1, 1))
    layout.set_partial_by_dev_axis("tp", "max")
    assert (layout.placements, layout.partial) == ((S1, Partial("max")), [None, "max"])
    assert layout.compact_str != before.compact_str
    assert before.placements == _build_layout(mesh_of(2, 4), (S0, R), 2).placements == (S0, R)
    layout.reset_partial()
    assert not layout.is_partial()


def test_queries():
    layout = Layout.from_device_mesh(mesh_of(2, 3, 4))(("tp", "dp"), "None")
    assert (layout.get_dim_split_num(0), layout.repeat_num(), layout.get_global_shape((2, 5))) == (8, 3, (16, 5))
    assert layout.is_dev_axis_apply_shard("dp") and layout.get_dev_axis_apply_shard_axis("cp") is None
    assert layout.alias_placements == (("tp", "dp"), "None")
    assert layout.to_dict()["tensor_map"] == ((0, 2), -1)
    assert on_mesh((2, 2), lambda mesh: _build_layout(mesh, [("tp", "dp")], 1).get_split_id(0)) == [0, 2, 1, 3]


def test_a_layout_made_inside_a_rule_finds_the_mesh_in_use():
    assert all(on_mesh((2, 2), lambda mesh: Layout(mesh.shape, mesh.mesh_dim_names, mesh.rank_list).mesh is mesh))


def with_tensor_map(layout, tensor_map, partial=None):
    if partial:
        layout.set_partial_by_dev_axis(partial, "sum")
    layout.set_tensor_map(tensor_map)
    return layout


def test_a_blank_layout_takes_its_partial_before_its_tensor_map():
    blank = Layout((2, 4), ("dp", "tp"))
    assert blank.alias_tensor_map is None and blank != "blank"
    assert with_tensor_map(blank, (0, -1), partial="dp").placements == (P, S0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda blank: blank("ep", "None"), "must name axes"),
        (lambda blank: blank("dp", "dp"), "at most once"),
        (lambda blank: blank("dp").set_partial_by_dev_axis("dp", "sum"), "Partial dim must be replicate"),
        (lambda blank: blank("dp").set_partial_by_dev_axis("tp", "median"), "unknown Partial reduction"),
        (lambda blank: blank("dp").get_global_shape((2, 2)), "does not fit"),
        (lambda blank: blank.tensor_map_to_placement(), "no tensor_map yet"),
        (lambda blank: blank([StridedShard(0, 3), S0]).placement_to_tensor_map(1), r"must be one of \[1, 4\]"),
        (lambda blank: blank([S1, R]).placement_to_tensor_map(1), "out of range"),
        (lambda blank: blank([S0]).placement_to_tensor_map(1), "one placement for each axis"),
        (lambda blank: StridedShard(0, 0), "at least 1"),
        (lambda blank: blank.placement_to_tensor_map(1), "no placements yet"),
        (lambda blank: _build_layout(blank.mesh, ["dp"], 2), "an entry for each of 2 tensor dimensions"),
        (lambda blank: with_tensor_map(blank, (2,)).sharding, "names no axis of a 2-D mesh"),
        (lambda blank: with_tensor_map(blank([R, R]), (1,), partial="dp").sharding, "also Partial"),
    ],
)
def test_bad_layouts_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make(Layout.from_device_mesh(mesh_of(2, 4)))


def test_rules_infer_without_any_framework():
    program = """
import sys
from hyper_parallel import Layout
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op
blank = Layout((4,), ("tp",))
layout, _ = get_distributed_op("MatmulReduceScatter").infer_layout([blank("None", "tp"), blank("tp", "None"), False])
print(layout.tensor_map, [name for name in ("torch", "mindspore", "hyper_parallel.verify") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(0, -1) []\n"
