"""``layouts --host PATH``: on copies of our own layer with seeded faults, on a small layer with upstream's habits,
and on the real checkout that HP_UPSTREAM names."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hyper_parallel.verify import OpSpec, UsageError, check_layouts
from hyper_parallel.verify.gating.reports import gather_reports
from tests.gate_project import commit
from tests.helpers import ROOT
from tests.st.small_layer import write_small_layer

UPSTREAM = os.environ.get("HP_UPSTREAM")

SEEDED_RULES = """
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp

class TakesPartial(DistributedOp):
    _allow_partial_inputs = True

class ForgetsTheLayout(DistributedOp):
    def preprocess(self, args, kwargs):
        self.layout = args[0].layout
        self._check_partial_inputs([self.layout])
        return (args[0].to_local(),), kwargs, ["the same for all"]

    def infer_layout(self, cache_values):
        return (self.layout,), None

TakesPartial("exp")
ForgetsTheLayout("cos")
"""

ALONG_ONE = """
class AlongOne(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        if not extra_args or layouts[0].tensor_map[extra_args[0]] != -1:
            raise ValueError("only along an unsharded dimension, given by position")
        return super().infer_layout(layouts)
"""

ONE_FAULT_OF_EACH_STAGE = """
import torch
from hyper_parallel import DistributedOp

class Unary(DistributedOp):
    def preprocess(self, args, kwargs):
        self._check_partial_inputs([args[0].layout])
        return (args[0].to_local(), *args[1:]), kwargs, [args[0].layout]

    def infer_layout(self, layouts):
        return (layouts[0],), None

class ClearsItsInput(Unary):
    def get_expand_impl(self, func, *_):
        return lambda x: (func(x), x.detach().zero_())[0]

class DrawsApart(Unary):
    pass

class DoublesTheGradient(Unary):
    def get_expand_impl(self, func, *_):
        return lambda x: func(x).add_(x - x.detach())

class RefusesUntilCached(Unary):
    def preprocess(self, args, kwargs):
        self.sharded = set(args[0].layout.tensor_map) != {-1}
        self.layout = args[0].layout
        return *super().preprocess(args, kwargs)[:2], ["the same for all"]

    def infer_layout(self, cache_values):
        if self.sharded:
            raise ValueError("whole only")
        return (self.layout,), None

    def wrap_output(self, output, layouts):
        return super().wrap_output(output, (self.layout,))

class ReadsAPlainLayout(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        if any(each.is_partial() or set(each.tensor_map) != {-1} for each in layouts):
            raise ValueError("whole only")
        return layouts[0]

class DoublesAPlainInput(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        if any(each.is_partial() or set(each.tensor_map) != {-1} for each in filter(None, layouts)):
            raise ValueError("whole only")
        return next(filter(None, layouts))

    def get_expand_impl(self, func, layout, layouts, extra_args):
        return lambda a, b: func(a, b) * (1 + (None in layouts))

ClearsItsInput("neg"), DrawsApart("dropout"), DoublesTheGradient("neg_")
ReadsAPlainLayout("mm"), DoublesAPlainInput("bmm"), RefusesUntilCached("sin")
"""

# One import of torch for all scripts: each runs in a fork, as the main program.
RUN_SCRIPTS = """
import json, os, runpy, sys, torch
torch.testing.assert_close(torch.ones(1), torch.ones(1))  # its first call imports much
codes = []
for arguments in json.loads(sys.argv[1]):
    if not (child := os.fork()):
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(codes))
"""


def copy_of_our_layer(root, **replacements):
    shutil.copytree(ROOT / "hyper_parallel", root / "hyper_parallel", ignore=shutil.ignore_patterns("verify", "__py*"))
    for name, (old, new) in replacements.items():
        (path,) = root.rglob(f"{name}.py")
        source = path.read_text()
        assert old in source
        path.write_text(source.replace(old, new) if old else source + new)
    return root


def files_in(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def faults(report):
    return {(finding.op, finding.fault) for finding in report.findings}


def exit_codes(folder, findings, *checkouts):
    """Of each finding's script on real ranks: with no argument, and then on each of these checkouts."""
    runs = []
    for number, finding in enumerate(findings):
        assert finding.script and "hyper_parallel.verify import" not in finding.script, finding.message
        (script := folder / f"finding_{number}.py").write_text(finding.script)
        runs += [[str(script)], *([str(script), str(checkout)] for checkout in checkouts)]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("COVERAGE")}
    command = [sys.executable, "-c", RUN_SCRIPTS, json.dumps(runs)]
    done = subprocess.run(command, cwd=folder, env=plain, capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_seeded_faults_in_a_copy_of_our_layer_are_found_and_shown_on_real_ranks(tmp_path):
    slicing = "return moves.narrow(local, dim, sum(sizes[:index]), sizes[index])"
    faulty = copy_of_our_layer(
        tmp_path / "faulty copy",
        parallel_slice=("", SEEDED_RULES),
        redistribute_steps=(slicing, slicing.replace("sum(sizes[:index])", "0")),
    )
    before = files_in(faulty)
    report = check_layouts(["exp", "cos", "sin", "redistribute"], host=faulty, meshes=["2"], effort=0.05)

    shown = {("exp", "output-none-partial"), ("cos", "earlier-call"), ("redistribute", "result")}
    shown.add(("distribute_tensor", "result"))
    assert faults(report) == shown | {("exp", "output-partial"), ("redistribute", "gradient")}
    assert [check.op for check in report.layouts if check.total("gradients") and not check.findings] == ["sin"]
    assert [check.op for check in report.layouts if check.total("sound") and not check.findings][1:] == ["full_tensor"]
    assert report.findings[0].details["rule"] == "TakesPartial, in hyper_parallel/core/shard/ops/parallel_slice.py"
    assert shlex.split(report.findings[0].reproduce)[:5] == ["hp-verify", "layouts", "exp", "--host", str(faulty)]
    assert exit_codes(tmp_path, [own for own in report.findings if (own.op, own.fault) in shown], ROOT) == [1, 0] * 4
    assert files_in(faulty) == before


def test_a_script_shows_a_fault_of_each_stage_on_real_ranks(tmp_path, write):
    targets = [write(ONE_FAULT_OF_EACH_STAGE), ROOT / "examples" / "unchecked_group_rule.py"]
    report = check_layouts(targets, host=ROOT, meshes=["2"], effort=0.015)
    shown = {
        ("neg", "input"),
        ("dropout", "output-draws"),
        ("neg_", "gradient"),
        ("sin", "earlier-call"),
        ("mm", "rule-plain-input"),
        ("bmm", "output-plain-input"),
        ("AllGatherMatmul", "output-none"),
    }
    assert faults(report) == shown
    without_the_rule = replace(report.findings[1], script=report.findings[1].script.replace("    load_rule(", "    ("))
    assert exit_codes(tmp_path, [*report.findings, without_the_rule]) == [1] * len(shown) + [0]


def test_the_middle_generation_with_both_protocols_and_fused_operators(tmp_path, write):
    """Without the hook that tells our layer from upstream's, ours is driven through upstream's API alone."""
    root = copy_of_our_layer(tmp_path / "middle", _op_dispatch=("def overriding(", "def renamed("))
    rule = write(
        """
        from hyper_parallel.core.shard.ops.parallel_all_gather_matmul import AllGatherMatmulDistributedOp

        class Swapped(AllGatherMatmulDistributedOp):
            def infer_layout(self, cache_values):
                (product, gathered), extra = super().infer_layout(cache_values)
                return (gathered, gathered), extra

            def wrap_output(self, outputs, layouts):
                from hyper_parallel import DTensor
                return [DTensor.from_local(out, lay.mesh, lay.placements) for out, lay in zip(outputs, layouts)]

        class Legacy(AllGatherMatmulDistributedOp.__mro__[-2]):  # DistributedOp
            def infer_layout(self, layouts, extra_args):
                self._check_partial_inputs(layouts)
                return layouts[0]

        Swapped("AllGatherMatmul")
        Legacy("Tanh")
        """
    )
    report = check_layouts(["matmul_reduce_scatter", "neg", rule], host=root, meshes=["2x2"], effort=0.03)

    assert report.host.endswith("Middle generation")
    assert {check.op: not check.findings for check in report.layouts} == {
        "MatmulReduceScatter": True,
        "neg": True,
        "AllGatherMatmul": False,
        "Tanh": True,
    }
    assert not any("cannot express" in note for note in report.notes)
    assert exit_codes(tmp_path, report.findings[:1]) == [1]


def test_the_march_generation_from_the_command_line(tmp_path, job):
    root = write_small_layer(tmp_path / "march", "march")
    before = files_in(root)
    words = ["layouts", "--host", root / "hyper_parallel", "--mesh", "2", "--json", tmp_path / "report.json"]
    done = subprocess.run(
        [sys.executable, "-m", "hyper_parallel.verify", *words], env=job.env, capture_output=True, text=True
    )
    report = json.loads((tmp_path / "report.json").read_text())

    assert done.returncode == 1, done.stderr
    assert report["host"] == f"hyper_parallel at {root}, March generation"
    assert [check["op"] for check in report["layouts"] if check["passed"]] == [
        "AddScalar",
        "Cos",
        "relu",
        "distribute_tensor",
    ]
    holes = {finding["op"] for finding in report["findings"] if finding["kind"] == "not-checked"}
    faults = {finding["op"] for finding in report["findings"] if finding["kind"] != "not-checked"}
    assert (holes, faults) == ({"Sin", "MyOperator"}, {"exp", "Tile", "redistribute", "full_tensor"})
    assert list(report["not_replayed"]) == ["MyOperator"]
    printed = " ".join(done.stdout.split())
    assert "Not replayed MyOperator: it has no spec" in printed
    assert "6 of the 7 names" in printed
    assert "the rule needs a framework that the replay lacks" in printed
    # What the layer cannot express is said once, and is no rule's fault.
    assert done.stdout.count("uneven") == 1
    assert "7 rows over 3 ranks gives a tensor of 6 rows" in printed
    assert files_in(root) == before

    def objections():
        gather_reports([str(tmp_path / "report.json")], found := [])
        return [each.kind for each in found]

    assert objections() == []
    for path in (root / "hyper_parallel/core/shard/ops" / name for name in ("rules.py", "rules.yaml")):
        source = path.read_text()
        path.write_text(source + "# edited")
        assert objections() == ["stale-report"]
        path.write_text(source)


def test_shards_of_a_checkout_make_one_run_wherever_each_job_keeps_it(tmp_path):
    roots = [write_small_layer(tmp_path / name, "march") for name in ("first", "second", "edited")]
    with (roots[2] / "hyper_parallel/core/shard/ops/rules.py").open("a") as rules:
        rules.write("# edited")
    first, second, edited = (
        check_layouts(host=root, meshes=["2"], effort=0.02, shard=shard)
        for root, shard in zip(roots, ("1/2", "2/2", "2/2"))
    )
    operators = ["AddScalar", "Cos", "Sin", "Tile", "distribute_tensor", "exp", "full_tensor", "redistribute", "relu"]
    assert sorted(check.op for check in first.layouts + second.layouts) == operators
    assert first.shard.of == second.shard.of != edited.shard.of


def test_a_change_to_a_checkout_is_found_in_its_own_repository(tmp_path):
    root = write_small_layer(tmp_path / "march", "march")
    commit(root)
    assert check_layouts(["exp"], host=root, changed_since="main").unaffected
    with (root / "hyper_parallel/core/shard/ops/rules.py").open("a") as rules:
        rules.write("# edited")
    assert check_layouts(["exp"], host=root, changed_since="main", meshes=["2"], effort=0.02).layouts


def test_a_key_without_signs_and_a_wrong_cut_and_gather_are_found(tmp_path):
    root = write_small_layer(tmp_path / "march", "march")
    for name, old, new in (
        ("dtensor.py", "index * size", "0"),
        ("shard/_op_dispatch.py", "extra, shapes))", "str(extra).replace('-', ''), shapes))"),
        (
            "shard/ops/rules.yaml",
            "MyOperator: {distributed_op_class: DistributedOp",
            "softmax: {distributed_op_class: AlongOne",
        ),
        ("shard/ops/rules.py", "_FIRST = []", ALONG_ONE),
    ):
        path = root / "hyper_parallel/core" / name
        path.write_text(path.read_text().replace(old, new))
    report = check_layouts(["softmax", "distribute_tensor", "full_tensor"], host=root, meshes=["2"])

    # The small layer's full_tensor takes every Partial for a sum.
    assert faults(report) == {
        ("softmax", "earlier-call"),
        ("distribute_tensor", "result"),
        ("full_tensor", "result-partial"),
    }
    assert exit_codes(tmp_path, report.findings[1:]) == [1, 1]


def test_the_late_generation_with_specs_for_its_own_operators(tmp_path, write):
    root = write_small_layer(tmp_path / "late", "late")
    specs = write(
        """
        from hyper_parallel.verify import OpSpec
        SPEC = OpSpec("MyOperator", lambda x: x.cumsum(0), [[(4, 6)]])
        """
    )
    given = OpSpec("relu", lambda x: x * 2, [[(4, 6)]])
    report = check_layouts([specs, given], host=root, meshes=["2"])

    assert report.host.endswith("Late generation")
    assert [check.op for check in report.layouts] == ["MyOperator", "relu"]
    assert faults(report) == {("MyOperator", "output-none")}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", r"__init__.py, line 1: ModuleNotFoundError: No module named 'not_installed'; install"),
        ("import os; print('no card', flush=True); os._exit(7)", "ended its process with status 7. no card"),
    ],
)
def test_a_checkout_that_cannot_be_imported(tmp_path, source, cause):
    root = write_small_layer(tmp_path, "march")
    (root / "hyper_parallel/__init__.py").write_text(source)
    with pytest.raises(UsageError, match=cause):
        check_layouts(host=root)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "does not exist"),
        ("hyper_parallel/__init__.py", "is not a folder"),
        ("hyper_parallel/core", "no hyper-parallel checkout: it has no hyper_parallel/__init__.py"),
        (".", "is of no generation that is supported"),
    ],
)
def test_a_folder_that_is_no_checkout(tmp_path, name, cause):
    (write_small_layer(tmp_path, "march") / "hyper_parallel/core/dtensor.py").unlink()
    with pytest.raises(UsageError, match=cause):
        check_layouts(host=tmp_path / name)


@pytest.mark.skipif(not UPSTREAM, reason="HP_UPSTREAM names no checkout of upstream")
@pytest.mark.timeout(3600)
def test_a_real_checkout(tmp_path):
    before = files_in(Path(UPSTREAM, "hyper_parallel"))
    report = check_layouts(host=UPSTREAM, jobs=2)

    assert sum(check.checked > 0 for check in report.layouts) >= 100
    assert exit_codes(tmp_path, report.findings) == [1] * len(report.findings)
    assert files_in(Path(UPSTREAM, "hyper_parallel")) == before
    if "fdd0a80" in report.host:
        page = (ROOT / "docs/confirmed-faults.md").read_text()
        listed = set(re.findall(r"^- `(\w+)#(\S+)`", page.partition("## PyTorch")[0], re.MULTILINE))
        assert len(listed) >= 8 and listed <= faults(report)
