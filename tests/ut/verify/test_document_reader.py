# ruff: noqa: RUF001
"""What is read from a case document: its call, its reference, and the meaning of each row."""

import re
import string
import sys
import textwrap

import pytest
import torch

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.checks.case_documents.cpp_sources import disagreements
from hyper_parallel.verify.checks.case_documents.document import read
from hyper_parallel.verify.checks.case_documents.on_rank import plan
from hyper_parallel.verify.checks.case_documents.options import checked
from hyper_parallel.verify.checks.case_documents.phrases import PHRASES, CannotRun, english
from hyper_parallel.verify.checks.case_documents.plan import Plan
from hyper_parallel.verify.checks.case_documents.program import Program
from hyper_parallel.verify.checks.case_documents.rows import read_row
from hyper_parallel.verify.checks.case_documents.scopes import Scopes
from hyper_parallel.verify.checks.case_documents.tables import Entry
from hyper_parallel.verify.checks.options import Options
from tests.helpers import ROOT

CONFIGURATION = "\n## 测试配置\n\n```python\nSUPPORTED_DTYPES = [torch.float32]\nTEST_SHAPES = [(4,)]\n```\n"


def fence(code):
    return f"\n```python\n{textwrap.dedent(code).strip()}\n```\n\n"


@pytest.fixture
def opened(tmp_path):
    def opened(content, name="scale-test-cases.md", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        options = checked(Options(**options))
        return read(path, options), options

    return opened


@pytest.fixture
def values(opened, monkeypatch):
    """What the call and the reference give for x = 1."""
    monkeypatch.setattr("sys.path", list(sys.path))

    def values(text, **options):
        document, options = opened(text + CONFIGURATION, **options)
        program = Program(document, options, Scopes(document.scripts, document.filename))
        program.load()
        return [each((torch.ones(1),), torch.float32, "cpu").item() for each in (program.call, program.reference)]

    return values


@pytest.mark.parametrize(
    "text",
    [
        "NPU_CALL = x * 2\nCPU_REF = (x * 3).to(dtype)\n",
        "- **NPU_CALL**: `x * 2`\n- `CPU_REF`: `x * 3` (in float32)\n",
        "NPU 调用：`x * 2`\n\n**CPU 参考：** torch.mul（x，3）。\n",
        "| what | code |\n|---|---|\n| NPU call | `x * 2` |\n| CPU reference | `y = x * 3` |\n",
        "### NPU_CALL\n\n`x * 2`\n\n### CPU_REF\n" + fence("x * 3"),
        fence("CPU_REF = x * 3\nNPU_CALL = x * 2"),
        fence("NPU_CALL: x * 2\nCPU_REF：x * 3"),
        fence("NPU 调用: x * 2\nCPU 参考 = x * 3"),
        fence("NPU_CALL = 'x * 2'\nCPU_REF = lambda x, dtype: (x * 3).to(dtype)"),
        fence("# NPU 调用: torch.mul(x, 2)\n# CPU 参考: torch.mul(x, 3)"),
        fence(
            "# CPU_REF = torch.mul(x, 9)\ndef NPU_CALL(x):\n    return x * 2\ndef CPU_REF(x, dtype):\n    return x * 3"
        ),
        fence("x = torch.zeros(9)\n# NPU 调用\nh = x + 1\ny = h * x\n# CPU 参考\nz = x * 3\nprint(z)"),
        fence("# NPU call\nout = torch.empty_like(x)\ntorch.mul(x, 2, out=out)\nout\n# CPU reference\nx * 3"),
        "CPU 参考实现："
        + fence("def f(t):\n    return t * 3")
        + "NPU 调用方式："
        + fence("def f(t):\n    return t * 2"),
        fence("NPU_CALL = x * 2\nCPU_REF = x * 3") + "```cpp\nNPU_CALL = x * 7;\n```\n",
        fence("NPU_CALL = x * 2  ＃ “加倍\ndef CPU_REF(x):\n    “““三倍（参考）”””\n    return x * 3"),
        fence("k: int\nNPU_CALL = x * 2\ndef CPU_REF(x, *rest, k=3):\n    return x * k"),
        fence("for NPU_CALL in ():\n    pass\nNPU_CALL = x * 2\nCPU_REF = x * 3"),
        "PyTorch reference: `torch.neg`" + fence("def f(t):\n    return t * 3") + "NPU call:" + fence("y = input * 2"),
    ],
)
def test_labelled_calls_and_references(values, text):
    assert values(f"<!--\nLicence.\nCPU_REF = x * 7\n-->\n# scale\n\n## 1. 算子标杆\n\n{text}") == [2, 3]


@pytest.mark.parametrize(
    "text",
    [
        fence(
            "import absent_package\nimport math\ndef anything(t: Optional[Tensor], k=3):\n    return t * math.floor(k)"
        ),
        fence("def factor():\n    return 3\ndef stretch(x):\n    return x * factor()"),
        fence("def stretch(x):\n    return x * 3\ndef slow_stretch(x):\n    return x * 5"),
        fence("def scale_ref(x):\n    return x * 3\ndef scale_twice_ref(x):\n    return scale_ref(scale_ref(x))"),
        fence("def cast_ref(x):\n    return x.float()\ndef stretch(x):\n    return cast_ref(x) * 3"),
        fence("def stretch(x):\n    return x * 3\ndef check_it(x):\n    return stretch(x) > 0\nraise SystemExit"),
        fence("@dataclass\nclass S:\n    k: int = 3\ndef scale(x, s=S()):\n    return x * s.k\ny = scale(1 / 0)"),
        fence("def factor():\n    return 3") + "Then:" + fence("def stretch(x):\n    return x * factor()"),
        fence("K = int('3')") + "Then:" + fence("def stretch(x):\n    return x * K"),
        fence("def twice(x):\n    return x * 2\ny = twice(x) + x"),
        fence("from math import *\nT = {}\nT['k'] = 9\ndef scale(x):\n    return x * sqrt(T['k'])"),
        fence("def scale(x):\n    return x * 3\nsee the design"),
        fence("K = 3\nL = K") + "Then:" + fence("def stretch(x):\n    return x * K * L / 3\nand so on"),
        fence("def scale(x):\n    return x * 3") + fence("y = torch.ops.npu.scale(x, <the factor>)"),
    ],
)
def test_the_reference_is_found_among_other_code(values, text):
    usage = "## 3. Usage\n" + fence("def make(shape):\n    pass\nK = 8\nraise SystemExit")
    assert values(f"# Reference for scale\n\n## Benchmark\n{text}{usage}", call="x * 2") == [2, 3]


def test_options_replace_the_adapter_and_the_adapter_the_document(values, write):
    text = "## Benchmark\n\nNPU_CALL: `x * 2`\n" + fence("def scale_ref(x):\n    return x * 3")
    adapter = write("K = 7\ndef call(x):\n    return x * 4\ndef reference(x):\n    return x * 5")
    assert values(text, adapter=adapter) == [4, 5]
    assert values(text, adapter=adapter, call="x * K", reference="scale_ref(x) * 2") == [7, 6]
    assert values(text, call="torch.neg", reference="operator.neg(x)") == [-1, -1]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (fence("def scale(x):\n    return x"), "gives no call; add --call"),
        ("NPU_CALL: `x`\n\nCPU_REF: 见设计文档\n", "gives no reference"),
        ("NPU_CALL: `x`\n\nCPU_REF: `torch.exp(x`\n", "line 5 is not valid Python"),
        ("NPU_CALL: `x`\n" + fence("def other(x):\n    return x\ndef scale(x)\n    return x"), "line 8 is not valid"),
        ("NPU_CALL: `x`\n" + fence("def scale(x, factor):\n    return x"), r"takes \(x, factor\).*make_inputs"),
        ("CPU_REF: `x`\n\nNPU_CALL: `x * weight`\n## Usage" + fence("weight = 2"), "uses weight, which nothing"),
        ("CPU_REF: `x`\n\nNPU call:" + fence("a = torch.ones(1)\nb = a * 2"), "does not use the case's input"),
        ("NPU_CALL: `x`\n" + fence("FACTOR = 3 +") + fence("def scale(x):\n    return x * FACTOR"), "line 6 is not"),
        ("NPU_CALL: `x`\n## Usage" + fence("y = x * 3"), "gives no reference"),
        ("CPU_REF: `x`\n" + fence("y = torch.ops.npu.scale(x)"), "torch.ops.npu.scale is not registered here"),
    ],
)
def test_what_is_missing_is_named_and_never_guessed(values, text, told):
    with pytest.raises(CannotRun) as caught:
        values(f"## Benchmark\n\n{text}")
    assert re.search(told, caught.value.explain(english))


