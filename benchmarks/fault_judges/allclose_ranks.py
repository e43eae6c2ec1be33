"""The usual test of a kernel or an operator file, on 4 real ranks.

A kernel gets whole tiles and odd sizes, twice each, in every dtype that it takes. Triton runs in its interpreter with
nothing watching, so a race fails only if it happens to spoil a result.
"""

import atexit
import copy
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hyper_parallel.shmem import SymmetricHeap
from hyper_parallel.verify import RankFailure, sanitizer
from hyper_parallel.verify.checks.kernels.declared import DTYPES, read_declarations
from hyper_parallel.verify.files.sources import run_as_module
from hyper_parallel.verify.hosts import mindspore_files
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks
from hyper_parallel.verify.ranks.card_shapes import accept_card_shapes
from hyper_parallel.verify.specs import OpSpec, find_spec, kernel_specs
from operator_api import InputBundle, PrepareContext, RuntimeContext
from tests.corpus.case import Form

from . import allclose_family
from .closeness import GRADIENT_SLACK, TestFailed, assert_near, under_test

RANKS = 4
_SHAPES = {"mkn": [(64, 256, 128), (37, 100, 75)], "shd": [(16, 4, 64), (7, 3, 20)]}
_PRELOADED = {Form.TRITON: [f"{sanitizer.__name__}:preload"], Form.MINDSPORE: [f"{mindspore_files.__name__}:preload"]}
#: Every rank draws all ranks' inputs.
_random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
_loaded: list[Callable[[], None]] = []


@cache
def _server() -> ForkServer:
    """Not the verifier's, which must not gain from what is imported here."""
    server = ForkServer()
    atexit.register(server.close)
    server.preload(__name__, "torch.distributed.tensor")  # assert_close imports it
    return server


def failure(path: Path, form: Form, timeout: float) -> str | None:
    server = _server()
    server.preload(*_PRELOADED.get(form, ()))
    with ProcessRanks(server, RANKS) as ranks:
        ranks.run(_load, path, form)
        try:
            ranks.run(_run, timeout=timeout)
        except RankFailure as failed:
            if failed.raised and TestFailed.__name__ not in failed.summary:
                raise
            return failed.summary
    return None


def _load(path: Path, form: Form) -> None:
    sanitizer.install(0, path)  # the interpreter, and the stand-ins for Ascend's libraries
    accept_card_shapes()
    adapt = mindspore_files.adapter_for(path)
    file = vars(run_as_module(path))
    if form in (Form.OPERATOR, Form.TRITON):
        _loaded.append(partial(_test_operator, file))
    elif form is Form.FAMILY:
        dtypes = [DTYPES[name] for name in file.get("DTYPES", DTYPES)]
        _loaded.append(
            partial(allclose_family.test_kernel, find_spec(file["IMPLEMENTS"], kernel_specs()), file, dtypes)
        )
    else:
        _loaded.append(partial(_test_kernel, file, path, adapt(file["custom_op"], None)))


def _run() -> None:
    _loaded.pop()()


def _test_kernel(file: dict[str, Any], path: Path, kernel: Callable[..., Any]) -> None:
    spec = find_spec(file["IMPLEMENTS"], kernel_specs())
    fusion = spec.fusion
    declared = read_declarations(file, spec, path)
    backward = "def backward(" in path.read_text()
    for name, lengths, _ in product(declared.dtypes, _SHAPES[fusion.sizes], range(2)):
        sizes = {}
        for dim, length in zip(fusion.sizes, lengths):
            step = declared.multiple_of.get(dim, 1)
            sizes[dim] = -(-length // step) * step * (RANKS if dim == fusion.scattered else 1)
        shapes = [each.shape(sizes) for each in fusion.operands if not each.optional]
        inputs = [[_random(shape).to(DTYPES[name]) for shape in shapes] for _ in range(RANKS)]
        _test_call(spec, kernel, inputs, backward)


@torch.enable_grad()
def _test_call(spec: OpSpec, kernel: Callable[..., Any], inputs: list[list[Tensor]], backward: bool) -> None:
    rank, dtype = dist.get_rank(), inputs[0][0].dtype
    wide = [tuple(each.float().clone().requires_grad_() for each in own) for own in inputs]
    goldens = spec.fusion.golden([dict(zip(spec.operands, own)) for own in wide])
    seeds = [_random(own[0].shape).to(dtype) for own in goldens]
    sum((own[0] * seed).sum() for own, seed in zip(goldens, seeds)).backward()
    leaves = [each.requires_grad_(backward) for each in inputs[rank]]
    with under_test():
        result = kernel(*leaves, group=dist.group.WORLD)
        outputs = [result] if isinstance(result, Tensor) else [result[0], *(own for own in result[1:] if own.numel())]
        for output, golden in zip(outputs, goldens[rank]):
            assert output.dtype == dtype, f"the result is {output.dtype}"
            assert_near(output, golden, dtype)
        if backward:
            (outputs[0] * seeds[rank]).sum().backward()
            for leaf, reference in zip(leaves, wide[rank]):
                assert_near(leaf.grad, reference.grad, dtype, GRADIENT_SLACK)


class _PlainMemory:
    def __init__(self, dtype: torch.dtype, heap: SymmetricHeap | None) -> None:
        self._dtype, self._heap = dtype, heap

    def empty(self, shape: Any, dtype: torch.dtype | None, symmetric: bool) -> Tensor:
        return (self._heap.empty if symmetric else torch.empty)(shape, dtype=dtype or self._dtype)


def _test_operator(file: dict[str, Any]) -> None:
    """A plan with a heap is launched five times, on new values each time."""
    rank, dtype = dist.get_rank(), file.get("DTYPE", torch.bfloat16)
    runtime = RuntimeContext(rank, RANKS, rank, torch.device("cpu"), torch, dist)
    heap = SymmetricHeap(file["SHMEM"].local_mem_size) if "SHMEM" in file else None
    torch.manual_seed(rank)
    for case in file["make_cases"](runtime):
        draws = [[(torch.randn(shape) * 4).to(dtype) for shape in case.input_shapes] for _ in range(5 if heap else 1)]
        goldens = [copy.deepcopy(file["golden"](*copy.deepcopy(own))) for own in draws]
        inputs, plan = copy.deepcopy(draws[0]), None
        if "build_plan" in file:
            plan = file["build_plan"](PrepareContext(case, InputBundle(inputs), runtime, _PlainMemory(dtype, heap)))
            if plan.before_custom:
                plan.before_custom()
        dist.barrier()
        for draw, golden in zip(draws, goldens):
            for tensor, values in zip(inputs, draw):
                tensor.copy_(values)
            with under_test():
                result = (plan.launch(), plan.outputs)[1] if plan else file["custom_op"](*inputs)
                for actual, expected in zip(tree_leaves(result), tree_leaves(golden), strict=True):
                    if isinstance(expected, Tensor):
                        assert_near(actual, expected, expected.dtype)
        dist.barrier()
