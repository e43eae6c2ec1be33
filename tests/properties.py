"""Properties that hold on any ranks. Unit tests run them on simulated ranks, and system tests on real ones."""

import itertools
import random

import torch
import torch.distributed as dist
from torch.testing import assert_close

from hyper_parallel import RefusalError, collectives, distribute_tensor
from hyper_parallel.mc2 import all_gather_matmul, matmul_reduce_scatter
from tests.helpers import all_shardings, chunked, from_pieces, numbers, placements_of, random_layout


def redistribution_keeps_the_tensor(mesh, seed, rounds):
    rng = random.Random(seed)
    for turn in range(rounds):
        shape = tuple(rng.choice([0, 1, 2, 3, 5, 7, 8, 12]) for _ in range(rng.choice([0, 1, 2, 2, 3])))
        source, target = (random_layout(rng, len(shape), mesh.ndim) for _ in range(2))
        tensor, whole = from_pieces(shape, *source, mesh, turn)
        placements = placements_of(*target, mesh.shape)
        moved = tensor.redistribute(mesh, placements)
        case = f"{shape}: {tensor.placements} to {placements}"
        assert moved.shape == shape and list(moved.placements) == placements, case
        assert_close(moved.full_tensor(), whole, rtol=1e-14, atol=0, msg=case)
        if not any(target[1]):
            assert_close(moved.to_local(), chunked(whole, target[0], mesh), rtol=1e-14, atol=0, msg=case)


def redistribution_passes_the_gradient(mesh, seed, rounds):
    rng = random.Random(seed)
    for turn in range(rounds):
        shape = (rng.choice([1, 4, 5]), rng.choice([3, 6]))
        first, *later = (placements_of(*random_layout(rng, 2, mesh.ndim), mesh.shape) for _ in range(4))
        x = distribute_tensor(numbers(*shape).requires_grad_(), mesh, first)
        one, other = numbers(*shape, seed=turn), numbers(*shape, seed=turn + 1)
        # Two uses, so that gradients of different layouts must be added.
        loss = (x.redistribute(mesh, later[0]).redistribute(mesh, later[1]).full_tensor() * one).sum()
        (loss + (x.redistribute(mesh, later[2]).full_tensor() * other).sum()).backward()
        assert torch.equal(x.grad.full_tensor(), one + other), f"{first} through {later}"


def fused_matmuls_match_one_device(mesh, every=1):
    """Returns how many calls were accepted."""
    accepted = 0
    shardings = list(all_shardings(mesh.ndim))
    alike = [(first, second) for first, second in itertools.product(shardings, shardings) if first[1] == second[0]]
    calls = itertools.product((all_gather_matmul, matmul_reduce_scatter), alike, mesh.mesh_dim_names)
    for operator, dims, group in list(calls)[::every]:
        wholes = [numbers(mesh.size(), 5).requires_grad_(), numbers(5, 3, seed=1).requires_grad_()]
        none = [None] * mesh.ndim
        x1, x2 = (distribute_tensor(w, mesh, placements_of(d, none, mesh.shape)) for w, d in zip(wholes, dims))
        try:
            result = operator(x1, x2, group)
        except RefusalError:
            continue
        accepted += 1
        outputs = result if isinstance(result, tuple) else (result,)
        goldens = (wholes[0] @ wholes[1], wholes[0])[: len(outputs)]
        weights = [numbers(*golden.shape, seed=2) for golden in goldens]
        full = [output.full_tensor() for output in outputs]
        for values in (full, goldens):
            sum((value * weight).sum() for value, weight in zip(values, weights)).backward()
        for actual, expected in zip(
            [*full, x1.grad.full_tensor(), x2.grad.full_tensor()], [*goldens, *(w.grad for w in wholes)]
        ):
            assert torch.equal(actual, expected), f"{operator.__name__} of {dims} over {group}"
    return accepted


def collectives_move_every_dtype():
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    sizes = [(2 * peer) % 3 for peer in range(size)]
    whole = torch.arange(2 * sum(sizes)).reshape(2, -1) % 3
    for dtype in (torch.bool, torch.int16, torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        mine = whole.split(sizes, 1)[rank].to(dtype)
        gathered = collectives.all_gather(mine, group, 1, sizes)
        assert gathered.dtype == dtype and gathered.tolist() == whole.to(dtype).tolist()
        summed = (whole * size).to(dtype)
        assert collectives.all_reduce(whole.to(dtype), group).tolist() == summed.tolist()
        part = collectives.reduce_scatter(whole.to(dtype), group, 1, sizes)
        assert part.dtype == dtype and part.tolist() == summed.split(sizes, 1)[rank].tolist()
        rows = [1, 1] + [0] * (size - 2)
        turned = collectives.all_to_all(mine, group, 0, 1, rows, sizes)
        assert turned.tolist() == whole.to(dtype).split(rows)[rank].tolist()


def collectives_have_their_adjoints():
    """<f(x), y> = <x, backward(y)>, summed over the ranks."""
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    for function in (
        lambda x: collectives.all_gather(x, group, 1),
        lambda x: collectives.reduce_scatter(x, group),
        lambda x: collectives.all_reduce(x, group),
        lambda x: collectives.all_reduce(x, group, "avg"),
        lambda x: collectives.all_to_all(x, group, 0, -1),
        lambda x: collectives.all_to_all(x, group, 0, 0),
    ):
        x = numbers(2 * size, 3, seed=rank).requires_grad_()
        result = function(x)
        y = numbers(*result.shape, seed=rank + 9)
        result.backward(y)
        sides = torch.stack([(result * y).sum(), (x * x.grad).sum()]).detach()
        dist.all_reduce(sides)
        assert sides[0] != 0
        assert_close(sides[0], sides[1])
