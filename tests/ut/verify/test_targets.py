import pytest

from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS
from hyper_parallel.verify import Report, UsageError, check_layouts, check_precision
from hyper_parallel.verify.loading.native import NativeLoader, rules_of

IMPORT = "from .parallel_all_gather_matmul import AllGatherMatmulDistributedOp as Base\n"


def found(path, operator=None):
    return [(target.spec.name, type(target.rule.make()).__name__) for target in rules_of(path, operator=operator)]


@pytest.mark.parametrize(
    ("source", "operator", "expected"),
    [
        ("class Mine(Base): pass\nMine('matmul_reduce_scatter')", None, [("MatmulReduceScatter", "Mine")]),
        ("class AllGatherMatmulDistributedOp(Base): pass", None, [("AllGatherMatmul", "AllGatherMatmulDistributedOp")]),
        ("class Mine(Base): pass", "all_gather_matmul", [("AllGatherMatmul", "Mine")]),
        (
            "class Helper(Base): pass\nclass Mine(Helper): pass\nMine('AllGatherMatmul')",
            None,
            [("AllGatherMatmul", "Mine")],
        ),
        (
            "class AllGatherMatmulDistributedOp(Base): pass\n"
            "class MatmulReduceScatterDistributedOp(AllGatherMatmulDistributedOp): pass",
            None,
            [(name, f"{name}DistributedOp") for name in ("AllGatherMatmul", "MatmulReduceScatter")],
        ),
        (
            "class A(Base): pass\nclass B(Base): pass\nA('AllGatherMatmul')\nB('AllGatherMatmul')",
            None,
            [("AllGatherMatmul", "A"), ("AllGatherMatmul", "B")],
        ),
        (
            "class Mine(Base):\n    def __init__(self):\n        super().__init__('AllGatherMatmul')",
            "AllGatherMatmul",
            [("AllGatherMatmul", "Mine")],
        ),
    ],
)
def test_a_file_names_its_operator_and_leaves_the_registry_alone(write, source, operator, expected):
    before = dict(_DISTRIBUTED_OPS)
    assert found(write(IMPORT + source), operator) == expected
    assert before == _DISTRIBUTED_OPS


@pytest.mark.parametrize("statement", ["from neighbour_of_rule import Base", "from .neighbour_of_rule import Base"])
def test_a_file_may_import_its_neighbours(write, statement):
    write(IMPORT.replace("from .", "from hyper_parallel.core.shard.ops."), "neighbour_of_rule.py")
    assert found(write(f"{statement}\nclass Mine(Base): pass\nMine('AllGatherMatmul')")) == [
        ("AllGatherMatmul", "Mine")
    ]


def test_a_file_may_hold_a_rule_and_an_operator(write):
    path = write(IMPORT + "class Mine(Base): pass\ndef make_cases(runtime): pass")
    rule, operator = NativeLoader(Report(0, {}), "AllGatherMatmul").load([path])
    assert (rule.spec.name, operator.path) == ("AllGatherMatmul", path)
    with pytest.raises(UsageError, match=r"--as AllGatherMatmull: no such operator\. Did you mean AllGatherMatmul"):
        rules_of(path, operator="AllGatherMatmull")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("gbk", "\r")])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding, newline):
    coding = "# coding: gbk\n" if encoding == "gbk" else ""
    source = f"{coding}{IMPORT}class Mine(Base):\n\t'规则'\nMine('AllGatherMatmul')"
    path = tmp_path / "my rule (1).txt"
    path.write_bytes(source.replace("\n", newline).encode(encoding))
    assert rules_of(path)[0].rule.make().__doc__ == "规则"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "defines no rule"),
        (IMPORT, "defines no rule"),
        (IMPORT + "Base('AllGatherMatmul')", "defines no rule"),
        ("x = 1\ndef f(:", "line 2: syntax error"),
        ("\nimport absent_module", "line 2: cannot be loaded: ModuleNotFoundError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("\0", "null bytes"),
        (IMPORT + "class Mine(Base): pass", "--as NAME"),
        (IMPORT + "class AllGatherMatmullDistributedOp(Base): pass", "Did you mean AllGatherMatmul"),
        ("IMPLEMENTS = 'all_gather_matmul'", "needs IMPLEMENTS .* and custom_op"),
        ("IMPLEMENTS = 'gemm'\ncustom_op = print", "'gemm' is no fused operator"),
        ("IMPLEMENTS = 'all_gather_matmul'\ncustom_op = print", "has no layout rule"),
        ("#" * (5 << 20), "larger than 4 MB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_a_usage_error_that_names_the_cause(write, source, cause):
    with pytest.raises(UsageError, match=cause):
        check_layouts([write(source)])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: check_layouts(["absent.py"]), "no such file"),
        (lambda: check_layouts(["/"]), "not a file"),
        (lambda: check_layouts(["all_gather_matmull"]), "Did you mean AllGatherMatmul"),
        (lambda: check_layouts(meshes=["2x"]), "is not a mesh"),
        (lambda: check_layouts(meshes=[(2, 0)]), "has no ranks"),
        (lambda: check_layouts(meshes=["64x64"]), "past the limit of 1024"),
        (lambda: check_layouts(seed=-1), "seed"),
        (lambda: check_layouts(timeout=float("nan")), "timeout"),
        (lambda: check_layouts(effort=0), "effort"),
        (lambda: check_layouts(["AllGatherMatmul"], cases=["2/0/even/tp/tp,tp/_,_"]), "is not a case"),
        (lambda: check_precision(num_cards=9), "from 1 to 8"),
        (lambda: check_precision(dtypes=["fp64"]), "fp16, bf16, fp32"),
        (lambda: check_precision(device="tpu"), "cpu, cuda, npu"),
    ],
)
def test_bad_options_name_their_cause(call, cause):
    with pytest.raises(UsageError, match=cause):
        call()
