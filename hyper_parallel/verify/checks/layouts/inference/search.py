"""From the evidence to a rule: a short list of strings, each with the guard under which no trial contradicts it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import islice, product
from operator import or_
from typing import Any, NamedTuple, TypeVar

from ....results.errors import UsageError
from ....specs import OpSpec, TensorArg
from ....specs.source import SourceWriter
from ....specs.spec import VALUE_KINDS, tensors_in
from ..goldens import GoldenFailure, GoldenRunner
from . import templates
from .evidence import Evidence, Trial
from .facts import FAILS, UNLESS_EMPTY, Split
from .guards import Guard, Guards, features_of
from .reading import read_rule

T = TypeVar("T")

_FIRST_TRIALS, _TRIALS_A_ROUND, _TRIALS_TO_CONFIRM, _MOST_ROUNDS = 50, 30, 80, 40
_MOST_CASES, _MOST_SUGGESTING, _MOST_COMBINATIONS = 6, 10, 30
#: A case that no sample needs must serve this many trials.
_LEAST_SERVED = 3


class RuleCase(NamedTuple):
    conditions: list[str]
    #: With the names of arguments in braces.
    text: str
    #: Those that it accepts. The first has the most to shard.
    trials: list[Trial]


class Inferred(NamedTuple):
    spec: OpSpec
    signature: inspect.Signature
    cases: list[RuleCase]


class _Score(NamedTuple):
    """Of a string, as sets of trials. ``levels[n]`` are those for which it allows more than n shardings."""

    right: int = 0
    wrong: int = 0
    broadcasting: int = 0
    nonempty: int = 0
    levels: tuple[int, ...] = ()


class _Choice(NamedTuple):
    text: str
    guard: Guard
    served: int
    score: _Score


class Search:
    def __init__(
        self, spec: OpSpec, constants: Sequence[Any], seed: int, runner: GoldenRunner, cautious: bool = False
    ) -> None:
        if spec.random or any(sample.has_group for sample in spec.samples):
            why = "draws random numbers" if spec.random else "communicates"
            raise UsageError(f"{spec.name} {why}, so running its golden on parts shows nothing; write its rule")
        self._evidence, self._runner = Evidence(spec, constants, seed, runner, cautious), runner
        self._scores: dict[str, tuple[int, _Score]] = {}
        self._suggested: dict[Trial, list[str]] = {}
        self._confirmed: set[tuple[Any, ...]] = set()
        #: A user's samples are the calls that matter. torch's are made to be odd.
        self._serves_samples = spec.family == "user"

    def rules(self) -> Iterator[Inferred]:
        """The most permissive first. The others are for when replay finds a value or a gradient that refutes it."""
        evidence = self._evidence
        evidence.gather(_FIRST_TRIALS)
        if not evidence.trials:
            why = evidence.error or "it gives nothing finite"
            raise UsageError(f"the golden of {evidence.spec.name} works on none of its samples: {why}")
        for choice in self._guarded(self._choices):
            served = self._members(choice.served)
            evidence.vary(served[:1] + served[1 :: max(len(served) // 2, 1)], _TRIALS_A_ROUND)
        if all(self._confirm_more(self._guarded(self._choices)) for _ in range(_MOST_ROUNDS)):
            raise UsageError(f"no short rule describes {evidence.spec.name}: each new call refutes the last guess")
        for with_flows, most in ((True, None), (False, None), (False, 1)):
            if not (cases := self._guarded(partial(self._cases, with_flows))):
                raise UsageError(
                    f"no short rule describes {evidence.spec.name}: it may draw random numbers, write to an input, or "
                    "return what is no tensor, or as many tensors as a length says"
                )
            yield Inferred(evidence.spec, evidence.signature, cases[:most])

    def _guarded(self, step: Callable[[], T]) -> T:
        try:
            return self._runner.run("search", step)
        except GoldenFailure as failure:
            raise UsageError(f"the golden of {self._evidence.spec.name} cannot be run on parts: {failure}") from failure

    def _confirm_more(self, choices: Sequence[_Choice]) -> bool:
        """Each string gets every change to one call, and each value that its guard lets in is tried at other lengths.

        Returns whether any was still to try.
        """
        count = len(self._confirmed)
        for choice in choices:
            if (choice.text,) not in self._confirmed:
                self._confirmed.add((choice.text,))
                best = max(self._members(choice.served), key=lambda each: min(_count(choice.text, each), 2))
                self._evidence.vary([best], _TRIALS_TO_CONFIRM)
                self._evidence.cross(self._members(choice.served), self._members(choice.score.wrong), _TRIALS_A_ROUND)
            self._try_dimensions(choice)
            for trial in self._members(choice.served):
                own: set[tuple[Any, ...]] = {
                    (choice.text, *each) for each in features_of(trial).items() if each[0] in choice.guard
                }
                own.add((choice.text, len(trial.facts.shapes[0])))
                if not own <= self._confirmed:
                    self._confirmed |= own
                    splits = [each.inputs for each in splits_of(choice.text, trial)]
                    whole = set(range(len(trial.facts.shapes[0]))) - {each[0] for each in splits}
                    for dims in (*splits, *((dim, *[None] * len(trial.facts.shapes)) for dim in whole)):
                        self._evidence.resize(trial, dims)
        return len(self._confirmed) > count

    def _try_dimensions(self, choice: _Choice) -> None:
        """A guard lists each tensor's numbers of dimensions by themselves, and so lets in every combination."""
        trial = max(self._members(choice.served), key=lambda each: _count(choice.text, each))
        options: list[Any] = []
        for name, value in trial.arguments.items():
            if isinstance(value, TensorArg):
                options.append(sorted(choice.guard.get((name, "ndim"), range(4))))
            else:
                options += [[len(each.dims)] for each in tensors_in([value])]
        if len(options) > 1:
            for counts in islice(product(*options), _MOST_COMBINATIONS):
                if (choice.text, counts) not in self._confirmed:
                    self._confirmed.add((choice.text, counts))
                    self._evidence.give_dimensions(trial, counts)

    def _cases(self, with_flows: bool) -> list[RuleCase]:
        guards, cases, taken = Guards(self._evidence.trials), [], 0
        for choice in self._choices():
            writes = templates.writing_clause(self._evidence.spec, choice.text.partition("->")[0].count(",") + 1)
            options = self._with_flows(choice, guards) if with_flows and not writes else [choice]
            for text, guard, served, score in options:
                own = self._members(served & ~taken)
                own = [each for each in own if {arg.values for arg in each.call.tensors} <= set(VALUE_KINDS)]
                own.sort(key=lambda each: (-min(_count(text, each), 2), each.distance, len(each.call.tensors[0].dims)))
                if own:
                    conditions = guards.source(guard, SourceWriter())
                    splits = ((each, split) for each in own[:2] for split in splits_of(text, each))
                    nonempty = served & score.nonempty or any(each.facts.backward_needs_values(x) for each, x in splits)
                    cases.append(RuleCase(conditions, text + writes + "; nonempty" * bool(nonempty), own))
                    taken |= guards.passing(guard)
        return cases

    def _with_flows(self, choice: _Choice, guards: Guards) -> Iterator[_Choice]:
        """The flows of all its trials. Before that, those of a user's sample, if a narrower guard keeps them true."""
        trials = self._evidence.trials
        places = [place for place in range(len(trials)) if choice.served >> place & 1]
        seed = min(places, key=lambda place: trials[place].distance)
        own = [each for each in trials[seed].facts.flows() if trials[seed].facts.passes(*each)]
        failing = {each: sum(1 << n for n in places if not trials[n].facts.passes(*each, n)) for each in own}
        common = templates.clauses_of([each for each in own if not failing[each]])
        if self._serves_samples and not trials[seed].distance and templates.clauses_of(own) != common:
            wrong = reduce(or_, failing.values(), choice.score.wrong)
            outside = ~choice.served & choice.score.right
            if (guard := guards.separating(seed, choice.served & ~wrong, wrong | outside, 0)) is not None:
                served = guards.passing(guard) & choice.served
                yield _Choice(choice.text + templates.clauses_of(own), guard, served, choice.score)
        yield choice._replace(text=choice.text + common)

    def _choices(self) -> list[_Choice]:
        trials = self._evidence.trials
        guards, chosen, taken = Guards(trials), list[_Choice](), 0
        scores = {text: self._score(text) for text in self._texts()}
        shardable = reduce(or_, (score.levels[0] for score in scores.values() if score.levels), 0)
        seen, forms = set(), [_form(each) for each in trials if not each.distance]
        for seed, trial in sorted(enumerate(trials), key=lambda each: each[1].distance):
            bit, is_owed = 1 << seed, self._serves_samples and not trial.distance
            features = tuple(guards.features[seed].items())
            if len(chosen) == _MOST_CASES or (self._serves_samples and trial.distance > 1):
                break
            if self._serves_samples and _form(trial) not in forms:
                continue
            if not is_owed and (taken & bit or features in seen or not shardable & bit):
                continue
            seen.add(features)
            options = [
                option
                for text, score in scores.items()
                if score.right & bit and (is_owed or _level(score, bit))
                for option in _variants(text, score, seed, guards, shardable)
                # A made-up number may mean nothing, to a kernel that does not check it.
                if trial.distance < 2 or all(what != "value" for _, what in option.guard)
            ]
            best = max(options, key=partial(_merit, bit * is_owed, taken), default=None)
            now = next((_level(each.score, bit) for each in chosen if each.served & bit), -1)
            if best and is_owed and _level(best.score, bit) > now:
                chosen.insert(0 if taken & bit else len(chosen), best)
            elif best and not is_owed and (best.served & ~taken).bit_count() >= _LEAST_SERVED:
                chosen.append(best)
            else:
                continue
            taken |= guards.passing(best.guard)
        if not chosen:  # it can run on replicas at least
            options = [each for text, score in scores.items() for each in _variants(text, score, 0, guards, 0)]
            chosen = sorted(options, key=lambda each: -each.served.bit_count())[:1]
        return chosen

    def _texts(self) -> list[str]:
        """From trials that differ in their dimensions and their plain arguments, the nearest to the samples first."""
        kinds: dict[Any, Trial] = {}
        for trial in self._evidence.trials:
            if trial.facts.outputs and (not trial.distance or all(1 not in shape for shape in trial.facts.shapes)):
                ndims = [len(each) for each in (*trial.facts.shapes, *(own.shape for own in trial.facts.outputs))]
                words = [value for value in trial.arguments.values() if isinstance(value, str | None)]
                kinds.setdefault((*ndims, *words) if trial.distance else trial, trial)
        for trial in list(kinds.values())[: _MOST_SUGGESTING + len(self._evidence.spec.samples)]:
            if trial not in self._suggested:
                names = [name for name, value in trial.arguments.items() if _may_be_dims(value, trial)]
                self._suggested[trial] = list(templates.suggested(trial.facts, names))
        return list(dict.fromkeys(text for own in self._suggested.values() for text in own))

    def _score(self, text: str) -> _Score:
        done, (right, wrong, broadcasting, nonempty, known) = self._scores.get(text, (0, _Score()))
        levels, trials = list(known), self._evidence.trials
        for place in range(done, len(trials)):
            bit, facts = 1 << place, trials[place].facts
            if not all(_may_be_dims(value) for name, value in trials[place].arguments.items() if f"{{{name}}}" in text):
                wrong |= bit
            elif reading := _read(text, trials[place]):
                shapes, splits, broadcasts = reading
                broadcasting |= bit * broadcasts
                if not _fit(shapes, facts.outputs) or any(facts.test(each) == FAILS for each in splits):
                    wrong |= bit
                    continue
                right |= bit
                nonempty |= bit * any(facts.test(each) == UNLESS_EMPTY for each in splits)
                for level in range(sum(each.length > 1 for each in splits)):
                    levels += [0] * (level == len(levels))
                    levels[level] |= bit
        self._scores[text] = len(trials), _Score(right, wrong, broadcasting, nonempty, tuple(levels))
        return self._scores[text][1]

    def _members(self, mask: int) -> list[Trial]:
        return [trial for place, trial in enumerate(self._evidence.trials) if mask >> place & 1]


