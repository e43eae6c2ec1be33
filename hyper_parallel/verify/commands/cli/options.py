"""The command line's options, as data. Each has the name of the Python function's keyword that it fills."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ...checks.options import Options

REQUIRED = Parameter.empty
Command = Callable[[dict[str, Any]], None]


class Option(NamedTuple):
    annotation: Any
    default: Any


def option(flags: str, metavar: str, text: str, kind: Any = str, default: Any = None) -> Option:
    return Option(Annotated[kind, typer.Option(*flags.split(), metavar=metavar, help=text)], default)


def repeatable(flags: str, metavar: str, text: str, kind: Any = str, default: Any = None) -> Option:
    return option(flags, metavar, f"{text} Repeatable.", list[kind], default)


def switch(flags: str, text: str, default: bool = False) -> Option:
    return Option(Annotated[bool, typer.Option(*flags.split(), help=text)], default)


def argument(metavar: str, text: str, kind: Any = str, default: Any = REQUIRED) -> Option:
    return Option(Annotated[kind, typer.Argument(metavar=metavar, help=text)], default)


def with_options(**options: Option) -> Callable[[Command], Callable[..., None]]:
    """Make a typer command of a function that takes a dictionary of those that have a value."""

    def decorate(command: Command) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            command({name: value for name, value in given.items() if value is not None})

        parameters = [Parameter(name, Parameter.KEYWORD_ONLY, **each._asdict()) for name, each in options.items()]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {name: each.annotation for name, each in options.items()}
        return run

    return decorate


def shared(names: str) -> dict[str, Option]:
    return {name: _SHARED[name] for name in names.split()}


_SHARED = {
    "targets": argument(
        "[TARGET]...",
        "Operators, or families as mc2; rule, kernel or operator files; case documents. Default: all built in.",
        list[str],
        None,
    ),
    "operator": option("--as", "NAME", "The operator, where the file does not name its own."),
    "cases": repeatable("--case", "CASE", "Only this case, from a finding."),
    "meshes": repeatable("--mesh", "2x4", "A mesh to replay on, not the defaults."),
    "effort": option("--effort", "N", "Scale the number of cases. 1 is about two seconds a rule.", float),
    "mutants": switch("--mutants", "Score each rule by the small changes to it that are caught."),
    "jobs": option("--jobs", "N", "Processes for layout replay; 0 stays in this one, for a debugger.", int),
    "num_cards": repeatable("--num-cards", "N", "Ranks, from 1 to 8. Default: 2 and 4.", int),
    "dtypes": repeatable("--dtype", "D", "Such as fp16, bf16 or fp32. Default: all."),
    "backend": option(
        "--backend",
        "NAME",
        "Which built-in kernels to run: portable, ring, triton, or torch_npu, the default on an NPU.",
    ),
    "save": option("--save", "FOLDER", "Write each failing case's tensors there.", Path),
    "device": option("--device", "cpu|cuda|npu", "Where real ranks run.", default=Options.device),
    "seed": option("--seed", "N", "Chooses the values and the sampled cases.", int, Options.seed),
    "timeout": option("--timeout", "SECONDS", "For one case.", float, Options.timeout),
    "shard": option("--shard", "I/N", "Only this job's part of a run that N jobs share."),
    "changed_since": option(
        "--changed-since", "REF", "Only the targets that the changes against this branch can affect."
    ),
    "standard": option("--standard", "S", "The standard that decides: allclose, mere-mare, cann, l0-l2, snr, exact..."),
    "rtol": option("--rtol", "X", "Your own relative tolerance.", float),
    "atol": option("--atol", "X", "Your own absolute tolerance.", float),
    "threshold": option("--threshold", "X", "Your own MERE threshold, or SNR floor in dB.", float),
    "reason": option("--reason", "TEXT", "Why a looser tolerance is right. The report shows it."),
    "call": option("--call", "EXPR", "A case document's operator, in x and dtype."),
    "reference": option("--reference", "EXPR", "A case document's reference, in x and dtype."),
    "adapter": option("--adapter", "FILE.py", "make_inputs, call and reference for a document.", Path),
    "input_range": option("--input-range", "LOW,HIGH", "The range of a document's random inputs."),
    "language": option("--lang", "en|zh", "The language of a document's report.", default=Options.language),
    "json": option("--json", "FILE", "Also write the result as JSON.", Path),
    "html": option("--html", "FILE", "Also write one HTML page that works offline.", Path),
    "junit": option("--junit", "FILE", "Also write JUnit XML.", Path),
    "markdown": option("--markdown", "FILE", "Also write a summary for a pull request.", Path),
    "verbose": switch("--verbose -v", "Also print the tables of what ran."),
    "known": option("--known", "FILE", "Accepted findings: they are shown, and do not fail the run.", Path),
    "write_known": option("--write-known", "FILE", "Accept this run's findings, by adding them to FILE.", Path),
    "coverage": option("--coverage", "FILE", "Write coverage.py's data for rules and kernels, over all ranks.", Path),
}

TOLERANCE = shared("standard rtol atol threshold reason")
DOCUMENT = shared("call reference adapter input_range language")
FORMATS = shared("json html junit markdown verbose")
#: Every verifying command has these.
OUTPUTS = FORMATS | shared("known write_known coverage")
