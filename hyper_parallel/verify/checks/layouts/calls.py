"""The calls that a rule is asked besides its spec's samples: those derived from them that the golden accepts."""

from collections.abc import Iterator
from itertools import product
from math import prod

import numpy as np
import torch

from ...specs import OpSpec, Sample, moves
from ...specs.derived import Derived, derive, in_pairs, root_of
from .goldens import GoldenRunner
from .problems import ONE_RANK, Problem, is_judged_by_kernel, sizes_on_one_rank
from .replay import Subject

#: Of one input, before any axis makes it longer. A rule's own constants may ask for more.
_MOST_ELEMENTS, _MOST_STEERED_ELEMENTS = 1 << 13, 1 << 20
_GOLDEN_TIMEOUT, _MOST_HANGS = 10, 3


def derived_calls(subject: Subject) -> list[Derived]:
    """Not yet put to the golden. They are entered in the spec's ``calls``, so that a case can name one."""
    spec = subject.spec
    if len(spec.calls) == len(spec.samples) and spec.family != moves.FAMILY:
        constants = subject.code.constants if subject.code else ()
        known = set(map(str, spec.samples))
        single = [call for sample in spec.samples for call in derive(spec, sample, constants)]
        for call in (*single, *(call for sample in spec.samples for call in in_pairs(spec, sample))):
            if call.text not in known and can_be_made(subject, call):
                known.add(call.text)
                spec.calls.setdefault(call.number, call)
    return [call for call in spec.calls.values() if isinstance(call, Derived)]


def working_calls(subject: Subject, each_change_once: bool) -> Iterator[Derived]:
    """Each change on the first sample that takes it, and then on the others."""
    runner = GoldenRunner(subject.goldens.timeout and min(subject.timeout, _GOLDEN_TIMEOUT))
    changes, later = set(), []
    for call in derived_calls(subject):
        if call.change in changes:
            later.append(call)
        elif _works(subject, call, runner):
            changes.add(call.change)
            yield call
    yield from () if each_change_once else (call for call in later if _works(subject, call, runner))


def can_be_made(subject: Subject, call: Derived) -> bool:
    spec, root = subject.spec, root_of(call)
    if spec.in_place and not (call.args and call.args[0] is call.tensors[0]):
        return False
    if subject.host.name and any(arg.values == "pending" for arg in call.tensors):
        return False
    # MindSpore's primitives get all their arguments, by position.
    return not spec.name[0].isupper() or spec.family in ("user", "mc2") or _form(call) == _form(root)


def _form(call: Sample) -> tuple[object, ...]:
    return len(call.args), *call.kwargs


def _works(subject: Subject, call: Derived, runner: GoldenRunner) -> bool:
    """The golden gives something to judge by, and draws no random numbers that the spec does not declare."""
    spec = subject.spec
    if runner.hangs >= _MOST_HANGS:
        subject.remarks[call.number] = f"derived calls after the golden has hung on {_MOST_HANGS}"
        return False
    sizes = sizes_on_one_rank(spec, call.number)
    if max(map(prod, call.shapes(sizes))) > (_MOST_STEERED_ELEMENTS if call.is_steered else _MOST_ELEMENTS):
        if call.is_steered:  # the rule may have a branch for it
            subject.remarks[call.number] = "derived calls that are too large to run"
        return False
    state, hangs = torch.get_rng_state(), runner.hangs
    problem = Problem(spec, call.number, sizes, ONE_RANK, 0, runner=runner)
    if runner.hangs > hangs:
        subject.remarks[call.number] = "derived calls on which the golden hangs"
    if problem.undefined or not (spec.random or torch.equal(state, torch.get_rng_state())):
        return False
    if any(output.is_complex() for output in problem.outputs) or (problem.is_deprecated and _has_other_arguments(call)):
        return False
    if any(arg.values == "huge" for arg in call.tensors) and not _stays_exact(problem):
        return False
    if any(arg.values == "repeated" for arg in call.tensors) and not _has_one_answer(spec, call, sizes, runner):
        subject.remarks[call.number] = "ties, where the golden does not settle them by place"
        return False
    finite = [np.isfinite(each) for each in problem.expected]
    if not any(map(np.any, finite)) or (call.aspect in ("values", "dtype") and not all(map(np.all, finite))):
        return False
    if is_judged_by_kernel(spec, call, runner):
        subject.remarks[call.number] = "the golden, on derived calls where the kernel differs from it on one device"
    return True


def _has_one_answer(spec: OpSpec, call: Derived, sizes: tuple[int, ...], runner: GoldenRunner) -> bool:
    """The golden and the kernel both settle ties by place, as argmax does. topk does so only on a few values."""
    longer = [(*sizes[:place], 8 * size, *sizes[place + 1 :]) for place, size in enumerate(sizes)]
    tries = product([sizes, *longer], range(2), (False, True))
    made = (Problem(spec, call.number, own, ONE_RANK, seed, 0, runner, by_kernel) for own, seed, by_kernel in tries)
    problems = [each for each in made if not each.undefined]  # the kernel may communicate
    return any(all(each.breaks_ties_by_place(sign) for each in problems) for sign in (1, -1))


def _stays_exact(problem: Problem) -> bool:
    """The results are integers, with room for a rule to scale them before they wrap around."""
    if any(each.is_floating_point() for each in problem.outputs):
        return False
    rough = problem.in_fp64() or problem.expected  # an operator of integers alone takes no floats
    return all(np.abs(each).max(initial=0) < 2.0**60 for each in rough)


def _has_other_arguments(call: Sample) -> bool:
    return isinstance(call, Derived) and (call.aspect == "argument" or _has_other_arguments(call.parent))
