"""Compares two sets of saved tensors, and reports each failure as a finding."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files.fingerprints import digest_of_data, fingerprints, name_of
from ...results import Finding, Report, environment
from ...results.account import Unchecked
from ...results.comparisons import TensorComparison, printable
from ...results.errors import UsageError
from ...results.identity import slug
from ...standards import Comparison, canonical_standard, compare
from ...standards.formats import holds
from ...standards.limits import DUAL, canonical_format, usual_standard
from .inconclusive import rests_on_poor_reference, unread_files, why_inconclusive
from .patterns import failure_signature, pattern
from .raw import RawLayout, parse_dtype, parse_shape
from .readers import READERS
from .sets import TensorSet, in_natural_order, open_sets

StrPath = str | os.PathLike[str]


def compare_files(
    actual: StrPath,
    golden: StrPath,
    *,
    standard: str | None = None,
    reference: StrPath | None = None,
    tensors: Sequence[str] = (),
    dtype: str | None = None,
    golden_dtype: str | None = None,
    shape: str | Sequence[int] | None = None,
    format: str | None = None,
    wide_golden: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    threshold: float | None = None,
    equal_nan: bool = True,
    reason: str | None = None,
    seed: int = 0,
    progress: Callable[[str, float], None] | None = None,
) -> Report:
    """``hp-verify compare``: judge each tensor in a file or a folder against the golden of the same name."""
    standard = None if standard is None else canonical_standard(standard)
    format = None if format is None else canonical_format(format)
    if standard in DUAL and reference is None:
        raise UsageError(f"{standard} needs --reference: a trusted result in the same precision as the actual")
    if "" in (actual, golden, reference):
        raise UsageError("a path is empty")
    sizes = None if shape is None else parse_shape(shape)
    raw = RawLayout(None if dtype is None else parse_dtype(dtype), sizes)
    golden_raw = raw if golden_dtype is None else RawLayout(parse_dtype(golden_dtype), sizes)
    layouts = ((actual, raw), (golden, golden_raw), (reference, raw))
    sets = open_sets([(Path(path), layout) for path, layout in layouts if path is not None])

    limits: dict[str, Any] = {"rtol": rtol, "atol": atol, "threshold": threshold, "reason": reason}
    flags = {
        "standard": standard,
        "reference": reference and os.path.abspath(reference),
        "dtype": raw.dtype,
        "golden-dtype": golden_dtype and golden_raw.dtype,
        "shape": None if sizes is None else "x".join(map(str, sizes)) or "()",
        "format": format,
        **limits,
    }
    command = ["hp-verify", "compare", os.path.abspath(actual), os.path.abspath(golden)]
    command += [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    command += ["--wide-golden"] * wide_golden + ["--no-equal-nan"] * (not equal_nan)
    wide_golden = wide_golden or format is not None or golden_dtype is not None
    report = Report(seed, environment(), notes=_notes(sets), sources=fingerprints())
    names = _chosen(sets, [tensors] if isinstance(tensors, str) else tensors)
    pairs = _Pairs(sets, command, standard, format, wide_golden, {**limits, "equal_nan": equal_nan}, len(names) == 1)
    files = dict.fromkeys(each.entries[name].file for each in sets for name in names if name in each.entries)
    report.data = {name_of(file): digest for file in files if (digest := digest_of_data(file))}
    for done, name in enumerate(names):
        if progress is not None:
            progress(printable(name), done / len(names))
        report.comparisons.append(pairs.compare(name))
    if (
        not tensors
        and not any(each.findings for each in report.comparisons)
        and (dtype or golden_dtype or sizes)
        and not (raw.used or golden_raw.used)
    ):
        report.notes.append("--dtype and --shape describe raw files, and there was none; --format sets the limits")
    _account_for_the_set(report, sets, is_narrowed=bool(tensors))
    return report


def _account_for_the_set(report: Report, sets: list[TensorSet], is_narrowed: bool) -> None:
    """What concerns the whole set goes in the first one's account."""
    first, account = report.comparisons[0], report.comparisons[0].account
    if not any(each.checked or each.findings for each in report.comparisons):
        reason, fix = "nothing was compared", "save tensors that have elements"
        (case,) = account.entries
        account.not_checked(case, reason, fix, "every tensor is empty on both sides", slug(f"nothing-checked {reason}"))
    if sets[0].path.samefile(sets[1].path):
        first.warnings.append(f"the actual and the golden are both {sets[0].path}")
    compared = {each.name for each in report.comparisons}
    for name in _chosen(sets, ()) if is_narrowed else ():
        if name and name not in compared:
            account.not_owed(_case_of(name), "left out by --tensor")
    for name in () if is_narrowed else map(printable, unread_files(sets[:2])):
        fix = f"save it as one of {', '.join(READERS)}; or take it out of the folder, or choose tensors with --tensor"
        report.unchecked.append(Unchecked.of(name, "a file that may hold tensors was not read", fix, account.command))
        report.unchecked[-1].source = first.source
    for each in report.comparisons:
        each.close()


