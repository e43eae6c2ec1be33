"""The parts of the checkout host that need no process of their own."""

import sys
from types import ModuleType

import pytest
import torch

from hyper_parallel.verify.hosts.upstream.errors import came_after_rule, classify
from hyper_parallel.verify.hosts.upstream.rank_state import RankStates

STATE = """
from functools import lru_cache
rank, table, names, nested = None, {}, set(), {"lists": ([],)}

class Singleton:
    instance = None

    def __init__(self):
        self.first, self.cache = None, {}

made = Singleton()

@lru_cache
def remembered():
    return rank

def use(value):
    global rank
    rank = table[value] = made.first = made.cache[value] = Singleton.instance = Singleton.added = value
    names.add(value), nested["lists"][0].append(value), remembered()

def seen():
    added = getattr(Singleton, "added", None)
    single = [rank, made.first, Singleton.instance, added, remembered()]
    return [*table, *names, *made.cache, *nested["lists"][0], *filter(None, single)]
"""


def module_of(name, source):
    module = ModuleType(name)
    exec(source, vars(module))
    return module


def test_each_rank_has_its_own_globals_singletons_and_caches(monkeypatch):
    states, first, second = RankStates("fork"), {}, {}
    with states.shared():
        monkeypatch.setitem(sys.modules, "fork.state", module := module_of("fork.state", STATE))
    for changes, value in ((first, "a"), (second, "b")):
        states.switch_to(changes)
        assert module.seen() == []
        module.use(value)
    with states.shared():  # the second rank imports a module late
        monkeypatch.setitem(sys.modules, "fork.late", late := module_of("fork.late", "kept = [0]"))
    late.kept[0] = torch.ones(2)
    assert module.seen() == ["b"] * 9
    states.switch_to(first)
    assert (module.seen(), late.kept) == (["a"] * 9, [0])


@pytest.mark.parametrize(
    ("function", "body", "kind", "after_rule"),
    [
        ("infer_layout", "raise ValueError('no')", "refused", False),
        ("expanded_kernel", "raise NotImplementedError", "refused", True),
        ("infer_layout", "a, b = [1]", "crashed", False),
        ("infer_layout", "raise KeyError('no')", "crashed", False),
        ("expanded_kernel", "torch.nn.functional.dropout(torch.ones(1), 2)", "crashed", True),
        ("from_local", "raise ValueError('no such dimension')", "impossible", True),
        ("get_expand_impl", "raise ImportError(name='torch_npu.npu')", "unavailable", False),
    ],
)
def test_refusals_are_told_from_crashes(function, body, kind, after_rule):
    module = module_of("their.rules", f"import torch\ndef {function}():\n    {body}")
    with pytest.raises(Exception) as caught:
        getattr(module, function)()
    assert (classify(caught.value), came_after_rule(caught.value)) == (kind, after_rule)
