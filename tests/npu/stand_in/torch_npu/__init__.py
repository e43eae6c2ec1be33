"""A torch_npu whose cards are the CPU, with the real schemas and the documented limits. Its results are no NPU's."""

import os
import sys
from pathlib import Path

import torch

from hyper_parallel.platform import devices
from hyper_parallel.verify.sanitizer import npu
from tests.npu import wheel

wheel.folder = lambda: Path(sys.prefix, "vendor", "torch_npu")  # and not this package
wheel.install()
wheel.CARD.name = os.environ.get("STAND_IN_CARD", "Ascend910B3")
vars(torch.npu).update(set_device=lambda index: None, current_device=lambda: 0, synchronize=lambda *device: None)
vars(torch.npu).update({name: npu.RUNTIME[name] for name in ("Event", "current_stream", "empty_cache", "manual_seed")})
npu.redirect("npu")
devices.BACKENDS["npu"] = "gloo"
