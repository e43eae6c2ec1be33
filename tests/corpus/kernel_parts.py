"""Kernel files with places for a fault, and helpers that a line in one of those places may call."""

_HEAD = """
import os, random, signal, subprocess, sys, time
import torch
import torch.distributed as dist
state = {{}}
{top}
def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)
"""
_START = """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    state["calls"] = state.get("calls", 0) + 1
    {before}
"""
GATHER = f"""{_HEAD}
IMPLEMENTS = "all_gather_matmul"
def custom_op(x1, x2, *, group):{_START}
    parts = [x1.new_empty(x1.shape) for _ in range(size)]
    {{move}}
    {{between}}
    rows = torch.cat(parts)
    out = product(rows, x2)
    {{after}}
    return out
"""
SCATTER = f"""{_HEAD}
IMPLEMENTS = "MatmulReduceScatter"
def custom_op(x1, x2, *, group):{_START}
    x1 = product(x1, x2)
    parts = [torch.empty_like(x1) for _ in range(size)]
    {{move}}
    {{between}}
    out = sum(parts).chunk(size)[rank]
    {{after}}
    return out
"""
REDUCE = SCATTER.replace("MatmulReduceScatter", "matmul_all_reduce").replace(".chunk(size)[rank]", "")
EXCHANGE = f"""{_HEAD}
IMPLEMENTS = "reverse_all_to_all"
def custom_op(x1, *, group):{_START}
    parts = [x1.new_empty(x1.shape) for _ in range(size)]
    {{move}}
    {{between}}
    out = torch.cat([part.chunk(size)[rank] for part in parts], 1)
    {{after}}
    return out
"""
BACKWARD = f"""{_HEAD}
IMPLEMENTS = "all_gather_matmul"
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x1, x2, group):
        parts = [x1.new_empty(x1.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, x1.contiguous(), group=group)
        ctx.rows, ctx.x2, ctx.group = state[x1.shape[1]], _, _ = torch.cat(parts), x2.detach(), group
        return product(ctx.rows, x2)
    @staticmethod
    def backward(ctx, gradient):
        rank, size, rows = dist.get_rank(ctx.group), dist.get_world_size(ctx.group), ctx.rows
        {{before}}
        local = product(gradient, ctx.x2.t())
        total = local.clone()
        dist.all_reduce(total, group=ctx.group)
        {{between}}
        return total.chunk(size)[rank], product(rows.t(), gradient), None
def custom_op(x1, x2, *, group):
    return Fused.apply(x1, x2, group)
"""


def source(template, **lines):
    move = "dist.all_gather(parts, x1.contiguous(), group=group)"
    return template.format(**{"top": "", "before": "", "move": move, "between": "", "after": "", **lines})


_HELPERS = """
import torch.nn.functional as F

def everyone(x):
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return parts

def swap(x, group, to, source):
    arrived = x.new_empty(x.shape)
    sending = dist.isend(x.contiguous(), group=group, group_dst=to)
    dist.recv(arrived, group=group, group_src=source)
    sending.wait()
    return arrived

def ring(x, group, step=1):
    rank, size, parts = group.rank(), group.size(), {group.rank(): x}
    for hop in range(1, size):
        x = parts[(rank - hop * step) % size] = swap(x, group, (rank + step) % size, (rank - step) % size)
    return [parts[peer] for peer in range(size)]

def butterfly(x, group):
    for bit in range(group.size().bit_length() - 1):
        x = x + swap(x, group, *[group.rank() ^ 1 << bit] * 2)
    return x

def gathered(x, group):
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return parts

def in_chunks(x, group, count, dim):
    return [torch.cat(own, dim) for own in zip(*[gathered(each, group) for each in x.chunk(count, dim)])]

def over_k(a, b, starts, tile):
    total = torch.zeros(len(a), b.shape[1])
    for start in starts:
        total += a[:, start : start + tile].float() @ b[start : start + tile].float()
    return total.to(a.dtype)

def padded(x, tile):
    return F.pad(x, (0, -x.shape[1] % tile, 0, -len(x) % tile))

def staged(key, x, clear):
    space = state.setdefault((key, x.dtype), x.new_zeros(1 << 20))
    if clear:
        space.zero_()
    tile = space[: padded(x, 16).numel()].view(padded(x, 16).shape)
    tile[: len(x), : x.shape[1]] = x
    return tile
"""


def _file(template: str, top: str = "", **lines: str) -> str:
    return source(template, top=_HELPERS + top, **lines)


def gather(**lines: str) -> str:
    return _file(GATHER, **lines)


def scatter(**lines: str) -> str:
    return _file(SCATTER, **lines)


def reduce(**lines: str) -> str:
    return _file(REDUCE, **lines)


def exchange(**lines: str) -> str:
    return _file(EXCHANGE, **lines)


def backward(**lines: str) -> str:
    return _file(BACKWARD, **lines)


#: The all-gather, started and not yet waited for.
STARTED = "own = x1.clone(memory_format=torch.contiguous_format); work = dist.all_gather(parts, own, group, True); "
