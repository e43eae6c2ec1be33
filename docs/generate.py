"""Makes the pages of docs/reference from the code. ``make docs`` writes them, and a test holds them current."""

import dataclasses
import enum
import importlib
import inspect
import json
import math
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import typer.main

from hyper_parallel.mc2 import backends
from hyper_parallel.mc2.calling import OPERATORS
from hyper_parallel.mc2.kernels import KERNELS
from hyper_parallel.platform import MINDSPORE_OPERATORS
from hyper_parallel.verify.checks.kernels.calls import fusion_of
from hyper_parallel.verify.checks.kernels.cases import CASES
from hyper_parallel.verify.checks.kernels.declared import DECLARATIONS, keywords_of, signature
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.gating.settings import OperatorThresholds, Settings
from hyper_parallel.verify.specs import built_in_specs, kernel_specs
from hyper_parallel.verify.standards import limits
from tests.npu import cpu_kernels, wheel

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs" / "reference"
PUBLIC_MODULES = (
    "hyper_parallel",
    "hyper_parallel.mc2",
    "hyper_parallel.shmem",
    "hyper_parallel.collectives",
    "hyper_parallel.verify",
    "hyper_parallel.verify.standards",
    "operator_api",
)
#: The classes whose methods users call.
WITH_METHODS = ("DTensor", "DeviceMesh", "Layout", "SymmetricHeap", "PrepareContext", "RuntimeContext")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in lines)


def code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`hp-verify` and `python -m hyper_parallel.verify` are the same. [The Python API](api.md) mirrors them."
    every = typer.main.get_command(app).commands
    users: dict[tuple[str, str], list[str]] = {}
    for name, command in every.items():
        for parameter in command.params:
            users.setdefault(option_row(parameter), []).append(name)
    shared = {row: names for row, names in users.items() if len(names) > 1 and row[0].startswith("`-")}
    for name, command in every.items():
        yield from (f"## {name}", inspect.cleandoc(command.help))
        if own := [row for row in map(option_row, command.params) if row not in shared]:
            yield table(["Argument", "Meaning"], own)
        if common := [row[0].strip("`").split()[0] for row, names in shared.items() if name in names]:
            yield f"[Shared options](#shared-options): {code(common)}."
    yield from ("## Shared options", table(["Option", "Meaning"], shared))


def option_row(parameter: Any) -> tuple[str, str]:
    names = [*parameter.opts, *parameter.secondary_opts] if parameter.opts[0].startswith("-") else []
    usage = " ".join(filter(None, [" / ".join(names), parameter.metavar])) or parameter.name.upper()
    default = getattr(parameter.default, "value", parameter.default)
    return f"`{usage}`", parameter.help + (f" Default: {default}." if type(default) in (str, int, float) else "")


def api() -> Iterator[str]:
    yield "# Python API"
    yield (
        "These names keep working in later releases, and everything else is internal. Those that upstream has are "
        "public at its paths too: `core.dtensor.{device_mesh,dtensor,layout,placement_types}`, "
        "`core.shard.ops.{parallel_ops,parallel_ops_register}`, and the modules of the `AllGatherMatmul` and "
        "`MatmulReduceScatter` rules."
    )
    printed: set[str] = set()
    for module in map(importlib.import_module, PUBLIC_MODULES):
        yield f"## {module.__name__}"
        for name in module.__all__:
            value = getattr(module, name)
            yield from (f"### {name}", f"`{call_form(name, value)}`")
            # Several operators share a paragraph, which is printed once.
            for paragraph in docstring(value).split("\n\n"):
                if paragraph and paragraph not in printed:
                    printed.add(paragraph)
                    yield paragraph
            if name in WITH_METHODS and (listed := "\n".join(methods(value))):
                yield listed


def call_form(name: str, value: Any) -> str:
    if isinstance(value, enum.EnumMeta):
        return ", ".join(f"{name}.{member}" for member in value.__members__)
    if not callable(value):
        return f"{name} = {value!r}"
    if isinstance(value, type) and (issubclass(value, Exception) or name in ("DTensor", "Finding", "Report")):
        return f"class {name}"
    words = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            words.append(str(each.replace(annotation=each.empty)).replace("<factory>", "..."))
    return f"{name}({', '.join(words)})"