def _variants(text: str, score: _Score, seed: int, guards: Guards, shardable: int) -> list[_Choice]:
    """A string may let lengths of 1 broadcast only if the golden has been seen to."""
    found, words = [], text.partition("->")[0].replace(",", " ").split()
    is_shared = any(words.count(word) > 1 for word in words if word != "_")
    strict = score._replace(right=score.right & ~score.broadcasting, wrong=score.wrong & ~score.broadcasting)
    for clause, own in [("", score), *[("; no_broadcast", strict)] * is_shared]:
        lost = shardable & ~(own.levels[0] & own.right if own.levels else 0)
        if own.right >> seed & 1 and (guard := guards.separating(seed, own.right, own.wrong, lost)) is not None:
            served = guards.passing(guard) & own.right
            if clause or not is_shared or served & score.broadcasting:
                found.append(_Choice(text + clause, guard, served, own))
    return found


def _merit(owed: int, taken: int, choice: _Choice) -> tuple[float, ...]:
    gain = sum((level & choice.served & ~taken).bit_count() for level in choice.score.levels)
    odd = any(what == "value" and len(values) > 1 for (_, what), values in choice.guard.items())
    plainness = -choice.text.count("..."), -len(choice.text)
    return _level(choice.score, owed), gain / (1 + odd), choice.served.bit_count(), *plainness


