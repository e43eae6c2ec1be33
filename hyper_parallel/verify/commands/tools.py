"""``list`` and ``doctor``."""

import re
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch.distributed as dist

from _hp_verify import clash

from ..checks.layouts.calls import working_calls
from ..checks.layouts.replay import Subject
from ..hosts import devices
from ..hosts.host import Rule
from ..hosts.native import NativeHost
from ..loading.loader import suggestion
from ..ranks import ForkServer, ProcessRanks, most_ranks
from ..results import CallInfo, Capability, OperatorInfo, environment
from ..results.errors import INSTALL_MINDSPORE, RankFailure, UsageError
from ..sanitizer import standins
from ..specs import built_in_specs, find_spec
from ..specs.derived import root_of
from ..specs.mc2 import PLAIN_COLLECTIVES

_DISTRIBUTION = "hyper-parallel-verify"


def list_operators() -> list[OperatorInfo]:
    return [
        OperatorInfo(spec.name, spec.family, spec.fusion.collective if spec.fusion else None, has_rule=has_rule)
        for specs, has_rule in ((built_in_specs(), True), (PLAIN_COLLECTIVES, False))
        for spec in specs
    ]


def list_calls(name: str) -> list[CallInfo]:
    """The calls with which a built-in operator's rule is checked: its samples, and those derived from them."""
    specs = built_in_specs()
    if (spec := find_spec(name, specs)) is None:
        raise UsageError(f"{name!r} is no built-in operator.{suggestion(name, (each.name for each in specs))}")
    subject = Subject(replace(spec), Rule(), NativeHost())
    given = [CallInfo(index, f"{spec.name}({sample})", "") for index, sample in enumerate(spec.samples)]
    derived = sorted(working_calls(subject, False), key=lambda call: spec.samples.index(root_of(call)))
    return given + [CallInfo(call.number, f"{spec.name}({call})", call.change) for call in derived]


def doctor() -> list[Capability]:
    """What this machine can run. It starts two real ranks to find out."""
    found = [Capability(name, True, version, True) for name, version in environment().items()]
    found.append(_own_name())
    try:
        with ForkServer() as server, ProcessRanks(server, min(2, most_ranks())) as ranks:
            ranks.run(dist.barrier)
        found.append(Capability("real ranks", True, "2 processes met over gloo on loopback", True))
    except (RankFailure, UsageError) as error:
        found.append(Capability("real ranks", False, str(error).splitlines()[0], True))
    for device, backend in devices.BACKENDS.items():
        availability = devices.probe(device)
        found.append(Capability(f"{device} ({backend})", availability.count > 0, availability.detail, device == "cpu"))
    return [*found, _triton(), _mindspore()]


def _triton() -> Capability:
    """PyPI's torch brings a Triton along, which need not be one that the sanitizer can run."""
    version = _version("triton")
    if version is None:
        lack = "not installed"
    elif not version.startswith(f"{standins.SUPPORTED}."):
        lack = f"{version} is installed, and kernels run on a CPU with {standins.SUPPORTED}"
    elif _version("greenlet") is None:
        lack = f"{version} is installed, and kernels on a CPU need greenlet too"
    else:
        return Capability("triton", True, version)
    return Capability("triton", False, f"{lack}; {standins.HOW_TO_INSTALL}")


def _mindspore() -> Capability:
    version = _version("mindspore")
    return Capability("mindspore", version is not None, version or f"not installed; run `{INSTALL_MINDSPORE}`")


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _own_name() -> Capability:
    """Ours was imported, so another of its name is the one that is overwritten or hidden, until its next install."""
    rivals = {_name(each) for each in metadata.distributions() if _installs_our_package(each)} - {_DISTRIBUTION}
    folders = {str(Path(entry, clash.PACKAGE).resolve()) for entry in sys.path if clash.is_foreign(entry)}
    if rivals or folders:
        where = f"is installed too, by {', '.join(sorted(rivals))}" if rivals else f"is on the path, {min(folders)}"
        return Capability(clash.PACKAGE, False, f"another package of this name {where}. {clash.ADVICE}", True)
    detail = "no other distribution has this import name"
    if clash.is_foreign("."):
        detail += "; but `python` imports this folder's in place of ours. Check it with `hp-verify layouts --host .`"
    return Capability(clash.PACKAGE, True, detail, True)


def _name(distribution: metadata.Distribution) -> str:
    """An install that was cut short may have none."""
    names = distribution.metadata.get_all("Name") if distribution.metadata else None
    return re.sub(r"[-_.]+", "-", names[0]).lower() if names else "a distribution with no name"


def _installs_our_package(distribution: metadata.Distribution) -> bool:
    return (
        _name(distribution) == "hyper-parallel"
        or clash.PACKAGE in (distribution.read_text("top_level.txt") or "").split()
        or f"\n{clash.PACKAGE}/" in "\n" + (distribution.read_text("RECORD") or "")
    )
