"""Which Triton the sanitizer needs, and the copy that it may keep beside one that it cannot use."""

import os
import sys
from importlib import metadata
from pathlib import Path

#: The releases of Triton whose interpreter is patched.
SUPPORTED = ("3.6", "3.7", "3.8", "3.9")
RELEASES = f"{SUPPORTED[0]} to {SUPPORTED[-1]}"
REQUIREMENT = "triton>=3.6,<3.10"
HOW_TO_INSTALL = "run `hp-verify doctor --install-triton`, which leaves any other Triton as it is"


def is_supported(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in SUPPORTED


def own_folder() -> Path:
    """Only ranks on a CPU see it, since Triton-Ascend, or the Triton that torch pins, has the same name."""
    return Path(os.environ.get("HP_VERIFY_TRITON") or Path(sys.prefix, "share", "hp-verify", "triton"))


def own_version() -> str | None:
    return next((each.version for each in metadata.distributions(name="triton", path=[str(own_folder())])), None)


def prefer_own() -> None:
    if own_version() and str(own_folder()) not in sys.path:
        sys.path.insert(0, str(own_folder()))
        os.environ["TRITON_BACKENDS_IN_TREE"] = "1"  # or it would load the other one's back ends
