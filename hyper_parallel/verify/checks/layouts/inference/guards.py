"""Conditions on a call's arguments. Sets of trials are bits of an integer, since the search joins many thousands."""

from collections.abc import Hashable, Sequence
from typing import Any

from ....specs import TensorArg
from ....specs.source import SourceWriter
from .evidence import Trial, is_literal

#: A parameter, and which of "kind", "ndim", "length" and "value" is asked of it.
Feature = tuple[str, str]
Guard = dict[Feature, set[Any]]

_TENSOR, _TENSORS, _LIST, _OTHER = "a tensor", "tensors", "a list", "something else"


def features_of(trial: Trial) -> dict[Feature, Hashable]:
    found: dict[Feature, Hashable] = {}
    for name, value in trial.arguments.items():
        own: dict[str, Any]
        if isinstance(value, TensorArg):
            own = {"kind": _TENSOR, "ndim": len(value.dims)}
        elif type(value) in (list, tuple) and value and all(isinstance(each, TensorArg) for each in value):
            own = {"kind": _TENSORS, "length": len(value), "ndim": tuple(len(each.dims) for each in value)}
        elif not is_literal(value):
            own = {"kind": _OTHER}
        elif type(value) in (list, tuple):
            own = {"kind": _LIST, "length": len(value), "value": tuple(value)}
        elif type(value) in (int, float):
            own = {"kind": type(value), "value": value}
        else:
            own = {"kind": (value,)}  # its own kind, and not to be taken for 0 or 1
        found |= {(name, what): each for what, each in own.items()}
    return found


class Guards:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self.features = list(map(features_of, trials))
        self._having: dict[Feature, dict[Hashable, int]] = {}
        for place, own in enumerate(self.features):
            for feature, value in own.items():
                masks = self._having.setdefault(feature, {})
                masks[value] = masks.get(value, 0) | 1 << place
        self._all = (1 << len(trials)) - 1
        self._unwritable = sum(1 << place for place, own in enumerate(self.features) if _OTHER in own.values())

    def passing(self, guard: Guard) -> int:
        passed = self._all
        for feature, values in guard.items():
            passed &= sum(self._having[feature][value] for value in values)
        return passed

    def separating(self, seed: int, right: int, wrong: int, lost: int) -> Guard | None:
        """One that lets the seed in, and no trial that is ``wrong``; and no kind of argument that none was ``right``
        for. It keeps out the ``lost`` trials, which another string could serve, where that costs nothing."""
        own = self.features[seed]
        if _OTHER in own.values():
            return None
        # A string counts tensors by their place.
        guard: Guard = {each: {own[each]} for each in own if each[1] == "kind" and own[each] in (_TENSOR, _TENSORS)}
        guard |= {(name, "length"): {own[name, "length"]} for name, what in list(guard) if own[name, what] == _TENSORS}
        pinned = set(guard)
        wrong |= self._unwritable
        while bad := self.passing(guard) & wrong:
            options = [self._without(feature, own, guard, right, wrong) for feature in own if feature not in guard]
            options += [{feature: {own[feature]}} for feature in guard if len(guard[feature]) > 1]
            useful = [each for each in options if bad & ~self.passing(each)]
            if not useful:
                return None
            guard |= max(useful, key=lambda option: self._merit(guard | option, right, wrong, option))
        for feature in [each for each in guard if each not in pinned]:
            if not self.passing(_less(guard, feature)) & wrong and (
                feature[1] != "kind" or not _is_asked(guard, feature)
            ):
                guard = _less(guard, feature)
        return self._established(_near_seed(guard, own), own, right, lost)

    def _without(self, feature: Feature, own: dict[Feature, Hashable], guard: Guard, right: int, wrong: int) -> Guard:
        """The seed's value, and each other that brings in only what is right."""
        passed = self.passing(guard)
        values = {
            value
            for value, mask in self._having[feature].items()
            if not mask & passed & wrong and mask & passed & right
        }
        kind = feature[0], "kind"
        return (
            {kind: {own[kind]}, feature: values | {own[feature]}} if feature != kind else {kind: values | {own[kind]}}
        )

    def _merit(self, guard: Guard, right: int, wrong: int, option: Guard) -> float:
        """A list of numbers says less about the operator than a kind or a number of dimensions does."""
        passed = self.passing(guard)
        kept, left = (passed & right).bit_count(), (passed & wrong).bit_count()
        return kept / (1 + left) ** 0.5 / (1 + any(what == "value" for _, what in option))

    def _established(self, guard: Guard, own: dict[Feature, Hashable], right: int, lost: int) -> Guard:
        shown = self.passing(guard) & right

        def seen(feature: Feature) -> set[Hashable]:
            return {value for value, mask in self._having[feature].items() if mask & shown}

        for feature, value in own.items():
            values, kinds = seen(feature), seen((feature[0], "kind"))
            is_unvaried = feature[1] == "value" and values == {value}
            is_costly = feature[1] == "ndim" and self.passing(guard) & lost & ~self.passing({feature: values})
            is_of_one_kind = len(kinds) == 1 and (is_unvaried or is_costly or feature[1] == "length")
            if feature[1] == "kind" or feature in guard or is_of_one_kind:
                guard[feature] = values
        first = next(feature for feature in own if feature[1] == "ndim")
        members = [each for place, each in enumerate(self.features) if shown >> place & 1]
        for feature in (each for each in own if each not in guard):
            if _is_one_dimension([(each.get(feature), each.get(first)) for each in members]) and feature[1] == "value":
                guard |= {
                    first: {own[first]},
                    feature: {each[feature] for each in members if each[first] == own[first]},
                }
        return guard

    def source(self, guard: Guard, writer: SourceWriter) -> list[str]:
        """The conditions, less those that every call meets that the golden takes."""
        conditions = []
        for name in dict.fromkeys(name for name, _ in self._having):
            kinds, every = guard[name, "kind"], set(self._having[name, "kind"])
            has_words = any(isinstance(kind, tuple) and not isinstance(kind[0], bool | None) for kind in kinds)
            has_length = kinds == {_LIST} and _is_asked(guard, (name, "kind"))
            if kinds != every or has_words or has_length or (len(kinds) == 1 and isinstance(next(iter(kinds)), tuple)):
                conditions.append(_of_kind(name, kinds, writer))
            asked = {"length": f"len({name})", "ndim": f"{name}.ndim", "value": name}
            if kinds == {_LIST}:
                asked["value"] = f"tuple({name})"
            elif kinds == {_TENSORS}:
                asked["ndim"] = f"tuple(each.ndim for each in {name})"
            for what, text in asked.items():
                if values := guard.get((name, what)):
                    conditions.append(_among(text, values, writer))
        return conditions


