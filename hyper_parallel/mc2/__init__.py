"""Operators that fuse a collective with the work beside it (MC2), on DTensors or on each rank's plain tensors."""

from hyper_parallel.mc2.asking import moves_of
from hyper_parallel.mc2.backends import BackendFallbackWarning, record_backends, register_backend
from hyper_parallel.mc2.calling import OPERATORS as _OPERATORS
from hyper_parallel.mc2.clipping import clip_grad_norm_
from hyper_parallel.mc2.experts import ParallelExperts
from hyper_parallel.mc2.kernels import portable as portable
from hyper_parallel.mc2.modules import ColumnParallelLinear, RowParallelLinear
from hyper_parallel.mc2.operators.all_reduce import *  # noqa: F403
from hyper_parallel.mc2.operators.all_to_all import *  # noqa: F403
from hyper_parallel.mc2.operators.gather_scatter import *  # noqa: F403
from hyper_parallel.mc2.operators.grouped import *  # noqa: F403
from hyper_parallel.mc2.operators.moe import *  # noqa: F403
from hyper_parallel.mc2.operators.quantised import *  # noqa: F403
from hyper_parallel.mc2.plans import parallelize
from hyper_parallel.mc2.whole_model import full_state_dict

__all__ = [
    "BackendFallbackWarning",
    "ColumnParallelLinear",
    "ParallelExperts",
    "RowParallelLinear",
    "clip_grad_norm_",
    "full_state_dict",
    "moves_of",
    "parallelize",
    "record_backends",
    "register_backend",
]
__all__ += sorted({each.function.__name__ for each in _OPERATORS.values()})
