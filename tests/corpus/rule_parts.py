"""Correct rules for torch operators, as the text of rule files. ``rules`` varies them."""

from . import rule_faults

HEADER = (
    rule_faults.HEADER
    + """
import torch.nn.functional as F
from hyper_parallel import collectives
from hyper_parallel.core.dtensor.base import GradientHints

LINEAR, MONOTONIC = {"sum": "sum", "avg": "avg"}, {"max": "max", "min": "min"}
REVERSED, ANY = {"max": "min", "min": "max"}, {**LINEAR, **MONOTONIC, "prod": "prod"}

def require(condition):
    if not condition:
        raise ValueError("not these inputs")

def splitting(layout, dim):
    return axes_of(layout.alias_tensor_map[dim])

def pending(layout):
    return [axis for axis, kind in zip(layout.alias_name, layout.partial) if kind]

def leads(layout, axes):
    return not any(layout.mesh.get_local_rank(axis) for axis in axes)

def offset(layout, axes, size):
    start = 0
    for axis in axes:
        step = -(-size // layout.mesh.size(axis))
        first = min(step * layout.mesh.get_local_rank(axis), size)
        start, size = start + first, min(step, size - first)
    return start

def reduced(tensor, layout, axes):
    for axis in axes:
        tensor = collectives.all_reduce(tensor, layout.mesh.get_group(axis))
    return tensor

class Like(Rule):
    '''The output lies as the input does.'''
    passes = {}
    def kinds(self, *rest, **options): return self.passes
    def whole(self, *rest, **options): return []
    def entries(self, entries, shape, *rest, **options): return entries
    def kept(self, layout): return pending(layout)
    def infer_layout(self, values):
        layout, (shape,), rest, options = values
        kinds = self.kinds(*rest, **options)
        require(set(layout.partial) <= {None, *kinds})
        require(not any(splitting(layout, dim) for dim in self.whole(*rest, **options)))
        out = layout(*self.entries(list(layout.alias_tensor_map), shape, *rest, **options))
        for axis in self.kept(layout):
            out.set_partial_by_dev_axis(axis, kinds[layout.get_partial_by_dev_id(axis)])
        return (out,), None

class Keyed:
    '''The rule reads all the values, and the cache sees only what key() keeps of them.'''
    def preprocess(self, args, kwargs):
        args, kwargs, self.values = super().preprocess(args, kwargs)
        return args, kwargs, self.key(*self.values)
    def infer_layout(self, key): return super().infer_layout(self.values)
    def get_expand_impl(self, func, result, key): return super().get_expand_impl(func, result, self.values)
"""
)

