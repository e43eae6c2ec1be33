"""Which changes are made to a rule, and how they are scored."""

import ast
import sys

import pytest

from hyper_parallel.verify import check_layouts
from hyper_parallel.verify.checks.mutants.changes import mutants_of
from hyper_parallel.verify.loading.patching import install
from hyper_parallel.verify.loading.rule_files import UserFile


def changes(write, body):
    return [each.change for each in mutants_of(write(f"def f(a, b):\n    {body}\n"), lambda line: True)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return a < b", ["a < b -> a <= b"]),
        ("return a and b", ["a and b -> a or b"]),
        ("return not a % b", ["not a % b -> a % b", "a % b -> a // b"]),
        ("return a[-1]", ["-1 -> 0", "1 -> 0"]),
        ("return a if b else None", ["a if b else None -> a", "a if b else None -> None"]),
        ("return ['sum', True]", ["'sum' -> 'avg'", "True -> False"]),
        ("return a, b", ["(a, b) -> (b, a)"]),
        ("return a, a", []),
        ("return a in (b, None)", ["a in (b, None) -> a not in (b, None)"]),
        ("a(key=b)", ["a(key=b) -> pass", "a(key=b) -> a()"]),
        ("return any(a)", ["any(a) -> all(a)"]),
        ("size: a[2] = b", []),
        ("if a:\n        words = 'a' * b\n        raise ValueError(words + '!')", ["if a: -> if False:"]),
    ],
)
def test_the_changes_made(write, body, expected):
    assert changes(write, body) == expected


def test_a_mutant_changes_one_place_and_keeps_its_name_when_lines_move(write):
    source = "class A:\n    def f(self):\n        return [2, 2]\n\ndef unused():\n    return 2\n"
    first, second = mutants_of(write(source), lambda line: line == 2)
    assert [first.id, second.id] == ["user_file.py:A.f: 2 -> 3", "user_file.py:A.f: 2 -> 3 (2)"]
    assert ast.unparse(second.tree()) == ast.unparse(ast.parse(source.replace("2]", "3]")))
    assert [each.id for each in mutants_of(write("\n\n" + source), lambda line: line == 4)] == [first.id, second.id]


def test_a_loaded_module_gets_the_changed_code(write, monkeypatch):
    source = """
    import functools

    @functools.cache
    def cached():
        return 2

    class Base:
        def method(self):
            return 2

    class Heir(Base):
        @property
        def value(self):
            return 2

        @staticmethod
        def static():
            return 2

        def method(self):
            return super().method()
    """
    path = write(source, "changed_in_place.py")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(UserFile, "changed", {})
    monkeypatch.setattr(sys, "meta_path", sys.meta_path)  # so that it is put back
    from changed_in_place import Heir, cached

    assert cached() == 2
    install(path.resolve(), ast.parse(path.read_text().replace("super().method()", "5").replace("2", "3")))
    assert (cached(), Heir().value, Heir.static(), Heir().method()) == (3, 3, 3, 5)


TWO_RULES = """
from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec

DOUBLE = OpSpec("double", lambda x: x + x, [[(4,)]], exact=True)
SQUARE = OpSpec("square_it", lambda x: x * x, [[(4,)]], exact=True)

def checked(layout, is_linear):
    if layout is None:
        return 7
    if not is_linear:
        if layout.is_partial():
            raise ValueError("reduce it first")
    if "prod" in layout.partial:
        raise ValueError("it would be doubled on every rank")
    return layout

class Double(DistributedOp):
    def infer_layout(self, layouts, extra=None):
        return checked(layouts[0], True)

class Square(DistributedOp):
    def infer_layout(self, layouts, extra=None):
        return checked(layouts[0], False)

Double("double")
Square("square_it")
"""


def test_a_change_to_shared_code_is_caught_if_any_rule_fails(write):
    double, square = check_layouts([write(TWO_RULES)], meshes=["2"], effort=0.05, mutants=True).layouts
    for check in (double, square):
        assert {each.change: each.effect for each in check.mutants.survivors} == {
            "if layout is None: -> if False:": "no answer that was asked for changes",
            "7 -> 8": "no call reaches it",
        }
    # Only double's own `True -> False` refuses more; square alone reaches the guard against Partial.
    assert (double.mutants.caught, double.mutants.stricter) == (7, 1)
    assert (square.mutants.caught, square.mutants.stricter) == (8, 0)


def test_a_kernel_and_a_golden_in_the_rules_file_are_not_changed(write):
    source = """
    from hyper_parallel import DistributedOp, distributed_operator
    from hyper_parallel.verify import OpSpec

    def times(x, y):
        return x * y

    @distributed_operator("own_square")
    def kernel(x):
        return times(x, x) + 0

    def golden(x):
        return x**2

    class Square(DistributedOp):
        def infer_layout(self, layouts, extra=None):
            self._check_partial_inputs(layouts)
            return layouts[0]

    Square("own_square")
    SPEC = OpSpec("own_square", golden, [[(4,)]], call=kernel)
    """
    (check,) = check_layouts([write(source)], meshes=["2"], effort=0.05, mutants=True).layouts
    assert (check.mutants.caught, check.mutants.survivors) == (2, [])


def test_a_helper_that_is_imported_relatively_is_changed(write):
    write("def check(layout):\n    if layout.is_partial():\n        raise ValueError('reduce it')\n", "guards.py")
    source = """
    from hyper_parallel import DistributedOp

    from .guards import check

    class AbsDistributedOp(DistributedOp):
        def infer_layout(self, layouts, extra=None):
            check(layouts[0])
            return layouts[0]
    """
    (check,) = check_layouts([write(source)], meshes=["2"], effort=0.05, mutants=True).layouts
    assert ([each.id for each in check.mutants.survivors], check.mutants.caught) == ([], 4)


def test_a_rule_with_a_finding_gets_no_score(write):
    faulty = write(TWO_RULES.replace("], False)", "], True)"))
    double, square = check_layouts([faulty], meshes=["2"], effort=0.05, mutants=True).layouts
    assert double.mutants.caught and square.findings and square.mutants is None