@pytest.mark.parametrize(
    ("table", "written", "shape", "value", "expects"),
    [
        ("TEST_SHAPES", ("2D", "plain", (2, 3)), (2, 3), None, None),
        ("TEST_SHAPES", ["ValueError", [2, 0]], (2, 0), None, None),
        ("TEST_SHAPES", (2, 3), (2, 3), None, None),
        ("TEST_SHAPES", ("1D", "no comma", 5), (5,), None, None),
        ("TEST_SHAPES", 5, (5,), None, None),
        ("TEST_SHAPES", (), (), None, None),
        ("TEST_SHAPES", {"name": "a", "shape": (7,)}, (7,), None, None),
        ("TEST_SHAPES", ("bad", "five dimensions must be rejected", (1,) * 5), (1,) * 5, None, Exception),
        ("BOUNDARY_VALUES", ("largest rounding error", 0.5), None, 0.5, None),
        ("BOUNDARY_VALUES", ("should not fail，不应报错", "-inf"), None, float("-inf"), None),
        ("BOUNDARY_VALUES", 3, None, 3, None),
        ("BOUNDARY_VALUES", {"desc": "a", "value": 2, "shape": (3, 3), "expect_error": False}, (3, 3), 2, None),
        ("BOUNDARY_VALUES", {"desc": "a", "value": 2, "shape": (3, 3)}, (3, 3), 2, None),
        ("BOUNDARY_VALUES", ("negative", -1.0, ValueError), None, -1, ValueError),
        ("BOUNDARY_VALUES", ("negative", -1.0, "ACLNN_ERR_PARAM_INVALID"), None, -1, Exception),
        ("BOUNDARY_VALUES", {"desc": "negative", "x": -1, "expect_error": True}, None, -1, Exception),
    ],
)
def test_rows_with_one_meaning(table, written, shape, value, expects):
    row = read_row(table, Entry(1, "", written))
    assert (row.unclear, row.shape, row.value, row.expects) == (None, shape, value, expects)


