"""A finding as a standalone script: it needs only the host, and shows the fault on real gloo ranks."""

from collections.abc import Iterator, Sequence
from string import Template
from textwrap import fill, indent
from typing import Any

import numpy as np
import torch

from ...files.fingerprints import TEMPLATES
from ...hosts.host import Dialect
from ...numerics.geometry import Layout, blocks
from ...results import Finding
from ...specs import moves
from ...specs.source import SourceWriter, Unwritable
from .case import Case, Identifier
from .problems import GlobalTensor, Problem
from .replay import Subject
from .verdict import Failure, Outcome

_NAMES_IN_USE = {"call", "case", "compare", "flat", "golden", "mesh", "on_rank", "rank", "watching", "whole", "wrap"}


def attach_script(finding: Finding, subject: Subject, earlier: Sequence[Outcome], failing: Outcome) -> None:
    dialect = subject.host.dialect(subject.spec, subject.rule)
    if dialect is None or not failing.problems:
        return
    failure = failing.failure or Failure("output", "")
    problems = {"repeat": failing.problems, "gradient": failing.problems[-1:]}.get(failure.stage, failing.problems[:1])
    calls = [(outcome.case, outcome.problems[0]) for outcome in earlier if outcome.problems]
    refused_first = any(each.case == failing.case and each.verdict == "refused" for each in earlier[:1])
    try:
        finding.script = _Script(subject, dialect, failure, refused_first).text(
            finding, calls + [(failing.case, own) for own in problems]
        )
    except Unwritable as error:
        finding.details["script"] = f"there is none, since {error}"


