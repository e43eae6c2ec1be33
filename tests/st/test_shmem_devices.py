"""The heap's NPU and CUDA paths, against recording stand-ins over CPU memory. Neither has run on a card."""

import ctypes
import inspect
import re
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.shmem import SymmetricHeap
from hyper_parallel.shmem.cpu import SharedMemory
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks


@pytest.fixture(scope="module")
def ranks():
    with ProcessRanks(ForkServer.shared(), 2) as ranks:
        yield ranks


class Aclshmem:
    """The names and signatures of the ``shmem`` package that the heap uses. Any other is an AttributeError."""

    OpEngineType = SimpleNamespace(MTE="mte", UDMA="udma")

    class InitAttr:
        __slots__ = ("ip_port", "local_mem_size", "my_rank", "n_ranks", "option_attr")

        def __init__(self):
            self.option_attr = type("OptionalAttr", (), {"__slots__": ("data_op_engine_type",)})()

    def __init__(self):
        self.calls, self.init_status, self.addressable, self.has_room = [], 0, True, True

    def set_conf_store_tls(self, enable, tls_info):
        self.calls.append(("tls", enable, tls_info))
        return 0

    def aclshmem_init(self, attributes):
        self.calls.append("init")
        self.attributes, self.memory = attributes, SharedMemory(attributes.local_mem_size, dist.group.WORLD)
        return self.init_status

    def aclshmem_malloc(self, size):
        if not self.has_room:
            raise RuntimeError("aclshmem_malloc failed")
        self.calls.append(("malloc", size))
        return self.memory.bases[self.attributes.my_rank]

    def aclshmem_ptr(self, ptr, peer):
        return self.addressable and ptr - self.memory.bases[self.attributes.my_rank] + self.memory.bases[peer]

    def construct_tensor_from_ptr(self, data_ptr, shape, dtype, device):
        assert str(device) == f"npu:{dist.get_rank()}"
        return torch.frombuffer((ctypes.c_char * (shape[0] * dtype.itemsize)).from_address(data_ptr), dtype=dtype)

    def aclshmem_free(self, ptr):
        self.calls.append(("free", ptr == self.memory.bases[self.attributes.my_rank]))

    def aclshmem_finalize(self):
        self.calls.append("finalize")


def with_npu(body):
    def on_rank():
        library = Aclshmem()
        runtime = SimpleNamespace(
            is_available=lambda: True, current_device=dist.get_rank, synchronize=lambda: library.calls.append("sync")
        )
        if not hasattr(torch.Tensor, "is_npu"):
            torch.utils.rename_privateuse1_backend("npu")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "npu", runtime, raising=False)
            patch.setitem(sys.modules, "torch_npu", SimpleNamespace(__spec__=ModuleSpec("torch_npu", None)))
            patch.setitem(sys.modules, "shmem", library)
            patch.delenv("ASH_MASTER_ADDR", raising=False)
            patch.delenv("ASH_MASTER_PORT", raising=False)
            return body(library, patch)

    return on_rank


def swap(heap):
    heap.empty(5)
    box = heap.empty((2, 3), torch.int32)
    heap.peer(box[1], 1 - heap.rank).fill_(heap.rank + 10)
    dist.all_reduce(torch.zeros(1))
    assert box[1].tolist() == [11 - heap.rank] * 3
    heap.free(box)


@pytest.mark.parametrize("engine", ["MTE", "UDMA"])
def test_an_npu_heap_is_aclshmems(ranks, engine):
    def body(library, patch):
        with SymmetricHeap(3_000_000, device="npu", engine=engine) as heap:
            swap(heap)
            with pytest.raises(RuntimeError, match="one heap at a time"):
                SymmetricHeap(512, device="npu")
        given = library.attributes
        assert (given.my_rank, given.n_ranks, given.local_mem_size) == (dist.get_rank(), 2, 4 << 20)
        assert given.option_attr.data_op_engine_type == engine.lower()
        assert library.calls == [("tls", False, ""), "init", ("malloc", 3_000_320), "sync", ("free", True), "finalize"]
        return given.ip_port

    first, second = ranks.run(with_npu(body))
    assert first == second and re.fullmatch(r"tcp://127\.0\.0\.1:[1-9]\d+", first)


def test_the_endpoint_can_be_chosen(ranks):
    def body(library, patch):
        patch.setenv("ASH_MASTER_ADDR", "127.0.0.2")
        patch.setenv("ASH_MASTER_PORT", "8666")
        SymmetricHeap(512, device="npu").close()
        return library.attributes.ip_port

    assert ranks.run(with_npu(body)) == ["tcp://127.0.0.2:8666"] * 2


def test_aclshmems_failures_are_named(ranks):
    def body(library, patch):
        library.addressable = False
        with SymmetricHeap(512, device="npu") as heap, pytest.raises(RuntimeError, match="use putmem"):
            heap.peer(heap.empty(1), 1 - heap.rank)
        library.has_room, library.calls = False, []
        with pytest.raises(RuntimeError, match="aclshmem_malloc failed"):
            SymmetricHeap(512, device="npu")
        assert library.calls[-1] == "finalize"
        library.init_status = -1
        with pytest.raises(RuntimeError, match="aclshmem_init failed with status -1"):
            SymmetricHeap(512, device="npu")
        if dist.get_rank() == 1:
            patch.setitem(sys.modules, "shmem", None)
        with pytest.raises(RuntimeError, match=r"rank 1 .* needs the shmem package"):
            SymmetricHeap(512, device="npu")

    ranks.run(with_npu(body))


def test_a_cuda_heap_is_torchs_symmetric_memory(ranks):
    def body():
        from torch.distributed import _symmetric_memory as real

        calls, memory = [], SharedMemory(4096, dist.group.WORLD)
        signatures = inspect.signature(real.empty), inspect.signature(real.rendezvous)
        assert "(self: " in real._SymmetricMemory.get_buffer.__doc__.split(", rank: ")[0]

        def empty(*args, **kwargs):
            calls.append(dict(signatures[0].bind(*args, **kwargs).arguments))
            return memory.window(dist.get_rank(), 0, 4096)

        def rendezvous(*args):
            assert signatures[1].bind(*args).arguments["group"] is dist.group.WORLD
            return SimpleNamespace(get_buffer=lambda rank, sizes, dtype: memory.window(rank, 0, *sizes).view(dtype))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(real, "empty", empty)
            patch.setattr(real, "rendezvous", rendezvous)
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "synchronize", calls.append)
            with SymmetricHeap(4000, device="cuda:1") as heap:
                swap(heap)
                assert list(heap.bases) == memory.bases
        device = torch.device("cuda:1")
        assert calls == [{"size": (4096,), "dtype": torch.uint8, "device": device}, device]

    ranks.run(body)