@pytest.mark.parametrize(
    ("table", "written"),
    [
        ("TEST_SHAPES", ("2D", "more", (2, 3), "channel")),
        ("TEST_SHAPES", ("two inputs", (2, 3), (3, 4))),
        ("TEST_SHAPES", ("flat", 2, 16, 256, True)),
        ("TEST_SHAPES", ("dynamic", (-1, 3))),
        ("TEST_SHAPES", {"shape": (2,), "dim": 0}),
        ("BOUNDARY_VALUES", "all zero"),
        ("BOUNDARY_VALUES", ("zeros", "all elements are zero")),
        ("BOUNDARY_VALUES", ("scale", "no scale", 0.0)),
        ("BOUNDARY_VALUES", ("zeros", "all zero", (2, 3), {"fill": 0})),
        ("BOUNDARY_VALUES", ("pair", (1, 2))),
        ("BOUNDARY_VALUES", {"desc": "small", "eps": 1e-9}),
    ],
)
def test_any_other_row_needs_the_adapter(table, written):
    assert "make_inputs(row, dtype)" in read_row(table, Entry(1, "", written)).unclear.explain(english)


def own_cases(opened, content):
    cases = plan(*opened(content)).cases
    return [(case.dtype, case.shape, case.value, case.line) for case in cases if case.origin == "document"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (fence("N = 3\nSUPPORTED_DTYPES = [fp16]\nTEST_SHAPES: list = [\n(N,),\n(2,) * 2,\n]"), [6, 7]),
        (fence("SUPPORTED_DTYPES = ('half',)\nTEST_SHAPES = [s for s in [(3,)]]\nTEST_SHAPES.append((2, 2))"), [5, 5]),
        (fence("SUPPORTED_DTYPES = [np.float16]\nTEST_SHAPES = [3]") + fence("TEST_SHAPES += [(2, 2)]"), [4, 9]),
        ('`SUPPORTED_DTYPES = [float16]`；\n\nTEST_SHAPES（常规）：\n- ("a", (3,))\n- `(2, 2)`  # why\n', [4, 5]),
        ("SUPPORTED_DTYPES：[torch.half]\n\n## 常规形状\n\n|#|名称|Shape|\n|-|-|-|\n|1|a|(3,)|\n|2|b c|2,2|\n", [7, 8]),
        ("SUPPORTED_DTYPES = ['float16']\nTEST_SHAPES = [\n(3,),\n(2, 2)]\n", [3, 4]),
        (fence("SUPPORTED_DTYPES = torch.half\nTEST_SHAPES = {'a': (3,), 'b': (2, 2)}"), [4, 4]),
        ("### TEST_SHAPES\n- SUPPORTED_DTYPES = [float16]\n- TEST_SHAPES = [(3,), (2, 2)]\n", [3, 3]),
        ("### SUPPORTED_DTYPES\n- float16\n### TEST_SHAPES" + fence("[(3,), (2, 2)]"), [5, 5]),
        ("- in a list:\n\n  ~~~\n  SUPPORTED_DTYPES = ['FP16']\n  GENERAL_SHAPES = [(3,), (2, 2)]\n  ~~~\n", [5, 5]),
    ],
)
def test_tables_in_each_form_keep_their_lines(opened, text, lines):
    assert own_cases(opened, text) == [("float16", (3,), None, lines[0]), ("float16", (2, 2), None, lines[1])]


