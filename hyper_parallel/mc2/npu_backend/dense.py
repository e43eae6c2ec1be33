"""The five fused matmuls. Bias is never passed: the vendor's kernels refuse it, or add it once for each rank."""

from torch import Tensor

from hyper_parallel.mc2.kernels import Group, Pair
from hyper_parallel.mc2.npu_backend.admission import Admitted, admit, name_of, ranks_of
from hyper_parallel.mc2.npu_backend.limits import Case


def all_gather_matmul(x1: Tensor, x2: Tensor, group: Group) -> Pair:
    call = _admit("all_gather_matmul", x1, x2, group)
    product, gathered, *_ = call(x1.contiguous(), packed(x2), *call.address, gather_output=True)
    return product, gathered


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
    obstacle = None if addend is None else "it cannot add the gathered input's own gradient"
    call = _admit("matmul_reduce_scatter", x1, x2, group, obstacle)
    result = call(x1.contiguous(), packed(x2), *call.address, reduce_op="sum")
    return result if isinstance(result, Tensor) else result[0]


def matmul_all_reduce(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    call = _admit("matmul_all_reduce", x1, x2, group)
    return call(x1.contiguous(), packed(x2), call.address[0], reduce_op="sum")


def all_to_all_matmul(x1: Tensor, x2: Tensor, group: Group) -> Pair:
    call = _admit("all_to_all_matmul", x1, x2, group)
    return call(x1.contiguous(), for_exchange(x2, call), *call.address, all2all_out_flag=True)


def matmul_all_to_all(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    call = _admit("matmul_all_to_all", x1, x2, group)
    return call(x1.contiguous(), for_exchange(x2, call), *call.address)


def packed(weight: Tensor) -> Tensor:
    """A weight may be contiguous, or the transposed view of one that is."""
    return weight if weight.mT.is_contiguous() else weight.contiguous()


def for_exchange(weight: Tensor, call: Admitted) -> Tensor:
    return weight.contiguous() if call.chip == "A2" else packed(weight)


def _admit(kernel: str, x1: Tensor, x2: Tensor, group: Group, obstacle: str | None = None) -> Admitted:
    dtype, (m, k) = name_of(x1.dtype), x1.shape
    return admit(Case(kernel, ranks_of(group), (dtype, dtype), dtype, m, k, x2.shape[1]), x1, group, obstacle)
