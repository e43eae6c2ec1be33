"""Kernel files in MindSpore, and faults in them."""

from collections.abc import Iterator

from .case import Case, Form, Kind
from .labels import labelled

HEAD = """
import mindspore as ms
from mindspore import mint, ops
from mindspore.common._grad_function import _Function
from mindspore.communication import comm_func, get_group_size, get_rank, init
from mindspore.mint import distributed as dist

ms.set_device("Ascend")
ms.set_context(mode=ms.GRAPH_MODE, device_target="Ascend")
init()
DTYPES = [ms.float16, ms.bfloat16]
KEPT = {}
"""
GATHER = """
IMPLEMENTS = "all_gather_matmul"

def custom_op(x1, x2, *, group):
    rows = mint.empty((get_group_size(group) * len(x1), x1.shape[1]), dtype=x1.dtype)
    dist.all_gather_into_tensor(rows, x1.contiguous(), group, async_op=True).wait()
    return mint.matmul(rows, x2)
"""
SCATTER = """
IMPLEMENTS = "matmul_reduce_scatter"

@ms.jit(jit_level="O0")
def custom_op(x1, x2, *, group):
    product = x1 @ x2
    return ops.ReduceScatter("sum", group)(product)
"""
BACKWARD = """
IMPLEMENTS = "matmul_reduce_scatter"

class Scatter(_Function):
    @staticmethod
    def forward(ctx, x1, x2, group):
        ctx.kept = x1, x2, group
        return ops.matmul_reduce_scatter(x1, x2, group, get_group_size(group))

    @staticmethod
    def backward(ctx, gradient):
        x1, x2, group = ctx.kept
        of_x1, whole = ops.all_gather_matmul(gradient, x2, group, get_group_size(group), trans_x2=True)
        return of_x1, x1.T.mm(whole), None

def custom_op(x1, x2, *, group):
    return Scatter.apply(x1, x2, group)
"""
OTHERS = """
IMPLEMENTS = "matmul_all_reduce"

def custom_op(x1, x2, *, group):
    size, product = get_group_size(group), mint.mm(x1, x2)
    parts = [mint.empty_like(product) for _ in range(size)]
    dist.all_to_all(parts, [product.clone() for _ in range(size)], group)
    dist.barrier(group)
    mine = mint.zeros_like(product)
    dist.reduce_scatter(mine, [parts[get_rank(group)]] * size, group=group)
    dist.all_gather(parts, mine, group)
    first = product.new_empty(product.shape).copy_(mint.stack(parts)[0])
    dist.broadcast(first, dist.get_global_rank(group, 0), group)
    return comm_func.all_reduce(first, "max", group)[0]
"""

#: The kernel, what is replaced and by what, the case that shows it, and the finding's kind and blame.
FAULTS = {
    "rolled rows": (
        GATHER,
        "(rows, x2)",
        "(mint.cat([rows[len(x1):], rows[:len(x1)]]), x2)",
        "small",
        "mismatch",
        "communication",
    ),
    "no wait": (GATHER, ".wait()", "", "small", "mismatch", None),
    "buffer reused early": (
        GATHER,
        "dist.all_gather_into_tensor(rows, x1.contiguous(), group, async_op=True).wait()",
        "own = x1.clone(); work = dist.all_gather_into_tensor(rows, own, group, True); own.zero_(); work.wait()",
        "small",
        "crash",
        None,
    ),
    "max for sum": (SCATTER, '"sum"', '"max"', "tails", "mismatch", "communication"),
    "last k dropped": (SCATTER, "x1 @ x2", "x1[:, :-1] @ x2[:-1]", "small", "mismatch", "computation"),
    "input written": (SCATTER, "x1 @ x2", "x1 @ x2; x1[:1].mul_(2).add_(1)", "small", "input-modified", None),
    "stale weight": (SCATTER, "@ x2", "@ KEPT.setdefault(id(x2), (x2, x2 * 1))[1]", "repeated-calls", "mismatch", None),
    "wrong gradient": (
        BACKWARD,
        "return of_x1,",
        "return of_x1 * get_group_size(group),",
        "backward",
        "mismatch",
        None,
    ),
    "wrong world_size": (BACKWARD, "get_group_size(group))", "8)", "small", "crash", None),
}

RIGHT = [
    ("waited for", Kind.SIGNAL, GATHER),
    ("a reduce-scatter primitive", Kind.REDUCTION, SCATTER),
    ("a backward of fused operators", Kind.GRADIENT, BACKWARD),
]


def cases() -> Iterator[Case]:
    for name, (source, right, wrong, _, shows_as, blame) in FAULTS.items():
        yield labelled(name, Form.MINDSPORE, HEAD + source.replace(right, wrong, 1), blame, shows_as, "bf16")
    for name, kind, source in RIGHT:
        yield Case(name, Form.MINDSPORE, kind, HEAD + source, dtype="bf16")
