"""``hp-verify compare`` on files as users save them, and on damaged ones."""

import io
import json
import os
import shlex
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from hyper_parallel.verify import UsageError, compare_files
from hyper_parallel.verify.commands.cli import app

GOLDEN = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
SUFFIXES = [".npy", ".npz", ".pt", ".safetensors", ".bin"]
RAW = {"dtype": "fp32", "shape": "16x32"}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, value=GOLDEN):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    named = value if isinstance(value, dict) else {"out": value}
    {
        ".npy": lambda: np.save(path, value),
        ".npz": lambda: np.savez_compressed(path, **named),
        ".pt": lambda: torch.save(value, path),
        ".safetensors": lambda: save_file(named, path),
        ".bin": lambda: np.asarray(value).tofile(path),
    }[path.suffix]()
    return path


def spoiled(tensor=GOLDEN):
    wrong = tensor.clone()
    wrong[3, 5] += 1
    return wrong


def verdicts(report):
    return {each.name: not each.findings for each in report.comparisons}


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("golden", SUFFIXES)
@pytest.mark.parametrize("actual", SUFFIXES)
def test_any_kind_of_file_pairs_with_any_other(actual, golden):
    assert compare_files(save(f"a{actual}"), save(f"g{golden}"), standard="bit-exact", **RAW).passed
    (finding,) = compare_files(save(f"wrong{actual}", spoiled()), f"g{golden}", **RAW).findings
    assert finding.kind == "mismatch" and "worst at [3, 5]" in finding.message


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_file_is_bad_input(suffix):
    whole = save(f"g{suffix}").read_bytes()
    for length in (0, 3, 20, len(whole) // 2, len(whole) - 4):
        Path(f"cut{suffix}").write_bytes(whole[:length])
        with pytest.raises(UsageError, match=f"cut{suffix}"):
            compare_files(f"cut{suffix}", f"g{suffix}", **RAW)


def test_files_as_they_are_really_saved():
    values = GOLDEN.numpy()
    torch.save(GOLDEN, "legacy.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(save("plain.pt")) as old, zipfile.ZipFile("rezipped.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.savez("unnamed.npz", values)
    forms = [
        save("big.npy", values.astype(">f4")),
        save("fortran.npy", np.asfortranarray(values)),
        save("both.npz", np.asfortranarray(values.astype(">f4"))),
        save("parameter.pt", torch.nn.Parameter(GOLDEN.t().contiguous().t())),
        save("sparse.pt", GOLDEN.to_sparse()),
        save("list.pt", [GOLDEN]),
        save("x.npy").rename("UPPER [1] \u5f20\u91cf.NPY"),
        *("legacy.pt", "rezipped.pt", "unnamed.npz"),
    ]
    for form in forms:
        assert compare_files(form, save("g.npy"), standard="bit-exact").passed, form


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
@pytest.mark.parametrize("suffix", [".npy", ".bin"])
def test_narrow_types_that_numpy_does_not_record(name, suffix):
    golden = save("g.safetensors", GOLDEN.to(getattr(torch, name)))
    actual = save(f"a{suffix}", GOLDEN.numpy().astype(getattr(ml_dtypes, name)))
    assert compare_files(actual, golden, dtype=name, shape=(-1, 32), standard="bit-exact").passed
    if suffix == ".npy" and name in ("bfloat16", "float8_e5m2"):
        assert compare_files(actual, golden, standard="bit-exact").passed
    else:
        with pytest.raises(UsageError, match="--dtype"):
            compare_files(actual, golden)


def test_raw_fp4_is_packed_and_judged_by_snr():
    actual, golden = save("a.bin", np.uint8([0x21, 0xF7])), save("g.bin", np.float32([0.5, 1.1, 6, -6]))
    (result,) = compare_files(actual, golden, dtype="fp4", golden_dtype="fp32", shape="2,2").comparisons
    assert result.comparison.standard == "snr" and result.comparison.metrics.snr_db == pytest.approx(38.66, abs=0.01)
    with pytest.raises(UsageError, match="must be even"):
        compare_files(actual, actual, dtype="fp4", shape="4x1")


@pytest.mark.parametrize("shape", ["16x32", "16,32", "(16, 32)", "[16, 32]", "16 32", "16\u00d732", "-1,32", (16, 32)])
def test_a_shape_in_any_spelling(shape):
    assert compare_files(save("a.bin"), save("g.npy"), dtype="torch.float32", shape=shape).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs --dtype and --shape"),
        ({**RAW, "shape": "16x31"}, "has 2,048 bytes, and float32 of shape .* takes 1,984"),
        ({**RAW, "shape": "-1x7"}, "a multiple of 28"),
        ({**RAW, "shape": "99999999999x99999999999"}, "has 2,048 bytes"),
        ({**RAW, "shape": "-1,-1"}, "cannot read the shape"),
        ({**RAW, "dtype": "object"}, "unknown dtype"),
        ({**RAW, "dtype": "hf32"}, "--format hifloat32"),
        ({**RAW, "standard": "l1"}, "needs --reference"),
        ({**RAW, "rtol": 0.1}, "written reason"),
        ({**RAW, "tensors": ["y"]}, "no tensor is named 'y'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        compare_files(save("a.bin"), save("g.bin"), **options)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt"])
def test_nothing_is_unpickled(suffix):
    path = save(f"a{suffix}", LeavesAMark() if suffix == ".pt" else np.array([LeavesAMark()]))
    with pytest.raises(UsageError, match=r"never loaded|only tensors and plain containers"):
        compare_files(path, save("g.npy"))
    assert not Path("mark").exists()


def test_what_would_not_fit_is_refused_before_it_is_allocated(monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    branching = [GOLDEN]
    for _ in range(40):
        branching = [branching, branching]
    monkeypatch.setattr("hyper_parallel.verify.checks.tensor_files.readers.MOST_ENTRIES", 100)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**6}))
    for path, message in (
        ("claims.npz", "truncated"),
        (save("zeros.npz", np.zeros(10**5)), "expands to 800,"),
        (save("expanded.pt", torch.ones(1).expand(10**7, 10**7)), "expands to"),
        (save("branching.pt", branching), "over 100 entries"),
    ):
        with pytest.raises(UsageError, match=message):
            compare_files(path, path)


