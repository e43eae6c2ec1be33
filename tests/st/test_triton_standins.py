"""Code that was written for Ascend runs unchanged on emulated ranks, and what is not emulated says so."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from hyper_parallel.verify import sanitizer
from hyper_parallel.verify.ranks import ProcessRanks
from hyper_parallel.verify.results.errors import UsageError
from tests.helpers import ROOT

from .scenarios import clean, play


@pytest.fixture(scope="module")
def ranks(triton_server):
    with ProcessRanks(triton_server, 2) as ranks:
        yield ranks


def test_a_whole_program_from_its_process_group_to_its_last_barrier(ranks):
    assert clean(play(ranks, "launcher.whole_program")) == [
        ([1.0 - rank] * 3, [1.0] * 3, (rank, 2), [0, 0, 0], True) for rank in range(2)
    ]


def test_every_name_for_a_card_means_the_cpu(ranks):
    assert clean(play(ranks, "launcher.devices")) == [({"cpu"}, (4, 8), 2, True)] * 2


def test_only_kernels_that_take_whole_cores_have_two_lanes(ranks):
    assert clean(play(ranks, "ascend.lanes"))[0] == [[1, 0, 1, 0], [2, 2, 2, 2]]


def test_swizzles_snake_through_the_tiles_and_rotate_the_peers(ranks):
    tiles, transfers = clean(play(ranks, "ascend.swizzles"))[0]
    assert tiles == [0, 1, 10, 11, 12, 13, 2, 3, 4, 14]
    assert transfers == [45, 1144, 10035, 11134, 145, 1044, 10135, 11034]


def test_the_library_atomics(ranks):
    counts, bits, tickets, winners = zip(*clean(play(ranks, "ascend.atomics")))
    assert (counts, bits, sorted(tickets), sorted(winners)) == ((2, 2), (3, 3), [0, 10], [0, 1])


def test_block_pointers_keep_only_to_the_bounds_that_they_check(ranks):
    assert clean(play(ranks, "language.blocks", (0, 1)))[0] == (True, 13)
    assert play(ranks, "language.blocks", (1,)).kinds == {"out-of-bounds"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_libdevice_agrees_with_torch(ranks, dtype):
    assert clean(play(ranks, "language.library", dtype)) == [True] * 2


def test_integers_divide_towards_zero_and_loop_variables_are_tensors(ranks):
    low = [-11, -10, -1, 0, 1, 10, 11]
    assert clean(play(ranks, "language.integers"))[0] == [low, [(n - 3 << 33) + each for n, each in enumerate(low)]]


def test_masks_and_values_are_broadcast(ranks):
    rows = [[1, 2, 7, 4, 5, 7], [1, 2, 3, 0, 0, 0], [9, 1, 1, 9, 2, 2]]
    assert clean(play(ranks, "language.masks"))[0] == rows


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bitwise", torch.arange(4) & 2 | 4),
        ("a new axis", torch.arange(4)),
        ("a constexpr bound", torch.arange(2, 6)),
        ("an integer product", torch.arange(100, 104).view(2, 2).matrix_power(2)),
    ],
)
def test_integer_blocks_agree_with_torch(ranks, name, expected):
    assert clean(play(ranks, "language.evaluate", name))[0] == expected.flatten().tolist()


def test_a_kernel_sees_its_makers_variables_and_runs_after_its_hooks(ranks):
    assert [clean(play(ranks, "language.made_in_a_function", step))[0] for step in (3, 7)] == [112, 114]


def test_the_library_adds_floats_atomically(ranks):
    assert clean(play(ranks, "ascend.float_add")) == [1.5, 0]


def test_a_non_blocking_put_arrives_when_nothing_is_watched(ranks):
    assert [values for values, _ in clean(play(ranks, "ascend.send", "quiet", watched=False))] == [[2.0], [1.0]]


def test_a_program_may_make_and_end_an_hccl_group_of_its_own(ranks):
    assert clean(play(ranks, "launcher.own_group")) == [(2, False)] * 2


def test_the_seed_picks_an_autotuned_configuration_for_all_ranks(ranks):
    assert [clean(play(ranks, "language.tuned", seed=seed)) for seed in range(2)] == [[2, 2], [4, 4]]
    assert clean(play(ranks, "language.tuned", torch.float16)) == [4, 4]


@pytest.mark.parametrize(
    ("module", "how", "kind", "words"),
    [
        ("ascend", "private", ValueError, "private is not in symmetric memory"),
        ("ascend", "no such rank", ValueError, "there is no rank 2"),
        ("ascend", "twice remote", ValueError, "give the local symmetric address"),
        ("ascend", "float signal", TypeError, "32- or 64-bit integers"),
        ("ascend", "two types", TypeError, "two pointers of one type"),
        ("ascend", "sig_op", ValueError, "sig_op must be one of set, add"),
        ("ascend", "team", UsageError, "`shmem.barrier(3)`: a team other than the world is not supported"),
        ("ascend", "unknown call", UsageError, "putmem_nbi_relay is not supported"),
        ("ascend", "assembly", UsageError, "inline assembly is not supported"),
        ("ascend", "a block of ranks", TypeError, "a scalar integer is needed"),
        ("ascend", "a block of pointers", TypeError, "a scalar pointer is needed"),
        ("ascend", "quiet for no peer", ValueError, "UDMA or ROCE and a pe"),
        ("language", "an empty range", ValueError, "0 <= start < end, not 4 and 4"),
        ("language", "an empty block", TypeError, "positive constexpr integers, not [0]"),
        ("language", "a float length", TypeError, "positive constexpr integers, not [2.0]"),
        ("language", "a huge block", ValueError, "[2048, 1024] has more than 1048576 elements"),
        ("language", "integers to libdevice", TypeError, "tanh takes 1 floating-point"),
        ("language", "a mask for a block pointer", ValueError, "takes boundary_check, and no mask"),
        ("language", "a bound too many", ValueError, "the block has 1 dimensions"),
        ("language", "an order too long", ValueError, "order must permute it"),
        ("language", "bounds for a load", ValueError, "for block pointers; use a mask"),
        ("language", "bounds for a store", ValueError, "for block pointers; use a mask"),
        ("language", "a launch in a launch", UsageError, "integers_kernel is launched from inside a kernel"),
        ("language", "a grid of four", ValueError, "one to three lengths"),
        ("language", "another device", UsageError, "the argument out is on meta"),
        ("launcher", "no cores", UsageError, "HP_VERIFY_AI_CORES must be a whole number from 1 to 64"),
        ("launcher", "an event too early", RuntimeError, "must be recorded first"),
        ("launcher", "a stream", UsageError, "torch.npu.Stream is not supported"),
        ("launcher", "a vendor operator", UsageError, "torch_npu.npu_rms_norm is not supported"),
        ("launcher", "a launcher call", UsageError, "shmem.aclshmem_malloc is not supported"),
        ("launcher", "a module", UsageError, "triton_dist.layers.build is not supported"),
        ("launcher", "the driver", UsageError, "load_binary is not supported"),
        ("launcher", "Ascend's language", UsageError, "sync_block_all is not supported"),
        ("launcher", "a misspelling", AttributeError, "has no attribute 'lode'"),
        ("launcher", "another world", UsageError, "of 7, but this is rank 0 of 2"),
        ("launcher", "another place", UsageError, "has that place in no process group"),
        ("launcher", "too large", ValueError, "40 GB"),
        ("launcher", "twice", RuntimeError, "called twice"),
        ("launcher", "outside a kernel", UsageError, "belongs inside a @triton.jit kernel"),
    ],
)
def test_a_call_that_is_wrong_or_not_emulated_is_an_error(ranks, module, how, kind, words):
    error = play(ranks, f"{module}.misuse", how, watched=False).results[0]
    assert isinstance(error, kind) and words in str(error)


def test_stand_ins_exist_only_in_ranks_and_yield_to_real_packages(triton_server, write):
    real = write("REAL = True", "shmem.py")

    def body():
        sys.path.append(str(real.parent))
        sanitizer.install(0)
        return importlib.import_module("shmem").REAL, importlib.util.find_spec("triton_dist").origin

    with ProcessRanks(triton_server, 1) as ranks:
        assert ranks.run(body) == [(True, "emulated")]
    assert importlib.util.find_spec("triton_dist") is None


def test_a_python_without_memfd_create_runs_kernels_too(triton_server):
    """conda's are built so."""
    with ProcessRanks(triton_server, 2) as ranks:
        ranks.run(lambda: vars(os).pop("memfd_create", None) is None)
        assert clean(play(ranks, "ascend.lanes"))[0] == [[1, 0, 1, 0], [2, 2, 2, 2]]


