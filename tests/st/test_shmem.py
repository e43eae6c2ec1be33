"""The symmetric heap on real processes."""

import gc
import os
import pickle
import random
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from hyper_parallel.shmem import SymmetricHeap, watch
from hyper_parallel.verify import run_on_ranks
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks
from hyper_parallel.verify.results.errors import RankFailure


@pytest.fixture(scope="module")
def ranks():
    with ProcessRanks(ForkServer.shared(), 3) as ranks:
        yield ranks


def write_to_the_next_rank(group=None):
    with SymmetricHeap(1 << 16, group) as heap:
        heap.empty(3, torch.int8)
        table = heap.empty((4, 6), torch.bfloat16).zero_()
        dist.barrier(group)
        heap.peer(table[1:, 2::2].t(), (heap.rank + 1) % len(heap.ranks)).fill_(dist.get_rank() + 1)
        dist.barrier(group)
        expected = torch.zeros(4, 6)
        expected[1:, 2::2] = heap.ranks[heap.rank - 1] + 1
        assert torch.equal(table.float(), expected)
        assert [heap.peer(table, rank).data_ptr() - base for rank, base in enumerate(heap.bases)] == [512] * len(
            heap.ranks
        )
        return heap.rank, heap.ranks


def test_ranks_share_the_memory(ranks):
    assert ranks.run(write_to_the_next_rank) == [(rank, (0, 1, 2)) for rank in range(3)]


def test_simulated_ranks_share_it_too():
    assert len(run_on_ranks(write_to_the_next_rank, 2)) == 2


def test_a_heap_over_some_ranks(ranks):
    def body():
        group = dist.new_group([0, 2])
        if dist.get_rank() != 1:
            return write_to_the_next_rank(group)
        with pytest.raises(ValueError, match="that this rank belongs to"):
            SymmetricHeap(512, group)

    assert ranks.run(body) == [(0, (0, 2)), None, (1, (0, 2))]


def test_without_memfd_no_file_is_left(ranks, tmp_path):
    def body():
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(os, "memfd_create")
            patch.setattr("tempfile.tempdir", str(tmp_path))
            write_to_the_next_rank()

    ranks.run(body)
    assert list(tmp_path.iterdir()) == []


def test_allocations_are_aligned_disjoint_and_the_same_on_every_rank(ranks):
    def body():
        choice, held, history = random.Random(0), {}, []
        with SymmetricHeap(1 << 16) as heap:
            for step in range(1, 80):  # many times the heap in all, so space must be reused
                if len(held) > 5:
                    mark = choice.choice(list(held))
                    assert (held[mark] == mark).all()
                    heap.free(held.pop(mark))
                shape = choice.choice([(), (0, 3), (1,), (129,), (25, 30)])
                held[step] = heap.empty(shape, choice.choice([torch.uint8, torch.float64])).fill_(step)
                assert held[step].shape == shape and held[step].data_ptr() % 512 == 0
                history.append(heap.allocations)
        return history

    first, *others = ranks.run(body)
    assert others == [first, first] and len(first[-1]) == 6


def test_a_full_heap_says_so_and_stays_usable(ranks):
    def body():
        with SymmetricHeap(1500) as heap:
            first, second, _ = (heap.empty(size, torch.uint8) for size in (512, 1, 476))
            with pytest.raises(MemoryError, match=r"flags needs 4 bytes.* 3 allocations hold 989 of its 1500 bytes"):
                heap.empty(1, torch.int32, label="flags")
            heap.free(second)
            heap.free(first)
            heap.empty(256)
            return heap.allocations

    assert ranks.run(body)[0] == ((0, 1024, "float32[256]"), (1024, 476, "uint8[476]"))


def test_ranks_that_disagree_all_get_an_error(ranks):
    def body():
        odd = dist.get_rank() == 2
        with pytest.raises(ValueError, match=r"rank 0 has 4096 bytes .* rank 2 has 8192 bytes"):
            SymmetricHeap(8192 if odd else 4096)
        with SymmetricHeap(4096) as heap:
            for length in (5, 5000):
                with pytest.raises(ValueError, match=f"rank 0 has 16 bytes and rank 2 has {4 * length} bytes"):
                    heap.empty(length if odd else 4)
            pair = heap.empty(4), heap.empty(4)
            heap.free(pair[odd])
            with pytest.raises(ValueError, match="must free the same tensors"):
                heap.empty(4)

    ranks.run(body)


