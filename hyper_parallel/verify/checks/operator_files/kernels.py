"""A built-in operator, or a kernel file, as an operator file: beside the unfused baseline, and beside its two parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...hosts.kernels import BACKENDS, has_kernel
from ...numerics.products import selection
from ...numerics.values import EXACT_LIMIT, Values
from ...ranks.world_sizes import undeclared
from ...results.errors import UsageError
from ...specs import Fusion, OpSpec, find_spec, kernel_specs
from ...specs.collectives import Tensors
from ...specs.fusion import Result, Role
from ..kernels.calls import fusion_of
from ..kernels.declared import DTYPES, Declared, dtype_name, read_declarations
from ..kernels.draws import Draw
from ..kernels.formats import Scheme
from ..kernels.on_rank import load_built_in, with_experts
from .declarations import InputBundle, OperatorCase, RuntimeContext

#: One rank's sizes. A dimension that is scattered is this long for each rank.
_SHAPES: dict[str, Sequence[Sequence[int]]] = {
    "mkn": [(32, 256, 64), (64, 512, 128), (128, 1024, 256)],
    "mn": [(16, 256), (128, 1024), (512, 2048)],
    "shd": [(16, 1, 128), (64, 2, 128), (256, 4, 128)],
}


def as_operator_file(
    target: Path | str, exports: dict[str, Any], backend: str | None, shapes: Sequence[Sequence[int]], dtype: str | None
) -> dict[str, Any]:
    name, group = str(exports.get("IMPLEMENTS", target)), dist.group.WORLD
    assert group is not None
    if (spec := find_spec(name, kernel_specs())) is None:
        raise UsageError(f"{name!r} is neither a file nor one of {', '.join(each.name for each in kernel_specs())}")
    fusion, kind, declared = fusion_of(spec), DTYPES[dtype_name(dtype or "bf16")], Declared()
    if isinstance(target, Path):  # SHAPES may be larger here than `precision` takes
        declared = read_declarations({key: own for key, own in exports.items() if key != "SHAPES"}, spec, target)
        if not declared.takes(group.size()):
            raise undeclared(target, declared.world_sizes, [group.size()])
    kernel = with_experts(exports.get("custom_op") or _built_in(spec, backend or BACKENDS[0]), fusion)
    scheme = Scheme(declared.formats[0], declared.scales[0]) if fusion.quantised else None
    are_blocks = not shapes and not (fusion.basic and "SHAPES" in exports)
    shapes = shapes or exports.get("SHAPES") or _SHAPES[fusion.sizes]

    def draw(sizes: Mapping[str, int]) -> Draw:  # every rank draws the same routing
        batch = {"b": 2} if fusion.always_batched else {}
        return Draw(spec, {**sizes, **batch}, group.size(), kind, Values(*sizes.values()), scheme=scheme)

    def golden(*operands: Any, **options: Any) -> Any:
        return _compared(fusion, fusion.unfused(dict(zip(fusion.positional, operands), **options), group))

    return {
        "OPERATOR_NAME": spec.name,
        "DTYPE": kind,
        "BACKWARD": False,  # `precision` checks a kernel's gradients, against its spec
        "COLLECTIVE": fusion.collective.removesuffix("_v"),
        "PARTS": _parts(fusion, group) if fusion.computes else None,
        "make_cases": lambda runtime: [_case(draw(_sizes(spec, own, are_blocks, group.size()))) for own in shapes],
        "input_factory": lambda case, runtime: _inputs(
            draw({dim: case.labels[dim.upper()] for dim in fusion.sizes}), runtime
        ),
        "golden": golden,
        "custom_op": lambda *operands, **options: _compared(fusion, kernel(*operands, group=group, **options)),
    }


def _built_in(spec: OpSpec, backend: str) -> Callable[..., Any]:
    if backend not in BACKENDS or not has_kernel(spec.name, backend):
        raise UsageError(f"{spec.name} has no kernel in the back end {backend!r}")
    return load_built_in(spec.name, backend)


def _sizes(spec: OpSpec, shape: Sequence[int], is_a_block: bool, ranks: int) -> dict[str, int]:
    fusion = fusion_of(spec)
    if len(shape) != len(fusion.sizes):
        raise UsageError(f"a shape of {spec.name} is {'x'.join(fusion.sizes.upper())}, not {'x'.join(map(str, shape))}")
    sizes = dict(zip(fusion.sizes, shape))
    if dim := fusion.scattered:
        sizes[dim] *= ranks if is_a_block else 1
        if sizes[dim] % ranks:
            raise UsageError(f"{dim} is {sizes[dim]}, which does not divide among {ranks} ranks")
    return sizes


def _case(draw: Draw) -> OperatorCase:
    fusion, sizes = draw.fusion, draw.sizes
    shapes = {name: stack[1:] for name, stack in draw.shapes([{"t": sizes.get("m", 0)}]).items()}
    elements = sum(prod(shapes[each.name]) for each in fusion.with_role(Role.INPUT))
    if fusion.multiplies_first:
        sent = elements // sizes["k"] * sizes["n"] * draw.dtype.itemsize
    else:
        copies = draw.top_k * (1 + fusion.computes) if fusion.routing and not fusion.weight else 1  # there, and back
        sent = elements * copies * (1 if draw.scheme and draw.scheme.scales != "weight-only" else draw.dtype.itemsize)
    gathers = draw.ranks if fusion.collective == "all_gather" else 1  # nccl-tests counts a gather by what it delivers
    flops = 2 * elements * sizes["n"] * gathers if fusion.weight else None
    return OperatorCase(list(shapes.values()), {dim.upper(): sizes[dim] for dim in fusion.sizes}, sent * gathers, flops)


def _inputs(draw: Draw, runtime: RuntimeContext) -> InputBundle:
    """Integers whose sums are exact, so that any order of adding meets the fixed tolerance. No golden is needed."""
    fusion, routed = draw.fusion, [draw.routed()[runtime.rank]]
    shapes, values = draw.shapes(routed), Values(int(torch.randint(1 << 62, ())))
    if fusion.weight:
        x1, x2 = fusion.positional[:2]
        k, n = shapes[x2][-2:]
        growth = 2 * (draw.ranks if fusion.exchange.sums else 1) * (4 if draw.scheme else 1)
        steps = min(max(EXACT_LIMIT // growth // (1 + len(fusion.results)), 1), k)
        used = sum(selection(k, n, start * (k // steps)) for start in range(steps))
        stacks = {x1: values.nonzero_integers(shapes[x1], 2), x2: values.nonzero_integers(shapes[x2], 1) * used}
    else:
        names = [each.name for each in fusion.with_role(Role.INPUT)]
        stacks = {name: next(values.identifying(shapes[name], draw.growth)) for name in names}
    own = draw.call("", routed, stacks).inputs(0)
    own = {name: each.to(runtime.device) if isinstance(each, Tensor) else each for name, each in own.items()}
    return InputBundle([own.pop(name) for name in fusion.positional], own)


def _compared(fusion: Fusion, outputs: Any) -> Any:
    if not isinstance(outputs, tuple | list):
        return [outputs]
    if Result.EXPERT_ROWS in fusion.results:
        return _Dispatched(*outputs[:2])
    return [output for output, role in zip(outputs, fusion.results) if role is not Result.MOVED_IF_WANTED]


class _Dispatched(Mapping[str, Tensor]):
    """The order of an expert's rows is free. They are sorted only when they are read, which is outside the timing."""

    def __init__(self, rows: Tensor, counts: Tensor) -> None:
        self._rows, self._counts = rows, counts

    def __getitem__(self, name: str) -> Tensor:
        rows, counts = self._rows.cpu(), self._counts.cpu().long()
        if name == "counts":
            return counts
        key = Values().uniform(rows.shape[1:])
        return torch.cat([own[(own.double() @ key).argsort()] for own in rows[: counts.sum()].split(counts.tolist())])

    def __iter__(self) -> Iterator[str]:
        return iter(("rows", "counts"))

    def __len__(self) -> int:
        return 2


def _parts(fusion: Fusion, group: Any) -> dict[str, Any]:
    """Each works on what the other handed it in one run of the baseline, which is made once for each case."""
    kept: dict[str, Any] = {}

    def part(communicates: bool, *operands: Any, **options: Any) -> None:
        own = dict(zip(fusion.positional, operands), **options)

        def recorded(sent: Sequence[Tensors]) -> list[Tensors]:
            kept["steps"].append((sent[0], fusion.exchange.run(sent[0], group)))
            return [kept["steps"][-1][1]]

        if kept.get("input") is not operands[0]:
            kept.update(input=operands[0], steps=[])
            fusion.unfused(own, group, recorded)
        steps = iter(kept["steps"])
        if communicates:
            for sent, _ in steps:
                fusion.exchange.run(sent, group)
        else:
            fusion.unfused(own, group, lambda _: [next(steps)[1]])

    return {"communication": partial(part, True), "computation": partial(part, False)}
