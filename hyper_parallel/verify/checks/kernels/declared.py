"""What a kernel file says of itself, to narrow what it is asked."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import torch

from ...ranks.world_sizes import NAME, world_sizes
from ...results.errors import UsageError
from ...specs import Fusion, OpSpec
from ...standards.limits import find_format
from ..branches import Branch
from .calls import fusion_of
from .formats import AVAILABLE, FORMATS, SCALES, Scheme

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
MAX_ELEMENTS = 1 << 22

#: Each as a file might write it, and what it means.
DECLARATIONS = {
    'DTYPES = [torch.float16, "bf16"]': "Only these dtypes",
    "WORLD_SIZES = [2, 4, 8]": "Only these numbers of ranks",
    'MULTIPLE_OF = {"k": 256}': "Sizes are rounded up to these multiples",
    "SHAPES = [(64, 256, 32)]": f"Only these sizes, as (m, k, n), (s, h, d) or (m, n), up to {MAX_ELEMENTS:,} elements",
    'LARGEST = {"k": 8192, "top_k": 4}': "No local size is larger. It also takes experts, for their number in all.",
    "ROUNDS_EVERY_K = 1024": "It rounds to the dtype after this many terms of a product, as some split-K kernels do",
    "DETERMINISTIC = False": "Repeats and replicas may differ in their bits, as when it adds atomically",
    "CONTIGUOUS = True": "It takes contiguous inputs only",
    "SUBGROUPS = False": "It needs the group of all ranks",
    "ONE_RANK = False": "It is not meant for a group of one, so the computation layer is left out",
    "BACKWARD = True": "Check backward; or with False, do not. By default it is checked if the file wrote a backward.",
    "BATCHED = True": "x1 may be (b, m, k), if the operator takes a batch; or with False, it gets none",
    'FORMATS = ["int8", "e4m3"]': f"Only these quantised formats, of {', '.join(FORMATS)}",
    'SCALES = ["per-token"]': f"Only these kinds of scale, of {', '.join(SCALES)}",
}
_FLAGS = ("DETERMINISTIC", "CONTIGUOUS", "SUBGROUPS", "ONE_RANK", "BACKWARD", "BATCHED")


@dataclass
class Declared:
    dtypes: list[str] = field(default_factory=lambda: list(DTYPES))
    #: The only shapes that the kernel takes, by the names of the dimensions.
    shapes: list[dict[str, int]] = field(default_factory=list)
    multiple_of: dict[str, int] = field(default_factory=dict)
    largest: dict[str, int] = field(default_factory=dict)
    rounds_every_k: int | None = None
    #: The only numbers of ranks that it takes.
    world_sizes: list[int] = field(default_factory=list)
    deterministic: bool = True
    contiguous: bool = False
    subgroups: bool = True
    one_rank: bool = True
    #: None leaves it to the kernel's autograd graph to tell.
    backward: bool | None = None
    #: With None it is given a batch, and may raise.
    batched: bool | None = True
    formats: Sequence[str] = tuple(FORMATS)
    scales: Sequence[str] = SCALES
    #: The optional keywords that ``custom_op`` takes.
    keywords: Sequence[str] = ()
    #: Not the file's to say: whether it runs in Triton's interpreter, and what its code holds.
    interpreted: bool = False
    constants: Sequence[int] = ()
    #: Whether it may run other code for inputs that require no grad.
    asks_about_grad: bool = True
    branches: Sequence[Branch] = ()
    #: For a kernel that calls the vendor's: the words for what the chip rules out, and more of its limits.
    limits: str | None = None
    least: dict[str, int] = field(default_factory=dict)
    vendor_schemes: Sequence[Scheme] = ()

    @property
    def narrows_formats(self) -> bool:
        return (self.formats, self.scales) != (tuple(FORMATS), SCALES)

    @property
    def possible_schemes(self) -> list[Scheme]:
        return [Scheme(format, scales) for scales, format in product(self.scales, self.formats) if format in AVAILABLE]

    @property
    def schemes(self) -> list[Scheme]:
        taken = self.possible_schemes
        usual = [each for each in taken if self.narrows_formats or each.scales in FORMATS[each.format].usual_scales]
        return list(self.vendor_schemes) or usual

    def takes(self, ranks: int) -> bool:
        return not self.world_sizes or ranks in self.world_sizes

    def rules_out(self, flag: str) -> str | None:
        """Why the cases that depend on this flag are skipped, if they are."""
        if flag == "BATCHED":
            return "the file does not declare BATCHED = True" if self.batched is False else None
        if flag == "ROUNDS_EVERY_K":
            return f"the file declares {flag} = {self.rounds_every_k}" if self.rounds_every_k else None
        if self.limits and flag in ("ONE_RANK", "SUBGROUPS", "BACKWARD") and getattr(self, flag.lower()) is False:
            return self.limits
        narrowing = flag == "CONTIGUOUS"
        return f"the file declares {flag} = {narrowing}" if getattr(self, flag.lower()) is narrowing else None


def dtype_name(given: object) -> str:
    for name, dtype in DTYPES.items():
        if find_format(given) == find_format(dtype):
            return name
    raise UsageError(f"the dtype must be one of {', '.join(DTYPES)}, not {given!r}")


def keywords_of(fusion: Fusion) -> tuple[list[str], list[str]]:
    """Those that ``custom_op`` must take, and those that it may."""
    optional = list(fusion.domain.keywords)
    if not fusion.quantised:
        return ["group"], optional
    return ["group", *(f"{name}_scale" for name in fusion.positional[:2]), "output_dtype"], [*optional, "block_size"]


def signature(spec: OpSpec) -> str:
    fusion = fusion_of(spec)
    return f"custom_op({', '.join([*fusion.positional, '*', *keywords_of(fusion)[0]])})"


def of_built_in(spec: OpSpec) -> Declared:
    return Declared(backward=True, keywords=keywords_of(fusion_of(spec))[1])


def read_declarations(namespace: Mapping[str, Any], spec: OpSpec, path: Path) -> Declared:
    fusion = fusion_of(spec)
    declared = Declared(batched=False if fusion.basic or "SHAPES" in namespace else fusion.always_batched or None)
    try:
        declared.keywords = _keywords_taken(namespace.get("custom_op"), spec)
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
            declared.shapes = _shapes(namespace["SHAPES"], fusion)
        if "MULTIPLE_OF" in namespace:
            declared.multiple_of = _multiples(namespace["MULTIPLE_OF"], fusion)
        if "LARGEST" in namespace:
            declared.largest = _largest(namespace["LARGEST"], fusion)
        declared.rounds_every_k = namespace.get("ROUNDS_EVERY_K")
        if declared.rounds_every_k is not None and not _is_size(declared.rounds_every_k):
            raise UsageError(f"ROUNDS_EVERY_K must be a number of terms, as 1024, not {declared.rounds_every_k!r}")
        if NAME in namespace:
            declared.world_sizes = world_sizes(namespace[NAME])
        if fusion.quantised:
            declared.formats = _some_of(tuple(FORMATS), "FORMATS", namespace)
            declared.scales = _some_of(SCALES, "SCALES", namespace)
            if not declared.schemes:
                raise UsageError(f"torch {torch.__version__} has no dtype for {declared.formats[0]}; it came in 2.8")
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return declared


def _keywords_taken(kernel: Callable[..., Any] | None, spec: OpSpec) -> list[str]:
    fusion, wanted = fusion_of(spec), f"a kernel file for {spec.name} needs {signature(spec)}"
    required, optional = keywords_of(fusion)
    if not callable(kernel):
        raise UsageError(wanted)
    try:
        found = inspect.signature(kernel)
        found.bind(*fusion.positional, **dict.fromkeys(required))
    except TypeError as error:
        raise UsageError(f"{wanted}, with defaults for any other keyword: {error}") from None
    except ValueError:  # a compiled function may have no signature to read
        return [] if fusion.basic else [name for name in optional if name not in fusion.forms]
    takes_any = not fusion.basic and any(each.kind is each.VAR_KEYWORD for each in found.parameters.values())
    return [name for name in optional if (takes_any and name not in fusion.forms) or name in found.parameters]


def _some_of(known: tuple[str, ...], name: str, namespace: Mapping[str, Any]) -> tuple[str, ...]:
    given = namespace.get(name, known)
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple | set) or not listed or not all(each in known for each in listed):
        raise UsageError(f"{name} must list some of {', '.join(known)}, not {given!r}")
    return tuple(each for each in known if each in listed)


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


def _shapes(given: Any, fusion: Fusion) -> list[dict[str, int]]:
    form = f"SHAPES must be a list of one rank's ({', '.join(fusion.sizes)}), each a positive whole number"
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"{form}, not {given!r}")
    shapes = []
    for shape in [given] if all(isinstance(each, int) for each in given) else given:
        if not isinstance(shape, list | tuple) or len(shape) != len(fusion.sizes) or not all(map(_is_size, shape)):
            raise UsageError(f"{form}, not {shape!r}")
        shapes.append(_within_limit(dict(zip(fusion.sizes, shape)), fusion, "SHAPES"))
    return shapes


def _multiples(given: Any, fusion: Fusion) -> dict[str, int]:
    multiples = dict.fromkeys(fusion.sizes, given) if isinstance(given, int) else given
    if (
        not isinstance(multiples, dict)
        or set(multiples) - set(fusion.sizes)
        or not all(map(_is_size, multiples.values()))
    ):
        example = {fusion.sizes[0]: 16}
        raise UsageError(
            f"MULTIPLE_OF must map some of {', '.join(fusion.sizes)} to sizes, as {example}, not {given!r}"
        )
    _within_limit(dict.fromkeys(fusion.sizes, 1) | multiples, fusion, "MULTIPLE_OF")
    return dict(multiples)


def _largest(given: Any, fusion: Fusion) -> dict[str, int]:
    domain = fusion.domain
    names = [*domain.lengths, *["experts"] * bool(domain.experts), *["top_k"] * bool(domain.top_k)]
    if not isinstance(given, dict) or set(given) - set(names) or not all(map(_is_size, given.values())):
        example = {names[-1]: 8192}
        raise UsageError(f"LARGEST must map some of {', '.join(names)} to sizes, as {example}, not {given!r}")
    return dict(given)


def _within_limit(sizes: dict[str, int], fusion: Fusion, name: str) -> dict[str, int]:
    # A matmul's tensors each have two of its sizes.
    elements = prod(sorted(sizes.values())[1:] if fusion.sizes == "mkn" else sizes.values())
    if elements > MAX_ELEMENTS:
        raise UsageError(
            f"{name} asks for {tuple(sizes.values())}, and a local tensor has at most {MAX_ELEMENTS:,} elements here; "
            "check larger shapes with an operator file"
        )
    return sizes


def _is_size(size: Any) -> bool:
    return isinstance(size, int) and not isinstance(size, bool) and size > 0
