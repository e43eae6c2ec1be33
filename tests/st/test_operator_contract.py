"""What an operator file may declare, and what it is handed."""

import re
from pathlib import Path

import pytest

from hyper_parallel.verify import UsageError, bench, check_precision, run
from hyper_parallel.verify.checks.operator_files.declarations import ShmemConfig, ShmemEngine
from tests.corpus.operator_files import CASES, CUSTOM, GOLDEN, ONE_CASE, body, plan
from tests.helpers import ROOT
from tests.st.operator_files import QUICK

HEAP = "\nSHMEM = ShmemConfig(engine=ShmemEngine.UDMA, local_mem_size=1 << 16)\n"


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("name", ["all_gather_operator.py", "qkv_all_to_all_operator.py"])
def test_the_examples_pass(name, ranks):
    report = bench(ROOT / "examples" / name, num_cards=ranks, correctness_only=ranks > 2, warmup=0, repeats=1)
    (check,) = report.operators
    assert report.passed and not check.warnings and {case.status for case in check.cases} == {"passed"}
    assert ranks > 2 or all(case.rates["bus_gb_per_s"] > 0 for case in check.cases)


@pytest.mark.parametrize(
    ("top", "name", "dtype"),
    [("", "operator_file", "torch.bfloat16"), ("OPERATOR_NAME = 'mine'\nDTYPE = torch.int32", "mine", "torch.int32")],
)
def test_the_name_and_the_dtype_have_defaults(operator, top, name, dtype):
    file = operator(top, ONE_CASE, CUSTOM, body("golden", "log(x.dtype, x.shape, x.tolist())", "return gathered(x)"))
    assert file.check().op == name and file.report.passed
    first, second = file.log(0)[0], file.log(1)[0]
    assert first[:2] == second[:2] == [dtype, [4, 8]] and first[2] != second[2]


def test_a_seed_gives_the_same_inputs_whichever_cases_are_chosen(operator):
    file = operator(CASES, CUSTOM, body("golden", "log(x.tolist())", "return gathered(x)"))
    for options in ({}, {"cases": ["3"]}, {"cases": ["3"], "seed": 1}):
        file.check(num_cards=1, **options)
    assert file.log()[10:15] == file.log()[15:20] != file.log()[20:]


def test_the_runtime_describes_the_worker(operator):
    cases = body(
        "make_cases",
        "time.sleep(0.1 * runtime.rank); log('before'); runtime.barrier(); runtime.synchronize()",
        "log(runtime.rank, runtime.local_rank, runtime.world_size, runtime.device, runtime.torch is torch,",
        "    runtime.dist is dist and dist.is_initialized(), os.path.exists(f'{__file__}.2.log'))",
        "return [OperatorCase(input_shapes=((4, 8),), labels={})]",
        parameters="runtime",
    )
    file = operator(cases, GOLDEN, CUSTOM)
    file.check(num_cards=3)
    assert [file.log(rank)[1] for rank in range(3)] == [[rank, rank, 3, "cpu", True, True, True] for rank in range(3)]


def test_an_input_factory_may_broadcast_and_pass_scalars_masks_and_keywords(operator):
    file = operator(
        ONE_CASE,
        """
        def input_factory(case, runtime):
            x = runtime.torch.randn(case.input_shapes[0], dtype=runtime.torch.float16, device=runtime.device)
            runtime.dist.broadcast(x, src=0)
            return InputBundle(args=(x, 3), kwargs={"mask": torch.rand(x.shape) < 0.5})
        def golden(x, scale, *, mask):
            log(x.tolist(), scale, mask.dtype)
            return x * scale * mask
        def custom_op(x, scale, mask):
            return torch.where(mask, x * scale, 0)
        """,
    )
    file.check()
    assert file.report.passed and file.log(0) == file.log(1) and file.log()[0][1:] == [3, "torch.bool"]


