"""The launcher of each kernel: what it refuses, its outputs and buffers, and its launch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.mc2.triton_backend import schedule, tiles, workspace
from hyper_parallel.shmem.allocator import round_up

Group = ProcessGroup | None

_MATMUL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def all_gather_matmul(x1: Tensor, x2: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    call = _Call("all_gather_matmul", group, x1, x2)
    (m, k), n, world = x1.shape, x2.shape[1], call.world
    factors = _factors(x1, x2)
    if not x1.numel():
        return x1.new_zeros(world * m, n), x1.new_empty(world * m, k)
    out, tiling = x1.new_empty(world * m, n), tiles.choose(x1.device, x1.dtype, m, k, n)
    grid = tiling.grid(m, n)
    lease = call.lease(grid[0] * world, [(world * m * k, x1.dtype)], m, k)
    call.launch(tiling, grid, lease, *factors, out, m, k, n, BK=tiling.depth)
    return out, lease.inboxes[0].view(world * m, k).clone()


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
    call = _Call("matmul_reduce_scatter", group, x1, x2)
    m, (k, n) = x1.shape[0] // call.world, x2.shape
    factors, out = _factors(x1, x2), x1.new_empty(m, n)
    if out.numel():
        tiling = tiles.choose(x1.device, x1.dtype, m, k, n)
        grid = tiling.grid(m, n)
        shares = grid[0] * grid[1] * call.world
        lease = call.lease(shares, [(shares * tiling.rows * tiling.columns, torch.float32)], m, n)
        addend = None if addend is None else _in_memory(addend).contiguous()
        call.launch(tiling, grid, lease, *factors, addend, out, m, k, n, BK=tiling.depth)
    return out


def matmul_all_reduce(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    call = _Call("matmul_all_reduce", group, x1, x2)
    m, (k, n) = x1.shape[0], x2.shape
    factors, out = _factors(x1, x2), x1.new_empty(m, n)
    if out.numel():
        tiling = tiles.choose(x1.device, x1.dtype, m, k, n)
        grid = tiling.grid(m, n)
        shares = round_up(grid[0] * grid[1], call.world)
        needs = [(shares * tiling.rows * tiling.columns, torch.float32), (m * n, x1.dtype)]
        lease = call.lease(2 * shares, needs, m, n)
        call.launch(tiling, grid, lease, *factors, out, m, k, n, shares, BK=tiling.depth)
    return out


def all_to_all(tensors: tuple[Tensor, ...], group: Group, split_dim: int) -> tuple[Tensor, ...]:
    call = _Call("all_to_all", group, *tensors)
    first, world = tensors[0], call.world
    if first.itemsize not in _BITS:
        raise ValueError(f"backend='triton' moves elements of at most 8 bytes, not {first.dtype}")
    bits = _BITS[first.itemsize]
    outputs, sources, targets = [], [], []
    for tensor in tensors:
        shape = list(tensor.shape)
        shape[split_dim] //= world
        shape[1 - split_dim] *= world
        outputs.append(tensor.new_empty(shape))
        if tensor.numel():
            sources.append(_blocks(_in_memory(tensor).view(bits), split_dim, world))
            targets.append(_blocks(outputs[-1].view(bits), 1 - split_dim, world))
    if sources:
        shapes = tuple(tuple(each.shape[1:]) for each in sources)
        matrices = [(tokens, heads * size) for tokens, heads, size in shapes]
        tiling = tiles.choose(first.device, bits, max(m for m, _ in matrices), 0, max(n for _, n in matrices))
        grids = tuple(tiling.grid(*each) for each in matrices)
        slots = world * sum(rows * columns for rows, columns in grids)
        lease = call.lease(slots, [(slots * tiling.rows * tiling.columns, bits)], split_dim, shapes)
        call.launch(tiling, grids, lease, *_with_strides(sources), *_with_strides(targets), shapes)
    return tuple(outputs)


class _Call:
    def __init__(self, name: str, group: Group, *tensors: Tensor) -> None:
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1:
            raise ValueError(f"the tensors must be on one device, not on {' and '.join(sorted(map(str, devices)))}")
        self.name, self.device, self.dtype = name, devices.pop(), tensors[0].dtype
        self.rank, self.world = (0, 1) if group is None else (group.rank(), group.size())
        self.group = group if self.world > 1 else None
        self.kernel = getattr(_kernels(self.device, self.group), name)

    def lease(self, flags: int, needs: Sequence[workspace.Need], *shared: object) -> workspace.Lease:
        with self._on_device():
            return workspace.lease(self.group, self.device, flags, needs, (self.name, self.dtype, shared))

    def launch(
        self, tiling: tiles.Tiling, grid: tuple[Any, ...], lease: workspace.Lease, *args: Any, **constants: int
    ) -> None:
        place = schedule.Place(self.rank, self.world, tiling.resident)
        tasks = _tasks(getattr(schedule, self.name), place, grid, self.device)
        tickets = torch.zeros(1, dtype=torch.int32, device=self.device)
        common = tasks, tickets, lease.flags, lease.stamp, lease.distances, self.rank, *lease.inboxes
        constants.update(WORLD=self.world, BM=tiling.rows, BN=tiling.columns)
        with self._on_device():
            self.kernel[(len(tasks),)](*common, *args, **constants, num_warps=8, enable_fp_fusion=True)

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


@lru_cache(maxsize=64)
def _tasks(plan: Callable[..., Any], place: schedule.Place, grid: tuple[Any, ...], device: torch.device) -> Tensor:
    return torch.tensor(plan(place, *grid), dtype=torch.int64, device=device)


def _kernels(device: torch.device, group: Group) -> ModuleType:
    """The kernels, if they can run rightly here."""
    if device.type == "cpu":
        takes_turns = group is not None and "gloo" not in dist.get_backend_config(group)  # as simulated ranks do
        if takes_turns or not _interpreter_is_corrected():
            raise RuntimeError(
                "on a CPU, backend='triton' runs only in the ranks that hp-verify starts, which correct Triton's "
                "interpreter. Use backend='portable', or see: hp-verify precision --backend triton"
            )
    elif device.type != "cuda":
        raise RuntimeError(f"backend='triton' runs on CUDA and ROCm GPUs, not on {device.type}; use backend='portable'")
    elif torch.cuda.is_current_stream_capturing():
        raise RuntimeError("backend='triton' cannot be captured in a CUDA graph: a replay would find its flags raised")
    from hyper_parallel.mc2.triton_backend import kernels

    if (device.type == "cpu") != kernels.INTERPRETED:
        state = "unset" if kernels.INTERPRETED else "1"
        raise RuntimeError(f"for {device.type} tensors, TRITON_INTERPRET must be {state} when Triton is first used")
    return kernels


def _interpreter_is_corrected() -> bool:
    from triton.runtime.interpreter import InterpreterBuilder  # in the verifier's ranks, this import sets it up

    return hasattr(InterpreterBuilder, "exact_arithmetic")


def _factors(x1: Tensor, x2: Tensor) -> tuple[Any, ...]:
    if x1.dtype not in _MATMUL_DTYPES:
        raise ValueError(f"backend='triton' multiplies float16, bfloat16 and float32, not {x1.dtype}")
    x1, x2 = _in_memory(x1), _in_memory(x2)
    return x1, x1.stride(), x2, x2.stride()


def _in_memory(tensor: Tensor) -> Tensor:
    """torch defers negation and conjugation, which a kernel would not see."""
    return tensor.resolve_conj().resolve_neg()


def _blocks(tensor: Tensor, dim: int, world: int) -> Tensor:
    """A view with a new first dimension: the rank that each stretch of ``dim`` belongs to."""
    return tensor.unflatten(dim, (world, -1)).movedim(dim, 0)


def _with_strides(tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], ...]:
    return tuple(tensors), tuple(tensor.stride() for tensor in tensors)
