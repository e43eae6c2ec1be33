"""What a kernel file says of itself, to narrow what it is asked."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from ...ranks.world_sizes import NAME, world_sizes
from ...results.errors import UsageError
from ...specs.kernels import KernelSpec
from .options import DTYPES, dtype_name

MAX_ELEMENTS = 1 << 22

_FLAGS = ("DETERMINISTIC", "CONTIGUOUS", "SUBGROUPS", "ONE_RANK", "BACKWARD")


@dataclass
class Declared:
    dtypes: list[str] = field(default_factory=lambda: list(DTYPES))
    #: The only local shapes that the kernel takes, by the names of the dimensions.
    shapes: list[dict[str, int]] = field(default_factory=list)
    multiple_of: dict[str, int] = field(default_factory=dict)
    #: The only numbers of ranks that it takes.
    world_sizes: list[int] = field(default_factory=list)
    deterministic: bool = True
    #: Whether it takes contiguous inputs only.
    contiguous: bool = False
    subgroups: bool = True
    one_rank: bool = True
    #: Not the file's to say: whether it runs in Triton's interpreter.
    interpreted: bool = False
    #: None leaves it to the kernel's autograd graph to tell.
    backward: bool | None = None

    def takes(self, ranks: int) -> bool:
        return not self.world_sizes or ranks in self.world_sizes

    def rules_out_sub_groups(self, groups: Sequence[Sequence[int]]) -> str | None:
        unfit = None if any(self.takes(len(group)) for group in groups) else f"no sub-group has a size in {NAME}"
        return self.rules_out("SUBGROUPS") or unfit

    def rules_out(self, flag: str) -> str | None:
        """Why the cases that depend on this flag are skipped, if they are."""
        narrowing = flag == "CONTIGUOUS"
        return f"the file declares {flag} = {narrowing}" if getattr(self, flag.lower()) is narrowing else None


def read_declarations(namespace: Mapping[str, Any], spec: KernelSpec, path: Path) -> Declared:
    declared = Declared()
    try:
        _refuse_misspellings(namespace)
        for flag in _FLAGS:
            if flag in namespace:
                if not isinstance(namespace[flag], bool):
                    raise UsageError(f"{flag} must be True or False, not {namespace[flag]!r}")
                setattr(declared, flag.lower(), namespace[flag])
        # The other two names are those of operator files and case documents.
        name = next((name for name in ("DTYPES", "SUPPORTED_DTYPES", "DTYPE") if name in namespace), None)
        if name is not None:
            declared.dtypes = _dtypes(name, namespace[name])
        if "SHAPES" in namespace:
            declared.shapes = _shapes(namespace["SHAPES"], spec)
        if "MULTIPLE_OF" in namespace:
            declared.multiple_of = _multiples(namespace["MULTIPLE_OF"], spec)
        if NAME in namespace:
            declared.world_sizes = world_sizes(namespace[NAME])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return declared


def _refuse_misspellings(namespace: Mapping[str, Any]) -> None:
    for name, value in namespace.items():
        near = difflib.get_close_matches(name, _FLAGS, n=1, cutoff=0.88)
        if near and isinstance(value, bool) and near[0] not in namespace:
            raise UsageError(f"{name} means nothing here; write {near[0]} = {value}")
        # One number is no list of sizes: many a file has WORLD_SIZE = dist.get_world_size().
        is_list = isinstance(value, list | tuple | set | range) and all(map(_is_size, value)) and bool(value)
        if is_list and NAME not in namespace and difflib.get_close_matches(name, [NAME], cutoff=0.88):
            raise UsageError(f"{name} means nothing here; write {NAME} = {value}")


def _dtypes(name: str, given: Any) -> list[str]:
    listed = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not listed:
        raise UsageError(f"{name} is empty; list some of {', '.join(DTYPES)}")
    chosen = {dtype_name(each) for each in listed}
    return [each for each in DTYPES if each in chosen]


def _shapes(given: Any, spec: KernelSpec) -> list[dict[str, int]]:
    form = f"SHAPES must be a list of one rank's ({', '.join(spec.dims)}), each a positive whole number"
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"{form}, not {given!r}")
    shapes = []
    for shape in [given] if all(isinstance(each, int) for each in given) else given:
        if not isinstance(shape, list | tuple) or len(shape) != len(spec.dims) or not all(map(_is_size, shape)):
            raise UsageError(f"{form}, not {shape!r}")
        shapes.append(_within_limit(dict(zip(spec.dims, shape)), spec, "SHAPES"))
    return shapes


def _multiples(given: Any, spec: KernelSpec) -> dict[str, int]:
    multiples = dict.fromkeys(spec.dims, given) if isinstance(given, int) else given
    if not isinstance(multiples, dict) or set(multiples) - set(spec.dims) or not all(map(_is_size, multiples.values())):
        example = {spec.dims[0]: 16}
        raise UsageError(f"MULTIPLE_OF must map some of {', '.join(spec.dims)} to sizes, as {example}, not {given!r}")
    _within_limit(dict.fromkeys(spec.dims, 1) | multiples, spec, "MULTIPLE_OF")
    return dict(multiples)


def _within_limit(sizes: dict[str, int], spec: KernelSpec, name: str) -> dict[str, int]:
    shapes = [*spec.shapes(sizes), *([(sizes["m"], sizes["n"])] if spec.matmul else [])]
    if max(map(prod, shapes)) > MAX_ELEMENTS:
        raise UsageError(
            f"{name} asks for {tuple(sizes.values())}, and a local tensor has at most {MAX_ELEMENTS:,} elements here; "
            "check larger shapes with an operator file"
        )
    return sizes


def _is_size(size: Any) -> bool:
    return isinstance(size, int) and not isinstance(size, bool) and size > 0
