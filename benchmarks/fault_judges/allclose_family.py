"""The usual test of a kernel with a bias, a norm, scales or experts, on one of its ranks.

Routings, quantised operands and goldens are the verifier's, since a user has those from the model. The test makes one
call on random values at each of two shapes, with every option that the kernel takes, and one backward.
"""

from collections.abc import Callable
from inspect import signature
from itertools import product
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.verify.checks.kernels.family.calls import SHARED, Call
from hyper_parallel.verify.checks.kernels.family.cases import Case
from hyper_parallel.verify.checks.kernels.family.draws import Draw
from hyper_parallel.verify.checks.kernels.family.formats import Scheme
from hyper_parallel.verify.checks.kernels.family.judge import _in_order_of
from hyper_parallel.verify.checks.kernels.family.on_rank import _experts
from hyper_parallel.verify.specs.family import FamilySpec

from .closeness import GRADIENT_SLACK, assert_near, under_test

_SHAPES = [(32, 256, 64), (19, 100, 75)]


def test_kernel(spec: FamilySpec, file: dict[str, Any], dtypes: list[torch.dtype]) -> None:
    kernel, generator = file["custom_op"], torch.Generator().manual_seed(0)  # every rank draws all ranks' inputs
    options = tuple(name for name in ("bias", "epsilon") if name in signature(kernel).parameters)
    schemes = [Scheme(*each) for each in product(file["FORMATS"], file["SCALES"])] if spec.quantised else [None]
    has_backward = file.get("BACKWARD", not spec.quantised and spec.name != "MoeDispatch")
    for dtype, sizes, scheme, name in product(dtypes, _SHAPES, schemes, ["forward", "backward"][: 1 + has_backward]):
        case = Case(name, (), sizes, scheme, keywords=options)
        draw = Draw(spec, case, dist.get_world_size(), dtype, generator, bare=False, positive=False)
        _test_call(kernel, draw.with_gradients(exact=False) if name == "backward" else draw.call(exact=False), dtype)


def _test_call(kernel: Callable[..., Any], call: Call, dtype: torch.dtype) -> None:
    rank, spec = dist.get_rank(), call.spec
    arguments, goldens = dict(call.given[rank]), call.goldens[rank]
    gradients = call.gradients() if call.seeds else {}
    leaves = {name: arguments[name].requires_grad_() for name in gradients}
    if "experts" in arguments:
        arguments["experts"] = _experts(arguments["experts"])
    operands = [arguments.pop(name) for name in spec.operands]
    with under_test():
        result = kernel(*operands, group=dist.group.WORLD, **arguments)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if spec.name == "MoeDispatch":  # the order of an expert's rows is free
            outputs[0] = _in_order_of(outputs[0].double(), *goldens)
        for output, golden in zip(outputs, goldens):
            assert_near(output, golden, dtype if output.is_floating_point() else output.dtype)
        if call.seeds:
            sum((output * seed).sum() for output, seed in zip(outputs, call.seeds[rank])).backward()
        for name, leaf in leaves.items():
            gradient, golden = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, gradients[name][rank]
            if name in SHARED and not spec.replicated:  # only the sum over its copies is defined
                dist.all_reduce(gradient)
                golden = sum(gradients[name])
            assert_near(gradient, golden, dtype, GRADIENT_SLACK)