@pytest.mark.parametrize(
    "text",
    [
        fence("INPUT_LOW, INPUT_HIGH = -1.5, 2 * 10"),
        "Inputs: `INPUT_LOW = -1.5` and INPUT_HIGH = 2e1.\n",
        "- **INPUT_LOW**：-1.5 at least\n- `INPUT_HIGH`: `20`\n",
        "INPUT_LOW: see below.\n\nINPUT_LOW = -1.5, INPUT_HIGH = 20\n",
        "| setting | value |\n|---|---|\n| INPUT_LOW | -1.5 |\n| INPUT_HIGH | 20.0 |\n",
    ],
)
def test_the_input_range_in_each_form(opened, text):
    document, options = opened(text + CONFIGURATION)
    assert Plan(document, options, Scopes(document.scripts, ""), english).bounds == (-1.5, 20)


def full_width(text):
    return text.translate(str.maketrans("(),:=[]", "（），：＝【】")).replace('"float16"', "“float16”")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("gbk"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: full_width(text).encode("gb18030"),
        lambda text: text.replace("    ", "\u00a0" * 4).replace("\n", "  \n").encode(),
    ],
)
def test_a_file_as_it_is_really_saved_reads_like_a_clean_one(opened, saved):
    def reading(content):
        document, options = opened(content, "rms_norm-test-cases.md")
        reference = document.sources["CPU_REF"]
        return plan(document, options).cases, [each.text for each in reference.script.statements]

    text = (ROOT / "examples" / "rms_norm-test-cases.md").read_text(encoding="utf-8")
    clean = reading(text)
    assert reading(saved(text)) == clean
    assert (len(clean[0]), clean[0][3].description, clean[0][3].shape) == (30, "列数未对齐", (5, 77))


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b"", "has no TEST_SHAPES"),
        (b"\x81\x00\xff\x8d" * 50 + b"\x90", "is not text"),
        (b" " * (2 << 20), "larger than 1 MB"),
        (fence("TEST_SHAPES = [(1,)]\nBOUNDARY_VALUES = [\n('a', 1),\n('b' 2),\n]"), "line 6: BOUNDARY_VALUES is not"),
        (fence("TEST_SHAPES = load_them()"), "line 3: TEST_SHAPES cannot be evaluated"),
        (fence("TEST_SHAPES = []"), "no rows"),
        (b"TEST_SHAPES = [(1,), (2,)", "line 1: TEST_SHAPES is not valid Python"),
        (
            fence("TEST_SHAPES = [(1,)]\nif not TEST_SHAPES:\n    INPUT_LOW = 1"),
            "line 4: INPUT_LOW is changed before it is",
        ),
        (fence("TEST_SHAPES = [(1,)] * 5000"), "over 2000 rows"),
        (fence("TEST_SHAPES = [(1,)]\nINPUT_LOW = 2\nINPUT_HIGH = 1"), "line 4: INPUT_LOW and INPUT_HIGH must be"),
    ],
    ids=lambda each: each if isinstance(each, str) and "`" not in each else "",
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(opened, content, told):
    with pytest.raises(UsageError, match=told):
        plan(*opened(content))


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"call": "x +"}, "--call must be a Python expression"),
        ({"input_range": "1"}, "--input-range must be"),
        ({"input_range": "0,inf"}, "--input-range must be"),
        ({"language": "fr"}, "one of en, zh"),
        ({"adapter": "absent.py"}, "no such file"),
        ({"operator": "../up"}, "cannot name an operator"),
        ({"dtypes": "fp17"}, "not a dtype"),
        ({"threshold": 0.5}, "needs a written reason"),
    ],
)
def test_bad_options_are_refused(opened, options, told):
    with pytest.raises(UsageError, match=told):
        plan(*opened(CONFIGURATION, **options))


