"""The sanitizer passes each protocol when it is right, and names the fault when it is not. Real Triton, real ranks."""

import pytest

from hyper_parallel.verify.ranks import ForkServer, ProcessRanks

from .scenarios import clean, play

FROM_THE_LEFT = [[2.0], [0.0], [1.0]]
SPINS = ["direct", "variable", "counting", "block", "then acquire"]


@pytest.fixture(scope="module")
def ranks(triton_server):
    with ProcessRanks(triton_server, 3) as ranks:
        yield ranks


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("spin", SPINS)
def test_a_right_protocol_passes_with_any_spin_loop(ranks, spin, watched):
    for seed in range(2):
        assert clean(play(ranks, "plain.ring", None, spin, seed=seed, watched=watched)) == FROM_THE_LEFT


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("no wait", "wait before the read"),
        ("signal first", "signal after the write"),
        ("waits for too few", "wait before the read"),
        ("relaxed signal", 'scope=scope)` needs sem="release" and scope="sys"'),
        ("narrow signal", 'needs sem="release" and scope="sys"'),
        ("relaxed wait", 'needs sem="acquire" and scope="sys"'),
        ("narrow wait", 'needs sem="acquire" and scope="sys"'),
    ],
)
def test_a_weakened_protocol_races_whoever_is_late(ranks, fault, advice):
    outcomes = [play(ranks, "plain.ring", fault, "direct", late, seed=late) for late in range(3)]
    for outcome in outcomes:
        assert [hazard.kind for hazard in outcome.hazards] == ["race"]
        assert advice in outcome.hazards[0].details["likely fix"]
    assert len({outcome.hazards[0].key for outcome in outcomes}) == 1


@pytest.mark.parametrize("spin", SPINS[1:])
def test_a_late_waiter_gains_no_ordering_from_being_late(ranks, spin):
    (race,) = play(ranks, "plain.ring", "waits for too few", spin, 0).hazards
    assert "rank 0's" in race.details["memory"]


def test_a_race_names_both_accesses(ranks):
    details = play(ranks, "plain.ring", "waits for too few").hazards[0].details
    assert details["memory"] == "elements 16 to 31 of rank 0's symmetric buffer inbox (float32[32])"
    assert details["one access"].startswith("rank 2, program 1: store of elements 16 to 31 at ")
    assert details["the other"].startswith("rank 0, program 0: load of elements 16 to 31 at ")
    assert "plain.py:" in details["the other"]
    assert details["the other"].endswith("`tl.store(out + offsets, tl.load(inbox + offsets))`")


def test_a_spin_on_a_plain_load_ends_but_races(ranks):
    outcome = play(ranks, "plain.ring", None, "plain load")
    assert (outcome.results, outcome.kinds) == (FROM_THE_LEFT, {"race"})
    assert "while tl.load(flag) < count" in outcome.text


@pytest.mark.parametrize(
    ("buffers", "between"),
    [
        (2, "nothing"),
        *((1, each) for each in ("barrier", "all_reduce", "objects", "awaited", "functional", "pairwise")),
    ],
)
def test_a_buffer_may_be_used_again_once_its_readers_are_known_to_be_done(ranks, buffers, between):
    assert clean(play(ranks, "plain.calls", buffers, between)) == [[3.0, 4.0, 5.0]] * 3


@pytest.mark.parametrize("between", ["nothing", "not awaited", "broadcast", "unobserved"])
def test_the_next_call_overwrites_what_a_peer_still_reads(ranks, between):
    outcome = play(ranks, "plain.calls", 1, between)
    assert outcome.kinds == {"race"}
    assert "tl.load(slot + peer * 16 + offsets)" in outcome.text


def test_a_kernel_races_with_a_collective_that_was_not_waited_for(ranks):
    for how in ("wait", "future", "a later one", "elsewhere"):
        clean(play(ranks, "plain.overlaps_a_collective", how))
    outcome = play(ranks, "plain.overlaps_a_collective", "nothing")
    assert outcome.kinds == {"race"}
    assert "unawaited allreduce" in outcome.text and "call wait()" in outcome.text


def test_atomic_stores_polls_and_descriptors_are_watched(ranks):
    assert clean(play(ranks, "plain.described", "release", 4)) == [64] * 3
    assert play(ranks, "plain.described", "relaxed", 4).kinds == {"race"}
    assert play(ranks, "plain.described", "release", 3).kinds == {"out-of-bounds"}


