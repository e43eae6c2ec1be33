"""What a fused operator accepts, as far as real models go. A kernel's derived cases cover it."""

from collections.abc import Mapping
from typing import NamedTuple

#: By dimension, with and without a tail: tokens; the widths of Llama 2 7B's and 70B's MLPs; heads and their size.
MODEL_LENGTHS = {
    "m": (4096, 5003),
    "k": (11008, 16411, 28672),
    "n": (11021, 28672),
    "s": (4096, 5003),
    "h": (128,),
    "d": (576, 1031),
}
MOST_EXPERTS = 512


class Domain(NamedTuple):
    """Besides every dtype, memory layout and number of ranks."""

    #: By dimension. One is this long at a time.
    lengths: Mapping[str, tuple[int, ...]]
    batches: tuple[int, ...] = ()
    #: On one rank. ``MOST_EXPERTS`` in all are tried too.
    experts: tuple[int, ...] = ()
    top_k: tuple[int, ...] = ()
    #: The operands that may be fp32 beside inputs of a half type.
    wide: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