def _near_seed(guard: Guard, seed: dict[Feature, Hashable]) -> Guard:
    """Where a number decides, it does so together with the others and with the dimensions. So only one may vary."""
    deciding = [feature for feature in guard if feature[1] == "value"]
    if not deciding:
        return guard
    free = max(deciding, key=lambda feature: len(guard[feature]))
    pinned = {feature: {value} for feature, value in seed.items()}
    return pinned | {free: guard[free]}


def _is_one_dimension(numbers: Sequence[tuple[Any, Any]]) -> bool:
    """Whether these integers, each with its number of dimensions, may all name the same one. Nothing then shows that
    another would do."""
    if not all(type(dim) is int and type(ndim) is int and -ndim <= dim < ndim for dim, ndim in numbers):
        return False
    return any(len({dim % ndim - ndim * from_end for dim, ndim in numbers}) == 1 for from_end in (False, True))


def _less(guard: Guard, feature: Feature) -> Guard:
    return {each: values for each, values in guard.items() if each != feature}


def _is_asked(guard: Guard, kind: Feature) -> bool:
    return any(name == kind[0] and what != "kind" for name, what in guard)


def _among(text: str, values: set[Any], writer: SourceWriter) -> str:
    listed = tuple(sorted(values, key=lambda value: value if isinstance(value, int | float | tuple) else repr(value)))
    return f"{text} == {writer.expression(listed[0])}" if len(listed) == 1 else f"{text} in {writer.expression(listed)}"


def _of_kind(name: str, kinds: set[Any], writer: SourceWriter) -> str:
    literals = [kind[0] for kind in kinds if isinstance(kind, tuple)]
    types = (
        ["int"] * (int in kinds) + ["float"] * (float in kinds) + ["list", "tuple"] * bool(kinds & {_LIST, _TENSORS})
    )
    words = {each for each in literals if not isinstance(each, bool | None)}
    words |= {None} if words and None in literals else set()
    tests = [f"{name} is {each}" for each in (None, False, True) if each in literals and each not in words]
    tests += [_among(name, words, writer)] if words else []
    if types:
        tests.append(f"type({name}) is {types[0]}" if len(types) == 1 else f"type({name}) in ({', '.join(types)})")
    if _TENSOR in kinds:
        tests.append(f'hasattr({name}, "shape")')
    return tests[0] if len(tests) == 1 else f"({' or '.join(tests)})"