class _Script:
    def __init__(self, subject: Subject, dialect: Dialect, failure: Failure, refused_first: bool) -> None:
        """``refused_first``: the fault is that the first call is refused, and accepted when it comes again last."""
        self._refused_first = refused_first
        self._subject, self._spec, self._dialect, self._failure = subject, subject.spec, dialect, failure
        self._source = SourceWriter(_NAMES_IN_USE)

    def text(self, finding: Finding, calls: Sequence[tuple[Case, Problem]]) -> str:
        dialect, mesh = self._dialect, calls[-1][0].mesh
        lines = [*dialect.setup.splitlines(), f"mesh = {dialect.mesh(mesh)}"]
        size, members = self._subject.host.world(mesh)
        if list(members) != list(range(size)):
            lines.append("rank = mesh.mesh.flatten().tolist().index(rank)  # its place in the mesh")
        if self._spec.family != moves.FAMILY:
            lines.append(f"golden = {self._source.expression(self._spec.golden)}")
            same = self._spec.call in (None, self._spec.golden)
            lines.append(f"call = {dialect.call or ('golden' if same else self._source.expression(self._spec.call))}")
        for position, (case, problem) in enumerate(calls, 1):
            lines += ["", *self._call(case, problem, is_last=position == len(calls))]
            if self._refused_first and position == 1:
                lines[-2:] = ["refused_at_first = True", *lines[-2:], "    refused_at_first = False"]
        if self._refused_first:
            lines.append("    assert not refused_at_first, 'the same call was refused before the other was made'")
        header = [f"{dialect.title}: {finding.op}: {finding.title}."]
        header += [
            f"{name.capitalize()}: {finding.details[name]}."
            for name in ("case", "after", "true")
            if name in finding.details
        ]
        refusal = dialect.refusal
        if raised := self._failure.raised:  # a crash, whatever it looks like
            refusal = f"({refusal}) and {raised!r} not in (type(error).__name__, type(error.__cause__).__name__)"
        template = (TEMPLATES / "finding.py.tmpl").read_text("utf-8")
        return Template(template).substitute(
            header="\n#\n".join(fill(part, 118, initial_indent="# ", subsequent_indent="# ") for part in header),
            imports="\n".join([*self._source.imports, dialect.imports.strip()]),
            definitions="".join(f"\n\n{definition}\n" for definition in self._source.definitions),
            size=size,
            body=indent("\n".join(lines), "    "),
            whole=dialect.whole.format("actual"),
            refusal=refusal,
        )

    def _call(self, case: Case, problem: Problem, is_last: bool) -> Iterator[str]:
        spec, failure, layouts = self._spec, self._failure, case.combination.layouts
        count = 1 if spec.family == moves.FAMILY else len(layouts)
        plain, distributed = [f"x{n}" for n in range(count)], [f"d{n}" for n in range(count)]
        for x, d, whole, layout in zip(plain, distributed, problem.inputs, layouts):
            yield f"{x} = {self._literal(whole.array, whole.dtype)}"
            yield f"{d} = {self._distributed(case, x, whole, layout, whole.dtype)}"
        backward = is_last and failure.stage == "gradient"
        wanted = [n for n in range(count) if backward and layouts[n] and problem.inputs[n].array.dtype == np.float64]
        if wanted:
            yield f"for leaf in {', '.join(f'x{n}, d{n}' for n in wanted)}:"
            yield "    leaf.requires_grad_()"
        for n in filter(problem.is_written, wanted):
            yield f"y{n}, e{n} = x{n}.clone(), d{n}.clone()"
            plain[n], distributed[n] = f"y{n}", f"e{n}"
        golden, call = self._calls(case, problem, plain, distributed)
        if not is_last:
            yield "with contextlib.suppress(Exception):  # an earlier call, which the last one needs"
            yield f"    {call}"
            return
        written = [f" + [{names[0]}]" * spec.in_place for names in (plain, distributed)]
        if spec.random:
            yield "torch.manual_seed(rank)  # the processes of a job share no seed, though forks do"
        else:
            yield f"expected = flat({golden}){written[0]}"
        yield "with watching():"
        yield f"    actual = flat({call}){written[1]}"
        if spec.random:
            yield f"    drawn = {self._dialect.whole.format('actual[0]')}.detach().clone()"
            yield "    dist.broadcast(drawn, 0)  # replicas must have drawn alike"
            yield f"    expected = flat({golden[:-1]}, result=drawn)){written[0]}"
        if not failure.grad_outputs:  # with them, the outputs were right, and gathering them would add nothing
            yield "    compare('output', actual, expected)"
        if failure.stage == "input" or problem.written:
            yield f"    compare('input', [{', '.join(distributed)}], [{', '.join(plain)}])"
        source, target = moves.ends(spec, layouts)
        if spec.family == moves.FAMILY and source is None:  # the host's own gather may undo a wrong cut
            yield "    compare('piece', [actual[0].to_local()], [d0.to_local()])"
        if failure.symptom == "target" and target is None:
            yield "    assert not hasattr(actual[0], 'to_local'), 'it is still distributed'"
        elif failure.symptom == "target":
            yield f"    target = {self._distributed(case, 'x0', problem.inputs[0], target)}"
            yield "    assert actual[0].placements == target.placements, f'it is {actual[0].placements}'"
        if wanted and failure.grad_outputs:
            yield from ("    " + line for line in self._backward(case, problem, wanted))

    def _backward(self, case: Case, problem: Problem, wanted: Sequence[int]) -> Iterator[str]:
        for n, layout in self._failure.grad_outputs.items():
            whole, dtype = problem.grad_outputs[n], problem.outputs[n].dtype
            assert whole is not None
            yield f"g{n} = {self._literal(whole.array, dtype)}"
            yield f"dg{n} = {self._distributed(case, f'g{n}', whole, layout, dtype)}"
        for name, outputs, prefix in (("wanted", "expected", ""), ("found", "actual", "d")):
            roots = ", ".join(f"{outputs}[{n}]" for n in self._failure.grad_outputs)
            leaves = ", ".join(f"{prefix or 'x'}{n}" for n in wanted)
            grad_outputs = ", ".join(f"{prefix}g{n}" for n in self._failure.grad_outputs)
            yield f"{name} = torch.autograd.grad([{roots}], [{leaves}], [{grad_outputs}], materialize_grads=True)"
        yield "compare('gradient', found, wanted)"

    def _calls(self, case: Case, problem: Problem, plain: list[str], distributed: list[str]) -> tuple[str, str]:
        spec, dialect, (_, axis, layouts) = self._spec, self._dialect, case.combination
        if spec.family == moves.FAMILY:
            (source, target), whole = moves.ends(spec, layouts), f"{plain[0]}.clone()"
            if target is None:
                return whole, f"{distributed[0]}.full_tensor()"
            move = dialect.redistribute if source else dialect.distribute_tensor
            assert move is not None
            return whole, move(distributed[0] if source else whole, target, case.mesh)
        group = "None" if axis is None else repr(case.mesh.names[axis])
        group = f"mesh.get_group({group})" if axis is not None and case.passes_process_group else group
        return "golden" + self._arguments(problem, plain, "None"), "call" + self._arguments(problem, distributed, group)

    def _arguments(self, problem: Problem, names: Sequence[str], group: str) -> str:
        args, kwargs = problem.sample.bind(list(map(Identifier, names)), Identifier(group))
        words = [*map(self._source.expression, args), *(f"{k}={self._source.expression(v)}" for k, v in kwargs.items())]
        return f"({', '.join(words)})"

    def _distributed(self, case: Case, name: str, whole: GlobalTensor, layout: Layout | None, dtype: Any = None) -> str:
        shape, ranks = whole.array.shape, range(case.mesh.size)
        if layout is None:
            return f"{name}.clone()"
        if any(layout.partial):
            piece = f"[{', '.join(self._literal(whole.piece(layout, rank), dtype) for rank in ranks)}][rank]"
        elif any(layout.dims):
            cuts = [
                ", ".join(f"{part.start}:{part.stop}" for part in block)
                for block in blocks(case.mesh, layout.dims, shape)
            ]
            piece = (
                f"[{', '.join(f'{name}[{cut}]' for cut in cuts)}][rank].clone(memory_format=torch.contiguous_format)"
            )
        else:
            piece = f"{name}.clone()"
        return self._dialect.wrap(piece, layout, case.mesh, shape)

    def _literal(self, array: np.ndarray, dtype: Any = None) -> str:
        return self._source.tensor(torch.from_numpy(array.copy()).to(dtype))
