"""Seeded faults, and correct variants that resemble them, for the tests and for benchmarks/faults.py.

Each module's ``cases()`` gives its tables as whole files. Their kinds and blames are model-labelled.
"""

import zlib
from collections.abc import Sequence

from . import (
    family_kernels,
    family_rule_faults,
    family_variants,
    fused_rules,
    kernel_faults,
    kernel_variants,
    mindspore_kernels,
    operator_files,
    operator_variants,
    protocols,
    rare_kernel_faults,
    rule_faults,
    rules,
    scatter_rule_faults,
)
from .case import Case, Form, Kind

__all__ = ["Case", "Form", "Kind", "catalogue", "sample"]

_SAMPLED_OF_A_KIND = 3


def catalogue() -> list[Case]:
    modules = (
        rule_faults,
        scatter_rule_faults,
        family_rule_faults,
        rules,
        fused_rules,
        kernel_faults,
        rare_kernel_faults,
        kernel_variants,
        family_kernels,
        family_variants,
        mindspore_kernels,
        operator_files,
        operator_variants,
        protocols,
    )
    return sorted((case for module in modules for case in module.cases()), key=lambda case: list(Form).index(case.form))


def sample(cases: Sequence[Case]) -> list[Case]:
    """A few faults of each kind and as many correct variants, picked by a checksum of their names alone."""
    chosen: set[Case] = set()
    for kind in Kind:
        for is_fault in (True, False):
            alike = [case for case in cases if case.kind is kind and case.is_fault == is_fault]
            chosen.update(sorted(alike, key=lambda case: zlib.crc32(case.id.encode()))[:_SAMPLED_OF_A_KIND])
    return [case for case in cases if case in chosen]
