"""What differs between torch 2.7 and 2.14, and what torch keeps private. Other modules get both from here.

Two parts are about torch's internals by their nature, and have their own: simulated ranks, and ``--host torch``.
"""

import inspect
import traceback
import zlib
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass, DispatchKey
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.graph import _engine_run_backward as run_backward
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "DisableTorchFunction", "DisableTorchFunctionSubclass", "DispatchKey", "OpOverload", "OpOverloadPacket",
    "TorchDispatchMode", "pytree", "run_backward",
]  # fmt: skip

_C: Any = torch._C

#: None before torch 2.8.
FP4: Any = getattr(torch, "float4_e2m1fn_x2", None)

#: The collectives on one flat tensor were renamed in 2.13, as functions and as methods of a group.
_IS_RENAMED = hasattr(dist, "all_gather_single")
GATHER_METHOD = "all_gather_single" if _IS_RENAMED else "_allgather_base"
SCATTER_METHOD = "reduce_scatter_single" if _IS_RENAMED else "_reduce_scatter_base"
EXCHANGE_METHOD = "all_to_all_single" if hasattr(ProcessGroup, "all_to_all_single") else "alltoall_base"
#: Whether gloo has all that a card's back end has: averages, and the collectives on lists.
GLOO_IS_WHOLE = torch.__version__ >= "2.10"
_KEEPS_ORDER = "sort_ranks" in inspect.signature(dist.new_group).parameters


def _any_requires_grad(*args: Any, **kwargs: Any) -> bool:
    with DisableTorchFunction():
        leaves = (*args, *kwargs.values())
        flat = (each for leaf in leaves for each in (leaf if isinstance(leaf, tuple | list) else (leaf,)))
        return any(isinstance(each, torch.Tensor) and each.requires_grad for each in flat)


#: It reads the flag without a trip through __torch_function__.
any_requires_grad = getattr(_C, "_any_requires_grad", _any_requires_grad)
backward_id = _C._current_graph_task_id
is_alias_of = _C._is_alias_of
parse_to = _C._nn._parse_to
DisableTorchDispatch = _C._DisableTorchDispatch
#: The public one first imports the compiler, for seconds.
set_deterministic = _C._set_deterministic_algorithms
fill_new_memory = _C._set_deterministic_fill_uninitialized_memory


def all_gather_single(*args: Any, **options: Any) -> Any:
    return (dist.all_gather_single if _IS_RENAMED else dist.all_gather_into_tensor)(*args, **options)


def reduce_scatter_single(*args: Any, **options: Any) -> Any:
    return (dist.reduce_scatter_single if _IS_RENAMED else dist.reduce_scatter_tensor)(*args, **options)


def new_group(ranks: tuple[int, ...]) -> Any:
    """In this order. Every rank of the job calls it."""
    if list(ranks) == sorted(ranks) or _KEEPS_ORDER:
        options: dict[str, Any] = {"sort_ranks": False} if _KEEPS_ORDER else {}
        return dist.new_group(list(ranks), **options)
    return new_group_of_members_only(ranks) if dist.get_rank() in ranks else None


def new_group_of_members_only(ranks: tuple[int, ...]) -> ProcessGroup:
    """``new_group`` names one by how many others a rank has, so members with different histories would never meet."""
    world: Any = c10d._world
    stem = f"mesh{zlib.crc32(repr(ranks).encode()):08x}_"
    name: Any = stem + str(sum(known.startswith(stem) for known in world.pg_names.values()))
    (backend, store), device = world.pg_map[world.default_pg], world.default_pg.bound_device_id
    place, options = ranks.index(dist.get_rank()), {"timeout": c10d._get_default_timeout(backend), "device_id": device}
    group, _ = c10d._new_process_group_helper(len(ranks), place, list(ranks), backend, store, name, **options)
    world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


def all_groups() -> list[ProcessGroup]:
    return list(c10d._world.pg_map)


def group_named(name: Any) -> ProcessGroup:
    return c10d._resolve_process_group(name)


def default_store() -> Any:
    return c10d._get_default_store()


def backend_of(group: ProcessGroup, device: str) -> Any:
    return group._get_backend(torch.device(device))


def collectives_made(group: Any) -> int:
    """0 where the back end does not count them."""
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return 0


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def was_written(tensor: torch.Tensor) -> bool:
    """In place, by torch."""
    return tensor._version > 0


def version_of(tensor: torch.Tensor) -> int | None:
    """It counts the writes to the tensor's memory. Inference mode keeps none."""
    return None if tensor.is_inference() else tensor._version


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Without the Python that prepares for functorch, which takes as long as the node."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


class QuickDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use takes seconds, to import the compiler


def halves_that_the_cpu_multiplies() -> set[torch.dtype]:
    """Those whose matmul torch hands to oneDNN, which accumulates in fp32."""
    if not torch.backends.mkldnn.is_available():
        return set()
    asks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return {dtype for dtype, name in asks.items() if getattr(torch.ops.mkldnn, name)()}


def weight_of_l1_loss() -> Any:
    """F.l1_loss leaves it out when it calls ``__torch_function__``, so it is read from that call's frame."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is torch.nn.functional.l1_loss.__code__)
    return next((frame.f_locals.get("weight") for frame in frames), None)


def is_in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gradient_hooks(parameter: torch.Tensor) -> tuple[Any, Any]:
    """By handle, those for before accumulation and those for after."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def set_dispatch_modes(modes: list[Any]) -> None:
    while dispatch_modes():
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def push_lowest_function_mode(mode: Any) -> None:
    """Each of the present ones expects to be on top when it ends."""
    others = [_pop_mode() for _ in _get_current_function_mode_stack()]
    for each in (mode, *reversed(others)):
        _push_mode(each)


def keep_compiler_out(function: Callable[..., Any]) -> None:
    """The switch is in torch's C core, so the compiler itself is not imported."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True


def _redispatch(function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _without_its_hook(function)(*args, **kwargs)


@cache
def _without_its_hook(function: Any) -> Any:
    """A copy of one of torch's Python functions, for which no argument has a ``__torch_function__``."""
    blind = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    module = ModuleType("torch")
    vars(module).update(__getattr__=partial(getattr, torch), overrides=SimpleNamespace(**blind))
    names = function.__globals__ | blind | {"torch": module}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


#: Runs the body of one of torch's Python functions, whose inner calls are dispatched as ever.
redispatch_function = getattr(torch.overrides, "redispatch_function", _redispatch)


def symmetric_memory() -> Any:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory
