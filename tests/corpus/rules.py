"""Rules for torch operators: correct ones, and faults that differ from one of them in one place."""

from collections.abc import Iterator

from . import rule_parts as parts
from .case import LAYOUT, Case, Form, Kind, edited
from .rule_faults import RIGHT as TESTED


def passing(operator: str, kinds: str) -> str:
    return f"class Mine(Like):\n    passes = {kinds}\nMine({operator!r})"


def adding(source: str, *methods: str) -> str:
    head, _, call = source.replace("): pass\nMine(", "):\nMine(").rpartition("\nMine(")
    return "\n    ".join([head, *methods]) + f"\nMine({call}"


def keyed(source: str, key: str) -> str:
    """Only ``key`` reaches the cache."""
    head, _, call = source.rpartition("\nMine(")
    return (
        f"{head}\nclass Top(Keyed, Mine):\n    def key(self, layout, shapes, rest, options): return {key}\nTop({call}"
    )


def mm(*methods: str) -> str:
    return adding(TESTED["mm"], *methods)


def kernel(expression: str) -> str:
    return f"def get_expand_impl(self, func, result, values): return lambda a, b: {expression}"


_ADDMM = TESTED["a bias divided by the axis size"]
_COUNT = "count = values[1].get_dim_split_num(1)"
_IN_MESH_ORDER = "tuple(sorted(axes_of(entry), key='dp cp tp'.index)) or 'None'"
_BY_LOCAL_MEAN = "torch.mean(x, *rest, **options){} * (torch.Size(x.shape[dim] for dim in dims).numel() / count)"
_SUM_OVER_COUNT = "torch.sum(x, *rest, **options) / count"
_START = "offset(layout, splitting(layout, 0), size)"
_SHARE = "leads(x, splitting(x, 1))"
_ONE_PENDING_FACTOR = (
    "def check(self, a, b): require(set(a.partial) <= {None, 'sum', 'avg'} and not b.is_partial() "
    "and not set(pending(a)) & set(splitting(b, 1)))",
    "def infer_layout(self, values):",
    "    (out,), _ = super().infer_layout(values)",
    "    for axis in pending(values[0]): out.set_partial_by_dev_axis(axis, values[0].get_partial_by_dev_id(axis))",
    "    return (out,), None",
)

