"""The public surface, one line for each name, member, command and flag.

``python -m tests.public_api`` adds what is new to the released list. Do that at each release.
"""

import inspect
from enum import Enum
from importlib import import_module
from pathlib import Path

RELEASED = Path(__file__).parent / "stored" / "public-api.txt"
MODULES = [
    "hyper_parallel",
    "hyper_parallel.collectives",
    "hyper_parallel.mc2",
    "hyper_parallel.shmem",
    "hyper_parallel.verify",
    "hyper_parallel.verify.standards",
    "operator_api",
]
#: Upstream's paths, each with the undeclared names that upstream's rules and tests import from it.
UPSTREAMS = {
    "hyper_parallel.core.dtensor.device_mesh": ["_DEVICE_MESH_MAP", "platform"],
    "hyper_parallel.core.dtensor.dtensor": ["_LAYOUT_CACHE", "_build_layout"],
    "hyper_parallel.core.dtensor.layout": [],
    "hyper_parallel.core.dtensor.placement_types": [],
    "hyper_parallel.core.shard.ops.parallel_all_gather_matmul": ["_normalize_agm_args"],
    "hyper_parallel.core.shard.ops.parallel_matmul_reduce_scatter": ["_normalize_mrs_args"],
    "hyper_parallel.core.shard.ops.parallel_ops": [],
    "hyper_parallel.core.shard.ops.parallel_ops_register": ["_DISTRIBUTED_OPS"],
}


def surface():
    """By name, the parameters: ``x`` is required, ``x=`` is optional, and ``*x`` or ``*x=`` is given by keyword."""
    found, described = {}, set()
    for home in [*MODULES, *UPSTREAMS]:
        module = import_module(home)
        for name in [*module.__all__, *UPSTREAMS.get(home, ())]:
            value = getattr(module, name)
            found[f"{home}.{name}"] = parameters(value)
            if inspect.isclass(value) and value not in described:
                described.add(value)
                found |= {f"{home}.{name}.{each}": parameters(getattr(value, each)) for each in _members(value)}
    return found | _command_line() | _pytest_plugin()


def breaches(released, present):
    """What a program written for ``released`` could no longer do."""
    for name, old in released.items():
        if name not in present:
            yield f"{name} is gone"
        elif not _accepts(present[name], old):
            yield f"{name} took ({' '.join(old)}) and takes ({' '.join(present[name])})"


def read():
    return {name: words for name, *words in map(str.split, RELEASED.read_text().splitlines())}


def _accepts(new, old):
    def bare(word):
        return word.strip("*=")

    in_order = [[bare(word) for word in words if not word.startswith("*")] for words in (new, old)]
    required = [{bare(word) for word in words if not word.endswith("=")} for words in (new, old)]
    return (
        in_order[0][: len(in_order[1])] == in_order[1]
        and set(map(bare, old)) <= set(map(bare, new))
        and required[0] <= required[1]
    )


def parameters(value):
    if not (inspect.isroutine(value) or (inspect.isclass(value) and _has_own_constructor(value))):
        return []
    return [
        {each.VAR_POSITIONAL: "...=", each.VAR_KEYWORD: "*...keywords="}.get(each.kind)
        or "*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in inspect.signature(value).parameters.values()
    ]


def _is_ours(cls):
    return cls.__module__.startswith("hyper_parallel")


def _has_own_constructor(cls):
    own = any({"__init__", "__new__"} & vars(base).keys() for base in filter(_is_ours, cls.__mro__))
    return own and not issubclass(cls, Enum)


def _members(cls):
    """Those that torch or Python would supply in any case are left out."""
    others = [base for base in cls.__mro__ if not _is_ours(base)]
    names = {name for base in filter(_is_ours, cls.__mro__) for name in vars(base) if not name.startswith("_")}
    return [name for name in names if not any(hasattr(base, name) for base in others)]


def _command_line():
    from typer.main import get_command

    from hyper_parallel.verify.commands.cli import app

    found = {}
    for name, command in get_command(app).commands.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        arguments = [each for each in command.params if each not in options]
        found[f"hp-verify:{name}"] = [f"argument{n}" + "=" * (not each.required) for n, each in enumerate(arguments, 1)]
        found[f"hp-verify:{name}"] += [f"*{each.opts[0]}" for each in options if each.required]
        for option in options:
            takes = [] if option.is_flag else ["value", "again="] if option.multiple else ["value"]
            found |= {f"hp-verify:{name}:{flag}": takes for flag in (*option.opts, *option.secondary_opts)}
    return found


def _pytest_plugin():
    from unittest import mock

    from hyper_parallel.verify import pytest_plugin

    parser = mock.Mock()
    pytest_plugin.pytest_addoption(parser)
    flags = [flag for call in parser.getgroup().addoption.call_args_list for flag in call.args]
    return {f"pytest:{name}": [] for name in (*flags, *vars(pytest_plugin)) if name.startswith(("--", "hp_"))}


if __name__ == "__main__":
    present = surface()
    if broken := list(breaches(read() if RELEASED.exists() else {}, present)):
        raise SystemExit("\n".join(broken))
    RELEASED.write_text("".join(" ".join([name, *present[name]]) + "\n" for name in sorted(present)))
