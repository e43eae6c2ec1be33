"""Takes from a failing case every choice that the failure does not need, and makes each size as small as it can be."""

from collections.abc import Callable, Collection

from .choices import BACKWARD, CALLS, USUAL, Choices, without


def shrunk(choices: Choices, dims: Collection[str], fails: Callable[[Choices], bool]) -> Choices:
    """``choices`` fail. So does the result, and with any one of its sizes less by one it passes."""
    for key in [key for key in choices if key != BACKWARD and key not in (*dims, *USUAL, CALLS)]:
        if fails(fewer := without(choices, key)):
            choices = fewer
    sizes = [key for key in choices if key in (*dims, *USUAL, "batch", CALLS)]
    # The long one goes first, since every later try is then quick.
    for key in sorted(sizes, key=lambda key: -choices[key]):
        passes = 0
        while choices[key] - passes > 1:
            tried = {**choices, key: _between(passes, choices[key])}
            passes, choices = (passes, tried) if fails(tried) else (tried[key], choices)
    return choices


def _between(passes: int, fails: int) -> int:
    """Most faults show at once, or just past a power of two, where a whole number of tiles would hide them."""
    if not passes:
        return 1
    inside = [each for power in range(fails.bit_length()) for each in (2**power + 1,) if passes < each < fails]
    if inside:
        return inside[len(inside) // 2]
    return fails - 1 if not (fails - 1) & (fails - 2) else (passes + fails) // 2
