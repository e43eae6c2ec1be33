"""Kernels as public projects write them: Ascend's extensions, NVSHMEM, PyTorch's symmetric memory, inline assembly."""

import pytest

from hyper_parallel.verify import UsageError, bench, scaffold_wrapper, stand_in
from tests.helpers import hp_verify

pytestmark = pytest.mark.usefixtures("warm_server")

HEAD = """
import torch, torch.distributed as dist, triton, triton.language as tl
from operator_api import OperatorCase
DTYPE = torch.float32
def make_cases(runtime): return [OperatorCase(((16,),))]
"""
FROM_THE_LEFT = """
def golden(x):
    every = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(every, x)
    return every[dist.get_rank() - 1]
"""
SLICES = """
import triton.language.extra.cann.extension as al
@triton.jit
def swap(x, out):
    whole = tl.load(x + tl.arange(0, 16), tl.arange(0, 16) < {loaded}, care_padding=False)
    al.compile_hint(whole, "hint")
    tl.multibuffer(whole, 2)
    result = tl.zeros([16], tl.float32)
    for half in al.parallel(0, 2, bind_sub_block=True):
        part = whole.extract_slice([half * {step}], [8], [2])
        result = tl.insert_slice(result, part, [half * 8], [8], [1])
    tl.store(out + tl.arange(0, 16), result + al.get_element(whole, [3]))
def golden(x): return torch.cat([x[::2], x[1::2]]) + x[3]
def custom_op(x):
    swap[(1,)](x, out := torch.empty_like(x))
    return out
"""
NVSHMEM = """
import nvshmem.core
from triton_dist.language.extra import libshmem_device as shmem
from triton_dist.language.extra.language_extra import __syncthreads
from triton_dist.utils import NVSHMEM_SIGNAL_DTYPE, cuda, dist_print, initialize_distributed, supports_p2p_native_atomic
from triton_dist.utils import nvshmem_barrier_all_on_stream, nvshmem_create_tensors, nvshmem_free_tensor_sync
from triton_dist.utils import nvshmem_create_tensor
group = initialize_distributed()
@triton.jit
def hand_on(x, inbox, flag, out, right):
    shmem.putmem_signal_block(inbox, x, 64, flag, 2, shmem.NVSHMEM_SIGNAL_ADD, right)
    __syncthreads()
    shmem.signal_wait_until(flag, shmem.NVSHMEM_CMP_{comparison}, 1)
    tl.store(out + tl.arange(0, 16), tl.load(inbox + tl.arange(0, 16)))
def custom_op(x):
    assert supports_p2p_native_atomic()
    inbox = nvshmem_create_tensors([16], x.dtype, group.rank(), group.size())[group.rank()]
    flag, out = nvshmem_create_tensor([1], NVSHMEM_SIGNAL_DTYPE).zero_(), torch.empty(16, device="cuda")
    nvshmem_barrier_all_on_stream(torch.cuda.current_stream())
    hand_on[(1,)](x.cuda(), inbox, flag, out, (group.rank() + 1) % group.size())
    dist_print("done", need_sync=True)
    nvshmem_free_tensor_sync(inbox)
    return out
"""
SYMMETRIC = """
import torch.distributed._symmetric_memory as symm_mem
from hyper_parallel.verify import stand_in
@triton.jit
def raise_flag(flag):
    tl.inline_asm_elementwise("red.add", "=r,l", [flag], dtype=tl.int32, is_pure=False, pack=1)
@triton.jit
def take_flag(flag):
    tl.inline_asm_elementwise("atom.cas", "=r,l", [flag], dtype=tl.int32, is_pure=False, pack=1)
@triton.jit
def pull(buffers, pads, out, rank: tl.constexpr, size: tl.constexpr):
    buffers, pads = buffers.to(tl.pointer_type(tl.uint64)), pads.to(tl.pointer_type(tl.uint64))
    raise_flag(tl.load(pads + (rank + 1) % size).to(tl.pointer_type(tl.int32)))
    take_flag(tl.load(pads + rank).to(tl.pointer_type(tl.int32)))
    left = tl.load(buffers + (rank + size - 1) % size).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 16), tl.load(left + tl.arange(0, 16)))
def custom_op(x):
    {allocate}
    tables = handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev
    pull[(1,)](*tables, out := torch.empty_like(x), handle.rank, handle.world_size)
    {after}
    return out
"""
SUPPLIED = """
@stand_in("raise_flag")
@triton.jit
def raise_it(flag):
    tl.atomic_add(flag, 1, sem="{order}", scope="sys")
@stand_in("take_flag")
@triton.jit
def take_it(flag):
    while tl.atomic_cas(flag, 1, 0, sem="acquire", scope="sys") != 1:
        pass
"""
WORKSPACE = "handle = symm_mem.get_symm_mem_workspace(dist.group.WORLD.group_name, 64); "
WORKSPACE += "handle.get_buffer(handle.rank, [16], x.dtype).copy_(x)"
EARLY_VIEW = "own = symm_mem.empty(2, 8, dtype=x.dtype, device='cuda'); flat = own.view(16); own[0] = x[:8]; "
EARLY_VIEW += "handle = symm_mem.rendezvous(own, dist.group.WORLD); flat[8:] = x[8:]"
TRANSFERS = """
import shmem as ash
from triton_dist.language.extra import libshmem_device as shmem
attributes = ash.InitAttr(dist.get_rank(), dist.get_world_size(), 1 << 20)
attributes.option_attr.data_op_engine_type = ash.OpEngineType.UDMA
ash.aclshmem_init(attributes)
inbox, wide = ash.aclshmem_create_tensor([16]), ash.aclshmem_create_tensor([1], torch.uint64)
@triton.jit
def hand_on(x, inbox, wide, out, right):
    {send}
    shmem.barrier_all_vec()
    tl.store(out + tl.arange(0, 16), tl.load(inbox + tl.arange(0, 16)))
    shmem.barrier_all_vec()
def custom_op(x):
    hand_on[(1,)](x, inbox, wide, out := torch.empty_like(x), (dist.get_rank() + 1) % dist.get_world_size())
    return out
"""


