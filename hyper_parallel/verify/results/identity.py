"""A finding's identity: what was checked, then the fault. It holds no path, size, rank or value, so that it is
the same for any seed and on any machine."""

import re
from pathlib import PurePath
from typing import Any

from .findings import Finding


def scope_of(section: str, check: Any) -> str:
    """As ``layouts/torch/mean``, or ``precision/my_kernel.py/AllGatherMatmul``."""
    if section == "layouts":
        words = [check.host, _file_name(check.rule), check.op]
    elif section == "precision":
        words = [_file_name(check.kernel), check.op]
    else:
        words = [check.subject]
    return "/".join([section, *(word for word in words if word and word != "built-in")])


def identity_of(scope: str, finding: Finding) -> str:
    return f"{scope}#{finding.fault or slug(f'{finding.kind} {finding.title}')}"


def scope_in(identity: str) -> str:
    return identity.rpartition("#")[0]


def slug(text: str) -> str:
    """Its words, without the numbers that stand alone."""
    return "-".join(word for word in re.findall(r"\w+", text.lower().replace("'", "")) if not word.isdigit())


def _file_name(label: str) -> str:
    return PurePath(label.replace("\\", "/")).name
