"""Types, worked out once. The interpreter builds and checks a block's type anew for every value of every operation."""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def install() -> None:
    make_block, make_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, Any] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        lengths = [each.value if type(each) is tl.constexpr else each for each in getattr(shape, "values", shape)]
        if set(map(type, lengths)) != {int}:
            return make_block(self, element_ty, shape)
        key = (element_ty.name, *lengths)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        self.__dict__ = blocks[key] | {"element_ty": element_ty}

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__ = tensors[type.name] | {"handle": handle, "type": type, "dtype": type.scalar}

    def get_np_dtype(kind: Any) -> Any:
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, get_np_dtype
