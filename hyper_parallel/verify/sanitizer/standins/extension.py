"""``triton.language.extra.cann.extension``: the vector lanes of an AI core."""

from typing import Any

import triton.language as tl

from ..interpreter.shortcuts import scalar
from ..scheduler import running

__all__ = ["sub_vec_id", "sub_vec_num"]


def sub_vec_id() -> Any:
    return scalar(running().lane, tl.int64)


def sub_vec_num() -> int:
    return 2 if running().launch.mixed else 1


vars(sub_vec_id)["tells_lanes_apart"] = True
