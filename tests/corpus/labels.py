"""Kinds and blames of the faults in the ``FAULTS`` tables. A fault that is not named here is of ``Kind.OTHER``."""

from .case import COMMUNICATION, COMPUTATION, FUSION, Case, Form, Kind

# fmt: off
KINDS = {
    Kind.JOINT_ORDER: [
        "joint order, only on three axes", "joint order", "the group major, not minor", "a group that is not innermost",
    ],
    Kind.OPERAND_ORDERS: [
        "operands in different orders", "orders that differ only after the major axis", "order of k ignored",
    ],
    Kind.WRONG_GROUP: [
        "a process group is taken for the last axis", "the job's rank for the group's", "the group ignored",
        "backward over the whole job", "ignores its group", "wrong world_size",
        "a linear layer's backward over the whole job",
    ],
    Kind.PARTIAL_DROPPED: [
        "partial of the contraction dropped", "only the major axis of k summed", "partial input dropped",
        "only on an axis of three", "partial dropped", "a pending sum over k forgotten",
    ],
    Kind.TERM_ON_EVERY_RANK: [
        "term added on every rank", "a bias divided with truncation", "bias on every rank of a pending sum",
        "bias on every rank",
    ],
    Kind.NON_LINEAR: ["non-linear operator on Partial"],
    Kind.UNEVEN: ["uneven mean", "each axis divides the size, and both together do not", "uneven blocks"],
    Kind.LOCAL_INDEX: ["local index taken as global"],
    Kind.OUTPUT_RANK: ["output of another rank than its layout"],
    Kind.CACHE: [
        "dim left out of the cache key", "shape left out of the cache key", "flag left out of the cache key",
        "cached shape drifts",
    ],
    Kind.GRADIENT: [
        "gradient scaled", "gradient cut", "a whole gradient that backward never asked for", "a gradient not reduced",
        "a gradient doubled", "a gradient's strides ignored", "a gradient accumulated in fp16",
        "a local gradient, on several ranks", "no gradient for gamma", "wrong gradient", "the wrong gradient left out",
        "a linear layer's gradient written to", "a linear layer's gradient taken as contiguous",
    ],
    Kind.REDUCTION: [
        "an average where a sum is meant", "average for a sum", "an average", "reduced twice", "a hop short",
        "added twice", "a maximum", "max for sum",
    ],
    Kind.TAIL: [
        "a tail of one block lost", "a tail of k", "a tail of n", "a tail of m", "one step of a long k",
        "a whole last tile", "tiles off the diagonal", "a tile dropped only when overlapped", "a gradient's tail",
        "a tail refused", "rows past 512", "columns past 512", "a path for whole tiles", "last k dropped",
        "one element of a gradient's last tile",
    ],
    Kind.STATE: [
        "a weight kept from an earlier call", "the buffer of the call before", "a cached weight", "a cached result",
        "one output buffer", "saved rows overwritten", "stale weight", "a flag that is never reset",
        "only the first launch writes", "a linear layer's saved rows overwritten", "saved rows reused by backward",
        "a linear layer's saved rows reused by backward",
    ],
    Kind.BRANCHES: ["one rank refuses", "a rank with no rows stays away"],
    Kind.WRITE_AFTER_READ: ["buffer reused early"],
    Kind.SIGNAL: ["a sleep for a wait", "no wait"],
    Kind.MISPLACED: [
        "blocks reversed", "one rank's blocks swapped", "a block missing", "a block never written", "rows interleaved",
        "the gathered output reversed", "the neighbour's rows", "heads in the wrong order", "a path for large messages",
        "moved, with no one-rank run", "rank 0's weight for all", "its own scale for all",
        "rows by source, not by expert", "rolled rows", "a bias that does not lie as n does",
        "scales that lie anywhere", "a norm's residual that lies anywhere", "experts that lie anywhere",
        "weights that lie anywhere", "tokens apart from their ids",
    ],
    Kind.NUMERICS: [
        "replicas that differ", "accumulated in bf16", "accumulated in fp16, in a long tile and a short one",
        "fp32 by way of bf16", "bf16 by way of fp16", "truncated", "an overflow clamped", "NaN swallowed", "NaN spread",
        "a narrow wire", "a shuffled sum", "a shuffled ring", "accumulates in bf16", "swallows NaN", "clamps infinity",
        "wavers", "scales in FP8", "a linear layer by way of fp16",
    ],
}
#: Where a test expects no blame, or asks for none, the fault still lies somewhere.
BLAMES = {
    COMPUTATION: [
        "one element on one rank", "wrong, with no one-rank run", "input written", "stale weight",
    ],
    COMMUNICATION: [
        "no wait", "buffer reused early", "wrong gradient", "wrong world_size",
        "a rank with no rows stays away",
    ],
    FUSION: ["a local gradient, on several ranks"],
}
# fmt: on
_KIND_OF = {name: kind for kind, names in KINDS.items() for name in names}
_BLAME_OF = {name: blame for blame, names in BLAMES.items() for name in names}
#: Blocks of another group make the kernel raise.
_MAY_CRASH = ("the group ignored", "backward over the whole job")


def labelled(
    name: str, form: Form, source: str, blame: str | None, shows_as: str = "", dtype: str | None = None
) -> Case:
    crashes = shows_as in ("crash", "nothing-checked") or name in _MAY_CRASH
    return Case(name, form, _KIND_OF.get(name, Kind.OTHER), source, blame or _BLAME_OF[name], dtype, crashes)
