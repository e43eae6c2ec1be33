"""Every synchronisation in the Triton back end is needed: the sanitizer catches each one removed or weakened.

They are found by reading the source, so a new one is tested without being listed here.
"""

import ast
import copy
import importlib.util
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from hyper_parallel.mc2.triton_backend import launch, workspace
from hyper_parallel.verify import sanitizer
from hyper_parallel.verify.ranks import ProcessRanks
from tests import fused

TREE = ast.parse(Path(launch.__file__).with_name("kernels.py").read_text())
FUNCTIONS = {node.name: node for node in TREE.body if isinstance(node, ast.FunctionDef)}
KERNELS = {name: name if name in fused.MATMULS else "all_to_all" for name in fused.OPERATORS}
SEEDS, RANKS = (0, 1), 2


def calls(node):
    return [ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)]


def reaches(function, other):
    return function == other or any(reaches(each, other) for each in calls(FUNCTIONS[function]) if each in FUNCTIONS)


def touches_memory(statement):
    return any(each in ("tl.load", "tl.store", "product") for each in calls(statement))


def weakenings(node):
    """For a node of the syntax tree: each way to weaken it, as a name and a function that does it to a copy."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("atomic"):
        options = {each.arg: index for index, each in enumerate(node.keywords)}
        if node.keywords[options["sem"]].value.value != "relaxed":  # a relaxed one orders nothing
            for option, weaker in [("sem", "relaxed"), ("scope", "gpu")]:
                yield weaker, lambda call, at=options[option], to=weaker: setattr(call.keywords[at].value, "value", to)
    if isinstance(node, ast.While):
        yield "polled once", lambda loop: loop.body.append(ast.Break())
        yield "any stamp", lambda loop: vars(loop.test).update(ops=[ast.Eq()], comparators=[ast.Constant(0)])
    for field in ("body", "orelse"):
        block = getattr(node, field, [])
        for index, statement in enumerate(block if isinstance(block, list) else []):
            name = calls(statement)[0] if isinstance(statement, ast.Expr) and calls(statement) else ""
            # The interpreter runs a program as one thread, so test_triton_compile.py checks the threads' barriers.
            if name != "tl.debug_barrier" and (name in ("signal", "wait") or "barrier" in name or "fence" in name):
                yield from _statement_weakenings(name, field, block, index)


def _statement_weakenings(name, field, block, index):
    def move(node, to):
        getattr(node, field).insert(to, getattr(node, field).pop(index))

    label = f"{name} at {block[index].lineno}"
    yield f"{label} removed", lambda node: getattr(node, field).__setitem__(index, ast.Pass())
    accesses = [place for place, each in enumerate(block) if touches_memory(each)]
    if name == "signal":
        yield f"{label} early", lambda node: move(node, max(place for place in accesses if place < index))
    elif name == "wait":
        yield f"{label} late", lambda node: move(node, min(place for place in accesses if place > index))


def mutants():
    for function in FUNCTIONS.values():
        for position, node in enumerate(ast.walk(function)):
            for label, weaken in weakenings(node):
                tree = copy.deepcopy(TREE)
                weaken(list(ast.walk(tree.body[TREE.body.index(function)]))[position])
                for name, kernel in KERNELS.items():
                    if reaches(kernel, function.name):
                        yield pytest.param(name, ast.unparse(tree), id=f"{name}: {function.name}, {label}")


def hazards_of(names, seed, sabotage):
    """The kinds of hazard in a few calls. Results are not looked at: it is the sanitizer that must notice."""
    sanitizer.install(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workspace, "_WORKSPACES", {})
        sabotage(patch)
        try:
            with sanitizer.watching() as hazards:
                for name in names:
                    inputs = fused.inputs_of(name, RANKS, (2, 1, 2))[dist.get_rank()]
                    fused.call(name, [each.float() for each in inputs], "triton")
        except sanitizer.Deadlock as deadlock:
            hazards.append(deadlock.hazard)
        dist.barrier()
    return [each.kind for each in hazards]


def kernels_from(path):
    def sabotage(patch):
        spec = importlib.util.spec_from_file_location("mutant", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        patch.setattr(launch, "_kernels", lambda *_: module)

    return sabotage


@pytest.fixture(scope="module")
def found(triton_server):
    alive = []

    def found(names, seed, sabotage):
        ranks = alive.pop() if alive else ProcessRanks(triton_server, RANKS)
        kinds = ranks.run(hazards_of, names, seed, sabotage, timeout=250)
        alive.append(ranks)
        return {kind for each in kinds for kind in each}

    yield found
    for ranks in alive:
        ranks.close()


@pytest.mark.parametrize("name", fused.OPERATORS)
def test_the_kernels_pass_when_loaded_as_the_mutants_are(found, write, name):
    assert found([name] * 3, 0, kernels_from(write(ast.unparse(TREE)))) == set()


@pytest.mark.parametrize(("name", "source"), list(mutants()))
def test_a_weakened_kernel_is_caught(found, write, name, source):
    count = 3 if "== 0:" in source else 1  # a flag is stale only when its set is used again
    seed = zlib.crc32(source.encode())  # any will do, so each mutant has another
    assert found([name] * count, seed, kernels_from(write(source))) & {"race", "hang"}


HOST_FAULTS = {
    "one set of buffers": lambda patch: patch.setattr(workspace, "_SETS", 1),
    "one stamp for all calls": lambda patch: patch.setattr(workspace, "_stamp", lambda number, call: 1 << 62),
    "no barrier after clearing": lambda patch: patch.setattr(workspace, "dist", SimpleNamespace(barrier=id)),
}


@pytest.mark.parametrize("fault", HOST_FAULTS)
def test_a_weakened_workspace_is_caught(found, fault):
    for seed in SEEDS:
        assert found(["all_gather_matmul"] * 3, seed, HOST_FAULTS[fault]) & {"race", "hang"}, seed


def test_ranks_that_disagree_on_a_shape_get_no_result(found):
    def disagree(patch):
        inputs_of = fused.inputs_of
        patch.setattr(fused, "inputs_of", lambda name, world, _: inputs_of(name, world, (2, 3 + dist.get_rank(), 2)))

    assert "hang" in found(["all_gather_matmul"], 0, disagree)
