"""Correct variants of the files in ``family_kernels``, and faults that need a particular history or shape."""

from collections.abc import Iterator

from . import family_kernels as family
from .case import COMMUNICATION, COMPUTATION, Case, Form, Kind, edited

_RETURN = "return result if bias is None else result + bias"
_PRODUCT = "(x1.float() @ x2.float())"


def _biased(term: str) -> str:
    """The bias joins the product, before the reduction."""
    early = f"(x1.float() @ x2.float() + (0 if bias is None else {term}))"
    return edited(edited(family.SCATTER, _PRODUCT, early), _RETURN, "return result")


def _last_in_backward(line: str) -> str:
    return edited(family.LINEAR, "        return of_x1", f"        {line}\n        return of_x1")


_FORWARD_ONLY = "BACKWARD = False\n"

#: The name, the kind, the file, and the blame, which is None for a correct variant.
VARIANTS = [
    (
        "a linear layer's tiling cached by the weight's shape",
        Kind.STATE,
        "KEPT = {}\n"
        + edited(
            family.SCATTER,
            "    result =",
            "    product[:, KEPT.setdefault((group.size(), x2.shape), x1.shape[1]) :] = 0\n    result =",
        ),
        COMPUTATION,
    ),
    (
        "a linear layer's weight cached by identity and version",
        Kind.STATE,
        "KEPT = {}\n"
        + _FORWARD_ONLY
        + edited(family.SCATTER, "x2.float()", "KEPT.setdefault((id(x2), x2._version), (x2, x2.float().clone()))[1]"),
        None,
    ),
    ("a bias after the reduction", Kind.TERM_ON_EVERY_RANK, family.SCATTER, None),
    ("a bias on the first rank", Kind.TERM_ON_EVERY_RANK, _biased("bias.float() * (group.rank() == 0)"), None),
    ("a share of the bias on every rank", Kind.TERM_ON_EVERY_RANK, _biased("bias.float() / group.size()"), None),
    (
        "a bias on the last rank",
        Kind.TERM_ON_EVERY_RANK,
        _biased("bias.float() * (group.rank() == group.size() - 1)"),
        None,
    ),
    (
        "a linear layer all-reduced, then cut",
        Kind.REDUCTION,
        edited(
            family.SCATTER,
            "reduce_scatter(product, group, 1)",
            "all_reduce(product, group).chunk(group.size(), 1)[group.rank()]",
        ),
        None,
    ),
    (
        "a linear layer in tiles of k",
        Kind.TAIL,
        edited(
            family.SCATTER, _PRODUCT, "sum(a @ b for a, b in zip(x1.float().split(128, -1), x2.float().split(128)))"
        ),
        None,
    ),
    (
        "a norm written out",
        Kind.NUMERICS,
        edited(
            family.NORM,
            "torch.rms_norm(total.float(), gamma.shape, gamma.float(), epsilon)",
            "(total.float() * (total.float().square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma.float())",
        ),
        None,
    ),
    ("a norm of the rounded sum", Kind.NUMERICS, family.NORM, None),
    ("scales after the product", Kind.NUMERICS, family.QUANTISED, None),
    (
        "scales before the product",
        Kind.NUMERICS,
        edited(
            family.QUANTISED,
            "product * scales * x2_scale",
            "(collectives.all_gather(x1, group).float() * scales) @ (x2.float() * x2_scale)",
        ),
        None,
    ),
    ("a linear layer with a backward of its own", Kind.GRADIENT, family.LINEAR, None),
    (
        "a linear layer that frees its saved rows",
        Kind.STATE,
        edited(
            _last_in_backward("ctx.rows = None"), "        of_x1 =", "        assert rows is not None\n        of_x1 ="
        ),
        None,
    ),
    ("a frozen weight's gradient left out", Kind.GRADIENT, _last_in_backward("of_x2 *= ctx.needs_input_grad[1]"), None),
    (
        "a linear layer's gradient reduced in its own dtype",
        Kind.GRADIENT,
        edited(family.LINEAR, "(wide @ ctx.x2.t(),", "((wide @ ctx.x2.t()).to(gradient.dtype),"),
        None,
    ),
    (
        "a share of the residual on every rank",
        Kind.TERM_ON_EVERY_RANK,
        _FORWARD_ONLY
        + edited(
            family.NORM,
            "mc2.matmul_all_reduce(x1, x2, group) + residual",
            f"collectives.all_reduce({_PRODUCT} + residual.float() / group.size(), group).to(x1.dtype)",
        ),
        None,
    ),
    ("rows by expert", Kind.UNEVEN, family.GROUPED, None),
    ("tokens in an order of its own", Kind.MISPLACED, family.DISPATCH, None),
    (
        "choices and weights both reversed",
        Kind.MISPLACED,
        edited(
            family.COMBINE,
            "    rows, counts",
            "    expert_ids, weights = expert_ids.flip(1), weights.flip(1)\n    rows, counts",
        ),
        None,
    ),
    (
        "a linear layer's tail of one column",
        Kind.TAIL,
        edited(family.SCATTER, "    result =", "    product[..., -1] *= x2.shape[1] % 64 != 1\n    result ="),
        COMPUTATION,
    ),
    (
        "a linear layer's communicator cached by size",
        Kind.WRONG_GROUP,
        "KEPT = {}\n" + edited(family.SCATTER, "product, group,", "product, KEPT.setdefault(group.size(), group),"),
        COMMUNICATION,
    ),
    (
        "a linear layer's weight cached by identity",
        Kind.STATE,
        "KEPT = {}\n"
        + _FORWARD_ONLY
        + edited(family.SCATTER, "x2.float()", "KEPT.setdefault(id(x2), (x2, x2.float().clone()))[1]"),
        COMPUTATION,
    ),
]


def cases() -> Iterator[Case]:
    for name, kind, source, blame in VARIANTS:
        yield Case(name, Form.FAMILY, kind, family.HEADER + source, blame, "bf16")