def test_a_race_across_calls_says_so(ranks):
    details = play(ranks, "plain.calls", 1, "nothing").hazards[0].details
    assert "launch n" in details["one access"] and "launch n" in details["the other"]
    assert "a later launch overwrites" in details["likely fix"]


def test_what_is_remembered_does_not_grow_with_the_launches(ranks):
    assert max(max(counts) for counts in clean(play(ranks, "memory.history"))) < 20


@pytest.mark.parametrize(
    ("second", "step", "shared"),
    [(4, 10, ""), (24, 4, ""), (26, -10, ""), (3, 10, "3 to 23"), (23, 15, "23"), (39, -11, "20"), (37, -12, "13")],
)
def test_tiles_that_interleave_race_only_where_they_overlap(ranks, second, step, shared):
    places = [hazard.details["memory"] for hazard in play(ranks, "memory.tiles", second, step).hazards]
    assert [place.split(" of ")[0].split(maxsplit=1)[1] for place in places] == [shared] * bool(shared)


def test_a_watch_orders_nothing_and_an_unwatched_launch_clears_the_history(ranks):
    race = ["nothing orders a write and a read of the same memory"]
    assert play(ranks, "plain.a_watch_each", 1, watched=False).results == [race] * 3
    assert play(ranks, "plain.a_watch_each", 2, watched=False).results == [[]] * 3
    assert play(ranks, "plain.a_watch_each", 2, False, True, watched=False).results == [[]] * 3


def test_a_wait_for_an_exact_value_can_miss_it(ranks):
    results = play(ranks, "plain.a_watch_each", 2, True, watched=False).results
    assert results == [["a signal can be overwritten before its waiter has seen it"]] * 3


@pytest.mark.parametrize("how", ["launcher", "store", "atomic"])
def test_a_late_reset_can_erase_a_signal(ranks, how):
    clean(play(ranks, "plain.reset", how, True))
    outcome = play(ranks, "plain.reset", how, False)
    assert outcome.kinds == {"race"}
    assert "atomic_xchg" in outcome.text
    assert ("flag.zero_()" in outcome.text) == (how == "launcher")


@pytest.mark.parametrize("reader", ["caller", "sum", "by index", "view", "the rest", "the rest by index"])
def test_the_launcher_races_with_a_peer_on_what_it_reads(ranks, reader):
    clean(play(ranks, "plain.result_in_place", True, reader))
    reads_it = reader in ("caller", "sum", "by index")
    assert play(ranks, "plain.result_in_place", False, reader).kinds == ({"race"} if reads_it else set())


@pytest.mark.parametrize("how", ["atomic", "lock"])
def test_programs_may_share_a_tensor_through_atomics_or_a_lock(ranks, how):
    assert clean(play(ranks, "plain.total", how)) == [[5.0] * 8] * 3


@pytest.mark.parametrize("how", ["unguarded", "relaxed unlock", "atomic and a look"])
def test_programs_race_on_a_private_tensor(ranks, how):
    assert {(each.kind, each.local) for each in play(ranks, "plain.total", how).hazards} == {("race", True)}


def test_the_last_program_to_count_may_read_the_others_parts(ranks):
    assert clean(play(ranks, "plain.last_one_sums", "acq_rel")) == [28] * 3
    assert play(ranks, "plain.last_one_sums", "relaxed").kinds == {"race"}


def test_accesses_of_different_widths_race_by_the_byte(ranks):
    clean(play(ranks, "plain.two_widths", False))
    assert play(ranks, "plain.two_widths", True).kinds == {"race"}


