"""The fused matmuls. On whole tensors, the collective is no part of their meaning."""

from torch import Tensor

from .spec import GROUP, Fusion, OpSpec, Sample, tensor

_X1, _X2, _X2_TRANSPOSED = tensor("m k"), tensor("k n"), tensor("n k")


def _product(x1: Tensor, x2: Tensor, group: None = None, *, trans_x2: bool = False) -> Tensor:
    return x1 @ (x2.T if trans_x2 else x2)


def _product_and_input(
    x1: Tensor, x2: Tensor, group: None = None, *, trans_x2: bool = False, gather_output: bool = True
) -> tuple[Tensor, Tensor]:
    return _product(x1, x2, trans_x2=trans_x2), x1 if gather_output else x1.new_empty(0)


SPECS = [
    OpSpec(
        "AllGatherMatmul",
        _product_and_input,
        [
            Sample(_X1, _X2, GROUP),
            Sample(_X1, _X2_TRANSPOSED, GROUP, trans_x2=True),
            Sample(_X1, _X2, GROUP, gather_output=False),
            Sample(_X1, _X2_TRANSPOSED, GROUP, trans_x2=True, gather_output=False),
        ],
        exact=True,
        operands=("x1", "x2"),
        family="mc2",
        fusion=Fusion("all_gather", inputs=(0, 1), rows="m"),
    ),
    OpSpec(
        "MatmulReduceScatter",
        _product,
        [Sample(_X1, _X2, GROUP), Sample(_X1, _X2_TRANSPOSED, GROUP, trans_x2=True)],
        exact=True,
        operands=("x1", "x2"),
        family="mc2",
        fusion=Fusion("reduce_scatter", inputs=(1, 0), rows="m"),
    ),
]