def test_the_context_has_the_case_its_inputs_and_the_runtime(operator):
    file = operator(
        ONE_CASE,
        GOLDEN,
        body("input_factory", "return [torch.randn(case.input_shapes[0])]", parameters="case, runtime"),
        plan(
            "log(context.case.input_shapes, context.case.labels, context.label('ROWS'), context.inputs.kwargs,",
            "    context.rank, context.runtime.rank, context.world_size, out.device, context.empty(3).dtype)",
            extra="metadata={'tile': (2, 4), 'share': float('nan')}",
        ),
    )
    (case,) = file.run(**QUICK).cases
    assert file.log(1)[0] == [[[4, 8]], {"ROWS": 4}, 4, {}, 1, 1, 2, "cpu", "torch.bfloat16"]
    assert case.metadata == {"tile": [2, 4], "share": "nan"} and "tile" not in file.csv.read_text()


@pytest.mark.parametrize("launch", ["out.copy_(gathered(x))", "out.zero_()", "1 / 0"], ids=["right", "wrong", "crash"])
def test_cleanups_run_once_in_reverse_order_however_the_case_ends(operator, launch):
    deferred = "[context.defer(lambda name=name: log(name)) for name in 'ab']"
    file = operator(ONE_CASE, GOLDEN, plan(deferred, launch=launch, extra="cleanup=lambda: log('cleanup')"))
    file.check()
    assert file.log(0) == file.log(1) == ["cleanup", "b", "a"]


@pytest.mark.parametrize("fault", ["context.defer(lambda: 1 / 0)", "1 / 0"], ids=["in a cleanup", "in build_plan"])
def test_an_error_does_not_stop_the_other_cleanups(operator, fault):
    file = operator(ONE_CASE, GOLDEN, plan("context.defer(lambda: log('a'))", fault))
    (finding,) = file.check().findings
    assert "ZeroDivisionError" in finding.message and file.log(0) == file.log(1) == ["a"]


def test_symmetric_memory_is_shared_at_the_same_offsets_and_freed_after_each_case(operator):
    file = operator(
        CASES,
        GOLDEN,
        HEAP,
        """
        from hyper_parallel.verify.hosts.shmem import live_heaps
        def build_plan(context):
            (x,), (heap,) = context.inputs.args, live_heaps()
            most = context.shmem_tensor((40_000,), dtype=torch.uint8, device_id=context.runtime.local_rank)
            out = context.shmem_tensor((context.world_size, *x.shape), dtype=x.dtype)
            log(heap.engine, out.data_ptr() - heap.bases[context.rank])
            def launch():
                context.runtime.barrier()
                for peer in range(context.world_size):
                    heap.peer(out, peer)[context.rank] = x
                context.runtime.barrier()
            return LaunchPlan(launch, out.flatten(0, 1))

        from hyper_parallel.shmem import SymmetricHeap
        close = SymmetricHeap.close
        SymmetricHeap.close = lambda heap: (log("closed", len(heap.allocations)), close(heap))
        """,
    )
    file.check(num_cards=3)
    *cases, last = file.log()
    assert file.report.passed and file.log(0) == file.log(1) == file.log(2)
    assert cases == [["UDMA", cases[0][1]]] * 3 and last == ["closed", 0]


def test_a_heap_goes_away_when_a_rank_is_killed(operator):
    names = "log([line.split(None, 5)[5].strip() for line in open('/proc/self/maps') if ' rw-s ' in line])"
    kill = "context.rank or os.kill(os.getpid(), signal.SIGKILL)"
    file = operator(ONE_CASE, GOLDEN, HEAP, plan("context.shmem_tensor(8)", names, launch=kill))
    (finding,) = file.check().findings
    assert "rank 0 was killed by SIGKILL" in finding.message
    assert file.log()[0] and not any(Path(name).exists() for name in file.log()[0])


