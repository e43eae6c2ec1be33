"""The pipeline's way in: from document targets and options to jobs."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ...files.record import Recording
from ...loading.targets import DocumentTarget
from ...results.documents import DocumentCheck
from ..job import Context, Job
from ..options import Options
from .check import check_document
from .cpp_sources import code_beside, register_of
from .options import checked


def plan(targets: Sequence[DocumentTarget], options: Options) -> Iterator[Job]:
    return (Job(partial(_run, target.path, checked(options))) for target in targets)


def _run(path: Path | None, options: Options, context: Context) -> list[DocumentCheck]:
    if path is not None:  # no run reads op_kernel, but the installed operator was built from it
        native = [register_of(path), *code_beside(path, "op_host"), *code_beside(path, "op_kernel")]
        Recording.running().include(filter(None, native))
    return [check_document(path, options, context.server, partial(context.advance, "precision: case document"))]
