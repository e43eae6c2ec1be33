import pytest


@pytest.mark.parametrize("program", ["through_views", "as_advised", "pickled"])
def test_no_data_is_lost(on_ranks, program):
    on_ranks((2,), f"writes.{program}")