FAULTS = {
    Kind.JOINT_ORDER: {
        "transpose sorts joint axes into mesh order": edited(
            parts.TRANSPOSE, "return entries", f"return [{_IN_MESH_ORDER} for entry in entries]"
        ),
        "tril takes its offset in mesh order": edited(
            parts.TRIL, "splitting(layout, dim)", "sorted(splitting(layout, dim), key=layout.alias_name.index)"
        ),
    },
    Kind.OPERAND_ORDERS: {
        "maximum compares sets of axes": edited(parts.MAXIMUM, "first == second", "set(first) == set(second)"),
        "bmm compares the batch's axes as sets": edited(
            parts.BMM, "splitting(a, 0) == splitting(b, 0)", "set(splitting(a, 0)) == set(splitting(b, 0))"
        ),
    },
    Kind.WRONG_GROUP: {
        "cumsum gathers over the last axis": edited(
            parts.CUMSUM, "get_group(axes[0])", "get_group(layout.alias_name[-1])"
        ),
    },
    Kind.PARTIAL_DROPPED: {
        "transpose keeps two pending axes at most": adding(
            parts.TRANSPOSE, "def kept(self, layout): return pending(layout)[:2]"
        ),
    },
    Kind.TERM_ON_EVERY_RANK: {
        "add looks at one pending axis only": edited(parts.SHIFT, "pending(values[0]))", "pending(values[0])[-1:])"),
        "pad fills every piece of a sum": edited(
            parts.PAD, '{"avg": "avg", **MONOTONIC} if value else LINEAR', "LINEAR"
        ),
        "linear's bias once along the major axis only": edited(
            parts.LINEAR_LAYER, _SHARE, "leads(x, splitting(x, 1)[:1])"
        ),
    },
    Kind.NON_LINEAR: {
        "neg keeps a pending max": passing("neg", "{**LINEAR, **MONOTONIC}"),
        "mul ignores the factor's sign": edited(parts.SCALE, "factor > 0", "True"),
        "a cast to integers keeps a pending sum": passing("long", "{'sum': 'sum'}"),
        "relu6 keeps a pending average": passing("relu6", "{'avg': 'avg'}"),
        "gelu taken for monotonic": passing("gelu", "MONOTONIC"),
        "hardswish taken for monotonic": passing("hardswish", "{'min': 'min'}"),
        "softshrink keeps a pending sum": passing("softshrink", "{'sum': 'sum'}"),
        "nan_to_num keeps a pending sum": passing("nan_to_num", "{'sum': 'sum'}"),
    },
    Kind.UNEVEN: {
        "an empty shard's mean is NaN": edited(parts.MEAN, _SUM_OVER_COUNT, _BY_LOCAL_MEAN.format("")),
        "an empty shard's maximum is zero": edited(parts.AMAX, "value=lowest", "value=0"),
        "the vocabulary starts at rank times local size": edited(
            parts.EMBEDDING, _START, "layout.get_split_id(0) * len(table)"
        ),
        "offsets as if joint shards were cut at once": edited(
            parts.EMBEDDING, _START, "layout.get_split_id(0) * -(-size // layout.get_dim_split_num(0))"
        ),
    },
    Kind.LOCAL_INDEX: {
        "tril forgets the columns' offset": edited(parts.TRIL, "row - column", "row"),
        "embedding takes ids for local rows": edited(parts.EMBEDDING, _START, "0"),
        "argmax forgets its offset": edited(parts.ARGMAX, "group.rank() * x.shape[dim]", "0"),
        "argmax gives ties to the last rank": edited(
            parts.ARGMAX, "best.argmax(0)", "(len(best) - 1 - best.flip(0).argmax(0))"
        ),
    },
    Kind.OUTPUT_RANK: {
        "squeeze drops a shard of length one": edited(parts.SQUEEZE, "x.squeeze(gone)", "x.squeeze(*rest)"),
        "sum ignores keepdim": adding(
            TESTED["sum"], "def dims(self, *args, **options): return super().dims(*args, **options)[0], False"
        ),
    },
    Kind.CACHE: {
        "permute's key holds its dims sorted": keyed(parts.PERMUTE, "[layout, shapes, sorted(rest[0])]"),
        "mul's key lacks the factor": keyed(parts.SCALE, "[layout, shapes]"),
        "the key lacks the pending reductions": keyed(parts.TRANSPOSE, "[layout.tensor_map, shapes, rest]"),
        "tril's key lacks the shape": keyed(parts.TRIL, "[layout, rest]"),
        "the rule's own cache lacks the mesh": edited(
            _ADDMM, _COUNT, "count = vars(self).setdefault(str(values[1].tensor_map), values[1].get_dim_split_num(1))"
        ),
    },
    Kind.GRADIENT: {
        "a weight's gradient called replicated": mm(
            "def gradient_hints(self, result, values): return GradientHints(reduced_axes=(0,))"
        ),
        "no gradient from a short shard": mm(
            kernel("func(a, b if len(a) * values[0].get_dim_split_num(0) >= values[2][0][0] else b.detach())")
        ),
        "a bias's gradient on every rank": edited(
            parts.LINEAR_LAYER, "bias * share", "bias - bias.detach() * (not share)"
        ),
    },
    Kind.REDUCTION: {
        "reduced, and still called pending": edited(
            parts.REDUCED_SUM, "remainder): pass", "remainder): super().sharded(out, axis, 0)"
        ),
    },
    Kind.BRANCHES: {
        "an empty shard skips the all-reduce": edited(
            parts.REDUCED_SUM, "layout, axes)", "layout, axes if x.numel() else [])"
        ),
    },
    Kind.OTHER: {
        "unsqueeze inserts a negative dim too early": edited(parts.UNSQUEEZE, "dim % (len(shape) + 1)", "dim")
    },
}