TRANSPOSE = """
class Mine(Like):
    passes = ANY
    def entries(self, entries, shape, first, second):
        entries[first], entries[second] = entries[second], entries[first]
        return entries
Mine("transpose")
"""
PERMUTE = """
class Mine(Like):
    passes = ANY
    def entries(self, entries, shape, dims): return [entries[dim] for dim in dims]
Mine("permute")
"""
UNSQUEEZE = """
class Mine(Like):
    passes = ANY
    def entries(self, entries, shape, dim):
        entries.insert(dim % (len(shape) + 1), "None")
        return entries
Mine("unsqueeze")
"""
SQUEEZE = """
class Mine(Like):
    passes = ANY
    def gone(self, shape, dims=None):
        listed = range(len(shape)) if dims is None else dims if isinstance(dims, tuple) else [dims]
        return [dim % len(shape) for dim in listed if shape[dim] == 1]
    def entries(self, entries, shape, *rest):
        gone = self.gone(shape, *rest)
        require(all(entries[dim] == "None" for dim in gone))
        return [entry for dim, entry in enumerate(entries) if dim not in gone]
    def get_expand_impl(self, func, result, values):
        gone = self.gone(values[1][0], *values[2])
        return lambda x, *rest: x.squeeze(gone)
Mine("squeeze")
"""
SCALE = """
class Mine(Like):
    def kinds(self, factor): return {**LINEAR, **(MONOTONIC if factor > 0 else REVERSED)}
Mine("mul")
"""
SHIFT = """
class Mine(Like):
    passes = {"sum": "sum"}
    def get_expand_impl(self, func, result, values):
        first = leads(values[0], pending(values[0]))
        return lambda x, term: func(x, term * first)
Mine("add")
"""
PAD = """
class Mine(Like):
    def kinds(self, widths, mode='constant', value=None): return {"avg": "avg", **MONOTONIC} if value else LINEAR
    def whole(self, widths, **options): return [-1 - at // 2 for at, width in enumerate(widths) if width]
Mine("pad")
"""
LINEAR_LAYER = """
class Mine(Mm):
    operands = 3
    def preprocess(self, args, kwargs):
        require(len(args) == 3 and args[0].ndim == 2)
        return super().preprocess(args, kwargs)
    def infer_layout(self, values):
        x, weight, bias = values[:3]
        self._check_partial_inputs([weight, bias])
        require(splitting(bias, 0) == splitting(weight, 0))
        require(not set(splitting(x, 0)) & set(splitting(weight, 0)))
        return super().infer_layout([x, weight(*weight.alias_tensor_map[::-1])])
    def get_expand_impl(self, func, result, values):
        x = values[0]
        share = leads(x, splitting(x, 1))
        return lambda x, weight, bias: func(x, weight, bias * share)
Mine("linear")
"""
TRIL = """
class Mine(Like):
    passes = LINEAR
    def get_expand_impl(self, func, result, values):
        layout, (shape,), rest, _ = values
        row, column = (offset(layout, splitting(layout, dim), shape[dim]) for dim in (-2, -1))
        return lambda x, diagonal=0: func(x, diagonal + row - column)
Mine("tril")
"""
EMBEDDING = """
class Mine(Rule):
    operands = 2
    def infer_layout(self, values):
        ids, table, _, rest, options = values
        self._check_partial_inputs([ids, table])
        used = [axis for layout in (ids, table) for entry in layout.alias_tensor_map for axis in axes_of(entry)]
        require(options['padding_idx'] is options['max_norm'] is None and not options['scale_grad_by_freq'])
        require(len(used) == len(set(used)))
        out = ids(*ids.alias_tensor_map, table.alias_tensor_map[1])
        for axis in splitting(table, 0):
            out.set_partial_by_dev_axis(axis, "sum")
        return (out,), None
    def get_expand_impl(self, func, result, values):
        layout, size = values[1], values[2][1][0]
        def kernel(ids, table, **options):
            start = offset(layout, splitting(layout, 0), size)
            mine = (ids >= start) & (ids < start + len(table))
            return func(torch.where(mine, ids - start, len(table)), F.pad(table, (0, 0, 0, 1)))
        return kernel
Mine("embedding")
"""
ARGMAX = """
class Mine(Reduce):
    def infer_layout(self, values):
        require(values[2] and len(splitting(values[0], values[2][0])) < 2)
        return super().infer_layout(values)
    def sharded(self, out, axis, remainder): require(not remainder)
    def get_expand_impl(self, func, result, values):
        layout, _, (dim,), _ = values
        if not splitting(layout, dim):
            return None
        group = layout.mesh.get_group(splitting(layout, dim)[0])
        def kernel(x, dim, keepdim=False):
            best, index = x.detach().max(dim, keepdim)
            index = index + group.rank() * x.shape[dim]
            best, index = (collectives.all_gather(each[None], group) for each in (best, index))
            return index.gather(0, best.argmax(0)[None])[0]
        return kernel
Mine("argmax")
"""
CUMSUM = """
class Mine(Like):
    passes = LINEAR
    def get_expand_impl(self, func, result, values):
        layout, _, (dim,), _ = values
        axes = splitting(layout, dim)
        require(len(axes) < 2)
        if not axes:
            return None
        group = layout.mesh.get_group(axes[0])
        def kernel(x, dim):
            totals = collectives.all_gather(x.sum(dim, keepdim=True)[None], group)
            return func(x, dim) + totals[: group.rank()].sum(0)
        return kernel
Mine("cumsum")
"""
REDUCED_SUM = """
class Mine(Reduce):
    def sharded(self, out, axis, remainder): pass
    def get_expand_impl(self, func, result, values):
        layout, (shape,), rest, options = values
        axes = [axis for dim in self.dims(len(shape), *rest, **options)[0] for axis in splitting(layout, dim)]
        return lambda x, *rest, **options: reduced(func(x, *rest, **options), layout, axes)
Mine("sum")
"""
MEAN = """
class Mine(Reduce):
    def get_expand_impl(self, func, result, values):
        layout, (shape,), rest, options = values
        dims = self.dims(len(shape), *rest, **options)[0]
        count = torch.Size(shape[dim] for dim in dims).numel()
        return lambda x, *rest, **options: torch.sum(x, *rest, **options) / count
Mine("mean")
"""
AMAX = """
class Mine(Reduce):
    kind = "max"
    def get_expand_impl(self, func, result, values):
        _, (shape,), rest, options = values
        dims = self.dims(len(shape), *rest, **options)[0]
        def kernel(x, *rest, **options):
            lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
            for dim in (dim for dim in dims if not x.shape[dim]):
                x = F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, 1), value=lowest)
            return func(x, *rest, **options)
        return kernel
Mine("amax")
"""
MAXIMUM = """
class Mine(Rule):
    operands = 2
    def alike(self, first, second): return first == second
    def infer_layout(self, values):
        a, b, shapes = values[:3]
        self._check_partial_inputs([a, b])
        require(shapes[0] == shapes[1])
        require(all(self.alike(splitting(a, dim), splitting(b, dim)) for dim in range(len(shapes[0]))))
        return (a,), None
Mine("maximum")
"""
BMM = """
class Mine(Rule):
    operands = 2
    def infer_layout(self, values):
        a, b = values[:2]
        self._check_partial_inputs([a, b])
        require(splitting(a, 0) == splitting(b, 0))
        require(not (splitting(a, 2) or splitting(b, 1) or splitting(b, 2)))
        return (a(*a.alias_tensor_map),), None
Mine("bmm")
"""
