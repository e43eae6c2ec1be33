"""A failing case's tensors, as files that ``hp-verify compare`` reads."""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from .options import Kernel


def save_case(
    write: Callable[[str, bytes], Path], kernel: Kernel, fault: str, files: Mapping[str, Mapping[str, Tensor]]
) -> str:
    """``files`` has each file's tensors, by its role. Returns their paths, for the finding."""
    stem = f"{kernel.source.stem if kernel.source else kernel.spec.name}-{fault}"
    paths = [
        write(f"{stem}.{role}.safetensors", save({name: tensor.contiguous() for name, tensor in tensors.items()}))
        for role, tensors in files.items()
    ]
    return ", ".join(map(str, paths))
