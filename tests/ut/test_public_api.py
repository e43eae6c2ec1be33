"""What was released keeps working: no name, parameter, command or flag is removed, renamed, moved or made required."""

import pytest

from tests import public_api


def test_the_released_surface_is_all_there():
    released = public_api.read()
    assert {"hyper_parallel.mc2.all_gather_matmul", "hp-verify:bench:--correctness-only"} <= released.keys()
    assert list(public_api.breaches(released, public_api.surface())) == []


def released(x, group=None, *, bias=None): ...


@pytest.mark.parametrize(
    ("present", "keeps_working"),
    [
        (lambda x, group=None, more=0, *, bias=None, other=1: 0, True),
        (lambda x=None, group=None, bias=None: 0, True),
        (None, False),
        (lambda y, group=None, *, bias=None: 0, False),
        (lambda x, group=None: 0, False),
        (lambda x, group, *, bias=None: 0, False),
        (lambda x, *, group=None, bias=None: 0, False),
        (lambda x, more=0, group=None, *, bias=None: 0, False),
        (lambda x, group=None, *, bias=None, more: 0, False),
    ],
)
def test_additions_pass_and_breaks_do_not(present, keeps_working):
    old, new = ({"f": public_api.parameters(each)} if each else {} for each in (released, present))
    assert (list(public_api.breaches(old, new)) == []) == keeps_working
