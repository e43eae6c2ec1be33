"""How a finding's standalone script speaks to a checkout."""

from collections.abc import Callable
from inspect import getsource
from typing import Any

from ...numerics.geometry import Layout, Mesh, Shape
from ...specs import OpSpec, moves
from ..host import Dialect, Rule
from . import calls
from .errors import REFUSALS
from .tree import PACKAGE, Tree

_IMPORTS = """
# The checkout: this script's argument, if it has one.
sys.path.insert(0, sys.argv[1] if len(sys.argv) > 1 else {root!r})
sys.dont_write_bytecode = True
os.environ["HYPER_PARALLEL_PLATFORM"] = "torch"

import traceback

import hyper_parallel.core.shard._op_dispatch
from hyper_parallel import DTensor, init_device_mesh
from {placements} import {names}
"""

# An error from wrapping the result, or from gathering it, is about what the rule claimed, and no refusal.
_REFUSAL = (
    f"isinstance(error, ({', '.join(kind.__name__ for kind in REFUSALS)})) "
    "and not {'from_local', 'compare'} & {frame.name for frame in traceback.extract_tb(error.__traceback__)}"
)


def placements_of(layout: Layout, mesh: Mesh) -> list[tuple[str, tuple[Any, ...]]]:
    """For each mesh axis, the name of a placement class and its arguments."""
    found: list[tuple[str, tuple[Any, ...]]] = []
    for axis in range(mesh.ndim):
        role = layout.role(axis)
        if isinstance(role, int):
            stride = layout.split_factor(axis, mesh)
            found.append(("StridedShard", (role, stride)) if stride > 1 else ("Shard", (role,)))
        else:
            found.append(("Replicate", ()) if role is None else ("Partial", (role,)))
    return found


def dialect_of(tree: Tree, spec: OpSpec, rule: Rule, has_strided_shards: bool) -> Dialect:
    helpers, call = _call(tree, spec)
    setup = ""
    if rule.make is not None:
        helpers += [calls.install, calls.load_rule]
        setup = f"load_rule{str(rule.source and rule.source.resolve()), rule.label.rpartition(':')[2], spec.name}"
    names = "Partial, Replicate, Shard" + ", StridedShard" * has_strided_shards
    imports = _IMPORTS.format(root=str(tree.root), placements=tree.module("placement_types"), names=names)
    if spec.name == moves.DISTRIBUTE.name:
        imports += f"from {tree.module('dtensor')} import distribute_tensor\n"
    if helpers:
        imports += "from typing import Any, Callable\n" + "".join(f"\n\n{getsource(helper)}" for helper in helpers)
    return Dialect(
        f"{PACKAGE} {tree.commit}".strip(),
        imports,
        lambda mesh: f"init_device_mesh('cpu', {mesh.shape}, mesh_dim_names={mesh.names})",
        _wrapped,
        setup=setup,
        call=call,
        refusal=_REFUSAL,
        redistribute=lambda tensor, layout, mesh: f"{tensor}.redistribute(mesh, {_written(layout, mesh)})",
        distribute_tensor=lambda whole, layout, mesh: f"distribute_tensor({whole}, mesh, {_written(layout, mesh)})",
    )


def _call(tree: Tree, spec: OpSpec) -> tuple[list[Callable[..., Any]], str | None]:
    """The functions that the script must define, and its expression for the distributed call."""
    if spec.call is not None or spec.family == moves.FAMILY:
        return [], None
    kernel = calls.FUSED_KERNELS.get(spec.name)
    if kernel is None:
        return [calls.named], f"named({spec.name!r}, golden)"
    if tree.generation == "own":
        return [], f"__import__('hyper_parallel.mc2').mc2.{kernel.__name__}"
    return [calls.named, calls.fused, kernel], f"fused(named({spec.name!r}, {kernel.__name__}), mesh)"


def is_uneven(layout: Layout, mesh: Mesh, shape: Shape) -> bool:
    return any(size % mesh.ranks_along(axes) for size, axes in zip(shape, layout.dims))


def _wrapped(piece: str, layout: Layout, mesh: Mesh, shape: Shape) -> str:
    stated = f", shape={shape}" * is_uneven(layout, mesh, shape)
    return f"DTensor.from_local({piece}, mesh, {_written(layout, mesh)}{stated})"


def _written(layout: Layout, mesh: Mesh) -> str:
    return f"[{', '.join(name + '(' + ', '.join(map(repr, own)) + ')' for name, own in placements_of(layout, mesh))}]"
