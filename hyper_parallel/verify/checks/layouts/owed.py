"""What the replay of a rule owes, and which of it was done.

Each of the spec's samples is owed: with values that could show a fault, with each
dimension sharded that the rule takes so, and backward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite

import numpy as np

from ...numerics import trees
from ...results.account import Account, Entry
from ...specs import OpSpec, Sample, TensorArg
from ...specs.derived import NUMBERS_AN_ASPECT, Derived, root_of
from .case import Case
from .verdict import CANNOT_EXPRESS, TOO_LARGE, UNAVAILABLE, Outcome

AGAIN = " # second call and backward"
REFUSED = Entry("not-owed", "samples of which the rule refuses every layout")
_VARIED = Entry("not-owed", "samples that the rule takes only with other sizes or arguments")
_UNSUPPORTED = Entry("not-owed", "derived calls that are unsupported: they raise")
_NO_BACKWARD = Entry("not-owed", "gradients, where the operator has no backward")
_NOT_DIFFERENTIABLE = Entry("not-owed", "gradients, where the spec or the host rules them out")
BACKWARD_REFUSED = Entry("not-owed", "gradients that the layer refuses")
_PLAIN_ONLY = Entry("not-owed", "gradients of inputs that the rule takes only as plain tensors")
_INEXPRESSIBLE = Entry("not-owed", "samples that the host cannot express")
_NO_GRADIENTS = Entry(
    "not-checked",
    "the operator has a backward, and the golden gives no gradients to judge it by",
    "write the golden in torch operations that have derivatives, or declare differentiable=False in the spec",
)
_NOT_FINITE = Entry(
    "not-checked",
    "the golden gives no finite value on a sample, so any layout would pass",
    'keep its inputs inside its domain, as with tensor("m n", "positive"); or say "non-finite" if that is meant',
)
_EMPTY = Entry(
    "not-checked",
    "every output of a sample is empty, so any layout would pass",
    "correct the golden or the sample; or give the sample a size of 0 if that is meant",
)
_SKIPS = {
    CANNOT_EXPRESS: _INEXPRESSIBLE,
    TOO_LARGE: Entry(
        "not-checked",
        "a sample is too large to run",
        'make its fixed sizes smaller, or name them as in tensor("m k"); or choose smaller meshes with --mesh',
    ),
    UNAVAILABLE: Entry(
        "not-checked", "the rule needs a framework that the replay lacks", "write it with the tensors' own methods"
    ),
}
_GOLDEN_FAILS = Entry(
    "not-checked",
    "the golden fails on a sample",
    'correct the golden, or write the sizes that it needs into the sample, as in tensor("m 2*k") or tensor("m 6")',
)


def name_of(case: Case, prefix: str, again: bool = False) -> str:
    return f"--case {prefix}{case.encoded()}{AGAIN * again}"


def order_of(case: Case, prefix: str) -> str:
    """That the rule answers alike when calls come in the reverse order."""
    number = case.combination.sample
    return f"{prefix}the order of the " + (
        f"calls of sample {number}" if number < NUMBERS_AN_ASPECT else "derived calls"
    )


def refusal_of(case: Case, prefix: str) -> str:
    """A rule is asked once about a combination, and its refusal stands for all sizes."""
    return f"{name_of(case._replace(sizing='even'), prefix)} # refused"


@dataclass
class Owed:
    """Of one task, or of several added up. What one case left undone, another may do."""

    done: set[str] = field(default_factory=set)
    undone: dict[str, Entry] = field(default_factory=dict)
    #: What stays not checked, whatever other cases do.
    never_checked: dict[str, Entry] = field(default_factory=dict)

    #: The cases that a broken golden left out. They are named, so that a known finding accepts no more of them.
    without_golden: dict[tuple[Case, bool], Entry] = field(default_factory=dict)

    #: The samples of which a derived call was accepted.
    varied: set[int] = field(default_factory=set)

    def add(self, other: "Owed") -> None:
        self.done |= other.done
        self.varied |= other.varied
        self.never_checked = other.never_checked | self.never_checked
        self.without_golden |= other.without_golden
        for name, entry in other.undone.items():
            self.leave(name, entry)

    def leave(self, name: str, entry: Entry) -> None:
        """Not checked outranks not owed."""
        if name not in self.undone or (entry.status, self.undone[name].status) == ("not-checked", "not-owed"):
            self.undone[name] = entry

    def note(self, spec: OpSpec, outcome: Outcome) -> None:
        case, index = outcome.case, outcome.case.combination.sample
        whole, values, gradients = _parts(index)
        if isinstance(call := spec.calls[index], Derived):  # nothing is owed of it, but it may stand for its sample
            if outcome.verdict == "unsupported":
                self.unsupported(spec, index)
            elif outcome.verdict == "sound" and case.combination.has_sharded_input():
                self.varied.add(spec.samples.index(root_of(call)))
        elif outcome.verdict == "refused":
            self.leave(whole, REFUSED)
        elif outcome.verdict == "skipped":
            self._note_skip(spec, outcome, self.owed_names(spec, case))
        else:
            self.done.update(self.owed_names(spec, case))
            if outcome.failure is not None:  # its finding comes first, and no other is needed for this sample
                self.done.update((values, gradients))
            if values not in self.done:
                self._note_values(spec, index, outcome.problems[0].expected)
            if outcome.skip is not None:
                self._note_skip(spec, outcome, [gradients] * spec.differentiable)
            elif outcome.called_again and gradients not in self.done:
                self._note_gradients(spec, outcome)

    def refused(self, index: int) -> None:
        self.leave(_parts(index)[0], REFUSED)

    def unsupported(self, spec: OpSpec, number: int) -> None:
        self.leave(_written(spec, number), _UNSUPPORTED)

    def remark(self, spec: OpSpec, number: int, reason: str) -> None:
        self.leave(_written(spec, number), Entry("not-owed", reason))

    def lacks(self, spec: OpSpec, index: int) -> bool:
        """Whether another case of this sample could add anything."""
        whole, values, gradients = _parts(index)
        settled = not spec.differentiable or gradients in self.done or self.undone.get(gradients) == _NO_BACKWARD
        return not (settled and {whole, values} <= self.done)

    @staticmethod
    def owed_names(spec: OpSpec, case: Case) -> list[str]:
        """The owed things that this case is an instance of."""
        index, _, layouts = case.combination
        whole = _parts(index)[0]
        pairs = zip(spec.calls[index].tensors, layouts)
        dims = {dim for arg, layout in pairs if layout for dim, axes in zip(arg.dims, layout.dims) if axes}
        return [whole, f"{whole} on mesh {case.mesh}", *sorted(f"{whole} with {dim} sharded" for dim in dims - {1})]

    def enter(self, account: Account, spec: OpSpec, prefix: str, covers_all_samples: bool) -> None:
        """``covers_all_samples`` is false where the user chose the cases, and so the samples."""
        for index in range(len(spec.samples)) if covers_all_samples else ():
            whole, _, gradients = _parts(index)
            account.owe(prefix + whole)
            if whole in self.done and spec.differentiable:
                account.owe(prefix + gradients)
        if not spec.differentiable:
            account.enter(f"{prefix}gradients", _NOT_DIFFERENTIABLE)
        for name, entry in sorted([*self.undone.items(), *self.never_checked.items()]):
            if entry == REFUSED and name not in self.done and name in {_parts(index)[0] for index in self.varied}:
                account.enter(prefix + name, _VARIED)
            elif name in self.never_checked or name not in self.done:
                account.enter(prefix + name, entry)
        for (case, again), entry in self.without_golden.items():
            account.enter(name_of(case, prefix, again), entry)
        for name in sorted(self.done):
            account.passed(prefix + name)

    def _note_skip(self, spec: OpSpec, outcome: Outcome, names: Sequence[str]) -> None:
        case, skip, index = outcome.case, outcome.skip, outcome.case.combination.sample
        assert skip is not None
        entry = _SKIPS.get(skip.reason, _GOLDEN_FAILS)
        if entry.status == "not-owed":
            names = names[:1]
        else:
            shapes = ", ".join(map(str, case.shapes(spec)))
            entry = entry._replace(detail=f"{_written(spec, index)}, at {shapes}: {skip.error or skip.reason}")
        if skip.is_broken:
            self.never_checked.setdefault(_parts(index)[0], entry)
            self.without_golden[case, outcome.verdict != "skipped"] = entry
        for name in names:
            # A golden that takes few sizes may meet none of them on some mesh.
            if " on mesh " not in name or skip.reason in _SKIPS:
                self.leave(name, entry)

    def _note_values(self, spec: OpSpec, index: int, expected: Sequence[np.ndarray]) -> None:
        sample, name = spec.calls[index], _parts(index)[1]
        is_empty = not any(array.size for array in expected)
        if any(np.isfinite(array).any() for array in expected) or _is_intended(spec, sample, is_empty):
            self.done.add(name)
        else:
            self.leave(name, (_EMPTY if is_empty else _NOT_FINITE)._replace(detail=_written(spec, index)))

    def _note_gradients(self, spec: OpSpec, outcome: Outcome) -> None:
        (index, _, layouts), problem = outcome.case.combination, outcome.problems[-1]
        name, sample = _parts(index)[2], spec.calls[index]
        if not spec.differentiable:
            return
        if problem.gradients is None:
            failure = problem.no_gradients
            if outcome.has_backward or (failure and failure.is_broken):
                why = failure or "its outputs do not require grad"
                self.leave(name, _NO_GRADIENTS._replace(detail=f"{_written(spec, index)}: {why}"))
            else:
                self.leave(name, _NO_BACKWARD)
        elif not outcome.ran_backward:
            self.leave(name, BACKWARD_REFUSED)
        elif judged := [own for own, layout in zip(problem.gradients, layouts) if layout and own is not None]:
            if any(np.isfinite(own).any() or not own.size for own in judged) or _is_intended(spec, sample, False):
                self.done.add(name)
            else:
                self.leave(name, _NOT_FINITE._replace(detail=f"the gradients of {_written(spec, index)}"))
        else:
            self.leave(name, _PLAIN_ONLY if any(own is not None for own in problem.gradients) else _NO_BACKWARD)


def _parts(index: int) -> tuple[str, str, str]:
    return f"sample {index}", f"values of sample {index}", f"gradients of sample {index}"


def _is_intended(spec: OpSpec, sample: Sample, is_empty: bool) -> bool:
    """Whether the sample asks for results that are empty, or else not finite."""
    numbers = _numbers(sample)
    if is_empty:  # a length of 0 may be an argument, but so may a dim, and then other samples must show something
        return any(0 in arg.dims for arg in sample.tensors) or (0 in numbers and len(spec.samples) > 1)
    return any(arg.values == "non-finite" for arg in sample.tensors) or not all(map(isfinite, numbers))


def _numbers(sample: Sample) -> list[float]:
    leaves = trees.leaves((sample.args, sample.kwargs), keep=TensorArg)
    values = [each for leaf in leaves for each in ((leaf.start, leaf.stop) if isinstance(leaf, slice) else (leaf,))]
    return [each for each in values if isinstance(each, int | float) and not isinstance(each, bool)]


def _written(spec: OpSpec, index: int) -> str:
    return f"{spec.name}({spec.calls[index]})"
