"""A built-in operator, or a kernel file, as an operator file: beside the unfused baseline, and beside its two parts."""

from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...hosts.kernels import BACKENDS, built_in_kernel, has_kernel
from ...numerics.inputs import EXACT_LIMIT, identifying, selection, signed_integers
from ...ranks.world_sizes import NAME, undeclared, world_sizes
from ...results.errors import UsageError
from ...specs import find_spec
from ...specs.kernels import KERNEL_SPECS, KernelSpec, local_product
from ...standards.limits import find_format
from .declarations import OperatorCase, RuntimeContext

#: One rank's sizes. A dimension that is scattered is this long for each rank.
_SHAPES: dict[str, Sequence[Sequence[int]]] = {
    "mkn": [(32, 256, 64), (64, 512, 128), (128, 1024, 256)],
    "mn": [(16, 256), (128, 1024), (512, 2048)],
    "shd": [(16, 1, 128), (64, 2, 128), (256, 4, 128)],
}


def as_operator_file(
    target: Path | str, exports: dict[str, Any], backend: str | None, shapes: Sequence[Sequence[int]], dtype: str | None
) -> dict[str, Any]:
    spec = find_spec(str(exports.get("IMPLEMENTS", target)), KERNEL_SPECS)
    if spec is None:
        names = ", ".join(each.name for each in KERNEL_SPECS)
        raise UsageError(f"{exports.get('IMPLEMENTS', target)!r} is neither a file nor one of {names}")
    kernel = exports.get("custom_op") if isinstance(target, Path) else _built_in(spec, backend or BACKENDS[0])
    if not callable(kernel):
        raise UsageError(f"{target}: a kernel file needs custom_op({', '.join(spec.operands)}, *, group)")
    if NAME in exports and dist.get_world_size() not in (declared := world_sizes(exports[NAME])):
        raise undeclared(target, declared, [dist.get_world_size()])
    name = find_format(dtype or "bf16")
    if name not in ("float16", "bfloat16", "float32"):
        raise UsageError(f"the dtype must be one of fp16, bf16, fp32, not {dtype!r}")
    kind, group = getattr(torch, name), dist.group.WORLD
    assert group is not None

    def results(outputs: Any) -> Any:
        return list(outputs[: spec.results]) if isinstance(outputs, tuple | list) else [outputs]

    return {
        "OPERATOR_NAME": spec.name,
        "DTYPE": kind,
        "BACKWARD": False,  # `precision` checks a kernel's gradients, against its spec
        "COLLECTIVE": spec.collective.name,
        "PARTS": _parts(spec, group) if spec.matmul else None,
        "make_cases": partial(_cases, spec, shapes or exports.get("SHAPES") or (), kind),
        "input_factory": partial(_inputs, spec, kind),
        "golden": lambda *inputs: results(spec.unfused(*inputs, group=group)),
        "custom_op": lambda *inputs: results(kernel(*inputs, group=group)),
    }


def _built_in(spec: KernelSpec, backend: str) -> Any:
    if backend not in BACKENDS or not has_kernel(spec.name, backend):
        raise UsageError(f"{spec.name} has no kernel in the back end {backend!r}")
    try:
        return built_in_kernel(spec.name, backend)
    except ImportError as error:
        raise UsageError(str(error)) from error


def _cases(
    spec: KernelSpec, shapes: Sequence[Sequence[int]], dtype: torch.dtype, runtime: RuntimeContext
) -> list[OperatorCase]:
    ranks, cases = runtime.world_size, []
    for shape in shapes or _SHAPES["".join(spec.dims)]:
        if len(shape) != len(spec.dims):
            raise UsageError(
                f"a shape of {spec.name} is {'x'.join(map(str.upper, spec.dims))}, not {'x'.join(map(str, shape))}"
            )
        sizes = dict(zip(spec.dims, shape))
        if spec.scattered and not shapes:
            sizes[spec.scattered] *= ranks
        if spec.scattered and sizes[spec.scattered] % ranks:
            raise UsageError(f"{spec.scattered} is {sizes[spec.scattered]}, which does not divide among {ranks} ranks")
        local = spec.shapes(sizes)
        sent = sizes["m"] * sizes["n"] if spec.matmul == "before" else prod(local[0]) * spec.results
        # nccl-tests counts a gather by what it delivers.
        gathers = ranks if spec.collective.name == "all_gather" else 1
        flops = 2 * prod(sizes.values()) * gathers if spec.matmul else None
        labels = {dim.upper(): size for dim, size in sizes.items()}
        cases.append(OperatorCase(local, labels, sent * gathers * dtype.itemsize, flops))
    return cases


def _inputs(spec: KernelSpec, dtype: torch.dtype, case: OperatorCase, runtime: RuntimeContext) -> tuple[Tensor, ...]:
    """Integers whose sums are exact, so that any order of adding meets the fixed tolerance."""
    generator, summed = torch.default_generator, runtime.world_size if spec.reduces else 1
    if spec.matmul:
        k, n = case.input_shapes[1]
        steps = min(EXACT_LIMIT // (2 * summed), k)
        used = sum(selection(k, n, start * (k // steps)) for start in range(steps))
        tensors = [signed_integers(case.input_shapes[0], 2, generator), signed_integers((k, n), 1, generator) * used]
    else:
        tensors = [next(identifying(shape, summed, generator)) for shape in case.input_shapes]
    return tuple(tensor.to(runtime.device, dtype) for tensor in tensors)


def _parts(spec: KernelSpec, group: Any) -> dict[str, Any]:
    """Each works on a tensor of the size that the other would hand it, which is made once for each shape."""
    between: dict[tuple[int, ...], Tensor] = {}

    def stand_in(x1: Tensor, *shape: int) -> Tensor:
        if shape not in between:
            between.clear()
            between[shape] = x1.new_ones(shape)
        return between[shape]

    if spec.matmul == "after":
        return {
            "communication": lambda x1, x2: spec.collective.run(x1, group),
            "computation": lambda x1, x2: local_product(stand_in(x1, len(x1) * group.size(), len(x2)), x2),
        }
    return {
        "communication": lambda x1, x2: spec.collective.run(stand_in(x1, len(x1), x2.shape[1]), group),
        "computation": local_product,
    }