def test_one_rank_that_cannot_map_fails_them_all(ranks):
    def body():
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                patch.setattr("os.path.realpath", lambda path: "/another/file")
            with pytest.raises(RuntimeError, match=r"rank 1 cannot set up .* on one machine"):
                SymmetricHeap(512)
        with pytest.raises(RuntimeError, match="cannot set up"):
            SymmetricHeap(1 << 70)

    ranks.run(body)


def test_misuse_is_named(ranks):
    def body():
        for arguments, message in [
            ((0,), "positive whole number"),
            ((1e6,), "positive whole number"),
            ((512, None, "tpu"), "device must be one of"),
            ((512, None, "cpu", "DMA"), "MTE, UDMA"),
        ]:
            with pytest.raises(ValueError, match=message):
                SymmetricHeap(*arguments)
        heap = SymmetricHeap(4096)
        tensor, freed = heap.empty(8), heap.empty(8)
        heap.free(freed)
        for call, message in [
            (lambda: heap.empty((-1, -1)), "negative length"),
            (lambda: heap.empty(1, "float32"), "must be a torch.dtype"),
            (lambda: heap.free(freed), "has been freed"),
            (lambda: heap.free(tensor[1:]), "a part of"),
            (lambda: heap.peer(tensor.clone(), 0), "not in this rank's symmetric heap"),
            (lambda: heap.peer(tensor, -1), "from 0 to 2"),
            (lambda: (heap.close(), heap.close(), heap.empty(1)), "is closed"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                call()

    ranks.run(body)
    with pytest.raises(ValueError, match="init_process_group"):
        SymmetricHeap(512)


def mapped_heaps():
    return Path("/proc/self/maps").read_text().count("hp-heap-")


def test_a_large_heap_costs_what_is_touched_and_a_tensor_may_outlive_it(ranks):
    def body():
        gc.collect()
        maps, resident = mapped_heaps(), psutil.Process().memory_info().rss
        with SymmetricHeap(40 << 30) as heap:
            heap.empty(39 << 30, torch.uint8)
            tensor = heap.empty(4).fill_(7)
            assert psutil.Process().memory_info().rss - resident < 32 << 20
        assert tensor.add_(1).tolist() == [8] * 4 and len(pickle.dumps(tensor)) < 4096
        assert mapped_heaps() == maps + 1
        del tensor
        assert mapped_heaps() == maps

    ranks.run(body)


def test_killed_ranks_leave_nothing():
    def body():
        SymmetricHeap(1 << 20).empty(8).zero_()
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "hp-heap-" in line]

    with ProcessRanks(ForkServer.shared(), 2) as ranks:
        lines = ranks.run(body)[0]
        with pytest.raises(RankFailure, match="SIGKILL"):
            ranks.run(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert len(lines) == 2 and all("/memfd:" in line and line.endswith("(deleted)") for line in lines)
    assert list(Path("/dev/shm").glob("*hp-heap-*")) == []


def test_an_observer_sees_every_change_and_can_tell_the_heaps_own_collectives(ranks):
    def body():
        events, flagged, gather = [], [], dist.all_gather_single
        stop = watch.observe(lambda event, heap, allocation: events.append((event, allocation and allocation.label)))
        with pytest.MonkeyPatch.context() as patch, SymmetricHeap(4096) as heap:
            patch.setattr(
                dist, "all_gather_single", lambda *a, **k: (flagged.append(watch.in_bookkeeping()), gather(*a, **k))
            )
            heap.free(heap.empty(1, label="a"))
            heap.empty(1, label="b")
            assert watch.live_heaps() == [heap] and not watch.in_bookkeeping()
        stop()
        SymmetricHeap(512).close()
        return events, flagged, watch.live_heaps()

    changes = [("open", None), ("allocate", "a"), ("free", "a"), ("allocate", "b"), ("free", "b"), ("close", None)]
    assert ranks.run(body)[0] == (changes, [True, True], [])
