"""``list`` and ``doctor``."""

from importlib import metadata

import torch.distributed as dist

from ..errors import RankFailure, UsageError
from ..hosts import devices
from ..ranks import ForkServer, ProcessRanks, most_ranks
from ..results import Capability, OperatorInfo, environment
from ..specs import built_in_specs
from ..specs.kernels import KERNEL_SPECS, PLAIN_COLLECTIVES

_EXTRAS = ("triton", "mindspore")


def list_operators() -> list[OperatorInfo]:
    found = {
        spec.name: OperatorInfo(spec.name, spec.family, spec.fusion.collective if spec.fusion else None)
        for spec in built_in_specs()
    }
    for kernel in KERNEL_SPECS:
        family = "collectives" if kernel in PLAIN_COLLECTIVES else "mc2"
        found.setdefault(kernel.name, OperatorInfo(kernel.name, family, kernel.collective.name, has_rule=False))
    return list(found.values())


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
    for extra in _EXTRAS:
        try:
            found.append(Capability(extra, True, metadata.version(extra)))
        except metadata.PackageNotFoundError:
            found.append(Capability(extra, False, f"not installed; in the checkout, pip install '.[{extra}]'"))
    return found


def _own_name() -> Capability:
    """Upstream's distribution installs the same package name, and whichever comes last overwrites the other."""
    names = {each.name for each in metadata.distributions() if _installs_our_package(each)} - {"hyper-parallel-verify"}
    if not names:
        return Capability("hyper_parallel", True, "no other distribution has this import name", True)
    detail = (
        f"{', '.join(sorted(names))} installs the same import name. Give hyper-parallel-verify an environment of its "
        "own, and check upstream from there with `hp-verify layouts --host CHECKOUT`"
    )
    return Capability("hyper_parallel", False, detail, True)


def _installs_our_package(distribution: metadata.Distribution) -> bool:
    is_upstream = (distribution.name or "").lower().replace("-", "_") == "hyper_parallel"
    return is_upstream or "hyper_parallel" in (distribution.read_text("top_level.txt") or "").split()
