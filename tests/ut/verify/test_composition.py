"""One axis is finished, and more axes are composed of it."""

import random

import pytest

from hyper_parallel.verify import check_layouts
from hyper_parallel.verify.checks.layouts.case import SIZINGS, Case, Combination
from hyper_parallel.verify.checks.layouts.columns import column_of
from hyper_parallel.verify.checks.layouts.composition import Composition
from hyper_parallel.verify.checks.layouts.planner import Planner
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.checks.layouts.selection import Limits
from hyper_parallel.verify.hosts.host import Rule
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.numerics.geometry import Layout, Mesh, all_layouts, local_shapes
from hyper_parallel.verify.specs import built_in_specs, find_spec
from tests.helpers import combinations

KINDS = ("sum", "avg", "max", "min", "prod")
RULE = """
from hyper_parallel import DistributedOp

def is_fine(layout):
    {helper}
    return True

class Rule(DistributedOp):
    def preprocess(self, args, kwargs):
        (x,) = args
        return (x.to_local(),), kwargs, [x.layout, tuple(x.shape)]

    def infer_layout(self, values):
        x, shape = values
        self._check_partial_inputs([x])
        is_fine(x)
        {line}
        return (x,), None

Rule("sin")
"""
WHOLE = 'return (x(*["None"] * len(shape)),), None'


def spec_of(name):
    return find_spec(name, built_in_specs())


def test_every_product_with_at_most_one_refused_column_is_asked():
    spec, one, two = spec_of("mm"), Mesh((2,)), Mesh((2, 2))
    composition, accepted = Composition(spec, random.Random(0)), {(0, None), (1, 0), (None, 1), (None, None)}
    for each in combinations(spec, one):
        if column_of(each, 0) in accepted:
            composition.learn(one, each)
    asked = list(composition.combinations(0, two))
    every = [Combination(0, None, (a, b)) for a in all_layouts(2, two, KINDS) for b in all_layouts(2, two, KINDS)]
    refused = {each: sum(column_of(each, axis) not in accepted for axis in (0, 1)) for each in every}
    assert len(asked) == len(set(asked)) and {each for each in every if not refused[each]} <= set(asked)

    def columns(each):
        return column_of(each, 0), column_of(each, 1)

    assert {columns(each) for each in every if refused[each] < 2} == set(map(columns, asked))


@pytest.mark.parametrize("name", ["mm", "sum", "transpose", "cat"])
@pytest.mark.parametrize("shape", [(2, 3), (2, 2, 2)])
def test_an_implied_answer_is_right_when_it_is_replayed(name, shape):
    subject, mesh = Subject(spec_of(name), Rule(), NativeHost()), Mesh(shape)
    planner, base = Planner(subject, (), {}, lambda *_: None), Replayer(subject, Mesh((2,)))
    planner.find_facts(base, planner.ask_base(base, 2000, 0, True, False).answers)
    plan = planner.ask_main(Replayer(subject, mesh), 500, False)
    planner.choose(mesh, plan, Limits(0, 0), 0)
    implied = [each for each in plan.accepted if each in plan.implied][:40]
    cases = [(Case(mesh, each, SIZINGS[place % len(SIZINGS)]), False) for place, each in enumerate(implied)]
    assert len(cases) > 10 and {each.verdict for each in Replayer(subject, mesh).replay(cases)} <= {"sound", "skipped"}


def test_the_sizings_give_every_pattern_of_shards():
    mesh = Mesh((4,))
    cases = [Case(mesh, Combination(0, None, (Layout(((0,), ()), (None,)),)), sizing) for sizing in SIZINGS]
    shapes = [local_shapes(mesh, ((0,), ()), case.shapes(spec_of("sin"))[0]) for case in cases]
    patterns = {tuple(rows for rows, _ in own) for own in shapes}
    assert {
        (2, 2, 1, 0),
        (3, 3, 3, 2),
        (3, 3, 3, 0),
        (1, 1, 1, 0),
        (1, 0, 0, 0),
        (1, 1, 1, 1),
        (2, 2, 2, 2),
    } == patterns


def test_a_small_rule_is_complete_on_three_axes_and_a_small_effort_claims_nothing():
    (check,) = check_layouts(["sin"]).layouts
    assert check.complete_axes == 3 and check.total("implied") and not check.meshes[0].not_replayed
    (check,) = check_layouts(["sin"], effort=0.01).layouts
    assert check.complete_axes < 3 and not check.total("implied")


def test_only_a_rule_that_is_data_is_complete_on_any_mesh():
    names = ["sin", "mm", "tril", "mean", "reshape"]  # the last three have a kernel, read a layout, or regroup
    report = check_layouts(names, meshes=["2"], effort=0.01, missed=True)
    assert [each.op for each in report.layouts if each.on_any_mesh] == ["sin", "mm"]
    assert not check_layouts(["sin"], meshes=["2"], effort=0.01).layouts[0].on_any_mesh


@pytest.fixture
def checked(write):
    return lambda line="pass", helper="pass", **options: check_layouts(
        [write(RULE.format(line=line, helper=helper))], **options
    )


@pytest.mark.parametrize(
    "condition",
    [
        "x.mesh_shape == (2, 2, 2) and x.alias_tensor_map == (('tp', 'dp'), 'cp')",
        "shape[0] > 700",
        "x.mesh_shape[0] == 12",
        "len(x.mesh_shape) == 4",
    ],
)
def test_the_rules_code_leads_to_its_wrong_branch(checked, condition):
    assert checked(f"if {condition}: {WHOLE}").verdict == "FAILED"


@pytest.mark.parametrize("other", ["", " or layout.mesh.device_type == 'npu'"])
def test_a_branch_that_nothing_reaches_is_a_hole_and_is_named(checked, other):
    dead = f"if sum(layout.mesh_shape) < 0{other}: return False"
    report = checked(helper=dead)
    assert report.verdict == "INCOMPLETE" and "if sum(layout.mesh_shape) < 0" in report.findings[0].message
    assert checked(helper=dead, meshes=["2"]).passed


def test_some_branches_need_not_run(checked):
    lines = [
        "if sum(shape) < 0: raise ValueError('no')",
        "if sum(shape) < 0: return (x,), None  # pragma: no cover",
        "if x.mesh.device_type == 'npu': return (x,), None",
        "if isinstance(shape, list): shape = tuple(shape)",
        "for axis in [each for each in x.partial if each]: shape = shape[1:]",
        "try: import math\n        except ImportError: math = None",
    ]
    assert checked("\n        ".join(lines)).passed