@pytest.mark.parametrize(
    ("registered", "accepted", "warnings"),
    [
        ("scale", "x.scalar_type() == at::kFloat || x.scalar_type() == at::kHalf", []),
        (
            "rescale",
            "x.dtype() == torch::kFloat32 || x.dtype() == torch::kHalf",
            ["define scale", "torch.ops.npu.scale"],
        ),
        ("scale", "x.scalar_type() == at::kFloat /* || x.scalar_type() == at::kHalf */", ["lists float16, but"]),
        ("scale", "t == at::kFloat || t == at::kHalf || t == at::ScalarType::BFloat16", ["accepts bfloat16"]),
    ],
)
def test_the_document_is_held_against_the_cpp(opened, tmp_path, registered, accepted, warnings):
    text = "NPU_CALL: `torch.ops.npu.scale(x)`\n" + CONFIGURATION
    document, _ = opened(text, "csrc/ops/scale/test/scale-test-cases.md")
    (tmp_path / "csrc/register.cpp").write_text(
        f'TORCH_LIBRARY_FRAGMENT(npu, m) {{\n// m.def("scale()");\nm.def("{registered}(Tensor x) -> Tensor"); }}'
    )
    (tmp_path / "csrc/ops/scale/op_host").mkdir()
    (tmp_path / "csrc/ops/scale/op_host/scale.cpp").write_text(
        f'TORCH_CHECK(index.scalar_type() == at::kLong, "index");\nTORCH_CHECK({accepted}, "x");'
    )
    found = list(disagreements(document, ["float16", "float32"], english))
    assert len(found) == len(warnings)
    assert all(part in whole for part, whole in zip(warnings, found))


@pytest.mark.parametrize(
    ("name", "warning"), [("scale", "op_host accepts int32, which"), ("other", "op_host (other.cpp) does not mention")]
)
def test_a_graph_operators_definition_is_held_against_the_document(opened, tmp_path, name, warning):
    document, _ = opened(CONFIGURATION, "scale/test/scale-test-cases.md")
    (tmp_path / "register.cpp").write_text('TORCH_LIBRARY(npu, m) { m.def("scale(Tensor x) -> Tensor"); }')
    (tmp_path / "scale/op_host").mkdir()
    (tmp_path / f"scale/op_host/{name}.cpp").write_text('Input("x").DataType({ge::DT_FLOAT, ge::DT_INT32});')
    assert warning in next(disagreements(document, ["float32"], english))


def test_a_list_of_settings_that_is_not_run_is_pointed_out(opened):
    text = fence("SMALL_SHAPES = [(2,)]\nTEST_SHAPES = SMALL_SHAPES * 10\nACCUMULATOR_DTYPES = ['fp32']")
    survey = plan(*opened(text, dtypes=["fp16", "bf16", "fp32"]))
    assert (survey.warnings, survey.unread) == (
        ["ACCUMULATOR_DTYPES (line 5) is not a known table, and is not run."],
        [],
    )


def table(title, *rows):
    header, *body = (f"| {' | '.join(row.split(';'))} |\n" for row in rows)
    return f"\n{title}\n\n{header}{'|---' * (header.count('|') - 1)}|\n{''.join(body)}"


def survey_with(opened, text):
    own = fence("BOUNDARY_VALUES = [('zero', 0), ('no number', float('nan'))]")
    survey = plan(*opened(f"{CONFIGURATION}{own}{text}"))
    return [case.shape for case in survey.cases if case.id.startswith("shape-")][1:], survey.unread


@pytest.mark.parametrize(
    "text",
    [
        table("更多形状：", "名称;Shape;备注", "tall;300,3;a", "wide;2,700;b"),
        table("## More cases", "#;Input shape", "1;`(300, 3)`", "3;[2，700]"),
        table("Further shapes:", "Description;shape", "tall;300x3", "wide;2 × 700"),
    ],
)
def test_a_plain_table_of_shapes_is_read_under_any_title(opened, text):
    assert survey_with(opened, text) == ([(300, 3), (2, 700)], [])


