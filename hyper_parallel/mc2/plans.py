"""One call that spreads a model over a mesh, by a plan of module names."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.dtensor import DTensor
from hyper_parallel.core.dtensor.placement_types import Replicate, Shard
from hyper_parallel.core.shard.moves import moved
from hyper_parallel.mc2 import whole_model
from hyper_parallel.mc2.asking import ModelState
from hyper_parallel.mc2.backends import check_name
from hyper_parallel.mc2.experts import ParallelExperts
from hyper_parallel.mc2.modules import Axis, ColumnParallelLinear, RowParallelLinear, SharedGather

Model = TypeVar("Model", bound=nn.Module)
#: A style's name, alone or with keyword arguments for its layer.
Style = str | tuple[str, Mapping[str, Any]]
Styles = dict[str, tuple[str, Mapping[str, Any]]]

_LAYERS: dict[str, Any] = {"column": ColumnParallelLinear, "row": RowParallelLinear, "experts": ParallelExperts}
_OTHERS = ("scatter", "gather", "vocabulary", "replicate")
#: As in the plans that come with transformers' models.
_SYNONYMS: dict[str, tuple[str, Mapping[str, Any]]] = {
    "colwise": ("column", {}),
    "colwise_gather_output": ("column", {"gather_output": True}),
    "packed_colwise": ("column", {"parts": 2}),
    "rowwise": ("row", {}),
    "rowwise_split_input": ("row", {}),
    "embedding_rowwise": ("vocabulary", {}),
    "ep_dispatch_experts": ("experts", {}),
    "replicated_with_grad_allreduce": ("replicate", {}),
}
#: It is given to the weights of experts, whose module has a style too.
_OF_EXPERT_WEIGHTS = "grouped_gemm"


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, Style] | None = None,
    axis: str | None = None,
    *,
    sequence_parallel: bool = True,
    sequence_dim: int = -2,
    reduce_gradients: bool = True,
    backend: str | None = None,
) -> Model:
    """Change ``model`` in place, and return it. Every rank must hold the same weights; make the optimizer afterwards.

    ``plan`` maps module names, in which ``*`` stands for one level, to [styles](../models.md#plans). By default it is
    the ``tp_plan`` and the ``ep_plan`` of a transformers model. All other parameters are replicated. With
    ``reduce_gradients``, backward carries out each parameter's pending sum.
    """
    along = Axis(mesh, axis, sequence_dim, reduce_gradients)
    if backend is not None:
        check_name(backend)
    modules = dict(model.named_modules(remove_duplicate=False))
    styles = _matched(_own_plan(model) if plan is None else plan, [name for name in modules if name])
    if any(isinstance(each, DTensor) for each in model.parameters()):
        raise ValueError("the model has DTensor parameters already; give one call the whole plan")

    # Nothing changes until every layer is made, so that a bad plan leaves the model as it was.
    layers: dict[str, nn.Module] = {}
    made: dict[nn.Parameter, Any] = {}
    for name, (style, options) in styles.items():
        shared: dict[str, Any] = {"axis": axis, "reduce_gradients": reduce_gradients, "backend": backend}
        shared |= {"sequence_dim": sequence_dim} if style != "experts" else {}
        shared |= {"sequence_parallel": sequence_parallel} if style == "row" else {}
        try:
            if style in _LAYERS:
                layers[name] = _LAYERS[style](modules[name], mesh, **(shared | dict(options)))
            rows = _rows_of(modules[name], along) if style == "vocabulary" else None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be {style}-parallel: {error}") from error
        if name in layers or rows is not None:
            _keep_ties(name, modules[name], layers.get(name, rows), made)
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
        if _cuts_a_head(layer, modules[name.rpartition(".")[0]]):
            layer.register_forward_hook(_whole_heads)
    for module in model.modules():
        columns = [each for each in module.children() if isinstance(each, ColumnParallelLinear)]
        gather = SharedGather(module) if len(columns) > 1 else None
        for each in columns:
            each._shared = gather
        for attribute, whole in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, attribute, made.get(whole, whole))
    for name, (style, _) in styles.items():
        style = {"vocabulary": "scatter" if sequence_parallel else "gather"}.get(style, style)
        if style == "gather" or (style == "scatter" and sequence_parallel):
            modules[name].register_forward_hook(partial(_move_sequence, along, style))
    ModelState(mesh).install(model)
    whole_model.install(model)
    return model


def _own_plan(model: nn.Module) -> dict[str, Style]:
    plan = {**(getattr(model, "tp_plan", None) or {}), **(getattr(model, "ep_plan", None) or {})}
    if not plan:
        raise ValueError(f"{type(model).__name__} has no tp_plan of its own; pass a plan")
    return plan


def _matched(plan: Mapping[str, Style], names: list[str]) -> Styles:
    if not isinstance(plan, Mapping):
        raise TypeError(f"the plan must map module names to styles, not be a {type(plan).__name__}")
    found: Styles = {}
    for pattern, given in plan.items():
        if given == _OF_EXPERT_WEIGHTS and pattern.rpartition(".")[0] in plan:
            continue
        style, options = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
        style, implied = _SYNONYMS.get(style, (style, {})) if isinstance(style, str) else (style, {})
        if style not in (*_LAYERS, *_OTHERS) or not isinstance(options, Mapping) or (options and style not in _LAYERS):
            raise ValueError(
                f"the style of {pattern!r} must be 'column' or 'row' or 'experts', alone or paired with a dict of "
                f"options, or one of {', '.join((*_OTHERS, *_SYNONYMS))}; not {given!r}"
            )
        levels, options = pattern.split("."), {**implied, **options}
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


def _rows_of(embedding: nn.Module, axis: Axis) -> nn.Module:
    """Holds the weight that the embedding will get."""
    if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None or embedding.sparse:
        raise TypeError(f"expected an nn.Embedding without max_norm or sparse, not {embedding}")
    return nn.ParameterDict({"weight": axis.parameter(embedding.weight, Shard(0))})


def _keep_ties(name: str, source: nn.Module, layer: Any, made: dict[nn.Parameter, Any]) -> None:
    for attribute, whole in source.named_parameters(recurse=False):
        if (own := getattr(layer, attribute, None)) is None:
            continue
        first = made.setdefault(whole, own)
        if (first.shape, first.placements) != (own.shape, own.placements):
            raise ValueError(f"{name}.{attribute} is tied to a parameter that the plan shards another way")
        setattr(layer, attribute, first)


def _keep_hooks(source: nn.Module, layer: nn.Module) -> None:
    vars(layer).update({name: value for name, value in vars(source).items() if "hook" in name})


def _cuts_a_head(layer: nn.Module, attention: nn.Module) -> bool:
    """As with more ranks than heads of keys and values."""
    width = getattr(attention, "head_dim", None)
    if not isinstance(layer, ColumnParallelLinear) or type(width) is not int or layer.gather_output or layer.parts > 1:
        return False
    return layer.out_features % width == 0 and layer.out_features // width % layer.axis.size != 0


def _whole_heads(layer: Any, inputs: Any, output: DTensor) -> DTensor:
    return moved("heads", output, output._layout.sharding.with_dim(output.ndim - 1, ()))


def _move_sequence(axis: Axis, style: str, module: nn.Module, inputs: Any, output: Any) -> Any:
    """Of a tuple, the first item is the activation."""
    if type(output) in (tuple, list):
        return type(output)([_move_sequence(axis, style, module, inputs, output[0]), *output[1:]])
    if not isinstance(output, Tensor):
        raise TypeError(f"cannot {style} the output of {type(module).__name__}, a {type(output).__name__}")
    x = axis.distributed(output)
    return axis.place(x, (axis.sequence_shard(x) if style == "scatter" else None) or Replicate())
