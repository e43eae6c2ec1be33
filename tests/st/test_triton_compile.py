"""The kernels compile for real GPUs, through the launcher's own arguments. The binaries are not run."""

import os
import re
from types import SimpleNamespace

import pytest
import torch

from hyper_parallel.mc2.triton_backend import launch, tiles, workspace
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks

# The target, and its bytes of shared memory.
TARGETS = {
    "sm_80": (("cuda", 80, 32), 163 << 10),
    "sm_90": (("cuda", 90, 32), 227 << 10),
    "gfx942": (("hip", "gfx942", 64), 64 << 10),
}
GROUP = SimpleNamespace(rank=lambda: 1, size=lambda: 2)


def matrix(rows, columns, dtype=torch.bfloat16):
    return torch.empty(rows, columns, dtype=dtype)


CALLS = {
    "all_gather_matmul": lambda: launch.all_gather_matmul(matrix(256, 256), matrix(256, 256), GROUP),
    "matmul_reduce_scatter": lambda: launch.matmul_reduce_scatter(
        matrix(64, 256, torch.float16), matrix(32, 256, torch.float16).t(), GROUP, matrix(64, 32, torch.float16)
    ),
    # Triton makes constants of sizes of 1.
    "matmul_all_reduce": lambda: launch.matmul_all_reduce(
        matrix(1, 48, torch.float32), matrix(48, 17, torch.float32), GROUP
    ),
    "reverse_all_to_all": lambda: launch.all_to_all((matrix(32, 16).view(32, 1, 16),), GROUP, 0),
    "qkv_all_to_all": lambda: launch.all_to_all((matrix(32, 256).view(32, 2, 128),) * 3, GROUP, 1),
}


def compile_call(name, target, cache):
    os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache)
    import triton
    from triton.backends.compiler import GPUTarget

    from hyper_parallel.mc2.triton_backend import kernels

    driver = {"get_current_device": lambda: target, "get_current_stream": lambda device: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget(*target), **driver))
    run, lease, compiled = triton.JITFunction.run, workspace.lease, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", lambda *a, warmup, **k: compiled.append(run(*a, warmup=True, **k)))
        patch.setattr(launch, "_kernels", lambda *_: kernels)
        patch.setattr(tiles, "choose", lambda device, dtype, m, k, n: tiles.compiled(dtype, m, n))
        patch.setattr(workspace, "lease", lambda group, *rest: lease(None, *rest))
        CALLS[name]()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="TRITON_INTERPRET must be 1"):
        patch.setattr(launch, "_interpreter_is_corrected", lambda: True)
        launch._kernels(torch.device("cpu"), None)
    (kernel,) = compiled
    assert kernel.asm["cubin" if target[0] == "cuda" else "hsaco"].startswith(b"\x7fELF")
    return (
        kernel.asm["ptx" if target[0] == "cuda" else "amdgcn"],
        kernel.asm["llir"],
        kernel.asm["ttir"],
        kernel.metadata.shared,
    )


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with ForkServer() as server, ProcessRanks(server, 1) as ranks:  # the shared one may hold Triton as an interpreter
        yield lambda name, target: ranks.run(compile_call, name, target, cache, timeout=250)[0]


def events(text, **patterns):
    """The order in which the patterns occur, as a string of their one-letter names."""
    found = re.finditer("|".join(f"(?P<{letter}>{pattern})" for letter, pattern in patterns.items()), text)
    return "".join(match.lastgroup for match in found)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_compiles_with_its_releases_and_acquires(compiler, name, target):
    target, shared_memory = TARGETS[target]
    assembly, llvm, _, shared = compiler(name, target)
    assert shared <= shared_memory
    assert "tf32" not in assembly and "xf32" not in assembly
    if target[0] == "cuda":
        order = events(
            assembly,
            R=r"atom\.global\.sys\.release\.exch",
            A=r"ld\.global\.sys\.acquire",
            b=r"bar\.sync",
            m=r"(?:st|ld)\.global\S* |cp\.async\.c",
        )
    else:
        assert "buffer_wbl2 sc0 sc1" in assembly and "buffer_inv sc0 sc1" in assembly
        order = events(
            llvm,
            R=r"atomicrmw xchg [^\n(]*\(1\)[^\n(]* release",  # with no syncscope(...), it is system-wide
            A=r"atomicrmw \w+ [^\n(]*\(1\)[^\n(]* acquire",
            b=r"call void @llvm\.amdgcn\.s\.barrier",
            m=r"(?:store|load) [^\n]*addrspace\(1\)|call [^\n]*buffer\.(?:load|store)",
        )
    # One thread does each atomic, and a barrier makes it count for all the others.
    assert 0 < order.count("R") == order.count("bR") and 0 < order.count("A") == order.count("Ab"), order


@pytest.mark.parametrize("name", CALLS)
def test_the_barriers_are_the_kernels_own(compiler, name):
    """Triton's first IR has only what the source says. Some versions add barriers later, and some do not."""
    order = events(
        compiler(name, TARGETS["sm_90"][0])[2],
        R=r"tt\.atomic_rmw \w+, release",
        A=r"tt\.atomic_rmw \w+, acquire",
        b=r"\b(?:gpu|ttg)\.barrier",
        m=r"tt\.(?:load|store) ",
    )
    assert 0 < order.count("R") == order.count("bR") and 0 < order.count("A") == order.count("Ab"), order
