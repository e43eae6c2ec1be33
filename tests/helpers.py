"""Shared by the tests. The slicing here uses torch.chunk itself, and no code of the project's."""

import itertools
import os
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from hyper_parallel import DTensor, Partial, Replicate, Shard, StridedShard, init_device_mesh
from hyper_parallel.verify import run_on_ranks
from hyper_parallel.verify.checks.layouts.composition import Composition
from hyper_parallel.verify.checks.layouts.streams import in_turn
from hyper_parallel.verify.ranks.simulated_group import Exchange

ROOT = Path(__file__).parent.parent
R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()
NAMES = {1: ("tp",), 2: ("dp", "tp"), 3: ("dp", "cp", "tp")}


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=NAMES[len(shape)])


def on_mesh(shape, function, real=False):
    """Each rank's result of ``function(mesh)``."""
    return run_on_ranks(lambda: function(mesh_of(*shape)), torch.Size(shape).numel(), real=real, timeout=240)


def numbers(*shape, seed=0):
    """Distinct signed integers, in fp64."""
    count = torch.Size(shape).numel()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return ((order + 1) * (1 - 2 * (order % 2))).double().reshape(shape)


def chunked(whole, dims, mesh):
    for dim, axes in enumerate(dims):
        for axis in axes:
            chunks = whole.chunk(mesh.size(axis), dim) if whole.shape[dim] else ()
            index = mesh.get_local_rank(axis)
            whole = chunks[index] if index < len(chunks) else whole.narrow(dim, 0, 0)
    return whole


def placements_of(dims, partial, mesh_shape):
    placements = [Partial(kind) if kind else R for kind in partial]
    for dim, axes in enumerate(dims):
        for position, axis in enumerate(axes):
            factor = torch.Size([mesh_shape[major] for major in axes[:position] if major > axis]).numel()
            placements[axis] = Shard(dim) if factor == 1 else StridedShard(dim, factor)
    return placements


def random_layout(rng, ndim, mesh_ndim, kinds=("sum", "avg", "max", "min", "prod")):
    dims, partial = [[] for _ in range(ndim)], [None] * mesh_ndim
    for axis in rng.sample(range(mesh_ndim), mesh_ndim):
        draw = rng.random()
        if draw < 0.55 and ndim:
            dims[rng.randrange(ndim)].append(axis)
        elif draw < 0.85 and kinds:
            partial[axis] = rng.choice(kinds)
    return dims, partial


def from_pieces(shape, dims, partial, mesh, seed=0):
    """A DTensor whose ranks hold unrelated pieces, and the whole tensor that they make."""
    axes = [axis for axis, kind in enumerate(partial) if kind]
    generator = torch.Generator().manual_seed(seed)
    pieces = torch.randint(-4, 5, (*[mesh.size(axis) for axis in axes], *shape), generator=generator).double() * 12
    whole = pieces
    for axis in axes:
        combine = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "prod": torch.prod}
        whole = combine[partial[axis]](whole, 0)
    local = chunked(pieces[tuple(mesh.get_local_rank(axis) for axis in axes)], dims, mesh)
    return DTensor.from_local(local, mesh, placements_of(dims, partial, mesh.shape), shape=shape), whole


def all_shardings(mesh_ndim):
    """For a 2-D tensor."""
    for chosen in itertools.product((None, 0, 1), repeat=mesh_ndim):
        splitters = [[axis for axis in range(mesh_ndim) if chosen[axis] == dim] for dim in (0, 1)]
        yield from itertools.product(*map(itertools.permutations, splitters))


@contextmanager
def no_communication():
    with mock.patch.object(Exchange, "post", side_effect=AssertionError("a rank communicated")):
        yield


def combinations(spec, mesh, most=None):
    """In the order in which a rule is asked, until it has accepted any."""
    composition = Composition(spec, random.Random(0))
    streams = [composition.combinations(index, mesh) for index in range(len(spec.samples))]
    return list(itertools.islice(in_turn(*streams), most))


def hp_verify(*words, **options):
    command = [sys.executable, "-m", "hyper_parallel.verify", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})


def needs_program(name):
    """.ci/run installs it, so there its absence is a failure."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("HP_VERIFY_FULL") else pytest.skip)(f"{name} is not installed")
    return path