def test_another_version_of_triton_is_refused(triton_server):
    def body():
        sys.modules["triton"].__version__ = "3.2.0"
        with pytest.raises(UsageError, match=r"to 3\.9.* 3\.2\.0 is installed; run `hp-verify doctor"):
            sanitizer.install(0)

    with ProcessRanks(triton_server, 1) as ranks:
        ranks.run(body)


@pytest.mark.parametrize(
    "command",
    [
        "precision all_gather_matmul --backend triton --num-cards 2",
        "bench examples/triton_racy_all_gather.py --num-cards 2 --correctness-only",
    ],
)
def test_without_triton_a_command_says_how_to_install_it(job, tmp_path, command):
    packages = tmp_path / "packages"
    packages.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("triton"):
            (packages / package.name).symlink_to(package)
    (packages / "sitecustomize.py").unlink(missing_ok=True)
    (packages / "sitecustomize.py").write_text(
        f"import sys; sys.path[:] = [each for each in sys.path if each != {sysconfig.get_path('purelib')!r}]"
    )
    done = subprocess.run(
        [sys.executable, "-m", "hyper_parallel.verify", *command.split()],
        env={**job.env, "PYTHONPATH": str(packages)}, cwd=ROOT, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 2, done.stdout + done.stderr
    how = "pip install 'hyper-parallel-verify[triton]'" if "--backend" in command else "doctor --install-triton"
    assert how in done.stderr and "Traceback" not in done.stderr
