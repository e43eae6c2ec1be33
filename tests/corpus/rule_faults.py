"""One fault of each kind in public bug reports, as a rule file for a torch operator, and the rules that they vary."""

from collections.abc import Iterator

from .case import LAYOUT, Case, Form
from .labels import labelled

HEADER = """
import copy
import torch
from hyper_parallel import DistributedOp, DTensor, Layout


def axes_of(entry):
    return () if entry == "None" else entry if isinstance(entry, tuple) else (entry,)


class Rule(DistributedOp):
    '''Takes DTensors only, and passes the rest of the call on as cache values.'''

    operands = 1

    def preprocess(self, args, kwargs):
        tensors, rest = args[: self.operands], args[self.operands :]
        if not all(isinstance(tensor, DTensor) for tensor in tensors) or kwargs.get("dtype"):
            raise ValueError("DTensors only")
        if any(isinstance(value, torch.Tensor) for value in kwargs.values()):
            raise ValueError("tensors by position")
        if any(isinstance(value, torch.Tensor) for value in rest):
            raise ValueError("too many tensors")
        values = [*(tensor.layout for tensor in tensors), [tensor.shape for tensor in tensors], rest, kwargs]
        return (*(tensor.to_local() for tensor in tensors), *rest), kwargs, values


class Mm(Rule):
    operands = 2

    def same_k(self, first, second):
        return first == second

    def check(self, a, b):
        self._check_partial_inputs([a, b])

    def infer_layout(self, values):
        a, b = values[:2]
        self.check(a, b)
        (m, k), (other_k, n) = a.alias_tensor_map, b.alias_tensor_map
        if not self.same_k(axes_of(k), axes_of(other_k)):
            raise ValueError("k differs")
        out = a(self.rows(m), n)
        for axis in self.summed(axes_of(k)):
            out.set_partial_by_dev_axis(axis, "sum")
        return (out,), None

    def rows(self, m):
        return m

    def summed(self, k):
        return k


class Reduce(Rule):
    kind = "sum"

    def dims(self, ndim, dim=None, keepdim=False):
        listed = range(ndim) if dim is None else dim if isinstance(dim, tuple) else [dim]
        return [each % ndim for each in listed], keepdim

    def infer_layout(self, values):
        layout, (shape,), rest, kwargs = values
        self._check_partial_inputs([layout])
        dims, keepdim = self.dims(len(shape), *rest, **kwargs)
        aliases = layout.alias_tensor_map
        out = layout(*["None" if dim in dims else each for dim, each in enumerate(aliases) if keepdim or dim not in dims])
        for dim in dims:
            for axis in axes_of(aliases[dim]):
                self.sharded(out, axis, shape[dim] % layout.get_dim_split_num(dim))
        return (out,), None

    def sharded(self, out, axis, remainder):
        out.set_partial_by_dev_axis(axis, self.kind)
"""

RIGHT = {
    "mm": "class Mine(Mm): pass\nMine('mm')",
    "sum": "class Mine(Reduce): pass\nMine('sum')",
    "mean of even shards": """
class Mine(Reduce):
    def sharded(self, out, axis, remainder):
        if remainder:
            raise ValueError("uneven")
        out.set_partial_by_dev_axis(axis, "avg")
Mine("mean")
""",
    "older protocol": """
class Mine(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        self._check_partial_inputs(layouts)
        return copy.deepcopy(layouts[0])
Mine("relu")
""",
    "a bias divided by the axis size": """
class Mine(Mm):
    operands = 3
    def infer_layout(self, values):
        bias, a, b = values[:3]
        if bias.is_partial() or any(entry != -1 for entry in bias.tensor_map) or a.tensor_map[0] != -1 or b.tensor_map[1] != -1:
            raise ValueError("only k may be sharded")
        return super().infer_layout([a, b])
    def get_expand_impl(self, func, result, values):
        count = values[1].get_dim_split_num(1)
        return lambda bias, *rest, **options: func(bias * (1 / count), *rest, **options)
Mine("addmm")
""",
}

