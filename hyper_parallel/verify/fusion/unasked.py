"""A quick look at a kernel on a number of ranks that nobody asked for, where only a silent fault counts."""

from contextlib import closing
from dataclasses import replace

from ..errors import UsageError
from ..ranks import ForkServer
from ..results import Finding, LayerResult, PrecisionCheck
from .check import Check
from .options import Kernel, PrecisionOptions
from .runner import Pool

_LEAST_WAIT = 5  # seconds


def on_unasked_size(
    check: type[Check], kernel: Kernel, options: PrecisionOptions, server: ForkServer, done: PrecisionCheck, took: float
) -> tuple[list[LayerResult], list[Finding]]:
    """Many right kernels take only a power of two, so a crash or a hang is no finding."""
    size = options.unasked_size
    assert size is not None
    # No one case needs the seconds that all of them took.
    quick = replace(options, sizes=[size], survey=True, timeout=min(options.timeout, max(_LEAST_WAIT, took)))
    try:
        with closing(Pool(server, quick, check.program)) as pool:
            result = check(kernel, quick, pool).run(lambda share: None)
    except UsageError as error:
        why = str(error).removeprefix(f"{kernel.label}: ")
    else:
        silent = [each for each in result.findings if each.kind not in ("crash", "hang")]
        if silent or not result.findings:
            return result.layers, silent
        why = result.findings[0].details.get("true") or result.findings[0].title
    note = f"the kernel does not run on {size} ranks, which is a finding under --num-cards {size}: {why}"
    return [LayerResult("fused", size, done.layers[0].dtype, "skipped", note=note, cases={"all": note})], []