RIGHT = {
    Kind.JOINT_ORDER: {
        "transpose": parts.TRANSPOSE,
        "permute": parts.PERMUTE,
        "t": "class Mine(Like):\n    passes = ANY\n    def entries(self, entries, shape): return entries[::-1]\nMine('t')",
        "transpose moves an axis of one rank to the front": edited(
            parts.TRANSPOSE,
            "return entries",
            "return [tuple(sorted(axes_of(entry), key=lambda axis: self.mesh.size(axis) > 1)) or 'None' for entry in entries]\n"
            "    def preprocess(self, args, kwargs):\n"
            "        self.mesh = args[0].device_mesh\n"
            "        return super().preprocess(args, kwargs)",
        ),
        "mm refuses joint rows": mm("def rows(self, m): return require(len(axes_of(m)) < 2) or m"),
    },
    Kind.OPERAND_ORDERS: {
        "mm": TESTED["mm"],
        "maximum": parts.MAXIMUM,
        "bmm": parts.BMM,
        "mm ignores where an axis of one rank stands in k": mm(
            "def check(self, a, b): self.mesh = super().check(a, b) or a.mesh",
            "def same_k(self, *both): return len({(frozenset(k), *(x for x in k if self.mesh.size(x) > 1)) for k in both}) == 1",
        ),
    },
    Kind.WRONG_GROUP: {
        "cumsum carries over the sharding axis": parts.CUMSUM,
        "cumsum keeps its groups by mesh and axis": edited(
            parts.CUMSUM,
            "layout.mesh.get_group(axes[0])",
            "vars(self).setdefault(str((layout.mesh_shape, axes)), layout.mesh.get_group(axes[0]))",
        ),
    },
    Kind.PARTIAL_DROPPED: {
        "sum": TESTED["sum"],
        "mm keeps a factor's pending reduction": mm(*_ONE_PENDING_FACTOR),
        "sum drops a Partial on an axis of one rank": adding(
            TESTED["sum"], "def sharded(self, out, axis, _): out.mesh.size(axis) == 1 or super().sharded(out, axis, 0)"
        ),
        "mm reduces in its kernel": mm(
            "def summed(self, k): return ()", kernel("reduced(func(a, b), values[0], splitting(values[0], 1))")
        ),
    },
    Kind.TERM_ON_EVERY_RANK: {
        "a bias divided by the axis size": _ADDMM,
        "add on the first rank": parts.SHIFT,
        "add on every rank of an average or a maximum": passing("add", "{'avg': 'avg', **MONOTONIC}"),
        "pad": parts.PAD,
        "sub on the first rank": parts.SHIFT.replace('Mine("add")', 'Mine("sub")'),
        "linear's bias on the first rank": parts.LINEAR_LAYER,
        "linear's bias on the last rank": edited(
            parts.LINEAR_LAYER, _SHARE, "x.get_split_id(1) == x.get_dim_split_num(1) - 1"
        ),
    },
    Kind.NON_LINEAR: {
        "relu in the older protocol": TESTED["older protocol"],
        "neg turns a maximum into a minimum": passing("neg", "{**LINEAR, **REVERSED}"),
        "mul by a signed factor": parts.SCALE,
        "a cast to integers keeps a maximum": passing("long", "MONOTONIC"),
        "relu6 keeps a maximum": passing("relu6", "MONOTONIC"),
        "abs keeps a product": passing("abs", "{'prod': 'prod'}"),
        "reciprocal keeps a product": passing("reciprocal", "{'prod': 'prod'}"),
        "erfc turns a maximum into a minimum": passing("erfc", "REVERSED"),
        "isneginf keeps nothing pending": passing("isneginf", "{}"),
        "floor keeps a maximum": passing("floor", "MONOTONIC"),
        "square keeps a product": passing("square", "{'prod': 'prod'}"),
        "sign keeps a product and a maximum": passing("sign", "{'prod': 'prod', **MONOTONIC}"),
        "nan_to_num keeps nothing pending": passing("nan_to_num", "{}"),
    },
    Kind.UNEVEN: {
        "mean of even shards": TESTED["mean of even shards"],
        "mean as a sum over the whole count": parts.MEAN,
        "mean of local means, weighted": edited(parts.MEAN, _SUM_OVER_COUNT, _BY_LOCAL_MEAN.format(".nan_to_num()")),
        "amax pads an empty shard": parts.AMAX,
    },
    Kind.LOCAL_INDEX: {
        "tril shifts its diagonal": parts.TRIL,
        "triu shifts its diagonal": parts.TRIL.replace("tril", "triu"),
        "tril of whole matrices": adding(passing("tril", "LINEAR"), "def whole(self, *rest): return [-2, -1]"),
        "embedding over a sharded vocabulary": parts.EMBEDDING,
        "argmax over a sharded dimension": parts.ARGMAX,
        "argmax over whole dimensions": "class Mine(Reduce):\n    def sharded(self, *_): require(False)\nMine('argmax')",
    },
    Kind.OUTPUT_RANK: {"squeeze by the global shape": parts.SQUEEZE, "unsqueeze": parts.UNSQUEEZE},
    Kind.OTHER: {
        "softmax over a whole dimension": adding(
            passing("softmax", "{}"), "def whole(self, dim, **options): return [dim]"
        ),
        "flip of whole dimensions": adding(passing("flip", "ANY"), "def whole(self, dims): return dims"),
    },
    Kind.CACHE: {
        "transpose's key holds its dims sorted": keyed(parts.TRANSPOSE, "[layout, sorted(rest)]"),
        "mul's key holds only the factor's sign": keyed(parts.SCALE, "[layout, rest[0] > 0]"),
        "tril's key lacks the diagonal": keyed(parts.TRIL, "[layout, shapes]"),
        "the rule's own cache holds the mesh": edited(
            _ADDMM,
            _COUNT,
            "count = vars(self).setdefault(str((values[1].mesh_shape, values[1].tensor_map)), values[1].get_dim_split_num(1))",
        ),
    },
    Kind.GRADIENT: {
        "mm as a transposed product": mm(kernel("func(b.t(), a.t()).t()")),
        "mm recomputed in backward": mm(
            kernel("func(a, b.detach()) + func(a.detach(), b) - func(a.detach(), b.detach())")
        ),
    },
    Kind.REDUCTION: {
        "sum reduced in its kernel": parts.REDUCED_SUM,
        "mm scaled up into an average": mm(
            "def infer_layout(self, values):",
            "    (out,), _ = super().infer_layout(values)",
            "    for axis in pending(out): out.set_partial_by_dev_axis(axis, 'avg')",
            "    return (out,), None",
            kernel("func(a, b) * values[0].get_dim_split_num(1)"),
        ),
    },
    Kind.BRANCHES: {
        "an empty shard skips only its product": mm(
            kernel("func(a, b) if a.numel() else a.sum(1, keepdim=True) * b.sum(0)")
        ),
    },
}


def cases() -> Iterator[Case]:
    for table, blame in ((FAULTS, LAYOUT), (RIGHT, None)):
        for kind, sources in table.items():
            for name, source in sources.items():
                yield Case(name, Form.RULE, kind, parts.HEADER + source, blame)