def test_the_seed_decides_the_order_of_programs(ranks):
    first, again, other = (clean(play(ranks, "plain.order", seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first[0]) == list(range(12))


def test_a_heap_of_some_ranks_is_watched_too(ranks):
    assert clean(play(ranks, "plain.in_a_group", None)) == [None, [1.0], [0.0]]
    assert "rank 1's symmetric buffer inbox" in play(ranks, "plain.in_a_group", "no wait").text


@pytest.mark.parametrize(
    "how", ["store", "putmem", "putmem_signal", "putmem_signal_nbi", "quiet", "quiet for the peer", "barrier_all"]
)
def test_a_completed_transfer_may_be_signalled(ranks, how):
    assert clean(play(ranks, "ascend.send", how)) == [([3.0], []), ([1.0], []), ([2.0], [])]


@pytest.mark.parametrize(
    "how", ["no quiet", "quiet for another", "quiet for MTE", "sync_all", "signal covers half", "source reused"]
)
def test_a_transfer_that_may_be_unfinished_races(ranks, how):
    (race,) = play(ranks, "ascend.send", how).hazards
    assert race.kind == "race"
    assert not race.local and "quiet()" in race.details["likely fix"]


def test_a_signal_with_no_fence_can_overtake_its_data(ranks):
    (race,) = play(ranks, "ascend.send", "unfenced store").hazards
    assert race.kind == "race" and "fence()" in race.details["likely fix"]


def test_a_non_blocking_get_must_be_completed(ranks):
    assert clean(play(ranks, "ascend.fetch", True)) == [111, 222, 0]
    assert play(ranks, "ascend.fetch", False).kinds == {"race"}


def test_a_wait_covers_as_many_slots_as_it_names(ranks):
    assert clean(play(ranks, "ascend.gather", 0)) == [[0, 1, 2]] * 3
    assert "element 2 of rank 0's" in play(ranks, "ascend.gather", 1).hazards[0].details["memory"]


def test_a_slot_may_be_freed_only_after_it_is_read(ranks):
    assert clean(play(ranks, "ascend.stream", None)) == [[0, 1, 2]] * 3
    assert play(ranks, "ascend.stream", "freed early").kinds == {"race"}


def test_both_lanes_may_run_a_line_but_the_cores_need_barriers_and_two_buffers(ranks):
    for watched in (True, False):
        assert clean(play(ranks, "ascend.reduce", 2, watched=watched)) == [[4 * 3 * 2 * 3]] * 3
    assert play(ranks, "ascend.reduce", 1).kinds == {"race"}
    assert play(ranks, "ascend.reduce", 2, "no barrier").kinds == {"race"}


def test_one_lane_races_with_the_other(ranks):
    assert clean(play(ranks, "ascend.between_lanes", True)) == [5] * 3
    assert "program 0, lane 1: load" in play(ranks, "ascend.between_lanes", False).text


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("how", ["store", "load", "add", "cas"])
def test_an_overrun_into_a_neighbour_is_found_and_blocked(ranks, how, remote):
    written = 0 if how == "load" else 1
    assert clean(play(ranks, "memory.overrun", how, 120, remote)) == [[0, 8 * written, 0]] * 3
    for start, inside in ((123, 5), (-2, 6), (130, 0)):
        outcome = play(ranks, "memory.overrun", how, start, remote)
        assert (outcome.kinds, outcome.results) == ({"out-of-bounds"}, [[0, inside * written, 0]] * 3)
        assert f"rank {int(remote)}'s symmetric buffer buffer (int32[128]) has 128 elements" in outcome.text


def test_what_is_masked_off_is_not_out_of_bounds(ranks):
    assert clean(play(ranks, "memory.overrun", "masked", 125, True)) == [[0, 3, 0]] * 3


@pytest.mark.parametrize(("start", "inside"), [(3, 7), (2**40, 0), (-(2**45), 0)])
def test_a_wild_store_does_not_crash_the_rank(ranks, start, inside):
    outcome = play(ranks, "memory.private_overrun", start)
    assert (outcome.kinds, outcome.results) == ({"out-of-bounds"}, [inside] * 3)


def test_a_transfer_and_a_freed_buffer_have_bounds_too(ranks):
    assert "by putmem of elements 0 to 12" in play(ranks, "ascend.send", "too many bytes").text
    assert "has been freed" in play(ranks, "memory.after_free").text


def test_pointers_from_a_table_have_the_bounds_of_their_tensors(ranks):
    assert clean(play(ranks, "memory.pointer_table", 3)) == [[1, 5, 4]] * 3
    assert play(ranks, "memory.pointer_table", 4).kinds == {"out-of-bounds"}
    assert play(ranks, "memory.pointer_table", 3, True).kinds == {"out-of-bounds"}


@pytest.mark.parametrize("kind", ["symmetric", "empty", "marked"])
def test_only_what_was_written_may_be_read(ranks, kind):
    fills = ["zero_", "the poison's own value", "two slices", "out=", "a collective", "indices", "a kernel"]
    for fill in fills + ["numpy"] * (kind != "symmetric"):
        clean(play(ranks, "memory.read_after", kind, fill))
    for fill, unwritten in (
        ("nothing", "elements 0 to 7"),
        ("all but one", "element 7"),
        ("some indices", "element 7"),
    ):
        (hazard,) = play(ranks, "memory.read_after", kind, fill).hazards
        assert hazard.kind == "uninitialised-read"
        assert hazard.details["memory"].startswith(f"{unwritten} of rank 0's")
    assert play(ranks, "memory.read_after", kind, "nothing", "add").kinds == {"uninitialised-read"}


def test_a_peer_may_write_a_buffer_that_its_owner_is_still_allocating(ranks):
    clean(play(ranks, "memory.written_while_allocating"))


def test_a_fill_outside_any_watch_counts(ranks):
    assert play(ranks, "memory.filled_unwatched", "zero_", watched=False).results == [[]] * 3
    found = play(ranks, "memory.filled_unwatched", "all but one", watched=False).results[1]
    assert found == ["element 7 of rank 1's symmetric buffer buffer (signals)"]


def test_a_wait_and_the_launcher_may_not_read_unwritten_memory_either(ranks):
    assert "zero the buffer first" in play(ranks, "memory.flag_never_zeroed").text
    clean(play(ranks, "memory.launcher_reads", 8))
    assert "launcher: read by sum" in play(ranks, "memory.launcher_reads", 5).text


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("spin", SPINS)
def test_a_deadlock_says_who_waits_for_what(ranks, spin, watched):
    (hang,) = play(ranks, "plain.ring", "no last signal", spin, watched=watched).hazards
    assert hang.kind == "hang"
    for rank in range(3):
        story = hang.details[f"rank {rank}"]
        assert story.startswith("program 0 ")
        assert f"element 0 of rank {rank}'s symmetric buffer flag" in story
        assert ("which stays 1" if spin in ("counting", "block") else "to be >= 2, but it is 1") in story
        assert "plain.py:" in story


def test_other_ways_to_deadlock(ranks):
    assert "which stays 1" in play(ranks, "plain.total", "lock kept").text
    assert "to be == 0, but it is 1" in play(ranks, "ascend.stream", "never freed").text
    assert "only 2 of this rank's 4 programs reach" in play(ranks, "ascend.reduce", 2, "one core skips").text
    assert clean(play(ranks, "plain.ring")) == FROM_THE_LEFT


def test_ranks_do_not_wait_for_one_that_has_raised(ranks):
    first, *others = play(ranks, "plain.raises_on_rank_0", watched=False).results
    assert first == "'mine'"
    assert all("rank 0: has left the call, or raised" in each for each in others)


@pytest.mark.parametrize("other", ["allocates", "waits for the harness"])
def test_a_deadlock_is_seen_wherever_the_other_ranks_wait(triton_server, other):
    with ProcessRanks(triton_server, 2) as ranks:
        (hang,) = play(ranks, "plain.one_is_stuck", other).hazards
    assert hang.details["rank 0"].startswith("program 0 waits for element 0 ")
    assert hang.details["rank 1"].startswith("launcher waits for rank 0, at ")


def test_a_skipped_collective_is_a_deadlock():
    with ProcessRanks(ForkServer.shared(), 2) as ranks:  # of its own: the collective stays unfinished
        (hang,) = play(ranks, "plain.skips_a_collective").hazards
    assert hang.details["rank 0"] == "has finished"
    assert hang.details["rank 1"].startswith("launcher waits in allreduce for rank 0, at ")


@pytest.mark.parametrize("how", ["push", "pull", "the launcher reads"])
def test_a_fast_ranks_next_add_can_be_counted_for_a_slow_ranks(ranks, how):
    outcome = play(ranks, "counters.gather", how)
    assert outcome.results == [[2.0, 3.0, 4.0]] * 3 and outcome.kinds == {"race"}
    assert "can take the place" in outcome.text and "a counter of its own" in outcome.text


@pytest.mark.parametrize("how", ["data first", "a counter each", "a second round"])
def test_a_shared_counter_passes_if_no_add_can_hide_a_missing_write(ranks, how):
    assert clean(play(ranks, "counters.gather", how)) == [[2.0, 3.0, 4.0]] * 3


def test_what_is_remembered_of_a_counter_is_bounded(ranks):
    for waits, adds, doubts in clean(play(ranks, "counters.remembered")):
        assert waits < 26 and adds < 70 and doubts < 50  # all of them would be 30, 90 and over 100


def test_a_grid_barrier_may_use_one_counter_for_every_round(ranks):
    clean(play(ranks, "counters.grid_barrier", 0))
    assert play(ranks, "counters.grid_barrier", 1).kinds == {"race"}
