"""Compares two sets of saved tensors, and tells each failure as a finding."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..fingerprints import digest_of_data, fingerprints, name_of
from ..results import Finding, Report, environment
from ..results.comparisons import TensorComparison, printable
from ..standards import Comparison, canonical_standard, compare
from ..standards.formats import holds
from ..standards.limits import DUAL, canonical_format, is_poor_reference, usual_standard
from .patterns import pattern
from .raw import RawLayout, parse_dtype, parse_shape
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
    given = ((actual, raw), (golden, golden_raw), (reference, raw))
    sets = open_sets([(Path(path), layout) for path, layout in given if path is not None])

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
    pairs = _Pairs(sets, command, standard, format, wide_golden, {**limits, "equal_nan": equal_nan})

    report = Report(seed, environment(), notes=_notes(sets), sources=fingerprints())
    names = _chosen(sets, [tensors] if isinstance(tensors, str) else tensors)
    files = dict.fromkeys(each.entries[name].file for each in sets for name in names if name in each.entries)
    report.data = {name_of(file): digest for file in files if (digest := digest_of_data(file))}
    for done, name in enumerate(names):
        if progress is not None:
            progress(printable(name), done / len(names))
        report.comparisons.append(pairs.compare(name))
    judged = ((printable(each.name), each.comparison) for each in report.comparisons if each.comparison is not None)
    if poor := [name for name, each in judged if is_poor_reference(each.metrics.reference_snr_db, each.format)]:
        report.notes.append(f"the reference is itself below the SNR floor, so it is a lax yardstick, for {_some(poor)}")
    if not tensors and not any(each.findings for each in report.comparisons) and (dtype or golden_dtype or sizes) and not (raw.used or golden_raw.used):
        report.notes.append("--dtype and --shape describe raw files, and there was none; --format sets the limits")
    if not any(each.checked or each.findings for each in report.comparisons):
        first = report.comparisons[0]
        details = {"cause": "every tensor is empty on both sides"}
        title = "nothing was compared"
        first.findings.append(Finding.tell(first.name, "nothing-checked", None, title, details, shlex.join(command)))
    return report


@dataclass
class _Pairs:
    sets: list[TensorSet]  # actual, golden, and perhaps reference
    command: list[str]
    standard: str | None
    format: str | None
    wide_golden: bool
    options: dict[str, Any]

    def compare(self, name: str) -> TensorComparison:
        files = [str(each.entries[name].file) if name in each.entries else None for each in self.sets]
        result = TensorComparison(name or self.sets[0].path.name, files[0], files[1])
        label = printable(result.name)
        reproduce = shlex.join(self.command + [f"--tensor={name}"] * (name == label))
        # Read even what has no partner: a damaged file is bad input, not a finding.
        actual, golden, *rest = (each.load(name) if name in each.entries else None for each in self.sets)
        if actual is None or golden is None:
            has, lacks = self.sets[:2] if golden is None else self.sets[1::-1]
            details = {"found": f"in {has.path}", "missing": f"from {lacks.path}"}
            title = "it has no golden" if golden is None else "the actual is missing"
            result.findings.append(Finding.tell(label, "mismatch", None, title, details, reproduce))
            return result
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
        if comparison.passed:
            result.account.passed(f"--tensor={label}")
        else:
            details = {"result": comparison.summary}
            if found := pattern(actual, golden, comparison):
                details["pattern"] = found
            if same_dtype and _has_wider_golden(comparison) and actual.shape == golden.shape:
                details["fix"] = "if the golden is of a higher precision on purpose, add --wide-golden"
            title = f"does not meet {comparison.standard}"
            result.findings.append(Finding.tell(label, "mismatch", None, title, details, reproduce))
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
    if sets[0].path.samefile(sets[1].path):
        notes.append(f"the actual and the golden are both {sets[0].path}")
    return notes


def _some(items: list[str], shown: int = 8) -> str:
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")
