"""Rule files for the other fused operators: a right one passes, and a seeded fault of each new kind is caught."""

import pytest

from hyper_parallel.verify import Sample, UsageError, check_layouts, tensor
from tests.corpus.family_rule_faults import FAULTS, HEADER


def replayed(write, name, lax="pass", method="", meshes=("2", "2x2")):
    (check,) = check_layouts([write(HEADER.format(**locals()))], meshes=meshes, effort=0.06).layouts
    return check


@pytest.mark.parametrize(
    "method",
    ["", "def get_expand_impl(self, *args): return super(Mine.__base__, self).get_expand_impl(*args)\n"
     "    def gradient_hints(self, *args): return super(Mine.__base__, self).gradient_hints(*args)"],
    ids=["unchanged", "written for forward only"],
)  # fmt: skip
def test_a_right_rule_file_passes(write, method):
    check = replayed(write, "MatmulAllReduce", method=method)
    assert not check.findings and check.total("gradients")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught(write, fault):
    findings = replayed(write, *FAULTS[fault]).findings
    assert findings and all(each.blame == "layout" and each.kind != "nothing-checked" for each in findings)


def test_a_dimension_may_be_a_multiple_of_a_name():
    assert tensor("m 2*k").dims == ("m", "k")
    assert Sample(tensor("g*h k"), tensor("h")).shapes((2, 3, 5)) == [(10, 3), (2,)]
    with pytest.raises(UsageError, match="after any factors"):
        tensor("m*")
