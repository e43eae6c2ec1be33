"""PyTorch's real DTensor on simulated ranks. Seeded faults are rules in a file, or patches of PyTorch itself."""

import shlex
from itertools import pairwise, product

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from hyper_parallel.verify import OpSpec, Sample, UsageError, check_layouts, run_on_ranks, tensor
from hyper_parallel.verify.checks.layouts.move_cases import move_cases
from hyper_parallel.verify.checks.layouts.replay import Subject
from hyper_parallel.verify.hosts.pytorch import placements
from hyper_parallel.verify.hosts.pytorch.host import PyTorchHost
from hyper_parallel.verify.hosts.pytorch.meshes import plain_mesh
from hyper_parallel.verify.hosts.pytorch.registry import _entries
from hyper_parallel.verify.loading.pytorch import PyTorchLoader
from hyper_parallel.verify.numerics.geometry import Layout, Mesh, all_layouts, blocks
from hyper_parallel.verify.report import terminal
from hyper_parallel.verify.results import Report
from hyper_parallel.verify.specs import built_in_specs, examples, find_spec
from hyper_parallel.verify.specs.moves import GATHER, REDISTRIBUTE
from hyper_parallel.verify.specs.source import SourceWriter, Unwritable
from tests.helpers import ROOT

HEADER = """
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from hyper_parallel.verify import OpSpec, Sample, tensor

R, S0, S1 = Replicate(), Shard(0), Shard(1)

@torch.library.custom_op("tests::{name}", mutates_args=())
def op(x: torch.Tensor, flag: bool) -> torch.Tensor:
    return {kernel}

op.register_fake(lambda x, flag: {kernel})
SPEC = OpSpec("any name", op, [Sample(tensor("a b"), False), Sample(tensor("a b"), True)], differentiable=False)

@register_sharding(torch.ops.tests.{name}.default)
def strategies(x, flag):
    return [([after], [before, None]) for before, after in [(R, R), *{pairs}]]
"""


def check(*targets, **options):
    return check_layouts(targets, host="torch", **{"meshes": ["2"], "effort": 0.06, **options})


def faults(report):
    return sorted(finding.fault for finding in report.findings)


def cases_of(finding):
    words = shlex.split(finding.reproduce)
    return [value for flag, value in pairwise(words) if flag == "--case"]


@pytest.fixture
def rule(write, request):
    name = "".join(filter(str.isalnum, request.node.name))
    return lambda kernel, pairs: write(HEADER.format(name=name, kernel=kernel, pairs=pairs))


def test_functional_collectives_run_on_simulated_ranks():
    def program():
        mesh, own = plain_mesh((2, 2), ("dp", "tp")), torch.tensor([1.0, 2.0]) * 10 ** dist.get_rank()
        made = [
            functional.all_reduce(own, "sum", (mesh, 0)),
            functional.all_gather_single(own, 0, (mesh, 1)),
            functional.reduce_scatter_single(own, "max", 0, mesh["tp"]),
            functional.all_to_all_single(own, None, None, mesh["dp"]),
            *functional.all_reduce_coalesced([own, -own], "min", dist.group.WORLD),
        ]
        return [each.wait().tolist() for each in made]

    assert run_on_ranks(program, 4)[1] == [[1010, 2020], [1, 2, 10, 20], [20], [10, 1000], [1, 2], [-1000, -2000]]


def test_a_layout_is_held_exactly_where_pytorch_slices_as_the_verifier_does():
    mesh = Mesh((3, 2))

    def program():
        theirs, verdicts = plain_mesh(mesh.shape, mesh.names), []
        for layout, length in product(all_layouts(1, mesh, ()), range(1, 14)):
            whole = torch.arange(length)
            own = distribute_tensor(whole, theirs, placements.placements_of(layout, mesh), src_data_rank=None)
            ours = whole[blocks(mesh, layout.dims, (length,))[dist.get_rank()]]
            verdicts.append((torch.equal(own.to_local(), ours), placements.can_hold(layout, mesh, (length,))))
        return verdicts

    pairs = [(all(same for same, _ in ranks), ranks[0][1]) for ranks in zip(*run_on_ranks(program, 6))]
    assert set(pairs) == {(True, True), (False, False)}
    assert placements.layout_of([_StridedShard(0, split_factor=5), Shard(0)], mesh, (30,)) is None
    assert not placements.can_hold(Layout(((),), ("max", "sum")), mesh, (4,))


