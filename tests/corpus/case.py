"""One case: a file as a user would hand it in, and what is wrong with it, if anything."""

from dataclasses import dataclass
from enum import Enum

LAYOUT, COMMUNICATION, COMPUTATION, FUSION = "layout", "communication", "computation", "fusion"


class Kind(str, Enum):
    """The kinds of fault in public bug reports, and then those that fit none of them."""

    JOINT_ORDER = "joint-shard-order"
    OPERAND_ORDERS = "operands-in-different-orders"
    WRONG_GROUP = "wrong-group"
    PARTIAL_DROPPED = "partial-dropped"
    TERM_ON_EVERY_RANK = "term-on-every-rank"
    NON_LINEAR = "non-linear-on-partial"
    UNEVEN = "uneven-or-empty-shards"
    LOCAL_INDEX = "local-index-as-global"
    OUTPUT_RANK = "output-of-another-rank"
    CACHE = "cache-key-or-value"
    GRADIENT = "gradient"
    REDUCTION = "wrong-or-double-reduction"
    TAIL = "tail-tile"
    STATE = "state-between-calls"
    BRANCHES = "ranks-take-different-branches"
    WRITE_AFTER_READ = "write-after-read"
    SIGNAL = "early-or-lost-signal"
    MISPLACED = "misplaced-block"
    NUMERICS = "rounding-and-range"
    OTHER = "other"


class Form(Enum):
    """In the order of running: once a fork server has imported Triton or MindSpore, all its ranks have them."""

    RULE = "rule"
    KERNEL = "kernel"
    FAMILY = "family"
    OPERATOR = "operator"
    TRITON = "triton"
    MINDSPORE = "mindspore"


@dataclass(frozen=True)
class Case:
    name: str
    form: Form
    #: Of the fault; for a correct variant, of the faults that it resembles.
    kind: Kind
    source: str
    #: The part that the fault lies in, from what the code does. None for a correct variant.
    blame: str | None = None
    #: The one dtype that a kernel file declares, which makes its check a third as long. None leaves it all three.
    dtype: str | None = None
    #: Whether it may show only as a crash, or as refusing everything. Otherwise either is a mistake in the case.
    crashes: bool = False
    #: Whether ranks may wait for ever, so that a shorter timeout saves a minute.
    hangs: bool = False

    @property
    def is_fault(self) -> bool:
        return self.blame is not None

    @property
    def id(self) -> str:
        return f"{self.form.value}/{self.name}"


def edited(source: str, old: str, new: str) -> str:
    if source.count(old) != 1:
        raise ValueError(f"{old!r} must occur once, and occurs {source.count(old)} times in:\n{source}")
    return source.replace(old, new)
