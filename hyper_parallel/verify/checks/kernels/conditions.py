"""What the calls that fail share, and those that pass lack: "only when n is over 512", "from the third call"."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .calls import Call
from .runner import Trial

_MOST_CONDITIONS, _FEW = 3, 4
#: A race, or luck, lets some calls pass that meet every condition. More may, where many that fail all share it.
_UNEXPLAINED, _UNEXPLAINED_BY_MANY, _MANY = 0.1, 0.4, 10
_TILES = tuple(2**power for power in range(1, 13))
_ORDINALS = {2: "second", 3: "third"}
_IN_CASE, _ON_RANKS, _RANKS = "call of a case", "call on the same ranks", "ranks"
_NAMES = {"b": "the batch", "top_k": "top-k", "experts": "the number of experts on a rank"}


class Facts(NamedTuple):
    """Of one call."""

    layer: str
    is_backward: bool
    numbers: dict[str, int]
    words: frozenset[str]


Condition = tuple[str, Callable[[Facts], bool]]


def facts_of(trial: Trial) -> list[Facts]:
    """Of each of the first group's calls."""
    members, calls = trial.parts[0]
    shared = {f"in {trial.dtype}", *["in a sub-group"] * bool(trial.case.groups)}
    return [
        Facts(
            trial.layer,
            call.grad_outputs is not None,
            {**call.sizes, _RANKS: len(members), _IN_CASE: number, _ON_RANKS: trial.calls_before + number},
            frozenset([*shared, *_words(call)]),
        )
        for number, call in enumerate(calls, 1)
    ]


def _words(call: Call) -> Iterator[str]:
    manner, first = call.manner, call.reference_inputs[0]
    for name, layout in {**manner.layouts, "the gradient": manner.gradient_layout}.items():
        yield from [f"when {name} is {layout}"] * (layout != "contiguous")
        yield from [f"when {name} is not contiguous"] * (layout not in ("contiguous", "offset"))
    yield from (f"when {name} is fp32" for name in call.wide)
    yield from (f"with {name}" for name in call.fusion.domain.keywords if name in first or name in call.forms)
    yield from ["with a batch"] * ("b" in call.sizes) + ["when a rank comes late"] * bool(manner.delays)
    yield from ["when an input was updated in place"] * manner.in_place
    yield from ["when an input needs no gradient"] * bool(manner.frozen)
    if call.scheme:
        yield from (f"in {call.scheme.format}", f"with scales that are {call.scheme.scales}")
    if call.fusion.routing:
        yield from ["with an empty expert"] * call.has_empty_expert
        yield from ["with a rank that has no rows"] * any(not len(own["x"]) for own in call.reference_inputs)


def shared_by(failing: Sequence[Facts], passing: Sequence[Facts], of_sizes: bool) -> str | None:
    """``of_sizes``: the sizes have been varied one by one, so that a condition on them is no coincidence."""
    kinds = {each[:2] for each in failing}
    left = [each for each in passing if each[:2] in kinds]
    candidates, chosen = list(_conditions(failing, left, of_sizes)), list[Condition]()
    unexplained = len(left) * (_UNEXPLAINED if len(failing) < _MANY else _UNEXPLAINED_BY_MANY)
    while candidates and left and len(chosen) < _MOST_CONDITIONS:
        best = min(candidates, key=lambda condition: sum(map(condition[1], left)))
        kept = list(filter(best[1], left))
        # What little is left may be luck, and some condition would fit that too.
        if len(left) - len(kept) < (max(len(left) / 3, _FEW) if chosen else 1):
            break
        left, chosen = kept, [*chosen, best]
        # Where one size is large the others are small, and shrinking never tries them larger.
        candidates = [each for each in candidates if " under " not in each[0]]
    return ", and ".join(text for text, _ in chosen) if chosen and len(left) <= unexplained else None


def _conditions(failing: Sequence[Facts], passing: Sequence[Facts], of_sizes: bool) -> Iterator[Condition]:
    """Each holds of every failing call. Of two that exclude as many, the first is the plainer."""
    for word in sorted(frozenset.intersection(*(each.words for each in failing)), key=lambda word: (len(word), word)):
        yield word, lambda each, word=word: word in each.words  # type: ignore[misc]
    for name in (name for name in failing[0].numbers if all(name in each.numbers for each in failing)):
        values = {each.numbers[name] for each in failing}
        others = {each.numbers.get(name, 1) for each in passing}
        for text, holds in _on_number(name, values, others, of_sizes):
            yield text, lambda each, name=name, holds=holds: holds(each.numbers.get(name, 1))  # type: ignore[misc]


def _on_number(
    name: str, values: set[int], others: set[int], of_sizes: bool
) -> Iterator[tuple[str, Callable[[int], bool]]]:
    least, most, subject = min(values), max(values), f"when {_NAMES.get(name, name)} is"
    if name in (_IN_CASE, _ON_RANKS):
        if least > 1 and (name == _IN_CASE or least <= max(_ORDINALS) or max(others, default=0) < least):
            yield f"from {f'the {_ORDINALS[least]} {name}' if least in _ORDINALS else f'{name} {least}'}", least.__le__
    elif name == _RANKS:
        yield f"on {' or '.join(map(str, sorted(values)))} ranks", values.__contains__
    elif of_sizes:
        if below := [each for each in others if each < least]:
            yield f"{subject} over {max(below):,}", least.__le__
        if tile := next((tile for tile in _TILES if all(each % tile for each in values)), None):
            yield f"{subject} no multiple of {tile:,}", lambda value: bool(value % tile)
        if whole := max((tile for tile in _TILES if not any(each % tile for each in values)), default=None):
            yield f"{subject} a multiple of {whole:,}", lambda value: not value % whole
        if above := [each for each in others if each > most]:
            yield f"{subject} under {min(above):,}", most.__ge__
