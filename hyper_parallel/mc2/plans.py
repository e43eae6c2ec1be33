"""One call that spreads a model over a mesh, by a plan of module names."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.dtensor import DTensor
from hyper_parallel.core.dtensor.placement_types import Replicate
from hyper_parallel.mc2.backends import check_name
from hyper_parallel.mc2.modules import Axis, ColumnParallelLinear, RowParallelLinear

Model = TypeVar("Model", bound=nn.Module)
#: A style's name, alone or with keyword arguments for its layer.
Style = str | tuple[str, Mapping[str, Any]]

_LAYERS = {"column": ColumnParallelLinear, "row": RowParallelLinear}
_BOUNDARIES = ("scatter", "gather")
_SYNONYMS = {"colwise": "column", "rowwise": "row"}  # as in the plans that come with transformers' models


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, Style],
    axis: str | None = None,
    *,
    sequence_parallel: bool = True,
    sequence_dim: int = -2,
    reduce_gradients: bool = True,
    backend: str | None = None,
) -> Model:
    """Change ``model`` in place, and return it. Every rank must hold the same weights; make the optimizer afterwards.

    ``plan`` maps module names, in which ``*`` stands for one level, to "column" or "row" for a linear layer, or to
    "scatter" or "gather", which shard a module's output along the sequence or make it whole. All other parameters are
    replicated. With ``reduce_gradients``, backward carries out each parameter's pending sum.
    """
    along = Axis(mesh, axis, sequence_dim, reduce_gradients)
    if backend is not None:
        check_name(backend)
    modules = dict(model.named_modules(remove_duplicate=False))
    styles = _matched(plan, [name for name in modules if name])
    if any(isinstance(each, DTensor) for each in model.parameters()):
        raise ValueError("the model has DTensor parameters already; give one call the whole plan")

    # Nothing changes until every layer is made, so that a bad plan leaves the model as it was.
    layers: dict[str, nn.Module] = {}
    made: dict[nn.Parameter, Any] = {}
    for name, (style, options) in styles.items():
        if style in _LAYERS:
            shared = {"sequence_dim": sequence_dim, "reduce_gradients": reduce_gradients, "backend": backend}
            shared |= {"sequence_parallel": sequence_parallel} if style == "row" else {}
            try:
                layers[name] = _LAYERS[style](modules[name], mesh, axis, **(shared | dict(options)))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} cannot be {style}-parallel: {error}") from error
            _keep_ties(name, modules[name], layers[name], made)
    for name, module in modules.items():
        for attribute, whole in module.named_parameters(recurse=False):
            if name not in layers and whole in made and made[whole].shape != whole.shape:
                raise ValueError(f"{name}.{attribute} is tied to a parameter that the plan cuts into parts")

    for whole in model.parameters():
        if whole not in made:
            made[whole] = along.parameter(whole, Replicate())
    for name, layer in layers.items():
        _keep_hooks(modules[name], layer)
        model.set_submodule(name, layer)
    for module in model.modules():
        for attribute, whole in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, attribute, made.get(whole, whole))
    for name, (style, _) in styles.items():
        if style == "gather" or (style == "scatter" and sequence_parallel):
            modules[name].register_forward_hook(partial(_move_sequence, along, style))
    return model


def _matched(plan: Mapping[str, Style], names: list[str]) -> dict[str, tuple[str, Mapping[str, Any]]]:
    if not isinstance(plan, Mapping):
        raise TypeError(f"the plan must map module names to styles, not be a {type(plan).__name__}")
    found: dict[str, tuple[str, Mapping[str, Any]]] = {}
    for pattern, given in plan.items():
        style, options = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
        style = _SYNONYMS.get(style, style) if isinstance(style, str) else style
        if (
            style not in (*_LAYERS, *_BOUNDARIES)
            or not isinstance(options, Mapping)
            or (options and style not in _LAYERS)
        ):
            raise ValueError(
                f"the style of {pattern!r} must be 'column' or 'row', alone or paired with a dict of options, "
                f"or 'scatter' or 'gather'; not {given!r}"
            )
        levels = pattern.split(".")
        matches = [
            name
            for name in names
            if name.count(".") + 1 == len(levels) and all(map(fnmatchcase, name.split("."), levels))
        ]
        if not matches:
            near = get_close_matches(pattern.replace("*", "0"), names, 1)
            raise ValueError(
                f"{pattern!r} names no module of the model" + "".join(f"; one is {each!r}" for each in near)
            )
        for name in matches:
            if found.setdefault(name, (style, options)) != (style, options):
                raise ValueError(f"the plan gives {name} two styles")
    return found


def _keep_ties(name: str, source: nn.Module, layer: nn.Module, made: dict[nn.Parameter, Any]) -> None:
    for attribute, whole in source.named_parameters(recurse=False):
        own = getattr(layer, attribute)
        first = made.setdefault(whole, own)
        if (first.shape, first.placements) != (own.shape, own.placements):
            raise ValueError(f"{name}.{attribute} is tied to a parameter that the plan shards another way")
        setattr(layer, attribute, first)


def _keep_hooks(source: nn.Module, layer: nn.Module) -> None:
    vars(layer).update({name: value for name, value in vars(source).items() if "hook" in name})


def _move_sequence(axis: Axis, style: str, module: nn.Module, inputs: Any, output: Any) -> Any:
    """Of a tuple, the first item is the activation."""
    if type(output) in (tuple, list):
        return type(output)([_move_sequence(axis, style, module, inputs, output[0]), *output[1:]])
    if not isinstance(output, Tensor):
        raise TypeError(f"cannot {style} the output of {type(module).__name__}, a {type(output).__name__}")
    x = axis.distributed(output)
    return axis.place(x, (axis.sequence_shard(x) if style == "scatter" else None) or Replicate())
