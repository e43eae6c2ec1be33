"""Loads the parts of the torch_npu wheel that need no CANN. They register process-wide, so only ranks load them."""

import inspect
import re
import runpy
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from hyper_parallel import torch_versions
from hyper_parallel.mc2.kernels import KERNELS
from hyper_parallel.platform import npu
from hyper_parallel.verify.hosts.pytorch import npu_wheel

from . import cpu_kernels

#: The names of the operators called so far.
CALLED = set()
CARD = SimpleNamespace(name="Ascend910B3")

_CODES = {"int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293}
_CODES |= {"float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297}
#: Why no kernel need call these, of torch_npu's operators that take a communicator.
_NOT_NEEDED = {
    "npu_moe_distribute_dispatch": "Its `_v2` is used",
    "npu_moe_distribute_combine": "Its `_v2` is used",
    "npu_attention_to_ffn": "It returns nothing, and so has no layout or golden",
    "npu_ffn_to_attention": "It returns nothing, and so has no layout or golden",
    "_npu_distribute_barrier": "It computes nothing",
}


def folder():
    found = npu_wheel.wheel_folder()
    assert found, "the torch_npu wheel is not installed: `make test` installs it"
    return found


@cache
def schemas():
    return list(npu_wheel.schemas(folder()).values())


def communicating_operators():
    return {schema.partition("(")[0] for schema in schemas() if re.search(r"\bstr (hcom|group|group_ep)\b", schema)}


def used_operators():
    return {form.operator for kernel in KERNELS.values() for forms in kernel.forms.values() for form in forms}


def unused_operators():
    return {operator: why for operator, why in _NOT_NEEDED.items() if operator not in used_operators()}


@cache
def install():
    """Make this process look like one with cards, whose tensors are the CPU's."""
    definitions, kernels = torch.library.Library("npu", "DEF"), torch.library.Library("npu", "IMPL", "CPU")
    for schema in schemas():
        definitions.define(schema)
    _module("torch_npu", **_CODES)
    _module("torch_npu.utils._error_code", ErrCode=SimpleNamespace(PARAM=0, VALUE=0, TYPE=0), ops_error=str)
    _module("torch_npu.npu.utils", get_cann_version=lambda *_: "9.0.0", _is_gte_cann_version=lambda *_: True)
    _module("torch_npu.npu._backends", get_soc_version=lambda: 260 if "950" in CARD.name else 220)
    shape_functions = runpy.run_path(str(folder() / npu_wheel.SHAPE_FUNCTIONS))
    for name, kernel in inspect.getmembers(cpu_kernels, inspect.isfunction):
        if name.startswith("npu_"):
            kernels.impl(name, _held_to_its_shape_function(name, kernel))

    torch.npu = SimpleNamespace(is_available=lambda: True, device_count=lambda: 8, get_device_name=lambda _: CARD.name)
    # To teach torch the device's name would send the autograd engine looking for its runtime.
    npu.torch = SimpleNamespace(ops=torch.ops, npu=torch.npu, device=str)
    torch.Tensor.is_npu = property(lambda tensor: tensor.is_cpu)
    npu.torch_versions = SimpleNamespace(**vars(torch_versions) | {"backend_of": _hccl})
    return definitions, kernels, shape_functions  # registrations end with these


def _module(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))


def _hccl(group, device):
    assert device == "npu"

    def get_hccl_comm_name(rank):
        assert rank == dist.get_rank(), "it takes the global rank"
        cpu_kernels.GROUPS[f"hcom{id(group)}"] = group
        return f"hcom{id(group)}"

    return SimpleNamespace(get_hccl_comm_name=get_hccl_comm_name)


def _held_to_its_shape_function(name, kernel):
    def outline(result):
        return [None if each is None else (each.shape, each.dtype) for each in tree_leaves(result)]

    def checked(*args, **kwargs):
        CALLED.add(name)
        meta_args, meta_kwargs = tree_map_only(
            torch.Tensor,
            lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"),
            (args, kwargs),
        )
        promised = getattr(torch.ops.npu, name)(*meta_args, **meta_kwargs)
        result = kernel(CARD.name, *args, **kwargs)
        assert outline(result) == outline(promised), f"{name}: {outline(result)} != {outline(promised)}"
        return result

    return checked