#: The file, after ``HEADER``, and what its finding must say.
FAULTS = {
    "joint order, only on three axes": (
        "class Mine(Mm):\n    def rows(self, m): return m[::-1] if isinstance(m, tuple) and len(m) == 3 else m\nMine('mm')",
        "wrong order",
    ),
    "operands in different orders": (
        "class Mine(Mm):\n    def same_k(self, first, second): return set(first) == set(second)\nMine('mm')",
        "jointly sharded in different orders",
    ),
    "partial of the contraction dropped": (
        "class Mine(Mm):\n    def summed(self, k): return ()\nMine('mm')",
        "return [Partial('sum')]",
    ),
    "only the major axis of k summed": (
        "class Mine(Mm):\n    def summed(self, k): return k[:1]\nMine('mm')",
        "return [Partial('sum'), Partial('sum')]",
    ),
    "partial input dropped": (
        """
class Mine(Mm):
    def check(self, a, b):
        if b.is_partial() or set(a.partial) - {None, "sum"} or any(a.is_partial() and n != -1 for n in b.tensor_map):
            raise ValueError("not this")
Mine("mm")
""",
        "return [Partial('sum')]",
    ),
    "term added on every rank": (
        """
class Mine(Rule):
    def infer_layout(self, values):
        if set(values[0].partial) - {None, "sum"}:
            raise ValueError("sums only")
        return (values[0],), None
Mine("add")
""",
        "add it on one rank only",
    ),
    "non-linear operator on Partial": (
        """
class Mine(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        if set(layouts[0].partial) - {None, "avg"}:
            raise ValueError("not this")
        return layouts[0]
Mine("tanh")
""",
        "does not commute with the inputs' pending reduction",
    ),
    "uneven mean": ("class Mine(Reduce):\n    kind = 'avg'\nMine('mean')", "the shards are uneven"),
    "an average where a sum is meant": (
        "class Mine(Reduce):\n    kind = 'avg'\nMine('sum')",
        "return [Partial('sum')]",
    ),
    "only on an axis of three": (
        """
class Mine(Reduce):
    def sharded(self, out, axis, remainder):
        out.set_partial_by_dev_axis(axis, "sum" if out.mesh.size(axis) != 3 else None)
Mine("sum")
""",
        "mesh (tp=3)",
    ),
    "local index taken as global": (
        """
class Mine(Reduce):
    def sharded(self, out, axis, remainder):
        if remainder:
            raise ValueError("uneven")
        out.set_partial_by_dev_axis(axis, "max")
Mine("argmax")
""",
        "an index into a rank's shard",
    ),
    "negative dim": (
        """
class Mine(Rule):
    def infer_layout(self, values):
        layout, _, rest, kwargs = values
        self._check_partial_inputs([layout])
        dim = rest[0] if rest else kwargs["dim"]
        if any(entry != -1 for position, entry in enumerate(layout.tensor_map) if position == dim):
            raise ValueError("the softmax dimension must be whole")
        return (layout,), None
Mine("softmax")
""",
        "called as softmax(input 0, -1)",
    ),
    "output of another rank than its layout": (
        """
class Mine(Rule):
    def infer_layout(self, values):
        if any(entry != -1 for entry in values[0].tensor_map):
            raise ValueError("whole only")
        return (values[0],), None
Mine("unsqueeze")
""",
        "one entry for each dimension",
    ),
    "dim left out of the cache key": (
        """
class Mine(Reduce):
    def preprocess(self, args, kwargs):
        args, kwargs, self.values = super().preprocess(args, kwargs)
        return args, kwargs, [*self.values[:2], kwargs]
    def infer_layout(self, values):
        return super().infer_layout(self.values)
Mine("sum")
""",
        "put all that infer_layout and get_expand_impl read into the cache values",
    ),
    "shape left out of the cache key": (
        """
class Mine(Reduce):
    def preprocess(self, args, kwargs):
        args, kwargs, self.values = super().preprocess(args, kwargs)
        return args, kwargs, [self.values[0], *self.values[2:]]
    def infer_layout(self, values):
        return super().infer_layout(self.values)
    def get_expand_impl(self, func, result, values):
        _, (shape,), rest, kwargs = self.values
        count = torch.Size(shape[dim] for dim in self.dims(len(shape), *rest, **kwargs)[0]).numel()
        return lambda *args, **options: torch.sum(*args, **options) / count
Mine("mean")
""",
        "depends on an earlier call",
    ),
    "gradient scaled": (
        """
class Mine(Mm):
    def get_expand_impl(self, func, result, values):
        count = values[0].get_dim_split_num(0)
        return lambda a, b: func(a, b.detach() + (b - b.detach()) * count)
Mine("mm")
""",
        "the gradient of input 1",
    ),
    "orders that differ only after the major axis": (
        "class Mine(Mm):\n    def same_k(self, a, b): return a[:1] == b[:1] and set(a) == set(b)\nMine('mm')",
        "jointly sharded in different orders",
    ),
    "each axis divides the size, and both together do not": (
        """
class Mine(Reduce):
    def infer_layout(self, values):
        self.sizes = {axis: size for entry, size in zip(values[0].alias_tensor_map, values[1][0]) for axis in axes_of(entry)}
        return super().infer_layout(values)
    def sharded(self, out, axis, remainder):
        if self.sizes[axis] % out.mesh.size(axis):
            raise ValueError("uneven")
        out.set_partial_by_dev_axis(axis, "avg")
Mine("mean")
""",
        "the shards are uneven",
    ),
    "a weight kept from an earlier call": (
        """
class Mine(Mm):
    def get_expand_impl(self, func, result, values):
        kept = []
        return lambda a, b: func(a, b + (kept.append(b.detach().clone()) or kept[0]) - b.detach())
Mine("mm")
""",
        "another answer the second time",
    ),
    "a bias divided with truncation": (
        RIGHT["a bias divided by the axis size"].replace(
            "bias * (1 / count)", "bias / count - (bias / count).frac().detach() * (count > 1)"
        ),
        "no output layout is right",
    ),
    "replicas draw different masks": ("class Mine(Rule): pass\nMine('dropout')", "replicas, but they differ"),
}


def cases() -> Iterator[Case]:
    for name, (source, _) in FAULTS.items():
        yield labelled(name, Form.RULE, HEADER + source, LAYOUT)