def test_right_rules_pass_and_the_added_communication_is_reported(capsys):
    report = check("mm", effort=0.01)
    [mm] = report.layouts
    assert not mm.findings and mm.total("gradients") and mm.host == "torch" and report.host.startswith("torch 2.")
    gathers = check("softmax", cases=["2/0/uneven/_/_,tp", "2/0/uneven/_/tp,_", "2x2/0/even/_/tp+dp,_"])
    assert gathers.passed and gathers.layouts[0].meshes[0].communication == {"all_gather": 1}
    terminal.show_report(gathers, verbose=True)
    assert "that the host added to softmax" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kernel, pairs, expected",
    [
        ("x.sum(0)", "[(S0, Partial()), (S1, S0), (Partial(), Partial())]", []),
        ("x.t().clone()", "[(S0, S0)]", ["result"]),
        ("x.relu()", "[(S0, S0), (Partial(), Partial())]", ["result-partial"]),
        ("x.mean(0)", "[(S0, Partial('avg'))]", ["result-uneven"]),
        ("x.clone()", "[(S0, [S0][5])]", ["crash"]),
        ("x.sum(0)", "[(S1, S1)]", ["result"]),
        ("x.cumsum(int(flag))", "[(S0, S0) if flag else (S1, S1)]", ["earlier-call"]),
    ],
    ids=["right", "shard", "partial", "uneven", "crash", "no such dimension", "key"],
)
def test_rules_from_a_file(rule, kernel, pairs, expected):
    before, path = _entries(), rule(kernel, pairs)
    report = check(path)
    assert faults(report) == expected and report.passed == (not expected) and _entries() == before
    for finding in report.findings:
        compile(finding.script, "script", "exec")
        assert finding.details["fix"].startswith(f"correct {path}, line") == (finding.fault == "crash")
        assert faults(check(path, cases=cases_of(finding), seed=3)) == expected


def raising(error):
    raise error


@pytest.mark.parametrize(
    "call, expected, gradients",
    [
        (lambda x: x.full_tensor() * 2, [], 1),
        (lambda x: raising(NotImplementedError("inference only")) if x.requires_grad else x * 2, [], 0),
        (lambda x: raising(KeyError("saved")) if x.requires_grad else x * 2, ["backward"], 0),
        (lambda x: x * (2 + x.requires_grad), ["gradient"], 0),
        (lambda x: (dist.get_rank() or dist.barrier(), x * 2)[1], ["hang"], 0),
        (lambda x: x * torch.full(x.shape, 2), [None], 0),
    ],
    ids=["plain result", "refuses training", "crashes in training", "differs in training", "hangs", "mixes tensors"],
)
def test_a_function_of_dtensors(call, expected, gradients):
    report = check(OpSpec("twice", lambda x: x * 2, [Sample(tensor("a b"))], call=call), cases=["2/0/even/_/tp,_"])
    if expected == [None]:
        assert report.layouts[0].total("refused") == 1 and not report.findings
    else:
        assert faults(report) == expected and report.layouts[0].total("gradients") == gradients


@pytest.mark.parametrize("name, case", [("embedding", "2/0/even/_/_,_/tp,_"), ("vector_norm", "2/0/even/_/tp,_")])
def test_a_partial_of_pytorchs_own_kind_is_judged_by_what_it_stands_for(name, case):
    functions = {"embedding": torch.nn.functional.embedding, "vector_norm": lambda x: torch.linalg.vector_norm(x, 3)}
    ids = [tensor("a b", "index", below="v")] * (name == "embedding")
    spec = OpSpec(name, functions[name], [Sample(*ids, tensor("v d"))], differentiable=False)
    assert check(spec, cases=[case]).layouts[0].total("sound") == 1


def test_a_case_that_pytorch_cannot_express_is_counted_and_is_no_pass():
    report = check("neg", cases=["2x2/0/even/_/_,_,max@dp,sum@tp"], operator="abs")
    assert not report.passed and report.layouts[0].meshes[0].skipped == {"the host cannot express these inputs": 1}
    assert report.notes == ["--as abs was not used: it names the operator of a rule in a file"]


def test_a_script_has_the_placements_that_were_replayed():
    written = placements.written(Layout(((1, 0),), (None, None, "prod", None)), Mesh((2, 3, 2, 2)))
    assert eval(written) == [_StridedShard(0, split_factor=3), Shard(0), Partial("product"), Replicate()]


REGISTERS = """
import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.experimental import register_sharding
from hyper_parallel.verify import OpSpec

library = torch.library.Library("tests", "FRAGMENT")
library.define("no_kernel(Tensor x) -> Tensor") if not hasattr(torch.ops.tests, "no_kernel") else None
OTHER, MINE = OpSpec("other", torch.sin, [(3,)]), OpSpec("mine", torch.neg, [(4, 6)])
for operator in {}:
    register_sharding(operator)(lambda *args: [([Replicate()], [Replicate()])])
"""


