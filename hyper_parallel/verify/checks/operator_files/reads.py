"""Which tensors' values some code looks at."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...numerics import trees
from .resources import can_be_saved

_OF_THE_FORM = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "element_size"}


class Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._storages: set[int] = set()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._storages

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not (name in _OF_THE_FORM or name.endswith("_like") or name.startswith("new_")):
            # A view reads nothing, and whatever reads the view is noted in turn.
            self._storages |= _storages((args, kwargs)) - (
                set() if name.endswith("_") and name[0] != "_" else _storages(result)
            )
        return result


def _storages(tree: Any) -> set[int]:
    return {
        each.untyped_storage().data_ptr() for each in trees.tensors(tree) if type(each) is Tensor and can_be_saved(each)
    }
