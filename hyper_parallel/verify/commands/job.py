"""One command's work: from targets and options to the sections of a report."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checks import case_documents as documents
from ..checks.case_documents.document import operator_name
from ..checks.case_documents.host_code import code_beside, register_of
from ..checks.kernels import Kernel, PrecisionOptions, check_batch, in_batches
from ..checks.kernels.cases import LAYERS
from ..checks.layouts import LayoutOptions, check_rules
from ..checks.layouts.replay import Subject
from ..checks.mutants.scoring import Scored, score_mutants
from ..checks.operator_files import OperatorOptions, check_operator_file
from ..files.fingerprints import name_of, names_of
from ..files.record import Recording
from ..files.writing import require_writable, write_atomically
from ..gating.affected import Selection
from ..gating.declarations import operator_of
from ..hosts.code import kernel_files, rule_files
from ..hosts.kernels import BACKENDS, has_kernel
from ..hosts.native import NativeHost
from ..hosts.patching import install
from ..loading.targets import Resolved, Target, resolve
from ..ranks import ForkServer, joined_ranks
from ..report import documents as document_reports
from ..results import Report, environment
from ..results.errors import UsageError
from ..specs import OpSpec
from .checks import DEFAULT_CARDS, Progress, check_seed_and_timeout, common_words, group_sizes, visible_cards
from .measuring import unmeasured
from .request import PrecisionRequest
from .shards import parse_shard

Step = Callable[[ForkServer], None]

#: For the progress bar: how many replays the mutants of a rule take as long as.
_MUTANTS_WEIGHT = 30


class Job:
    def __init__(
        self,
        given: Sequence[str | os.PathLike[str] | OpSpec],
        operator: str | None,
        seed: int,
        timeout: float,
        progress: Progress | None,
        request: PrecisionRequest,
        shard: str | None = None,
        about: Sequence[object] = (),
        changed_since: str | None = None,
    ) -> None:
        """``about`` is what else all the shards of one run have in common."""
        check_seed_and_timeout(seed, timeout)
        given = [given] if isinstance(given, str | os.PathLike | OpSpec) else given
        self._named, self._record = bool(given), Recording.running()
        self._selection = None if changed_since is None else Selection(changed_since)
        self._specs = [each for each in given if isinstance(each, OpSpec)]
        # Expressions with no document are an operator by themselves.
        self._bare_expressions = request.describes_an_operator and not given
        resolved = Resolved() if self._bare_expressions else resolve(given, operator)
        self._targets, self._operator, self._request = resolved.targets, operator, request
        self._seed, self._timeout, self._progress = seed, timeout, progress
        self._done, self._total, self._skipped = 0.0, 1, list[Target]()
        names = [target.words[0] for target in self._targets if self._named]
        about = (*about, request.device, request.backend, list(request.dtypes), request.num_cards, list(request.cases))
        self.report = Report(seed, environment(), notes=resolved.notes, shard=parse_shard(shard, names, *about))
        self.report.borrowed, self.report.unchecked = resolved.borrowed, resolved.unchecked
        self.report.only = [] if set(request.cases) == set(LAYERS) else list(request.cases)

    def choose(
        self, parts: Sequence[str], suits: Callable[[Target], bool] = lambda target: True, complaint: str = ""
    ) -> None:
        """Keep what this command checks. A named target that it cannot check must not pass unnoticed beside others."""
        suitable = {target.words[0] for target in self._targets if suits(target)}
        for target in self._targets if self._named else ():
            if target.words[0] not in suitable:
                raise UsageError(f"{target.words[0]} {complaint}")
        self._targets = list(filter(suits, self._targets))
        if self.report.shard is not None:
            self._targets = self.report.shard.take(self._targets, "targets")
        if self._selection is not None:
            self._skipped = [target for target in self._targets if self._skips(self._selection, target, parts)]
            self._targets = [each for each in self._targets if not any(each is other for other in self._skipped)]
            self._selection.tell(self.report, bool(self._targets))
        self.rules = [target for target in self._targets if target.rule is not None]
        files = [*(target.words[0] for target in self._targets if self._named), *filter(None, [self._request.adapter])]
        rule_sources = [each.rule.source for each in self.rules if each.rule and each.rule.source]
        self._record.include([*files, *rule_sources])
        self.report.targets = names_of([*files, *rule_sources])

    def _skips(self, selection: Selection, target: Target, parts: Sequence[str]) -> bool:
        """What was given as an object or an expression has no file that git could speak for."""
        request, rule, adapter = self._request, target.rule, self._request.adapter
        is_unplaced = rule is not None and rule.source is None and rule.make is not None
        if is_unplaced or any(target.spec is each for each in self._specs) or request.call or request.reference:
            return False
        own = (rule and rule.source) or target.kernel_file or target.operator_file or target.document
        files = [*filter(None, [own]), *([Path(adapter)] if adapter and target.document else [])]
        if spec := target.spec or target.kernel:
            op = spec.name
        elif target.document:
            op = operator_name(target.document, self._document_options())
        else:
            op = operator_of(files[0])
        has = {"rule": rule is not None, "kernel": rule is None or (target.kernel is not None and not own)}
        return selection.skips(self.report, op, [part for part in parts if has[part]], files, request.device)

    def expect(self, units: int) -> None:
        self._total = max(units, 1)

    def check_layouts(self, options: LayoutOptions, mutants: bool = False) -> None:
        rules = [
            (
                Subject(target.spec, target.rule, NativeHost(), self._seed, self._timeout, prefix=target.prefix),
                ["hp-verify", "layouts", *target.words, *common_words(self._seed, self._timeout)],
            )
            for target in self.rules
            if target.rule is not None and target.spec is not None
        ]
        self.report.only += options.cases
        if options.effort is None and self._named:
            options = replace(options, effort=1)
        self._total += len(rules) * _MUTANTS_WEIGHT * mutants
        self.report.layouts = check_rules(rules, options, lambda name, share: self._advance(f"layouts: {name}", share))
        sound = []
        for (subject, _), check in zip(rules, self.report.layouts):
            files = rule_files(check.op, subject.rule)
            self._note_code(check.op, "rule", files)
            if mutants and not check.findings:
                sound.append((check, Scored(subject, files)))

        def advance(name: str, share: float) -> None:
            self._advance(f"mutants: {name}", share, of=1 / _MUTANTS_WEIGHT)

        scores = score_mutants([rule for _, rule in sound], unmeasured(install), options, advance)
        for (check, _), score in zip(sound, scores):
            check.mutants = score

    def _note_code(self, op: str, part: str, files: Sequence[Path]) -> None:
        known = self.report.code.setdefault(op, {}).setdefault(part, [])
        known += [name for name in map(name_of, files) if name not in known]

    def precision_steps(self, survey: bool = False) -> list[Step]:
        """Every option is checked here, before anything long has run."""
        request = self._request
        paths = [None] if self._bare_expressions else [each.document for each in self._targets if each.document]
        if self._skipped and not self._targets:
            return []
        has_document = bool(paths) or any(each.document for each in self._skipped)
        if not has_document and (request.describes_an_operator or request.input_range is not None):
            raise UsageError(
                "--call, --reference, --adapter and --input-range are for a case document, or for no target"
            )
        steps: list[Step] = [partial(self._check_document, path, self._document_options()) for path in paths]
        if paths and len(paths) >= len(self._targets):
            return steps
        sizes = group_sizes(request.num_cards, request.device)
        files = [(each.operator_file, each.words) for each in self._targets if each.operator_file]
        return [
            *self._kernel_steps(sizes, survey),
            *[partial(self._check_operator_file, path, words, size) for path, words in files for size in sizes],
            *steps,
        ]

    def _kernel_steps(self, sizes: Sequence[int], survey: bool) -> list[Step]:
        request, backend = self._request, self._request.backend or BACKENDS[0]
        if backend not in BACKENDS:
            raise UsageError(f"the back end must be one of {', '.join(BACKENDS)}, not {backend!r}")
        kernels: dict[tuple[str, Path | None], Kernel] = {}
        for target in self._targets:
            if target.kernel is None:
                continue
            name, source = target.kernel.name, target.kernel_file
            if source is not None:
                kernels[name, source] = Kernel(target.kernel, source, backend, self._command(target.words))
            elif has_kernel(name, backend):
                words = [name, "--backend", backend] if request.backend else [name]
                kernels[name, source] = Kernel(target.kernel, None, backend, self._command(words))
            elif self._named:
                raise UsageError(f"{name} has no {backend} kernel")
        for name, source in kernels:
            self._note_code(name, "kernel", [source] if source else kernel_files(name, backend))
        save = None if request.save is None else partial(self._save, Path(request.save))
        if request.save is not None:
            require_writable(Path(request.save, "case"))
        if not kernels and not self.rules:
            return []
        options = PrecisionOptions(
            sizes,
            request.dtypes,
            request.device,
            self._seed,
            self._timeout,
            request.tolerance,
            request.cases,
            survey,
            save,
            sizes_are_asked=bool(request.num_cards or joined_ranks()),
            default_sizes=DEFAULT_CARDS,
            cards=visible_cards(request.device)[0],
            keep_going=request.recheck is not None,
        )
        return [partial(self._check_kernels, batch, options) for batch in in_batches(kernels.values())]

    def _check_kernels(self, batch: Sequence[Kernel], options: PrecisionOptions, server: ForkServer) -> None:
        with self._record.helpers_of(batch[0].source) as files:
            self.report.precision += check_batch(
                batch, options, server, lambda name, share: self._advance(f"precision: {name}", share, of=len(batch))
            )
        self._note_code(batch[0].spec.name, "kernel", files)

    def _check_operator_file(self, path: Path, words: Sequence[str], size: int, server: ForkServer) -> None:
        request = self._request
        options = OperatorOptions(size, request.device, self._seed, self._timeout, request.tolerance, request.cases)
        options.keep_going = request.recheck is not None
        advance = partial(self._advance, f"precision: {path.name}")
        with self._record.helpers_of(path) as files:
            self.report.operators.append(check_operator_file(path, options, self._command(words), server, advance))
        self._note_code(self.report.operators[-1].op, "kernel", files)

    def _document_options(self) -> documents.DocumentOptions:
        request = self._request
        return documents.DocumentOptions(
            call=request.call,
            reference=request.reference,
            adapter=None if request.adapter is None else Path(request.adapter),
            operator=self._operator,
            dtypes=request.dtypes,
            input_range=request.input_range,
            language=request.language,
            cases=request.cases,
            device=request.device,
            seed=self._seed,
            timeout=self._timeout,
            keep_going=request.recheck is not None,
            **request.tolerance.arguments(),
        )

    def _check_document(self, path: Path | None, options: documents.DocumentOptions, server: ForkServer) -> None:
        if path is not None:  # no run reads op_kernel, but the installed operator was built from it
            native = [register_of(path), *code_beside(path, "op_host"), *code_beside(path, "op_kernel")]
            self._record.include(filter(None, native))
        check = documents.check_document(path, options, server, partial(self._advance, "precision: case document"))
        self.report.documents.append(check)
        document_reports.write(check)

    @staticmethod
    def _save(folder: Path, name: str, content: bytes) -> Path:
        write_atomically(folder / name, content)
        return folder / name

    def _command(self, words: Sequence[str]) -> list[str]:
        common = common_words(self._seed, self._timeout, self._request.device)
        return ["hp-verify", "precision", *words, *common, *self._request.tolerance.words()]

    def _advance(self, what: str, share: float, of: float = 1) -> None:
        self._done += share / of
        if self._progress is not None:
            self._progress(what, self._done / self._total)
