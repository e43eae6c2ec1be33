"""What is learnt of a checkout as it loads, and what may be named in it."""

import re

import pytest

from hyper_parallel.verify import UsageError, check_layouts, run_on_ranks
from hyper_parallel.verify.hosts.upstream.layer import CheckoutHost
from hyper_parallel.verify.numerics.geometry import Layout, Mesh
from hyper_parallel.verify.pipeline.checkout import ALIAS
from tests.helpers import ROOT
from tests.st.small_layer import write_small_layer


@pytest.fixture
def layer(tmp_path):
    def layer(**additions):
        root = write_small_layer(tmp_path / "march", "march")
        for name, text in additions.items():
            (path,) = (root / "hyper_parallel/core").rglob(f"{name}.py")
            path.write_text(path.read_text() + text)
        return root

    return layer


def answers(root, *requests, operator=None):
    """For each list of targets, its report or its usage error. A fork has torch, which a new process must import."""
    home = str(ROOT / "hyper_parallel/__init__.py")

    def in_its_own_process():
        import sys
        from importlib import import_module, util

        import_module("torch.distributed").destroy_process_group()
        spec = util.spec_from_file_location(ALIAS, home)
        spec.loader.exec_module(sys.modules.setdefault(ALIAS, util.module_from_spec(spec)))
        process, tree = (
            import_module(f"{ALIAS}.verify.{name}") for name in ("pipeline.checkout_process", "hosts.upstream.tree")
        )

        def attempt(function, *arguments, **options):
            try:
                return function(*arguments, **options)
            except process.UsageError as error:
                return str(error)

        if isinstance(checkout := attempt(process.Checkout, tree.find_tree(root)), str):
            return checkout
        options = process.Options(command="layouts", host=root, operator=operator, meshes=["2"], effort=0.05)
        with process.recording():
            found = [attempt(process.check_loaded, checkout, own, options) for own in requests]
        return [each if isinstance(each, str) else each.to_dict() for each in found]

    return run_on_ranks(in_its_own_process, 1, real=True, timeout=240)[0]


@pytest.mark.parametrize(
    ("additions", "told"),
    [
        ({"rules": "def broken(:"}, r"rules\.py, line \d+: syntax error"),
        ({"rules": "import hyper_parallel.mc2"}, "No module named 'hyper_parallel.mc2'"),  # ours must not stand in
        ({"_op_dispatch": "get_distributed_op.__self__.clear()"}, "registers no layout rule"),
    ],
)
def test_a_checkout_that_cannot_be_used(layer, additions, told):
    assert re.search(told, answers(layer(**additions)))


def test_an_import_that_does_not_end_is_given_up(layer, monkeypatch):
    monkeypatch.setattr("hyper_parallel.verify.pipeline.checkout._SECONDS_TO_LOAD", 0)
    with pytest.raises(UsageError, match=r"cannot be imported: that did not end in 0\.1 s"):
        check_layouts(host=layer(rules="import time; time.sleep(600)"), timeout=0.1)


UNEVEN = """
def distribute_tensor(whole, mesh, placements):
    made = DTensor(whole.{cut}(mesh.mesh_shape[0])[mesh.rank // 2], mesh, placements)
    made.shape = whole.shape
    return made
"""


@pytest.mark.parametrize(
    ("source", "told"),
    [
        (UNEVEN.format(cut="flip(0).chunk"), "does not cut them as torch.chunk does"),
        (UNEVEN.format(cut="chunk"), "from_local takes no global shape"),
        (
            UNEVEN.format(cut="chunk") + "DTensor.from_local = lambda *args, shape=None: DTensor(*args)",
            "an operator's output takes its global shape from one rank's part",
        ),
    ],
    ids=["another cut", "no shape", "shape lost"],
)
def test_half_a_support_for_uneven_shards_is_a_limit_and_no_fault_of_a_rule(layer, source, told):
    (report,) = answers(layer(dtensor=source), ["relu"])
    assert report["passed"] and told in report["notes"][0]


def test_no_placements_can_say_that_an_axis_of_one_rank_is_the_major_one():
    reversed_order, host = Layout(((1, 0),), (None, None)), CheckoutHost(None)
    assert [host.holds(reversed_order, Mesh(shape), (8,)) for shape in ((2, 2), (2, 1))] == [True, False]


def test_what_may_be_named(layer, write):
    root = layer(_op_dispatch="_OP_DISPATCHER.whitelist = ['exp']\nrules.DistributedOp('dropout')")
    (root / "hyper_parallel/core/shard/ops/__init__.py").unlink()  # a namespace package
    absent = write("from hyper_parallel.verify import OpSpec\nSPEC = OpSpec('rellu', abs, [(4,)])", "absent.py")
    suffixed = write(
        """
        from hyper_parallel.core.shard.ops.rules import NeedsShapes

        class Mine(NeedsShapes):
            infer_layout_suffix = "WithShape"

        Mine("relu")
        """
    )
    refused = {
        "exp": "exp cannot be replayed: the dispatcher runs it on the local tensors",
        "dropout": "dropout cannot be replayed",
        "rellu": "'rellu' is neither a file nor an operator that the checkout registers. Did you mean relu?",
        absent: "the checkout has no rule for rellu. Did you mean relu?",
        write("", "empty.py"): "defines no rule (a DistributedOp subclass) and no OpSpec",
    }
    report, *errors = answers(root, [suffixed], *([target] for target in refused), operator="Cos")
    assert report["passed"] and report["notes"][0].startswith("--as Cos was not used")
    assert [told if told in error else error for told, error in zip(refused.values(), errors)] == [*refused.values()]
