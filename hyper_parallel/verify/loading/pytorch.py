"""Targets among the rules of PyTorch's DTensor, for ``--host torch``."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from ... import torch_versions
from ..files.sources import run_as_module
from ..hosts.host import Rule
from ..hosts.pytorch import npu_wheel
from ..hosts.pytorch.host import PyTorchHost
from ..hosts.pytorch.meshes import flattened_mesh, plain_mesh, sliced_mesh
from ..hosts.pytorch.registry import captured, holder_of, name_of_overload
from ..results import Report, Unchecked
from ..results.errors import UsageError, one_line
from ..specs import OpSpec, Sample, built_in_specs, examples, find_spec
from ..specs.moves import REDISTRIBUTE
from ..specs.source import SourceWriter
from ..specs.spec import declared_specs, specs_of
from .loader import Given, Loader, case_prefix, suggestion
from .targets import RuleTarget, Target, word_for

_MOVES = {"redistribute": plain_mesh, "redistribute_sliced": sliced_mesh, "redistribute_flattened": flattened_mesh}
_NPU = dict(zip(npu_wheel.OPERATORS, ("AllGatherMatmul", "MatmulReduceScatter")))
_GROUPS = {"redistribution": tuple(_MOVES), "torch_npu": tuple(_NPU)}
_RANDOM = "PyTorch keeps the ranks' random states in step only on accelerators"
_NO_WHEEL = "torch_npu is not installed; the npu extra installs it, and it needs no CANN for this"


class PyTorchLoader(Loader):
    """``operator`` picks one of a file's rules."""

    identity = "torch"

    def __init__(self, report: Report, operator: str | None = None) -> None:
        super().__init__(report, operator)
        self._specs = built_in_specs()

    def load(self, given: Given) -> list[Target]:
        targets = super().load(given)
        titles = {each.host.title for each in targets if isinstance(each, RuleTarget)}
        self.report.host = "; ".join(sorted(titles, key=len))
        return targets

    def uses_operator(self, target: Target) -> bool:
        return target.path is not None

    def all_names(self) -> Iterable[str]:
        has_wheel = npu_wheel.wheel_folder() is not None
        self.report.not_replayed = {spec.name: _RANDOM for spec in self._specs if spec.random}
        self.report.not_replayed |= {} if has_wheel else dict.fromkeys(_NPU, _NO_WHEEL)
        return [*_MOVES, *[*_NPU] * has_wheel, *(spec.name for spec in self._specs if not (spec.random or spec.fusion))]

    def from_spec(self, spec: OpSpec) -> Target:
        return replace(_target(spec, PyTorchHost()), is_object=True)

    def from_name(self, name: str) -> Sequence[Target] | None:
        if name in _GROUPS:
            return [target for member in _GROUPS[name] for target in self.from_name(member) or ()]
        if name in _MOVES:
            return [_target(replace(REDISTRIBUTE, name=name), PyTorchHost(_MOVES[name]))]
        spec = find_spec(_NPU.get(name, name), self._specs)
        if spec is None:
            return None
        if spec.random or (spec.fusion and spec.name not in _NPU.values()):
            reason = _RANDOM if spec.random else "torch_npu has no DTensor rule for it"
            raise UsageError(f"{spec.name} cannot be replayed on this host: {reason}")
        return [_npu_target(spec) if spec.fusion else _target(spec, PyTorchHost())]

    def from_unknown_name(self, name: str) -> Sequence[Target]:
        return [_target(_op_info_spec(name, self._specs), PyTorchHost())]

    def from_file(self, path: Path) -> Sequence[Target]:
        return list(_file_targets(path, self.operator, self._specs, self.report))


def _target(spec: OpSpec, host: PyTorchHost) -> RuleTarget:
    return RuleTarget((spec.name,), spec, Rule(), host)


def _npu_target(ours: OpSpec) -> Target:
    name, folder = next(name for name in _NPU if _NPU[name] == ours.name), npu_wheel.wheel_folder()
    if folder is None:
        raise UsageError(f"{name} cannot be replayed: {_NO_WHEEL}")
    try:
        with captured() as rules:
            npu_wheel.load_rules(folder)
    except Exception as error:
        raise UsageError(
            f"the DTensor rules of the torch_npu at {folder} cannot be loaded: {one_line(error)}"
        ) from error
    source = SourceWriter()
    loading = f"{source.expression(npu_wheel.load_rules)}({source.expression(npu_wheel.wheel_folder)}())"
    rules.source = "\n\n\n".join(["\n".join(source.imports), *source.definitions, loading])
    samples = [sample for sample in ours.samples if not sample.kwargs.get("trans_x2")]
    spec = replace(ours, name=name, samples=samples, call=npu_wheel.fused_call(name), differentiable=False)
    version = next(
        (own.version for own in metadata.distributions(name="torch_npu", path=[str(folder.parent)])), "source"
    )
    title = f"torch_npu {version} on torch {torch.__version__}, with CPU stand-ins for its kernels"
    return _target(spec, PyTorchHost(rules=rules, name="torch_npu", title=title))


