"""Which devices this machine has, and how a rank takes one. The only module that imports torch_npu."""

import importlib.util
import os
import sys
from dataclasses import dataclass
from typing import Any

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


@dataclass(frozen=True)
class Availability:
    count: int
    detail: str


def probe(device_type: str) -> Availability:
    """How many devices of this type can be used, or why none can."""
    if device_type == "cpu":
        cores = os.cpu_count() or 1
        return Availability(cores, f"{cores} cores")
    try:
        count = _runtime(device_type).device_count()
    except RuntimeError as error:
        return Availability(0, str(error))
    return Availability(count, f"{count} visible")


def claim(device_type: str, index: int) -> str:
    """Make a device the current one, and return its name. HCCL needs this before its process group starts."""
    if device_type == "cpu":
        return "cpu"
    _runtime(device_type).set_device(index)
    return f"{device_type}:{index}"


def current(device: Any) -> Any:
    """A device or its name as a ``torch.device``. An accelerator with no index is the current one."""
    import torch

    device_type, _, index = str(device).partition(":")
    if device_type not in BACKENDS:
        raise ValueError(f"the device must be one of {', '.join(BACKENDS)}, not {device!r}")
    if device_type == "cpu":
        return torch.device("cpu")
    runtime = _runtime(device_type)
    return torch.device(device_type, int(index) if index else runtime.current_device())


def synchronize(device_type: str) -> None:
    """Wait for the work that the current device has been given."""
    if device_type != "cpu":
        _runtime(device_type).synchronize()


def listen_on_loopback() -> None:
    """Keep the back ends of a one-node job off the network, unless the user chose an interface."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")


def share_the_machine(device_type: str) -> None:
    """HCCL's ports are fixed by default, so two jobs on one machine would collide."""
    for side in ("HOST", "NPU") if device_type == "npu" else ():
        os.environ.setdefault(f"HCCL_{side}_SOCKET_PORT_RANGE", "auto")


def sum_deterministically(device_type: str) -> bool:
    """Before the first collective: ask HCCL for one order of summation. False if the user has turned that off."""
    return device_type != "npu" or os.environ.setdefault("HCCL_DETERMINISTIC", "true").lower() != "false"


def cpu_torch_command(version: str) -> str:
    return f"pip install torch=={version.partition('+')[0]}+cpu --index-url https://download.pytorch.org/whl/cpu"


def _runtime(device_type: str) -> Any:
    import torch

    if device_type == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            raise RuntimeError("torch_npu is not installed")
        try:
            import torch_npu  # noqa: F401  (registers torch.npu)
        except (ImportError, OSError, RuntimeError) as error:
            if torch.version.cuda:
                command = cpu_torch_command(torch.__version__)
                raise RuntimeError(f"torch_npu refuses a torch built with CUDA; run `{command}`") from error
            raise RuntimeError(f"torch_npu cannot be loaded; is CANN set up? ({error})") from error
    runtime = getattr(torch, device_type)
    if not runtime.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no {device_type} device")
    return runtime