def _case_of(name: str) -> str:
    return shlex.quote(f"--tensor={name}") if name and name.isprintable() else printable(name) or "the tensor"


@dataclass
class _Pairs:
    sets: list[TensorSet]  # actual, golden, and perhaps reference
    command: list[str]
    standard: str | None
    format: str | None
    wide_golden: bool
    options: dict[str, Any]
    is_alone: bool

    def compare(self, name: str) -> TensorComparison:
        files = [str(each.entries[name].file) if name in each.entries else None for each in self.sets]
        result = TensorComparison(name or self.sets[0].path.name, files[0], files[1])
        result.source, result.account.command = str(self.sets[0].path), shlex.join(self.command)
        label, case = printable(result.name), _case_of(name)
        reproduce = shlex.join(self.command + [f"--tensor={name}"] * (name == label))

        def failed(title: str, details: dict[str, str], signature: str) -> TensorComparison:
            result.account.failed(case)
            result.findings.append(
                Finding.tell(label, "mismatch", None, title, details, reproduce, failing={case: signature})
            )
            return result

        # Read even what has no partner: a damaged file is bad input, not a finding.
        actual, golden, *rest = (each.load(name) if name in each.entries else None for each in self.sets)
        if actual is None or golden is None:
            has, lacks = self.sets[:2] if golden is None else self.sets[1::-1]
            details = {"found": f"in {has.path}", "missing": f"from {lacks.path}"}
            title = "it has no golden" if golden is None else "the actual is missing"
            return failed(title, details, title)
        if rest == [None]:
            raise UsageError(f"the reference {self.sets[2].path} has no tensor named {result.name!r}")

        standard = self.standard or usual_standard(self.format or actual.element)
        # A narrower dtype than the golden's is a fault, unless the standard or the user expects it.
        same_dtype = standard in ("allclose", "exact") and not self.wide_golden
        options = {**self.options, "reference": rest[0] if rest else None, "format": self.format}
        try:
            result.comparison = comparison = compare(actual, golden, standard, same_dtype=same_dtype, **options)
        except UsageError as error:
            raise UsageError(f"{label}: {error}") from error
        if not comparison.passed:
            details = {"result": comparison.summary}
            if found := pattern(actual, golden, comparison):
                details["pattern"] = found
            if same_dtype and _has_wider_golden(comparison) and actual.shape == golden.shape:
                details["fix"] = "if the golden is of a higher precision on purpose, add --wide-golden"
            return failed(f"does not meet {comparison.standard}", details, failure_signature(comparison, found))
        has_default_limits = self.standard is None and self.options["atol"] is None
        if inconclusive := why_inconclusive(comparison, golden, has_default_limits, self.is_alone):
            result.account.not_checked(case, *inconclusive)
        elif rests_on_poor_reference(comparison):
            result.warnings.append(f"the reference is below the SNR floor, and was accepted: {comparison.reason}")
        result.account.passed(case)
        return result


def _has_wider_golden(comparison: Comparison) -> bool:
    return comparison.dtype != comparison.golden_dtype and holds(comparison.golden_dtype, comparison.format)


def _chosen(sets: list[TensorSet], wanted: Sequence[str]) -> list[str]:
    names = in_natural_order({*sets[0].entries, *sets[1].entries})
    for name in wanted:
        if name not in names:
            raise UsageError(f"no tensor is named {name!r}; the names are {_some([repr(each) for each in names])}")
    return [name for name in names if name in wanted or not wanted]


def _notes(sets: list[TensorSet]) -> list[str]:
    notes = []
    if ignored := list(dict.fromkeys(printable(entry) for each in sets for entry in each.ignored)):
        notes.append(f"{len(ignored)} skipped, as no tensor: {_some(ignored)}")
    return notes


def _some(items: list[str], shown: int = 8) -> str:
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")