def test_other_bad_input_is_named():
    golden = save("g.npy")
    Path("notes.txt").write_text("1 2 3")
    Path("twice.npy").write_bytes(golden.read_bytes() * 2)
    Path("empty").mkdir()
    for path, message in (
        ("absent.npy", "No such file"),
        ("", "empty"),
        ("notes.txt", "unknown kind of file"),
        ("twice.npy", "data after its array"),
        ("empty", "holds no tensor"),
        (save("nothing.pt", {"name": "x"}), "holds no tensor"),
        (save("text.npy", np.array(["a"])), "not a tensor"),
        (save("clash.pt", {"a.b": GOLDEN, "a": {"b": GOLDEN}}), "two entries named 'a.b'"),
    ):
        with pytest.raises(UsageError, match=message):
            compare_files(path, golden)


def test_nested_containers_are_paired_by_path():
    def checkpoint(weight, step, **more):
        return {"model": {"layers": [GOLDEN, weight]}, "step": step, "losses": [0.5, 0.25], "name": "run", **more}

    actual, golden = checkpoint(spoiled(), 2, extra=GOLDEN, grad=None), checkpoint(GOLDEN, 1, grad=GOLDEN)
    report = compare_files(save("a.pt", actual), save("g.pt", golden))
    assert [name for name, passed in verdicts(report).items() if passed] == ["losses", "model.layers.0"]
    assert {finding.op: finding.title for finding in report.findings} == {
        "extra": "it has no golden",
        "grad": "the actual is missing",
        "model.layers.1": "does not meet allclose",
        "step": "does not meet allclose",
    }
    assert report.notes == ["3 skipped, as no tensor: name in a.pt, grad in a.pt, name in g.pt"]