def test_as_picks_one_rule_with_its_own_spec_and_pytorchs_rule_gives_way(write):
    path = write(REGISTERS.format("(torch.ops.aten.linear.default, torch.ops.aten.neg.default)"))
    report = Report(0, {})
    (target,) = PyTorchLoader(report, "aten.neg").load([path])
    assert target.words == (str(path), "--as", "aten.neg") and target.spec.golden is torch.neg
    assert "ignores your rule for aten.neg.default" in report.notes[0]
    report = check(path, operator="aten.neg", cases=["2/0/even/_/tp,_"])
    assert report.passed and report.layouts[0].meshes[0].communication == {"all_gather": 1}


@pytest.mark.parametrize(
    "operator, cause",
    [("aten.linear", "decomposed before DTensor sees it"), ("tests.no_kernel", "no arguments are known on which")],
)
def test_a_rule_that_could_never_be_asked_is_refused(write, operator, cause):
    with pytest.raises(UsageError, match=cause):
        check(write(REGISTERS.format(f"[torch.ops.{operator}.default]")))


def test_a_custom_operator_needs_no_spec():
    [finding] = check(ROOT / "examples" / "torch_rules.py", effort=0.04).findings
    assert "example.centre(input 0, -1)" in finding.details["case"]


def test_unvaried_arguments_are_named_and_a_refusing_rule_keeps_its_options(write):
    path = write("""
        import torch
        from torch.distributed.tensor.experimental import register_sharding

        @torch.library.custom_op("tests::modes", mutates_args=())
        def op(x: torch.Tensor, flag: bool, how: str = "none", *, sizes: list[float] | None = None) -> torch.Tensor:
            return x * 2

        op.register_fake(lambda x, *args, **kwargs: x * 2)

        @register_sharding(torch.ops.tests.modes.default)
        def strategies(*args, **kwargs):
            raise NotImplementedError("later")
    """)
    report = check(path, effort=0.01)
    assert report.notes[0].endswith("are not checked: how='none', sizes=None")
    assert report.findings[0].reproduce.endswith("--host torch --mesh 2 --effort 0.01")


def test_a_rule_for_an_aten_operator_gets_op_info_samples_and_is_really_asked(write):
    path = write("""
        import torch
        from torch.distributed.tensor import Replicate, Shard
        from torch.distributed.tensor.experimental import register_sharding

        @register_sharding(torch.ops.aten.cummax.default)
        def strategies(x, dim):
            return [([each, each], [each, None]) for each in (Replicate(), *map(Shard, range(x.ndim)))]
    """)
    report = check(path, effort=0.015)
    assert "result" in faults(report) and any("OpInfo" in note for note in report.notes)
    assert check("roll", effort=0.005).passed


@pytest.mark.parametrize("name", ["redistribute", "redistribute_sliced", "redistribute_flattened"])
def test_redistribution_is_right_on_each_kind_of_mesh(name):
    cases = ["2x2/0/uneven/_/dp+tp,_/_,tp+dp", "2x2/0/empty/_/_,_,sum@dp,sum@tp/dp+tp,_", "4/0/empty/_/tp,_/_,tp"]
    report = check(name, cases=cases)
    assert report.passed and report.layouts[0].total("sound") == 3


def test_faults_seeded_in_redistribution_are_found(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Partial, "_reduce_value", lambda self, x, mesh, dim: functional.all_reduce(x, "sum", (mesh, dim)))
        assert faults(check("redistribute", effort=0.02)) == ["result-partial"]
    with monkeypatch.context() as patch:  # a rank's number, taken for its place in the mesh
        patch.setattr(dist.DeviceMesh, "_sym_get_coordinate", lambda self, dim: dist.get_rank() % self.size(dim))
        case = ["2/0/even/_/_,_/tp,_"]
        assert check("redistribute", cases=case).passed
        assert faults(check("redistribute_sliced", cases=case)) == ["result"]
    with monkeypatch.context() as patch:
        patch.setattr(DTensor, "redistribute", lambda self, *_: self.clone())
        assert "another layout was asked for" in check("redistribute", cases=case).findings[0].message


