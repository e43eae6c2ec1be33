"""Seeded faults, and correct variants that resemble them. Their kinds and blames are model-labelled."""

import zlib
from collections.abc import Sequence

from . import fused_rules, kernel_faults, kernel_variants, other_files, protocols, rules, tested
from .case import Case, Form, Kind

__all__ = ["Case", "Form", "Kind", "catalogue", "sample"]

_SAMPLED_OF_A_KIND = 3


def catalogue() -> list[Case]:
    modules = (tested, rules, fused_rules, kernel_faults, kernel_variants, other_files, protocols)
    return sorted((case for module in modules for case in module.cases()), key=lambda case: list(Form).index(case.form))


def sample(cases: Sequence[Case]) -> list[Case]:
    """A few faults of each kind and as many correct variants, picked by a checksum of their names alone."""
    chosen: set[Case] = set()
    for kind in Kind:
        for is_fault in (True, False):
            alike = [case for case in cases if case.kind is kind and case.is_fault == is_fault]
            chosen.update(sorted(alike, key=lambda case: zlib.crc32(case.id.encode()))[:_SAMPLED_OF_A_KIND])
    return [case for case in cases if case in chosen]
