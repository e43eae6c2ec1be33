"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TARGET]...",
        help="Operators, or families as mc2; rule, kernel or operator files; case documents. Default: all built in.",
    ),
]
As = Annotated[str | None, option("--as", "NAME", "The operator, where the file does not name its own.")]
Cases = Annotated[list[str] | None, option("--case", "CASE", "Only this case, from a finding. Repeatable.")]
Dtypes = Annotated[list[str] | None, option("--dtype", "D", "Such as fp16, bf16 or fp32. Repeatable. Default: all.")]
Device = Annotated[str, option("--device", "cpu|cuda|npu", "Where real ranks run.")]
Backend = Annotated[
    str | None, option("--backend", "NAME", "Which built-in kernels to run: portable, ring, triton or torch_npu.")
]
Seed = Annotated[int, option("--seed", "N", "Chooses the values and the sampled cases.")]
Timeout = Annotated[float, option("--timeout", "SECONDS", "For one case.")]
Json = Annotated[Path | None, option("--json", "FILE", "Also write the result as JSON.")]
Shard = Annotated[str | None, option("--shard", "I/N", "Only this job's part of a run that N jobs share.")]

ChangedSince = Annotated[
    str | None, option("--changed-since", "REF", "Only the targets that the changes against this branch can affect.")
]

Standard = Annotated[
    str | None, option("--standard", "S", "The standard that decides: allclose, mere-mare, cann, l0-l2, snr, exact...")
]
Rtol = Annotated[float | None, option("--rtol", "X", "Your own relative tolerance.")]
Atol = Annotated[float | None, option("--atol", "X", "Your own absolute tolerance.")]
Threshold = Annotated[float | None, option("--threshold", "X", "Your own MERE threshold, or SNR floor in dB.")]
Reason = Annotated[str | None, option("--reason", "TEXT", "Why a looser tolerance is right. The report shows it.")]

Call = Annotated[str | None, option("--call", "EXPR", "A case document's operator, in x and dtype.")]
Reference = Annotated[str | None, option("--reference", "EXPR", "A case document's reference, in x and dtype.")]
Adapter = Annotated[Path | None, option("--adapter", "FILE.py", "make_inputs, call and reference for a document.")]
InputRange = Annotated[str | None, option("--input-range", "LOW,HIGH", "The range of a document's random inputs.")]
Language = Annotated[str, option("--lang", "en|zh", "The language of a document's report.")]
