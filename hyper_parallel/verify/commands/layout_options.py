"""The options of layout replay, checked. Every host's job uses them, so nothing here loads our own layer."""

from collections.abc import Sequence
from typing import Any

from ..checks.layouts import DEFAULT_MESHES, LayoutOptions
from ..numerics.geometry import Mesh
from ..results.errors import UsageError

_MAX_EFFORT = 1000


def layout_options(
    meshes: Sequence[str | Sequence[int]], effort: float | None, jobs: int, **rest: Any
) -> LayoutOptions:
    if effort is not None and not 0 < effort <= _MAX_EFFORT:
        raise UsageError(f"the effort must be above 0 and at most {_MAX_EFFORT}, not {effort}")
    chosen = [Mesh.parse(mesh) if isinstance(mesh, str) else Mesh.of(tuple(mesh)) for mesh in meshes]
    return LayoutOptions(list(dict.fromkeys(chosen)) or DEFAULT_MESHES, effort, jobs=jobs, **rest)