def test_the_default_effort_tries_every_pair_of_layouts_even_and_uneven():
    mesh, meshes = Mesh((2, 2)), [Mesh(shape) for shape in ((2,), (3,), (2, 2), (2, 3), (2, 1), (2, 2, 2))]
    cases = {case for case, _ in move_cases(Subject(REDISTRIBUTE, None, PyTorchHost()), mesh, meshes, 1)[0]}
    tried = {(*case.combination.layouts, case.is_uneven(REDISTRIBUTE)) for case in cases}
    for source, target in product(all_layouts(2, mesh, ("sum",)), all_layouts(2, mesh, ())):
        assert {(source, target, False), (source, target, any(source.dims + target.dims))} <= tried


@pytest.mark.parametrize("name, shape", [("redistribute", (2,) * 4), ("full_tensor", (2,) * 4)])
def test_where_combinations_are_too_many_to_list_every_kind_of_layout_is_drawn(name, shape):
    spec, mesh = find_spec(name, [*built_in_specs(), REDISTRIBUTE, GATHER]), Mesh(shape)
    subject = Subject(spec, None, PyTorchHost())
    cases = [case for case, _ in move_cases(subject, mesh, [mesh], 5)[0]]
    firsts = [case.combination.layouts[0] for case in cases]
    assert all(map(subject.admits, cases)) and len({case.sizing for case in cases}) > 1
    assert any(any(own.partial) for own in firsts) and any(len(axes) > 1 for own in firsts for axes in own.dims)
    assert any(any(case.combination.layouts[-1].partial) for case in cases) == (spec is not REDISTRIBUTE)


def test_a_survey_skips_costly_meshes_and_what_pytorch_lacks_is_no_fault(monkeypatch):
    lacking = OpSpec("lacking", torch.neg, [(4,)], call=lambda x: raising(NotImplementedError("no strategy")))
    library, seen = [find_spec("neg", built_in_specs()), lacking], []
    monkeypatch.setattr("hyper_parallel.verify.loading.pytorch.built_in_specs", lambda: library)
    monkeypatch.setattr("hyper_parallel.verify.hosts.pytorch.npu_wheel.wheel_folder", lambda: None)
    report = check(meshes=["2", "2x2x2"], effort=0.001, progress=lambda what, done: seen.append(done))
    assert report.passed and report.layouts[-1].op == "neg" and "no strategy" in report.not_replayed["lacking"]
    assert report.layouts[-1].meshes[1].replays == 0 and seen[-1] == pytest.approx(1)


def test_torch_npus_rules_fail_the_cache_check():
    before = _entries()
    report = check("torch_npu", effort=0.004)
    assert faults(report) == ["repeat", "repeat"] and _entries() == before
    assert "its global shape is (4, 5), but rank 0 says (2, 5)" in report.findings[0].message


def test_no_target_means_everything_and_says_what_was_left_out(monkeypatch):
    monkeypatch.setattr("hyper_parallel.verify.hosts.pytorch.npu_wheel.wheel_folder", lambda: None)
    report = Report(0, {})
    assert len(PyTorchLoader(report).load([])) > 290
    assert {"dropout", "npu_all_gather_base_mm"} <= report.not_replayed.keys()
    with pytest.raises(UsageError, match="torch_npu is not installed"):
        check("all_gather_matmul")


@pytest.mark.parametrize(
    "target, options, cause",
    [
        ("matmull", {}, "Did you mean matmul"),
        ("dropout", {}, "only on accelerators"),
        ("MatmulAllReduce", {}, "torch_npu has no DTensor rule for it"),
        ("bernoulli", {}, "none of the OpInfo samples of bernoulli gives repeatable"),
        ("mm", {"missed": True}, "--missed is for"),
        ("mm", {"meshes": ["2x2x2x2x2"]}, "past the limit"),
        (ROOT / "examples" / "unchecked_group_rule.py", {}, "registers no rule with PyTorch"),
        (ROOT / "examples" / "torch_rules.py", {"operator": "other"}, "has rules for example.centre"),
    ],
)
def test_bad_usage_names_its_cause(target, options, cause):
    with pytest.raises(UsageError, match=cause):
        check(target, **options)


def test_every_built_in_spec_can_be_written_as_source():
    for spec in built_in_specs():
        if spec.fusion and spec.fusion.splits:  # this host has no such operator
            continue
        writer, (args, kwargs) = SourceWriter(taken={"call"}), examples.example(spec.samples[0])
        expression = writer.expression(spec.golden)
        scope = {"torch": torch}
        exec("\n".join([*writer.imports, *writer.definitions]), scope)
        kwargs |= {"result": None} if spec.random else {}
        written = eval(expression, scope)(*eval(writer.expression(args), scope), **kwargs)
        torch.testing.assert_close(written, spec.golden(*args, **kwargs), equal_nan=True, msg=spec.name)
    with pytest.raises(Unwritable):
        SourceWriter().expression(object())
