"""The cases that have a name, as data. A kernel gets each one whose needs its operator meets."""

from dataclasses import dataclass, replace
from typing import Any

from . import scenarios as s
from .choices import Choices, read_choices
from .formats import Scheme

LAYERS = ("computation", "communication", "fused")
COMPUTING, MOVING, FUSED = ("computation", "fused"), ("communication", "fused"), ("fused",)

#: By the names of an operator's sizes: one rank's, where a dimension that is scattered is this long for each rank.
#: 523 is a prime past a tile of 512. "usual" and "other" differ in every dimension.
SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "mkn": {
        "usual": (7, 35, 19),
        "other": (10, 48, 24),
        "aligned": (16, 256, 32),
        "small": (1, 5, 3),
        "tails": (37, 139, 67),
        "more-rows": (59, 139, 67),
        "wide": (131, 24, 139),
        "tail-m": (523, 24, 24),
        "tail-k": (8, 523, 16),
        "tail-n": (8, 40, 523),
        "long-k": (2, 4107, 16),
        "blocks": (5, 272, 136),
        "large": (256, 512, 256),
        "large-tails": (261, 267, 269),
        "one-over": (129, 257, 257),
        "one-short": (127, 255, 255),
    },
    "mn": {
        "usual": (7, 19),
        "other": (10, 24),
        "aligned": (16, 32),
        "small": (1, 3),
        "tails": (37, 67),
        "tail-m": (523, 8),
        "tail-n": (2, 4107),
        "large": (256, 512),
        "large-tails": (261, 267),
        "one-over": (257, 257),
        "one-short": (255, 255),
    },
    "shd": {
        "usual": (5, 2, 19),
        "other": (6, 3, 24),
        "aligned": (16, 2, 128),
        "small": (1, 1, 3),
        "tails": (19, 3, 35),
        "tail-s": (523, 1, 8),
        "tail-h": (2, 67, 8),
        "tail-d": (3, 2, 523),
        "large": (128, 4, 128),
        "large-tails": (67, 5, 131),
        "one-over": (129, 1, 129),
        "one-short": (127, 1, 127),
    },
}
#: Smaller ones for Triton's interpreter, which is slow.
INTERPRETED_SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "mkn": {"large": (64, 64, 128), "large-tails": (67, 35, 131), "one-over": (33, 33, 65), "one-short": (31, 31, 63)},
    "mn": {"large": (64, 128), "large-tails": (67, 131), "one-over": (33, 65), "one-short": (31, 63)},
    "shd": {"large": (32, 4, 64), "large-tails": (35, 2, 67), "one-over": (33, 1, 65), "one-short": (31, 1, 63)},
}


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    scenario: s.Scenario
    layers: tuple[str, ...]
    #: The names of its two shapes, or their places among those that the file declares.
    shapes: tuple[str | int, str | int] = ("usual", "other")
    #: The traits that the operator must have, as ``plan.traits_of`` gives them.
    needs: str = ""
    #: The declarations that may rule it out.
    unless: str = ""
    least_ranks: int = 1
    #: Whether one dtype answers its question for all.
    once: bool = False
    #: Whether a survey runs it for every operator.
    is_key: bool = False
    #: What to tell the author of a kernel that fails it.
    fix: str | None = None
    #: Two sub-groups run at once: "spread" over the job, or of "neighbours".
    groups: str | None = None
    routing: str = "skewed"
    batch: int | None = None

    # The plan fills in the rest.
    scheme: Scheme | None = None
    keywords: tuple[str, ...] = ()
    #: Whether its name lists choices from the operator's domain.
    is_derived: bool = False
    #: Why it cannot be run.
    skipped: str | None = None
    #: To learn what a refusal is about: a backward case's calls, on inputs that require no grad.
    forward_only: bool = False

    @property
    def is_backward(self) -> bool:
        return self.name.startswith("backward")

    @property
    def is_about_ranks(self) -> bool:
        return bool(self.groups or self.least_ranks > 1 or self.name in ("aligned", "small", "determinism", "backward"))

    @property
    def choices(self) -> Choices:
        return read_choices(self.name) if self.is_derived else {}


def _shape(name: str, about: str, needs: str = "") -> Case:
    return Case(name, about, s.placement_and_rounding, LAYERS, (name, name), needs)


def _large(name: str, about: str) -> Case:
    return Case(name, about, s.one_pass, FUSED, (name, name), once=True)


def _routing(name: str, about: str) -> Case:
    return Case(name, about, s.another_input, LAYERS, needs="experts", fix=_ANY_COUNT, routing=name)


def _backward(name: str, about: str, scenario: s.Scenario = s.one_backward, **rest: object) -> Case:
    case = replace(Case(f"backward{name}", about, scenario, FUSED, once=True), **rest)  # type: ignore[arg-type]
    return replace(case, needs=f"gradients {case.needs}", unless=f"BACKWARD {case.unless}")


ROUTINGS = ("empty-experts", "empty-rank", "one-hot-expert")
ACCUMULATE = "accumulate the whole local product in fp32, and round once; or declare ROUNDS_EVERY_K, if that is meant"
USE_THE_GROUP = "pass the group to every call, and take rank and size from it; or declare SUBGROUPS = False"
_ANY_COUNT = "any count may be 0, and a rank with no rows must still take part in the exchange"
_ALWAYS: dict[str, Any] = {"layers": COMPUTING, "once": False}

