"""The pipeline's way in: from document targets and options to jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from ...files.record import Recording
from ...loading.targets import DocumentTarget
from ...results.documents import DocumentCheck
from ..job import Context, Job
from ..options import Options
from .check import check_document
from .host_code import code_beside, register_of
from .options import DocumentOptions


def plan(targets: Sequence[DocumentTarget], options: Options) -> Iterator[Job]:
    return (Job(partial(_run, target.path, document_options(options))) for target in targets)


def document_options(options: Options) -> DocumentOptions:
    return DocumentOptions(**{each.name: getattr(options, each.name) for each in fields(DocumentOptions)})


def _run(path: Path | None, options: DocumentOptions, context: Context) -> list[DocumentCheck]:
    if path is not None:  # no run reads op_kernel, but the installed operator was built from it
        native = [register_of(path), *code_beside(path, "op_host"), *code_beside(path, "op_kernel")]
        Recording.running().include(filter(None, native))
    return [check_document(path, options, context.server, partial(context.advance, "precision: case document"))]
