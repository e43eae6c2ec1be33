"""``hp-verify infer``: write a rule from a golden, and give it out only once replay has passed it."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checks.branches import UserCode
from ..checks.job import Progress
from ..checks.layouts.goldens import GoldenRunner
from ..checks.layouts.inference import writing
from ..checks.layouts.inference.search import Inferred, Search
from ..checks.layouts.workers import ends_its_process
from ..checks.options import Meshes, Options, PathLike
from ..files.fingerprints import name_of
from ..files.text import read_text
from ..files.writing import require_writable, write_atomically
from ..loading.goldens import spec_of_function, spec_of_overload, specs_without_rule
from ..results import Report
from ..results.errors import UsageError
from ..specs import OpSpec, TensorArg
from ..specs.source import SourceWriter, Unwritable
from .verifying import check_layouts

_LAYERS = ("upstream", "torch")
_TYPES = {TensorArg: "Tensor", int: "int", float: "float", bool: "bool", str: "str", tuple: "int[]", list: "int[]"}


def infer_rule(
    target: PathLike,
    *,
    output: PathLike | None = None,
    layer: str | None = None,
    host: PathLike | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    seed: int = 0,
    timeout: float = Options.timeout,
    jobs: int = 0,
    progress: Progress | None = None,
) -> Report:
    """Infer the rule of each spec in a file that has none, or of a function such as ``"torch.roll"``, and replay it.

    If it passes, the report's ``inferred`` is the rule file, which is also written to ``output``. ``layer`` is
    "upstream" or "torch", for a rule of theirs. An upstream one is replayed on the checkout ``host``, or on this layer.
    """
    replay: dict[str, Any] = {"meshes": meshes, "effort": effort, "seed": seed, "timeout": timeout, "jobs": jobs}
    options = Options(command="layouts", host=_host(layer, host), **replay)
    name = os.fspath(target)
    path = None if name.startswith("torch.") and not name.endswith(".py") and not os.path.exists(name) else Path(name)
    if output is not None:
        if path is not None and Path(output).resolve() == path.resolve():
            raise UsageError(f"--output {output} would overwrite the target")
        require_writable(Path(output))
    given = [spec_of_function(name)] if path is None else specs_without_rule(path)
    specs = [_for_pytorch(each, path) for each in given] if layer == "torch" else given
    searches = [_rules_for(spec, path, options) for spec in specs]
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "inferred_rule.py")
        for rules in zip(*searches):
            source = _source(rules, given, name, path, layer)
            if draft.exists() and draft.read_text(encoding="utf-8") == source:
                continue
            write_atomically(draft, source)
            if path is not None and str(path.resolve().parent) not in sys.path:
                sys.path.append(str(path.resolve().parent))
            report = check_layouts([draft], host=options.host, progress=progress, **replay)
            if report.passed:
                break
        command = [*replace(options, host=host).command_for("infer", [name]), *["--for", str(layer)] * bool(layer)]
        _forget_draft(report, draft, shlex.join([*command, *options.flags("meshes", "effort")]))
    report.notes += [f"{own.spec.name}: no sharding was found" for own in rules if not writing.shards_anything(own)]
    if layer == "upstream" and host is None:
        report.notes.append("it was replayed on this project's layer; --host PATH replays it on a checkout")
    if not report.passed:
        for finding in report.findings:
            finding.picture = "\n\n".join(["The rule that was inferred:", *map(writing.short_form, rules)])
        return report
    report.inferred = source
    if output is not None:
        write_atomically(Path(output), source)
    return report


def _rules_for(spec: OpSpec, path: Path | None, options: Options) -> Iterator[Inferred]:
    constants = UserCode(spec.golden, path).constants if path else ()

    def rules(cautious: bool) -> Iterator[Inferred]:
        return Search(spec, constants, options.seed, GoldenRunner(options.timeout if path else None), cautious).rules()

    return rules(cautious=bool(options.jobs) and ends_its_process(lambda: next(rules(False))))


def _host(layer: str | None, host: PathLike | None) -> PathLike | None:
    if layer not in (None, *_LAYERS):
        raise UsageError(f"--for must be {' or '.join(_LAYERS)}, not {layer!r}")
    if host == "auto" or (host is not None and layer != ("torch" if host == "torch" else "upstream")):
        raise UsageError("--host PATH goes with --for upstream, and --host torch with --for torch")
    return "torch" if layer == "torch" else host


def _for_pytorch(spec: OpSpec, path: Path | None) -> OpSpec:
    """A user's plain function will be made an operator."""
    found = spec_of_overload(spec)
    if path is None and found is None:
        raise UsageError(f"PyTorch decomposes {spec.name} before DTensor sees it, so a rule would never be asked")
    return spec if found is None or (path is not None and found.name.startswith("aten.")) else found