def docstring(value: Any) -> str:
    """Without those that Python makes up. A line that begins with an argument's name becomes an item of a list."""
    text = inspect.cleandoc(value.__doc__ or "") if callable(value) or isinstance(value, property) else ""
    if isinstance(value, enum.EnumMeta) or text.startswith(f"{getattr(value, '__name__', '')}("):
        return ""
    text = re.sub(r"Args:\n((?:    .*\n?)+)", lambda found: textwrap.dedent(found[1]), text)
    return re.sub(r"(?m)^([a-z_]+(?:, [a-z_]+)*): ", r"- `\1`: ", text).replace("``", "`")


def methods(owner: type) -> Iterator[str]:
    """The public ones that have a docstring, its own and those of our base classes."""
    ours = [base for base in owner.__mro__ if base.__module__.startswith("hyper_parallel")]
    for name in dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_")):
        member = getattr(owner, name)
        member = property(member.func) if isinstance(member, cached_property) else member
        if isinstance(member, property) or inspect.isfunction(member) or inspect.ismethod(member):
            form = name if isinstance(member, property) else call_form(name, member)
            if text := " ".join(docstring(member).split()):
                yield f"- `{form}`: {text}"


def operators() -> Iterator[str]:
    yield "# Operators"
    yield "Each has a rule and a spec. A name or a family is a target. Python's operators use the same rules."
    families: dict[str, list[str]] = {}
    for spec in built_in_specs():
        families.setdefault(spec.family, []).append(spec.name)
    yield table(["Family", "Operators"], [(f"`{name}`", code(sorted(own))) for name, own in sorted(families.items())])

    yield "## Back ends"
    yield "All ran on CPU ranks. Calls of torch_npu and of MindSpore's primitives passed their schemas only."
    # Read and not imported: whether Triton interprets or compiles is fixed by its first import.
    triton = re.findall(r"(?m)^def (\w+)", (ROOT / "hyper_parallel/mc2/triton_backend/launch.py").read_text())
    have = {"portable": dir(backends.load("portable")), "ring": dir(backends.load("ring")), "triton": triton}
    rows = []
    for name, kernel in sorted({each.function.__name__: each.kernel for each in OPERATORS.values()}.items()):
        own = [backend for backend, kernels in have.items() if kernel.name in kernels]
        if called := {form.operator for forms in kernel.forms.values() for form in forms}:
            is_checked = all(hasattr(cpu_kernels, each) for each in called)
            own.append("torch_npu" if is_checked else "torch_npu (schema not checked)")
        rows.append((f"`{name}`", ", ".join(own + ["MindSpore"] * (name in MINDSPORE_OPERATORS))))
    yield table(["Operator", "Back ends"], rows)

    yield "## torch_npu"
    yield "The vendor's documented limits, for one rank. A2, A3 and 950 are generations of Ascend chips."
    chips: dict[tuple[str, ...], list[str]] = {}
    for kernel in KERNELS.values():
        for chip, forms in kernel.forms.items():
            for form in forms:
                chips.setdefault((f"`{kernel.name}`", f"`{form.operator}`", *form_limits(form)), []).append(chip)
    header = ["Kernel", "Calls", "Ranks", "Dtypes", "Scales", "Sizes", "Chips"]
    yield table(header, [(*row, ", ".join(on)) for row, on in sorted(chips.items())])
    yield table(["Not called", "Why"], [(f"`{name}`", why) for name, why in wheel.unused_operators().items()])


def form_limits(form: Any) -> tuple[str, str, str, str]:
    def allowed(values: Collection[int]) -> str:
        if not isinstance(values, range):
            return ", ".join(map(str, values))
        span = f"from {values[0]}" if values.stop == 2**31 else f"{values[0]} to {values[-1]}"
        return span if values.step == 1 else f"{span} by {values.step}"

    sizes = [f"{name}: {allowed(values)}" for name, values in form.sizes.items() if values != range(1, 2**31)]
    dtypes = dict.fromkeys(dtype for pair in form.dtypes for dtype in pair)
    scales = ", ".join(filter(None, form.scales))
    return allowed(form.ranks), ", ".join(dtypes), scales, "; ".join(sizes + ["`HCCL_BUFFSIZE`"] * form.needs_buffer)