def _op_info_spec(name: str, built_in: list[OpSpec]) -> OpSpec:
    infos = [info for info in examples.op_infos() if name in (info.name, info.name.removeprefix("nn.functional."))]
    if not infos:
        hint = suggestion(name, (spec.name for spec in built_in))
        raise UsageError(f"{name!r} is neither a file nor an operator.{hint}")
    try:
        function = attrgetter(infos[0].name)(torch)
    except AttributeError:
        function = getattr(torch.Tensor, infos[0].name, infos[0].op)
    samples = examples.samples_from(function, [call for info in infos for call in examples.op_info_calls(info)])
    if not samples:
        raise UsageError(f"none of the OpInfo samples of {name} gives repeatable, finite results on other values")
    return OpSpec(name, function, samples, in_place=name.endswith("_") and not name.endswith("__"), family="opinfo")


def _file_targets(path: Path, wanted: str | None, built_in: list[OpSpec], report: Report) -> Iterator[Target]:
    notes = report.notes
    with captured() as rules, declared_specs() as made:
        module = run_as_module(path)
    names = {name_of_overload(overload): overload for overload in rules.operators}
    if not names:
        raise UsageError(f"{path} registers no rule with PyTorch's DTensor, as register_sharding would")
    if wanted is not None and wanted not in names:
        raise UsageError(f"--as {wanted}: {path} has rules for {', '.join(names)}")
    rules.source = (
        f"import runpy\n\nsys.path.append({str(path.resolve().parent)!r})\nrunpy.run_path({str(path.resolve())!r})"
    )
    for table, overload in rules.overruled():
        rules.entries[table, overload] = None
        rules.source += f"\n{holder_of(table)}.pop(torch.ops.{overload})  # or PyTorch would use its own rule"
        notes.append(
            f"in a program, torch {torch.__version__} ignores your rule for {overload}, since it has its own in "
            f"{holder_of(table)}; that one was taken out for this check"
        )
    declared = specs_of(vars(module), made, path)
    word = word_for(path, is_ambiguous=not path.suffix)
    for spec in specs_of({}, made, path) if wanted is None else ():
        if not any(any(_calls_by(spec, overload)) for overload in names.values()):
            fix = "correct its call or its golden, which may raise; or remove it"
            report.unchecked.append(Unchecked.of(spec.name, "a spec reaches none of the file's rules", fix))
    for name, overload in names.items():
        if wanted in (None, name):
            specs = [replace(spec, name=name) for spec in declared if any(_calls_by(spec, overload))]
            words = (word, "--as", name) if len(names) > 1 else (word,)
            for number, spec in enumerate(specs or [_derived_spec(name, overload, built_in, path, notes)]):
                rule = Rule(str(path), source=path)
                yield RuleTarget(words, spec, rule, PyTorchHost(rules=rules), path, case_prefix(number))


def _derived_spec(name: str, overload: Any, built_in: list[OpSpec], path: Path, notes: list[str]) -> OpSpec:
    if overload.has_kernel_for_dispatch_key(torch_versions.DispatchKey.CompositeImplicitAutograd):
        raise UsageError(f"{path}: {name} is decomposed before DTensor sees it, so its rule would never be asked")
    stem = re.sub(r"^_*(native_)?|(_backward.*|_forward|_)$", "", overload._opname)
    calls = [call for spec in built_in if stem in spec.name for call in _calls_by(spec, overload)]
    for info in examples.op_infos() if overload.namespace == "aten" else ():
        known_as = (info.name, info.aten_name, info.aten_backward_name, *(alias.name for alias in info.aliases or ()))
        if any(own and own.replace(".", "_").endswith((stem, overload._opname)) for own in known_as):
            function = (info.inplace_variant if overload._schema.is_mutable else None) or info.op
            calls += [
                own for call in examples.op_info_calls(info) for own in examples.calls_of(overload, function, call)
            ]
    samples, origin = (
        examples.samples_from(overload, calls),
        "our specs" + " and PyTorch's OpInfo tests" * bool(calls),
    )
    if not samples:
        samples, origin = (
            examples.guessed_samples(overload),
            "a guess at its arguments; an OpSpec in the file would replace them",
        )
    if not samples:
        raise UsageError(
            f"{path}: no arguments are known on which {name} runs; declare an OpSpec that calls it, in the file"
        )
    fixed = ", ".join(examples.never_varied(overload, samples))
    unchecked = f". Never varied, so other values are not checked: {fixed}" if fixed else ""
    notes.append(f"{name}: {len(samples)} samples, from {origin}{unchecked}")
    writes = overload._schema.arguments[0].alias_info
    # Its backward is other operators, with rules of their own.
    return OpSpec(name, overload, samples, differentiable=False, in_place=bool(writes and writes.is_write))


def _calls_by(spec: OpSpec, overload: Any) -> Iterator[examples.Call]:
    samples: Sequence[Sample] = () if spec.fusion or spec.random else spec.samples
    for sample in samples:
        yield from examples.calls_of(overload, spec.call or spec.golden, examples.example(sample))