def test_a_file_imports_its_neighbours_and_is_a_target_of_run_and_precision(operator, tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 2")
    (tmp_path / "operator_api.py").write_text("raise ImportError('a copy for another launcher')")
    wrong = body("custom_op", "from neighbour import FACTOR", "return gathered(x) * FACTOR")
    for command in (run, check_precision):
        assert command([operator(ONE_CASE, GOLDEN, CUSTOM).path], num_cards=2).passed
        (finding,) = command([operator(ONE_CASE, GOLDEN, wrong).path], num_cards=2).findings
        assert "twice the golden" in finding.message and finding.reproduce.startswith("hp-verify precision")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(operator, encoding):
    file = operator("OPERATOR_NAME = '算子'", ONE_CASE, GOLDEN, CUSTOM)
    file.path.write_bytes(file.path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert file.check(num_cards=1).op == "算子" and file.report.passed


def cases(expression):
    return body("make_cases", f"return {expression}", parameters="runtime")


def factory(expression):
    return body("input_factory", f"return {expression}", parameters="case, runtime")


#: The parts of a file, the text of the line at fault, and what the message must say.
MISTAKES = {
    "no golden": ((CASES, CUSTOM), None, "golden is missing; write def golden"),
    "no operator": ((CASES, GOLDEN), None, "custom_op or build_plan is missing"),
    "golden misspelt": ((CASES, CUSTOM, GOLDEN.replace("golden", "goldn")), "def goldn", "write def golden"),
    "make_cases misspelt": ((CASES.replace("cases", "case"), GOLDEN, CUSTOM), "def make_case", "write def make_cases"),
    "an optional name misspelt": ((CASES, GOLDEN, CUSTOM, "DTPYE = torch.half"), "DTPYE", "write DTYPE"),
    "both": ((CASES, GOLDEN, CUSTOM, plan()), "def build_plan", "both custom_op"),
    "no cases": ((cases("[]"), GOLDEN, CUSTOM), "def make_cases", "no cases"),
    "endless cases": ((cases("iter(OperatorCase, 0)"), GOLDEN, CUSTOM), "def make_cases", "more than 100,000"),
    "shapes for cases": ((cases("[(4, 8)]"), GOLDEN, CUSTOM), "def make_cases", "write OperatorCase("),
    "one bare shape": ((cases("[OperatorCase((4, 8))]"), GOLDEN, CUSTOM), "def make_cases", "((4, 8),)"),
    "a field misspelt": ((cases("[OperatorCase(shapes=())]"), GOLDEN, CUSTOM), "shapes=()", "takes input_shapes"),
    "labels differ": (
        (cases("[OperatorCase([(4,)], {name: 1}) for name in 'AB']"), GOLDEN, CUSTOM),
        "def make_cases",
        "has the labels ['B'], and case 1 has ['A']",
    ),
    "ranks differ": (
        (cases("[OperatorCase([(4 + runtime.rank,)])]"), GOLDEN, CUSTOM),
        "def make_cases",
        "[[4]] on rank 0, and [[5]] on rank 1",
    ),
    "too large": ((cases("[OperatorCase([(1 << 20, 1 << 20)])]"), GOLDEN, CUSTOM), "def make_cases", "GB on 2 ranks"),
    "a dtype as text": ((CASES, GOLDEN, CUSTOM, "DTYPE = 'fp16'"), "DTYPE", "write DTYPE = torch."),
    "a bare tensor": ((CASES, GOLDEN, CUSTOM, factory("torch.ones(4)")), "def input_factory", "as (tensor,)"),
    "too few parameters": ((CASES, GOLDEN, body("custom_op", "pass", parameters="")), "def custom_op", "1 positional"),
    "a golden with no result": ((CASES, CUSTOM, body("golden", "gathered(x)")), "def golden", "returned no tensor"),
    "an unknown label": ((CASES, GOLDEN, plan("context.label('S')")), "label('S')", "Its labels: 'ROWS'"),
    "an unknown field": ((CASES, GOLDEN, plan("context.zeros(4)")), "context.zeros", "it has case, defer"),
    "no heap": ((CASES, GOLDEN, plan("context.shmem_tensor(4)")), "shmem_tensor(4)", "write SHMEM = ShmemConfig("),
    "a small heap": ((CASES, GOLDEN, HEAP, plan("context.shmem_tensor(1 << 16)")), "_tensor(1", "raise local_mem_size"),
    "sizes differ": ((CASES, GOLDEN, HEAP, plan("context.shmem_tensor(context.rank)")), "_tensor(c", "the same size"),
    "another engine": (("SHMEM = ShmemConfig(ShmemEngine.RDMA)",), "RDMA", "write ShmemEngine.MTE or"),
    "a fractional shape": ((CASES, GOLDEN, plan("context.empty((8 / 2,))")), "8 / 2", "write whole numbers"),
    "a slip in the golden": ((CASES, CUSTOM, body("golden", "return gatherd(x)")), "gatherd", "NameError"),
    "no plan": ((CASES, GOLDEN, plan("return out")), "def build_plan", "return LaunchPlan("),
    "no outputs": ((CASES, GOLDEN, plan("return LaunchPlan(launch=print)")), "launch=print", "'outputs'"),
    "a launch that was called": (
        (CASES, GOLDEN, plan("return LaunchPlan(out, out)")),
        "def build_plan",
        "without call",
    ),
    "a label with no name": ((cases("[OperatorCase([], {1: 2})]"), GOLDEN, CUSTOM), "def make_cases", "names for keys"),
    "a label like a column": (
        (cases("[OperatorCase([], {'custom_min_us': 2})]"), GOLDEN, CUSTOM),
        "def make_cases",
        "'custom_min_us', which is a timing column's name",
    ),
    "bytes as text": ((cases("[OperatorCase(bytes='4K')]"), GOLDEN, CUSTOM), "def make_cases", "bytes='4K'; write a"),
    "more cases on one rank": (
        (cases("[OperatorCase()] * (1 + runtime.rank)"), GOLDEN, CUSTOM),
        "def make_cases",
        "rank 0 has 1 cases, and rank 1 has 2",
    ),
    "an engine as text": (("SHMEM = ShmemConfig('roce')",), "roce", "engine is 'roce'; write ShmemEngine.MTE"),
    "a fractional heap": (("SHMEM = ShmemConfig(local_mem_size=1e9)",), "1e9", "a positive whole number of bytes"),
    "another card": ((CASES, GOLDEN, HEAP, plan("context.shmem_tensor(4, device_id=7)")), "id=7", "device_id is 7"),
    "a cleanup that was called": ((CASES, GOLDEN, plan("context.defer(print())")), "defer(", "defer was given None"),
    "a buffer's dtype as text": ((CASES, GOLDEN, plan("context.empty(4, 'fp16')")), "'fp16'", "write a torch dtype"),
    "outputs of None": ((CASES, GOLDEN, plan("return LaunchPlan(print, None)")), "def build_plan", "outputs is None"),
    "a syntax error": ((CASES, "def golden(x)"), "def golden", "syntax error"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_told_with_its_line_and_what_to_write(operator, name):
    parts, line, words = MISTAKES[name]
    file = operator(*parts)
    file.csv.write_text("earlier times")
    with pytest.raises(UsageError, match=re.escape(words)) as caught:
        file.run(num_cards=2 if name in ("ranks differ", "too large", "sizes differ", "more cases on one rank") else 1)
    assert str(caught.value).startswith(f"{file.path}{f', line {file.line_of(line)}' if line else ''}: ")
    assert file.csv.read_text() == "earlier times"


def test_an_engine_may_be_named_in_any_case_and_a_slip_in_another_name_is_pythons_own_error():
    assert ShmemConfig("udma").engine is ShmemEngine.UDMA
    assert not hasattr(ShmemEngine, "udma")
    with pytest.raises(UsageError, match=r"there is no ShmemEngine\.RDMA"):
        hasattr(ShmemEngine, "RDMA")


def test_names_of_the_files_own_are_only_warned_of(operator):
    file = operator("W_DTYPE = torch.half\nCOLLECTIVE = 'allgather'", ONE_CASE, GOLDEN, CUSTOM)
    assert [each.split(": ")[1].split()[0] for each in file.check(num_cards=1).warnings] == ["W_DTYPE", "COLLECTIVE"]


def test_a_heap_holds_allocations_that_add_up_to_its_size(operator):
    file = operator(ONE_CASE, GOLDEN, HEAP, plan("[context.shmem_tensor(size, torch.uint8) for size in (1, 1, 65534)]"))
    assert not file.check().findings


def test_more_cards_than_are_visible_are_refused(operator, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3,4")
    file = operator(ONE_CASE, GOLDEN, CUSTOM)
    with pytest.raises(UsageError, match="needs 3 cards: ASCEND_RT_VISIBLE_DEVICES=3,4"):
        file.check(num_cards=3)
    assert file.check(num_cards=2).ranks == 2


def test_an_output_that_cannot_be_written_is_refused_before_the_file_runs(operator, tmp_path):
    file = operator("log('loaded')", ONE_CASE, GOLDEN, CUSTOM)
    for output, words in ((tmp_path, "a folder"), (file.path / "a.csv", "not a writable"), (file.path, "overwrite")):
        with pytest.raises(UsageError, match=words):
            bench(file.path, output=output)
    assert file.log() == []
