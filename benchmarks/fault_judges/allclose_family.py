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

from hyper_parallel.verify.checks.kernels.calls import Call
from hyper_parallel.verify.checks.kernels.draws import Draw
from hyper_parallel.verify.checks.kernels.formats import Scheme
from hyper_parallel.verify.checks.kernels.judge import in_order_of
from hyper_parallel.verify.checks.kernels.on_rank import with_experts
from hyper_parallel.verify.checks.kernels.plan import traits_of
from hyper_parallel.verify.numerics.values import Values
from hyper_parallel.verify.specs import OpSpec
from hyper_parallel.verify.specs.fusion import Result

from .closeness import GRADIENT_SLACK, assert_near, under_test

_SHAPES = [(32, 256, 64), (19, 100, 75)]


def test_kernel(spec: OpSpec, file: dict[str, Any], dtypes: list[torch.dtype]) -> None:
    fusion, ranks, values = spec.fusion, dist.get_world_size(), Values(0)  # every rank draws all ranks' inputs
    options = tuple(name for name in ("bias", "epsilon") if name in signature(file["custom_op"]).parameters)
    schemes = [Scheme(*each) for each in product(file["FORMATS"], file["SCALES"])] if fusion.quantised else [None]
    has_backward = file.get("BACKWARD", "gradients" in traits_of(spec))
    for dtype, lengths, scheme, backward in product(dtypes, _SHAPES, schemes, range(1 + has_backward)):
        sizes = {dim: length * (ranks if dim == fusion.scattered else 1) for dim, length in zip("mkn", lengths)}
        sizes |= {"b": 2} if fusion.always_batched else {}
        draw = Draw(spec, sizes, ranks, dtype, values, scheme=scheme, keywords=options)
        call = draw.with_backward(draw.signed()) if backward else draw.signed()
        _test_call(with_experts(file["custom_op"], fusion), call, dtype)


def _test_call(kernel: Callable[..., Any], call: Call, dtype: torch.dtype) -> None:
    rank, fusion = dist.get_rank(), call.fusion
    arguments, goldens = call.inputs(rank), call.goldens[rank]
    gradients = call.gradients if call.grad_outputs else {}
    leaves = {name: arguments[name].requires_grad_() for name in gradients}
    operands = [arguments.pop(name) for name in fusion.positional]
    with under_test():
        result = kernel(*operands, group=dist.group.WORLD, **arguments)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if Result.EXPERT_ROWS in fusion.results:  # the order of an expert's rows is free
            outputs[0] = in_order_of(outputs[0].double(), *goldens)
        for output, golden in zip(outputs, goldens):
            assert_near(output, golden, dtype if output.is_floating_point() else output.dtype)
        if call.grad_outputs:
            sum((output * own.to(dtype)).sum() for output, own in zip(outputs, call.grad_outputs[rank])).backward()
        for name, leaf in leaves.items():
            gradient, golden = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, gradients[name][rank]
            if not call.counts_once and any(each.shared for each in fusion.operands if each.name == name):
                dist.all_reduce(gradient)  # only the sum over its copies is defined
                golden = sum(gradients[name])
            assert_near(gradient, golden, dtype, GRADIENT_SLACK)
