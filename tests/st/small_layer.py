"""A very small layer with upstream's habits: the rank, the meshes and the caches live in module globals.

It is written for these tests, and can be laid out as the March generation or as the Late one.
"""

import textwrap

_PLACEMENTS = """
from dataclasses import dataclass

@dataclass(frozen=True)
class Shard:
    dim: int

@dataclass(frozen=True)
class Replicate:
    pass

@dataclass(frozen=True)
class Partial:
    reduce_op: str
"""

_MESH = """
import torch.distributed as dist

_MESHES = {}

class DeviceMesh:
    def __init__(self, shape):
        self.mesh_shape, self.rank = shape, dist.get_rank()

def init_device_mesh(device_type, shape, mesh_dim_names):
    return _MESHES.setdefault(shape, DeviceMesh(shape))
"""

_DTENSOR = """
import numpy as np
import torch
import torch.distributed as dist
from .placement_types import Partial, Shard

class Layout:
    def __init__(self, mesh, placements, ndim):
        self.mesh, self.placements, self.tensor_map = mesh, list(placements), [-1] * ndim
        self.partial = [each.reduce_op if isinstance(each, Partial) else None for each in placements]
        for axis, each in enumerate(placements):
            if isinstance(each, Shard):
                if self.tensor_map[each.dim] != -1:
                    raise ValueError("one axis for a dimension")
                self.tensor_map[each.dim] = len(placements) - 1 - axis

class DTensor:
    def __init__(self, local, mesh, placements):
        self.local, self.layout = local, Layout(mesh, placements, local.ndim)
        counts = [*reversed(mesh.mesh_shape), 1]
        self.shape = tuple(size * counts[entry] for size, entry in zip(local.shape, self.layout.tensor_map))

    from_local = classmethod(lambda cls, *args: cls(*args))

    def to_local(self):
        return self.local

    def full_tensor(self):
        (placement,) = self.layout.placements
        pieces = [torch.empty_like(self.local) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, self.local.contiguous())
        if isinstance(placement, Shard):
            return torch.cat(pieces, placement.dim)
        return sum(pieces) if isinstance(placement, Partial) else self.local

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        from hyper_parallel.core.shard._op_dispatch import _OP_DISPATCHER
        return _OP_DISPATCHER.dispatch(func, args, kwargs or {})

def distribute_tensor(whole, mesh, placements):
    for each, count, index in zip(placements, mesh.mesh_shape, np.unravel_index(mesh.rank, mesh.mesh_shape)):
        if isinstance(each, Shard):
            size = whole.shape[each.dim] // count
            whole = whole.narrow(each.dim, index * size, size)
    return DTensor(whole, mesh, placements)
"""

_REGISTER = """
_DISTRIBUTED_OPS = {}
get_distributed_op = _DISTRIBUTED_OPS.get

def register_distributed_op(name, rule):
    _DISTRIBUTED_OPS[name] = rule
"""

_BASE = """
from .parallel_ops_register import register_distributed_op

class DistributedOp:
    def __init__(self, name):
        register_distributed_op(name, self)

    def infer_layout(self, layouts, *extra_args):
        if any(layouts[0].partial):
            raise ValueError("no Partial input")
        return layouts[0]

    def get_expand_impl(self, func, *rest):
        return None
"""

_RULES = """
from .parallel_ops import DistributedOp

_FIRST = []

class AnyInput(DistributedOp):
    def infer_layout(self, layouts, *extra_args):
        return layouts[0]

class AddsOnOneRank(DistributedOp):
    '''Right on real ranks, and wrong if ranks share the module.'''

    def infer_layout(self, layouts, *extra_args):
        if layouts[0].partial != ["sum"]:
            raise ValueError("only a sum on one axis")
        return layouts[0]

    def get_expand_impl(self, func, layout, *rest):
        _FIRST.append(layout.mesh.rank == 0)
        return lambda x, number: func(x, number * _FIRST[0])

class NeedsShapes(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        (shape,) = extra_args[-1]
        return super().infer_layout(layouts)

class CallsMindSpore(DistributedOp):
    def get_expand_impl(self, func, layout, *rest):
        if any(entry != -1 for entry in layout.tensor_map):
            raise ModuleNotFoundError("No module named 'mindspore'", name="mindspore")
"""

_YAML = """
relu: {distributed_op_class: DistributedOp}
exp: {distributed_op_class: AnyInput}
AddScalar: {distributed_op_class: AddsOnOneRank}
Tile: {distributed_op_class: DistributedOp}
Cos: {distributed_op_class: NeedsShapes, infer_layout_suffix: WithShape}
Sin: {distributed_op_class: CallsMindSpore}
MyOperator: {distributed_op_class: DistributedOp}
"""

_DISPATCH = """
from pathlib import Path
import yaml
from hyper_parallel import DTensor
from .ops import rules
from .ops.parallel_ops_register import get_distributed_op

class LayoutCacheManager(dict):
    _instance, clear_cache = None, dict.clear

    @classmethod
    def get_instance(cls):
        cls._instance = cls() if cls._instance is None else cls._instance
        return cls._instance

class OpDispatcher:
    def __init__(self):
        self.layout_infer_ops = yaml.safe_load(Path(rules.__file__).with_suffix(".yaml").read_text())
        for name, entry in self.layout_infer_ops.items():
            getattr(rules, entry["distributed_op_class"])(name)

    def dispatch(self, func, args, kwargs):
        (x, *extra), name, cache = args, func.__name__, LayoutCacheManager.get_instance()
        rule = get_distributed_op(name)
        shapes = [[x.shape]] * (self.layout_infer_ops[name].get("infer_layout_suffix") == "WithShape")
        key = str((name, x.layout.placements, len(x.shape), extra, shapes))
        if key not in cache:
            layout = rule.infer_layout([x.layout], extra + shapes)
            cache[key] = layout, rule.get_expand_impl(func, layout, [x.layout], extra)
        layout, kernel = cache[key]
        return DTensor.from_local((kernel or func)(x.local, *extra, **kwargs), layout.mesh, layout.placements)

_OP_DISPATCHER = OpDispatcher()
"""


def write_small_layer(root, generation):
    core = "core" if generation == "march" else "core/dtensor"
    module = f"hyper_parallel.{core.replace('/', '.')}"
    files = {
        "__init__.py": f"from {module}.dtensor import DTensor\nfrom {module}.device_mesh import init_device_mesh\n",
        **{f"{folder}/__init__.py": "" for folder in ("core", core, "core/shard", "core/shard/ops")},
        f"{core}/placement_types.py": _PLACEMENTS,
        f"{core}/device_mesh.py": _MESH,
        f"{core}/dtensor.py": _DTENSOR,
        "core/shard/_op_dispatch.py": _DISPATCH,
        "core/shard/ops/parallel_ops_register.py": _REGISTER,
        "core/shard/ops/parallel_ops.py": _BASE,
        "core/shard/ops/rules.py": _RULES,
        "core/shard/ops/rules.yaml": _YAML,
    }
    for name, source in files.items():
        path = root / "hyper_parallel" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
    return root