def kernels() -> Iterator[str]:
    yield "# Kernel files: signatures, declarations and cases"
    yield "[Kernel files](../kernels.md) explains the check."
    yield "Shapes are one rank's. `...` may be a batch, t is its tokens and e its experts. A norm is the second result."
    rows = []
    for spec in kernel_specs():
        fusion = fusion_of(spec)
        shapes = ", ".join(f"{each.name} ({', '.join(each.dims.split())})" for each in fusion.operands if each.dims)
        rows.append((f"`{spec.name}`", f"`{signature(spec)}`", f"`{shapes}`", ", ".join(keywords_of(fusion)[1])))
    yield table(["`IMPLEMENTS`", "Function", "Shapes", "Keywords that it may take"], rows)
    yield from ("## Declarations", "What a file rules out is not owed, and the report lists it.")
    yield table(["Name", "Meaning"], [(f"`{name}`", meaning) for name, meaning in DECLARATIONS.items()])
    yield "## Cases"
    yield "A kernel gets each case that applies to it. `--case` takes `NAME`, `LAYER` or `LAYER/NAME`."
    yield "The others are [derived](../kernels.md#derived-cases)."
    yield table(["Case", "Checks"], [(f"`{case.name}`", case.about) for case in CASES])


def standards() -> Iterator[str]:
    yield "# Precision standards"
    yield "[Comparing tensors](../tensors.md) has their sources and definitions."
    yield table(["Standard", "Asks for"], [(f"`{name}`", text) for name, text in limits.DESCRIPTIONS.items()])
    yield "A standard cannot be used where its cell is blank."
    rows = []
    for name in limits.FORMATS:
        close = [f"{own[name].rtol:g}" if name in own else "" for own in limits.TOLERANCES.values()]
        cann = [f"2^{math.log2(each):g}" for each in limits.CANN[name]] if name in limits.CANN else [""] * 4
        rows.append((name, limits.usual_standard(name), *close, f"{limits.SNR_FLOOR_DB[name]:g}", *cann))
    tolerances = [f"`{name}` rtol and atol" for name in limits.TOLERANCES]
    small = ["A golden is small below", "It is wrong above", "Ceiling on its error"]
    yield table(["Format", "Default", *tolerances, "SNR floor, dB", "T", *small], rows)


def gate_settings() -> Iterator[str]:
    def keys(owner: Any) -> str:
        rows = [(f"`{each.name.replace('_', '-')}`", each.metadata["help"]) for each in dataclasses.fields(owner)]
        return table(["Key", "Meaning"], rows)

    yield "# The gate's settings"
    yield (
        "They are the table `[tool.hp-verify.gate]` of `pyproject.toml`, or of `--config`. Paths are relative to where "
        "[the gate](../gate.md) runs. An unknown key is an error, since a misspelt one would switch a check off."
    )
    yield from (keys(Settings), "## For an operator", "Of several rules for one operator, the worst counts.")
    yield keys(OperatorThresholds)


def report() -> Iterator[str]:
    schema = json.loads((ROOT / "hyper_parallel/verify/report.schema.json").read_bytes())
    definitions = schema["definitions"]

    def rows(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        plain = []
        for name, field in node.get("items", node)["properties"].items():
            inner = field.get("items", field)
            targets = re.findall(r"#/definitions/(\w+)", json.dumps(field)) if "properties" not in inner else []
            words = [field.get("description") or next((definitions[each].get("description") for each in targets), "")]
            words += [f"See [{each}](#{each})." for each in dict.fromkeys(targets) if each in objects]
            words += [f"One of {code(map(json.dumps, field['enum']))}."] if "enum" in field else []
            if text := " ".join(filter(None, words)):
                yield f"`{prefix}{name}`", text
            elif "properties" not in inner:
                plain.append(prefix + name)
            if "properties" in inner:
                yield from rows(inner, f"{prefix}{name}{'[]' * ('items' in field)}.")
        if plain:
            yield code(plain), "As named."

    objects = [name for name, node in definitions.items() if "properties" in node.get("items", node)]
    yield "# The JSON report"
    yield (
        "It is strict JSON, and is written atomically. [The schema](../../hyper_parallel/verify/report.schema.json) "
        f"has the types. {schema['description']}"
    )
    yield table(["Field", "Holds"], rows(schema))
    for name in objects:
        yield from (f"## {name}", table(["Field", "Holds"], rows(definitions[name])))


def pages() -> dict[Path, str]:
    notice = "<!-- Made from the code by `make docs`. Do not edit. -->"
    return {
        FOLDER / f"{page.__name__.replace('_', '-')}.md": "\n\n".join([notice, *page()]) + "\n"
        for page in (commands, api, operators, kernels, standards, gate_settings, report)
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