def test_folders_pair_ranks_across_kinds_of_file():
    for rank in (0, 2, 10):
        save(f"a/step 1/rank{rank}.safetensors", GOLDEN + rank % 10)
        save(f"g/step 1/rank{rank}.npy", GOLDEN + rank)
    save("g/step 1/rank3.npy")
    Path("a/._rank0.npy").write_text("left by macOS")
    Path("a/run.log").write_text("done")
    Path("a/step 1/loop").symlink_to("..")
    report = compare_files("a", "g")
    assert list(verdicts(report).items()) == [(f"step 1/rank{rank}", rank < 3) for rank in (0, 2, 3, 10)]
    assert report.notes == ["1 skipped, as no tensor: a/run.log"]
    Path("g/step 1/rank3.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(UsageError, match="rank3"):
        compare_files("a", "g")


def test_a_folder_pairs_with_an_archive_and_no_file_shadows_another():
    save("a/x.npy"), save("a/y.pt", spoiled())
    assert verdicts(compare_files("a", save("g.npz", {"x": GOLDEN, "y": GOLDEN}))) == {"x": True, "y": False}
    save("a/y.npy"), save("g/x.npy"), save("g/y.npy"), save("g/y.pt")
    assert verdicts(compare_files("a", "g")) == {"x": True, "y.npy": True, "y.pt": False}


def test_only_empty_tensors_are_no_pass():
    (finding,) = compare_files(save("a.npy", torch.empty(0, 3)), save("g.pt", torch.empty(0, 3))).findings
    assert (finding.kind, finding.fault) == ("not-checked", "nothing-checked-nothing-was-compared")
    both = {"x": GOLDEN, "none": torch.empty(0)}
    assert compare_files(save("a.npz", both), save("g.safetensors", both)).passed


def test_a_wider_golden_must_be_meant():
    actual, golden = save("a.npy", GOLDEN.half()), save("g.npy")
    (finding,) = compare_files(actual, golden).findings
    assert "dtype mismatch" in finding.message and "--wide-golden" in finding.details["fix"]
    for options in ({"wide_golden": True}, {"standard": "cann"}, {"standard": "L2", "reference": actual}):
        assert compare_files(actual, golden, **options).passed


def verdict_on(actual, golden, **options):
    return compare_files(save("a.pt", actual), save("g.pt", golden), **options).verdict


def test_a_tensor_with_no_finite_element_is_a_hole_even_among_many():
    nan, some = torch.full((8,), torch.nan), torch.tensor([1, torch.nan])
    for tensors in (nan, nan.nan_to_num(torch.inf), {"x": GOLDEN, "y": nan}, {"x": GOLDEN, "loss": float("nan")}):
        assert verdict_on(tensors, tensors) == "INCOMPLETE"
    for tensors in (some, {"x": GOLDEN, "best": float("inf")}):
        assert verdict_on(tensors, tensors) == "PASSED"
    tensors = {"x": GOLDEN, "y": nan}
    report = compare_files(save("a.pt", tensors), save("g.pt", tensors), tensors=["x"])
    assert report.passed and report.comparisons[0].account.cases("not-owed") == ["--tensor=y"]


def test_zeros_do_not_pass_for_a_golden_below_atol():
    softmax = torch.linspace(0, 1, 4096).softmax(0).half()
    assert verdict_on(softmax * 0, softmax) == verdict_on(softmax.flip(0), softmax) == "INCOMPLETE"
    assert verdict_on(softmax * 1.001, softmax) == verdict_on(softmax * 0, softmax, atol=1e-3) == "PASSED"
    noise = {"x": GOLDEN, "cancelled": torch.tensor([1e-9, -2e-9])}
    assert verdict_on({**noise, "cancelled": -noise["cancelled"]}, noise) == "PASSED"


@pytest.mark.parametrize(
    ("name", "actual", "golden", "verdict"),
    [
        ("y.h5", b"\x89HDF\0\1", b"\x89HDF\0\2", "INCOMPLETE"),
        ("y.txt", b"1.0e+00 2.0e+00", b"1.0e+00 3.0e+00", "INCOMPLETE"),
        ("y.h5", b"\x89HDF\0\1", b"\x89HDF\0\1", "PASSED"),
        ("README.txt", b"made by job 12", b"made by job 13", "PASSED"),
    ],
)
def test_a_file_that_may_hold_tensors_and_was_not_read_is_a_hole(name, actual, golden, verdict):
    for folder, content in (("a", actual), ("g", golden)):
        save(f"{folder}/x.npy")
        Path(folder, name).write_bytes(content)
    assert compare_files("a", "g").verdict == verdict and compare_files("a", "g", tensors=["x"]).passed


def test_a_wrong_tensor_that_becomes_zeros_or_nan_fails_in_another_way():
    reports = [compare_files(save("a.pt", GOLDEN * factor), save("g.pt")) for factor in (2, 0, torch.nan)]
    assert len({report.findings[0].failing["the tensor"] for report in reports}) == 3


def test_a_pass_that_rests_on_a_poor_reference_is_a_hole():
    golden, good, poor = save("g.npy"), save("good.npy", GOLDEN.half()), save("poor.npy", GOLDEN.half() / 2)
    assert compare_files(good, golden, standard="l2", reference=good).passed
    assert compare_files(good, golden, standard="l2", reference=poor).passed
    assert compare_files(poor, golden, standard="l2", reference=poor, reason="the vendor's kernel").passed
    report = compare_files(poor, golden, standard="l2", reference=poor)
    assert report.verdict == "INCOMPLETE" and "a poor result would pass" in report.findings[0].title
    assert "own SNR is only 6.0 dB" in report.comparisons[0].comparison.summary


def test_a_format_without_published_limits_must_be_equal():
    scales = [save(f"{n}.pt", torch.full((2,), float(n)).to(torch.float8_e8m0fnu)) for n in (1, 2)]
    assert compare_files(scales[0], scales[0]).passed and not compare_files(*scales).passed


@pytest.mark.parametrize("standard", ["allclose", "cann", "snr", "exact"])
def test_a_finding_tells_the_pattern(standard):
    tail = GOLDEN.bfloat16()
    tail[:, -8:] = 0
    (finding,) = compare_files(save("a.pt", tail), save("g.pt", GOLDEN.bfloat16()), standard=standard).findings
    assert "zero" in finding.details["pattern"] and "the last 8 columns" in finding.details["pattern"]


def test_the_command_reports_and_its_reproduce_command_replays_one_tensor(monkeypatch):
    name = "-it's [red]$HOME"
    save(f"a/{name}.bin", spoiled()), save(f"g/{name}.bin"), save("a/fine.bin"), save("g/fine.bin")
    options = ["--dtype", "fp32", "--shape=-1,32", "--atol", "0.01", "--reason", "[bold]fast exp", "--seed", "7"]
    done = command("a", "g", *options, "--json", "report.json")
    assert done.exit_code == 1 and name in done.output and "(allclose): [bold]fast exp" in done.output
    report = json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)
    assert (report["passed"], report["seed"]) == (False, 7)
    assert [(each["passed"], each["reason"]) for each in report["comparisons"]] == [
        (passed, "[bold]fast exp") for passed in (False, True)
    ]
    assert command("a", "g", *options, "--tensor", "fine").exit_code == 0
    with pytest.raises(UsageError, match="would overwrite"):
        command("a", "g", *options, "--json", "g/fine.bin")

    monkeypatch.chdir("a")
    assert command(*shlex.split(report["findings"][0]["reproduce"])[2:], "--json", "again.json").exit_code == 1
    again = json.loads(Path("again.json").read_text())
    assert again["findings"] == report["findings"] and len(again["comparisons"]) == 1


