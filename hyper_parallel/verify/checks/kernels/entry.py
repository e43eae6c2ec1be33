"""The pipeline's way in: from kernel targets and options to jobs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...files.writing import require_writable
from ...hosts.code import kernel_files
from ...hosts.kernels import BACKENDS, PORTABLE, default_backend, has_kernel
from ...loading.targets import KernelTarget
from ...results import PrecisionCheck
from ...results.errors import UsageError
from ..job import Context, Job
from ..options import Options
from .check import KernelCheck
from .declared import dtype_name
from .runner import Kernel, Runner
from .vendor import ChipFound, NothingFits


def plan(targets: Sequence[KernelTarget], options: Options) -> Iterator[Job]:
    """The built-in kernels are many and quick, so they share their ranks. A user's file never does."""
    if options.backend not in (None, *BACKENDS):
        raise UsageError(f"the back end must be one of {', '.join(BACKENDS)}, not {options.backend!r}")
    kernels: dict[tuple[str, Path | None], Kernel] = {}
    for target in targets:
        backend = options.backend or default_backend(options.device)
        if not options.backend and (target.path or not has_kernel(target.spec.name, backend)):
            backend = PORTABLE
        if target.path is not None or has_kernel(target.spec.name, backend):
            words = [*target.words, *["--backend", backend] * bool(options.backend and target.path is None)]
            kernel = Kernel(target.spec, target.path, backend, options.command_for("precision", words))
            kernels[target.spec.name, target.path] = kernel
        elif not options.survey:
            raise UsageError(f"{target.spec.name} has no {backend} kernel")
    options = _checked(options)
    if built_in := [kernel for kernel in kernels.values() if kernel.source is None]:
        yield Job(partial(_run, built_in, options), weight=len(built_in))
    yield from (Job(partial(_run, [each], options), each.source) for each in kernels.values() if each.source)


def _checked(options: Options) -> Options:
    options.group_sizes()
    if options.save is not None:
        require_writable(Path(options.save, "case"))
    standard = options.standard or (None if (options.rtol, options.atol) == (None, None) else "allclose")
    if standard is None and options.threshold is not None:
        raise UsageError("--threshold needs --standard mere-mare, cann or snr")
    is_narrowed = options.command != "run" and bool(options.cases or options.backend or options.device != "cpu")
    dtypes = list(dict.fromkeys(map(dtype_name, options.dtypes)))
    return replace(options, standard=standard, dtypes=dtypes, survey=options.survey and not is_narrowed)


def _run(kernels: Sequence[Kernel], options: Options, context: Context) -> Iterator[PrecisionCheck]:
    chip: str | None = None

    def advance(name: str, share: float) -> None:
        context.advance(f"precision: {name}", share / len(kernels))

    def check(kernel: Kernel) -> PrecisionCheck:
        nonlocal chip
        try:
            result = KernelCheck(kernel, options, runner, partial(advance, kernel.spec.name)).run()
        except ChipFound as found:
            chip = str(found)
            runner.close()
            return check(replace(kernel, chip=chip))
        except NothingFits as why:
            if kernel.source or (options.backend and len(kernels) == 1):
                raise
            # As for a user's call.
            command = [word for word in kernel.command if word not in ("--backend", kernel.backend)]
            result = check(Kernel(kernel.spec, None, PORTABLE, [*command, "--backend", PORTABLE]))
            note = "the portable kernel was checked, and not the vendor's"
            if options.backend:
                result.account.not_checked(kernel.backend, note, "leave out this operator, or --backend", str(why))
            else:
                result.warnings.append(f"{note}. {why}")
            return result
        if kernel.source is None:
            context.note_code(kernel.spec.name, "kernel", kernel_files(kernel.spec.name, kernel.backend))
        return result

    with closing(Runner(context.server, options)) as runner:
        for kernel in kernels:
            yield check(replace(kernel, chip=chip if kernel.backend != PORTABLE else None))