@pytest.fixture
def kinds(write):
    def check(text):
        return {each.kind for each in bench(write(HEAD + text), num_cards=2, correctness_only=True).findings}

    return check


@pytest.mark.parametrize(
    ("loaded", "step", "found"), [(16, 1, set()), (15, 1, {"uninitialised-read"}), (16, 2, {"crash"})]
)
def test_slices_keep_their_undefined_lanes_and_stay_inside_their_block(kinds, loaded, step, found):
    assert kinds(SLICES.format(loaded=loaded, step=step)) == found


def test_a_descriptor_loads_and_stores(kinds):
    text = """
@triton.jit
def copy(x, out):
    source, target = tl.make_tensor_descriptor(x, [16], [1], [32]), tl.make_tensor_descriptor(out, [16], [1], [32])
    target.store([0], source.load([0]))
def golden(x): return x.clone()
def custom_op(x):
    copy[(1,)](x, out := torch.empty_like(x))
    return out
"""
    assert kinds(text) == set()


def test_nvshmem_numbers_its_comparisons_in_its_own_order(kinds):
    assert kinds(FROM_THE_LEFT + NVSHMEM.format(comparison="GE")) == set()
    assert kinds(FROM_THE_LEFT + NVSHMEM.format(comparison="LE")) & {"race", "hang"}


@pytest.mark.parametrize(
    ("allocate", "order", "after", "is_right"),
    [
        (WORKSPACE, "release", "handle.barrier()", True),
        (EARLY_VIEW, "release", "handle.barrier()", True),
        (WORKSPACE, "relaxed", "handle.barrier()", True),
        (WORKSPACE, "release", "", False),
    ],
    ids=[
        "workspace",
        "a view from before the rendezvous",
        "an earlier launch needs no release",
        "no barrier before the next call",
    ],
)
def test_symmetric_memory_with_the_users_stand_ins(kinds, allocate, order, after, is_right):
    found = kinds(FROM_THE_LEFT + SYMMETRIC.format(allocate=allocate, after=after) + SUPPLIED.format(order=order))
    assert found == set() if is_right else found & {"race", "hang"}


@pytest.mark.parametrize(("order", "found"), [("release", set()), ("relaxed", {"race"})])
def test_a_store_of_the_same_launch_needs_a_release(kinds, order, found):
    store = "tl.store(tl.load(buffers + rank).to(tl.pointer_type(tl.float32)) + tl.arange(0, 16), 0.0)"
    text = SYMMETRIC.format(allocate=WORKSPACE, after="handle.barrier()").replace(
        "    raise_flag(", f"    {store}; raise_flag("
    )
    assert kinds("def golden(x): return x * 0\n" + text + SUPPLIED.format(order=order)) == found


def test_a_barrier_needs_one_channel(kinds):
    text = SYMMETRIC.format(allocate=WORKSPACE, after="handle.barrier(handle.rank)")
    assert kinds(FROM_THE_LEFT + text + SUPPLIED.format(order="release")) == {"crash"}


