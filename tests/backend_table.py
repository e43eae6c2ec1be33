"""The tables in docs/reference/backends.md, from the back ends' own code. ``make docs`` writes them."""

import re

from hyper_parallel import mc2
from hyper_parallel.mc2 import backends
from hyper_parallel.mc2.npu_backend import chips
from hyper_parallel.platform import MINDSPORE_OPERATORS
from tests.helpers import ROOT

PAGE = ROOT / "docs/reference/backends.md"
RAN, CHECKED, ABSENT = "ran", "checked against the schema", "not available"
#: The operators whose kernel has another name.
KERNELS = {"matmul_all_reduce_add_rms_norm": "matmul_all_reduce", "qkv_all_to_all": "all_to_all"}
KERNELS["reverse_all_to_all"] = "all_to_all"


def triton_kernels():
    """Read and not imported: whether Triton interprets or compiles is fixed by its first import."""
    return re.findall(r"^def (\w+)", (ROOT / "hyper_parallel/mc2/triton_backend/launch.py").read_text(), re.MULTILINE)


def vendor_operators(kernel):
    found = {}
    for chip, forms in chips.FORMS.get(kernel, {}).items():
        for operator in dict.fromkeys(form.operator for form in forms):
            found.setdefault(operator, []).append(chip)
    return "; ".join(f"`{operator}` ({', '.join(on)})" for operator, on in found.items())


def table(header, *rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def tables():
    have = [dir(backends.load("portable")), dir(backends.load("ring")), triton_kernels()]
    rows = [["Operator", "portable", "ring", "triton", "MindSpore, CPU", "MindSpore, Ascend", "torch_npu", "It calls"]]
    for name in mc2.__all__:
        if (kernel := KERNELS.get(name, name)) in have[0]:
            mindspore = [RAN, CHECKED] if name in MINDSPORE_OPERATORS else [ABSENT] * 2
            vendor = [CHECKED if kernel in chips.FORMS else ABSENT, vendor_operators(kernel)]
            rows.append([f"`{name}`", *[RAN if kernel in each else ABSENT for each in have], *mindspore, *vendor])
    unused = [[f"`{operator}`", why] for operator, why in chips.UNUSED.items()]
    return "\n".join([table(*rows), table(["torch_npu's operators that are not called", "Why"], *unused)])


def current_page():
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: f"\n{tables()}\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
