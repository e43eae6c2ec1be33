"""An inferred rule as Python source, for this project's layer, for upstream's, or for PyTorch's DTensor."""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from string import Template, ascii_lowercase
from typing import Any

from ....files.fingerprints import TEMPLATES
from ....specs import Sample, TensorArg
from ....specs.source import SourceWriter
from ..case import Identifier
from .reading import read_rule
from .search import Inferred, RuleCase, splits_of

_WIDTH = 116
_IMPORT = "from hyper_parallel.verify import OpSpec, Sample, tensor"


def short_form(inferred: Inferred) -> str:
    name, (first, *others) = json.dumps(inferred.spec.name), inferred.cases
    # A bare string takes several tensors by position only, and knows no other argument.
    if not (others or first.conditions or "{" in first.text or any(own.call.kwargs for own in first.trials)):
        return f'factor_rule({name}, "{first.text}")'
    return f"@factor_rule({name})\n{function_of(inferred)}"


def shards_anything(inferred: Inferred) -> bool:
    return any(each.length > 1 for case in inferred.cases for own in case.trials for each in splits_of(case.text, own))


def function_of(inferred: Inferred) -> str:
    writer = SourceWriter()
    parameters = [
        each if each.default is each.empty else each.replace(default=Identifier(writer.expression(each.default)))
        for each in inferred.signature.parameters.values()
    ]
    lines = [f"def {function_name(inferred)}{inspect.Signature(parameters)}:"]
    for conditions, text, _ in inferred.cases:
        answer = f'return {"f" * ("{" in text)}"{text}"'
        if not conditions:
            return "\n".join([*lines, f"    {answer}"])
        test = " and ".join(conditions)
        test = test if len(test) < _WIDTH - 8 else "(\n        " + "\n        and ".join(conditions) + "\n    )"
        lines += [f"    if {test}:", f"        {answer}"]
    return "\n".join([*lines, '    raise ValueError("the rule is not established for these arguments")'])


def function_name(inferred: Inferred) -> str:
    return "_" * inferred.spec.name[:1].isdigit() + re.sub(r"\W", "_", inferred.spec.name).strip("_") + "_rule"


def own_layer(rules: Sequence[Inferred], before: str = "", after: str = "") -> str:
    """``before`` is the user's file, and ``after`` the specs that it does not have."""
    bodies = list(map(short_form, rules))
    imports = ["import torch\n"] * any("torch." in each for each in (*bodies, after))
    imports += ["from hyper_parallel import factor_rule", *[_IMPORT] * bool(after)]
    return _joined(before, "\n".join(imports), *bodies, after)


def other_layer(layer: str, rules: Sequence[tuple[Inferred, str]], before: str, after: str) -> str:
    """Each rule comes with the source of its operator."""
    head, each = (TEMPLATES / f"inferred_{layer}.py.tmpl").read_text(encoding="utf-8").split("# Each rule\n")
    bodies = [
        Template(each).substitute(
            rule=function_of(own),
            function=function_name(own),
            operator=operator,
            Name=function_name(own).title().replace("_", "").removesuffix("Rule"),
        )
        for own, operator in rules
    ]
    shared = Template(head).substitute(reader=inspect.getsource(read_rule).strip())
    # These functions serve any rule, so no one rule runs all their branches.
    return _joined(re.sub(r"(?m)^ *def .*:$", r"\g<0>  # pragma: no cover", shared), before, *bodies, after)


def spec_source(inferred: Inferred, golden: str, **options: Any) -> str:
    """With samples for each case of the rule, in which the lengths that it shards are free."""
    samples = [each for case in inferred.cases for each in samples_of(case)]
    listed = "".join(f"        {each},\n" for each in dict.fromkeys(map(_written, samples)))
    flags = {"in_place": True} if inferred.spec.in_place else {}
    more = "".join(f"    {name}={value},\n" for name, value in (options | flags).items())
    return f"OpSpec(\n    {json.dumps(inferred.spec.name)},\n    {golden},\n    [\n{listed}    ],\n{more})"


def samples_of(case: RuleCase) -> list[Sample]:
    samples, nearest = [], min(each.distance for each in case.trials)
    others = [each for each in case.trials[1:] if each.distance == nearest]
    if any(own.isnan().any() for each in case.trials for own in each.facts.outputs or ()):
        others = [each for each in others if prod(each.facts.shapes[0]) > 8]  # a few values may all give NaN
    for trial in [case.trials[0], *others[:: len(others) // 2 or 1][:3]]:
        dims = [list(each.dims) for each in trial.call.tensors]
        for letter, split in zip(ascii_lowercase, splits_of(case.text, trial)):
            for own, role in zip(dims, split.inputs):
                if isinstance(role, int) and split.length > 1:
                    own[role] = letter
        args, kwargs = trial.call.bind([replace(each, dims=tuple(own)) for each, own in zip(trial.call.tensors, dims)])
        samples.append(Sample(*args, **kwargs))
    return samples


def _written(sample: Sample) -> str:
    writer = SourceWriter()

    def expression(value: Any) -> str:
        if isinstance(value, TensorArg):
            text = repr(value).replace("'", '"')
            return text if value.below is None else f"{text[:-1]}, below={json.dumps(value.below)})"
        if type(value) in (list, tuple):
            return repr(type(value)(Identifier(expression(each)) for each in value))
        return writer.expression(value)

    named = (f"{name}={expression(value)}" for name, value in sample.kwargs.items())
    return f"Sample({', '.join([*map(expression, sample.args), *named])})"


def _joined(*parts: str) -> str:
    return "\n\n\n".join(part.strip("\n") for part in parts if part.strip()) + "\n"