GET = "tl.store(inbox + at, tl.load(x + at)); shmem.barrier_all_block(); shmem.getmem_nbi_block(out, inbox, 64, right)"
STAGED = "tl.store(stage + at, tl.load(x + at)); shmem.putmem_nbi_block(inbox, stage, 64, right); shmem.barrier_all()"


@pytest.mark.parametrize(
    ("body", "source", "found"),
    [(GET + "; shmem.quiet()", "out", set()), (GET + "; shmem.fence()", "out", {"race"}), (STAGED, "inbox", set())],
)
def test_nvshmems_transfers_end_as_on_a_gpu(kinds, body, source, found):
    kernel = f"""
@triton.jit
def exchange(x, inbox, stage, out, right):
    at = tl.arange(0, 16)
    {body}
    tl.store(out + at, tl.load({source} + at))
    shmem.barrier_all()
buffers = nvshmem_create_tensor([16], DTYPE), nvshmem_create_tensor([16], DTYPE)
def custom_op(x):
    exchange[(1,)](x, *buffers, out := torch.empty_like(x), 1 - group.rank())
    return out
"""
    assert kinds(FROM_THE_LEFT + NVSHMEM.format(comparison="GE") + kernel) == found


def test_all_that_is_not_emulated_is_named_at_once(kinds):
    text = SYMMETRIC.format(allocate=WORKSPACE, after="").replace(
        "    left =", "    tid(0); dl.simt_exec_region()\n    left ="
    )
    imports = "import triton_dist.language as dl\nfrom triton_dist.language.extra.language_extra import tid\n"
    with pytest.raises(
        UsageError, match=r"raise_flag \(inline.*take_flag \(inline.*extra\.tid.*simt_exec_region.*stand_in"
    ):
        kinds(imports + FROM_THE_LEFT + text)


def test_a_name_that_a_package_lacks_can_be_supplied(kinds):
    text = "from triton_dist.utils import first, second\ndef golden(x): return x + 2\n"
    text += "def custom_op(x): return first(second.on(x))\n"
    with pytest.raises(UsageError, match=r"utils\.first, triton_dist\.utils\.second\.on\."):
        kinds(text)
    supply = "from hyper_parallel.verify import stand_in\n"
    supply += "for name in ('utils.first', 'second.on'): stand_in(name)(lambda x: x + 1)"
    assert kinds(text + supply) == set()
    with pytest.raises(UsageError, match="takes a name"):
        stand_in(len)


PUT = "shmem.putmem_nbi(inbox, x, 64, right{})"
ITS_QUEUE = "shmem.quiet_lowlevel(right, transport=shmem.ACLSHMEM_TRANSPORT_UDMA, qp_id=1)"
LOW = "shmem.putmem_signal_nbi_lowlevel(inbox, x, 64, wide, 1, shmem.ACLSHMEM_SIGNAL_{}, right); shmem.quiet()"


@pytest.mark.parametrize(
    ("send", "found"),
    [
        (PUT.format("") + "; shmem.quiet()", set()),
        (PUT.format(""), {"race"}),
        (PUT.format(", 1") + "; " + ITS_QUEUE, set()),
        (PUT.format(", 1") + "; shmem.quiet()", {"race"}),
        (LOW.format("SET"), set()),
        (LOW.format("ADD"), {"crash"}),
        ("shmem.putmem_signal(inbox, x, 64, wide, 1, shmem.ACLSHMEM_SIGNAL_SET, right)", {"crash"}),
    ],
)
def test_transfers_end_and_signals_compile_as_in_aclshmem(kinds, send, found):
    assert kinds(FROM_THE_LEFT + TRANSFERS.format(send=send)) == found


BARE = """
import torch, torch_npu, triton, triton.language as tl
@triton.jit
def doubling(x, out, n):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)
def double(x, stages=2):
    doubling[(triton.cdiv(x.numel(), 512),)](x, out := torch.empty_like(x), x.numel())
    return out
"""


def test_a_triton_file_that_is_no_target_is_told_how_to_get_a_wrapper(write, tmp_path):
    path = write(BARE, "01-double.py")
    with pytest.raises(UsageError, match=r"doubling.*hp-verify scaffold"):
        bench(path)
    assert hp_verify("scaffold", path, "--dir", tmp_path / "checks").returncode == 0
    wrapper = tmp_path / "checks" / "check_01_double.py"
    assert bench(wrapper, num_cards=1, correctness_only=True).verdict == "INCOMPLETE"
    wrapper.write_text(wrapper.read_text().replace("raise NotImplementedError(", "return x + x  # "))
    assert bench(wrapper, num_cards=1, correctness_only=True).passed
    with pytest.raises(UsageError, match="is a target already"):
        scaffold_wrapper(wrapper)
