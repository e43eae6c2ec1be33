"""The pipeline's way in: from kernel targets and options to jobs."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ...files.writing import require_writable, write_atomically
from ...hosts.code import kernel_files
from ...hosts.kernels import BACKENDS, has_kernel
from ...loading.targets import KernelTarget
from ...ranks import joined_ranks
from ...ranks.group_sizes import DEFAULT_CARDS, visible_cards
from ...results import PrecisionCheck
from ...results.errors import UsageError
from ..job import Context, Job
from ..options import Options
from .batches import check_batch, in_batches
from .options import Kernel, PrecisionOptions


def plan(targets: Sequence[KernelTarget], options: Options) -> Iterator[Job]:
    backend = options.backend or BACKENDS[0]
    if backend not in BACKENDS:
        raise UsageError(f"the back end must be one of {', '.join(BACKENDS)}, not {backend!r}")
    kernels: dict[tuple[str, Path | None], Kernel] = {}
    for target in targets:
        if target.path is not None or has_kernel(target.spec.name, backend):
            words = [*target.words, *["--backend", backend] * bool(options.backend and target.path is None)]
            kernel = Kernel(target.spec, target.path, backend, options.command_for("precision", words))
            kernels[target.spec.name, target.path] = kernel
        elif not options.survey:
            raise UsageError(f"{target.spec.name} has no {backend} kernel")
    if options.save is not None:
        require_writable(Path(options.save, "case"))
    is_narrowed = options.command != "run" and bool(options.cases or options.backend or options.device != "cpu")
    precision = PrecisionOptions(
        options.group_sizes(),
        options.dtypes,
        options.device,
        options.seed,
        options.timeout,
        options.tolerance,
        options.cases,
        options.survey and not is_narrowed,
        None if options.save is None else partial(_save, Path(options.save)),
        sizes_are_asked=bool(options.num_cards or joined_ranks()),
        default_sizes=DEFAULT_CARDS,
        cards=visible_cards(options.device)[0],
        keep_going=options.keep_going,
    )
    for batch in in_batches(kernels.values()):
        yield Job(partial(_run, batch, precision), batch[0].source)


def _run(batch: Sequence[Kernel], options: PrecisionOptions, context: Context) -> Iterator[PrecisionCheck]:
    for kernel in (kernel for kernel in batch if kernel.source is None):
        context.note_code(kernel.spec.name, "kernel", kernel_files(kernel.spec.name, kernel.backend))
    return check_batch(
        batch, options, context.server, lambda name, share: context.advance(f"precision: {name}", share / len(batch))
    )


def _save(folder: Path, name: str, content: bytes) -> Path:
    write_atomically(folder / name, content)
    return folder / name
