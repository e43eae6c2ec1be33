"""The tables in docs/reference/backends.md, from the back ends' own code. ``make docs`` writes them."""

import re

from hyper_parallel.mc2 import backends
from hyper_parallel.mc2.calling import OPERATORS
from hyper_parallel.platform import MINDSPORE_OPERATORS
from tests.helpers import ROOT
from tests.npu import cpu_kernels

PAGE = ROOT / "docs/reference/backends.md"
RAN, CHECKED, ABSENT = "ran", "checked against the schema", "not available"
#: Why no kernel need call these, of torch_npu's operators that take a communicator.
NOT_NEEDED = {
    "npu_moe_distribute_dispatch": "Its `_v2` is used",
    "npu_moe_distribute_combine": "Its `_v2` is used",
    "npu_moe_distribute_combine_add_rms_norm": "`moe_combine`, then torch's `add` and `rms_norm`, give the same",
    "npu_attention_to_ffn": "It returns nothing, and so has no layout or golden",
    "npu_ffn_to_attention": "It returns nothing, and so has no layout or golden",
    "_npu_distribute_barrier": "It computes nothing",
}


def called_by(kernel):
    return {form.operator for forms in kernel.forms.values() for form in forms}


def used_operators():
    return {operator for each in OPERATORS.values() for operator in called_by(each.kernel)}


def unused_operators():
    return {operator: why for operator, why in NOT_NEEDED.items() if operator not in used_operators()}


def triton_kernels():
    """Read and not imported: whether Triton interprets or compiles is fixed by its first import."""
    return re.findall(r"^def (\w+)", (ROOT / "hyper_parallel/mc2/triton_backend/launch.py").read_text(), re.MULTILINE)


def vendor_operators(kernel):
    found = {}
    for chip, forms in kernel.forms.items():
        for operator in dict.fromkeys(form.operator for form in forms):
            found.setdefault(operator, []).append(chip)
    return "; ".join(f"`{operator}` ({', '.join(on)})" for operator, on in found.items())


def table(header, *rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def tables():
    have = [dir(backends.load("portable")), dir(backends.load("ring")), triton_kernels()]
    rows = [["Operator", "portable", "ring", "triton", "MindSpore, CPU", "MindSpore, Ascend", "torch_npu", "It calls"]]
    for name, kernel in sorted({each.function.__name__: each.kernel for each in OPERATORS.values()}.items()):
        mindspore = [RAN, CHECKED] if name in MINDSPORE_OPERATORS else [ABSENT] * 2
        is_checked = all(hasattr(cpu_kernels, operator) for operator in called_by(kernel))
        vendor = [ABSENT if not kernel.forms else CHECKED if is_checked else "not checked", vendor_operators(kernel)]
        rows.append([f"`{name}`", *[RAN if kernel.name in each else ABSENT for each in have], *mindspore, *vendor])
    unused = [[f"`{operator}`", why] for operator, why in unused_operators().items()]
    return "\n".join([table(*rows), table(["torch_npu's operators that are not called", "Why"], *unused)])


def current_page():
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: f"\n{tables()}\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
