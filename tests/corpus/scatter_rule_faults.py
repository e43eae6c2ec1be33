"""Faults in subclasses of the built-in rule for MatmulReduceScatter."""

from collections.abc import Iterator

from .case import LAYOUT, Case, Form
from .labels import labelled

HEADER = """
import torch
import torch.distributed as dist
from hyper_parallel.core.shard.ops import parallel_all_gather_matmul, parallel_matmul_reduce_scatter
Gather = parallel_all_gather_matmul.AllGatherMatmulDistributedOp
Scatter = parallel_matmul_reduce_scatter.MatmulReduceScatterDistributedOp
"""

#: The class's body, and the finding's kind and words.
FAULTS = {
    "joint order": (
        """
    def infer_layout(self, values):
        layout, _ = super().infer_layout(values)
        m, n = layout.tensor_map
        layout.set_tensor_map(((m[-1], *m[:-1]) if isinstance(m, tuple) else m, n))
        return layout, None
""",
        "wrong-layout",
        "joint sharding is in the wrong order",
    ),
    "partial dropped": (
        """
    def infer_layout(self, values):
        layout, _ = super().infer_layout(values)
        layout.reset_partial()
        return layout, None
""",
        "wrong-layout",
        "Partial status is wrong",
    ),
    "rows called whole": (
        """
    def infer_layout(self, values):
        layout, _ = super().infer_layout(values)
        layout.set_tensor_map((-1, layout.tensor_map[1]))
        return layout, None
""",
        "wrong-layout",
        "return [Shard(0)], which is tensor_map (0, -1)",
    ),
    "order of k ignored": (
        """
    def infer_layout(self, values):
        x1, x2, trans_x2, *rest = values
        k, dims = x1.tensor_map[1], list(x2.tensor_map)
        if isinstance(k, tuple) and dims[trans_x2] == k[::-1]:
            dims[trans_x2], x2 = k, x2.bare_copy()
            x2.set_tensor_map(dims)
        return super().infer_layout([x1, x2, trans_x2, *rest])
""",
        "wrong-layout",
        "jointly sharded in different orders",
    ),
    "average for a sum": (
        """
    def get_expand_impl(self, func, result, values):
        return lambda *args, **kwargs: func(*args, **kwargs) / args[3]
""",
        "wrong-layout",
        "every value is 0.5 times the true one",
    ),
    "one element on one rank": (
        """
    def get_expand_impl(self, func, result, values):
        def kernel(*args, **kwargs):
            out = func(*args, **kwargs)
            out.detach()[-1:, -1:] += dist.get_rank() == 1
            return out
        return kernel
""",
        "wrong-layout",
        "no layout describes",
    ),
    "dtype": (
        """
    def get_expand_impl(self, func, result, values):
        return lambda *args, **kwargs: func(*args, **kwargs).float()
""",
        "wrong-layout",
        "dtype on rank 0 is torch.float32",
    ),
    "global shape": (
        """
    def infer_layout(self, values):
        layout, _ = super().infer_layout(values)
        layout.set_tensor_meta((values[-1], 1))
        return layout, None
""",
        "wrong-layout",
        "global shape is wrong",
    ),
    "axis used twice": (
        """
    def infer_layout(self, values):
        layout, _ = super().infer_layout(values)
        layout.set_tensor_map(layout.tensor_map[:1] * 2)
        return layout, None
""",
        "wrong-layout",
        "uses one mesh axis twice",
    ),
    "flag left out of the cache key": (
        """
    def preprocess(self, args, kwargs):
        args, kwargs, values = super().preprocess(args, kwargs)
        self.trans_x2, values[2] = values[2], None
        return args, kwargs, values
    def infer_layout(self, values):
        return super().infer_layout([*values[:2], self.trans_x2, *values[3:]])
""",
        "wrong-layout",
        "depends on an earlier call",
    ),
    "cached shape drifts": (
        """
    def wrap_output(self, output, layouts):
        result = super().wrap_output(output, layouts)
        layouts[0].set_tensor_meta((result.shape[0] * 2, result.shape[1]))
        return result
""",
        "wrong-layout",
        "another answer the second time",
    ),
    "input layout changed": (
        """
    def infer_layout(self, values):
        answer = super().infer_layout(values)
        values[1].set_tensor_map((-1, -1))
        return answer
""",
        "input-modified",
        "the layout of x2 is [Replicate()] after the call",
    ),
    "input values changed": (
        """
    def get_expand_impl(self, func, result, values):
        return lambda x1, *args, **kwargs: (func(x1, *args, **kwargs), x1.data.zero_())[0]
""",
        "input-modified",
        "the values of x1",
    ),
    "gradient cut": (
        """
    def get_expand_impl(self, func, result, values):
        return lambda x1, x2, *args, **kwargs: func(x1, x2.detach(), *args, **kwargs)
""",
        "wrong-layout",
        "the gradient of x2",
    ),
    "a process group is taken for the last axis": (
        """
    def preprocess(self, args, kwargs):
        x1, x2, group, size = args
        named = group if isinstance(group, str) else x1.device_mesh.mesh_dim_names[-1]
        local, kwargs, values = super().preprocess((x1, x2, named, size), kwargs)
        return (*local[:2], group, size), kwargs, values
""",
        "wrong-layout",
        "as a process group",
    ),
    "accidental ValueError": (
        """
    def infer_layout(self, values):
        if values[2]:
            x1, x2 = values
        return super().infer_layout(values)
""",
        "crash",
        "too many values to unpack",
    ),
    "sys.exit": ("\n    def infer_layout(self, values):\n        raise SystemExit(0)\n", "crash", "SystemExit"),
    "one rank refuses": (
        """
    def infer_layout(self, values):
        if dist.get_rank() == 1:
            raise ValueError("not here")
        return super().infer_layout(values)
""",
        "hang",
        "rank 1 refuses (not here), while rank 0 goes ahead",
    ),
    "refuses everything": (
        "\n    def infer_layout(self, values):\n        raise ValueError('no')\n",
        "nothing-checked",
        "refuses everything",
    ),
}


def source(body: str) -> str:
    return f"{HEADER}\nclass MatmulReduceScatterDistributedOp(Scatter):{body}"


def cases() -> Iterator[Case]:
    for name, (body, shows_as, _) in FAULTS.items():
        yield labelled(name, Form.RULE, source(body), LAYOUT, shows_as)
