"""The tests' kernel templates, with helpers that a line in one of their places may call."""

from tests.st import kernels
from tests.st.kernels import BACKWARD, EXCHANGE, GATHER, REDUCE, SCATTER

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
    return kernels.source(template, top=_HELPERS + top, **lines)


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