def _form(trial: Trial) -> list[Any]:
    return [[len(each.dims) for each in tensors_in([value])] for value in trial.arguments.values()]


def _level(score: _Score, bit: int) -> int:
    return sum(bool(level & bit) for level in score.levels)


def _count(text: str, trial: Trial) -> int:
    return sum(each.length > 1 for each in splits_of(text, trial))


def splits_of(text: str, trial: Trial) -> list[Split]:
    return (_read(text, trial) or ([], [], False))[1]


def _read(text: str, trial: Trial) -> tuple[list[Any], list[Split], bool] | None:
    return _read_shapes(text.format(**trial.arguments) if "{" in text else text, tuple(trial.facts.shapes))


@lru_cache(maxsize=1 << 16)
def _read_shapes(text: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[Any], list[Split], bool] | None:
    """The outputs' shapes, the splits, and whether a length of 1 is broadcast; or None if the shapes are refused."""
    try:
        outputs, columns = read_rule(text, shapes)
    except ValueError:
        return None
    may_broadcast = len(shapes) > 1 and "no_broadcast" not in text and any(1 in shape for shape in shapes)
    broadcasts = may_broadcast and _read_shapes(f"{text}; no_broadcast", shapes) is None
    return outputs, [Split(*each) for each in columns if each[2] is not None], broadcasts


def _fit(claimed: Sequence[Sequence[int | None]], outputs: Any) -> bool:
    return (
        outputs is not None
        and [len(shape) for shape in claimed] == [each.ndim for each in outputs]
        and all(size in (None, own) for shape, each in zip(claimed, outputs) for size, own in zip(shape, each.shape))
    )


def _may_be_dims(value: Any, trial: Trial | None = None) -> bool:
    """With a trial: whether they are dimensions of its first tensor."""
    items = value if type(value) in (list, tuple) else [value]
    if trial is None:
        return value is None or all(type(each) is int for each in items)
    ndim = len(next(tensors_in(list(trial.arguments.values()))).dims)
    return bool(items) and all(type(each) is int and -ndim <= each < ndim for each in items)
