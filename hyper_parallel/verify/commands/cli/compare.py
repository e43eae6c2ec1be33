"""``hp-verify compare``."""

from pathlib import Path
from typing import Annotated

import typer

from ...results.errors import UsageError
from .options import Atol, Reason, Rtol, Standard, Threshold, option
from .outputs import Outputs, with_outputs
from .running import load, verify


@with_outputs
def compare(
    actual: Annotated[
        str, typer.Argument(metavar="ACTUAL", help="A .npy, .npz, .pt, .safetensors or raw .bin file, or a folder.")
    ],
    golden: Annotated[str, typer.Argument(metavar="GOLDEN", help="The right values. Tensors are paired by name.")],
    standard: Standard = None,
    reference: Annotated[
        str | None, option("--reference", "PATH", "A trusted result in the actual's precision, for l0-l2 and cann.")
    ] = None,
    tensor: Annotated[list[str] | None, option("--tensor", "NAME", "Only this tensor. Repeatable.")] = None,
    dtype: Annotated[str | None, option("--dtype", "D", "The dtype of raw files, such as fp16, e4m3 or int8.")] = None,
    golden_dtype: Annotated[str | None, option("--golden-dtype", "D", "The raw golden's, if it is wider.")] = None,
    shape: Annotated[str | None, option("--shape", "4x8", "The shape of raw files. One size may be -1.")] = None,
    format: Annotated[
        str | None, option("--format", "F", "Whose limits apply, if not the dtype's: hifloat32, e4m3, e5m2, fp4...")
    ] = None,
    wide_golden: Annotated[
        bool, typer.Option("--wide-golden", help="Let allclose and exact round a golden of a wider float type.")
    ] = False,
    rtol: Rtol = None,
    atol: Atol = None,
    threshold: Threshold = None,
    reason: Reason = None,
    equal_nan: Annotated[bool, typer.Option(help="Whether NaN matches NaN in the same place.")] = True,
    seed: Annotated[int, option("--seed", "N", "Only recorded in the report: nothing here is random.")] = 0,
    *,
    outputs: Outputs,
) -> None:
    """Compare two saved tensors, or two sets of them. The default standard is allclose, and snr for FP8 and FP4."""
    inputs = [path for path in (actual, golden, reference) if path]
    for flag, path in outputs.by_flag().items():
        if path is not None and path.is_file() and path.suffix not in (".json", ".html", ".xml", ".md"):
            for folder in (own for own in inputs if Path(own).resolve() in path.resolve().parents):
                raise UsageError(f"{flag} {path} would overwrite a file of {folder}")
    verify(
        lambda progress, recheck: load("compare_files")(
            actual,
            golden,
            standard=standard,
            reference=reference,
            tensors=tensor or (),
            dtype=dtype,
            golden_dtype=golden_dtype,
            shape=shape,
            format=format,
            wide_golden=wide_golden,
            rtol=rtol,
            atol=atol,
            threshold=threshold,
            equal_nan=equal_nan,
            reason=reason,
            seed=seed,
            progress=progress,
        ),
        outputs,
        inputs,
    )
