"""Which kernels share their ranks, and which check each kernel gets."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import partial

from ...ranks import ForkServer
from ...results import PrecisionCheck
from ...specs.family import FamilySpec
from .basic.check import BasicCheck
from .family.check import FamilyCheck
from .options import Kernel, PrecisionOptions
from .runner import Pool


def in_batches(kernels: Collection[Kernel]) -> list[list[Kernel]]:
    """The family's built-in kernels are many and quick, so they go together. A user's file never shares its ranks."""
    basic = [[each] for each in kernels if not isinstance(each.spec, FamilySpec)]
    family = [each for each in kernels if isinstance(each.spec, FamilySpec)]
    built_in = [each for each in family if each.source is None]
    return [*basic, *filter(None, [built_in]), *([each] for each in family if each.source)]


def check_batch(
    batch: Sequence[Kernel], options: PrecisionOptions, server: ForkServer, advance: Callable[[str, float], None]
) -> Iterator[PrecisionCheck]:
    """``advance`` is told an operator's name, and each share of its check that is done."""
    check = FamilyCheck if isinstance(batch[0].spec, FamilySpec) else BasicCheck
    with closing(Pool(server, options, check.program)) as pool:
        for kernel in batch:
            yield check(kernel, options, pool).run(partial(advance, kernel.spec.name))
