"""Draws a kernel's cases inside a chip's limits, once it has shown that it calls the vendor's operator."""

from collections.abc import Sequence
from dataclasses import replace

from ...hosts.chips import HALVES, Form, forms_of
from ...results.errors import UsageError
from ...specs import OpSpec
from .calls import fusion_of
from .declared import DTYPES, Declared
from .formats import FORMATS, Scheme

_USUAL_SIZES = (2, 4, 8)
_UNBOUNDED = 2**31
_KINDS = {"per-token": "token", "per-tensor": "tensor", "weight-only": "token"}


class ChipFound(Exception):
    """A call was outside this chip's limits, so the check must start again inside them."""


class NothingFits(UsageError):
    """No case can be drawn inside the limits."""


def within_limits(declared: Declared, spec: OpSpec, chip: str, asked: Sequence[int]) -> Declared:
    """``asked`` are numbers of ranks. A call that is still outside a limit is listed, and not owed."""
    forms, fusion = forms_of(spec.name).get(chip, []), fusion_of(spec)
    if not forms:
        return declared
    outputs = {name for form in forms for name in (form.outputs if fusion.quantised else sum(form.dtypes, ()))}
    sizes = [size for size in sorted({*asked, *_USUAL_SIZES}) if any(size in form.ranks for form in forms)]
    least, largest, multiples = dict(declared.least), dict(declared.largest), dict(declared.multiple_of)
    for dim, allowed in (each for form in forms for each in form.sizes.items()):
        if dim in (*fusion.sizes, "experts", "top_k") and allowed.stop < _UNBOUNDED:
            largest[dim] = min(largest.get(dim, _UNBOUNDED), allowed[-1])
        if dim in fusion.sizes:
            least[dim] = max(least.get(dim, 0), allowed[0])
            multiples[dim] = max(multiples.get(dim, 1), allowed.step)
    return replace(
        declared,
        limits=f"outside the vendor's limits on {chip}",
        dtypes=[name for name in declared.dtypes if _name(DTYPES[name]) in outputs],
        world_sizes=[size for size in sizes if size > 1 and declared.takes(size)],
        least=least,
        largest=largest,
        multiple_of=multiples,
        one_rank=False,
        subgroups=declared.subgroups and not any(form.one_communicator for form in forms),
        vendor_schemes=[each for each in declared.possible_schemes if any(_takes(form, each) for form in forms)],
    )


def _takes(form: Form, scheme: Scheme) -> bool:
    weight = _name(FORMATS[scheme.format].dtype)
    firsts = HALVES if scheme.scales == "weight-only" else [weight]
    return _KINDS.get(scheme.scales, "blocks") in form.scales and any(
        (first, weight) in form.dtypes for first in firsts
    )


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
