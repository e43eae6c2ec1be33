"""HCCL and NCCL gather into any tensor of the right size, such as a stacked one, and gloo only into a concatenated one.

Users' files are written for cards, so their ranks on a CPU get the same freedom.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup


@cache
def accept_card_shapes() -> None:
    for name in ("all_gather_single", "reduce_scatter_single"):
        setattr(ProcessGroup, name, _flattening(getattr(ProcessGroup, name)))


def _flattening(method: Callable[..., Any]) -> Callable[..., Any]:
    def flattened(group: Any, output: Tensor, sent: Tensor, *args: Any, **kwargs: Any) -> Any:
        unlike = not sent.ndim or (output.ndim, output.shape[1:]) != (sent.ndim, sent.shape[1:])
        if unlike and output.is_contiguous() and sent.is_contiguous():
            output, sent = output.view(-1), sent.view(-1)
        return method(group, output, sent, *args, **kwargs)

    return flattened