def test_a_long_table_keeps_every_failure_and_no_control_character():
    golden = {f"t{index}": GOLDEN for index in range(50)} | {"z\x1b[2J": GOLDEN}
    done = command(save("a.pt", golden | {"z\x1b[2J": spoiled()}), save("g.pt", golden), "--verbose")
    assert "11 more passed" in done.output and r"'z\x1b[2J'" in done.output and "\x1b" not in done.output


def test_a_reference_that_lacks_a_tensor_is_bad_input():
    both = {"a": GOLDEN, "b": GOLDEN}
    with pytest.raises(UsageError, match=r"r\.pt has no tensor named 'b'"):
        compare_files(save("a.pt", both), save("g.pt", both), standard="l0", reference=save("r.pt", {"a": GOLDEN}))


def test_two_tensors_of_one_name_are_bad_input():
    save("run/layer/out.npy"), save("run/layer.pt", {"out": GOLDEN, "other": GOLDEN})
    with pytest.raises(UsageError, match="has two tensors named 'layer/out'"):
        compare_files("run", "run")


def test_a_pipe_is_not_waited_on():
    os.mkfifo("pipe.npy")
    with pytest.raises(UsageError, match="is not a regular file"):
        compare_files("pipe.npy", save("g.npy"))


@pytest.mark.parametrize(
    ("golden", "dtype"), [(GOLDEN, torch.float16), ((GOLDEN * 100).int() | 1, torch.int32)], ids=["wider", "integers"]
)
def test_the_pattern_is_read_from_integers_and_beside_a_wider_golden(golden, dtype):
    actual = golden.to(dtype, copy=True)
    actual[-2:] = 0
    report = compare_files(save("a.npy", actual), save("g.npy", golden), wide_golden=True)
    pattern = report.comparisons[0].findings[0].details["pattern"]
    assert pattern == "every wrong value is zero, as if never written; the error is in only the last 2 rows"


def test_hifloat32_is_held_to_the_one_standard_that_names_it():
    (result,) = compare_files(save("a.npy"), save("g.npy"), format="hf32").comparisons
    assert result.comparison.standard == "cann"