def _source(rules: Sequence[Inferred], given: Sequence[OpSpec], name: str, path: Path | None, layer: str | None) -> str:
    if layer is None and path is not None:
        return writing.own_layer(rules, before=read_text(path, "a Python file"))
    if layer is None:
        return writing.own_layer(rules, after=writing.spec_source(rules[0], name, call=name))
    writer, operators, specs = SourceWriter(taken=("tensor", "register", "changed", "asked", "placement")), [], []
    try:
        for rule, spec in zip(rules, given):
            operator = golden = name if path is None and layer == "upstream" else writer.expression(rule.spec.golden)
            options: dict[str, Any] = {"call": name} if golden == name else {}
            if layer == "torch" and rule.spec.name == spec.name:
                operator = golden = _new_operator(rule, golden, writer)
            operators.append(operator if layer == "torch" else json.dumps(spec.name))
            options |= {"differentiable": False} if layer == "torch" or not spec.differentiable else {}
            specs.append(writing.spec_source(rule, golden, **options))
    except Unwritable as error:
        raise UsageError(f"a rule for another layer holds its golden as source, and {error}") from error
    definitions = "\n\n\n".join(["\n".join(writer.imports), *writer.definitions])
    if path is not None and any(own.spec.name != spec.name for own, spec in zip(rules, given)):
        definitions += f"\n\n\n{read_text(path, 'a Python file')}"  # it defines the operator
    return writing.other_layer(layer, list(zip(rules, operators)), definitions, "\n\n".join(specs))


def _new_operator(rule: Inferred, golden: str, writer: SourceWriter) -> str:
    """Adds the definition of a ``torch.library`` operator, which programs then call in the function's place."""
    trials, name = [each for case in rule.cases for each in case.trials], re.sub(r"\W", "_", rule.spec.name)
    words = []
    for each in rule.signature.parameters.values():
        values = [own.arguments[each.name] for own in sorted(trials, key=lambda own: own.distance)]
        first = next(value for value in (*values, 0.0) if value is not None)
        if type(first) not in _TYPES or (isinstance(first, list | tuple) and not all(type(x) is int for x in first)):
            raise UsageError(f"{name}: make it a torch.library.custom_op, since the type of {each.name} is not plain")
        default = "" if each.default is each.empty else f"={json.dumps(each.default)}"
        default = re.sub("true|false|null", lambda word: str(json.loads(word[0])), default)
        words.append(f"{_TYPES[type(first)]}{'?' * (each.default is None)} {each.name}{default}")
    results = ", ".join(["Tensor"] * len(trials[0].facts.outputs or ()))
    schema = f"({', '.join(words)}) -> ({results})"
    writer.definitions.append(
        f"{name}_op = torch.library.custom_op(\n"
        f'    "inferred::{name}", {golden}, mutates_args=(), schema={schema!r}\n'
        f")\n{name}_op.register_fake({golden})"
    )
    return f"torch.ops.inferred.{name}.default"


def _forget_draft(report: Report, draft: Path, command: str) -> None:
    """The file that was replayed is gone by the time that anyone reads the report."""
    for names in (report.targets, *(own for parts in report.code.values() for own in parts.values())):
        names[:] = [each for each in names if each != name_of(draft)]
    report.sources.pop(name_of(draft), None)
    report.repeat = None
    for check in report.layouts:
        check.rule, check.source = "inferred", None
    for finding in report.findings:
        finding.reproduce = command