UNREAD = {
    "a parameter": table("More cases:", "shape;dim", "(3, 5);1"),
    "another dtype": table("More cases:", "shape;dtype", "(4,);bfloat16"),
    "refusals": table("Unsupported shapes:", "shape", "(3, 5)"),
    "thousands": table("More shapes:", "shape", "65,536"),
    "flat": table("Also:", "M;K;N", "3;5;7"),
    "in words": table("### 补充用例", "编号;输入", "TC1;x 为 [3, 5]"),
    "values": table("More boundary values:", "why;value", "large;1e4"),
    "cut off": table("More shapes:", "name;shape", "a;(4,)") + "\n| b | (3, 5) |\n",
    "a second table": "\n## Test shapes\n\n- (3, 5)\n",
    "a list": "\nMore shapes:\n\n- tall: (300, 3)\n- `[2, 700]`, wide\n",
    "prose": "\n补充形状：(300, 3)、(2, 700)\n",
    "HTML": "\n<table><tr><th>shape</th><th>dim</th></tr><tr><td>(3, 5)</td><td>0</td></tr></table>\n",
    "YAML": "\n```yaml\ncases:\n  - shape: [3, 5]\n```\n",
    "CSV": "\n```csv\nM,N\n3,5\n```\n",
    "nameless": "\nMore cases:" + fence("('2D', 'a', (3, 5)),\n('2D', 'b', (7, 9)),"),
    "another name": fence("LARGE_SHAPES = [(9,)]"),
    "any name": fence("more = [('2D', 'a', (3, 5))]"),
    "computed": fence("extra_cases = [(n, n) for n in range(9)]"),
    "joined": fence("ALL_SHAPES = TEST_SHAPES + [(3, 5)]"),
    "broken": fence("EDGE_CASES = [('a' (3, 5)"),
    "replaced": fence("GENERAL_SHAPES = [(3, 5)]\nGENERAL_SHAPES = [(4,)]"),
    "added in the notes": "\n## Notes" + fence("TEST_SHAPES += [(3, 5)]"),
}
HARMLESS = {
    "counts": table("### 用例覆盖统计", "类别;Shape 数量;dtype 数量;总用例数", "常规形状;3;2;6"),
    "products": table("### Cases", "kind;count;how", "shapes;3 × 2;3 × 2 = 6") + "\nCases:\n\n- total: 5 × 2\n",
    "a summary": table("The cases again:", "shape;dtype;why", "(4,);float32;small"),
    "its values again": table("Boundary values, in short:", "why;value", "zero;0.0", "no number;nan"),
    "a signature": table("### Interface", "name;shape;dtype", "x;(B, S);fp16", "scale;(1,);fp32"),
    "ranges": table("Inputs of the cases:", "dtype;range", "float16;[1, 11]"),
    "limits": table("### Thresholds", "dtype;value", "float16;0.001"),
    "times": table("Times by shape:", "shape;time (us)", "(3, 5);12"),
    "remarks": "\nOn the cases:\n\n- inputs lie in [1, 11]\n- the output's shape is the input's\n",
    "declared so": "\n<!-- no cases -->" + table("", "shape;dim", "(3, 5);1"),
    "a comment": "\n<!--" + table("", "shape", "(3, 5)") + "-->\n",
    "derived": fence("ALL_SHAPES = TEST_SHAPES + [(4,)]\nTOTAL_CASES = 3 * 10"),
    "the reference's own": fence("PAIRS = [(1, 2), (3, 4)]\nCPU_REF = x * len(PAIRS)"),
    "an example": "\n## Usage" + fence("shapes = [(3, 5)]\nfor shape in shapes:\n    print(shape)"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_looks_like_cases_and_is_not_read_is_noticed(opened, name):
    more, unread = survey_with(opened, UNREAD[name])
    assert (more, len(unread)) == ([], 1)


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_plainly_no_case_is_harmless(opened, name):
    assert survey_with(opened, HARMLESS[name]) == ([], [])


@pytest.mark.parametrize(
    ("call", "name"),
    [("torch.acosh(x.float()).to(dtype)", "acosh"), ("abs(x).half()", "abs"), ("x.float()", "op"), (None, "rms_norm")],
)
def test_with_no_document_the_call_or_the_adapter_names_the_operator(write, call, name):
    assert read(None, Options(call=call, adapter=write("", "rms_norm_adapter.py"))).operator == name


@pytest.mark.parametrize(
    ("name", "reference", "told"),
    [
        ("absent.md", None, "no such file. Without a case document, give both"),
        ("absent/op.md", "x", "absent: no such folder"),
        (".", "x", "is not a file"),
    ],
)
def test_a_path_with_no_document(tmp_path, name, reference, told):
    with pytest.raises(UsageError, match=told):
        read(tmp_path / name, Options(call="x", reference=reference))


def test_both_languages_fill_in_the_same_fields():
    for phrases in PHRASES.values():
        fields = [{name for _, name, _, _ in string.Formatter().parse(phrase) if name} for phrase in phrases]
        assert fields[0] == fields[1], phrases
