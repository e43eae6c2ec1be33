"""The sanitizer on less usual signals, waits and reads. Each passes when it is right, and is named when it is not."""

import pytest

from hyper_parallel.verify.ranks import ProcessRanks

from .scenarios import clean, play

SENDS = ["an unused result", "a function of its own", "a set and an add"]
LOOPS = ["short polls", "counted tries", "a float bound", "a masked read", "nested loops"]


@pytest.fixture(scope="module")
def ranks(triton_server):
    with ProcessRanks(triton_server, 2) as ranks:
        yield ranks


@pytest.mark.parametrize("how", [*SENDS, *LOOPS, "a timed poll"])
def test_a_handover_is_ordered_only_if_its_signal_releases(ranks, how):
    for seed in range(2):
        assert clean(play(ranks, "waits.handover", how, "release", seed=seed)) == [7, 7]
    assert play(ranks, "waits.handover", how, "relaxed").kinds == {"race"}


@pytest.mark.parametrize("how", LOOPS)
def test_a_loop_whose_signal_never_comes_is_a_deadlock(ranks, how):
    (hang,) = play(ranks, "waits.handover", how, None).hazards
    assert hang.kind == "hang" and "element 0 of rank 0's buffer flag" in hang.details["rank 0"]


@pytest.mark.parametrize("watched", [True, False])
def test_a_timed_poll_is_false_only_where_the_value_never_comes(ranks, watched):
    assert clean(play(ranks, "waits.timeout", watched=watched)) == [[1, 0, 1]] * 2


def test_one_lane_may_signal_the_other(ranks):
    assert clean(play(ranks, "waits.lanes", "release")) == [7, 7]
    assert play(ranks, "waits.lanes", "relaxed").kinds == {"race"}


@pytest.mark.parametrize(
    ("how", "watched", "kind", "words"),
    [
        ("a store as the signal", True, "race", "a plain store orders nothing"),
        ("a load as the wait", True, "race", "a plain load orders nothing"),
        ("a wait past the end", True, "out-of-bounds", "wait of element 1"),
        ("a wait on free memory", True, "out-of-bounds", "no live tensor or symmetric allocation holds the address"),
        ("a wait on free memory", False, "hang", "waits for the word at 0x"),
        ("a barrier on one rank", True, "hang", "waits in barrier_all for rank 1"),
    ],
)
def test_a_faulty_wait_is_named(ranks, how, watched, kind, words):
    outcome = play(ranks, "waits.faulty", how, watched=watched)
    assert outcome.kinds == {kind} and words in outcome.text


def test_a_deadlock_at_many_lines_names_the_first_few(ranks):
    story = play(ranks, "waits.many_stuck").hazards[0].details["rank 0"]
    assert story.startswith("program 0 waits") and "program 1 waits" in story and "program 11" not in story


@pytest.mark.parametrize(
    ("between", "read", "races"),
    [
        ("reduce to the reader", "sum", False),
        ("reduce to the writer", "sum", True),
        ("gather to the reader", "sum", False),
        ("gather to the writer", "sum", True),
        ("monitored_barrier", "sum", False),
        ("nothing", "index_select, out=", True),
        ("nothing", "gather, out=", True),
        ("nothing", "another index, out=", False),
        ("nothing", "no index", False),
        ("nothing", "expanded", True),
        ("nothing", "another index, expanded", False),
        ("nothing", "a fill, expanded", True),
        ("nothing", "unobserved", False),
    ],
)
def test_the_launcher_may_read_a_peers_write_once_it_has_heard_from_that_peer(ranks, between, read, races):
    assert play(ranks, "waits.launcher_reads", between, read).kinds == ({"race"} if races else set())


def test_an_empty_tensor_races_with_nothing(ranks):
    assert clean(play(ranks, "waits.beside_an_empty_collective")) == [7, 7]


def test_a_write_is_remembered_however_many_come_after_it(ranks):
    clean(play(ranks, "waits.long_history", 0))
    (race,) = play(ranks, "waits.long_history", 1).hazards
    assert race.details["memory"] == "element 299 of rank 0's buffer data"


def test_an_address_plus_an_offset_keeps_to_its_allocation(ranks):
    assert clean(play(ranks, "waits.by_address", 127)) == [(1, 0)] * 2
    outcome = play(ranks, "waits.by_address", 128)
    assert (outcome.kinds, outcome.results) == ({"out-of-bounds"}, [(0, 0)] * 2)