PLAIN_COLLECTIVES = Case(
    "plain-collectives",
    "torch.distributed's own collectives, on which the baseline rests",
    s.plain_collectives,
    ("communication",),
)
TWICE = _backward(
    "-twice",
    "A second backward through one call, as under retain_graph. A kernel may refuse it.",
    s.backward_twice,
    fix="leave what forward saved unchanged, as retain_graph needs; or raise on a second backward",
)
#: The plan makes one of each for every format with its scales, and for every optional keyword.
SCHEME = Case(
    "<format>-<scales>",
    "A quantised format with its scales, as int8-per-tensor",
    s.another_input,
    LAYERS,
    ("tails", "tails"),
    is_key=True,
)
KEYWORD = Case(
    "<keyword>",
    "An optional keyword: bias, epsilon or quantise",
    s.another_input,
    COMPUTING,
    ("tails", "tails"),
    is_key=True,
)

CASES = [
    _shape("aligned", "Whole tiles"),
    _shape("small", "Less than a tile in every dimension"),
    _shape("tails", "A ragged last tile in every dimension"),
    *(_shape(f"tail-{dim}", f"A tail past 512 in {dim}", needs=dim) for dim in "mknsd"),
    _shape("tail-h", "67 heads"),
    _shape("long-k", "k is 4,107"),
    _large("large", "256 or more in every dimension at once; a quarter to a half of that in Triton's interpreter"),
    _large("large-tails", "The same, with ragged tiles"),
    _large("one-over", "The least that a tile can leave over, in every dimension at once"),
    _large("one-short", "The most that a tile can leave over, in every dimension at once"),
    PLAIN_COLLECTIVES,
    Case(
        "standards",
        "Positive and signed values under the published standards, beside the unfused baseline",
        s.standards,
        COMPUTING,
        ("aligned", "usual"),
        is_key=True,
    ),
    Case(
        "accumulation",
        "Integers whose running sum only fp32 holds",
        s.accumulation,
        COMPUTING,
        ("tails", "long-k"),
        needs="matmul unquantised",
        unless="--standard ROUNDS_EVERY_K",
        fix=ACCUMULATE,
    ),
    Case(
        "extremes",
        "Very large and very small values, overflow in fp16, and a rank whose input is zero",
        s.extremes,
        COMPUTING,
        needs="unquantised",
    ),
    Case(
        "nan-and-infinity",
        "They reach exactly the outputs that they should. A combine gets NaN only.",
        s.nan_and_infinity,
        COMPUTING,
        needs="unquantised",
    ),
    Case(
        "strides",
        "Transposed, padded, spaced and offset inputs, whose gaps hold NaN; and ranks whose strides differ",
        s.strides,
        COMPUTING,
        unless="CONTIGUOUS",
        fix="honour the strides, or call .contiguous(); or declare CONTIGUOUS = True",
    ),
    Case(
        "repeated-calls",
        "New inputs, one new size at a time, and each input updated in place. An earlier result must not change.",
        s.repeated_calls,
        COMPUTING,
        fix="keep nothing between calls that depends on an input's values or shape",
    ),
    Case(
        "late-ranks",
        "A rank comes 20 ms late",
        s.late_ranks,
        MOVING,
        least_ranks=2,
        fix="wait for each block before reading it, and for every reader before reusing a buffer",
    ),
    Case(
        "very-late-rank",
        "A rank comes 250 ms late",
        s.a_very_late_rank,
        ("communication",),
        least_ranks=2,
        once=True,
        fix="wait for the data itself, and not for a length of time",
    ),
    Case("sub-groups", "The even and the odd ranks at once", s.placement, MOVING, groups="spread", fix=USE_THE_GROUP),
    Case(
        "neighbour-sub-groups",
        "The two halves of the ranks at once",
        s.one_pass,
        FUSED,
        once=True,
        groups="neighbours",
        fix="take the peers from the group itself, and cache nothing by a group's size alone",
    ),
    Case(
        "determinism",
        "The same bits over repeats, with ranks arriving in other orders",
        s.determinism,
        COMPUTING,
        ("tails", "usual"),
        unless="DETERMINISTIC",
    ),
    _backward(
        "",
        "Every input's gradient, with all forwards run before any backward",
        s.backward,
        shapes=("usual", "tails"),
        is_key=True,
        **_ALWAYS,
    ),
    _backward(
        "-accumulation",
        "A weight's gradient whose running sum only fp32 holds",
        s.backward_accumulation,
        shapes=("tail-m", "tail-n"),
        needs="matmul dense exact",
        unless="--standard ROUNDS_EVERY_K",
        **_ALWAYS,
    ),
    _backward("-sub-groups", "Backward on the even and the odd ranks at once", groups="spread"),
    TWICE,
    _backward(
        "-frozen",
        "Each input in turn needs no gradient; and one rank's gradient is all zero",
        s.backward_frozen,
        **_ALWAYS,
    ),
    _backward("-tiles", "Backward over several tiles in every dimension", shapes=("one-over", "usual")),
    _backward("-strides", "Backward on transposed and spaced tensors", s.backward_strides, unless="CONTIGUOUS"),
    _backward("-batched", "Backward with a batch of 3", needs="batch", unless="BATCHED", batch=3),
    _backward(
        "-empty-rank", "Backward with a rank that has no tokens", needs="experts", routing="empty-rank", **_ALWAYS
    ),
    replace(_shape("wide", "More than a tile in m and n, with a short k"), once=True),
    _large("more-rows", "The weight's shape of tails with other rows, for whatever is cached by that shape"),
    Case(
        "batched", "x1 has a batch of 3", s.another_input, LAYERS, needs="batch", unless="BATCHED", batch=3, is_key=True
    ),
    _routing("empty-experts", "Some experts get no token"),
    replace(_routing("empty-rank", "One rank has no tokens, and another's experts get none"), is_key=True),
    _routing("one-hot-expert", "Every token chooses one expert"),
    _routing("no-tokens", "No rank has a token"),
    SCHEME,
    KEYWORD,
]
