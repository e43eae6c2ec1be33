"""In a rank: runs the script as torchrun would, records it, and stops at each step of an optimizer."""

import os
import random
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .... import torch_versions
from ...numerics import trees
from ...ranks.card_shapes import accept_card_shapes, keep_the_job
from ...ranks.collective_log import RECORDER, entry_of_operator
from .arithmetic import Arithmetic, poison_empty_modules, switch_dropout_off
from .naming import Names, current_line
from .records import GRADIENT, INPUT, LOOSE, OUTPUT, OUTPUT_GRADIENT, RANDOM, UPDATED, WEIGHT, Key, Place, Record, Step
from .tensors import local_part, sketch_of

_script: list[greenlet] = []


def preload() -> None:
    """The first optimizer would have each rank import the compiler."""
    torch.optim.SGD([torch.zeros(1)])


def begin(path: Path, arguments: Sequence[str], device: str, seed: int, widens: bool, perturbs: bool) -> None:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    for name, value in (("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "0"), ("GROUP_RANK", "0")):
        os.environ.setdefault(name, value)
    sys.argv[:] = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    keep_the_job()
    if device == "cpu":
        accept_card_shapes()
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)
    _script[:] = [greenlet(partial(_Recording(widens, perturbs).run, path))]


def next_step() -> Step:
    began, step = time.monotonic(), _script[0].switch()
    step.seconds = time.monotonic() - began
    return step


class _Recording:
    def __init__(self, widens: bool, perturbs: bool) -> None:
        self._mode, self._names, self._step = Arithmetic(widens, perturbs, self._on_operator), Names(), Step()
        self._stack: list[tuple[str, nn.Module]] = []
        self._calls: Counter[str] = Counter()
        self._lines: dict[str, str] = {}
        self._time = self._optimizers_running = self._draws = 0
        self._is_inference = self._has_stepped = False
        #: The module whose backward is under way.
        self._in_backward_of: str | None = None
        self._loose: dict[Tensor, str] = {}

    def run(self, path: Path) -> Step:
        usual = nn.Module.__call__
        nn.Module.__call__ = lambda module, /, *args, **kwargs: self._call(usual, module, args, kwargs)  # type: ignore[method-assign]
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        poison_empty_modules()
        switch_dropout_off(lambda: setattr(self._step, "had_dropout", True))
        with self._mode:
            try:
                runpy.run_path(str(path), run_name="__main__")
            except SystemExit as end:
                if end.code not in (None, 0):
                    raise
        for name, parameter in self._names.parameters():
            self._add(Key(UPDATED, name), parameter)
            if parameter.grad is not None and not self._has_stepped:
                self._add(Key(GRADIENT, name), parameter.grad)
        self._step.is_last = True
        return self._finished()

    def _finished(self) -> Step:
        step, self._step, self._draws = self._step, Step(), 0
        step.places = {
            name: place._replace(line=self._lines.get(name, "")) for name, place in self._names.places.items()
        }
        step.groups = [tuple(dist.get_process_group_ranks(group)) for group in torch_versions.all_groups()]
        return step

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        modes = torch_versions.dispatch_modes()
        torch_versions.set_dispatch_modes([each for each in modes if each is not self._mode])
        try:
            with torch.no_grad():
                yield
        finally:
            torch_versions.set_dispatch_modes(modes)

    def _add(self, key: Key, tensor: Tensor) -> None:
        with self._unobserved():
            own = local_part(tensor)
            is_freed = not own.is_sparse and own.numel() and not own.untyped_storage().nbytes()
            if own.is_meta or is_freed or type(own) is not Tensor:
                return
            sketch, self._time = sketch_of(own), self._time + 1
        epsilon = torch.finfo(own.dtype).eps if own.is_floating_point() else 0
        self._step.records.setdefault(key, []).append(Record(sketch, self._time, self._step.reductions, epsilon))

    def _call(self, usual: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch_versions.is_in_backward():  # checkpointing runs it again
            return usual(module, *args, **kwargs)
        name = self._names.of(module)
        if self._stack and self._stack[-1][0] == name:  # inside its wrapper
            return usual(module, *args, **kwargs)
        if not self._stack:
            self._enter(name, module, (args, dict(sorted(kwargs.items()))))
        call, self._calls[name] = self._calls[name], self._calls[name] + 1
        self._stack.append((name, module))
        try:
            result = usual(module, *args, **kwargs)
        finally:
            self._stack.pop()
        if name not in self._lines:
            self._lines[name] = current_line()
        for place, tensor in enumerate(trees.tensors(result)):
            key = Key(OUTPUT, name, call, place, self._is_inference)
            self._add(key, tensor)
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(partial(self._on_gradient, key._replace(kind=OUTPUT_GRADIENT)))
        return result

    def _enter(self, name: str, module: nn.Module, arguments: Any) -> None:
        self._calls.clear()
        self._is_inference = not torch.is_grad_enabled()
        has_parameters = next(module.parameters(), None) is not None
        self._names.places[name] = self._names.places[name]._replace(is_outermost=has_parameters)
        for own, parameter in self._names.parameters():
            if Key(WEIGHT, own) not in self._step.records:
                self._add(Key(WEIGHT, own), parameter)
        for place, tensor in enumerate(trees.tensors(arguments)):
            if tensor.is_leaf:
                self._add(Key(INPUT, name, 0, place, self._is_inference), tensor)

    def _on_gradient(self, key: Key, gradient: Tensor | None) -> None:
        self._in_backward_of = key.name
        if gradient is not None:
            self._add(key, gradient)

    def _on_operator(self, func: Any, args: Any) -> Callable[[Any], None] | None:
        name, module = self._stack[-1] if self._stack else (None, None)
        if name is not None and not self._has_stepped:
            self._lines[name] = current_line(module)
        if entry := entry_of_operator(func, args):
            RECORDER.note(entry)
            self._step.reductions += "reduce" in entry.name
            self._step.sends_messages |= entry.name == "send"
            is_backward = torch_versions.is_in_backward()
            words = f"{entry.name} over {list(entry.ranks)}" + " in backward" * is_backward
            self._step.collectives.setdefault(self._in_backward_of if is_backward else name, {})[words] = None
        elif self._names.trees and torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func):
            self._draws += 1
            self._names.places[f"{RANDOM} {self._draws}"] = Place("random numbers")
            self._lines[f"{RANDOM} {self._draws}"] = current_line()
            return lambda result: self._add(Key(RANDOM, f"{RANDOM} {self._draws}"), trees.tensors(result)[0])
        return None

    def _of_optimizer(self, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        names = {parameter: name for name, parameter in self._names.parameters()}
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            name = names.get(parameter) or self._loose.setdefault(parameter, f"{LOOSE}{len(self._loose)}")
            self._names.places.setdefault(name, Place(name))
            yield name, parameter

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizers_running += 1  # ZeRO's has another inside
        if self._optimizers_running == 1 and not any([*args[1:], *kwargs.values()]):
            self._add_gradients(optimizer)

    def _add_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        for name, parameter in self._of_optimizer(optimizer):
            if Key(WEIGHT, name) not in self._step.records and not self._step.keys(UPDATED):
                self._add(Key(WEIGHT, name), parameter)
            with self._unobserved():
                gradient: Any = torch.zeros_like(local_part(parameter)) if parameter.grad is None else parameter.grad
                placements = getattr(parameter, "placements", None)
                if placements and getattr(gradient, "placements", placements) != placements:  # as the optimizer will
                    gradient = gradient.redistribute(gradient.device_mesh, placements)
            self._add(Key(GRADIENT, name), gradient)

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizers_running -= 1
        if self._optimizers_running:
            return
        for name, parameter in self._of_optimizer(optimizer):
            self._add(Key(UPDATED, name), parameter)
        if not self._step.keys(GRADIENT):  # a closure has made them
            self._add_gradients(optimizer)
        self._step.learning_rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        self._step.line, self._has_stepped = current_line(), True
        with self._unobserved():
            step, tracer = self._finished(), sys.gettrace()
            sys.settrace(None)  # coverage would put the other greenlet's lines down to the script
            getcurrent().parent.switch(step)
            sys.settrace(tracer)
