"""``doctor``: what this machine can run, and the command that mends what it cannot."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from _hp_verify import clash

from ..hosts import devices
from ..ranks import ForkServer, ProcessRanks, most_ranks
from ..results import Capability, environment
from ..results.errors import INSTALL_MINDSPORE, RankFailure, UsageError
from ..sanitizer import requirements

_DISTRIBUTION = "hyper-parallel-verify"
_OLDEST_TORCH, _NEWEST_TORCH = (2, 7), (2, 14)


def doctor(*, install_triton: bool = False) -> list[Capability]:
    """What this machine can run. It starts two real ranks to find out.

    ``install_triton`` first gives the sanitizer a Triton of its own, which nothing else imports.
    """
    if install_triton:
        _install_triton()
    found = [Capability(name, True, version, True) for name, version in environment().items() if name != "torch"]
    found += [_torch(metadata.version("torch")), _own_name()]
    try:
        with ForkServer() as server, ProcessRanks(server, min(2, most_ranks())) as ranks:
            ranks.run(dist.barrier)
        found.append(Capability("real ranks", True, "2 processes met over gloo on loopback", True))
    except (RankFailure, UsageError) as error:
        found.append(Capability("real ranks", False, str(error).splitlines()[0], True))
    for device, backend in devices.BACKENDS.items():
        availability = devices.probe(device)
        is_amiss = device == "npu" and not availability.count
        detail = (is_amiss and ". ".join(_ascend_faults(torch.version.cuda))) or availability.detail
        found.append(Capability(f"{device} ({backend})", availability.count > 0, detail, device == "cpu"))
    return [*found, _triton(), _mindspore()]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _torch(version: str) -> Capability:
    if _release(version) < _OLDEST_TORCH:
        return Capability("torch", False, f"{version} is too old; run `pip install 'torch>=2.7'`", True)
    untried = "; the newest that has been tried is 2.14" * (_release(version) > _NEWEST_TORCH)
    return Capability("torch", True, version + untried, True)


def _ascend_faults(cuda: str | None) -> Iterator[str]:
    """Why an installed torch_npu cannot load. ``cuda`` is the version that torch was built with."""
    adapter, own = _version("torch_npu"), (_version("torch") or "").partition("+")[0]
    if adapter is None:
        return
    if cuda:
        yield f"torch_npu refuses a torch built with CUDA; run `{devices.cpu_torch_command(own)}`"
    if _release(adapter) != _release(own):
        yield f"torch_npu {adapter} is not for torch {own}; run `pip install --no-deps 'torch_npu=={own}.*'`"
    if devices.cann_is_missing():
        home = os.environ.get("ASCEND_TOOLKIT_HOME", "/usr/local/Ascend/ascend-toolkit").removesuffix("/latest")
        yield f"CANN's libraries are not found; run `source {home}/set_env.sh`"


def _triton() -> Capability:
    """PyPI's torch brings a Triton along, which need not be one that the sanitizer can run."""
    if own := requirements.own_version():
        return Capability("triton", True, f"{own}, in {requirements.own_folder()}")
    version = _version("triton")
    if adapter := _version("triton-ascend"):
        lack = f"Triton-Ascend {adapter} runs on cards only"
    elif version is None:
        lack = "not installed"
    elif not requirements.is_supported(version):
        lack = f"{version} is installed, and kernels run on a CPU with {requirements.RELEASES}"
    else:
        return Capability("triton", True, version)
    return Capability("triton", False, f"{lack}; {requirements.HOW_TO_INSTALL}")


def _install_triton() -> None:
    folder = requirements.own_folder()
    if folder.is_dir() and any(folder.iterdir()) and not requirements.own_version():
        raise UsageError(f"{folder} holds other files; set HP_VERIFY_TRITON to a new folder")
    if requirements.is_supported(requirements.own_version() or ""):
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", f"{scratch}/new"]
            done = subprocess.run([*command, requirements.REQUIREMENT], capture_output=True, text=True)
            if done.returncode:
                raise UsageError(f"pip could not install Triton: {done.stderr.strip()[-500:]}")
            os.rename(f"{scratch}/new", folder)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}; set HP_VERIFY_TRITON to a new folder") from error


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
